"""What is known of each slot's row: its terms, its group, and whether it can be drawn now.

A row's terms are written before the row is. All else follows from those, the clock and the leases,
and ``review`` works it out for any slots. So it can be made whole after a kill or a load.
"""

import numpy as np

from rbpipe.keeping.leases import LEASED_ROW, Leases
from rbpipe.keeping.ranking import Ranking
from rbpipe.native import inlined, kernel, scramble
from rbpipe.sampling.terms import Terms
from rbpipe.sampling.tree import Tree
from rbpipe.storage.table import Table
from rbpipe.timeline import id_in_slot

# The lines of the book. First a row's terms: its group's name, and the uses that it has left.
WORTH, LAST_VERSION, NAME, USES = range(TERMS := 4)
# CHAIN links the slots whose names have one hash. TURN is the id that made the row's group whole.
# An OPEN row is in a whole group, of which each row has a use that is not RESERVED.
ROW, NEWEST_FIRST, HELD, CHAIN, RESERVED, TURN, WHOLE, OPEN = range(TERMS, _LINES := TERMS + 8)
UNLIMITED = 1 << 62
_WHOLE_ROWS, _OPEN_ROWS, _REVIEWS = range(3)
_UNSEEN = -1


@inlined
def _bucket(chains: np.ndarray, name: int) -> int:
    return np.int64(scramble(np.uint64(name)) % np.uint64(len(chains)))  # type: ignore[return-value]


@inlined
def _mark(book: np.ndarray, counts: np.ndarray, slot: int, is_whole: bool, is_open: bool) -> None:
    counts[_WHOLE_ROWS] += is_whole - book[WHOLE, slot]
    counts[_OPEN_ROWS] += is_open - book[OPEN, slot]
    book[WHOLE, slot], book[OPEN, slot] = is_whole, is_open


@kernel
def _follow_clock(
    book: np.ndarray,
    counts: np.ndarray,
    chains: np.ndarray,
    clock: np.ndarray,
    length: int,
    slots: np.ndarray,
) -> None:
    """Forget the rows that have left these slots, and note those that have come."""
    for slot in slots:
        if id_in_slot(clock, length, slot) != book[ROW, slot]:
            book[HELD, slot] = False
            _mark(book, counts, slot, False, False)
    for slot in slots if len(chains) else slots[:0]:
        bucket, before = _bucket(chains, book[NAME, slot]), 0
        link = 0 if book[HELD, slot] else chains[bucket]
        while link:
            following = book[CHAIN, link - 1]
            if book[HELD, link - 1]:
                before = link
            elif before:
                book[CHAIN, before - 1] = following
            else:
                chains[bucket] = following
            link = following
    for slot in slots:
        row = id_in_slot(clock, length, slot)
        if row >= 0 and not book[HELD, slot]:
            book[ROW, slot], book[NEWEST_FIRST, slot], book[HELD, slot] = row, -row, True
            if len(chains):
                bucket = _bucket(chains, book[NAME, slot])
                book[CHAIN, slot], chains[bucket] = chains[bucket], slot + 1


@inlined
def _list_members(book: np.ndarray, chains: np.ndarray, name: int, members: np.ndarray) -> int:
    """Fill in as many slots as there is room for, and count them all."""
    found, link = 0, chains[_bucket(chains, name)]
    while link:
        if book[NAME, link - 1] == name:
            members[min(found, len(members) - 1)], found = link - 1, found + 1
        link = book[CHAIN, link - 1]
    return found


@kernel
def _members(book: np.ndarray, chains: np.ndarray, names: np.ndarray, ids: np.ndarray) -> None:
    slots = np.empty(ids.shape[1], np.int64)
    for group, name in enumerate(names):
        found = min(_list_members(book, chains, name, slots), len(slots))
        ids[group] = -1
        ids[group, :found] = np.sort(book[ROW][slots[:found]])


@kernel
def _judge(
    book: np.ndarray,
    counts: np.ndarray,
    chains: np.ndarray,
    leased: np.ndarray,
    size: int,
    slots: np.ndarray,
) -> None:
    """``slots`` has all members of the groups that it touches."""
    for slot in slots:
        book[RESERVED, slot], book[TURN, slot] = 0, _UNSEEN
    for row in leased:
        slot = row % book.shape[1]
        if row >= 0 and book[TURN, slot] == _UNSEEN and book[ROW, slot] == row:
            book[RESERVED, slot] += 1
    members = np.empty(size, np.int64)
    for slot in slots:
        if not book[HELD, slot]:
            book[TURN, slot] = 0
        if book[TURN, slot] == _UNSEEN:
            members[0] = slot
            found = _list_members(book, chains, book[NAME, slot], members) if len(chains) else 1
            turn, is_open = 0, found == size
            for member in members[:found]:
                turn = max(turn, book[ROW, member])
                is_open &= book[USES, member] > book[RESERVED, member]
            for member in members[:found]:
                book[TURN, member] = turn
                _mark(book, counts, member, found == size, is_open)
    counts[_REVIEWS] += 1


