"""What a buffer, a mixture and a cluster's client share: iterating, sampling and saving."""

import os
import sys
import time
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch.utils.data import IterableDataset, IterDataPipe, get_worker_info

from rbpipe.arguments import MOST_AT_ONCE, amount, count, optional_count
from rbpipe.atomic import Change, atomically
from rbpipe.checkpoint import folder
from rbpipe.iteration.feed import Feed, SavedRows
from rbpipe.iteration.iterators import AsyncBatchIterator, BatchIterator, close_with
from rbpipe.iteration.passes import END, Pass, Settings
from rbpipe.iteration.progress import Progress
from rbpipe.native import derive
from rbpipe.pipeline.adapters import BatchPipe
from rbpipe.pipeline.stage import Stage, Transform, as_stages
from rbpipe.pipeline.transfer import can_pin
from rbpipe.settings import FixedArguments, Use, own
from rbpipe.state.limiter import BufferFinished
from rbpipe.storage.kinds import available_device

if TYPE_CHECKING:
    from torchdata.nodes import BaseNode

_SAMPLE_BRANCH = -2
_RATE_WINDOW = 1.0


def choose_seed(seed: int | None, generator: torch.Generator | None) -> int:
    if seed is not None and generator is not None:
        raise ValueError("Give seed or generator, not both.")
    if seed is not None:
        return count("seed", seed, least=0) % 2**63
    device = "cpu" if generator is None else generator.device
    return int(torch.randint(2**62, (), generator=generator, device=device))


class _StageListener:
    """Restarts the endless pass of ``sample()``, which would never see a stage's new setting."""

    use = Use.NONE

    def __init__(self, source: "ReplaySource") -> None:
        self._restart = weakref.WeakMethod(source._stop_sampling)

    def setting_changed(self) -> None:
        if restart := self._restart():
            restart()


