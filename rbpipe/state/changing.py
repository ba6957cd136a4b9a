"""The part of a store that appends, updates and drops rows, and sets their priorities."""

from collections.abc import Callable
from operator import setitem
from typing import Any

import numpy as np

from rbpipe.arguments import Key
from rbpipe.atomic import Change, Result, atomically
from rbpipe.sampling.planner import Planner
from rbpipe.schema import Columns
from rbpipe.state.addressing import addressed_priorities, check_occupied, choose_streams
from rbpipe.state.appending import prepare_append
from rbpipe.state.housing import Housing
from rbpipe.state.lagging import LateUpdate
from rbpipe.state.limiter import BufferFinished, deadline_after
from rbpipe.state.writes import FIRST_STREAM, Write, some_rows
from rbpipe.storage.counters import (
    DRAWN,
    ERA,
    FINISHED,
    LIVE,
    SAVER,
    WRITTEN,
)
from rbpipe.storage.table import Table
from rbpipe.timeline import FLOOR, TAIL, Timeline


class LaidOutMeanwhile(Exception):
    """Another writer or a load has replaced the table that a write was checked against."""


class RowChanges(Housing):
    """Each is made whole or not at all, after planned batches and saves have what they need."""

    writers_wait = False  # even without a limiter

    def _change(self, prepare: Callable[..., Result], *args: Any) -> Result:
        return self.hold(atomically, prepare, *args)

    def _before_rows_change(self, change: Change, appending: int | None = None) -> None:
        """Let planned batches take their rows first: all, or those an append may overwrite."""
        self._arena.announce(change, to_rows=True)
        if self._counters[DRAWN]:
            change.append((setitem, self._counters, LIVE, 1))
            for ticket in list(self.tickets) if self.tickets and appending != 0 else ():
                ticket.protect(appending)
        if self.waiters.bells:
            self.waiters.wake(change)

    def _when_allowed(self, timeout: float | None, attempt: Callable[..., Any], *args: Any) -> Any:
        """Repeat an append until there is room, and the limiter lets it through."""
        self.check_not_interrupting()
        if self.ledger is None and not self.writers_wait:
            return self.hold(attempt, *args)
        deadline, what = self.write_deadline(timeout), self.awaited_by_writers
        return self.waiters.wait(lambda: self.hold(attempt, *args), deadline, what)

    def write_deadline(self, timeout: float | None) -> float | None:
        usual = None if self.ledger is None else self.ledger.limiter.timeout
        return deadline_after(usual if timeout is None else timeout)

    def awaited_by_writers(self) -> str:
        cause = "the rate limiter to allow a write" if self.ledger else "the buffer's lock"
        return f"{cause}; nothing was written"

    def _begin_append(self, change: Change, streams: Any, steps: int) -> bool:
        counters, rows = self._counters, len(streams) * steps
        if self.closed or self.read_only or counters[FINISHED]:
            self.check_writable()
            raise BufferFinished(
                "finish() was called, so the buffer takes no more rows. A checkpoint keeps that: "
                "to go on writing after a load, save before finish()."
            )
        if self.ledger is not None and not self.ledger.may_write(self.held(), rows):
            return False
        self._before_rows_change(change, rows)
        if counters[SAVER] and self.table is not None:
            self._keep_replaced(self.table.timeline, np.asarray(streams), steps)
        change.append((setitem, counters, WRITTEN, counters[WRITTEN] + rows))
        return True

    def _keep_replaced(self, timeline: Timeline, streams: np.ndarray, steps: int) -> None:
        streams = streams[streams < timeline.streams]  # a load may have changed their number
        self.keep_for_save(timeline.replaced_by(streams, steps, FLOOR))
        self.keep_priorities_for_save(timeline.replaced_by(streams, steps, TAIL))

    def append_record(self, table: Table, record: bytes, stream: int) -> int:
        """Add a row that ``table`` has packed, and return its slot."""
        if self.ledger is None and not self.is_held_here():  # the usual case, in fewer calls
            return self.hold(self._try_record, table, record, stream)
        return self._when_allowed(None, self._try_record, table, record, stream)

    def _try_record(self, table: Table, record: bytes, stream: int) -> int | None:
        change, planner = Change(), self.planner
        if not self._begin_append(change, (stream,), 1):
            return None
        if planner is None or planner.table is not table:
            raise LaidOutMeanwhile
        step, slot = table.append_record(record, stream)
        change.append(step)
        if planner.tree is not None:
            planner.tree.admit(change, FIRST_STREAM + stream if stream else FIRST_STREAM)
        change.commit()
        return slot

    def append(self, write: Write, timeout: float | None = None) -> np.ndarray:
        return self._when_allowed(timeout, self.try_append, write)

    def try_append(self, write: Write) -> np.ndarray | None:
        """The slots, or None if it must wait. The caller holds the lock."""
        slots = atomically(self._try_write, write)
        if slots is not None:
            self._after_write()
        return slots

    def _try_write(self, change: Change, write: Write) -> np.ndarray | None:
        if not self._begin_append(change, write.streams, write.steps):
            return None
        planner = self.planner or self.draft(change, write.schema, write.total_streams)
        table, has_streams = planner.table, self.setup.storage.ndim == 2
        if write.schema is not table.schema and (
            write.schema.differences(table.schema)
            or (has_streams and write.total_streams != table.timeline.streams)
        ):
            raise LaidOutMeanwhile
        slots = self._prepare_append(change, planner, write)
        if slots is None:
            change.abandon()
        elif planner is not self.planner:
            self._publish(change, planner)
        return slots

    def _prepare_append(self, change: Change, planner: Planner, write: Write) -> np.ndarray | None:
        return prepare_append(change, planner.table, planner.tree, write, self.setup.needs_episodes)

    def _after_write(self, sweep_all: bool = False) -> None:
        """The caller holds the lock."""
        if self.table is not None and self.table.columns:
            self.table.sweep(sweep_all)

    def check_updatable(self, keys: list[Key]) -> None:
        self.laid_out().table.check_updatable(keys)

    def update_rows(self, ids: np.ndarray, columns: Columns) -> int:
        """Overwrite fields of those rows that are still held. For a repeat, the last wins."""
        last = len(ids) - 1 - np.unique(ids[::-1], return_index=True)[1]

        def prepare(change: Change) -> int:
            table, tree = self.laid_out().table, self.laid_out().tree
            held = last[table.timeline.holds(ids[last])]
            if len(held):
                self._before_rows_change(change)
                # A new end flag also changes the edge of the row after.
                self.keep_for_save(np.append(ids[held], ids[held] + table.timeline.streams))
                encoded = table.encode(some_rows(columns, held))
                table.update(change, ids[held], encoded)
                if tree is not None and not columns.keys().isdisjoint(table.rule.keys):
                    tree.weigh_around(change, ids[held])
            return len(held)

        self.check_not_interrupting()
        updated = self._change(prepare)
        self.hold(self._after_write)
        return updated

    def set_priorities(self, rows: np.ndarray, by_id: bool, priorities: np.ndarray) -> None:
        self.check_not_interrupting()
        self.hold(atomically, self._prepare_priorities, rows, by_id, priorities)

    def set_priorities_later(self, update: LateUpdate, lag: int) -> None:
        """Those that were given ``lag`` updates ago take effect now."""

        def addressed(arguments: tuple[Any, Any]) -> tuple[np.ndarray, bool, np.ndarray]:
            return addressed_priorities(
                *arguments, self.laid_out().table.schema, self.setup.sampler
            )

        def step(change: Change, waiting: tuple[LateUpdate, ...]) -> None:
            if len(waiting) > lag:
                self._prepare_priorities(change, *addressed(waiting[0].arguments()))
            change.assign(self, late_updates=waiting[len(waiting) > lag :])

        def advance() -> None:
            addressed(update.blank_arguments())
            waiting = *self.late_updates, update
            try:
                atomically(step, waiting)
                while len(waiting := self.late_updates) > lag:  # of a checkpoint with a longer lag
                    atomically(step, waiting)
            except (ValueError, IndexError) as error:
                self.late_updates = waiting[1:]
                error.add_note(f"With priority_lag={lag}, this is about an earlier update.")
                raise

        self.check_not_interrupting()
        self.hold(advance)

    def _prepare_priorities(
        self, change: Change, rows: np.ndarray, by_id: bool, priorities: np.ndarray
    ) -> None:
        planner = self.planner or self.laid_out()
        ids = rows if by_id else planner.table.timeline.ids_in(rows)
        if not by_id:
            check_occupied(rows, ids)
        assert planner.tree is not None
        self._arena.announce(change)
        if self._counters[SAVER]:
            self.keep_priorities_for_save(ids[planner.table.timeline.holds(ids)])
        planner.tree.update(change, ids, priorities)

    def end_episodes(self, stream: Any = None) -> None:
        def prepare(change: Change) -> None:
            if self.table is not None:
                timeline = self.table.timeline
                timeline.end_episodes(change, choose_streams(timeline.streams, stream)[1])

        self._change(prepare)

    def empty(self) -> None:
        def prepare(change: Change) -> None:
            if self.planner is not None:
                self._before_rows_change(change, appending=0)  # planned batches are dropped too
                self.keep_for_save(None)
                change.put(self._counters, ERA, self._counters[ERA] + 1)
                self._clear(change, self.planner)

        self.check_writable()
        self.check_not_interrupting()
        self._change(prepare)
        self.hold(self._after_write, True)

    def _clear(self, change: Change, planner: Planner) -> None:
        planner.table.clear(change)
        if planner.tree is not None:
            planner.tree.rebuild(change)
