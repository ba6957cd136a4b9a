"""Where a pass is: the batches handed out, and those planned ahead."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from rbpipe.iteration.feed import Feed, Ticket
from rbpipe.threads import Promise


@dataclass(slots=True)
class Pending:
    number: int  # its place in the pass
    cursor: Any  # the cursor after it
    ticket: Ticket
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
    worker: tuple[int, int] = (0, 1)  # in a stock DataLoader: this worker's number, and how many
    done: tuple[int, Any] = (0, None)  # batches handed out and the cursor after them, set as one
    pending: deque[Pending] = field(default_factory=deque)
    era: tuple[int, int] | None = None
    ended: bool = False  # its consumer has been told so
    dry: bool = False  # it ended early, because the feed was finished

    def finished(self, feed: Feed) -> bool:
        count, cursor = self.done
        if self.limit is not None and count >= self.limit:
            return True
        if cursor is None or self.cycle:
            return False
        return feed.advance(cursor, self.batch_size, self.rank, self.world, False) is None

    def outdated(self, feed: Feed) -> bool:
        """Whether all rows were dropped or replaced since its last batch."""
        return self.era is not None and self.era != feed.era()

    def save(self, feed: Feed) -> dict[str, Any]:
        outdated = self.outdated(feed)
        pending, (count, cursor) = [] if outdated else list(self.pending), self.done
        names = ("seed", "epoch", "batch_size", "rank", "world", "cycle", "limit", "worker")
        return {name: getattr(self, name) for name in names} | {
            "ended": self.ended,
            "outdated": outdated,
            "done": (count, cursor),
            "pending": [(p.number, p.cursor, p.ticket.save()) for p in pending],
        }

    @classmethod
    def revive(
        cls, saved: dict[str, Any], feed: Feed, era: tuple[int, int] | None = None
    ) -> "Progress":
        pending = deque(Pending(n, cursor, feed.revive(t)) for n, cursor, t in saved["pending"])
        fields, (dropped, replaced) = dict(saved), era or feed.era()
        # Eras are not saved, only whether the pass has yet to notice a new one.
        era = dropped - fields.pop("outdated", False), replaced
        return cls(**{**fields, "pending": pending, "era": era})
