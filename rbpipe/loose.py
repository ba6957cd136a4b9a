"""The timeline of rows that leave in any order.

Each slot is a stream of its own, one row long, so ids, slots and cells follow from the clock as
they do in a ring. A new row takes the next free slot, going round, and its position counts the
rounds. So ids still rise with each row.
"""

from collections.abc import Iterable

import numpy as np

from rbpipe.native import kernel, scramble
from rbpipe.timeline import (
    CLOCK_COLUMNS,
    FIRST,
    FLOOR,
    HEAD,
    ORIGIN,
    TAIL,
    Geometry,
    Runs,
    Timeline,
)

_HELD, _NEXT_ID = range(TALLY := 2)


@kernel
def _free_ids(edges: np.ndarray, next_id: int, ids: np.ndarray) -> None:
    slot = next_id % len(edges)
    for i in range(len(ids)):
        while edges[slot]:
            next_id, slot = next_id + 1, slot + 1 if slot + 1 < len(edges) else 0
        ids[i] = next_id
        next_id, slot = next_id + 1, slot + 1 if slot + 1 < len(edges) else 0


@kernel
def _mark_piece_starts(ids: np.ndarray, size: int, opens: np.ndarray) -> None:
    rows = 0
    for i, row in enumerate(ids):
        opens[i] = rows == 2 * size or scramble(np.uint64(row)) % np.uint64(size) == 0
        rows = 1 if opens[i] else rows + 1


class LooseTimeline(Timeline):
    """An edge is set just where a slot holds a row."""

    def __init__(
        self, geometry: Geometry, clock: np.ndarray, edges: np.ndarray, tally: np.ndarray
    ) -> None:
        super().__init__(geometry, clock, edges)
        self._tally = tally

    def __len__(self) -> int:
        return self._tally.item(_HELD)

    @property
    def next_id(self) -> int:
        return self._tally.item(_NEXT_ID)

    def by_age(self) -> np.ndarray:
        slots = np.flatnonzero(self.edges)
        return np.sort(self.clock[slots, TAIL] * self.streams + slots)

    def held(self) -> Runs:
        ids = self.by_age()
        return Runs(ids, np.ones_like(ids))

    def episodes(self) -> Runs:
        return self.held()

    def kept_ids(self, size: int) -> Iterable[np.ndarray]:
        """Oldest first. The ids themselves say where a piece ends, so most pieces stay the same."""
        ids = self.by_age()
        opens = np.empty(len(ids), bool)
        _mark_piece_starts(ids, size, opens)
        return np.split(ids, np.flatnonzero(opens[1:]) + 1) if len(ids) else ()

    def saved_clock(self) -> np.ndarray:
        """That of one stream with the same rows, oldest first."""
        clock = np.zeros((1, CLOCK_COLUMNS), np.int64)
        clock[0, [TAIL, FLOOR, ORIGIN]], clock[0, HEAD] = self.next_id - len(self), self.next_id
        return clock

    def lifetime(self, ids: np.ndarray) -> int:
        """No count of writes tells it. Whoever drops a row looks for the batches that need it."""
        return np.iinfo(np.int64).max // 2

    def replaced_by(self, streams: np.ndarray, steps: int, oldest: int) -> np.ndarray:
        """New rows take free slots."""
        return np.zeros(0, np.int64)

    def gone_with(self, ids: np.ndarray) -> np.ndarray:
        return ids

    def drop(self, ids: np.ndarray) -> None:
        """Let these held, distinct rows go."""
        self.restart(ids % self.streams, ids // self.streams + 1)
        self.edges[ids % self.streams] = 0
        self._tally[_HELD] -= len(ids)

    def ids_for(self, count: int, leaving: np.ndarray) -> np.ndarray:
        """Those of the next rows, once these have been dropped."""
        free = np.empty(min(count, self.streams - len(self)), np.int64)
        _free_ids(self.edges, self.next_id, free)
        reused = self.next_id + (leaving - self.next_id) % self.streams
        return np.sort(np.append(free, reused))[:count] if len(reused) else free

    def expect(self, ids: np.ndarray) -> None:
        """Rows of these ids are about to be appended."""
        self._tally[:] = len(self) + len(ids), max(self.next_id, ids.max(initial=-1) + 1)
        self.restart(ids % self.streams, ids // self.streams)

    def go_on_from(self, next_id: int) -> None:
        """For a table that no buffer uses yet."""
        self._tally[_NEXT_ID] = next_id

    def clear(self) -> None:
        self.drop(self.by_age())
        self._tally[_NEXT_ID] += -self.next_id % self.streams

    def repair(self) -> None:
        super().repair()
        self.edges[:] = FIRST * (self.clock[:, HEAD] > self.clock[:, TAIL])
        self._tally[_HELD] = np.count_nonzero(self.edges)
