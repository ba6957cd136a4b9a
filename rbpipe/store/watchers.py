"""Those who must hear of a change to a buffer's rows before it is made.

They are its planned batches, a running save, its copies in other processes, and threads that wait.
Most appends concern none of them. The *horizon* is the count of rows written up to which that is
known, so that a small write can go ahead with no look at them.
"""

import weakref
from typing import Protocol

import numpy as np

from rbpipe.kernels.counters import DRAWN, LIVE, ROW_VERSION, SAVER, WANTED, WRITTEN
from rbpipe.sampling.plans import Plan
from rbpipe.storage.arena import Arena
from rbpipe.storage.table import Table
from rbpipe.store.limiter import Waiters
from rbpipe.system import is_alive, this_process

_NEVER = 1 << 62


class PlannedBatch(Protocol):
    """One that is not yet handed out, and must show its rows as they were."""

    @property
    def reads(self) -> np.ndarray: ...

    plan: Plan

    def take_copy(self) -> None: ...


class Watchers:
    """The caller holds the lock."""

    def __init__(self, arena: Arena, waiters: Waiters) -> None:
        self._arena, self._counters, self._waiters = arena, arena.counters, waiters
        self.planned: weakref.WeakSet[PlannedBatch] = weakref.WeakSet()
        self.horizon = np.zeros(1, np.int64)
        self._safe_until = 0  # the horizon of the planned batches alone

    def new_table(self) -> None:
        """Whoever is about to append to the old one finds its horizon passed for good."""
        self.watch_appends()
        self.horizon, self._safe_until = np.zeros(1, np.int64), 0

    def watch_appends(self) -> None:
        self.horizon[0] = 0

    def stop_watching_appends(self) -> bool:
        """After one that all have heard of. False if some must hear of each."""
        if self._arena.shared or self._waiters.calls or self._counters[SAVER]:
            return False
        self.horizon[0] = self._safe_until
        return True

    def add(self, batch: PlannedBatch, table: Table) -> None:
        self.planned.add(batch)
        safe_until = self._counters[WRITTEN] + table.timeline.lifetime(batch.reads)
        if safe_until < self._safe_until:
            self._safe_until, self.horizon[0] = safe_until, min(safe_until, self.horizon[0])

    def copy_out(self, ids: np.ndarray | None, cells: np.ndarray | None = None) -> None:
        """Let the planned batches that have one of these rows take a copy; with None, all.

        With the rows' ``cells``, also those whose views read one.
        """
        for batch in list(self.planned) if ids is None or len(ids) else ():
            trail = None if cells is None else batch.plan.trail
            read, changing = (batch.reads, ids) if trail is None else (trail, cells)
            if changing is None or np.isin(read, changing).any():
                batch.take_copy()

    def before_append(self, table: Table, rows: int) -> None:
        written, safe_until = self._counters[WRITTEN], _NEVER
        if written + rows > self._safe_until:
            for batch in list(self.planned):
                if (lifetime := table.timeline.lifetime(batch.reads)) < rows:
                    batch.take_copy()
                    self.planned.discard(batch)
                else:
                    safe_until = min(safe_until, written + lifetime)
            self._safe_until = safe_until
        self.announce()

    def announce(self) -> None:
        """Rows are about to change."""
        self._arena.copies.announce(to_rows=True)
        self._counters[ROW_VERSION] += 1
        self._counters[LIVE] |= self._counters[DRAWN]
        if self._waiters.calls:
            self._waiters.wake()

    def is_saving(self) -> bool:
        """Whether a save has yet to read some rows. See ``checkpoint/unsaved.py``."""
        saver = self._counters[SAVER]
        if saver and saver != this_process() and not (self._arena.shared and is_alive(saver)):
            self._counters[SAVER] = saver = 0
        return bool(saver)

    def must_wait_for_save(self, table: Table, cells: np.ndarray) -> bool:
        unsaved = cells[table.unsaved[cells]]
        if must_wait := bool(len(unsaved)) and self.is_saving():
            self._counters[WANTED] = unsaved.item(0) + 1
        return must_wait
