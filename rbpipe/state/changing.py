"""The part of a store that appends, updates and drops rows, and sets their priorities."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from rbpipe.arguments import Key
from rbpipe.sampling.planner import Planner
from rbpipe.schema import Columns
from rbpipe.state.addressing import addressed_priorities, check_occupied, choose_streams
from rbpipe.state.appending import append_encoded
from rbpipe.state.housing import Housing
from rbpipe.state.lagging import LateUpdate
from rbpipe.state.limiter import BufferFinished, deadline_after
from rbpipe.state.writes import Write, some_rows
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

    def before_rows_change(self, appending: int | None = None) -> None:
        """Let planned batches take their rows first: all, or those an append may overwrite."""
        if self._counters[DRAWN]:
            for ticket in list(self.tickets) if self.tickets and appending != 0 else ():
                ticket.protect(appending)
            self._counters[LIVE] = 1
        self._arena.announce(to_rows=True)
        if self.waiters.bells:
            self.waiters.wake()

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

    def _may_append(self, rows: int) -> bool:
        if self.closed or self.read_only or self._counters[FINISHED]:
            self.check_writable()
            raise BufferFinished(
                "finish() was called, so the buffer takes no more rows. A checkpoint keeps that: "
                "to go on writing after a load, save before finish()."
            )
        return self.ledger is None or self.ledger.may_write(self.held(), rows)

    def _before_append(self, streams: np.ndarray, steps: int) -> None:
        self.before_rows_change(len(streams) * steps)
        if self._counters[SAVER] and self.table is not None:
            self._keep_replaced(self.table.timeline, streams, steps)

    def _keep_replaced(self, timeline: Timeline, streams: np.ndarray, steps: int) -> None:
        streams = streams[streams < timeline.streams]  # a load may have changed their number
        self.keep_for_save(timeline.replaced_by(streams, steps, FLOOR))
        self.keep_priorities_for_save(timeline.replaced_by(streams, steps, TAIL))

    def append_block(
        self, table: Table, block: bytes, streams: np.ndarray, steps: int
    ) -> np.ndarray:
        """Add rows that ``table`` has packed, and return their slots."""
        return self._when_allowed(None, self._try_block, table, block, streams, steps)

    def _try_block(
        self, table: Table, block: bytes, streams: np.ndarray, steps: int
    ) -> np.ndarray | None:
        planner, rows = self.planner, len(streams) * steps
        if not self._may_append(rows):
            return None
        if planner is None or planner.table is not table:
            raise LaidOutMeanwhile
        self._before_append(streams, steps)
        with self.mutation():
            slots = table.append_block(block, streams, steps)
            if planner.tree is not None:
                planner.tree.admit(streams)
        self._counters[WRITTEN] += rows
        return slots

    def append(self, write: Write, timeout: float | None = None) -> np.ndarray:
        return self._when_allowed(timeout, self.try_append, write)

    def try_append(self, write: Write) -> np.ndarray | None:
        """The slots, or None if it must wait. The caller holds the lock."""
        rows = len(write.streams) * write.steps
        if not self._may_append(rows):
            return None
        self._arena.take_over()
        if self.planner is not None:
            self._check_layout(write, self.planner.table)
            slots = self._append_to(self.planner, write)
        else:
            with self.draft(write.schema, write.total_streams) as planner:
                if (slots := self._append_to(planner, write)) is not None:
                    self.publisher(planner)()
        if slots is not None:
            self._counters[WRITTEN] += rows
            self._after_write()
        return slots

    def _check_layout(self, write: Write, table: Table) -> None:
        has_streams = self.setup.storage.ndim == 2
        if write.schema is not table.schema and (
            write.schema.differences(table.schema)
            or (has_streams and write.total_streams != table.timeline.streams)
        ):
            raise LaidOutMeanwhile

    def _append_to(self, planner: Planner, write: Write) -> np.ndarray | None:
        table, in_order = planner.table, self.setup.needs_episodes
        columns = table.encode(write.columns, write.streams, write.sources)
        self._before_append(write.streams, write.steps)
        with self.mutation():
            return append_encoded(table, planner.tree, write, columns, in_order)

    def _after_write(self, sweep_all: bool = False) -> None:
        """The caller holds the lock."""
        if (table := self.table) is None:
            return
        if table.columns:
            # The write is stored, so it must not seem to fail. A later one sweeps again.
            with contextlib.suppress(OSError, MemoryError):
                table.sweep(sweep_all)
        if table.twins is not None:
            table.twins.warn_of_jumps()

    def check_updatable(self, keys: list[Key]) -> None:
        self.laid_out().table.check_updatable(keys)

    def update_rows(self, ids: np.ndarray, columns: Columns) -> int:
        """Overwrite fields of those rows that are still held. For a repeat, the last wins."""
        last = len(ids) - 1 - np.unique(ids[::-1], return_index=True)[1]

        def update() -> int:
            table, tree = self.laid_out().table, self.laid_out().tree
            if not len(held := last[table.timeline.holds(ids[last])]):
                return 0
            self._arena.take_over()
            encoded = table.encode(some_rows(columns, held))
            self.before_rows_change()
            # A new end flag also changes the edge of the row after.
            self.keep_for_save(np.append(ids[held], ids[held] + table.timeline.streams))
            with self.mutation():
                table.update(ids[held], encoded)
                if tree is not None and not columns.keys().isdisjoint(table.rule.keys):
                    tree.weigh_around(ids[held])
            self._after_write()
            return len(held)

        self.check_not_interrupting()
        return self.hold(update)

    def set_priorities(self, rows: np.ndarray, by_id: bool, priorities: np.ndarray) -> None:
        self.check_not_interrupting()
        self.hold(self._set_priorities, rows, by_id, priorities)

    def set_priorities_later(self, update: LateUpdate, lag: int) -> None:
        """Those that were given ``lag`` updates ago take effect now."""

        def addressed(arguments: tuple[Any, Any]) -> tuple[np.ndarray, bool, np.ndarray]:
            return addressed_priorities(
                *arguments, self.laid_out().table.schema, self.setup.sampler
            )

        def advance() -> None:
            addressed(update.blank_arguments())
            self.late_updates += (update,)
            while len(self.late_updates) > lag:  # a checkpoint may have had a longer lag
                oldest, self.late_updates = self.late_updates[0], self.late_updates[1:]
                try:
                    self._set_priorities(*addressed(oldest.arguments()))
                except (ValueError, IndexError) as error:
                    error.add_note(f"With priority_lag={lag}, this is about an earlier update.")
                    raise

        self.check_not_interrupting()
        self.hold(advance)

    def _set_priorities(self, rows: np.ndarray, by_id: bool, priorities: np.ndarray) -> None:
        planner = self.planner or self.laid_out()
        ids = rows if by_id else planner.table.timeline.ids_in(rows)
        if not by_id:
            check_occupied(rows, ids)
        assert planner.tree is not None
        self._arena.announce()
        if self._counters[SAVER]:
            self.keep_priorities_for_save(ids[planner.table.timeline.holds(ids)])
        with self.mutation():
            planner.tree.update(ids, priorities)

    def end_episodes(self, stream: Any = None) -> None:
        def end() -> None:
            if self.table is not None:
                timeline = self.table.timeline
                timeline.end_episodes(choose_streams(timeline.streams, stream)[1])

        self.hold(end)

    def empty(self) -> None:
        def empty() -> None:
            if self.planner is not None:
                self.before_rows_change(appending=0)  # planned batches are dropped too
                self.keep_for_save(None)
                with self.mutation():
                    self._counters[ERA] += 1
                    self._clear(self.planner)
                self._after_write(sweep_all=True)

        self.check_writable()
        self.check_not_interrupting()
        self.hold(empty)

    def _clear(self, planner: Planner) -> None:
        planner.table.clear()
        if planner.tree is not None:
            planner.tree.rebuild()
