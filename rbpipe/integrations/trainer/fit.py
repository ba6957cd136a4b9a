"""The training data of one ``trainer.fit``: its loader, its collector, and their state."""

import functools
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, Protocol

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Timer

from rbpipe import CheckpointError, ReplayLoader
from rbpipe.gym.collector import GymCollector, recorder_of
from rbpipe.integrations.trainer import loops, resume
from rbpipe.integrations.trainer.batches import ENDLESS, Batches
from rbpipe.integrations.trainer.collecting import Pace, end_other_episodes
from rbpipe.integrations.trainer.interrupts import HeldInterrupt
from rbpipe.integrations.trainer.journal import Journal
from rbpipe.integrations.trainer.loops import Phase
from rbpipe.integrations.trainer.random_state import RandomState
from rbpipe.integrations.trainer.resume import Loaded
from rbpipe.integrations.trainer.saved_rows import find_rows, new_token, own_part
from rbpipe.internals import Steering, from_all_ranks, rank_and_world, steer
from rbpipe.paths import Place


class WriteRows(Protocol):
    def __call__(self, path: Place, earlier: Place | None, wait: bool) -> Future[None] | None:
        """Write this rank's rows. Parts that ``earlier`` holds may be taken from there."""


class Snapshot(NamedTuple):
    state: dict[str, Any]
    write_rows: WriteRows | None = None  # if the state has a token


