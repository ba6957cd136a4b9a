"""One buffer's batch between its planning and its hand-over."""

from typing import Any

import numpy as np

from rbpipe.batch import RowList
from rbpipe.sampling.draw import Draw, Gathered
from rbpipe.sampling.plans import Order, Plan, Request
from rbpipe.state.store import Store
from rbpipe.storage.objects import independent


class Planned:
    """A batch planned ahead. It shows its rows as they were then, whenever it is gathered.

    A write in this process first lets it take a copy, if need be. Writes in other processes
    cannot, so after one that took its rows it is planned again.
    """

    def __init__(
        self, store: Store, request: Request, plan: Plan, copy: Any = None, revived: bool = False
    ) -> None:
        self._store, self._request, self._plan, self._copy = store, request, plan, copy
        self.rows, self._planned_at = len(plan.ids), None if revived else store.row_version()
        self._safe_until = -1, -1  # no write needs a look before this many loads and rows written
        store.tickets.add(self)

    @property
    def copies(self) -> int:
        return int(self._copy is not None)

    def _reads(self) -> Any:
        return self._plan.ids if self._plan.picked is None else self._plan.picked

    def protect(self, appending: int | None) -> None:
        """Take a copy if so many new rows could replace one of its own; with None, in any case."""
        table = self._store.table
        if self._copy is not None or table is None:
            return
        if appending is not None:
            loads, written = self._store.era()[1], self._store.totals()[0]
            if loads != self._safe_until[0] or written + appending > self._safe_until[1]:
                self._safe_until = loads, written + table.timeline.lifetime(self._reads())
            if written + appending <= self._safe_until[1]:
                return
        if table.timeline.holds_all(self._reads()):
            draw, plan = self._as_planned()
            self._copy = draw.gather(plan).fetch()

    def protect_from(self, leaving: np.ndarray) -> None:
        if self._copy is None and np.isin(self._reads(), leaving).any():
            self.protect(None)

    def _plan_again(self) -> Plan:
        return self._store.plan(self._request)

    def _as_planned(self) -> tuple[Draw, Plan]:
        planner = self._store.planner or self._store.laid_out()
        # It may be from before a load or a fork that changed a view.
        if self._plan.paths != planner.draw.trails.paths and planner.draw.trails.is_needed:
            self._plan = planner.follow(self._plan, self._request)
        if not self._plan.derived:
            return planner.draw, self._plan
        derived = [values.copy() for values in self._plan.derived]  # it may be fetched again
        return planner.draw, self._plan._replace(derived=derived)

    def to_gather(self) -> tuple[Draw, Plan] | None:
        """Under the lock, what to gather now. None if it has a copy."""
        if self._copy is not None:
            return None
        store = self._store
        is_untouched = store.row_version() == self._planned_at
        if not (is_untouched or store.laid_out().table.timeline.holds_all(self._reads())):
            self._plan = self._plan_again()
        return self._as_planned()

    def _gather(self, pinned: bool) -> Gathered | None:
        found = self.to_gather()
        gathered = found and found[0].gather(found[1], pinned)
        if self._store.on_disk and gathered is not None:
            self._store.check_disk_copy()
        return gathered

    def fetch(self, pinned: bool = False) -> Any:
        gathered = self._store.hold(self._gather, pinned)
        batch = gathered and gathered.fetch()
        if self._copy is None:  # one taken meanwhile counts, for a view may have changed since
            return batch
        if isinstance(self._copy, RowList):
            return RowList(map(independent, self._copy), self.info())
        table = self._store.table
        if table is None or table.device is None:
            return self._copy.clone()
        return self._store.hold(table.copy_of, self._copy)

    def info(self) -> dict[str, Any]:
        return self._store.hold(lambda: self._store.laid_out().draw).info(self._plan)

    def save(self) -> dict[str, Any]:
        if self._store.views_changed:  # whoever revives it may have other settings
            self._store.hold(self.protect, None)
        if self._store.table is not None and self._store.table.device is not None:
            self._store.hold(self._store.table.take_turn)
        request = self._request
        if request.order is not None:  # its own anchors stand for the whole epoch's
            order = Order.of(self._plan.ids[:: request.window])
            request = request._replace(anchors=order.size, order=order, start=0, stride=1)
        return {"request": request, "plan": self._plan, "copy": self._copy}
