"""Which rows are held, in what order, and where their episodes begin.

Each stream counts its rows for ever: a row's *position*. Everything else follows from it:

    row id = position * streams + stream         never reused
    slot   = stream * length + position % length   what users see as ``index``
    cell   = stream * cells + position % cells     where the bytes are

A stream has a few more cells than slots when frame stacks need the rows just before the oldest.
"""

from typing import NamedTuple

import numpy as np

from rbpipe.batch import PADDING
from rbpipe.native import inlined, kernel

# Columns of the clock. Rows in [TAIL, HEAD) are held; those in [FLOOR, TAIL) linger as history.
HEAD, TAIL, FLOOR, CLOSED = range(4)
# Bits of a row's edge byte. Either one means that the row does not continue the one before.
CUT, FIRST = 1, 2


class Geometry(NamedTuple):
    streams: int
    length: int
    cells: int


@kernel
def evict(clock: np.ndarray, stream: int, count: int, length: int, cells: int) -> None:
    """Give up the rows that ``count`` new ones replace, before any byte of theirs is touched."""
    end = clock[stream, HEAD] + count
    clock[stream, TAIL] = max(clock[stream, TAIL], end - length)
    clock[stream, FLOOR] = max(clock[stream, FLOOR], end - cells)


@kernel
def ring_places(ids: np.ndarray, streams: int, size: int) -> np.ndarray:
    """Slots (``size`` is the length) or cells (``size`` is the cell count) of row ids."""
    places = np.empty(len(ids), np.int64)
    if streams > 1:
        for i, row in enumerate(ids):
            places[i] = row % streams * size + row // streams % size
    else:
        for i in range(len(ids)):
            places[i] = np.uint64(ids[i]) % np.uint64(size)
    return places


@kernel
def held_mask(clock: np.ndarray, ids: np.ndarray) -> np.ndarray:
    mask = np.empty(len(ids), np.bool_)
    for i, row in enumerate(ids):
        position, stream = divmod(row, len(clock))
        mask[i] = clock[stream, TAIL] <= position < clock[stream, HEAD]
    return mask


@kernel
def _holds_all(clock: np.ndarray, ids: np.ndarray) -> bool:
    if len(clock) == 1:
        return bool(clock[0, TAIL] <= ids.min() and ids.max() < clock[0, HEAD])
    return bool(held_mask(clock, ids).all())


@inlined
def id_in_slot(clock: np.ndarray, length: int, slot: int) -> int:
    if not 0 <= slot < len(clock) * length:
        return PADDING
    stream, offset = divmod(slot, length) if len(clock) > 1 else (0, slot)
    newest = clock[stream, HEAD] - 1
    position = newest - newest % length + offset
    position -= length * (position > newest)
    return position * len(clock) + stream if position >= clock[stream, TAIL] else PADDING


@kernel
def _ids_in_slots(clock: np.ndarray, length: int, slots: np.ndarray) -> np.ndarray:
    ids = np.empty(len(slots), np.int64)
    for i, slot in enumerate(slots):
        ids[i] = id_in_slot(clock, length, slot)
    return ids


@kernel
def _newest_slots(clock: np.ndarray, length: int, streams: np.ndarray, count: int) -> np.ndarray:
    slots = np.empty((len(streams), count), np.int64)
    for k, stream in enumerate(streams):
        offset = (clock[stream, HEAD] - count) % length
        for i in range(count):
            slots[k, i] = stream * length + offset
            offset = offset + 1 if offset + 1 < length else 0
    return slots


@kernel
def count_held(clock: np.ndarray) -> int:
    total = 0
    for stream in range(len(clock)):
        total += clock[stream, HEAD] - clock[stream, TAIL]
    return total


@kernel
def _lifetime(clock: np.ndarray, length: int, ids: np.ndarray) -> int:
    least = length
    for row in ids:
        position, stream = divmod(row, len(clock))
        least = min(least, position + length - clock[stream, HEAD])
    return least