class Fit:
    """``check_unchanged`` is called before each batch, and raises if the sources were replaced."""

    def __init__(
        self, trainer: Trainer | None, pace: Pace, check_unchanged: Callable[[], None]
    ) -> None:
        self._trainer, self._pace, self._check_unchanged = trainer, pace, check_unchanged
        self.journal = None if trainer is None else Journal(trainer)
        self.interrupt = HeldInterrupt(self._is_busy)
        self.batches: Batches | None = None
        self.collector: GymCollector | None = None
        self.loaded_rows: Place | None = None
        self._loaded: Loaded | None = None  # until the trainer's loops have been moved there
        self._random: RandomState | None = None
        self._continued_epoch: int | None = None

    def feed_from(
        self,
        loader: ReplayLoader,
        collector: GymCollector | None,
        loaded: Loaded | None,
        has_trained: bool,
    ) -> Batches:
        """Hand out this loader's batches from now on."""
        before = self.batches
        is_mid_epoch = None if self._trainer is None else self._is_mid_epoch
        steering = Steering(
            before_epoch=self._before_epoch,
            before_batch=self._before_batch,
            is_mid_epoch=is_mid_epoch,
            share=loops.data_parallel_share(self._trainer),
            same_batches=getattr(self._trainer, "overfit_batches", 0) > 0,
        )
        epochs = steer(loader, steering)
        same_buffer = before is not None and before.epochs.buffer is epochs.buffer
        collector_starts = not same_buffer or collector is not self.collector
        if not same_buffer and loaded is None and (before is not None or not has_trained):
            self._pace.check_first_rows(epochs.buffer)
        if before is not None:
            before.close()
        if collector_starts:
            if self.collector is not None:
                self.collector.close()
            written_before = (has_trained or before is not None) and epochs.live
            epochs.expect_writes(collector is not None or written_before)
        self.collector = collector
        self.batches = batches = Batches(
            loader,
            epochs,
            endless_length=self._endless_length(),
            journal=self.journal,
            on_set_epoch=self._restore_random,
        )
        if loaded is not None:
            self.restore(loaded)
        elif collector_starts:
            if epochs.share.has_peers and recorder_of(collector) is not None:
                epochs.end_episodes()  # the first peer's episodes do not continue this one's rows
            self._start_collector()
        if before is None:
            self._warn_if_endless()
        batches.length_has_changed()
        return batches

    def stop_journal(self) -> None:
        """For a trainer that does not get each batch from ``batches`` just as it needs it."""
        assert self.batches is not None
        self.journal = self.batches.journal = None

    def close(self) -> None:
        self.interrupt.stop()
        if self.batches is not None:
            self.batches.close()
        if self.collector is not None:
            self.collector.close()

    def _start_collector(self) -> None:
        assert self.batches is not None
        if self.collector is None:
            return
        if (share := self.batches.epochs.share).has_peers:  # peers must play the same episodes
            self.collector.load_state_dict(share.from_first_peer(self.collector.state_dict()))
        self._pace.start(self.collector, self.batches.loader, self._trainer)

    def _endless_length(self) -> int:
        trainer = self._trainer
        if trainer is None or trainer.max_steps <= 0:
            return ENDLESS
        return trainer.max_steps * trainer.accumulate_grad_batches

    def _warn_if_endless(self) -> None:
        assert self.batches is not None
        trainer: Any = self._trainer
        epochs = self.batches.epochs
        if trainer is None or not epochs.endless or epochs.rate_limited or trainer.max_steps > 0:
            return
        timed = any(isinstance(callback, Timer) for callback in trainer.callbacks)
        if not (timed or isinstance(trainer.limit_train_batches, int)):
            warnings.warn(
                "This sampler never runs out, so the first epoch will not end. Set "
                "batches_per_epoch, or the trainer's max_steps.",
                stacklevel=2,
            )

    # How the loader is steered.

    def _before_epoch(self) -> None:
        assert self.batches is not None
        self.batches.check_length()
        if self.collector is not None:
            self._pace.before_epoch(self.collector, self.batches.loader, self._trainer)

    def _before_batch(self) -> None:
        assert self.batches is not None
        self._check_unchanged()
        if self.journal is not None:
            self.journal.fetch_starts(self.batches.epochs.bookmark())
        self.interrupt.raise_if_held()
        if self.collector is not None:
            self._pace.before_batch(self.collector)

    def _is_mid_epoch(self) -> bool:
        assert self._trainer is not None
        continued = self._trainer.current_epoch == self._continued_epoch
        return continued or loops.batches_before_fetch(self._trainer) > 0

    def _is_busy(self) -> bool:
        """A fetch and a validation can take long, and a resume begins them again."""
        phase = None if self.journal is None else self.journal.phase
        if phase is Phase.FETCH and recorder_of(self.collector) is not None:
            return True  # begun again, it would collect its steps twice
        return phase not in (None, Phase.FETCH, Phase.VALIDATION)

    # Saving and resuming.

    def snapshot(self, trainer: Trainer | None) -> Snapshot:
        """Every rank calls this, and the first one's state is saved."""
        assert self.batches is not None
        epochs = self.batches.epochs
        journal = self.journal if trainer is self._trainer else None
        votes = from_all_ranks((epochs.live, new_token()))
        token = votes[0][1] if any(live for live, _ in votes) else None
        bookmark = journal.bookmark if journal else None
        random = self._random or (journal.random if journal else None) or RandomState.now()
        position = unfinished = None
        if self._loaded is not None and self._loaded.position is not None:
            position, unfinished = self._loaded.state["position"], self._loaded.own["unfinished"]
        elif journal is not None and trainer is not None:
            position, unfinished = resume.save_unfinished(trainer, journal)
        own = {
            "random": random.saved(),
            "collector": None if self.collector is None else self.collector.state_dict(),
            "loader": None if token else epochs.state(bookmark),
            "unfinished": unfinished,
            "share": list(epochs.share),
        }
        state = {
            "version": resume.VERSION,
            "token": token,
            "position": position,
            "epoch_length": self.batches.planned_length,
            "ranks": from_all_ranks(own),
        }
        return Snapshot(state, functools.partial(epochs.dump, bookmark=bookmark) if token else None)

    def restore(self, loaded: Loaded) -> None:
        """All but the trainer's loops, which ``train_starts`` moves."""
        assert self.batches is not None
        epochs, token = self.batches.epochs, loaded.state["token"]
        loaded = loaded._replace(share=epochs.share)
        if token is None:
            epochs.load_state(loaded.own["loader"])
        elif not loaded.same_ranks:
            raise CheckpointError(
                f"The checkpoint holds the live buffers of {len(loaded.state['ranks'])} rank(s), "
                f"and this run has {rank_and_world().world_size}. Resume with as many, split "
                "alike."
            )
        elif loaded.checkpoint is None:
            raise CheckpointError("A live buffer is restored by trainer.fit(ckpt_path=...).")
        else:
            self.loaded_rows = find_rows(loaded.checkpoint, token)
            epochs.load_dump(own_part(self.loaded_rows))
            recorder = recorder_of(self.collector)
            if recorder is None or loaded.own["collector"] is None:
                epochs.end_episodes()  # no checkpoint holds the environments
            else:  # the collector ends its own episodes if it cannot go on with them
                end_other_episodes(epochs.buffer, recorder.streams)
        if self.collector is not None and loaded.own["collector"] is not None:
            self.collector.load_state_dict(loaded.own["collector"])
        self._start_collector()
        position = loaded.position
        left = epochs.deal_again(None if loaded.same_ranks else loaded.before_unused_batches)
        if position and position.inside_epoch and epochs.has_saved_epoch:
            if left is not None:
                self.batches.resumed_length = position.batches + left
            elif loaded.same_ranks:
                self.batches.resumed_length = loaded.state["epoch_length"]
        self._random = RandomState(**loaded.own["random"]) if loaded.same_ranks else None
        self._loaded = loaded

    def train_starts(self) -> None:
        trainer, loaded, batches = self._trainer, self._loaded, self.batches
        assert trainer is not None
        assert batches is not None
        if loaded is None or loaded.position is None or self.journal is None:
            loops.leave_finished_epoch(trainer)
        else:
            resume.resume_unfinished(trainer, self.journal, loaded, batches.epochs.has_saved_epoch)
            if loaded.position.inside_epoch:
                self._continued_epoch = trainer.current_epoch
            self._random = None  # the journal has it now
        self._loaded = None
        self.interrupt.watch(trainer)

    def epoch_starts(self) -> None:
        assert self.batches is not None
        self.batches.resumed_length = self._loaded = None
        self._restore_random()
        if self.journal is not None:
            self.journal.epoch_starts()

    def _restore_random(self) -> None:
        """Called as late as can be, after the start-up hooks that the unbroken run is past."""
        if self._random is not None:
            self._random.restore()
            self._random = None
