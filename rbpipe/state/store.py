"""A buffer's state under its one lock: its batches, its counters and its settings."""

from collections.abc import Callable
from typing import NamedTuple

from rbpipe.sampling.draw import Gathered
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
            with self.mutation():
                self.planner.tune(window)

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

    def take(self, request: Request, move_on: Callable[[], None] | None = None) -> Gathered:
        """Plan and gather a batch. With ``move_on``, also count it as handed out, and call that."""
        return self.hold(self._take, request, move_on)

    def _take(self, request: Request, move_on: Callable[[], None] | None) -> Gathered:
        plan = self.plan(request)
        assert self.planner is not None
        gathered = self.planner.draw.gather(plan)
        if self.on_disk:
            self.check_disk_copy()
        if move_on is not None:
            self.count(len(plan.ids))
            move_on()
        return gathered

    @property
    def version(self) -> int:
        return self._counters[POLICY_VERSION]

    def set_version(self, version: int) -> None:
        self.check_open()
        self.check_not_interrupting()
        self.hold(self._set_version, version)

    def _set_version(self, version: int) -> None:
        if version < self.version:
            raise ValueError(
                f"buffer.version cannot go back from {self.version} to {version}, since stale rows "
                "are gone for good. After a resume, go on from the buffer's own version."
            )
        self._counters[POLICY_VERSION] = version

    def stats(self) -> dict[str, float]:
        """Those that not every buffer has."""
        return {}

    def count(self, rows: int) -> None:
        """These rows are handed out. The caller holds the lock."""
        self._counters[SAMPLED] += rows
        if self.ledger is not None:
            self.waiters.wake()

    def take_over(self) -> None:
        self._arena.take_over()

    def announce_load(self, to_rows: bool) -> None:
        self._arena.announce(to_rows)
        self.waiters.wake()

    def restore_counters(self, tally: Tally, version: int, has_new_rows: bool) -> None:
        self._counters[ERA] += has_new_rows
        self._counters[LOADS] += has_new_rows
        for index, value in zip((*_TALLIED, POLICY_VERSION), (*tally, version), strict=True):
            self._counters[index] = value

    def expect_writes(self, live: bool) -> None:
        def note() -> None:
            self._counters[DRAWN], self._counters[LIVE] = 1, int(live and not self.read_only)

        self.hold(note)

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
        if isinstance(target, View) and self.is_held_here():
            raise RuntimeError(
                f"{type(target).__name__}'s settings cannot change in the middle of a call on its "
                "buffer. Set them in your loop, and begin the names of a view's own notes with _."
            )

        def change_it() -> None:
            if not self._arena.is_copy:
                self._arena.announce()
            if isinstance(target, View) and self.planner is not None:
                for ticket in list(self.tickets):
                    ticket.protect(None)
                self.note_changed_views()
            assign()
            self.waiters.wake()
            if self.planner is None:
                self.setup.note_views()

        self.hold(change_it)

    def note_changed_views(self) -> None:
        self.views_changed = True
        if self.planner is not None:
            self.planner.forget_draws()

    def finish(self) -> None:
        def finish() -> None:
            self.check_open()
            self._counters[FINISHED] = 1
            self.waiters.wake()

        self.hold(finish)
