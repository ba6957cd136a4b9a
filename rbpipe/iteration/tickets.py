"""One buffer's batches between their planning and their hand-over."""

from typing import Any

import numpy as np

from rbpipe.batch import RowList
from rbpipe.iteration.feed import Overwritten, Ticket
from rbpipe.sampling.planner import Plan, Request, empty_error
from rbpipe.sampling.reader import Gathered
from rbpipe.state.contents import Contents, Parts
from rbpipe.storage.counters import LOADS, WRITTEN
from rbpipe.storage.objects import independent


def parts_of(contents: Contents) -> Parts:
    if contents.parts is None:
        contents.check_open()
        raise empty_error()
    return contents.parts


def plan_for(contents: Contents, request: Request) -> Plan:
    planner = parts_of(contents).planner
    if planner.tree is not None and not planner.is_tuned(request.window):
        contents.retune(request.window)
    plan = planner.plan(request)
    if plan is None:
        raise Overwritten
    return plan


class Immediate(Ticket):
    """A batch that was gathered as it was planned, for a consumer who takes it at once."""

    def __init__(self, reader: Any, gathered: Gathered) -> None:
        self._reader, self._gathered = reader, gathered
        self.plan = gathered.plan
        self.rows = len(gathered.plan.ids)

    def fetch(self, pinned: bool = False) -> Any:
        return self._reader.assemble(self._gathered)

    def info(self) -> dict[str, Any]:
        return self._reader.info(self.plan)

    def save(self) -> Any:
        raise NotImplementedError("A batch that is taken at once is never pending.")


class Planned(Ticket):
    """A batch planned ahead. It shows its rows as they were then, whenever it is gathered.

    A write in this process first lets it take a copy, if need be. Writes in other processes
    cannot, so after one that took its rows it is planned again.
    """

    def __init__(self, contents: Contents, request: Request, plan: Plan, copy: Any = None) -> None:
        self._contents, self._request, self.plan, self._copy = contents, request, plan, copy
        self.rows = len(plan.ids)
        self._safe_until = -1, -1  # no write needs a look before this many loads and rows written
        contents.tickets.add(self)

    @property
    def settled(self) -> int:
        return int(self._copy is not None)

    def protect(self, appending: int | None) -> None:
        contents = self._contents
        if self._copy is not None or contents.parts is None:
            return
        table, _, reader, _ = contents.parts
        if appending is not None:
            loads, written = contents.counters[LOADS], contents.counters[WRITTEN]
            if loads != self._safe_until[0] or written + appending > self._safe_until[1]:
                self._safe_until = loads, written + table.timeline.lifetime(self.plan.ids)
            if written + appending <= self._safe_until[1]:
                return
        if table.timeline.holds_all(self.plan.ids):
            self._copy = reader.assemble(reader.gather(self.plan))

    def _gather(self, pinned: bool) -> Gathered | None:
        table, _, self._reader, _ = parts_of(self._contents)
        if self._copy is not None:
            return None
        if not table.timeline.holds_all(self.plan.ids):
            self.plan = plan_for(self._contents, self._request)
        return self._reader.gather(self.plan, pinned)

    def fetch(self, pinned: bool = False) -> Any:
        gathered = self._contents.hold(self._gather, pinned)
        if gathered is not None:
            self._contents.check_disk_copy()
            return self._reader.assemble(gathered)
        if isinstance(self._copy, RowList):
            return RowList(map(independent, self._copy), self.info())
        return self._copy.clone()

    def info(self) -> dict[str, Any]:
        return self._contents.hold(parts_of, self._contents).reader.info(self.plan)

    def save(self) -> Any:
        request = self._request
        if request.span is not None:  # its own anchors stand for the whole epoch's
            anchors = self.plan.ids[:: request.window]
            span = np.stack([anchors, np.arange(1, len(anchors) + 1)])
            request = Request(0, 0, len(anchors), request.window, span, order=(False, True))
        return tuple(request), tuple(self.plan), self._copy
