"""The book of rows that leave by rules: their groups, their rankings and their order of age."""

import heapq

import numpy as np

from rbpipe.kernels.compiling import inlined, kernel, sized_kernel
from rbpipe.kernels.random import scramble
from rbpipe.kernels.ring import id_in_slot

# The lines of the book, which has a column for each slot. First a row's terms: what it is worth,
# as a float and what that leaves of an integer; its group's name; the uses that it has left; and
# the buffer's count of changes at its last update. Checkpoints hold some by their numbers.
WORTH, LAST_VERSION, NAME, USES, WORTH_REST, UPDATED = range(TERMS := 6)
# CHAIN links the slots whose names have one hash. TURN is the id that made the row's group whole.
# An OPEN row is in a whole group, of which each row has a use that is not RESERVED.
ROW, NEWEST_FIRST, HELD, CHAIN, RESERVED, TURN, WHOLE, OPEN = range(TERMS, LINES := TERMS + 8)
WHOLE_ROWS, OPEN_ROWS, REVIEWS = range(COUNTS := 3)
NO_BOUND = np.iinfo(np.int64).max
_UNSEEN = -1


@inlined
def _bucket(chains: np.ndarray, name: int) -> int:
    return np.int64(scramble(np.uint64(name)) % np.uint64(len(chains)))  # type: ignore[return-value]


@inlined
def _mark(book: np.ndarray, counts: np.ndarray, slot: int, is_whole: bool, is_open: bool) -> None:
    counts[WHOLE_ROWS] += is_whole - book[WHOLE, slot]
    counts[OPEN_ROWS] += is_open - book[OPEN, slot]
    book[WHOLE, slot], book[OPEN, slot] = is_whole, is_open


@sized_kernel
def follow_clock(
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
def find_members(book: np.ndarray, chains: np.ndarray, names: np.ndarray, ids: np.ndarray) -> None:
    slots = np.empty(ids.shape[1], np.int64)
    for group, name in enumerate(names):
        found = min(_list_members(book, chains, name, slots), len(slots))
        for member in range(found):
            ids[group, member] = book[ROW, slots[member]]


@sized_kernel
def review(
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
    counts[REVIEWS] += 1


# A ranking is a tournament among the slots that one line marks, by three others in turn. Each node
# has its winner's slot plus one, or 0 for none.


@inlined
def _rank_of(book: np.ndarray, by: tuple[int, int, int], node: int) -> tuple[int, int, int]:
    return book[by[0], node - 1], book[by[1], node - 1], book[by[2], node - 1]


@sized_kernel
def rank(
    nodes: np.ndarray, book: np.ndarray, by: tuple[int, int, int], among: int, slots: np.ndarray
) -> None:
    for slot in slots:
        node = book.shape[1] + slot
        nodes[node] = slot + 1 if book[among, slot] else 0
        while node > 1:
            node >>= 1
            left, right = nodes[2 * node], nodes[2 * node + 1]
            if left and right and _rank_of(book, by, right) < _rank_of(book, by, left):
                left = right
            nodes[node] = left or right


@sized_kernel
def find_least(
    nodes: np.ndarray, book: np.ndarray, by: tuple[int, int, int], bound: int, slots: np.ndarray
) -> int:
    """Fill ``slots`` in order, with those whose first line is below ``bound``. Returns how many."""
    if not nodes[1]:
        return 0
    found, branches = 0, [(_rank_of(book, by, nodes[1]), np.int64(1))]
    while found < len(slots) and len(branches):
        least, node = heapq.heappop(branches)
        if least[0] >= bound and bound != NO_BOUND:
            break
        winner = nodes[node]
        while node < book.shape[1]:
            node = 2 * node if nodes[2 * node] == winner else 2 * node + 1
            if nodes[node ^ 1]:
                heapq.heappush(branches, (_rank_of(book, by, nodes[node ^ 1]), node ^ 1))
        slots[found] = winner - 1
        found += 1
    return found


@kernel
def find_free_ids(edges: np.ndarray, next_id: int, ids: np.ndarray) -> None:
    slot = next_id % len(edges)
    for i in range(len(ids)):
        while edges[slot]:
            next_id, slot = next_id + 1, slot + 1 if slot + 1 < len(edges) else 0
        ids[i] = next_id
        next_id, slot = next_id + 1, slot + 1 if slot + 1 < len(edges) else 0


@kernel
def mark_piece_starts(ids: np.ndarray, size: int, opens: np.ndarray) -> None:
    rows = 0
    for i, row in enumerate(ids):
        opens[i] = rows == 2 * size or scramble(np.uint64(row)) % np.uint64(size) == 0
        rows = 1 if opens[i] else rows + 1


# A Fenwick tree counts which of the rows written are still held. Node 0 is not used.


@sized_kernel
def count_at(counts: np.ndarray, change: int, places: np.ndarray) -> None:
    for place in places:
        node = place + 1
        while node < len(counts):
            counts[node] += change
            node += node & -node


@kernel
def find_places(counts: np.ndarray, ranks: np.ndarray) -> None:
    """Replace each rank by the place that has so many held rows before it, and is held itself."""
    top = 1
    while 2 * top < len(counts):
        top *= 2
    for i, left in enumerate(ranks):
        place, step = 0, top
        while step:
            if place + step < len(counts) and counts[place + step] <= left:
                place += step
                left -= counts[place]
            step >>= 1
        ranks[i] = place
