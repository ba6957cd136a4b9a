"""One buffer as a source of batches."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from rbpipe.batch import RowList
from rbpipe.checkpoint.snapshot import Restored, SavedRows, Snapshots
from rbpipe.checkpoint.unsaved import Unsaved
from rbpipe.kernels.counters import (
    DRAWN,
    ERA,
    FINISHED,
    LIVE,
    LOADS,
    READERS,
    ROW_VERSION,
    SAMPLED,
)
from rbpipe.lock import Lock
from rbpipe.passes.source import Source
from rbpipe.pipeline.transfer import map_tensors
from rbpipe.retention.leases import Claim
from rbpipe.rows.schema import Schema
from rbpipe.sampling import token_budget
from rbpipe.sampling.orders import Cursors
from rbpipe.sampling.plans import Cursor, Lapsed, NothingToSample, Order, Overwritten, Plan, Request
from rbpipe.storage.columns.objects import independent
from rbpipe.storage.timeline import Runs
from rbpipe.store.limiter import AWAITED_BY_BATCHES, too_few_rows
from rbpipe.store.store import Store
from rbpipe.threads import Patience
from rbpipe.views.reader import Gathered, Reader


def _plan(store: Store, request: Request, claim: Claim | None, is_next: bool = True) -> Plan:
    planner = store.planner or store.laid_out()
    if store.arena.copies.is_copy:
        store.arena.copies.check(rows_only=False)
    if planner.tree is not None and not planner.is_tuned(request.window):
        store.tune(request.window)
    if (keeper := planner.keeper) is not None:
        store.config.check_batch_size(request.anchors)
        store.drop_expired()
        claim = claim or Claim(store.counters[ROW_VERSION])
    if store.hooks.is_needed:
        store.brief_sampler()
    plan = (
        keeper.pick(request, claim, is_next) if keeper and claim else planner.picker.pick(request)
    )
    if not planner.is_plain:
        plan = planner.complete(plan, request)
    store.counters[DRAWN] = 1
    if not len(plan.ids):
        raise Overwritten
    if keeper and claim:
        keeper.complete(claim, plan.ids)
    store.latest_ids = plan.ids
    return plan


class PlannedBatch:
    """It shows its rows as they were when it was planned, and has a ``claim`` if it can lapse.

    A write in this process first lets it take a copy, if need be. Writes in other processes
    cannot, so after one that took its rows it is planned again.
    """

    gathered: Gathered | None = None
    _planned_at: int | None = None
    copy: Any = None
    rows_before = 0  # that the same mixed batch takes from this buffer

    def __init__(self, store: Store, request: Request, plan: Plan, claim: Claim | None) -> None:
        self._store, self._request, self.plan, self._claim = store, request, plan, claim
        self.rows = len(plan.ids)

    def gather(self) -> None:
        planner: Any = self._store.planner
        self.gathered = planner.reader.gather(self.plan)

    def keep(self, is_current: bool = True) -> None:
        store = self._store
        self._planned_at = store.counters[ROW_VERSION] if is_current else None
        if store.table is not None:
            store.watchers.add(self, store.table)

    @property
    def copies(self) -> int:
        return int(self.copy is not None)

    @property
    def reads(self) -> np.ndarray:
        return self.plan.ids if self.plan.picked is None else self.plan.picked

    def take_copy(self) -> None:
        table, keeper, claim = self._store.table, self._store.keeper, self._claim
        has_lapsed = claim and keeper and not keeper.is_current(claim)
        if self.copy is None and table and not has_lapsed and table.timeline.holds_all(self.reads):
            reader, plan = self.as_planned()
            self.copy = reader.gather(plan).fetch()

    def as_planned(self) -> tuple[Reader, Plan]:
        planner = self._store.planner or self._store.laid_out()
        # It may be from before a load or a fork that changed a view.
        if self.plan.paths != planner.reader.trails.paths and planner.reader.trails.is_needed:
            self.plan = planner.follow(self.plan, self._request)
        if not self.plan.derived:
            return planner.reader, self.plan
        derived = [values.copy() for values in self.plan.derived]  # it may be fetched again
        return planner.reader, self.plan._replace(derived=derived)

    def to_gather(self) -> tuple[Reader, Plan] | None:
        """Under the lock, what to gather now. None if it has a copy."""
        if self.copy is not None:
            return None
        store = self._store
        is_untouched = store.counters[ROW_VERSION] == self._planned_at
        if not (is_untouched or store.laid_out().table.timeline.holds_all(self.reads)):
            if self._claim is not None:  # the batches after it must be planned again too
                raise Lapsed
            self.plan = _plan(store, self._request, None)
        return self.as_planned()

    def fetch(self, pinned: bool = False) -> Any:
        if self.gathered is not None:
            return self.gathered.fetch()
        with self._store.lock:
            found = self.to_gather()
            gathered = found and found[0].gather(found[1], pinned)
        batch = gathered and gathered.fetch()
        if self.copy is None:  # one taken meanwhile counts, for a view may have changed since
            return batch
        if isinstance(self.copy, RowList):
            return RowList(map(independent, self.copy), self.info())
        table = self._store.table
        if table is None or table.device is None:
            return self.copy.clone()
        with self._store.lock:
            return table.copy_of(self.copy)

    def info(self) -> dict[str, Any]:
        with self._store.lock:
            return self._store.laid_out().reader.info(self.plan)

    def await_turn(self, patience: Patience) -> bool:
        store = self._store

        def attempt() -> bool | None:
            store.check_open()
            return self.is_allowed() or (False if store.counters[FINISHED] else None)

        return store.ledger is None or store.wait(attempt, patience, AWAITED_BY_BATCHES)

    def is_allowed(self) -> bool:
        return self._store.ledger is None or self._store.may_sample(self.rows_before + self.rows)

    def commit(self) -> None:
        store = self._store
        if self._claim is not None:
            store.hand_out(self._claim)
        store.counters[SAMPLED] += self.rows
        if store.ledger is not None:
            store.waiters.wake()

    def release(self) -> None:
        """If the lock is not free, whoever plans next ends the lease."""
        store, claim = self._store, self._claim
        if claim is not None and store.config.policy.counts_uses:
            claim.abandon()
            if not store.lock.is_held_here():
                store.lock.attempt(lambda: store.keeper.reclaim() if store.keeper else None)
            store.waiters.wake()

    def renew(self) -> bool:
        keeper = self._store.keeper
        return self._claim is None or (keeper is not None and keeper.renew(self._claim))

    def state(self) -> dict[str, Any]:
        store, request, claim = self._store, self._request, dict[str, Any]()
        with store.lock:
            if store.views_changed:  # whoever revives it may have other settings
                self.take_copy()
            if store.table is not None:
                store.table.take_turn()
            if self._claim is not None:
                claim = store.keeper.terms_of(self._claim) if store.keeper else {"last_version": -1}
        if request.order is not None:  # its own anchors stand for the whole epoch's
            order = Order.of(self.plan.ids[:: request.window])
            request = request._replace(anchors=order.size, order=order, start=0, stride=1)
        return {"request": request, "plan": self.plan, "copy": self.copy, **claim}


class BufferSource(Cursors, Source):
    def __init__(self, store: Store) -> None:
        super().__init__(store.config)
        self.store, self.stores, self.identity = store, [store], store.identity
        self.snapshots, policy = Snapshots(store), store.config.policy
        self.shared, self.on_device = store.shared, store.config.storage.device
        self.can_lapse, self.uses_rows_up = policy.watches_batches, policy.counts_uses
        self.waits = store.config.limiter is not None or policy.is_queue
        self.is_inline = store.config.limiter is None
        self._lane = os.getpid(), 0
        self._latest_order: tuple[Any, Any] = None, None
        self._seen_version: tuple[int, int] | None = None

    @property
    def lock(self) -> Lock:
        return self.store.lock

    def __len__(self) -> int:
        with self.store.lock:
            return self.store.held()

    def schema(self) -> Schema | None:
        return planner.table.schema if (planner := self.store.current()) else None

    def check_batch_size(self, batch_size: int) -> None:
        self.window(batch_size)
        self.config.check_batch_size(batch_size)
        if self.store.ledger is not None:
            with self.store.lock:
                self.store.ledger.check_sizes(1, batch_size)

    def order(self, window: int, batch_size: int, key: int) -> Order:
        """The anchors are listed once for unchanged rows."""
        store, sampler, budget = self.store, self.config.sampler, self.config.token_budget
        with store.lock:
            planner = store.laid_out()
            state = store.counters[ROW_VERSION], window, sampler.shuffle, sampler.overlap
            if self._latest_order[0] != state:
                self._latest_order = state, planner.picker.order(window)
            order, table = self._latest_order[1], planner.table
            if budget is None:
                return order
            ids = table.timeline.ids_of(Runs(order.firsts, np.diff(order.ends, prepend=0)))
            tokens = token_budget.tokens_of(table, ids)
        return token_budget.order(ids, tokens, batch_size, budget, key if order.shuffle else None)

    def start(self, seed: int, epoch: int, batch_size: int) -> Cursor:
        self._check_min_size()
        return super().start(seed, epoch, batch_size)

    def _check_min_size(self) -> None:
        if not self.store.may_sample(0):
            self.store.check_open()
            raise too_few_rows()

    def era(self) -> tuple[int, int]:
        return self.store.counters[ERA], self.store.counters[LOADS]

    def plan(self, request: Request, is_next: bool = True) -> PlannedBatch:
        store = self.store
        if store.ledger is not None:
            self._check_min_size()
        if not self.can_lapse:
            return PlannedBatch(store, request, _plan(store, request, None), None)
        claim = Claim(store.counters[ROW_VERSION])
        try:
            return PlannedBatch(store, request, _plan(store, request, claim, is_next), claim)
        except BaseException:
            claim.abandon()
            raise

    def _news(self) -> tuple[Any, ...]:
        """Changes when a draw that found too few rows is worth another try."""
        store, reviews = self.store, 0
        if store.keeper is not None:
            store.keeper.reclaim()
            reviews = store.keeper.book.reviews
        return store.totals()[0], reviews, self.era(), self.is_finished, store.may_sample(0)

    def watch(self, lack: NothingToSample) -> Callable[[Patience], bool]:
        store, before = self.store, self._news()

        def attempt() -> bool | None:
            store.check_open()
            if self._news() != before:
                return True
            is_stuck = store.ledger is not None and store.ledger.holds_back_writers(store.held())
            return False if is_stuck or self.is_finished else None

        return lambda patience: (
            (self.waits or patience.timeout is not None)
            and store.wait(attempt, patience, lack.awaited)
        )

    def revive(self, state: dict[str, Any]) -> PlannedBatch:
        store, device, claim = self.store, self.on_device, None
        with store.lock:
            if self.can_lapse:
                ids = state.get("reserved", state["plan"].ids)
                claim = Claim(store.counters[ROW_VERSION], ids, state["last_version"])
            batch = PlannedBatch(store, state["request"], state["plan"], claim)
            batch.copy = state["copy"]
            if device is not None:
                batch.copy = map_tensors(batch.copy, lambda tensor: tensor.to(device), device)
            batch.keep(is_current=False)
            return batch

    @property
    def is_finished(self) -> bool:
        return bool(self.store.counters[FINISHED])

    @property
    def has_ended(self) -> bool:
        if not self.store.counters[FINISHED]:
            return False
        limiter = self.config.limiter
        return not (self.config.policy.is_queue or (limiter and limiter.samples_per_insert))

    def totals(self) -> tuple[int, int]:
        return self.store.totals()

    def stats(self) -> dict[str, float]:
        with (store := self.store).lock:
            (written, sampled), size = store.totals(), store.config.storage.max_size
            stats: dict[str, float] = {"rows": store.held(), "capacity": size}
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

    def signature(self) -> dict[str, Any]:
        return self.config.signature()

    def fingerprint(self) -> str:
        return self.snapshots.fingerprint()

    @property
    def is_live(self) -> bool:
        return bool(self.store.counters[LIVE])

    def expect_writes(self, expected: bool) -> None:
        self.store.set_live(expected or self.waits or self.can_lapse or not len(self))

    def end_episodes(self) -> None:
        self.store.end_episodes()

    def save(
        self, prefix: str, rows: SavedRows, priorities: bool, unsaved: Unsaved | None = None
    ) -> Iterator[tuple[str, Any]]:
        return self.snapshots.parts(prefix, rows, priorities, unsaved)

    def load(self, drafts: ExitStack, saved: Mapping[str, Any], prefix: str) -> Restored:
        return self.snapshots.restore(drafts, saved, prefix)

    def lane(self) -> int:
        if self.shared and self._lane[0] != os.getpid():
            with self.store.lock:
                self.store.counters[READERS] += 1
                self._lane = os.getpid(), self.store.counters[READERS]
        return self._lane[1]

    def check_worker(self, split: bool, new_pass: bool = False) -> None:
        if self.can_lapse:
            raise ValueError(
                "A stock DataLoader's workers would hand batches out long before they are used, "
                "which defeats a queue, MaxUses and MaxStaleness. Use "
                "ReplayLoader(num_workers=...)."
            )
        if split and self.exhausts and self.shared:
            now = os.getpid(), self.store.counters[ROW_VERSION]
            if not new_pass and self._seen_version not in (None, now):
                raise RuntimeError(
                    "A stock DataLoader's workers cannot agree on an epoch of a buffer that is "
                    "being written. Use ReplayLoader, which plans in one place."
                )
            self._seen_version = now

    def refresh(self) -> None:
        """All processes see the same counters."""


def store_of(buffer: Any) -> Store:
    """That of a ``ReplayBuffer``."""
    return buffer.internals.source.store
