"""The records of a pass: how it runs, the batches handed out, and those planned ahead."""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from rbpipe.iteration.feed import Feed
from rbpipe.kernels.random import derive
from rbpipe.pipeline.stage import Stage
from rbpipe.pipeline.workers import IdleWorkers
from rbpipe.threads import Promise

_STAGE_BRANCH = -1
_SAVED = ("seed", "epoch", "batch_size", "rank", "world", "cycle", "limit", "worker", "workers")
_SAVED += ("handed_out", "cursor", "ended")  # type: ignore[assignment]


class Settings(NamedTuple):
    """How a pass runs. None of it changes what the batches hold."""

    prefetch: int
    stages: tuple[Stage, ...]
    pin_memory: bool
    device: torch.device | None
    seconds: defaultdict[str, float]
    workers: int = 0
    start_method: str | None = None
    idle_workers: IdleWorkers | None = None  # where they wait between passes, if they do


@dataclass(slots=True)
class Pending:
    number: int  # its place in the pass
    cursor: Any  # the cursor after it
    ticket: Any  # one that was planned ahead, unless it is handed out at once
    future: Promise | None = None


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
    ended: bool = False  # its consumer has been told so
    dry: bool = False  # it ended early, because the feed was finished

    def finished(self, feed: Feed) -> bool:
        if self.limit is not None and self.handed_out >= self.limit:
            return True
        if self.cursor is None or self.cycle:
            return False
        return not feed.schedule.advance(self.cursor, self.batch_size, self.rank, self.world, False)

    def stage_key(self, number: int) -> int:
        """For the random numbers of that batch's stages."""
        epoch_key = derive(derive(self.seed, self.epoch), _STAGE_BRANCH)
        return int(derive(epoch_key, number * self.world + self.rank))

    def outdated(self, feed: Feed) -> bool:
        """Whether all rows were dropped or replaced since its last batch."""
        return self.era is not None and self.era != feed.era()

    def save(self, feed: Feed) -> dict[str, Any]:
        outdated = self.outdated(feed)
        pending = [
            {"number": each.number, "cursor": each.cursor, "ticket": each.ticket.save()}
            for each in ([] if outdated else list(self.pending))
        ]
        saved = {name: getattr(self, name) for name in _SAVED}
        return saved | {"outdated": outdated, "pending": pending}

    @classmethod
    def revive(cls, saved: dict[str, Any], feed: Feed) -> "Progress":
        pending = deque(
            Pending(each["number"], each["cursor"], feed.revive(each["ticket"]))
            for each in saved["pending"]
        )
        # Eras are not saved, only whether the pass has yet to notice a new one.
        dropped, replaced = feed.era()
        fields = {name: saved[name] for name in _SAVED}
        return cls(**fields, pending=pending, era=(dropped - saved["outdated"], replaced))
