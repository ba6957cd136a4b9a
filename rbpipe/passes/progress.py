"""The records of a pass: how it runs, the batches handed out, and those planned ahead."""

from collections import defaultdict, deque
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch

from rbpipe.kernels.random import derive
from rbpipe.passes.source import Planned, Source
from rbpipe.pipeline.event_loop import EventLoop
from rbpipe.pipeline.stage import Stage
from rbpipe.pipeline.workers import WorkerPool
from rbpipe.threads import Promise

_STAGE_BRANCH = -1
_SAVED = (
    *("seed", "epoch", "batch_size", "rank", "world", "cycle", "limit", "worker", "workers"),
    *("handed_out", "cursor", "ended"),
)


@dataclass(slots=True)
class Settings:
    """How a pass runs. None of it changes which rows its batches hold."""

    prefetch: int | None
    stages: tuple[Stage, ...]
    pin_memory: bool
    device: torch.device | None
    workers: WorkerPool | None = None
    event_loop: EventLoop = field(default_factory=EventLoop)
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def depth(self) -> int:
        """How many batches are planned beyond the next."""
        widest = max((stage.concurrency for stage in self.stages), default=1)
        if self.prefetch is None:
            return max(widest if widest > 1 else 0, 2 * self.workers.count if self.workers else 0)
        if widest > self.prefetch + 1:
            raise ValueError(
                f"A stage has concurrency={widest}, but prefetch={self.prefetch} allows only "
                f"{self.prefetch + 1} batches in the pipeline. Raise prefetch, or leave it unset."
            )
        return self.prefetch


@dataclass(slots=True)
class Pending:
    number: int  # its place in the pass
    cursor: Any  # the cursor after it
    size: int  # that was asked for
    planned: Planned
    promise: Promise | None = None

    def cancel(self) -> None:
        promise, self.promise = self.promise, None
        if promise is not None:
            promise.cancel()


@dataclass(slots=True)
class Progress:
    """Where a pass is. It outlives the pass's threads, and is what a checkpoint keeps."""

    seed: int
    epoch: int
    batch_size: int
    rank: int = 0
    world: int = 1
    cycle: bool = False  # go on into the next epoch
    limit: int | None = None  # the count of batches at which to stop
    worker: int = 0  # in a stock DataLoader: this worker's number, and how many there are
    workers: int = 1
    handed_out: int = 0
    cursor: Any = None  # after those batches
    pending: deque[Pending] = field(default_factory=deque)
    era: tuple[int, int] | None = None
    written: int = 0  # the source's count of rows when this was loaded
    ended: bool = False  # its consumer has been told so
    dry: bool = False  # it ended early, because the source was finished

    def is_endless(self, source: Source) -> bool:
        """Whether only a limit or ``finish()`` ends it."""
        return self.cycle or not source.exhausts

    def is_at_end(self, source: Source) -> bool:
        if self.limit is not None and self.handed_out >= self.limit:
            return True
        if self.cursor is None or self.is_endless(source):
            return False
        return not source.advance(self.cursor, self.batch_size, self.rank, self.world, False)

    def is_outdated(self, source: Source) -> bool:
        """Whether all rows were dropped or replaced since its last batch."""
        return self.era is not None and self.era != source.era()

    def stage_key(self, number: int) -> int:
        """For the random numbers of that batch's stages."""
        epoch_key = derive(derive(self.seed, self.epoch), _STAGE_BRANCH)
        return int(derive(epoch_key, number * self.world + self.rank))

    def bookmark(self) -> Self:
        """A copy that stays where it is now."""
        return replace(self, pending=self.pending.copy())

    def save(self, source: Source) -> dict[str, Any]:
        outdated = self.is_outdated(source)
        pending = [
            {"number": each.number, "cursor": each.cursor, "ticket": each.planned.state()}
            for each in list(self.pending)
            if each.size == self.batch_size and not outdated
        ]
        saved = {name: getattr(self, name) for name in _SAVED}
        return saved | {"outdated": outdated, "pending": pending}

    @classmethod
    def revive(cls, saved: dict[str, Any], source: Source) -> Self:
        size = saved["batch_size"]
        pending = deque(
            Pending(each["number"], each["cursor"], size, source.revive(each["ticket"]))
            for each in saved["pending"]
        )
        # Eras are not saved, only whether the pass has yet to notice a new one.
        dropped, replaced = source.era()
        fields = {name: saved[name] for name in _SAVED}
        era = dropped - saved["outdated"], replaced
        return cls(**fields, pending=pending, era=era, written=source.totals()[0])
