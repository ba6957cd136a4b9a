"""One buffer's batches between their planning and their hand-over."""

from typing import Any

from rbpipe.batch import RowList
from rbpipe.iteration.feed import Overwritten, Ticket
from rbpipe.sampling.planner import Plan, Request, empty_error
from rbpipe.sampling.reader import Gathered
from rbpipe.state.contents import Contents, Parts
from rbpipe.storage.counters import WRITTEN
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
        self.rows, self.settled = len(plan.ids), int(copy is not None)
        self._safe_until = contents.counters[WRITTEN]
        self._reader = parts_of(contents).reader
        contents.tickets.add(self)

    def protect(self, appending: int | None) -> None:
        contents = self._contents
        if self._copy is not None:
            return
        timeline, written = parts_of(contents).table.timeline, contents.counters[WRITTEN]
        if appending is not None and written + appending > self._safe_until:
            self._safe_until = written + timeline.lifetime(self.plan.ids)
        threatened = appending is None or written + appending > self._safe_until
        if threatened and timeline.holds_all(self.plan.ids):
            self._copy = self._reader.assemble(parts_of(contents).reader.gather(self.plan))
            self.settled = 1

    def fetch(self, pinned: bool = False) -> Any:
        contents = self._contents
        with contents.lock:
            if self._copy is None:
                table, _, reader, _ = parts_of(contents)
                if not table.timeline.holds_all(self.plan.ids):
                    self.plan = plan_for(contents, self._request)
                gathered = reader.gather(self.plan, pinned)
            else:
                gathered = None
        if gathered is not None:
            contents.check_disk_copy()
            return reader.assemble(gathered)
        if isinstance(self._copy, RowList):
            return RowList(map(independent, self._copy), self.info())
        return self._copy.clone()

    def info(self) -> dict[str, Any]:
        return self._reader.info(self.plan)

    def save(self) -> Any:
        return tuple(self._request), tuple(self.plan), self._copy
