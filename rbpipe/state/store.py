"""A buffer's state under its one lock. Nothing else changes it."""

import uuid
import weakref
from collections.abc import Callable
from operator import setitem
from typing import Any, NamedTuple

import numpy as np

from rbpipe.atomic import Change, Result, atomically
from rbpipe.sampling.briefing import Briefing
from rbpipe.sampling.planner import Planner
from rbpipe.sampling.plans import Plan, Request, empty_error
from rbpipe.sampling.taps import View
from rbpipe.schema import Columns, Schema
from rbpipe.settings import Settable, Use, own
from rbpipe.state import forks
from rbpipe.state.addressing import check_occupied, choose_streams
from rbpipe.state.appending import prepare_append
from rbpipe.state.limiter import BufferFinished, Ledger, Waiters, deadline_after
from rbpipe.state.setup import Setup
from rbpipe.state.writes import FIRST_STREAM, Write
from rbpipe.storage import kinds
from rbpipe.storage.arena import Arena, Directory
from rbpipe.storage.counters import (
    DRAWN,
    ERA,
    FINISHED,
    LIVE,
    LOADS,
    READERS,
    ROW_VERSION,
    SAMPLED,
    WRITTEN,
)
from rbpipe.storage.shared import SharedArena
from rbpipe.storage.table import Table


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


