"""The part of a store that has a queue, groups or rules. It reserves rows, and hands them out."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np

from rbpipe.kernels.counters import FINISHED, POLICY_VERSION
from rbpipe.kernels.random import derive
from rbpipe.kernels.retention import LAST_VERSION, NAME, OPEN, RESERVED, UPDATED, USES
from rbpipe.retention.admission import Admission
from rbpipe.retention.book import BATCH_SIZE, WRITE_SIZE, Book
from rbpipe.retention.leases import EVERY_LEASE, NO_ROWS, Claim
from rbpipe.retention.policy import Policy
from rbpipe.retention.rules import USUAL_VERSION_KEY, MaxStaleness, NewRows, Retention
from rbpipe.sampling import token_budget
from rbpipe.sampling.orders import Picker
from rbpipe.sampling.plans import NothingToSample, Plan, Request
from rbpipe.sampling.priorities import Tree
from rbpipe.sampling.rows import Rows, held_ids
from rbpipe.storage.arena import Mutation
from rbpipe.storage.table import Table

_MOST_FRUITLESS_DRAWS = 200


class Keeper:
    """The caller holds the lock. ``wake`` is called when rows come free."""

    def __init__(
        self,
        table: Table,
        tree: Tree | None,
        picker: Picker,
        policy: Policy,
        wake: Callable[[], None],
    ) -> None:
        self._table, self._timeline, self._picker = table, table.timeline, picker
        self._policy, self._wake, arena = policy, wake, table.directory.arena
        self._counters, self._mutation = arena.counters, Mutation(arena)
        self.book = Book(table, tree, policy)
        self.admission = Admission(table, self.book, policy)

    def pick(self, request: Request, claim: Claim, is_next: bool) -> Plan:
        """``is_next`` says that its consumer has no earlier batch to go on with."""
        policy, book = self._policy, self.book
        if policy.is_queue:
            book.tally[BATCH_SIZE] = request.anchors
        self.reclaim()
        try:
            plan = self._pick(request, claim)
        except NothingToSample:
            room = self._timeline.streams - len(self._timeline)
            is_full = room < max(book.tally.item(WRITE_SIZE), 1)
            may_get_more = policy.is_queue and not (is_full or self._counters[FINISHED])
            if not is_next or may_get_more or EVERY_LEASE not in book.leases:
                raise
            # Their holders may never come back for them. Whoever hands a row out first has it.
            self.release(EVERY_LEASE)
            plan = self._pick(request, claim)
        return plan

    def complete(self, claim: Claim, ids: np.ndarray) -> None:
        """These are all the rows of its batch."""
        claim.ids = ids
        claim.keep()
        if self._policy.last_version:
            claim.last_version = int(self.book.of(LAST_VERSION, ids).min())

    def _pick(self, request: Request, claim: Claim) -> Plan:
        policy, book, wanted = self._policy, self.book, request.anchors
        # A part of an epoch whose rows have all left is skipped, as without rules.
        if not book.open_rows and (request.order is None or len(self._draw(request).ids)):
            raise self._lack(wanted)
        if policy.is_queue:
            ids = book.least("in_line", wanted)
            rows = self._within_budget(ids)
            if rows == len(ids) < wanted and not self._counters[FINISHED]:
                raise self._lack(wanted)
            self._reserve(claim, ids[:rows])
            return Plan(ids[:rows])
        if policy.counts_uses and request.order is None:
            return self._pick_within_uses(request, claim)
        plan = self._draw(request)
        if policy.counts_uses:
            plan = Plan(plan.ids[book.of(OPEN, plan.ids) > 0])
            self._reserve(claim, plan.ids)
        return plan.of_anchors(slice(self._within_budget(plan.ids))) if policy.groups else plan

    def _draw(self, request: Request) -> Plan:
        plan = self._picker.pick(request)
        if self._policy.groups:
            return Plan(self.book.members(self.book.of(NAME, plan.ids)).ravel())
        return plan

    def _pick_within_uses(self, request: Request, claim: Claim) -> Plan:
        """Rows that are drawn more often than they have uses left are drawn again."""
        book, wanted = self.book, request.anchors
        ids, weights, key = NO_ROWS, list[np.ndarray](), request.key
        has_enough = book.open_rows >= wanted or book.open_uses() >= wanted
        for draws in range(1, wanted + _MOST_FRUITLESS_DRAWS):
            if not (has_enough and book.open_rows):
                break
            drawn = self._draw(request._replace(key=key, anchors=wanted - len(ids)))
            drawn, before = drawn.of_anchors(self._have_uses(drawn.ids)), len(ids)
            ids, key = np.append(ids, drawn.ids), derive(request.key, -draws)
            weights += [] if drawn.weights is None else [drawn.weights]
            rows = self._within_budget(ids)
            self._reserve(claim, ids[before:rows])
            if rows < len(ids) or rows == wanted:
                plan = Plan(ids, None, np.concatenate(weights) if weights else None)
                return plan.of_anchors(slice(rows))
        raise self._lack(wanted)

    def _have_uses(self, ids: np.ndarray) -> np.ndarray:
        groups, book = ids.reshape(-1, self._policy.size), self.book
        left = (book.of(USES, groups) - book.of(RESERVED, groups)).min(axis=1)
        order = np.argsort(groups[:, 0], kind="stable")
        ranked, repeats = groups[order, 0], np.empty_like(order)
        repeats[order] = np.arange(len(order)) - np.searchsorted(ranked, ranked)
        return (repeats < left).repeat(self._policy.size)

    def _within_budget(self, ids: np.ndarray) -> int:
        if self._policy.token_budget is None:
            return len(ids)
        return token_budget.rows_within(
            self._table, ids, self._policy.token_budget, self._policy.size
        )

    def _lack(self, wanted: int) -> NothingToSample:
        book, held = self.book, len(self._timeline)
        others = {
            "are reserved by planned batches": book.whole_rows - book.open_rows,
            f"are in groups that lack some of their {self._policy.size}": held - book.whole_rows,
        }
        facts = [f"{rows} {fact}" for fact, rows in others.items() if rows]
        facts += [f"{name} has dropped {rows}" for name, rows in book.dropped().items() if rows]
        state = ", ".join([f"of {held} rows held, {book.open_rows} can be drawn", *facts])
        error = NothingToSample(
            f"There is no batch yet: {state}. Write more, or wait with timeout=."
        )
        error.awaited = f"a batch of {wanted} rows: {state}"
        return error

    def _reserve(self, claim: Claim, ids: np.ndarray) -> None:
        with self._mutation:
            self.book.leases.add(claim.lease, ids)
            self.book.review(self._timeline.slots_of(ids), came_or_went=False)

    def release(self, lease: int) -> None:
        if lease in self.book.leases:
            with self._mutation:
                self._end(lease)
            self._wake()

    def _end(self, lease: int) -> None:
        if len(ids := self.book.leases.end(lease)):
            slots = self._timeline.slots_of(ids[self._timeline.holds(ids)])
            self.book.review(slots, came_or_went=False)

    def reclaim(self) -> None:
        """End the leases whose batches were dropped, or whose process has died."""
        for lease in self.book.leases.abandoned() if self._policy.counts_uses else ():
            self.release(lease)

    def is_current(self, claim: Claim) -> bool:
        """Not if a row has gone stale, or has been updated and would be used up as it was."""
        if claim.last_version < self._counters[POLICY_VERSION]:
            return False
        return (
            not self._policy.counts_uses
            or self.book.of(UPDATED, claim.ids).max(initial=0) <= claim.row_version
        )

    def terms_of(self, claim: Claim) -> dict[str, Any]:
        """For a checkpoint. Rows that left while they were reserved need no uses after it."""
        terms: dict[str, Any] = {
            "last_version": claim.last_version if self.is_current(claim) else -1
        }
        if claim.lease in self.book.leases:
            terms["reserved"] = claim.ids[self._timeline.holds(claim.ids)]
        return terms

    def renew(self, claim: Claim) -> bool:
        """Whether the batch can still be handed out. If its lease has ended, it takes another."""
        if not self.is_current(claim):
            return False
        if self._policy.counts_uses and claim.lease not in self.book.leases:
            self.reclaim()
            if not self._has_uses(claim.ids, beside_leases=True):
                return False
            self._reserve(claim, claim.ids)
        claim.keep()
        return True

    def _has_uses(self, ids: np.ndarray, beside_leases: bool) -> bool:
        book, (ids, counts) = self.book, np.unique(ids, return_counts=True)
        left = book.of(USES, ids) - book.of(RESERVED, ids) * beside_leases
        return self._timeline.holds_all(ids) and bool((left >= counts).all())

    def can_hand_out(self, claim: Claim) -> bool:
        """Without a lease, a batch may take rows that others have reserved."""
        is_leased = not self._policy.counts_uses or claim.lease in self.book.leases
        return self.is_current(claim) and (is_leased or self._has_uses(claim.ids, False))

    def lags(self, ids: np.ndarray) -> dict[str, float]:
        """By ``MaxStaleness``, or else by the field that it would read."""
        rule, table, versions = self._policy.last_version, self._table, np.zeros(0)
        if isinstance(rule, MaxStaleness):
            versions = self.book.of(LAST_VERSION, ids) - rule.n
        elif len(ids) and (not table.schema.fields or (USUAL_VERSION_KEY,) in table.schema.fields):
            rows = NewRows(table.schema, lambda key: table.read_values(key, ids), len(ids))
            with contextlib.suppress(ValueError):  # no rule asked for it, so it may hold anything
                versions = rows.least(USUAL_VERSION_KEY)
            versions = versions[~np.isnan(versions)]
        lags = self._counters[POLICY_VERSION] - versions
        return {"lag_mean": float(lags.mean()), "lag_max": float(lags.max())} if len(lags) else {}

    def dismissed_by(self, rule: Retention, rows: Rows, ids: np.ndarray) -> np.ndarray:
        """The rows that it wants gone, now that these are handed out."""
        chosen, name = rule.handed_out(rows, ids.copy()), f"{type(rule).__name__}.handed_out"
        return self.book.with_their_groups(
            held_ids(self._timeline, [] if chosen is None else chosen, name)
        )

    def use(self, claim: Claim, held: np.ndarray) -> None:
        """Count a use of each row, and drop those that have none left."""
        book, is_leased = self.book, claim.lease in self.book.leases or not len(claim.ids)
        if self._policy.is_queue and is_leased:
            book.leases.end(claim.lease)
            book.drop(held)
            return
        ids, counts = np.unique(held, return_counts=True)
        book.put(USES, ids, left := book.of(USES, ids) - counts)
        self._end(claim.lease if is_leased else EVERY_LEASE)  # others must then look again
        book.drop(book.with_their_groups(ids[left == 0]), self._policy.uses)
