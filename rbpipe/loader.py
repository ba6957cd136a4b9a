"""A buffer's batches in epochs of known length, split among ranks and workers."""

import dataclasses
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as distributed

from rbpipe.arguments import count, optional_count
from rbpipe.checkpoint import folder
from rbpipe.iteration.iterators import AsyncBatchIterator, BatchIterator
from rbpipe.iteration.local import StoreFeed
from rbpipe.iteration.passes import Pass
from rbpipe.iteration.progress import Progress
from rbpipe.iteration.source import ReplaySource
from rbpipe.native import derive
from rbpipe.pipeline.transfer import can_pin
from rbpipe.sampling.view import View
from rbpipe.settings import FixedArguments
from rbpipe.storage.kinds import available_device

_RANK_BRANCH = -3


def rank_and_world() -> tuple[int, int]:
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def from_all_ranks(value: Any) -> list[Any]:
    values = [value] * rank_and_world()[1]
    if len(values) > 1:
        distributed.all_gather_object(values, value)
    return values


class LoaderOptions(NamedTuple):
    """The keywords of ``ReplayLoader``, which are fixed once it exists."""

    batches_per_epoch: int | None
    num_workers: int
    pin_memory: bool | None
    device: str | torch.device | None
    shard: bool
    multiprocessing_context: str | None


class Steering(NamedTuple):
    """What a trainer decides about a loader's epochs. See ``steer``."""

    repeat_first_epoch: bool = False  # as validation does
    before_epoch: Callable[[], None] | None = None  # not called for one that a checkpoint continues
    before_batch: Callable[[], None] | None = None
    is_mid_epoch: Callable[[], bool] | None = None  # asked once, after a checkpoint was loaded


class _EpochListener:
    """Stands where Lightning looks for a sampler to tell the trainer's epoch."""

    def __init__(self) -> None:
        self.epoch: int | None = None

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch


class ReplayLoader(FixedArguments):
    """Iterates a buffer like a ``DataLoader``. ``len()`` counts batches.

    Args:
        buffer: A buffer or a ``Mixture``, with its ``batch_size`` set.
        batches_per_epoch: The length of an epoch. Without it, that is one pass of a sampler that
            runs out, and endless for the others. With it, a sampler that runs out goes on in each
            epoch where it stopped.
        num_workers: Processes that gather batches and run the stages.
        pin_memory: Put batches in pinned memory. By default, as the buffer does.
        device: Move batches to this device. By default, as the buffer does.
        shard: Under DDP, the ranks hold the same rows, and each gets a share of them. If false,
            each rank samples its own buffer.
        multiprocessing_context: How to start workers: ``"fork"``, ``"spawn"`` or ``"forkserver"``.
    """

    batch_sampler = None  # Lightning expects one beside `sampler`
    _fixed_arguments = LoaderOptions._fields

    def __init__(
        self,
        buffer: ReplaySource,
        *,
        batches_per_epoch: int | None = None,
        num_workers: int = 0,
        pin_memory: bool | None = None,
        device: str | torch.device | None = None,
        shard: bool = True,
        multiprocessing_context: str | None = None,
    ) -> None:
        options = LoaderOptions(
            optional_count("batches_per_epoch", batches_per_epoch),
            count("num_workers", num_workers, least=0),
            pin_memory if pin_memory is None else can_pin(pin_memory),
            device,
            shard,
            multiprocessing_context,
        )
        self.sampler = _EpochListener()
        self._epochs = Epochs(buffer, options, self.sampler)
        self.buffer, self.batch_size = buffer, self._epochs.batch_size

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("sampler", "batch_sampler") and "_epochs" in vars(self):
            raise AttributeError(f"A ReplayLoader uses no {name}. Give the buffer a sampler=.")
        super().__setattr__(name, value)

    @property
    def internals(self) -> "Epochs":
        """For rbpipe's integrations. It follows assignments to ``buffer`` and ``batch_size``."""
        if self.buffer is not self._epochs.buffer:
            if self._epochs.steering != Steering():
                raise RuntimeError("This loader feeds a trainer. Assign the DataModule's buffer.")
            self._epochs = Epochs(self.buffer, self._epochs.options, self.sampler)
        self._epochs.batch_size = count("batch_size", self.batch_size)
        return self._epochs

    def __len__(self) -> int:
        return self.internals.length()

    def __iter__(self) -> Iterator[Any]:
        """A new epoch, which begins at its first ``next``."""
        return self.internals.batches()

    def __aiter__(self) -> AsyncBatchIterator:
        return AsyncBatchIterator(self.internals.batches(joins=False))

    def state_dict(self) -> dict[str, Any]:
        """The position and priorities, with a fingerprint in place of the rows."""
        return self.internals.state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next epoch continue the saved one. The buffer must hold the same rows."""
        self.internals.load_state(state)


def steer(loader: ReplayLoader, steering: Steering) -> "Epochs":
    """The one way for a trainer's integration to control a loader, and to see behind it."""
    epochs = loader.internals
    epochs.steering = steering
    return epochs


