"""Begins the passes over a feed, and saves where they are."""

import contextlib
import os
import time
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
from torch.utils.data import get_worker_info

from rbpipe.arguments import MOST_AT_ONCE, optional_batch_size, optional_count
from rbpipe.checkpoint import folder, upgrade
from rbpipe.checkpoint.folder import SavedParts
from rbpipe.checkpoint.snapshot import SavedRows
from rbpipe.checkpoint.unsaved import Unsaved
from rbpipe.iteration.feed import Feed
from rbpipe.iteration.iterators import close_with
from rbpipe.iteration.passes import Pass
from rbpipe.iteration.progress import Progress, Settings
from rbpipe.iteration.saving import Saves
from rbpipe.kernels.random import derive
from rbpipe.paths import Place
from rbpipe.pipeline.stage import Stage, Transform, as_stages, stage_settings
from rbpipe.pipeline.transfer import can_pin
from rbpipe.pipeline.workers import IdleWorkers
from rbpipe.storage.storages import available_device

_SAMPLE_BRANCH = -2
_RATE_WINDOW = 1.0


class Runner:
    """What a buffer, a mixture and a cluster's client have in common, behind their public faces."""

    overriding_class: str | None = None  # the name of a subclass that has its own `sample`

    def __init__(
        self,
        feed: Feed,
        *,
        batch_size: int | None,
        prefetch: int | None,
        transform: Transform,
        pin_memory: bool,
        device: str | torch.device | None,
        seed: int,
    ) -> None:
        self.feed, self._seed = feed, seed
        self.batch_size = optional_batch_size(batch_size)
        self.prefetch = optional_count("prefetch", prefetch, 0, MOST_AT_ONCE)
        self.stages = as_stages(transform)
        self._check_stages(self.stages)
        self._pin_memory = can_pin(pin_memory)
        self.device = None if device is None else available_device(device)
        if self.batch_size is not None:
            feed.schedule.check_batch_size(self.batch_size)
            feed.gate.check_batch_size(self.batch_size)
        self._next_epoch = 0
        self._worker_seed: int | None = None
        self._loaded_in_worker = self.sampling_in_worker = False
        self.forget_passes()

    def warn_of_bypass(self) -> None:
        if self.overriding_class is not None:
            warnings.warn(
                f"These batches do not come from {self.overriding_class}.sample, which runs only "
                "when you call it. To change every batch, pass transform= to the buffer.",
                stacklevel=2,
            )

    def forget_passes(self) -> None:
        self.process = os.getpid()
        self.latest: Progress | None = None  # of the pass that began last
        self.resume: Progress | None = None  # from a checkpoint, for the next pass
        self._sampled: Progress | None = None  # of sample(), which is one endless pass
        self.sampling: Pass | None = None
        self._passes: weakref.WeakSet[Pass] = weakref.WeakSet()
        self._idle_workers: weakref.WeakSet[IdleWorkers] = weakref.WeakSet()
        self._saves = Saves(self.feed)
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._marks: list[tuple[float, ...]] = [(time.monotonic(), *self.feed.gate.totals())] * 2

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = {
            **self.__dict__,
            "sampling": None,
            "_passes": None,
            "_saves": None,
            "_idle_workers": None,
            "process": None,
            "_close_sampling": None,
        }
        for name in ("resume", "_sampled"):
            state[name] = state[name] and state[name].save(self.feed)
        return {**state, "latest": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _passes=weakref.WeakSet(), process=os.getpid())
        self._saves, self._idle_workers = Saves(self.feed), weakref.WeakSet()
        for name in ("resume", "_sampled"):
            setattr(self, name, state[name] and Progress.revive(state[name], self.feed))
        if self.feed.shared:
            self._sampled = None

    def _check_stages(self, stages: tuple[Stage, ...]) -> None:
        widest = max((stage.concurrency for stage in stages), default=1)
        if self.prefetch is not None and widest > self.prefetch + 1:
            raise ValueError(
                f"A stage has concurrency={widest}, but prefetch={self.prefetch} allows only "
                f"{self.prefetch + 1} batches in the pipeline. Raise prefetch, or leave it unset."
            )

    def append_transform(self, transform: Transform) -> None:
        stages = self.stages + as_stages(transform)
        self._check_stages(stages)
        self.stages = stages

    def settings(self) -> Settings:
        prefetch = self.prefetch
        self._check_stages(self.stages)
        if prefetch is None:
            widest = max((stage.concurrency for stage in self.stages), default=1)
            prefetch = widest if widest > 1 else 0
        return Settings(prefetch, self.stages, self._pin_memory, self.device, self._seconds)

    def required_batch_size(self) -> int:
        if self.batch_size is None:
            raise ValueError(
                "No batch size is set. Pass batch_size= when you create the buffer, or to sample()."
            )
        return self.batch_size

    def own_seed(self) -> int:
        if self.process != os.getpid():  # forked: the parent's threads are not here
            resume, sampled = self.resume, self._sampled
            self.forget_passes()
            self.resume = resume and Progress.revive(resume.save(self.feed), self.feed)
            if sampled is not None and not self.feed.shared:
                self._sampled = Progress.revive(sampled.save(self.feed), self.feed)
        lane = 0 if get_worker_info() else self.feed.lane()
        return int(derive(self._seed, lane)) if lane else self._seed

    def run(self, progress: Progress, settings: Settings) -> Pass:
        if progress is not self._sampled:
            self.warn_of_bypass()
        self.feed.before_pass()
        running = Pass(self.feed, progress, settings)
        self._passes.add(running)
        if settings.idle_workers is not None:
            self._idle_workers.add(settings.idle_workers)
        return running

    def claim_epoch(self, at_least: int = 0) -> int:
        with self.feed.saver.lock:
            self._next_epoch = max(self._next_epoch, at_least) + 1
            return self._next_epoch - 1

    def take_resume(self) -> Progress | None:
        """The pass that a checkpoint left. An epoch over rows that were dropped is at its end."""
        progress, feed = self.resume, self.feed
        if progress and progress.outdated(feed) and feed.schedule.exhausts and not progress.cycle:
            progress.pending.clear()
            progress.limit, progress.era = progress.handed_out, feed.era()
        self.latest, self.resume = progress or self.latest, None
        return progress

    def begin_pass(self) -> Pass:
        seed, batch_size, info = self.own_seed(), self.required_batch_size(), get_worker_info()
        settings, worker = self.settings(), (0, 1)
        if info is not None:
            # Workers cannot share a count of epochs, but they all know their loader's seed, which
            # is new each time that they are.
            if self._worker_seed is None:
                self._worker_seed = (info.seed - info.id) % 2**63
            seed, worker = derive(seed, self._worker_seed), (info.id, info.num_workers)
            if settings.pin_memory or settings.device is not None or self.feed.on_device:
                raise ValueError(
                    "A DataLoader's workers cannot pin batches or put them on a device. Use "
                    "ReplayLoader, or give pin_memory=True to the DataLoader instead."
                )
            self.check_worker(new_pass=True)
        progress = self.take_resume()
        if progress is not None and info is not None and not self._loaded_in_worker:
            if not progress.finished(self.feed):  # the parent would hand it out in every epoch
                message = "A stock DataLoader's workers cannot continue a saved pass."
                warnings.warn(f"{message} Use ReplayLoader for that.", stacklevel=2)
            progress = None
        plain = progress and (
            progress.world,
            (progress.worker, progress.workers),
            progress.limit,
        ) == (1, worker, None)
        # A worker must not skip to the next epoch while another has batches of this one to go.
        over = progress and (progress.finished(self.feed) if info is None else progress.ended)
        if progress is None or not plain or over:
            progress = Progress(
                seed, self.claim_epoch(), batch_size, worker=worker[0], workers=worker[1]
            )
        self.latest = progress
        return self.run(progress, settings)

    def check_worker(self, new_pass: bool = False) -> None:
        info = get_worker_info()
        self.feed.check_worker(info is not None and info.num_workers > 1, new_pass)

    def begin_sampling(self, batch_size: int) -> Pass:
        seed = derive(self.own_seed(), _SAMPLE_BRANCH)
        info = get_worker_info()
        if info is not None:  # each worker of each epoch starts from the same copy
            seed = derive(seed, info.seed % 2**63)
            if not (self.sampling_in_worker or self._loaded_in_worker):
                self._sampled = None
            self.sampling_in_worker = True

        if (running := self.sampling) is not None and running.stage_settings != stage_settings(
            self.stages
        ):
            self.stop_sampling()
        with self.feed.saver.lock:
            if self.sampling is None:
                if self._sampled is None:
                    self._sampled = Progress(seed, 0, self.batch_size or batch_size, cycle=True)
                running = self.run(self._sampled, self.settings())
                self._close_sampling = close_with(self, running)
                self.sampling = running
            return self.sampling

    def stop_sampling(self) -> None:
        running, self.sampling = self.sampling, None  # the name keeps it alive to be closed
        if running is not None:
            self._close_sampling()

    def _signature(self) -> dict[str, Any]:
        return {"batch_size": self.batch_size, **self.feed.saver.signature()}

    def _parts(
        self, rows: SavedRows, progress: Progress | None, extra: Any, unsaved: Unsaved | None = None
    ) -> Any:
        self.own_seed()
        # In a stock DataLoader's worker, priorities are the parent's to save.
        yield from self.feed.saver.parts("0/", rows, get_worker_info() is None, unsaved)
        position = {
            "seed": self._seed,
            "worker_seed": self._worker_seed,
            "next_epoch": self._next_epoch,
            "signature": self._signature(),
            "pass": progress and progress.save(self.feed),
            "sample": self._sampled and self._sampled.save(self.feed),
            "loader": extra,
        }
        yield "position", position

    def state(self, rows: SavedRows, progress: Progress | None = None, extra: Any = None) -> Any:
        with self.feed.saver.lock:
            saved = self._parts(rows, progress or self.resume or self.latest, extra)
            return folder.to_state(saved)

    def dump(
        self,
        path: Place,
        rows: SavedRows,
        progress: Progress | None = None,
        extra: Any = None,
        earlier: Place | None = None,
        wait: bool = True,
    ) -> Future[None] | None:
        def parts(unsaved: Unsaved | None) -> Any:
            return self._parts(rows, progress or self.resume or self.latest, extra, unsaved)

        self.own_seed()
        return self._saves.save(path, parts, earlier, wait)

    def restore(self, saved: SavedParts) -> Any:
        """Take on a checkpoint, and return what a loader added to it."""
        return self.restore_from(lambda take_on: take_on(saved))

    def restore_from(self, read: Callable[[Callable[[SavedParts], Any]], Any]) -> Any:
        if not self.feed.saver.is_held_here():
            self.own_seed()
            self.stop_sampling()
            self._saves.await_background()
        with self.feed.saver.between_saves():
            return read(self._restore)

    def _restore(self, saved: SavedParts) -> Any:
        feed, signature = self.feed, self._signature()
        position = upgrade.position(saved, saved.version, signature)
        with contextlib.ExitStack() as drafts:
            restored = feed.saver.restore(drafts, saved, "0/")
            seed = position["seed"]
            goes_on = position["signature"] == signature and restored.same_places
            if not goes_on and (position["pass"] or position["sample"]):
                seed = derive(seed, restored.sampled)  # or sample() would repeat the saved draws
                warnings.warn(
                    "The checkpoint was saved with another sampler, view, batch size or capacity. "
                    "Its rows are loaded, and sampling begins afresh.",
                    stacklevel=2,
                )
            restored.commit()
        self.resume, self._sampled = (
            Progress.revive(position[name], feed) if goes_on and position[name] else None
            for name in ("pass", "sample")
        )
        self._seed, self._next_epoch = seed, position["next_epoch"]
        self._worker_seed = position["worker_seed"]
        self._loaded_in_worker = get_worker_info() is not None
        self.latest = self.sampling = None
        self._marks = [(time.monotonic(), restored.written, restored.sampled)] * 2
        return position["loader"]

    def stats(self) -> dict[str, float]:
        stats, now = self.feed.stats(), time.monotonic()
        if now - self._marks[1][0] >= _RATE_WINDOW:
            self._marks = [self._marks[1], (now, stats["written"], stats["sampled"])]
        since, written, sampled = self._marks[0]
        stats["fill"] = stats["rows"] / stats["capacity"]
        stats["writes_per_second"] = (stats["written"] - written) / (now - since)
        stats["samples_per_second"] = (stats["sampled"] - sampled) / (now - since)
        stats["replay_ratio"] = stats["sampled"] / max(stats["written"], 1)
        seconds = dict(self._seconds)
        stats["wait_seconds"] = seconds.pop("", 0.0)
        return stats | {f"stage_seconds/{name}": spent for name, spent in seconds.items()}

    def close(self) -> None:
        self.own_seed()
        self.stop_sampling()
        for running in list(self._passes):
            running.close()
        for workers in list(self._idle_workers):
            workers.close()
        self._saves.await_background()
        self._saves.raise_unheard_failure()
