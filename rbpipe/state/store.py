"""A buffer's state under its one lock. Nothing else changes it."""

from collections.abc import Callable
from itertools import starmap
from operator import call, setitem
from typing import Any, NamedTuple

import numpy as np

from rbpipe.arguments import Key
from rbpipe.atomic import Change, Result, atomically, exhaust
from rbpipe.sampling.draw import Gathered
from rbpipe.sampling.planner import Planner
from rbpipe.sampling.plans import Overwritten, Plan, Request
from rbpipe.sampling.view import View
from rbpipe.schema import Columns
from rbpipe.settings import Settable, Use, own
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
    LOADS,
    POLICY_VERSION,
    READERS,
    ROW_VERSION,
    SAMPLED,
    SAVER,
    VERSION,
    WRITTEN,
)
from rbpipe.storage.table import Table
from rbpipe.timeline import FLOOR, TAIL, Timeline


class Tally(NamedTuple):
    """The counters that a checkpoint keeps."""

    written: int
    sampled: int
    finished: int
    drawn: int
    live: int


class LaidOutMeanwhile(Exception):
    """Another writer or a load has replaced the table that a write was checked against."""


_TALLIED = Tally(WRITTEN, SAMPLED, FINISHED, DRAWN, LIVE)


class Store(Housing):
    """Every change to a buffer's rows, priorities and counters."""

    writers_wait = False  # even without a limiter

    def _start(self) -> None:
        super()._start()
        own(self, *self.setup.settables)

    # Reading

    def held(self) -> int:
        return 0 if self.table is None else len(self.table.timeline)

    def tally(self) -> Tally:
        return Tally(*(self._counters[index] for index in _TALLIED))

    def totals(self) -> tuple[int, int]:
        """Rows written, and rows handed out."""
        return self._counters[WRITTEN], self._counters[SAMPLED]

    def finished(self) -> bool:
        return bool(self._counters[FINISHED])

    def era(self) -> tuple[int, int]:
        """How often all rows were dropped or replaced, and how often replaced."""
        return self._counters[ERA], self._counters[LOADS]

    def row_version(self) -> int:
        return self._counters[ROW_VERSION]

    def tune(self, window: int) -> None:
        """Reweigh the tree, if need be, for this slice length and alpha. It changes no result."""
        if self.planner is not None and not self.planner.is_tuned(window):
            change = Change()
            self._arena.guard(change)
            self.planner.tune(change, window)
            change.commit()

    def brief_sampler(self) -> None:
        if self.planner is not None:
            self.briefing.catch_up(self.planner.table, self.planner.rows, self._counters[LOADS])

    def plan(self, request: Request, pick: Callable[[Request], Plan] | None = None) -> Plan:
        planner = self.planner or self.laid_out()
        if planner.tree is not None and not planner.is_tuned(request.window):
            self.tune(request.window)
        if self.briefing.is_needed:
            self.brief_sampler()
        plan = (pick or planner.picker.pick)(request)
        if not planner.is_plain:
            plan = planner.complete(plan, request)
        self._counters[DRAWN] = 1
        if not len(plan.ids):
            raise Overwritten
        self.latest_ids = plan.ids
        return plan

    def take(self, request: Request, change: Change | None = None) -> Gathered:
        """Plan and gather a batch. With a change, also count it as handed out, and commit."""
        if self._mutex is None:
            return self.hold(self._take, request, change)
        with self._mutex: return self._take(request, change)  # fmt: skip  # noqa: E701

    def _take(self, request: Request, change: Change | None) -> Gathered:
        plan = self.plan(request)
        assert self.planner is not None
        gathered = self.planner.draw.gather(plan)
        if self.on_disk:
            self.check_disk_copy()
        if change is not None:
            self.count(change, len(plan.ids))
            exhaust(starmap(call, change))  # as `commit` does
        return gathered

    def plans_version(self) -> int | None:
        """Users' code may go by anything, and a copy's settings change unannounced."""
        is_ours_alone = self._mutex is not None and not self._arena.is_copy
        return self._counters[VERSION] if is_ours_alone and self.setup.plans_repeat else None

    def hand_over_at(self, version: int, rows: int, steps: list[Any]) -> bool:
        assert self._mutex is not None
        with self._mutex: return self._hand_over_at(version, rows, steps)  # fmt: skip  # noqa: E701

    def _hand_over_at(self, version: int, rows: int, steps: list[Any]) -> bool:
        counters = self._counters
        if counters[VERSION] != version or counters[FINISHED]:
            return False
        steps.append((setitem, counters, SAMPLED, counters[SAMPLED] + rows))
        exhaust(starmap(call, steps))  # as `commit` does
        return True

    # Changing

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

    @property
    def version(self) -> int:
        return self._counters[POLICY_VERSION]

    def set_version(self, version: int) -> None:
        self.check_open()
        self.check_not_interrupting()
        self._change(self._prepare_version, version)

    def _prepare_version(self, change: Change, version: int) -> None:
        if version < self.version:
            raise ValueError(
                f"buffer.version cannot go back from {self.version} to {version}, since stale rows "
                "are gone for good. After a resume, go on from the buffer's own version."
            )
        change.put(self._counters, POLICY_VERSION, version)

    def stats(self) -> dict[str, float]:
        """Those that not every buffer has."""
        return {}

    def count(self, change: Change, rows: int) -> None:
        """These rows are handed out. The caller holds the lock, and commits."""
        change.append((setitem, self._counters, SAMPLED, self._counters[SAMPLED] + rows))
        if self.ledger is not None:
            self.waiters.wake(change)

    def begin_restore(self, change: Change, to_rows: bool) -> None:
        """The caller holds the lock, and commits."""
        self._arena.announce(change, to_rows)
        self.waiters.wake(change)

    def restore(
        self, change: Change, tally: Tally, version: int, draft: Planner | None
    ) -> tuple[int, int]:
        """Take on a checkpoint's counters, and its rows if it has any. Returns the new era."""
        era = self._counters[ERA] + bool(draft), self._counters[LOADS] + bool(draft)
        if draft is not None:
            self._publish(change, draft)
        for index, value in zip(
            (*_TALLIED, ERA, LOADS, POLICY_VERSION), (*tally, *era, version), strict=True
        ):
            change.put(self._counters, index, value)
        return era

    def expect_writes(self, live: bool) -> None:
        def prepare(change: Change) -> None:
            change.put(self._counters, DRAWN, 1)
            change.put(self._counters, LIVE, int(live and not self.read_only))

        self._change(prepare)

    def claim_lane(self) -> int:
        """A number that no other process which samples has."""

        def claim() -> int:
            self._counters[READERS] += 1
            return self._counters[READERS]

        return self.hold(claim)

    @property
    def use(self) -> Use:
        return Use.NONE if self.closed else Use.ROWS if self.current() else Use.BUFFER

    def change_setting(self, target: Settable | None, assign: Callable[[], None]) -> None:
        def prepare(change: Change) -> None:
            if not self._arena.is_copy:
                self._arena.announce(change)
            if isinstance(target, View) and self.planner is not None:
                for ticket in list(self.tickets):
                    ticket.protect(None)
                self.note_changed_views(change, self.planner)
            self.waiters.wake(change)

        if isinstance(target, View) and self.is_held_here():
            raise RuntimeError(
                f"{type(target).__name__}'s settings cannot change in the middle of a call on its "
                "buffer. Set them in your loop, and begin the names of a view's own notes with _."
            )

        def change_it() -> None:
            atomically(prepare)
            assign()
            if self.planner is None:
                self.setup.note_views()

        self.hold(change_it)

    def note_changed_views(self, change: Change, planner: Planner | None) -> None:
        change.assign(self, views_changed=True)
        if planner is not None:
            planner.forget_draws(change)

    def finish(self) -> None:
        def prepare(change: Change) -> None:
            self.check_open()
            change.put(self._counters, FINISHED, 1)
            self.waiters.wake(change)

        self._change(prepare)
