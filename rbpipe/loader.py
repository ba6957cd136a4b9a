"""A buffer's batches in epochs of known length, split among ranks and workers."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as distributed

from rbpipe.arguments import count, optional_count
from rbpipe.checkpoint import folder
from rbpipe.iteration.iterators import AsyncBatchIterator, BatchIterator
from rbpipe.iteration.passes import Pass
from rbpipe.iteration.progress import Progress
from rbpipe.iteration.source import ReplaySource
from rbpipe.native import derive
from rbpipe.pipeline.transfer import can_pin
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


class _EpochListener:
    """Stands where Lightning looks for a sampler to tell the trainer's epoch."""

    def __init__(self) -> None:
        self.epoch: int | None = None

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch


class ReplayLoader:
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
        if not isinstance(buffer, ReplaySource):
            raise TypeError(
                f"ReplayLoader needs a buffer or a Mixture, not {type(buffer).__name__}."
            )
        self.buffer, self.batch_size = buffer, buffer._required_batch_size()
        self._length = optional_count("batches_per_epoch", batches_per_epoch)
        self._workers = count("num_workers", num_workers, least=0)
        self._pin_memory = buffer._pin_memory if pin_memory is None else can_pin(pin_memory)
        self._device = buffer._device if device is None else available_device(device)
        self._shard, self._start_method = shard, multiprocessing_context
        if self._workers and buffer._feed.on_device:
            raise ValueError("Workers cannot read a storage on a device. Use num_workers=0.")
        if multiprocessing_context is not None and not self._workers:
            raise ValueError("multiprocessing_context needs num_workers above 0.")
        self.sampler = _EpochListener()
        self._progress: Progress | None = None
        self._trainer_epoch: int | None = None  # in which `_progress` began
        self._resuming = False
        self._fixed_epoch: int | None = None  # for validation, which repeats one epoch
        self._before_batch: Callable[[], None] | None = None
        self._on_begin: Callable[[], None] | None = None
        self._mid_epoch: Callable[[], bool] | None = None  # asks the trainer, after a resume

    def _place(self) -> tuple[int, int]:
        return rank_and_world() if self._shard else (0, 1)

    def __len__(self) -> int:
        if self._endless:
            raise TypeError("This sampler never runs out. For a length, set batches_per_epoch.")
        return self._length or self.buffer._feed.length(self.batch_size, self._place()[1])

    @property
    def _endless(self) -> bool:
        return self._length is None and not self.buffer._feed.exhausts

    def _ran_dry(self) -> bool:
        """Whether the last epoch was cut short by ``finish()``, as every later one would be."""
        return self._progress is not None and self._progress.dry

    def __iter__(self) -> Iterator[Any]:
        """A new epoch, which begins at its first ``next``."""
        return BatchIterator(self._begin, self._before_batch)

    def __aiter__(self) -> AsyncBatchIterator:
        return AsyncBatchIterator(BatchIterator(self._begin, self._before_batch, joins=False))

    def _begin(self) -> Pass:
        buffer, progress = self.buffer, self._continued()
        if progress is None:
            if self._on_begin is not None:
                self._on_begin()
            progress = self._fresh()
        self._progress, self._trainer_epoch = progress, self.sampler.epoch
        if self._fixed_epoch is None:
            buffer._latest = progress
        settings = buffer._settings()._replace(
            pin_memory=self._pin_memory,
            device=self._device,
            workers=self._workers,
            start_method=self._start_method,
        )
        if buffer._prefetch is None and self._workers:
            settings = settings._replace(prefetch=max(settings.prefetch, 2 * self._workers))
        return buffer._run(progress, settings)

    def _continued(self) -> Progress | None:
        """The pass that a checkpoint left unfinished, if this epoch is its continuation."""
        buffer, resuming, self._resuming = self.buffer, self._resuming, False
        if self._fixed_epoch is not None or (progress := buffer._take_resume()) is None:
            return None
        rank, world = self._place()
        if progress.world != world or progress.cycle != self._cycles or progress.worker != (0, 1):
            self._abandon(progress, "loader or number of ranks")
            return None
        if progress.rank != rank:  # Lightning hands every rank the first one's state
            progress.rank = rank
            progress.pending.clear()
        self._progress = progress
        # A trainer knows best, for it may have ended the epoch early.
        if self._mid_epoch is not None:
            return progress if self._mid_epoch() else None
        epoch, saved_epoch = self.sampler.epoch, self._trainer_epoch if resuming else None
        if epoch is not None and saved_epoch is not None:
            return progress if epoch == saved_epoch else None
        return None if progress.finished(buffer._feed) else progress

    @property
    def _cycles(self) -> bool:
        return self._length is not None and self.buffer._feed.exhausts

    def _fresh(self) -> Progress:
        buffer, before = self.buffer, self._progress
        (rank, world), seed = self._place(), buffer._own_seed()
        epoch = self._fixed_epoch
        if epoch is None:
            epoch = buffer._claim_epoch(at_least=self.sampler.epoch or 0)
        if world > 1:
            seed, epoch = self._agree(seed, epoch)
        elif own_rank := rank_and_world()[0]:
            seed = derive(derive(seed, _RANK_BRANCH), own_rank)
        if not self._cycles:
            return Progress(seed, epoch, self.batch_size, rank, world, limit=self._length)
        assert self._length is not None
        if before is None or self._fixed_epoch is not None or before.outdated(buffer._feed):
            return Progress(seed, epoch, self.batch_size, rank, world, True, self._length)
        limit = before.done[0] + self._length
        return Progress(
            before.seed, before.epoch, self.batch_size, rank, world, True, limit, done=before.done
        )

    def _agree(self, seed: int, epoch: int) -> tuple[int, int]:
        """Every rank takes the first one's order, and all fail together if their rows differ."""
        feed = self.buffer._feed
        facts = {
            "rows": len(feed),
            "batch size": self.batch_size,
            "batches_per_epoch": self._length,
            "sampler or views": feed.signature(),
            "contents": feed.fingerprint(),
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

    def _extra(self) -> dict[str, Any]:
        return {"trainer_epoch": self._trainer_epoch, "batches_per_epoch": self._length}

    def state_dict(self) -> dict[str, Any]:
        """The position and priorities, with a fingerprint in place of the rows."""
        return self.buffer._state("none", self._saved_progress(), self._extra())

    def _saved_progress(self) -> Progress | None:
        return self.buffer._resume or self._progress

    def _dump(self, path: Path, earlier: Path | None) -> None:
        self.buffer._dump(path, "live", self._saved_progress(), self._extra(), earlier)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next epoch continue the saved one. The buffer must hold the same rows."""
        self._restore(folder.from_state(state))

    def _restore(self, saved: Mapping[str, Any]) -> None:
        extra = self.buffer._restore(saved) or {}
        self._progress, self._resuming = None, True
        self._trainer_epoch = extra.get("trainer_epoch")
        progress = self.buffer._resume
        if progress is not None and extra.get("batches_per_epoch") != self._length:
            self._abandon(progress, "batches_per_epoch")

    def _abandon(self, progress: Progress, changed: str) -> None:
        self.buffer._resume = None
        if not progress.finished(self.buffer._feed):
            message = f"The saved epoch had another {changed}, so a new one begins in its place."
            warnings.warn(message, stacklevel=4)
