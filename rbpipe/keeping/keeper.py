"""Rows coming and going under a buffer's terms, and the count of those that were dropped."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from rbpipe.arguments import spell
from rbpipe.keeping.book import LAST_VERSION, NAME, TERMS, USES, WHOLE, Book
from rbpipe.keeping.leases import Leases
from rbpipe.keeping.room import NO_ROWS
from rbpipe.loose import LooseTimeline
from rbpipe.sampling.retention import Retention
from rbpipe.sampling.terms import Terms
from rbpipe.sampling.tree import Tree
from rbpipe.schema import Columns
from rbpipe.storage.table import Placement, Table

# The tally begins with these, and goes on with the rows that each rule has dropped. The two sizes
# are those that were last asked for. Checkpoints keep the rest.
BATCH_SIZE, WRITE_SIZE, SEED, _INCOMPLETE_ROWS, _INCOMPLETE_GROUPS, _RULES = range(6)


class Keeper:
    """The caller holds the lock, and has announced the changes."""

    def __init__(self, table: Table, tree: Tree | None, terms: Terms) -> None:
        self._table, self._timeline, self._tree, self._terms = table, table.timeline, tree, terms
        self.leases = Leases(table.directory)
        self.book = Book(table, tree, terms, self.leases)
        self.tally = table.directory.array("kept", (_RULES + len(terms.rules),), np.int64)

    def count_dropped(self, rule: Retention | None, rows: Any) -> None:
        if rows and rule is not None:
            self.tally[_RULES + self._terms.rules.index(rule)] += rows

    def count_incomplete(self, ids: np.ndarray) -> None:
        """These rows are dropped for room."""
        names = self.book.of(NAME, ids[self.book.of(WHOLE, ids) == 0])
        self.tally[_INCOMPLETE_ROWS] += len(names)
        self.tally[_INCOMPLETE_GROUPS] += len(np.unique(names))

    def dropped(self) -> Counter[str]:
        """Rows, by the name of the rule."""
        counts = Counter[str]()
        for rule, rows in zip(self._terms.rules, self.tally[_RULES:].tolist(), strict=True):
            counts[type(rule).__name__] += rows
        return counts

    def stats(self) -> dict[str, float]:
        terms = self._terms
        stats: dict[str, float] = {f"dropped/{name}": rows for name, rows in self.dropped().items()}
        if terms.is_queue:
            stats["queue_depth"] = self.book.whole_rows
        if terms.groups:
            stats["incomplete_rows"] = len(self._timeline) - self.book.whole_rows
            stats["dropped/incomplete"] = self.tally.item(_INCOMPLETE_ROWS)
            stats["dropped_incomplete_groups"] = self.tally.item(_INCOMPLETE_GROUPS)
        return stats

    def check_groups(self, names: np.ndarray, value_of: Callable[[int], Any]) -> np.ndarray:
        """Returns the held rows of the groups that rows with these names would join."""
        if not (groups := self._terms.groups):
            return NO_ROWS
        distinct, first, counts = np.unique(names, return_index=True, return_counts=True)
        members = self.book.members(distinct)
        counts += (members >= 0).sum(axis=1)
        if counts.max(initial=0) > groups.size:
            raise ValueError(
                f"The group whose {spell(groups.key)} is {value_of(first[counts.argmax()])} would "
                f"have {counts.max()} rows, and GroupSampler's size is {groups.size}. Nothing was "
                "written. Give each group a value of its own, even if it repeats a prompt."
            )
        return members[members >= 0]

    def drop(self, ids: np.ndarray) -> np.ndarray:
        """``ids`` are held, distinct, and whole groups. Returns all rows that go with them."""
        gone = self._timeline.gone_with(ids)
        self._timeline.drop(ids)
        # In a ring, the row after them is now its stream's first, which may begin a slice.
        changed = gone if self._terms.are_loose else np.append(gone, ids + self._timeline.streams)
        self.book.review(self._timeline.slots_of(changed))
        return gone

    def place(
        self,
        columns: Columns,
        new: np.ndarray,
        ids: np.ndarray,
        leaving: np.ndarray = NO_ROWS,
    ) -> np.ndarray:
        """Store encoded rows under these ids, in place of those that leave. Returns the slots.

        The caller then reviews the slots of both.
        """
        timeline = self._timeline
        assert isinstance(timeline, LooseTimeline)
        positions, slots = np.divmod(ids, timeline.streams)
        if len(leaving):
            timeline.drop(leaving)
            self.book.follow_clock(timeline.slots_of(leaving))
        timeline.expect(ids)
        self.note(slots, new)
        placement = Placement(slots, np.arange(len(ids)), np.ones_like(ids), positions)
        self._table.append(columns, placement)
        if self._tree is not None:
            self._tree.admit(slots)
        return slots

    def note(self, slots: np.ndarray, new: np.ndarray) -> None:
        self.book.lines[:TERMS, slots] = new

    def unfit(self, new: np.ndarray, version: int) -> tuple[np.ndarray, np.ndarray]:
        """Which new rows have no use, and which others are too stale already."""
        unused = new[USES] <= 0
        return unused, (new[LAST_VERSION] < version) & ~unused

    def release(self, lease: int) -> None:
        ids = self.leases.rows_of(lease)
        self.leases.end(lease)
        self.review_leased(ids[self._timeline.holds(ids)])

    def review_leased(self, ids: np.ndarray) -> None:
        self.book.review(self._timeline.slots_of(ids), came_or_went=False)
