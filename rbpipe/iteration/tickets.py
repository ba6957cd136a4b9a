"""One buffer's batch between its planning and its hand-over."""

from typing import Any

import numpy as np

from rbpipe.batch import RowList
from rbpipe.kernels.counters import ROW_VERSION
from rbpipe.sampling.plans import Order, Plan, Request
from rbpipe.storage.columns.objects import independent
from rbpipe.store.store import Store
from rbpipe.views.reader import Reader


class Planned:
    """A batch planned ahead. It shows its rows as they were then, whenever it is gathered.

    A write in this process first lets it take a copy, if need be. Writes in other processes
    cannot, so after one that took its rows it is planned again.
    """

    def __init__(
        self, store: Store, request: Request, plan: Plan, copy: Any = None, revived: bool = False
    ) -> None:
        self._store, self._request, self._plan, self._copy = store, request, plan, copy
        self.rows, self._planned_at = (
            len(plan.ids),
            None if revived else store.counters[ROW_VERSION],
        )
        if store.table is not None:
            store.watchers.add(self, store.table)

    @property
    def copies(self) -> int:
        return int(self._copy is not None)

    @property
    def reads(self) -> np.ndarray:
        return self._plan.ids if self._plan.picked is None else self._plan.picked

    def take_copy(self) -> None:
        table = self._store.table
        if self._copy is None and table is not None and table.timeline.holds_all(self.reads):
            reader, plan = self._as_planned()
            self._copy = reader.gather(plan).fetch()

    def _plan_again(self) -> Plan:
        return self._store.plan(self._request)

    def _as_planned(self) -> tuple[Reader, Plan]:
        planner = self._store.planner or self._store.laid_out()
        # It may be from before a load or a fork that changed a view.
        if self._plan.paths != planner.reader.trails.paths and planner.reader.trails.is_needed:
            self._plan = planner.follow(self._plan, self._request)
        if not self._plan.derived:
            return planner.reader, self._plan
        derived = [values.copy() for values in self._plan.derived]  # it may be fetched again
        return planner.reader, self._plan._replace(derived=derived)

    def to_gather(self) -> tuple[Reader, Plan] | None:
        """Under the lock, what to gather now. None if it has a copy."""
        if self._copy is not None:
            return None
        store = self._store
        is_untouched = store.counters[ROW_VERSION] == self._planned_at
        if not (is_untouched or store.laid_out().table.timeline.holds_all(self.reads)):
            self._plan = self._plan_again()
        return self._as_planned()

    def fetch(self, pinned: bool = False) -> Any:
        with self._store.lock:
            found = self.to_gather()
            gathered = found and found[0].gather(found[1], pinned)
        batch = gathered and gathered.fetch()
        if self._copy is None:  # one taken meanwhile counts, for a view may have changed since
            return batch
        if isinstance(self._copy, RowList):
            return RowList(map(independent, self._copy), self.info())
        table = self._store.table
        if table is None or table.device is None:
            return self._copy.clone()
        with self._store.lock:
            return table.copy_of(self._copy)

    def info(self) -> dict[str, Any]:
        with self._store.lock:
            return self._store.laid_out().reader.info(self._plan)

    def save(self) -> dict[str, Any]:
        store = self._store
        with store.lock:
            if store.views_changed:  # whoever revives it may have other settings
                self.take_copy()
            if store.table is not None:
                store.table.take_turn()
        request = self._request
        if request.order is not None:  # its own anchors stand for the whole epoch's
            order = Order.of(self._plan.ids[:: request.window])
            request = request._replace(anchors=order.size, order=order, start=0, stride=1)
        return {"request": request, "plan": self._plan, "copy": self._copy}
