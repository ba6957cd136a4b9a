"""What the fit loop has begun and not finished, so that a resume can do it again.

No checkpoint holds gradients, so a resume goes back to the last optimizer step. The buffer cannot
go back with it, as its priorities and rows have moved on. The journal therefore keeps a copy of
each batch until an optimizer step has used it, and a resume hands out those copies first.
"""

from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer

from rbpipe.integrations.trainer import loops
from rbpipe.integrations.trainer.loops import Phase, Position
from rbpipe.integrations.trainer.random_state import RandomState
from rbpipe.internals import map_tensors


class KeptBatch(NamedTuple):
    number: int  # how many batches the fit had before it
    batch: Any
    random: RandomState  # as its step began
    before: tuple[int, Any] | None = None  # the loader's count of batches and its cursor


class _Step(NamedTuple):
    """The work towards one optimizer step."""

    start: Position
    scheduler_steps: int
    module_buffers: dict[str, torch.Tensor]  # which a forward pass changes, as in batch norm
    batches: tuple[KeptBatch, ...] = ()
    taken: bool = False


class _Entry(NamedTuple):
    """Replaced as a whole, so that an interrupt never finds half of a change."""

    phase: Phase
    step: _Step
    random: RandomState | None = None  # as the phase began, if a resume begins it again
    bookmark: Any = None  # during a fetch, where the loader was before it
    to_repeat: tuple[KeptBatch, ...] = ()


