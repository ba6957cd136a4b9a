"""The arithmetic of rings.

Each stream counts its rows for ever: a row's *position*. Everything else follows from it:

    row id = position * streams + stream         never reused
    slot   = stream * length + position % length   what users see as ``index``
    cell   = stream * cells + position % cells     where the bytes are

A stream has a few more cells than slots when views need the rows just before the oldest.
"""

from typing import NamedTuple

import numpy as np

from rbpipe.kernels.compiling import inlined, kernel

# Columns of the clock. Rows in [TAIL, HEAD) are held; those in [FLOOR, TAIL) linger as history.
# ORIGIN is where the episode of the row at FLOOR began, which may be long before it.
HEAD, TAIL, FLOOR, CLOSED, ORIGIN = range(CLOCK_COLUMNS := 5)
# Bits of a row's edge byte. Either one means that the row does not continue the one before.
CUT, FIRST = 1, 2
NO_ROW = -1


class Ring(NamedTuple):
    clock: np.ndarray  # a line for each stream
    edges: np.ndarray  # a byte for each cell
    length: int  # the slots of a stream
    cells: int  # and its cells


@inlined
def _episode_start(ring: Ring, stream: int, position: int) -> int:
    offset = position % ring.cells
    while position > ring.clock[stream, FLOOR]:
        if ring.edges[stream * ring.cells + offset]:
            return position
        position, offset = position - 1, offset - 1 if offset else ring.cells - 1
    return ring.clock[stream, ORIGIN]


@kernel
def find_episode_starts(ring: Ring, positions: np.ndarray) -> None:
    """Replace a position of each stream by that at which its episode began."""
    for stream in range(len(positions)):
        positions[stream] = _episode_start(ring, stream, positions[stream])


@inlined
def evict(ring: Ring, stream: int, count: int) -> None:
    """Give up the rows that ``count`` new ones replace, before any byte of theirs is touched."""
    clock, head = ring.clock, ring.clock[stream, HEAD]
    floor = head + count - ring.cells
    if head + count - ring.length > clock[stream, TAIL]:
        clock[stream, TAIL] = head + count - ring.length
    if floor > clock[stream, FLOOR]:
        clock[stream, ORIGIN] = _episode_start(ring, stream, floor) if floor < head else floor
        clock[stream, FLOOR] = floor


@kernel
def ring_places(ids: np.ndarray, streams: int, size: int, places: np.ndarray) -> None:
    """Slots (``size`` is the length) or cells (``size`` is the cell count) of row ids."""
    if streams > 1:
        for i in range(len(ids)):
            places[i] = ids[i] % streams * size + ids[i] // streams % size
    elif len(ids):
        turn = ids[0] - ids[0] % size  # held rows are within a turn of it, which saves dividing
        for i in range(len(ids)):
            place = ids[i] - turn
            place += size * (place < 0) - size * (place >= size)
            places[i] = place if 0 <= place < size else ids[i] % size


@kernel
def mark_held(clock: np.ndarray, oldest: int, ids: np.ndarray, mask: np.ndarray) -> bool:
    """Returns whether all are. ``oldest`` is a column of the clock."""
    are_all = True
    for i, row in enumerate(ids):
        position, stream = divmod(row, len(clock)) if len(clock) > 1 else (row, 0)
        mask[i] = clock[stream, oldest] <= position < clock[stream, HEAD]
        are_all &= mask[i]
    return are_all


@inlined
def id_in_slot(clock: np.ndarray, length: int, slot: int) -> int:
    if not 0 <= slot < len(clock) * length:
        return NO_ROW
    stream, offset = divmod(slot, length) if len(clock) > 1 else (0, slot)
    newest = clock[stream, HEAD] - 1
    position = newest - newest % length + offset
    position -= length * (position > newest)
    return position * len(clock) + stream if position >= clock[stream, TAIL] else NO_ROW


@kernel
def find_ids(clock: np.ndarray, length: int, slots: np.ndarray, ids: np.ndarray) -> None:
    for i, slot in enumerate(slots):
        ids[i] = id_in_slot(clock, length, slot)


@kernel
def count_held(clock: np.ndarray) -> int:
    total = 0
    for stream in range(len(clock)):
        total += clock[stream, HEAD] - clock[stream, TAIL]
    return total


@kernel
def lifetime(clock: np.ndarray, length: int, ids: np.ndarray) -> int:
    least = length
    for row in ids:
        position, stream = divmod(row, len(clock)) if len(clock) > 1 else (row, 0)
        least = min(least, position + length - clock[stream, HEAD])
    return least
