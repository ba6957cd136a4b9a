"""What a buffer, a mixture and a cluster's client have in common, behind their public faces."""

import contextlib
import os
import time
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.utils.data import get_worker_info

from rbpipe.arguments import MOST_AT_ONCE, optional_batch_size, optional_count
from rbpipe.checkpoint import folder, upgrade
from rbpipe.checkpoint.folder import SavedParts
from rbpipe.checkpoint.snapshot import SavedRows
from rbpipe.checkpoint.unsaved import Unsaved
from rbpipe.kernels.random import derive
from rbpipe.passes.progress import Progress, Settings
from rbpipe.passes.run import Pass, close_with
from rbpipe.passes.saving import LateState, Saves
from rbpipe.passes.source import Source
from rbpipe.paths import Place
from rbpipe.pipeline.event_loop import EventLoop
from rbpipe.pipeline.stage import Transform, as_stages
from rbpipe.pipeline.transfer import can_pin
from rbpipe.storage.storages import available_device
from rbpipe.store.async_writes import WriteLine
from rbpipe.store.store import between_saves
from rbpipe.threads import Running

_SAMPLE_BRANCH = -2
_RATE_WINDOW = 1.0
LATEST = Progress(0, 0, 0)  # stands for the pass that a save of the buffer itself has
_PICKLED = (
    *("source", "batch_size", "settings", "overriding_class", "sampling_in_worker"),
    *("_seed", "_next_epoch", "_worker_seed", "_loaded_in_worker"),
)


class Position(NamedTuple):
    """All that a checkpoint holds of the passes."""

    seed: int
    worker_seed: int | None
    next_epoch: int
    progress: Progress | None
    sampled: Progress | None


