"""One buffer as a feed."""

import os
from typing import Any

import numpy as np
import torch

from rbpipe.checkpoint.snapshot import Snapshots
from rbpipe.iteration.feed import Feed, Ticket
from rbpipe.iteration.gate import StoreGate
from rbpipe.iteration.tickets import Planned
from rbpipe.kernels.counters import READERS, ROW_VERSION
from rbpipe.pipeline.transfer import map_tensors
from rbpipe.sampling.orders import SamplerSchedule
from rbpipe.sampling.plans import Order, Request
from rbpipe.sampling.token_budget import BudgetSchedule, tokens_of
from rbpipe.storage.timeline import Runs
from rbpipe.store.store import Store
from rbpipe.views import Jagged


class _Orders:
    """The anchors of an epoch that starts now. They are listed once for unchanged rows."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._latest: tuple[Any, Any] = None, None

    def __call__(self, window: int) -> Order:
        with self._store.lock:
            return self._order(window)

    def with_tokens(self) -> tuple[np.ndarray, np.ndarray]:
        with self._store.lock:
            order, table = self._order(1), self._store.laid_out().table
            ids = table.timeline.ids_of(Runs(order.firsts, np.diff(order.ends, prepend=0)))
            return ids, tokens_of(table, ids)

    def _order(self, window: int) -> Order:
        planner, sampler = self._store.laid_out(), self._store.config.sampler
        state = self._store.counters[ROW_VERSION], window, sampler.shuffle, sampler.overlap
        if self._latest[0] != state:
            self._latest = state, planner.picker.order(window)
        return self._latest[1]


class StoreFeed(Feed):
    schedule: SamplerSchedule
    gate: StoreGate
    saver: Snapshots

    def __init__(self, store: Store) -> None:
        self.store, self.order_now = store, _Orders(store)
        self.schedule = SamplerSchedule(store.config.sampler, self.order_now)
        if (budget := store.config.token_budget) and self.schedule.exhausts:
            self.schedule = BudgetSchedule(
                store.config.sampler, self.order_now, self.order_now.with_tokens, budget
            )
        self.gate, self.saver = StoreGate(store), Snapshots(store)
        self.shared = store.shared
        self.on_device = store.config.storage.device
        self._lane = os.getpid(), 0
        self.take, self.era = store.take, store.era  # type: ignore[method-assign]
        self._seen_version: tuple[int, int] | None = None

    def __len__(self) -> int:
        with self.store.lock:
            return self.store.held()

    def draw(self, request: Request, ahead: bool) -> Ticket:
        if not ahead:
            return self.store.take(request)
        with self.store.lock:
            return Planned(self.store, request, self.store.plan(request))

    def revive(self, saved: dict[str, Any]) -> Planned:
        device, copy = self.on_device, saved["copy"]
        if device is not None:
            copy = map_tensors(copy, lambda tensor: tensor.to(device), device)
        with self.store.lock:
            return self._revived(saved, copy)

    def _revived(self, saved: dict[str, Any], copy: Any) -> Planned:
        return Planned(self.store, saved["request"], saved["plan"], copy, True)

    def check_stacking(self) -> None:
        config = self.store.config
        is_jagged = any(isinstance(view, Jagged) for view in config.views)
        if (
            config.token_budget
            or config.policy.watches_batches
            or config.policy.groups
            or is_jagged
        ):
            raise ValueError(
                "sample((groups, size)) stacks batches that are taken one by one, so it goes with "
                "no token budget, Jagged, GroupSampler, queue or rule that acts at hand-out. Take "
                "one batch, and reshape it."
            )

    def follow_gpu(self, gpu: torch.device) -> None:
        if self.on_device == torch.device(gpu.type):
            self.store.move_rows(gpu)

    def copy_version(self) -> int:
        return 0 if self.shared else self.store.counters[ROW_VERSION]

    def check_worker(self, split: bool, new_pass: bool = False) -> None:
        if split and self.schedule.exhausts and self.shared:
            now = os.getpid(), self.store.counters[ROW_VERSION]
            if not new_pass and self._seen_version not in (None, now):
                raise RuntimeError(
                    "A stock DataLoader's workers cannot agree on an epoch of a buffer that is "
                    "being written. Use ReplayLoader, which plans in one place."
                )
            self._seen_version = now

    def lane(self) -> int:
        if self.shared and self._lane[0] != os.getpid():
            with self.store.lock:
                self.store.counters[READERS] += 1
                self._lane = os.getpid(), self.store.counters[READERS]
        return self._lane[1]

    def stats(self) -> dict[str, float]:
        with self.store.lock:
            return self._stats()

    def _stats(self) -> dict[str, float]:
        store, (written, sampled) = self.store, self.store.totals()
        stats: dict[str, float] = {"rows": store.held(), "capacity": store.config.storage.max_size}
        stats |= {"written": written, "sampled": sampled, "bytes": 0}
        if store.planner is None:
            return stats
        table, tree = store.planner.table, store.planner.tree
        stats |= {"capacity": store.planner.rows.capacity, "bytes": table.nbytes}
        if store.keeper is not None:
            stats |= store.keeper.book.stats() | store.lags
        if store.latest_ids is not None and not store.config.policy.is_unordered:
            stats["sample_age"] = float(np.mean(table.timeline.ages(store.latest_ids)))
        if tree is not None and tree.has_priorities and tree.mass > 0:
            stats |= {"priority_max": tree.highest_priority, "priority_spread": tree.spread}
        return stats


def store_of(buffer: Any) -> Store:
    """That of a ``ReplayBuffer``."""
    return buffer.internals.feed.store