class Journal:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._entry: _Entry | None = None
        self._resuming = False

    @property
    def phase(self) -> Phase | None:
        return None if self._entry is None else self._entry.phase

    @property
    def random(self) -> RandomState | None:
        return None if self._entry is None else self._entry.random

    @property
    def bookmark(self) -> Any:
        return None if self._entry is None else self._entry.bookmark

    # The fit loop's events.

    def epoch_starts(self) -> None:
        if self._resuming:
            assert self._entry is not None
            self._restore_random()
            self._resuming = self._entry.step.start.cut_short
        else:
            start = loops.position(self._trainer, Phase.EPOCH_START)
            start = start._replace(batches=0, is_last_batch=False)
            self._entry = _Entry(Phase.EPOCH_START, self._step_from(start), RandomState.now())

    def fetch_starts(self, bookmark: Any) -> None:
        to_repeat = () if self._entry is None else self._entry.to_repeat
        self._entry = _Entry(Phase.FETCH, self._open_step(), RandomState.now(), bookmark, to_repeat)

    def batch_arrives(self, batch: Any) -> None:
        assert self._entry is not None
        step, to_repeat = self._entry.step, self._entry.to_repeat
        number = loops.position(self._trainer, Phase.FETCH).total_batches
        mark = self._entry.bookmark
        before = to_repeat[0].before if to_repeat else mark and (mark.handed_out, mark.cursor)
        kept = KeptBatch(number, map_tensors(batch, _copy), RandomState.now(), before)
        step = step._replace(batches=(*step.batches, kept))
        self._entry = _Entry(Phase.STEP, step, to_repeat=to_repeat[1:])

    def optimizer_stepped(self) -> None:
        if self._entry is not None:
            self._entry = self._entry._replace(step=self._entry.step._replace(taken=True))

    def batch_ends(self) -> None:
        if not loops.is_accumulating(self._trainer):  # also where the optimizer skipped its step
            self.optimizer_stepped()
        self._enter(Phase.BATCH_END)

    def validation_starts(self) -> None:
        if self.phase is Phase.VALIDATION:  # a resume begins it again
            self._restore_random()
        self._enter(Phase.VALIDATION, RandomState.now())

    def validation_ends(self) -> None:
        self._enter(Phase.VALIDATION_END)

    def epoch_ends(self) -> None:
        self._enter(Phase.EPOCH_END)

    def _enter(self, phase: Phase, random: RandomState | None = None) -> None:
        if self._entry is not None:
            self._entry = self._entry._replace(phase=phase, random=random, bookmark=None)

    def _open_step(self) -> _Step:
        """The step that the next batch belongs to."""
        if self._entry is not None:
            step = self._entry.step
            if step.batches and not self._is_taken(step):
                return step
        buffers = {
            name: _copy(buffer)
            for name, buffer in self._trainer.lightning_module.named_buffers()
            if buffer.layout is torch.strided and not torch.nn.parameter.is_lazy(buffer)
        }
        step = self._step_from(loops.position(self._trainer, Phase.FETCH))
        return step._replace(module_buffers=buffers)

    def _step_from(self, start: Position) -> _Step:
        return _Step(start, loops.scheduler_steps(self._trainer), {})

    def _is_taken(self, step: _Step) -> bool:
        return step.taken or self._trainer.global_step != step.start.global_step

    # Saving.

    def position(self) -> Position | None:
        """Where a resume goes on. None until the loop has reached a known phase."""
        if self._entry is None:
            return None
        trainer, phase, step = self._trainer, self._entry.phase, self._entry.step
        if phase is Phase.EPOCH_END:
            return self._position_after_epoch(step)
        if not self._is_taken(step):
            return step.start
        now = loops.position(trainer, phase)
        if now.logged_step != step.start.logged_step:  # the last thing that a step changes
            return now._replace(phase=Phase.FETCH)
        if phase is not Phase.STEP:
            return now
        if loops.scheduler_steps(trainer) != step.scheduler_steps:
            return now._replace(phase=Phase.BATCH_END)
        if step.batches and now.global_step == step.start.global_step:  # yet to be counted
            return now._replace(global_step=now.global_step + 1)
        return now

    def _position_after_epoch(self, step: _Step) -> Position:
        trainer = self._trainer
        now = loops.position(trainer, Phase.EPOCH_START)
        if loops.had_last_batch(trainer):
            return now if loops.epoch_is_closed(trainer) else now._replace(phase=Phase.EPOCH_END)
        last_step = now if self._is_taken(step) else step.start
        return last_step._replace(phase=Phase.EPOCH_START, epochs=now.epochs, cut_short=True)

    def batches_after(self, position: Position) -> list[KeptBatch]:
        """Those that were handed out already, and that a resume from there needs again."""
        if self._entry is None:
            return []
        kept = (*self._entry.step.batches, *self._entry.to_repeat)
        return [each for each in kept if each.number >= position.total_batches]

    def changed_module_buffers(self) -> dict[str, torch.Tensor]:
        """As they were when the latest step began."""
        before = {} if self._entry is None else self._entry.step.module_buffers
        return {
            name: before[name].cpu()
            for name, buffer in self._trainer.lightning_module.named_buffers()
            if name in before and not torch.equal(before[name].cpu(), buffer.cpu())
        }

    # Resuming.

    def resume(self, at: Position, random: RandomState | None, to_repeat: list[KeptBatch]) -> None:
        """Call this in ``on_train_start``."""
        loops.move_to(self._trainer, at, self._go_on)
        if not at.inside_epoch:
            at = at._replace(phase=Phase.EPOCH_START)
        step = self._step_from(at)._replace(taken=at.phase not in (Phase.EPOCH_START, Phase.FETCH))
        self._entry = _Entry(at.phase, step, random, to_repeat=tuple(to_repeat))
        self._resuming = True

    def _go_on(self) -> None:
        assert self._entry is not None
        self._resuming = False
        if self._entry.phase is not Phase.EPOCH_START:
            self._restore_random()
        if self._entry.phase not in (Phase.EPOCH_START, Phase.VALIDATION):
            self._entry = self._entry._replace(random=None)

    def _restore_random(self) -> None:
        if self.random is not None:
            self.random.restore()

    @property
    def has_batch_to_repeat(self) -> bool:
        return self._entry is not None and bool(self._entry.to_repeat)

    def repeat_batch(self) -> Any:
        assert self._entry is not None
        kept = self._entry.to_repeat[0]
        self.fetch_starts(bookmark=None)
        kept.random.restore()
        self.batch_arrives(kept.batch)
        return kept.batch


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone()