class Runner:
    """It begins a source's passes, and saves and loads them with the rows."""

    overriding_class: str | None = None  # the name of a subclass that has its own `sample`

    def __init__(
        self,
        source: Source,
        *,
        batch_size: int | None,
        prefetch: int | None,
        transform: Transform,
        pin_memory: bool,
        device: str | torch.device | None,
        seed: int,
    ) -> None:
        self.source, self._seed = source, seed
        self.batch_size = optional_batch_size(batch_size)
        self.settings = Settings(
            optional_count("prefetch", prefetch, 0, MOST_AT_ONCE),
            (),
            can_pin(pin_memory),
            None if device is None else available_device(device),
        )
        self.append_transform(transform)
        if self.batch_size is not None:
            source.check_batch_size(self.batch_size)
        self._next_epoch = 0
        self._worker_seed: int | None = None
        self._loaded_in_worker = self.sampling_in_worker = False
        self.forget_passes()

    def forget_passes(self) -> None:
        self.process = os.getpid()
        self.latest: Progress | None = None  # of the pass that began last
        self.resume: Progress | None = None  # from a checkpoint, for the next pass
        self._sampled: Progress | None = None  # of sample(), which is one endless pass
        self.sampling: Pass | None = None
        self.running = Running()  # all that `close` ends
        self._late_states: weakref.WeakValueDictionary[int, LateState]
        self._late_states = weakref.WeakValueDictionary()
        self.writes, self._saves = WriteLine(), Saves(self.source)
        self.settings = replace(self.settings, event_loop=EventLoop(), seconds=defaultdict(float))
        # A traceback can keep a pass, and with it these settings, long after the buffer is gone.
        weakref.finalize(self, self.settings.event_loop.close, False)
        self._marks: list[tuple[float, ...]] = [(time.monotonic(), *self.source.totals())] * 2

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _PICKLED} | {"passes": self._inheritance()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        passes = state.pop("passes")
        vars(self).update(state)
        self._inherit(passes)

    def _inheritance(self) -> list[Any]:
        """Each process samples a shared source by random numbers of its own."""
        sampled = None if self.source.shared else self._sampled
        return [each and each.save(self.source) for each in (self.resume, sampled)]

    def _inherit(self, passes: list[Any]) -> None:
        self.forget_passes()
        self.resume, self._sampled = (own and Progress.revive(own, self.source) for own in passes)

    def follow_fork(self) -> None:
        """The parent's threads are not here."""
        if self.process != os.getpid():
            self._inherit(self._inheritance())

    def append_transform(self, transform: Transform) -> None:
        longer = replace(self.settings, stages=self.settings.stages + as_stages(transform))
        longer.depth  # noqa: B018  # which checks the stages
        self.settings.stages = longer.stages

    def required_batch_size(self) -> int:
        if self.batch_size is None:
            raise ValueError(
                "No batch size is set. Pass batch_size= when you create the buffer, or to sample()."
            )
        return self.batch_size

    def check_not_overridden(self) -> None:
        if self.overriding_class is not None:
            raise TypeError(
                f"These batches would not come from {self.overriding_class}.sample, which runs "
                "only when you call it. To change every batch, pass transform= to the buffer."
            )

    # Passes

    def own_seed(self) -> int:
        self.follow_fork()
        lane = 0 if get_worker_info() else self.source.lane()
        return int(derive(self._seed, lane)) if lane else self._seed

    def run(self, progress: Progress, settings: Settings) -> Pass:
        if progress is not self._sampled:  # whose calls may have a timeout, and need no epoch
            self.source.refresh()
        running = Pass(self.source, progress, settings, self.running)
        self.running.add(running)
        return running

    def claim_epoch(self, at_least: int = 0) -> int:
        with self.source.lock:
            self._next_epoch = max(self._next_epoch, at_least) + 1
            return self._next_epoch - 1

    def take_resume(self) -> Progress | None:
        self.follow_fork()
        progress, self.resume = self.resume, None
        return progress

    def after_other_loads(self, own: Progress | None) -> Progress | None:
        """An iterator's loaded pass outlasts later loads of the same rows, such as another's."""
        if own is None or own.era is None or own.era[1] == self.source.era()[1]:
            return own
        own.era = self.source.era()
        return own if own.written == self.source.totals()[0] else None

    def begin_pass(self, own: Progress | None = None) -> Pass:
        """``own`` is from the state of the same iterator, which goes on even if it has ended."""
        self.check_not_overridden()
        seed, batch_size, info = self.own_seed(), self.required_batch_size(), get_worker_info()
        settings, source, worker = replace(self.settings), self.source, (0, 1)
        if info is not None:
            # Workers cannot share a count of epochs, but they all know their loader's seed, which
            # is new each time that they are.
            if self._worker_seed is None:
                self._worker_seed = (info.seed - info.id) % 2**63
            seed, worker = derive(seed, self._worker_seed), (info.id, info.num_workers)
            if settings.pin_memory or settings.device is not None or source.on_device:
                raise ValueError(
                    "A DataLoader's workers cannot pin batches or put them on a device. Use "
                    "ReplayLoader, or give pin_memory=True to the DataLoader instead."
                )
            self.check_worker(new_pass=True)
        progress = self.after_other_loads(own) or self._saved_pass(in_worker=info is not None)
        place = progress and (progress.world, progress.worker, progress.workers, progress.limit)
        if progress is None or place != (1, *worker, None):
            progress = Progress(seed, self.claim_epoch(), batch_size)
            progress.worker, progress.workers = worker
        self.latest = progress
        return self.run(progress, settings)

    def _saved_pass(self, in_worker: bool) -> Progress | None:
        """The one that the buffer's own checkpoint left unfinished."""
        if (progress := self.take_resume()) is None:
            return None
        if progress.is_outdated(self.source) and not progress.is_endless(self.source):
            return None
        if not in_worker:
            return None if progress.is_at_end(self.source) else progress
        if self._loaded_in_worker:  # it must not skip to the next epoch before the others do
            return None if progress.ended else progress
        if self.source.exhausts and progress.handed_out and not progress.is_at_end(self.source):
            raise ValueError(
                "The buffer was loaded in the middle of an epoch, which a stock DataLoader's "
                "workers cannot continue. Use ReplayLoader; or, to begin a new epoch, call "
                "next(iter(buffer)) first."
            )
        return None

    def check_worker(self, new_pass: bool = False) -> None:
        info = get_worker_info()
        self.source.check_worker(info is not None and info.num_workers > 1, new_pass)

    def begin_sampling(self, batch_size: int) -> Pass:
        seed = derive(self.own_seed(), _SAMPLE_BRANCH)
        if (info := get_worker_info()) is not None:  # each starts from the same copy
            seed = derive(seed, info.seed % 2**63)
            if not (self.sampling_in_worker or self._loaded_in_worker):
                self._sampled = None
            self.sampling_in_worker = True
        with self.source.lock:
            if self.sampling is None or self.sampling.is_closed:
                if self._sampled is None:
                    self._sampled = Progress(seed, 0, self.batch_size or batch_size, cycle=True)
                self.sampling = self.run(self._sampled, self.settings)
                close_with(self, self.sampling)
            return self.sampling

    # Checkpoints

    def _signature(self) -> dict[str, Any]:
        return {"batch_size": self.batch_size, **self.source.signature()}

    def _position(self, progress: Progress | None) -> Position:
        self.follow_fork()
        passes = self.resume or self.latest if progress is LATEST else progress, self._sampled
        marks = (each and each.bookmark() for each in passes)
        return Position(self._seed, self._worker_seed, self._next_epoch, *marks)

    def _parts(
        self, rows: SavedRows, position: Position, extra: Any, unsaved: Unsaved | None = None
    ) -> Iterator[tuple[str, Any]]:
        # In a stock DataLoader's worker, priorities are the parent's to save.
        yield from self.source.save("0/", rows, get_worker_info() is None, unsaved)
        seed, worker_seed, next_epoch, progress, sampled = position
        counts = {"seed": seed, "worker_seed": worker_seed, "next_epoch": next_epoch}
        passes = {"pass": progress, "sample": sampled}
        saved = {name: each and each.save(self.source) for name, each in passes.items()}
        yield "position", {**counts, "signature": self._signature(), **saved, "loader": extra}

    def state(self, rows: SavedRows, progress: Progress | None = LATEST, extra: Any = None) -> Any:
        with self.source.lock:
            return folder.to_state(self._parts(rows, self._position(progress), extra))

    def late_state(self, progress: Progress | None) -> LateState:
        """The position as it is now, and all that is large as it is when the state is read."""
        with self.source.lock:
            position = self._position(progress)

        def read() -> dict[str, Any]:
            with self.source.lock:
                return folder.to_state(self._parts("none", position, None))

        state = LateState(read)
        self._late_states[id(state)] = state
        return state

    def _read_late_states(self) -> None:
        for state in list(self._late_states.values()):
            with contextlib.suppress(RuntimeError):  # whoever reads it gets the error
                state.read()

    def dump(
        self,
        path: Place,
        rows: SavedRows,
        progress: Progress | None = LATEST,
        extra: Any = None,
        earlier: Place | None = None,
        wait: bool = True,
    ) -> Future[None] | None:
        def parts(unsaved: Unsaved) -> Any:
            return self._parts(rows, self._position(progress), extra, unsaved)

        self.follow_fork()
        return self._saves.save(path, parts, earlier, wait)

    def restore(self, saved: SavedParts) -> Any:
        """Take on a checkpoint, and return what a loader added to it."""
        return self.restore_from(lambda take_on: take_on(saved))

    def load(self, path: str | Place) -> Any:
        return self.restore_from(lambda take_on: folder.read(path, take_on))

    def restore_from(self, read: Callable[[Callable[[SavedParts], Any]], Any]) -> Any:
        if not self.source.lock.is_held_here():
            self.follow_fork()
            self._read_late_states()
            if (sampling := self.sampling) is not None:
                sampling.is_replaced = True
                sampling.close()
            self._saves.await_background()
        with between_saves(self.source.stores), self.source.lock:
            return read(self._restore)

    def _restore(self, saved: SavedParts) -> Any:
        source = self.source
        position = upgrade.position(saved, saved.version, self._signature())
        with contextlib.ExitStack() as drafts:
            restored = source.load(drafts, saved, "0/")
            goes_on = position["signature"] == self._signature() and restored.same_places
            begins_afresh = not goes_on and (position["pass"] or position["sample"])
            if begins_afresh:
                warnings.warn(
                    "The checkpoint was saved with another sampler, view, batch size or capacity. "
                    "Its rows are loaded, and sampling begins afresh.",
                    stacklevel=2,
                )
            restored.commit()
        self.resume, self._sampled = (
            Progress.revive(position[name], source) if goes_on and position[name] else None
            for name in ("pass", "sample")
        )
        self._seed, self._next_epoch = position["seed"], position["next_epoch"]
        if begins_afresh:  # or sample() would repeat the saved draws
            self._seed = derive(self._seed, source.totals()[1])
        self._worker_seed = position["worker_seed"]
        self._loaded_in_worker = get_worker_info() is not None
        self.latest = self.sampling = None
        self._marks = [(time.monotonic(), *source.totals())] * 2
        return position["loader"]

    def stats(self) -> dict[str, float]:
        stats, now = self.source.stats(), time.monotonic()
        if now - self._marks[1][0] >= _RATE_WINDOW:
            self._marks = [self._marks[1], (now, stats["written"], stats["sampled"])]
        since, written, sampled = self._marks[0]
        stats["fill"] = stats["rows"] / stats["capacity"]
        stats["writes_per_second"] = (stats["written"] - written) / (now - since)
        stats["samples_per_second"] = (stats["sampled"] - sampled) / (now - since)
        stats["replay_ratio"] = stats["sampled"] / max(stats["written"], 1)
        seconds = dict(self.settings.seconds)
        stats["wait_seconds"] = seconds.pop("", 0.0)
        return stats | {f"stage_seconds/{name}": spent for name, spent in seconds.items()}

    def close(self) -> None:
        self.follow_fork()
        running = list(self.running)
        for each in running:  # all are told before any is waited for
            each.close(wait=False)
        for each in [*running, self.settings.event_loop]:
            each.close()
        self._read_late_states()
        self._saves.await_background()
        self._saves.raise_unheard_failure()