class ReplaySource(FixedArguments, IterableDataset[Any]):
    """The base of ``ReplayBuffer``, ``Mixture`` and ``RayReplayBuffer``."""

    _fixed_arguments: tuple[str, ...] = (
        *("prefetch", "transform", "pin_memory", "device", "seed", "generator", "priority_key"),
        *("views", "dtypes", "text", "limiter", "alpha", "beta", "eps"),
    )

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
        self._feed, self._seed = feed, seed
        self._batch_size = optional_count("batch_size", batch_size)
        self._prefetch = optional_count("prefetch", prefetch, 0, MOST_AT_ONCE)
        self._stages = as_stages(transform)
        self._check_stages(self._stages)
        self._listen_to_stages()
        self._pin_memory = can_pin(pin_memory)
        self._device = None if device is None else available_device(device)
        if self._batch_size is not None:
            feed.check_batch_size(self._batch_size)
        self._next_epoch = 0
        self._worker_seed: int | None = None
        self._loaded_in_worker = self._sampling_in_worker = False
        self._forget_passes()

    def _listen_to_stages(self) -> None:
        self._stage_listener = _StageListener(self)
        own(self._stage_listener, *self._stages)

    def _forget_passes(self) -> None:
        self._process = os.getpid()
        self._latest: Progress | None = None  # of the pass that began last
        self._resume: Progress | None = None  # from a checkpoint, for the next pass
        self._sampled: Progress | None = None  # of sample(), which is one endless pass
        self._sampling: Pass | None = None
        self._passes: weakref.WeakSet[Pass] = weakref.WeakSet()
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._marks: list[tuple[float, ...]] = [(time.monotonic(), *self._feed.totals())] * 2

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = {
            **self.__dict__,
            "_sampling": None,
            "_passes": None,
            "_process": None,
            "_stage_listener": None,
            "_close_sampling": None,
        }
        for name in ("_resume", "_sampled"):
            state[name] = state[name] and state[name].save(self._feed)
        return {**state, "_latest": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _passes=weakref.WeakSet(), _process=os.getpid())
        self._listen_to_stages()
        for name in ("_resume", "_sampled"):
            setattr(self, name, state[name] and Progress.revive(state[name], self._feed))
        if self._feed.shared:
            self._sampled = None

    @property
    def batch_size(self) -> int | None:
        return self._batch_size

    def __len__(self) -> int:
        """The number of rows held. For the number of batches, use a ``ReplayLoader``."""
        return len(self._feed)

    def _check_stages(self, stages: tuple[Stage, ...]) -> None:
        widest = max((stage.concurrency for stage in stages), default=1)
        if self._prefetch is not None and widest > self._prefetch + 1:
            raise ValueError(
                f"A stage has concurrency={widest}, but prefetch={self._prefetch} allows only "
                f"{self._prefetch + 1} batches in the pipeline. Raise prefetch, or leave it unset."
            )

    def append_transform(self, transform: Transform) -> Self:
        """Add stages after the others, for ``sample()`` and for passes that begin from now on."""
        stages = self._stages + as_stages(transform)
        self._check_stages(stages)
        self._stages = stages
        self._listen_to_stages()
        self._stop_sampling()
        return self

    def _settings(self) -> Settings:
        prefetch = self._prefetch
        self._check_stages(self._stages)
        if prefetch is None:
            widest = max((stage.concurrency for stage in self._stages), default=1)
            prefetch = widest if widest > 1 else 0
        return Settings(prefetch, self._stages, self._pin_memory, self._device, self._seconds)

    def _required_batch_size(self) -> int:
        if self._batch_size is None:
            raise ValueError(
                "No batch size is set. Pass batch_size= when you create the buffer, or to sample()."
            )
        return self._batch_size

    def _own_seed(self) -> int:
        if self._process != os.getpid():  # forked: the parent's threads are not here
            resume, sampled = self._resume, self._sampled
            self._forget_passes()
            self._resume = resume and Progress.revive(resume.save(self._feed), self._feed)
            if sampled is not None and not self._feed.shared:
                self._sampled = Progress.revive(sampled.save(self._feed), self._feed)
        lane = 0 if get_worker_info() else self._feed.lane()
        return int(derive(self._seed, lane)) if lane else self._seed

    def _run(self, progress: Progress, settings: Settings) -> Pass:
        if progress is not self._sampled:
            self._warn_of_overridden_sample()
        running = Pass(self._feed, progress, settings)
        self._passes.add(running)
        return running

    def _claim_epoch(self, at_least: int = 0) -> int:
        def claim() -> int:
            self._next_epoch = max(self._next_epoch, at_least) + 1
            return self._next_epoch - 1

        return self._feed.hold(claim)

    def _take_resume(self) -> Progress | None:
        """The pass that a checkpoint left. An epoch over rows that were dropped is at its end."""
        progress, feed = self._resume, self._feed
        if progress and progress.outdated(feed) and feed.exhausts and not progress.cycle:
            progress.pending.clear()
            progress.limit, progress.era = progress.done[0], feed.era()
        self._latest, self._resume = progress or self._latest, None
        return progress

    def _begin_pass(self) -> Pass:
        seed, batch_size, info = self._own_seed(), self._required_batch_size(), get_worker_info()
        settings, worker = self._settings(), (0, 1)
        if info is not None:
            # Workers cannot share a count of epochs, but they all know their loader's seed, which
            # is new each time that they are.
            if self._worker_seed is None:
                self._worker_seed = (info.seed - info.id) % 2**63
            seed, worker = derive(seed, self._worker_seed), (info.id, info.num_workers)
            if settings.pin_memory or settings.device is not None or self._feed.on_device:
                raise ValueError(
                    "A DataLoader's workers cannot pin batches or put them on a device. Use "
                    "ReplayLoader, or give pin_memory=True to the DataLoader instead."
                )
            self._feed.forget_copy_checks()
            self._check_copy()
        progress = self._take_resume()
        if progress is not None and info is not None and not self._loaded_in_worker:
            if not progress.finished(self._feed):  # the parent would hand it out in every epoch
                message = "A stock DataLoader's workers cannot continue a saved pass."
                warnings.warn(f"{message} Use ReplayLoader for that.", stacklevel=2)
            progress = None
        plain = progress and (progress.world, progress.worker, progress.limit) == (1, worker, None)
        # A worker must not skip to the next epoch while another has batches of this one to go.
        over = progress and (progress.finished(self._feed) if info is None else progress.ended)
        if progress is None or not plain or over:
            progress = Progress(seed, self._claim_epoch(), batch_size, worker=worker)
        self._latest = progress
        return self._run(progress, settings)

    def _check_copy(self) -> None:
        info = get_worker_info()
        self._feed.check_copy(split=info is not None and info.num_workers > 1)

    def __iter__(self) -> Iterator[Any]:
        """A new pass, which begins at its first ``next``."""
        return BatchIterator(
            self._begin_pass, after=self._check_copy if get_worker_info() else None
        )

    def __aiter__(self) -> AsyncBatchIterator:
        return AsyncBatchIterator(BatchIterator(self._begin_pass, joins=False))

    def sample(
        self, batch_size: int | None = None, return_info: bool = False, timeout: float | None = None
    ) -> Any:
        """One batch. A sampler that runs out goes on to its next epoch.

        Args:
            batch_size: In place of the buffer's own. Such a batch is not prefetched.
            return_info: Return ``(batch, info)``, with ``index`` and its kin in a dict.
            timeout: Seconds to wait for rows or for the limiter, before a ``TimeoutError``.
        """
        if batch_size is None:
            batch_size = self._batch_size or self._required_batch_size()
        elif type(batch_size) is not int or batch_size < 1:
            batch_size = count("batch_size", batch_size)
        running = self._sampling
        if running is None or self._process != os.getpid():
            running = self._begin_sampling(batch_size)
        taken = running.take(batch_size, timeout and amount("timeout", timeout), True)
        if self._sampling_in_worker:
            self._feed.check_copy(split=False)
        if taken is END:
            raise BufferFinished("The buffer is finished or closed, and has no batch left to give.")
        return (taken[0], taken[1].info()) if return_info else taken[0]

    def _begin_sampling(self, batch_size: int) -> Pass:
        seed = derive(self._own_seed(), _SAMPLE_BRANCH)
        info = get_worker_info()
        if info is not None:  # each worker of each epoch starts from the same copy
            seed = derive(seed, info.seed % 2**63)
            if not (self._sampling_in_worker or self._loaded_in_worker):
                self._sampled = None
            self._sampling_in_worker = True

        def begin() -> Pass:
            if self._sampling is None:
                if self._sampled is None:
                    self._sampled = Progress(seed, 0, self._batch_size or batch_size, cycle=True)
                running = self._run(self._sampled, self._settings())
                self._close_sampling = close_with(self, running)
                self._sampling = running
            return self._sampling

        return self._feed.hold(begin)

    def _stop_sampling(self) -> None:
        running, self._sampling = self._sampling, None  # the name keeps it alive to be closed
        if running is not None:
            self._close_sampling()

    def _warn_of_overridden_sample(self) -> None:
        if type(self).sample is not ReplaySource.sample:
            warnings.warn(
                f"These batches do not come from {type(self).__name__}.sample, which runs only "
                "when you call it. To change every batch, pass transform= to the buffer.",
                stacklevel=2,
            )

    def as_datapipe(self) -> IterDataPipe[Any]:
        """The batches as a ``torch.utils.data.IterDataPipe``, already split among any workers."""
        return BatchPipe(self)

    def as_node(self) -> "BaseNode[Any]":
        """The batches as a ``torchdata.nodes`` node. Each ``reset`` begins a pass."""
        from rbpipe.pipeline.node import BatchNode

        return BatchNode(self, lambda: self._state("none"), self.load_state_dict)

    def _parts(self, rows: SavedRows, progress: Progress | None, extra: Any = None) -> Any:
        self._own_seed()
        # In a stock DataLoader's worker, priorities are the parent's to save.
        yield from self._feed.parts("0/", rows, priorities=get_worker_info() is None)
        position = {
            "seed": self._seed,
            "worker_seed": self._worker_seed,
            "next_epoch": self._next_epoch,
            "signature": [self._batch_size, self._feed.signature()],
            "pass": progress and progress.save(self._feed),
            "sample": self._sampled and self._sampled.save(self._feed),
            "loader": extra,
        }
        yield "position", position

    def _state(self, rows: SavedRows, progress: Progress | None = None, extra: Any = None) -> Any:
        def save() -> Any:
            saved = self._parts(rows, progress or self._resume or self._latest, extra)
            return folder.to_state(saved)

        return self._feed.hold(save)

    def _dump(
        self,
        path: str | Path,
        rows: SavedRows,
        progress: Progress | None = None,
        extra: Any = None,
        earlier: Path | None = None,
    ) -> None:
        def save() -> None:
            parts = self._parts(rows, progress or self._resume or self._latest, extra)
            stats = self._feed.stats()
            nbytes = int(stats["bytes"] * stats["rows"] / stats["capacity"])
            folder.save(path, parts, nbytes, earlier)

        self._feed.hold(save)

    def _restore(self, saved: Mapping[str, Any]) -> Any:
        """Take on a checkpoint, and return what a loader added to it."""
        return self._restore_from(lambda take_on: take_on(saved))

    def _restore_from(self, read: Callable[[Callable[[Mapping[str, Any]], Any]], Any]) -> Any:
        # Like a save, this takes the buffer's lock before a folder's, or each could wait for ever.
        self._feed.check_not_interrupting()
        self._own_seed()
        self._stop_sampling()
        return self._feed.hold(read, lambda saved: atomically(self._prepare_restore, saved))

    def _prepare_restore(self, change: Change, saved: Mapping[str, Any]) -> Any:
        feed, position = self._feed, saved["position"]
        same_use = position["signature"] == [self._batch_size, feed.signature()]
        restored = feed.restore(change, saved, "0/")
        seed, resume, sampled = position["seed"], None, None
        if same_use and restored.same_places:
            resume, sampled = (
                position[name] and Progress.revive(position[name], feed, restored.era)
                for name in ("pass", "sample")
            )
        elif position["pass"] or position["sample"]:
            seed = derive(seed, restored.sampled)  # or sample() would repeat the saved run's draws
            warnings.warn(
                "The checkpoint was saved with another sampler, view, batch size or capacity. Its "
                "rows are loaded, and sampling begins afresh.",
                stacklevel=2,
            )
        change.assign(
            self,
            _seed=seed,
            _next_epoch=position["next_epoch"],
            _worker_seed=position["worker_seed"],
            _loaded_in_worker=get_worker_info() is not None,
            _latest=None,
            _resume=resume,
            _sampled=sampled,
            _sampling=None,
            _marks=[(time.monotonic(), restored.written, restored.sampled)] * 2,
        )
        return position["loader"]

    def dumps(self, path: str | Path) -> None:
        """Save everything to a folder, atomically. Saving there again writes only what changed."""
        self._dump(path, "all")

    def loads(self, path: str | Path) -> None:
        """Replace everything with a saved state, or fail and change nothing."""
        self._restore_from(lambda take_on: folder.read(path, take_on))

    def state_dict(self) -> dict[str, Any]:
        """What ``dumps`` saves, as plain containers and tensors."""
        # torchdata asks for the state at every step or checkpoint, and offers no way to say what
        # for. It gets a fingerprint in place of rows that do not change.
        caller: Any = sys._getframe(1)
        while caller.f_code.co_name == "state_dict" and caller.f_locals.get("self") is self:
            caller = caller.f_back  # a subclass's override
        if caller.f_globals.get("__name__", "").startswith("torchdata."):
            return self._state("none" if get_worker_info() else "live")
        return self._state("all")

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._restore(folder.from_state(state))

    def stats(self) -> dict[str, float]:
        """The buffer's health. Rates cover the time since an earlier call, a second or more ago."""
        stats, now = self._feed.stats(), time.monotonic()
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
        """End every pass, with its threads and workers."""
        self._own_seed()
        self._stop_sampling()
        for running in list(self._passes):
            running.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
