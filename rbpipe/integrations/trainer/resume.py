"""What a checkpoint holds of one fit, for a resumed run to be the run that was never stopped."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from lightning.pytorch import Trainer

from rbpipe import CheckpointError
from rbpipe.integrations.trainer import loops
from rbpipe.integrations.trainer.journal import Journal, KeptBatch
from rbpipe.integrations.trainer.loops import Phase, Position
from rbpipe.integrations.trainer.random_state import RandomState
from rbpipe.internals import Share, folder, from_all_ranks, rank_and_world

VERSION = 2  # version 1 has no "position", and its ranks have no "unfinished"


class Loaded(NamedTuple):
    """A DataModule's state that no fit has taken on yet."""

    state: Mapping[str, Any]
    checkpoint: str | Path | None  # if the trainer resumes from it
    share: Share | None = None  # this process's, once that is known

    @property
    def _shares(self) -> list[Share]:
        """Of each process that saved."""
        ranks = self.state["ranks"]
        return [Share(*own.get("share", (at, len(ranks)))) for at, own in enumerate(ranks)]

    @property
    def same_ranks(self) -> bool:
        process, processes = rank_and_world()
        if len(shares := self._shares) != processes:
            return False
        return self.share is None or shares[process].world_size == self.share.world_size

    @property
    def own(self) -> Mapping[str, Any]:
        """This process's part; or after a change, its rank's, or the last one's if it is new."""
        ranks, process = self.state["ranks"], rank_and_world()
        if self.same_ranks:
            return ranks[process.rank]
        rank, saved = (self.share or process).rank, [share.rank for share in self._shares]
        return ranks[saved.index(rank) if rank in saved else -1]

    @property
    def before_unused_batches(self) -> tuple[int, Any] | None:
        """Where the loader was before the batches that no optimizer step had used."""
        unfinished = self.own.get("unfinished") if self.position else None
        if not unfinished or unfinished["batches"] is None:
            return None
        return folder.from_state(unfinished["batches"])["before them"][0]

    @property
    def position(self) -> Position | None:
        saved = self.state.get("position")
        if saved is None or self.checkpoint is None:
            return None
        return Position(**saved | {"phase": Phase(saved["phase"])})


def is_state(value: Any) -> bool:
    return isinstance(value, Mapping) and {"version", "token", "ranks"} <= value.keys()


def check_state(state: Mapping[str, Any]) -> None:
    if state.get("version") not in (None, 1, VERSION):
        raise CheckpointError("The checkpoint is from a newer rbpipe. Upgrade it.")
    if not is_state(state):
        raise CheckpointError(
            f"A dict with the keys {list(state)} is not what ReplayDataModule.state_dict() "
            "returns. Pass that dict itself, not one that holds it."
        )


def save_unfinished(trainer: Trainer, journal: Journal) -> tuple[dict[str, Any] | None, Any]:
    """The position for all ranks, and what this one needs to go on from it. All ranks call this."""
    # An interrupt can find the ranks at different phases. The first one's weights are saved.
    position = from_all_ranks(journal.position())[0]
    if position is None:
        return None, None
    kept, refusal = journal.batches_after(position), None
    try:
        batches = folder.to_state(
            [
                ("the batches", [each.batch for each in kept]),
                ("before them", [each.before for each in kept]),
            ]
        )
    except TypeError as error:
        refusal = str(error)
    if refusals := [each for each in from_all_ranks(refusal) if each is not None]:
        warnings.warn(
            f"A resume from this checkpoint will skip {len(kept)} batch(es) that no optimizer "
            f"step has used yet: {refusals[0]}",
            stacklevel=2,
        )
        position, kept = _past(from_all_ranks(len(kept))[0], position, trainer), []
    unfinished = {
        "numbers": [each.number for each in kept],
        "random": [each.random.saved() for each in kept],
        "batches": batches if kept else None,
        "module_buffers": journal.changed_module_buffers() if kept else {},
        "metrics": loops.metrics(trainer),
    }
    return position._asdict() | {"phase": position.phase.value}, unfinished


def _past(batches: int, position: Position, trainer: Trainer) -> Position:
    return position._replace(
        phase=Phase.BATCH_END if position.inside_epoch else position.phase,
        batches=position.batches + batches,
        total_batches=position.total_batches + batches,
        is_last_batch=position.batches + batches == trainer.num_training_batches,
    )


def resume_unfinished(
    trainer: Trainer, journal: Journal, loaded: Loaded, same_batches: bool
) -> None:
    """Call this in ``on_train_start``."""
    position, unfinished = loaded.position, loaded.own["unfinished"]
    assert position is not None
    if trainer.max_steps == -1:  # where epochs are counted, one that was cut short stays over
        position = position._replace(cut_short=False)
    goes_on = position.inside_epoch or position.cut_short
    to_repeat = []
    if goes_on and unfinished["batches"] is not None:
        trainer.lightning_module.load_state_dict(unfinished["module_buffers"], strict=False)
        if same_batches and loaded.same_ranks:
            parts = folder.from_state(unfinished["batches"])
            batches, befores = parts["the batches"], parts["before them"]
            randoms = [RandomState(**saved) for saved in unfinished["random"]]
            to_repeat = list(map(KeptBatch, unfinished["numbers"], batches, randoms, befores))
    trainer.callback_metrics.update(unfinished["metrics"])
    random = RandomState(**loaded.own["random"]) if loaded.same_ranks else None
    journal.resume(position, random, to_repeat)