class Book:
    """The caller holds the lock."""

    def __init__(self, table: Table, tree: Tree | None, terms: Terms, leases: Leases) -> None:
        directory, self._timeline = table.directory, table.timeline
        self._tree, self._size, self._leases = tree, terms.size, leases
        slots = table.timeline.streams * table.timeline.length
        self.lines = book = directory.array("book", (_LINES, slots), np.int64)
        self._counts = directory.array("book_counts", (3,), np.int64)
        self._chains = directory.array("book_chains", (slots * bool(terms.groups),), np.int64)

        def ranking(name: str, is_needed: object, *lines: int) -> Ranking | None:
            each = (book[line] for line in lines)
            return Ranking(directory, f"book_{name}", *each) if is_needed else None

        by = (WORTH, NEWEST_FIRST) if terms.worth else (ROW, ROW)
        evicts = terms.are_loose and (terms.groups or not terms.is_queue)
        self._first_to_go = ranking("first_to_go", evicts, *by, HELD)
        self._expiring = ranking("expiring", terms.last_version, LAST_VERSION, ROW, HELD)
        self._in_line = ranking("in_line", terms.is_queue, TURN, ROW, OPEN)

    @property
    def whole_rows(self) -> int:
        return self._counts.item(_WHOLE_ROWS)

    @property
    def open_rows(self) -> int:
        return self._counts.item(_OPEN_ROWS)

    @property
    def reviews(self) -> int:
        """Goes up whenever another row may have become open."""
        return self._counts.item(_REVIEWS)

    def open_uses(self) -> int:
        """How often the open rows can be drawn in all. This looks at every slot."""
        slots = np.flatnonzero(self.lines[OPEN])
        return sum((self.lines[USES, slots] - self.lines[RESERVED, slots]).tolist())

    def of(self, line: int, ids: np.ndarray) -> np.ndarray:
        return self.lines[line].take(self._timeline.slots_of(ids.ravel())).reshape(ids.shape)

    def first_to_go(self, count: int) -> np.ndarray:
        assert self._first_to_go is not None
        return self.lines[ROW, self._first_to_go.least(count)]

    def least_worth(self) -> int:
        assert self._first_to_go is not None
        return self.lines.item(WORTH, self._first_to_go.winner)

    def expired(self, version: int) -> np.ndarray:
        if self._expiring is None or self._expiring.winner < 0:
            return np.zeros(0, np.int64)
        if self.lines.item(LAST_VERSION, self._expiring.winner) >= version:
            return np.zeros(0, np.int64)
        return self.lines[ROW, self._expiring.least(len(self._timeline), version)]

    def in_line(self, count: int) -> np.ndarray:
        assert self._in_line is not None
        return self.lines[ROW, self._in_line.least(count)]

    def members(self, names: np.ndarray) -> np.ndarray:
        """The ids in each of these groups, oldest first, and then -1 for each row that it lacks."""
        ids = np.empty((len(names), self._size), np.int64)
        _members(self.lines, self._chains, names, ids)
        return ids

    def with_their_groups(self, ids: np.ndarray) -> np.ndarray:
        """These held rows and the others of their groups, once each."""
        if not len(self._chains):
            return np.unique(ids)
        members = self.members(np.unique(self.of(NAME, ids)))
        return members[members >= 0]

    def follow_clock(self, slots: np.ndarray) -> None:
        """By itself, this must come between dropping a row and writing other terms in its slot."""
        state, timeline = (self.lines, self._counts, self._chains), self._timeline
        _follow_clock(*state, timeline.clock, timeline.length, slots)

    def review(self, slots: np.ndarray, came_or_went: bool = True) -> None:
        """After these slots' rows, terms or leases have changed."""
        if came_or_went:
            self.follow_clock(slots)
        state, leased = (self.lines, self._counts, self._chains), self._leases.entries[LEASED_ROW]
        _judge(*state, leased, self._size, slots)
        others = (self._first_to_go, self._expiring) if came_or_went else ()
        for ranking in filter(None, (self._in_line, *others)):
            ranking.review(slots)
        if self._tree is not None:
            self._tree.bar(slots, self.lines[OPEN])

    def rebuild(self) -> None:
        self.lines[TERMS:] = 0
        self._chains[:] = 0
        self._counts[:_REVIEWS] = 0
        self.review(np.arange(self.lines.shape[1]))