class Store:
    """Read it inside ``hold``. ``table`` and ``planner`` exist from the first write on."""

    def __init__(self, setup: Setup, batch_size: int | None) -> None:
        if setup.storage.in_use:
            raise ValueError("This storage serves another buffer. Create one for each.")
        self.setup, self.window, self.closed = setup, setup.window(batch_size), False
        self.identity = uuid.uuid4().int  # locks are taken in this order, in every process
        self.briefing = Briefing(setup.sampler)
        self.views_changed = False
        self._arena = kinds.new_arena(setup.storage)
        self.shared, self.on_disk = self._arena.shared, self._arena.on_disk
        self._start()
        given = kinds.given_rows(setup.storage, self._arena)
        self.read_only = given is not None
        if given is not None:
            self._adopt(given)
        if setup.prioritized:
            setup.prioritized.exponents.attach(self._arena, fresh=True)
        setup.storage.in_use = True

    def _start(self) -> None:
        self.table: Table | None = None
        self.planner: Planner | None = None
        self.hold: Callable[..., Any] = self._arena.lock.hold
        self._is_held_here, self._counters = self._arena.lock.is_held_here, self._arena.counters
        self.ledger = Ledger(self.setup.limiter, self._counters) if self.setup.limiter else None
        self._forget_threads()
        own(self, *self.setup.settables)
        if isinstance(self._arena, SharedArena):
            self._arena.watch(self._reopen, self._repair)
        forks.watch(self)

    def before_fork(self) -> Callable[[bool], None]:
        """Returns what to call after the fork, with whether that is in the child."""
        arena = self._arena
        arena.before_fork()

        def after_fork(in_child: bool) -> None:
            arena.after_fork(in_child)
            if in_child:
                self._forget_threads()

        return after_fork

    def _forget_threads(self) -> None:
        self.waiters = Waiters(polls=self.shared)
        # Batches that are planned but not yet handed out. Each must show the rows as they were.
        self.tickets: weakref.WeakSet[Any] = weakref.WeakSet()

    # Tables

    def _open(self, directory: Directory) -> Planner:
        setup = self.setup
        table = kinds.open_table(setup.storage, directory)
        return Planner(table, setup.sampler, setup.views, setup.decodes)

    def _reopen(self, directory: Directory) -> None:
        planner = self._open(directory)
        atomically(lambda change: change.assign(self, planner=planner, table=planner.table))

    def _adopt(self, directory: Directory) -> None:
        if self.setup.dtypes:
            raise ValueError("A dataset's types are fixed. Convert them in a transform.")
        rule = self.setup.rule_for(Schema.from_json(directory.meta["schema"])).to_json()
        stored_rule, directory.meta["rule"] = directory.meta["rule"], rule
        planner = self._open(directory)
        if rule != stored_rule:
            planner.table.mark_all_edges()
        self._counters[WRITTEN] = len(planner.table.timeline)
        atomically(planner.tune, self.window)
        atomically(self._publish, planner)

    def draft(self, change: Change, schema: Schema, streams: int) -> Planner:
        """Over a new, empty table, which nobody sees unless the change publishes it."""
        directory = Directory(self._arena, self.setup.lay_out(schema, streams))
        change.afterwards(lambda: self._arena.discard(directory))
        planner = self._open(directory)
        atomically(planner.tune, self.window)
        return planner

    def _publish(self, change: Change, planner: Planner) -> None:
        self._arena.publish(change, planner.table.directory)
        change.assign(self, planner=planner, table=planner.table)

    def lay_out(self, schema: Schema, streams: int) -> None:
        """Fix the schema ahead of the first write."""
        self._change(lambda change: self._publish(change, self.draft(change, schema, streams)))

    def _repair(self) -> None:
        """Derive everything afresh from the rows, after a process was killed in a change."""
        if self.planner is not None:
            self.planner.table.repair()
            if self.planner.tree is not None:
                atomically(self.planner.tree.rebuild)

    # Reading

    def current(self) -> Planner | None:
        """For a caller without the lock. Another process may have written first."""
        return self.planner if not self.shared else self.hold(getattr, self, "planner")

    def laid_out(self) -> Planner:
        if self.planner is None:
            self.check_open()
            raise empty_error()
        return self.planner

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

    def plan(self, request: Request) -> Plan | None:
        planner = self.planner or self.laid_out()
        if planner.tree is not None:
            self.tune(request.window)
        if self.briefing.is_needed:
            self.brief_sampler()
        plan = planner.plan(request)
        self._counters[DRAWN] = 1
        return plan

    # Refusals

    def check_open(self) -> None:
        if self.closed:
            raise RuntimeError("The buffer is closed. Use it before close(), or inside its `with`.")

    def check_writable(self) -> None:
        self.check_open()
        if self.read_only:
            raise RuntimeError(
                "This buffer is a read-only dataset. Copy its rows into another with "
                "other.extend(buffer[:]), or combine it with a live buffer in a Mixture."
            )

    def check_copy(self) -> None:
        if self._arena.stale:
            raise RuntimeError(
                "The buffer has changed since this process got its copy, which is now stale. "
                "Create the storage with shared=True, or use num_workers=0 with prefetch."
            )

    def check_disk_copy(self) -> None:
        """After a read: a copy of a memmap sees the original's new bytes, but not its timeline."""
        if self.on_disk and self._arena.stale_rows:
            self.check_copy()

    def check_not_interrupting(self) -> None:
        """The interrupted call goes on afterwards, with what it has read of the old rows."""
        if self._is_held_here():
            raise RuntimeError(
                "A sampler, a view or a signal handler has interrupted a call on the same buffer, "
                "so it cannot change the rows or priorities. It may save, finish or close the "
                "buffer. For anything else, set a flag and act on that in your loop."
            )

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

    def _when_allowed(self, attempt: Callable[..., Any], *args: Any) -> Any:
        """Repeat an append until the limiter lets it through."""
        self.check_not_interrupting()
        if self.ledger is None:
            return self.hold(attempt, *args)
        deadline = deadline_after(self.ledger.limiter.timeout)
        what = "the rate limiter to allow a write; nothing was written"
        return self.waiters.wait(lambda: self.hold(attempt, *args), deadline, what)

    def _begin_append(self, change: Change, rows: int) -> bool:
        counters = self._counters
        if self.closed or self.read_only or counters[FINISHED]:
            self.check_writable()
            raise BufferFinished("finish() was called, so the buffer takes no more rows.")
        if self.ledger is not None and not self.ledger.may_write(self.held(), rows):
            return False
        self._before_rows_change(change, rows)
        change.append((setitem, counters, WRITTEN, counters[WRITTEN] + rows))
        return True

    def append_record(self, table: Table, record: bytes, stream: int) -> int:
        """Add a row that ``table`` has packed, and return its slot."""
        if self.ledger is None and not self._is_held_here():  # the usual case, in fewer calls
            return self.hold(self._try_record, table, record, stream)
        return self._when_allowed(self._try_record, table, record, stream)

    def _try_record(self, table: Table, record: bytes, stream: int) -> int | None:
        change, planner = Change(), self.planner
        if not self._begin_append(change, 1):
            return None
        if planner is None or planner.table is not table:
            raise LaidOutMeanwhile
        slot = table.append_record(change, record, stream)
        if planner.tree is not None:
            planner.tree.admit(change, FIRST_STREAM + stream if stream else FIRST_STREAM)
        change.commit()
        return slot

    def append(self, write: Write) -> np.ndarray:
        slots = self._when_allowed(atomically, self._try_write, write)
        self._sweep_text()
        return slots

    def _try_write(self, change: Change, write: Write) -> np.ndarray | None:
        if not self._begin_append(change, len(write.streams) * write.steps):
            return None
        planner = self.planner or self.draft(change, write.schema, write.total_streams)
        table = planner.table
        if write.schema is not table.schema and (
            write.schema.differences(table.schema) or write.total_streams != table.timeline.streams
        ):
            raise LaidOutMeanwhile
        slots = prepare_append(change, table, planner.tree, write, self.setup.needs_episodes)
        if planner is not self.planner:
            self._publish(change, planner)
        return slots

    def _sweep_text(self, always: bool = False) -> None:
        def sweep() -> None:
            if self.table and self.table.text is not None and (always or self.table.text.overgrown):
                self.table.sweep_text()

        if self.table is not None and self.table.text is not None:
            self.hold(sweep)

    def update_rows(self, ids: np.ndarray, columns: Columns) -> int:
        """Overwrite fields of those rows that are still held. For a repeat, the last wins."""
        last = len(ids) - 1 - np.unique(ids[::-1], return_index=True)[1]

        def prepare(change: Change) -> int:
            table, tree = self.laid_out().table, self.laid_out().tree
            held = last[table.timeline.holds(ids[last])]
            if len(held):
                self._before_rows_change(change)
                encoded = table.encode({key: column[held] for key, column in columns.items()})
                table.update(change, ids[held], encoded)
                if tree is not None and not columns.keys().isdisjoint(table.rule.keys):
                    tree.edges_changed(change, ids[held])
            return len(held)

        self.check_not_interrupting()
        updated = self._change(prepare)
        self._sweep_text()
        return updated

    def set_priorities(self, rows: np.ndarray, by_id: bool, priorities: np.ndarray) -> None:
        self.check_not_interrupting()
        self.hold(atomically, self._prepare_priorities, rows, by_id, priorities)

    def _prepare_priorities(
        self, change: Change, rows: np.ndarray, by_id: bool, priorities: np.ndarray
    ) -> None:
        planner = self.planner or self.laid_out()
        ids = rows if by_id else planner.table.timeline.ids_in(rows)
        if not by_id:
            check_occupied(rows, ids)
        assert planner.tree is not None
        self._arena.announce(change)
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
                change.put(self._counters, ERA, self._counters[ERA] + 1)
                self.planner.table.clear(change)
                if self.planner.tree is not None:
                    self.planner.tree.rebuild(change)

        self.check_writable()
        self.check_not_interrupting()
        self._change(prepare)
        self._sweep_text(always=True)

    def count(self, change: Change, rows: int) -> None:
        """These rows are handed out. The caller holds the lock, and commits."""
        change.append((setitem, self._counters, SAMPLED, self._counters[SAMPLED] + rows))
        if self.ledger is not None:
            self.waiters.wake(change)

    def begin_restore(self, change: Change, to_rows: bool) -> None:
        """The caller holds the lock, and commits."""
        self._arena.announce(change, to_rows)
        self.waiters.wake(change)

    def restore(self, change: Change, tally: Tally, draft: Planner | None) -> tuple[int, int]:
        """Take on a checkpoint's counters, and its rows if it has any. Returns the new era."""
        era = self._counters[ERA] + bool(draft), self._counters[LOADS] + bool(draft)
        if draft is not None:
            self._publish(change, draft)
        for index, value in zip((*_TALLIED, ERA, LOADS), (*tally, *era), strict=True):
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

    def close(self) -> None:
        def prepare(change: Change) -> None:
            # Dropping the arena gives back this process's share of its memory and files.
            arena, limiter = Arena(), self.setup.limiter
            arena.counters = counters = list(self._counters)
            change.assign(self, closed=True, table=None, planner=None, _arena=arena)
            change.assign(self, hold=arena.lock.hold, _is_held_here=arena.lock.is_held_here)
            change.assign(self, _counters=counters, ledger=limiter and Ledger(limiter, counters))
            change.assign(self.setup.storage, in_use=False)
            if self.setup.prioritized:
                self.setup.prioritized.exponents.detach(change)
            self.waiters.wake(change)

        self._change(prepare)

    def __getstate__(self) -> dict[str, Any]:
        local = (
            "table",
            "planner",
            "hold",
            "_is_held_here",
            "_counters",
            "ledger",
            "tickets",
            "waiters",
        )
        state = {name: value for name, value in self.__dict__.items() if name not in local}
        if self.table is not None and not self.shared:
            state["directory"] = self.hold(self.table.directory.__getstate__)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        saved = state.pop("directory", None)
        self.__dict__.update(state)
        if self.setup.prioritized:
            self.setup.prioritized.exponents.attach(self._arena, fresh=False)
        self._start()
        if saved is not None:
            directory = Directory(self._arena, {})
            directory.__dict__.update(saved)
            self._reopen(directory)