class Timeline:
    """A head for each stream, and an edge byte for each cell."""

    def __init__(self, geometry: Geometry, clock: np.ndarray, edges: np.ndarray) -> None:
        self.streams, self.length, self.cells = geometry
        self.clock = clock
        self.edges = edges

    def __len__(self) -> int:
        return int(count_held(self.clock))

    def slots_of(self, ids: np.ndarray) -> np.ndarray:
        return ring_places(ids, self.streams, self.length)

    def cells_of(self, ids: np.ndarray) -> np.ndarray:
        return ring_places(ids, self.streams, self.cells)

    def holds(self, ids: np.ndarray) -> np.ndarray:
        return held_mask(self.clock, ids)

    def holds_all(self, ids: np.ndarray) -> bool:
        return bool(_holds_all(self.clock, ids))

    def slot_count(self) -> int:
        """One more than the highest slot that holds a row."""
        used = np.flatnonzero(self.clock[:, HEAD] > self.clock[:, TAIL])
        if not len(used):
            return 0
        tail, head = self.clock[used[-1], [TAIL, HEAD]]
        return int(used[-1] * self.length + min(tail % self.length + head - tail, self.length))

    def keeps(self, ids: np.ndarray) -> np.ndarray:
        """Like ``holds``, counting the history before the oldest held row."""
        position, stream = np.divmod(ids, self.streams)
        return (self.clock[stream, FLOOR] <= position) & (position < self.clock[stream, HEAD])

    def ids_in(self, slots: np.ndarray) -> np.ndarray:
        """The row now in each slot, or ``PADDING`` where there is none."""
        return _ids_in_slots(self.clock, self.length, slots)

    def ids_between(self, stream: int, start: int, stop: int) -> np.ndarray:
        return np.arange(start, stop, dtype=np.int64) * self.streams + stream

    def newest_slots(self, streams: np.ndarray, count: int) -> np.ndarray:
        return _newest_slots(self.clock, self.length, streams, count)

    def held_ids(self, stream: int) -> np.ndarray:
        return self.ids_between(stream, self.clock[stream, TAIL], self.clock[stream, HEAD])

    def chunks(self, steps: int) -> list[tuple[int, np.ndarray, np.ndarray]]:
        """Everything kept, cut at multiples of ``steps``: (number, starts, stops), by stream."""
        floors, heads = self.clock[:, FLOOR], self.clock[:, HEAD]
        numbers: set[int] = set()
        for floor, head in zip(floors.tolist(), heads.tolist(), strict=True):
            if head > floor:
                numbers.update(range(floor // steps, (head - 1) // steps + 1))
        return [
            (n, np.clip(n * steps, floors, heads), np.clip((n + 1) * steps, floors, heads))
            for n in sorted(numbers)
        ]

    def ids_of_chunk(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        streams = np.flatnonzero(stops > starts).tolist()
        return np.concatenate([self.ids_between(s, starts[s], stops[s]) for s in streams])

    def lifetime(self, ids: np.ndarray) -> int:
        """How many rows can be written before one of ``ids`` may be overwritten."""
        return int(_lifetime(self.clock, self.length, ids))

    def episodes(self, stream: int) -> tuple[np.ndarray, np.ndarray]:
        """The first position and the length of each run of consecutive steps in a stream."""
        ids = self.held_ids(stream)
        begins = self.edges[self.cells_of(ids)] != 0
        begins[:1] = True
        offsets = np.flatnonzero(begins)
        return self.clock[stream, TAIL] + offsets, np.diff(offsets, append=len(ids))

    def restart(self, stream: int, position: int) -> None:
        """Drop a stream's rows and go on from ``position``, at or after its head."""
        self.clock[stream, TAIL] = position
        self.clock[stream, FLOOR] = position
        self.clock[stream, HEAD] = position

    def repair(self) -> None:
        """Finish a ``restart`` or an eviction that was interrupted."""
        clock = self.clock
        dropped = clock[:, TAIL] > clock[:, HEAD]
        clock[dropped, FLOOR] = clock[dropped, HEAD] = clock[dropped, TAIL]
