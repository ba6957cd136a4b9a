"""One buffer as a feed."""

import os
from typing import Any

import numpy as np

from rbpipe.atomic import Change
from rbpipe.checkpoint.snapshot import Snapshots
from rbpipe.iteration.feed import Feed, Ticket
from rbpipe.iteration.gate import StoreGate
from rbpipe.iteration.schedule import SamplerSchedule
from rbpipe.iteration.tickets import Immediate, Planned, planned
from rbpipe.pipeline.transfer import map_tensors
from rbpipe.sampling.plans import Order, Request
from rbpipe.state.store import Store


class _Orders:
    """The anchors of an epoch that starts now. They are listed once for unchanged rows."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._latest: tuple[Any, Any] = None, None

    def __call__(self, window: int) -> Order:
        return self._store.hold(self._order, window)

    def _order(self, window: int) -> Order:
        planner, sampler = self._store.laid_out(), self._store.setup.sampler
        state = self._store.row_version(), window, sampler.shuffle, sampler.overlap
        if self._latest[0] != state:
            self._latest = state, planner.order(window)
        return self._latest[1]


class StoreFeed(Feed):
    schedule: SamplerSchedule
    gate: StoreGate
    saver: Snapshots

    def __init__(self, store: Store) -> None:
        self.store, self.order_now = store, _Orders(store)
        self.schedule = SamplerSchedule(store.setup, self.order_now)
        self.gate, self.saver = StoreGate(store), Snapshots(store)
        self.slow, self.shared = store.on_disk or store.read_only, store.shared
        self.on_device = store.setup.storage.device
        self._lane = os.getpid(), 0
        self._latest: np.ndarray | None = None
        self._seen_version: tuple[int, int] | None = None

    def __len__(self) -> int:
        return self.store.hold(self.store.held)

    def draw(self, request: Request, ahead: bool) -> Any:
        return self.store.hold(self._draw_ahead if ahead else self._draw_now, request)

    def take(self, request: Request, change: Change) -> Ticket:
        return self.store.hold(self._draw_now, request, change)

    def _draw_ahead(self, request: Request) -> Planned:
        plan = planned(self.store, request)
        self._latest = plan.ids
        return Planned(self.store, request, plan)

    def _draw_now(self, request: Request, change: Change | None = None) -> Immediate:
        store = self.store
        plan = planned(store, request)
        assert store.planner is not None
        self._latest, draw = plan.ids, store.planner.draw
        ticket = Immediate(draw, draw.gather(plan))
        if self.slow:
            store.check_disk_copy()
        if change is not None:
            store.count(change, ticket.rows)
            change.commit()
        return ticket

    def revive(self, saved: dict[str, Any]) -> Planned:
        device, copy = self.on_device, saved["copy"]
        if device is not None:
            copy = map_tensors(copy, lambda tensor: tensor.to(device), device)
        return self.store.hold(Planned, self.store, saved["request"], saved["plan"], copy)

    def era(self) -> tuple[int, int]:
        return self.store.era()

    def copy_version(self) -> int:
        return 0 if self.shared else self.store.row_version()

    def check_copy(self, split: bool, new_pass: bool = False) -> None:
        self.store.check_copy()
        if split and self.schedule.exhausts and self.shared:
            now = os.getpid(), self.store.row_version()
            if not new_pass and self._seen_version not in (None, now):
                raise RuntimeError(
                    "A stock DataLoader's workers cannot agree on an epoch of a buffer that is "
                    "being written. Use ReplayLoader, which plans in one place."
                )
            self._seen_version = now

    def lane(self) -> int:
        if self.shared and self._lane[0] != os.getpid():
            self._lane = os.getpid(), self.store.claim_lane()
        return self._lane[1]

    def stats(self) -> dict[str, float]:
        return self.store.hold(self._stats)

    def _stats(self) -> dict[str, float]:
        store, (written, sampled) = self.store, self.store.totals()
        stats: dict[str, float] = {"rows": store.held(), "capacity": store.setup.storage.max_size}
        stats |= {"written": written, "sampled": sampled, "bytes": 0}
        if store.planner is None:
            return stats
        table, tree = store.planner.table, store.planner.tree
        stats |= {"capacity": store.planner.rows.capacity, "bytes": table.nbytes}
        if self._latest is not None:
            stats["sample_age"] = float(np.mean(table.timeline.ages(self._latest)))
        if tree is not None and tree.has_priorities and tree.mass > 0:
            stats |= {"priority_max": tree.highest_priority, "priority_spread": tree.spread}
        return stats
