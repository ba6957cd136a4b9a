"""What is known of each slot's row: its terms, its group, and whether it can be drawn now.

A row's terms are written before the row is. All else follows from those, the clock and the leases,
and ``review`` works it out for any slots. So it can be made whole after a kill or a load.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from rbpipe.kernels import retention as kernels
from rbpipe.kernels.retention import (
    HELD,
    LAST_VERSION,
    NAME,
    NEWEST_FIRST,
    NO_BOUND,
    OPEN,
    RESERVED,
    ROW,
    TERMS,
    TURN,
    USES,
    WHOLE,
    WORTH,
    WORTH_REST,
)
from rbpipe.kernels.ring import TAIL
from rbpipe.retention.leases import NO_ROWS, Leases
from rbpipe.retention.policy import Policy
from rbpipe.retention.rules import Retention
from rbpipe.sampling.priorities import Tree
from rbpipe.storage.table import Table

# The tally begins with these, and goes on with the rows that each rule has dropped. The two sizes
# are those that were last asked for. Checkpoints keep the rest.
BATCH_SIZE, WRITE_SIZE, SEED, _INCOMPLETE_ROWS, _INCOMPLETE_GROUPS, _RULES = range(6)


class _Ranking(NamedTuple):
    nodes: np.ndarray
    by: tuple[int, int, int]
    among: int


class Book:
    """The caller holds the lock."""

    def __init__(self, table: Table, tree: Tree | None, policy: Policy) -> None:
        directory, self._timeline = table.directory, table.timeline
        self._tree, self._policy, self.leases = tree, policy, Leases(directory)
        slots = table.timeline.streams * table.timeline.length
        self.tally = directory.array("kept", (_RULES + len(policy.rules),), np.int64)
        self.lines = directory.array("book", (kernels.LINES, slots), np.int64)
        self._counts = directory.array("book_counts", (kernels.COUNTS,), np.int64)
        self._chains = directory.array("book_chains", (slots * bool(policy.groups),), np.int64)
        rankings = {
            "worst": policy.worth and ((WORTH, WORTH_REST, NEWEST_FIRST), HELD),
            "expiring": policy.last_version and ((LAST_VERSION, ROW, ROW), HELD),
            "in_line": policy.is_queue and ((TURN, ROW, ROW), OPEN),
        }
        self._rankings = {
            name: _Ranking(directory.array(f"book_{name}", (2 * slots,), np.int64), *order)
            for name, order in rankings.items()
            if order
        }

    @property
    def whole_rows(self) -> int:
        return self._counts.item(kernels.WHOLE_ROWS)

    @property
    def open_rows(self) -> int:
        return self._counts.item(kernels.OPEN_ROWS)

    @property
    def reviews(self) -> int:
        """Goes up whenever another row may have become open."""
        return self._counts.item(kernels.REVIEWS)

    def open_uses(self) -> int:
        """How often the open rows can be drawn in all. This looks at every slot."""
        slots = np.flatnonzero(self.lines[OPEN])
        return sum((self.lines[USES, slots] - self.lines[RESERVED, slots]).tolist())

    def of(self, line: int, ids: np.ndarray) -> np.ndarray:
        return self.lines[line].take(self._timeline.slots_of(ids.ravel())).reshape(ids.shape)

    def put(self, line: int | slice, ids: np.ndarray, values: np.ndarray | int) -> None:
        self.lines[line, self._timeline.slots_of(ids)] = values

    def least(self, ranking: str, count: int, below: int = NO_BOUND) -> np.ndarray:
        """The ids of up to so many rows, in order."""
        (nodes, by, _), slots = self._rankings[ranking], np.empty(count, np.int64)
        return self.lines[ROW, slots[: kernels.find_least(nodes, self.lines, by, below, slots)]]

    def expired(self, version: int) -> np.ndarray:
        """The rows that are too stale, and the others of their groups."""
        if not (self._policy.last_version and len(self.least("expiring", 1, version))):
            return NO_ROWS
        return self.with_their_groups(self.least("expiring", len(self._timeline), version))

    def with_rows_before(self, ids: np.ndarray) -> np.ndarray:
        """All that leave a ring if these do."""
        streams, tails = self._timeline.streams, self._timeline.clock[:, TAIL]
        stops = tails.copy()
        np.maximum.at(stops, ids % streams, ids // streams + 1)
        return self._timeline.ids_between(tails.copy(), stops)

    def members(self, names: np.ndarray) -> np.ndarray:
        """The ids in each of these groups, oldest first, after a -1 for each row that it lacks."""
        ids = np.full((len(names), self._policy.size), -1)
        kernels.find_members(self.lines, self._chains, names, ids)
        ids.sort()
        return ids

    def with_their_groups(self, ids: np.ndarray) -> np.ndarray:
        """These held rows and the others of their groups, once each."""
        if not self._policy.groups:
            return np.unique(ids)
        members = self.members(np.unique(self.of(NAME, ids)))
        return members[members >= 0]

    def follow_clock(self, slots: np.ndarray) -> None:
        """By itself, this must come between dropping a row and writing other terms in its slot."""
        state, timeline = (self.lines, self._counts, self._chains), self._timeline
        kernels.follow_clock(*state, timeline.clock, timeline.length, slots)

    def review(self, slots: np.ndarray, came_or_went: bool = True) -> None:
        """After these slots' rows, terms or leases have changed."""
        if came_or_went:
            self.follow_clock(slots)
        state = self.lines, self._counts, self._chains
        kernels.review(*state, self.leases.rows, self._policy.size, slots)
        for nodes, by, among in self._rankings.values():
            if came_or_went or among == OPEN:
                kernels.rank(nodes, self.lines, by, among, slots)
        if self._tree is not None:
            self._tree.bar(slots, self.lines[OPEN])

    def rebuild(self) -> None:
        self.lines[TERMS:] = 0
        self._chains[:] = 0
        self._counts[: kernels.REVIEWS] = 0
        self.review(np.arange(self.lines.shape[1]))

    def drop(self, ids: np.ndarray, rule: Retention | None = None) -> None:
        """``ids`` are held, distinct, and whole groups."""
        gone = self._timeline.drop(ids)
        self.count_dropped(rule, len(gone))
        # In a ring, the row after them is now its stream's first, which may begin a slice.
        changed = (
            gone if self._policy.is_unordered else np.append(gone, ids + self._timeline.streams)
        )
        self.review(self._timeline.slots_of(changed))

    def count_dropped(self, rule: Retention | None, rows: int | np.integer) -> None:
        if rows and rule is not None:
            self.tally[_RULES + self._policy.rules.index(rule)] += rows

    def count_incomplete(self, ids: np.ndarray) -> None:
        """These rows are dropped for room."""
        names = self.of(NAME, ids[self.of(WHOLE, ids) == 0])
        self.tally[_INCOMPLETE_ROWS] += len(names)
        self.tally[_INCOMPLETE_GROUPS] += len(np.unique(names))

    def dropped(self) -> Counter[str]:
        """Rows, by the name of the rule."""
        counts = Counter[str]()
        for rule, rows in zip(self._policy.rules, self.tally[_RULES:].tolist(), strict=True):
            counts[type(rule).__name__] += rows
        return counts

    def stats(self) -> dict[str, float]:
        stats: dict[str, float] = {f"dropped/{name}": rows for name, rows in self.dropped().items()}
        if self._policy.is_queue:
            stats["queue_depth"] = self.whole_rows
        if self._policy.groups:
            stats["incomplete_rows"] = len(self._timeline) - self.whole_rows
            stats["dropped/incomplete"] = self.tally.item(_INCOMPLETE_ROWS)
            stats["dropped_incomplete_groups"] = self.tally.item(_INCOMPLETE_GROUPS)
        return stats
