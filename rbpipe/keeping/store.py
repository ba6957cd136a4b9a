"""The store of a buffer with a queue, groups or rules: it reserves rows, and hands them out."""

import contextlib
import functools
import random
import threading
import time
import weakref
from typing import Any

import numpy as np

from rbpipe.keeping.book import LAST_VERSION, RESERVED, UNLIMITED, USES
from rbpipe.keeping.keeper import BATCH_SIZE, WRITE_SIZE
from rbpipe.keeping.leases import EVERY_LEASE
from rbpipe.keeping.room import NO_ROWS
from rbpipe.keeping.writing import JudgingStore
from rbpipe.sampling.new_rows import NewRows
from rbpipe.sampling.plans import Lapsed, NothingToSample, Plan, Request
from rbpipe.sampling.retention import USUAL_VERSION_KEY, MaxStaleness, Retention
from rbpipe.sampling.rows import held_ids
from rbpipe.system import is_alive, this_process

_SECONDS_BETWEEN_ROLL_CALLS = 0.05
_names = random.SystemRandom()


class Claim:
    """What a planned batch needs in order to be handed out. Its lease lasts while it is kept."""

    def __init__(self, ids: np.ndarray = NO_ROWS, last_version: int = UNLIMITED) -> None:
        self.ids, self.last_version, self.lease = ids, last_version, _names.getrandbits(62) + 1