class Epochs:
    """The work of a ``ReplayLoader``: it begins, continues and saves passes over the buffer."""

    def __init__(
        self, buffer: ReplaySource, options: LoaderOptions, listener: _EpochListener
    ) -> None:
        if not isinstance(buffer, ReplaySource):
            raise TypeError(
                f"ReplayLoader needs a buffer or a Mixture, not {type(buffer).__name__}."
            )
        self.buffer, self.options, self.steering = buffer, options, Steering()
        self._runner = runner = buffer.internals
        self.batch_size = runner.required_batch_size()
        self.device = runner.device if options.device is None else available_device(options.device)
        if options.num_workers and runner.feed.on_device:
            raise ValueError("Workers cannot read a storage on a device. Use num_workers=0.")
        if options.num_workers and runner.feed.can_lapse and not runner.feed.shared:
            raise ValueError(
                "Rows leave this buffer as it is sampled, so workers need shared=True."
            )
        if options.multiprocessing_context is not None and not options.num_workers:
            raise ValueError("multiprocessing_context needs num_workers above 0.")
        self._listener = listener
        self._progress: Progress | None = None
        self._trainer_epoch: int | None = None  # in which `_progress` began
        self._resuming = False

    @property
    def endless(self) -> bool:
        return self.options.batches_per_epoch is None and not self._runner.feed.schedule.exhausts

    @property
    def rate_limited(self) -> bool:
        return self._runner.feed.gate.limits

    @property
    def can_lapse(self) -> bool:
        return self._runner.feed.can_lapse

    @property
    def shared_with_workers(self) -> bool:
        return self._runner.feed.shared

    @property
    def views(self) -> list[View]:
        """Those of a single buffer."""
        feed = self._runner.feed
        return feed.store.setup.views if isinstance(feed, StoreFeed) else []

    @property
    def live(self) -> bool:
        """Whether the buffer is written during training, so that a checkpoint needs its rows."""
        return self._runner.feed.saver.live

    @property
    def ran_dry(self) -> bool:
        """Whether the last epoch was cut short by ``finish()``, as every later one would be."""
        return self._progress is not None and self._progress.dry

    @property
    def has_saved_epoch(self) -> bool:
        """Whether a checkpoint was loaded whose epoch can be continued."""
        return self._runner.resume is not None

    def expect_writes(self, expected: bool) -> None:
        """Training begins. Unless ``expected``, the rows count as fixed until they are written."""
        self._runner.feed.saver.expect_writes(expected)

    def length(self) -> int:
        if self.endless:
            raise TypeError("This sampler never runs out. For a length, set batches_per_epoch.")
        feed, world = self._runner.feed, self._place()[1]
        return self.options.batches_per_epoch or feed.schedule.length(self.batch_size, world)

    def batches(self, joins: bool = True) -> BatchIterator:
        return BatchIterator(self._begin, self.steering.before_batch, joins=joins)

    def _place(self) -> tuple[int, int]:
        return rank_and_world() if self.options.shard else (0, 1)

    def _begin(self) -> Pass:
        runner, options, progress = self._runner, self.options, self._continued()
        if progress is None:
            if self.steering.before_epoch is not None:
                self.steering.before_epoch()
            progress = self._fresh()
        self._progress, self._trainer_epoch = progress, self._listener.epoch
        if not self.steering.repeat_first_epoch:
            runner.latest = progress
        settings = runner.settings()._replace(
            device=self.device,
            workers=options.num_workers,
            start_method=options.multiprocessing_context,
        )
        if options.pin_memory is not None:
            settings = settings._replace(pin_memory=options.pin_memory)
        if runner.prefetch is None and options.num_workers:
            settings = settings._replace(prefetch=max(settings.prefetch, 2 * options.num_workers))
        return runner.run(progress, settings)

    def _continued(self) -> Progress | None:
        """The pass that a checkpoint left unfinished, if this epoch is its continuation."""
        runner, resuming, self._resuming = self._runner, self._resuming, False
        if self.steering.repeat_first_epoch or (progress := runner.take_resume()) is None:
            return None
        if not self._fits(progress):
            self._abandon(progress, "loader, batch size or number of ranks")
            return None
        if progress.rank != (rank := self._place()[0]):  # Lightning hands each the first's state
            progress.rank = rank
            progress.pending.clear()
        self._progress = progress
        # A trainer knows best, for it may have ended the epoch early.
        if self.steering.is_mid_epoch is not None:
            return progress if self.steering.is_mid_epoch() else None
        epoch, saved_epoch = self._listener.epoch, self._trainer_epoch if resuming else None
        if epoch is not None and saved_epoch is not None:
            return progress if epoch == saved_epoch else None
        return None if progress.finished(runner.feed) else progress

    def _fits(self, progress: Progress) -> bool:
        return (
            progress.world == self._place()[1]
            and progress.cycle == self._cycles
            and progress.workers == 1
            and progress.batch_size == self.batch_size
        )

    @property
    def _cycles(self) -> bool:
        return self.options.batches_per_epoch is not None and self._runner.feed.schedule.exhausts

    def _fresh(self) -> Progress:
        runner, before, length = self._runner, self._progress, self.options.batches_per_epoch
        (rank, world), seed = self._place(), runner.own_seed()
        repeats = self.steering.repeat_first_epoch
        epoch = 0 if repeats else runner.claim_epoch(at_least=self._listener.epoch or 0)
        if world > 1 and runner.feed.uses_rows_up:
            raise ValueError(
                "Ranks cannot share out rows that are used up, since each would use up its own "
                "copy. Pass shard=False, with a buffer for each rank or one with shared=True."
            )
        if world > 1:
            seed, epoch = self._agree(seed, epoch)
        elif own_rank := rank_and_world()[0]:
            seed = derive(derive(seed, _RANK_BRANCH), own_rank)
        if not self._cycles:
            return Progress(seed, epoch, self.batch_size, rank, world, limit=length)
        assert length is not None
        if before is None or repeats or before.outdated(runner.feed):
            return Progress(seed, epoch, self.batch_size, rank, world, True, length)
        limit = before.handed_out + length
        going_on = Progress(before.seed, before.epoch, self.batch_size, rank, world, True, limit)
        return dataclasses.replace(going_on, handed_out=before.handed_out, cursor=before.cursor)

    def _agree(self, seed: int, epoch: int) -> tuple[int, int]:
        """Every rank takes the first one's order, and all fail together if their rows differ."""
        feed = self._runner.feed
        facts = {
            "rows": len(feed),
            "batch size": self.batch_size,
            "batches_per_epoch": self.options.batches_per_epoch,
            "sampler or views": feed.saver.signature(),
            "contents": feed.saver.fingerprint(),
        }
        ranks = from_all_ranks((seed, epoch, facts))
        for name in facts:
            for rank, (_, _, theirs) in enumerate(ranks):
                if theirs[name] != ranks[0][2][name]:
                    raise RuntimeError(
                        f"Ranks 0 and {rank} differ in their {name} ({ranks[0][2][name]} and "
                        f"{theirs[name]}), so they cannot share an epoch. Give all ranks the same "
                        "data, or pass shard=False if each has a buffer of its own."
                    )
        return ranks[0][:2]

    def bookmark(self) -> Progress:
        """Where the running epoch is now, for a later save to continue from."""
        assert self._progress is not None
        return dataclasses.replace(self._progress, pending=deque(self._progress.pending))

    def state(self, bookmark: Progress | None = None) -> dict[str, Any]:
        return self._runner.state("none", self._to_save(bookmark), self._extra())

    def dump(self, path: Path, earlier: Path | None, bookmark: Progress | None = None) -> None:
        """Save the state with any live rows. Parts that ``earlier`` holds are linked from there."""
        self._runner.dump(path, "live", self._to_save(bookmark), self._extra(), earlier)

    def _to_save(self, bookmark: Progress | None) -> Progress | None:
        return bookmark or self._runner.resume or self._progress

    def _extra(self) -> dict[str, Any]:
        return {
            "trainer_epoch": self._trainer_epoch,
            "batches_per_epoch": self.options.batches_per_epoch,
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._take_on(self._runner.restore(folder.from_state(state)))

    def load_dump(self, path: Path) -> None:
        self._take_on(self._runner.restore_from(lambda take_on: folder.read(path, take_on)))
        self._runner.feed.saver.end_episodes()  # no checkpoint holds the environments

    def _take_on(self, extra: dict[str, Any] | None) -> None:
        extra = extra or {}
        self._progress, self._resuming = None, True
        self._trainer_epoch = extra.get("trainer_epoch")
        progress, length = self._runner.resume, self.options.batches_per_epoch
        if progress is not None and extra.get("batches_per_epoch") != length:
            self._abandon(progress, "batches_per_epoch")

    def _abandon(self, progress: Progress, changed: str) -> None:
        self._runner.resume = None
        if not progress.finished(self._runner.feed):
            message = f"The saved epoch had another {changed}, so a new one begins in its place."
            warnings.warn(message, stacklevel=5)
