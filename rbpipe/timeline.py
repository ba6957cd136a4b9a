"""Which rows are held, in what order, and where their episodes begin.

Each stream counts its rows for ever: a row's *position*. Everything else follows from it:

    row id = position * streams + stream         never reused
    slot   = stream * length + position % length   what users see as ``index``
    cell   = stream * cells + position % cells     where the bytes are

A stream has a few more cells than slots when views need the rows just before the oldest.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rbpipe.batch import PADDING
from rbpipe.native import inlined, kernel

# Columns of the clock. Rows in [TAIL, HEAD) are held; those in [FLOOR, TAIL) linger as history.
# ORIGIN is where the episode of the row at FLOOR began, which may be long before it.
HEAD, TAIL, FLOOR, CLOSED, ORIGIN = range(CLOCK_COLUMNS := 5)
# Bits of a row's edge byte. Either one means that the row does not continue the one before.
CUT, FIRST = 1, 2


class Geometry(NamedTuple):
    streams: int
    length: int
    cells: int


class Runs(NamedTuple):
    """Runs of rows that follow one another in their streams."""

    firsts: np.ndarray  # the id of each run's first row
    lengths: np.ndarray


def ranges(starts: np.ndarray, counts: np.ndarray, step: int = 1) -> np.ndarray:
    """For each start, ``count`` numbers that are ``step`` apart; all in one array."""
    before = np.cumsum(counts) - counts
    return np.repeat(starts - before * step, counts) + np.arange(counts.sum()) * step


def multiples(starts: np.ndarray, stops: np.ndarray, steps: int) -> np.ndarray:
    """Each ``position // steps`` that some stream has between its start and its stop, in order."""
    firsts, lasts = (np.sort(at[stops > starts] // steps) for at in (starts, stops - 1))
    firsts[1:] = np.maximum(firsts[1:], lasts[:-1] + 1)  # so that none comes twice
    return ranges(firsts, lasts + 1 - firsts)


def span(
    starts: np.ndarray, stops: np.ndarray, steps: int, multiple: int
) -> tuple[np.ndarray, np.ndarray]:
    """Where each stream's share of one of the ``multiples`` starts and stops."""
    first = multiple * steps
    return np.clip(first, starts, stops), np.clip(first + steps, starts, stops)


@inlined
def _episode_start(clock: np.ndarray, edges: np.ndarray, stream: int, position: int) -> int:
    cells = len(edges) // len(clock) if len(clock) > 1 else len(edges)
    offset = position % cells
    while position > clock[stream, FLOOR]:
        if edges[stream * cells + offset]:
            return position
        position, offset = position - 1, offset - 1 if offset else cells - 1
    return clock[stream, ORIGIN]


@kernel
def _episode_starts(
    clock: np.ndarray, edges: np.ndarray, streams: np.ndarray, positions: np.ndarray
) -> None:
    for k, stream in enumerate(streams):
        positions[k] = _episode_start(clock, edges, stream, positions[k])


@inlined
def evict(clock: np.ndarray, edges: np.ndarray, stream: int, count: int, length: int) -> None:
    """Give up the rows that ``count`` new ones replace, before any byte of theirs is touched."""
    end = clock[stream, HEAD] + count
    floor = end - len(edges) // len(clock)
    clock[stream, TAIL] = max(clock[stream, TAIL], end - length)
    if floor > clock[stream, FLOOR]:
        written = min(floor, clock[stream, HEAD] - 1)
        clock[stream, ORIGIN] = _episode_start(clock, edges, stream, written)
        clock[stream, FLOOR] = floor


@kernel
def _restart(clock: np.ndarray, streams: np.ndarray, positions: np.ndarray) -> None:
    for k, stream in enumerate(streams):
        clock[stream, TAIL] = positions[k]
        clock[stream, ORIGIN] = positions[k]
        clock[stream, FLOOR] = positions[k]
        clock[stream, HEAD] = positions[k]


@kernel
def _cut(edges: np.ndarray, cells: np.ndarray) -> None:
    for cell in cells:
        edges[cell] = edges[cell] or CUT


@kernel
def ring_places(ids: np.ndarray, streams: int, size: int, places: np.ndarray) -> None:
    """Slots (``size`` is the length) or cells (``size`` is the cell count) of row ids."""
    if streams > 1:
        for i, row in enumerate(ids):
            places[i] = row % streams * size + row // streams % size
    elif len(ids):
        turn = ids[0] - ids[0] % size  # held rows are within a turn of it, which saves dividing
        for i in range(len(ids)):
            place = ids[i] - turn
            place += size * (place < 0) - size * (place >= size)
            places[i] = place if 0 <= place < size else ids[i] % size


@kernel
def _mark_held(clock: np.ndarray, oldest: int, ids: np.ndarray, mask: np.ndarray) -> None:
    for i, row in enumerate(ids):
        position, stream = divmod(row, len(clock))
        mask[i] = clock[stream, oldest] <= position < clock[stream, HEAD]


@kernel
def _holds_all(clock: np.ndarray, oldest: int, ids: np.ndarray) -> bool:
    if len(clock) == 1:
        return bool(clock[0, oldest] <= ids.min() and ids.max() < clock[0, HEAD])
    mask = np.empty(len(ids), np.bool_)
    _mark_held(clock, oldest, ids, mask)
    return bool(mask.all())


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
def _ids_in_slots(clock: np.ndarray, length: int, slots: np.ndarray, ids: np.ndarray) -> None:
    for i, slot in enumerate(slots):
        ids[i] = id_in_slot(clock, length, slot)


@kernel
def _slots_before(length: int, streams: np.ndarray, ends: np.ndarray, slots: np.ndarray) -> None:
    for k, stream in enumerate(streams):
        offset = (ends[k] - slots.shape[1]) % length
        for i in range(slots.shape[1]):
            slots[k, i] = stream * length + offset
            offset = offset + 1 if offset + 1 < length else 0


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


@kernel
def _list_episodes(clock: np.ndarray, edges: np.ndarray, runs: np.ndarray) -> int:
    """Fill ``runs`` with first ids and lengths, if it has room. Returns how many there are."""
    cells, found = len(edges) // len(clock), 0
    for stream in range(len(clock)):
        tail = clock[stream, TAIL]
        offset = tail % cells
        for position in range(tail, clock[stream, HEAD]):
            if position == tail or edges[stream * cells + offset]:
                found += 1
                if runs.size:
                    runs[0, found - 1] = position * len(clock) + stream
            if runs.size:
                runs[1, found - 1] += 1
            offset = offset + 1 if offset + 1 < cells else 0
    return found


class Timeline:
    """A head for each stream, and an edge byte for each cell."""

    def __init__(self, geometry: Geometry, clock: np.ndarray, edges: np.ndarray) -> None:
        self.streams, self.length, self.cells = geometry
        self.history = self.cells - self.length
        self.clock = clock
        self.edges = edges

    def __len__(self) -> int:
        return int(count_held(self.clock))

    def slots_of(self, ids: np.ndarray) -> np.ndarray:
        slots = np.empty(len(ids), np.int64)
        ring_places(ids, self.streams, self.length, slots)
        return slots

    def cells_of(self, ids: np.ndarray) -> np.ndarray:
        cells = np.empty(len(ids), np.int64)
        ring_places(ids, self.streams, self.cells, cells)
        return cells

    def holds(self, ids: np.ndarray, oldest: int = TAIL) -> np.ndarray:
        """With ``oldest=FLOOR``, the history before the oldest held row counts too."""
        mask = np.empty(len(ids), bool)
        _mark_held(self.clock, oldest, ids, mask)
        return mask

    def holds_all(self, ids: np.ndarray, oldest: int = TAIL) -> bool:
        return bool(_holds_all(self.clock, oldest, ids))

    def slot_count(self) -> int:
        """One more than the highest slot that holds a row."""
        used = np.flatnonzero(self.clock[:, HEAD] > self.clock[:, TAIL])
        if not len(used):
            return 0
        tail, head = self.clock[used[-1], [TAIL, HEAD]]
        return int(used[-1] * self.length + min(tail % self.length + head - tail, self.length))

    def keeps(self, ids: np.ndarray) -> np.ndarray:
        return self.holds(ids, FLOOR)

    def episode_starts(self, streams: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Where the episodes at these positions began. It walks back through each of them."""
        starts = np.minimum(positions, self.clock[streams, HEAD] - 1)
        _episode_starts(self.clock, self.edges, streams, starts)
        return starts

    def ids_in(self, slots: np.ndarray) -> np.ndarray:
        """The row now in each slot, or ``PADDING`` where there is none."""
        ids = np.empty(len(slots), np.int64)
        _ids_in_slots(self.clock, self.length, slots, ids)
        return ids

    def ids_of(self, runs: Runs) -> np.ndarray:
        return ranges(runs.firsts, runs.lengths, self.streams)

    def ids_between(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """The rows from one position of each stream to another, stream by stream."""
        return self.ids_of(Runs(starts * self.streams + np.arange(self.streams), stops - starts))

    def slots_before(self, streams: np.ndarray, ends: np.ndarray, count: int) -> np.ndarray:
        """For each stream, the slots of the ``count`` positions up to its end."""
        slots = np.empty((len(streams), count), np.int64)
        _slots_before(self.length, streams, ends, slots)
        return slots

    def chunks(self, steps: int) -> list[tuple[np.ndarray, np.ndarray]]:
        """Everything kept, cut at multiples of ``steps``: starts and stops, by stream."""
        floors, heads = self.clock[:, FLOOR], self.clock[:, HEAD]
        return [span(floors, heads, steps, n) for n in multiples(floors, heads, steps).tolist()]

    def kept_ids(self, size: int) -> Iterable[np.ndarray]:
        """Everything kept, in pieces of about so many rows."""
        for starts, stops in self.chunks(max(size // self.streams, 1)):
            yield self.ids_between(starts, stops)

    def saved_clock(self) -> np.ndarray:
        """With the origins of the oldest held rows' episodes."""
        clock = self.clock.copy()
        clock[:, ORIGIN] = self.episode_starts(np.arange(self.streams), clock[:, TAIL])
        return clock

    def ages(self, ids: np.ndarray) -> np.ndarray:
        """How many rows each one's stream has had since."""
        positions, streams = np.divmod(ids, self.streams)
        return self.clock[streams, HEAD] - 1 - positions

    def lifetime(self, ids: np.ndarray) -> int:
        """How many rows can be written before one of ``ids`` may be overwritten."""
        return int(_lifetime(self.clock, self.length, ids))

    def replaced_by(self, streams: np.ndarray, steps: int, oldest: int) -> np.ndarray:
        """The rows whose slots (``TAIL``) or cells (``FLOOR``) so many new steps may take."""
        firsts, heads = self.clock[streams, oldest], self.clock[streams, HEAD]
        room = self.length if oldest == TAIL else self.cells
        ends = heads if steps >= self.length else np.maximum(heads + steps - room, firsts)
        return self.ids_of(Runs(firsts * self.streams + streams, ends - firsts))

    def held(self) -> Runs:
        """One run for each stream."""
        tails = self.clock[:, TAIL]
        return Runs(tails * self.streams + np.arange(self.streams), self.clock[:, HEAD] - tails)

    def episodes(self) -> Runs:
        """The held rows of each episode: stream by stream, oldest first."""
        count = _list_episodes(self.clock, self.edges, np.zeros((2, 0), np.int64))
        runs = np.zeros((2, count), np.int64)
        _list_episodes(self.clock, self.edges, runs)
        return Runs(*runs)

    def restart(self, streams: np.ndarray, positions: np.ndarray) -> None:
        """Drop these streams' rows, and go on from ``positions``, at or after their heads."""
        _restart(self.clock, streams, positions)

    def gone_with(self, ids: np.ndarray) -> np.ndarray:
        """These held rows, and all before them in their streams."""
        tails = self.clock[:, TAIL].copy()
        np.maximum.at(tails, ids % self.streams, ids // self.streams + 1)
        return self.ids_between(self.clock[:, TAIL], tails)

    def drop(self, ids: np.ndarray) -> None:
        """Let the rows go that are ``gone_with`` these."""
        np.maximum.at(self.clock[:, TAIL], ids % self.streams, ids // self.streams + 1)

    def clear(self) -> None:
        """Drop every row. Positions jump ahead, so slots begin at 0 again and ids are new."""
        heads = self.clock[:, HEAD]
        self.restart(np.arange(self.streams), heads + -heads % self.length)

    def end_episodes(self, streams: np.ndarray | slice = slice(None)) -> None:
        self.clock[streams, CLOSED] = 1

    def cut_before(self, ids: np.ndarray) -> None:
        """Make these rows begin an episode, if they do not."""
        _cut(self.edges, self.cells_of(ids))

    def repair(self) -> None:
        """Finish a ``restart`` or an eviction whose process was killed."""
        dropped = np.flatnonzero(self.clock[:, TAIL] > self.clock[:, HEAD])
        _restart(self.clock, dropped, self.clock[dropped, TAIL])
