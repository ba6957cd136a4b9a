"""The timeline of rows that leave in any order.

Each slot is a stream of its own, one row long, so ids, slots and cells follow from the clock as
they do in a ring. A new row takes the next free slot, going round, and its position counts the
rounds. So ids still rise with each row.
"""

from collections.abc import Callable, Iterable

import numpy as np

from rbpipe.kernels import orders
from rbpipe.kernels import retention as kernels
from rbpipe.kernels.ring import CLOCK_COLUMNS, CLOSED, CUT, FLOOR, HEAD, ORIGIN, TAIL
from rbpipe.storage.timeline import Geometry, Runs, Timeline

_HELD, _NEXT_ID, _LOGGED, _CLOSED = range(4)


class UnorderedTimeline(Timeline):
    """An edge is set just where a slot holds a row: to ``CUT`` if the row before it has gone.

    A *log* lists the ids in order of age. Some have left, until it is full and is written anew.
    """

    def __init__(
        self,
        geometry: Geometry,
        clock: np.ndarray,
        edges: np.ndarray,
        array: Callable[..., np.ndarray],
    ) -> None:
        super().__init__(geometry, clock, edges)
        self._tally = array("loose", (4,), np.int64)
        self._log = array("loose_log", (2 * self.streams,), np.int64)
        self._counts = array("loose_counts", (2 * self.streams + 1,), np.int64)

    def __len__(self) -> int:
        return self._tally.item(_HELD)

    @property
    def next_id(self) -> int:
        return self._tally.item(_NEXT_ID)

    def held_ids(self) -> np.ndarray:
        logged = self._log[: self._tally[_LOGGED]]
        return logged[self.holds(logged)]

    def held(self) -> Runs:
        ids = self.held_ids()
        return Runs(ids, np.ones_like(ids))

    def by_age(self, ranks: np.ndarray) -> np.ndarray:
        places = ranks.copy()
        kernels.find_places(self._counts, places)
        return self._log[places]

    def draw_uniform(self, key: int, position: int, ids: np.ndarray) -> bool:
        of_ranks = np.zeros((1, CLOCK_COLUMNS), np.int64)
        of_ranks[0, HEAD] = len(self)
        if found := orders.draw_uniform(of_ranks, key, position, ids):
            ids[:] = self.by_age(ids)
        return found

    def kept_ids(self, size: int) -> Iterable[np.ndarray]:
        """Oldest first. The ids themselves say where a piece ends, so most pieces stay the same."""
        ids = self.held_ids()
        opens = np.empty(len(ids), bool)
        kernels.mark_piece_starts(ids, size, opens)
        return np.split(ids, np.flatnonzero(opens[1:]) + 1) if len(ids) else ()

    def saved_clock(self) -> np.ndarray:
        """That of one stream with the same rows, oldest first."""
        clock = np.zeros((1, CLOCK_COLUMNS), np.int64)
        clock[0, [TAIL, FLOOR, ORIGIN]] = self.next_id - len(self)
        clock[0, [HEAD, CLOSED]] = self._tally[[_NEXT_ID, _CLOSED]]
        return clock

    def lifetime(self, ids: np.ndarray) -> int:
        """No count of writes tells it. Whoever drops a row looks for the batches that need it."""
        return np.iinfo(np.int64).max // 2

    def drop(self, ids: np.ndarray) -> np.ndarray:
        """Let these held, distinct rows go."""
        logged = self._log[: self._tally[_LOGGED]]
        places, (rounds, slots) = logged.searchsorted(ids), np.divmod(ids, self.streams)
        self.restart(slots, rounds + 1)
        self.edges[slots] = 0
        self._tally[_HELD] -= len(ids)
        kernels.count_at(self._counts, -1, places)
        following = logged[places[places + 1 < len(logged)] + 1]
        self.edges[following[self.holds(following)] % self.streams] = CUT
        self._tally[_CLOSED] |= len(following) < len(ids)
        return ids

    def ids_for(self, count: int, leaving: np.ndarray) -> np.ndarray:
        """Those of the next rows, once these have been dropped."""
        free = np.empty(min(count, self.streams - len(self)), np.int64)
        kernels.find_free_ids(self.edges, self.next_id, free)
        reused = self.next_id + (leaving - self.next_id) % self.streams
        return np.sort(np.append(free, reused))[:count] if len(reused) else free

    def expect(self, ids: np.ndarray, cuts: np.ndarray) -> None:
        """Rows of these ids are about to be appended. ``cuts`` marks those that follow a gap."""
        if self._tally[_LOGGED] + len(ids) > len(self._log):
            self._write_log(self.held_ids())
        held, _, logged, closed = self._tally.tolist()
        self._log[logged : logged + len(ids)] = ids
        kernels.count_at(self._counts, 1, np.arange(logged, logged + len(ids)))
        self._tally[:] = held + len(ids), ids[-1] + 1, logged + len(ids), False
        rounds, slots = np.divmod(ids, self.streams)
        self.restart(slots, rounds)
        self.clock[slots, CLOSED] = cuts
        self.clock[slots[0], CLOSED] |= closed

    def _write_log(self, ids: np.ndarray) -> None:
        nodes = np.arange(len(self._counts))
        self._counts[:] = np.minimum(nodes, len(ids)) - np.minimum(nodes & (nodes - 1), len(ids))
        self._log[: len(ids)], self._tally[[_HELD, _LOGGED]] = ids, len(ids)

    def go_on_from(self, next_id: int) -> None:
        """For a table that no buffer uses yet."""
        self._tally[_NEXT_ID] = next_id

    def end_episodes(self, streams: np.ndarray | slice = slice(None)) -> None:
        self._tally[_CLOSED] = True

    def clear(self) -> None:
        self.drop(self.held_ids())
        self._tally[_NEXT_ID] += -self.next_id % self.streams

    def repair(self) -> None:
        super().repair()
        is_held = self.clock[:, HEAD] > self.clock[:, TAIL]
        self.edges[:], slots = CUT * is_held, np.flatnonzero(is_held)
        self._write_log(np.sort(self.clock[slots, TAIL] * self.streams + slots))
