"""A buffer's state under its one lock: its batches, its counters and its settings."""

from collections.abc import Callable
from itertools import starmap
from operator import call, setitem
from typing import NamedTuple

from rbpipe.atomic import Change, atomically, exhaust
from rbpipe.sampling.draw import Gathered
from rbpipe.sampling.planner import Planner
from rbpipe.sampling.plans import Overwritten, Plan, Request
from rbpipe.sampling.view import View
from rbpipe.settings import Settable, Use, own
from rbpipe.state.changing import RowChanges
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
    WRITTEN,
)


class Tally(NamedTuple):
    """The counters that a checkpoint keeps."""

    written: int
    sampled: int
    finished: int
    drawn: int
    live: int


_TALLIED = Tally(WRITTEN, SAMPLED, FINISHED, DRAWN, LIVE)


class Store(RowChanges):
    """Nothing else changes a buffer."""

    def _start(self) -> None:
        super()._start()
        own(self, *self.setup.settables)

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
