"""Which rows are held, and in what order. ``kernels/ring.py`` explains ids, slots and cells."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rbpipe.kernels import orders
from rbpipe.kernels import ring as kernels
from rbpipe.kernels.neighbours import widen
from rbpipe.kernels.ring import CLOSED, FLOOR, HEAD, ORIGIN, TAIL, Ring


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


class Timeline:
    """A head for each stream, and an edge byte for each cell."""

    def __init__(self, geometry: Geometry, clock: np.ndarray, edges: np.ndarray) -> None:
        self.streams, self.length, self.cells = geometry
        self.history = self.cells - self.length
        self.clock, self.edges = clock, edges
        self.ring = Ring(clock, edges, self.length, self.cells)

    def __len__(self) -> int:
        return kernels.count_held(self.clock)

    def slots_of(self, ids: np.ndarray) -> np.ndarray:
        slots = np.empty(len(ids), np.int64)
        kernels.ring_places(ids, self.streams, self.length, slots)
        return slots

    def cells_of(self, ids: np.ndarray) -> np.ndarray:
        cells = np.empty(len(ids), np.int64)
        kernels.ring_places(ids, self.streams, self.cells, cells)
        return cells

    def ids_in(self, slots: np.ndarray) -> np.ndarray:
        """The row now in each slot, or ``NO_ROW``."""
        ids = np.empty(len(slots), np.int64)
        kernels.find_ids(self.clock, self.length, slots, ids)
        return ids

    def last_in(self, cell: int) -> int:
        """The id of the row that was last written to a cell, whether or not it is held."""
        stream, offset = divmod(cell, self.cells)
        newest = self.clock.item(stream, HEAD) - 1
        return (newest - (newest - offset) % self.cells) * self.streams + stream

    def next_cells(self, streams: np.ndarray, steps: int) -> np.ndarray:
        """Those that so many new rows of each stream will fill, of which the last ones stay."""
        positions = self.clock[streams, HEAD, None] + np.arange(max(steps - self.cells, 0), steps)
        return (streams[:, None] * self.cells + positions % self.cells).ravel()

    def holds(self, ids: np.ndarray, oldest: int = TAIL) -> np.ndarray:
        """With ``oldest=FLOOR``, the history before the oldest held row counts too."""
        mask = np.empty(len(ids), bool)
        kernels.mark_held(self.clock, oldest, ids, mask)
        return mask

    def holds_all(self, ids: np.ndarray, oldest: int = TAIL) -> bool:
        return kernels.mark_held(self.clock, oldest, ids, np.empty(len(ids), bool))

    def slot_count(self) -> int:
        """One more than the highest slot that holds a row."""
        used = np.flatnonzero(self.clock[:, HEAD] > self.clock[:, TAIL])
        if not len(used):
            return 0
        tail, head = self.clock[used[-1], [TAIL, HEAD]]
        return int(used[-1] * self.length + min(tail % self.length + head - tail, self.length))

    def ids_of(self, runs: Runs) -> np.ndarray:
        return ranges(runs.firsts, runs.lengths, self.streams)

    def ids_between(self, starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
        """The rows from one position of each stream to another, stream by stream."""
        return self.ids_of(Runs(starts * self.streams + np.arange(self.streams), stops - starts))

    def held(self) -> Runs:
        """One run for each stream."""
        tails = self.clock[:, TAIL]
        return Runs(tails * self.streams + np.arange(self.streams), self.clock[:, HEAD] - tails)

    def held_ids(self) -> np.ndarray:
        """Stream by stream, oldest first."""
        return self.ids_of(self.held())

    def by_age(self, ranks: np.ndarray) -> np.ndarray:
        """The rows of these ranks, from 0 for the oldest to one less than their number."""
        ids = np.empty(len(ranks), np.int64)
        orders.by_age(self.clock, ranks, ids)
        return ids

    def draw_uniform(self, key: int, position: int, ids: np.ndarray) -> bool:
        """Fill ``ids`` with held rows. False if there are none."""
        return orders.draw_uniform(self.clock, key, position, ids)

    def steps_ahead(self, ids: np.ndarray, most: int) -> np.ndarray:
        """How many consecutive steps begin at each row, itself included, up to ``most``."""
        steps = np.empty(len(ids), np.int64)
        widen(self.edges, self.clock, ids, most, False, steps, steps[:0])
        return steps

    def slices(
        self, ids: np.ndarray, width: int, crossing: bool
    ) -> tuple[np.ndarray, np.ndarray, bool]:
        """The rows of the slices that begin at ``ids``, their real steps, and if all are whole.

        A run shorter than ``width`` repeats its last row.
        """
        rows, steps = np.empty(len(ids) * width, np.int64), np.empty(len(ids), np.int64)
        fewest = widen(self.edges, self.clock, ids, width, crossing, steps, rows)
        return rows, steps, fewest == width

    def kept_ids(self, size: int) -> Iterable[np.ndarray]:
        """Everything kept, in pieces of about so many rows."""
        kept = self.clock[:, FLOOR], self.clock[:, HEAD], max(size // self.streams, 1)
        for multiple in multiples(*kept).tolist():
            yield self.ids_between(*span(*kept, multiple))

    def saved_clock(self) -> np.ndarray:
        """With the origins of the oldest held rows' episodes."""
        clock = self.clock.copy()
        origins = np.minimum(clock[:, TAIL], clock[:, HEAD] - 1)
        kernels.find_episode_starts(self.ring, origins)
        clock[:, ORIGIN] = origins
        return clock

    def ages(self, ids: np.ndarray) -> np.ndarray:
        """How many rows each one's stream has had since."""
        positions, streams = np.divmod(ids, self.streams)
        return self.clock[streams, HEAD] - 1 - positions

    def lifetime(self, ids: np.ndarray) -> int:
        """How many rows can be written before one of ``ids`` may be overwritten."""
        return kernels.lifetime(self.clock, self.length, ids)

    def restart(self, streams: np.ndarray, positions: np.ndarray) -> None:
        """Drop these streams' rows, and go on from ``positions``, at or after their heads."""
        for column in (TAIL, ORIGIN, FLOOR, HEAD):  # in an order that `repair` can finish
            self.clock[streams, column] = positions

    def drop(self, ids: np.ndarray) -> np.ndarray:
        """Let these held rows go, and all before them in their streams. Returns all that went."""
        tails = self.clock[:, TAIL].copy()
        np.maximum.at(self.clock[:, TAIL], ids % self.streams, ids // self.streams + 1)
        return self.ids_between(tails, self.clock[:, TAIL])

    def clear(self) -> None:
        """Drop every row. Positions jump ahead, so slots begin at 0 again and ids are new."""
        heads = self.clock[:, HEAD]
        self.restart(np.arange(self.streams), heads + -heads % self.length)

    def end_episodes(self, streams: np.ndarray | slice = slice(None)) -> None:
        self.clock[streams, CLOSED] = 1

    def repair(self) -> None:
        """Finish a ``restart`` or an eviction whose process was killed."""
        dropped = np.flatnonzero(self.clock[:, TAIL] > self.clock[:, HEAD])
        self.restart(dropped, self.clock[dropped, TAIL])