class KeepingStore(JudgingStore):
    def _forget_threads(self) -> None:
        super()._forget_threads()
        self.claims: weakref.WeakValueDictionary[int, Claim] = weakref.WeakValueDictionary()
        self._latest_leases: dict[int, int] = {}  # by thread
        self._next_roll_call = 0.0
        self._lags: dict[str, float] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"claims": None}

    def stats(self) -> dict[str, float]:
        return super().stats() | self._lags

    def plan(self, request: Request, pick: Any = None) -> Plan:
        return self.plan_claimed(request, Claim(), is_next=True)

    def plan_claimed(self, request: Request, claim: Claim, is_next: bool) -> Plan:
        """``is_next`` says that its consumer has no earlier batch to go on with."""
        planner = self.kept
        self.setup.check_batch_size(request.anchors)
        if self.terms.last_version:
            self._drop_expired(self.version)
        if self.terms.is_queue:
            planner.keeper.tally[BATCH_SIZE] = request.anchors
        self.reclaim()
        self._latest_leases[threading.get_ident()] = claim.lease
        self.claims[claim.lease] = claim
        try:
            plan = super().plan(request, functools.partial(self._pick, claim, is_next))
        except BaseException:
            del self.claims[claim.lease]
            raise
        claim.ids, self.latest_ids = plan.ids, None if self.terms.are_loose else plan.ids
        if self.terms.last_version:
            claim.last_version = int(planner.keeper.book.of(LAST_VERSION, plan.ids).min())
        return plan

    def _pick(self, claim: Claim, is_next: bool, request: Request) -> Plan:
        planner, reserve = self.kept, functools.partial(self._reserve, claim)
        is_last = self.finished()
        try:
            return planner.pick(request, reserve, is_last)
        except NothingToSample:
            if not (is_next and self.terms.counts_uses and self._are_leases_in_the_way()):
                raise
        # Their holders may never come back for them. Whoever hands a row out first has it.
        if planner.keeper.leases.holders():
            self._release(EVERY_LEASE)
        return planner.pick(request, reserve, is_last)

    def _are_leases_in_the_way(self) -> bool:
        """Whether no write can bring other rows."""
        room = self.kept.rows.capacity - self.held()
        is_full = room < max(self.keeper.tally.item(WRITE_SIZE), 1)
        return self.finished() or is_full or not self.terms.is_queue

    def _reserve(self, claim: Claim, ids: np.ndarray) -> None:
        with self.mutation():
            self.keeper.leases.add(claim.lease, ids)
            self.keeper.review_leased(ids)

    def _release(self, lease: int) -> None:
        with self.mutation():
            self.keeper.release(lease)
        self.waiters.wake()

    def release(self, claim: Claim) -> None:
        """If that cannot be done now, the next batch that is planned does it."""

        def at_once() -> None:
            if self.planner is not None and self.keeper.leases.has(claim.lease):
                self._release(claim.lease)

        self.claims.pop(claim.lease, None)
        if self.terms.counts_uses and not self.is_held_here():
            self.hold_within(0, at_once)

    def release_latest(self) -> None:
        """This thread's. After an exception, only a traceback may know of that claim."""
        if claim := self.claims.get(self._latest_leases.pop(threading.get_ident(), 0)):
            self.release(claim)

    def reclaim(self) -> None:
        """End the leases whose batches were dropped, or whose process has died."""
        if not self.terms.counts_uses or self.planner is None:
            return
        holders, own = self.keeper.leases.holders(), this_process()
        gone = set(holders.values()) - {own}
        if gone and self.shared:
            is_due = time.monotonic() >= self._next_roll_call
            gone = {process for process in gone if is_due and not is_alive(process)}
            if is_due:
                self._next_roll_call = time.monotonic() + _SECONDS_BETWEEN_ROLL_CALLS
        for lease, process in holders.items():
            if process in gone or (process == own and lease not in self.claims):
                self._release(lease)

    def renew(self, claim: Claim) -> bool:
        """Whether the batch can still be handed out. If its lease has ended, it takes another."""
        if self.planner is None or claim.last_version < self.version:
            return False
        if self.terms.counts_uses:
            if not self.keeper.leases.has(claim.lease):
                self.reclaim()
                if not self._has_uses(claim.ids, beside_leases=True):
                    return False
                self._reserve(claim, claim.ids)
            self.claims[claim.lease] = claim
        return True

    def _has_uses(self, ids: np.ndarray, beside_leases: bool) -> bool:
        book, (ids, counts) = self.keeper.book, np.unique(ids, return_counts=True)
        left = book.of(USES, ids) - book.of(RESERVED, ids) * beside_leases
        return self.kept.table.timeline.holds_all(ids) and bool((left >= counts).all())

    def _note_lag(self, ids: np.ndarray) -> None:
        """By ``MaxStaleness``, or else by the field that it would read."""
        rule, table, versions = self.terms.last_version, self.kept.table, np.zeros(0)
        if isinstance(rule, MaxStaleness):
            versions = self.keeper.book.of(LAST_VERSION, ids) - rule.n
        elif len(ids) and (not table.schema.fields or (USUAL_VERSION_KEY,) in table.schema.fields):
            rows = NewRows(table.schema, lambda key: table.read_values(key, ids), len(ids))
            with contextlib.suppress(ValueError):  # no rule asked for it, so it may hold anything
                versions = rows.least(USUAL_VERSION_KEY)
            versions = versions[~np.isnan(versions)]
        if not len(versions):
            return
        lags = self.version - versions
        self._lags = {"lag_mean": float(lags.mean()), "lag_max": float(lags.max())}

    def hand_out(self, claim: Claim) -> None:
        """The caller holds the lock."""
        if self.planner is None or claim.last_version < self.version:
            raise Lapsed
        terms, planner, keeper = self.terms, self.kept, self.keeper
        timeline = planner.table.timeline
        has_lease = terms.counts_uses and keeper.leases.has(claim.lease)
        if terms.counts_uses and not (has_lease or self._has_uses(claim.ids, beside_leases=False)):
            raise Lapsed
        held = claim.ids[timeline.holds(claim.ids)]
        self._note_lag(held)
        if not (terms.counts_uses or terms.listeners):
            return
        dismissed = [(rule, self._dismissed_by(rule, held)) for rule in terms.listeners]
        self.before_rows_change(appending=0)
        with self.mutation():
            leaving = self._use(claim, held, has_lease) if terms.counts_uses else NO_ROWS
            for rule, ids in dismissed:
                keeper.count_dropped(rule, len(more := np.setdiff1d(ids, leaving)))
                leaving = np.append(leaving, more)
            if len(leaving):
                self._drop(leaving)

    def _dismissed_by(self, rule: Retention, held: np.ndarray) -> np.ndarray:
        """The rows that it wants gone. Planned batches take their copies of them."""
        chosen = rule.handed_out(self.kept.rows, held.copy())
        name, timeline = f"{type(rule).__name__}.handed_out", self.kept.table.timeline
        ids = held_ids(timeline, [] if chosen is None else chosen, name)
        self._protect(ids := self.keeper.book.with_their_groups(ids))
        return ids

    def _use(self, claim: Claim, held: np.ndarray, has_lease: bool) -> np.ndarray:
        """Returns the rows that have no use left."""
        keeper, book = self.keeper, self.keeper.book
        if self.terms.is_queue and has_lease:
            keeper.leases.end(claim.lease)
            return held
        ids, counts = np.unique(held, return_counts=True)
        left = book.of(USES, ids) - counts
        book.lines[USES, self.kept.table.timeline.slots_of(ids)] = left
        # Without a lease it may take rows that others have reserved, who must then look again.
        keeper.release(claim.lease if has_lease else EVERY_LEASE)
        leaving = book.with_their_groups(ids[left == 0])
        keeper.count_dropped(self.terms.uses, len(leaving))
        return leaving
