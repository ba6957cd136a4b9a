"""The store of a buffer that has a queue, groups or retention rules."""

import contextlib
import functools
import random
import threading
import time
import weakref
from typing import Any

import numpy as np

from rbpipe.arguments import Key, as_key, spell
from rbpipe.atomic import Change, atomically
from rbpipe.keeping import judging
from rbpipe.keeping.book import LAST_VERSION, NAME, RESERVED, UNLIMITED, USES
from rbpipe.keeping.keeper import BATCH_SIZE, SEED, WRITE_SIZE, Keeper
from rbpipe.keeping.leases import EVERY_LEASE
from rbpipe.keeping.planner import KeepingPlanner
from rbpipe.keeping.room import NO_ROWS, room_for
from rbpipe.loose import LooseTimeline
from rbpipe.ragged import Ragged
from rbpipe.sampling import budget
from rbpipe.sampling.dice import Dice
from rbpipe.sampling.new_rows import NewRows
from rbpipe.sampling.planner import Planner
from rbpipe.sampling.plans import Lapsed, NothingToSample, Plan, Request
from rbpipe.sampling.retention import USUAL_VERSION_KEY, MaxStaleness, keys_of
from rbpipe.sampling.rows import held_ids
from rbpipe.schema import Columns, Schema, lookup
from rbpipe.state.setup import Setup
from rbpipe.state.store import Store
from rbpipe.state.writes import Write, some_rows
from rbpipe.storage import kinds
from rbpipe.storage.arena import Directory
from rbpipe.storage.counters import WRITTEN
from rbpipe.system import is_alive, this_process

_SECONDS_BETWEEN_ROLL_CALLS = 0.05
_names = random.SystemRandom()


class Claim:
    """What a planned batch needs in order to be handed out. Its lease lasts while it is kept."""

    def __init__(self, ids: np.ndarray = NO_ROWS, last_version: int = UNLIMITED) -> None:
        self.ids, self.last_version, self.lease = ids, last_version, _names.getrandbits(62) + 1


class KeepingStore(Store):
    def __init__(self, setup: Setup, batch_size: int | None, seed: int) -> None:
        self.terms, self._seed, self._batch_size = setup.terms, seed, batch_size or setup.terms.size
        self.writers_wait = self.terms.is_queue
        super().__init__(setup, batch_size)

    def _forget_threads(self) -> None:
        super()._forget_threads()
        self.claims: weakref.WeakValueDictionary[int, Claim] = weakref.WeakValueDictionary()
        self._latest_leases: dict[int, int] = {}  # by thread
        self._next_roll_call, self._dice = 0.0, Dice()
        self._lags: dict[str, float] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"claims": None}

    def _open(self, directory: Directory) -> Planner:
        return KeepingPlanner(kinds.open_table(self.setup.storage, directory), self.setup)

    def _adopt(self, directory: Directory) -> None:
        raise ValueError(
            "A dataset's rows never leave, so it takes no queue, groups or retention. Copy them "
            "into a buffer that does, with buffer.extend(dataset[:])."
        )

    @property
    def kept(self) -> KeepingPlanner:
        planner = self.laid_out()
        assert isinstance(planner, KeepingPlanner)
        return planner

    @property
    def keeper(self) -> Keeper:
        return self.kept.keeper

    def draft(self, change: Change, schema: Schema, streams: int) -> Planner:
        planner = super().draft(change, schema, streams)
        assert isinstance(planner, KeepingPlanner)
        planner.keeper.tally[[SEED, BATCH_SIZE]] = self._seed, self._batch_size
        return planner

    def _repair(self) -> None:
        super()._repair()
        if self.planner is not None:
            atomically(self.keeper.book.rebuild)

    def _clear(self, change: Change, planner: Planner) -> None:
        timeline = planner.table.timeline
        slots = timeline.slots_of(timeline.ids_of(timeline.held()))
        super()._clear(change, planner)
        self.keeper.leases.end(change, EVERY_LEASE)
        self.keeper.book.review(change, slots)

    def stats(self) -> dict[str, float]:
        return self.keeper.stats() | self._lags

    # Writing

    def judged(self, new: NewRows, keeper: Keeper, written: int) -> np.ndarray:
        self._dice.begin(keeper.tally.item(SEED), written)
        return judging.terms_of(new, self.terms, self._dice.for_rules())

    def _prepare_append(self, change: Change, planner: Planner, write: Write) -> np.ndarray | None:
        assert isinstance(planner, KeepingPlanner)
        keeper, rows = planner.keeper, (write.sources[:, None] + np.arange(write.steps)).ravel()
        shown = NewRows(write.schema, write.columns.__getitem__, len(rows), rows)
        new = self.judged(shown, keeper, self._counters[WRITTEN])
        if self.terms.are_loose:
            return self._prepare_loose(change, planner, write, shown, new)
        slots = super()._prepare_append(change, planner, write)
        assert slots is not None
        keeper.note(change, slots.ravel(), new)
        keeper.book.review(change, slots.ravel())
        return slots

    def _prepare_loose(
        self, change: Change, planner: KeepingPlanner, write: Write, shown: NewRows, new: np.ndarray
    ) -> np.ndarray | None:
        terms, keeper, timeline = self.terms, planner.keeper, planner.table.timeline
        assert isinstance(timeline, LooseTimeline)
        siblings = keeper.check_groups(new[NAME], lambda row: shown[terms.groups.key][row])  # type: ignore[union-attr]
        if terms.groups and self.setup.token_budget:
            self._check_group_tokens(
                np.append(
                    budget.tokens_in(write.columns), budget.tokens_of(planner.table, siblings)
                ),
                np.append(new[NAME], keeper.book.of(NAME, siblings)),
            )
        unused, stale = keeper.unfit(new, self.version)
        fit, keeper.tally[WRITE_SIZE] = np.flatnonzero(~(unused | stale)), write.steps
        sizes = timeline.streams, len(timeline), keeper.tally.item(BATCH_SIZE)
        if (room := room_for(new[:, fit], keeper.book, terms, *sizes, planner.has_batch)) is None:
            return None
        rows, leaving = fit[room.staying], room.leaving
        keeper.count_dropped(change, terms.uses, np.count_nonzero(unused))
        keeper.count_dropped(change, terms.last_version, np.count_nonzero(stale))
        keeper.count_dropped(change, terms.worth, len(leaving) + len(fit) - len(rows))
        slots = np.full(write.steps, -1)
        if not len(rows):
            return slots
        if len(leaving):
            self._protect(leaving)
            self.keep_for_save(leaving)
            if terms.groups:
                keeper.count_incomplete(change, leaving)
        columns = write.columns if len(rows) == write.steps else some_rows(write.columns, rows)
        ids, encoded = timeline.ids_for(len(rows), leaving), planner.table.encode(columns)
        slots[rows] = placed = keeper.place(change, encoded, new[:, rows], ids, leaving)
        if terms.groups:  # otherwise each row that leaves has a new one in its slot
            placed = np.append(placed, timeline.slots_of(np.append(siblings, leaving)))
        keeper.book.review(change, placed)
        if planner.tree is not None and write.priorities is not None:
            planner.tree.update(change, ids, write.priorities[rows])
        return slots

    def update_rows(self, ids: np.ndarray, columns: Columns) -> int:
        lengthens = any(isinstance(column, Ragged) for column in columns.values())
        if lengthens and self.terms.groups and self.setup.token_budget:
            self.hold(self._check_updated_groups, ids, columns)
        return super().update_rows(ids, columns)

    def _check_updated_groups(self, ids: np.ndarray, columns: Columns) -> None:
        table, book = self.kept.table, self.keeper.book
        held = table.timeline.holds(ids)
        members = np.sort(book.with_their_groups(ids[held]))
        tokens = budget.tokens_of(table, members)
        tokens[np.searchsorted(members, ids[held])] = np.maximum(
            budget.tokens_in(columns)[held], budget.tokens_of(table, ids[held], without=columns)
        )
        self._check_group_tokens(tokens, book.of(NAME, members))

    def _check_group_tokens(self, tokens: np.ndarray, names: np.ndarray) -> None:
        most = budget.most_in_a_group(tokens, names)
        if most > (self.setup.token_budget or 0):
            raise ValueError(
                f"A group would have {most} tokens, so it fits no batch under token_budget="
                f"{self.setup.token_budget}. Nothing was written. Raise the budget."
            )

    def _drop(self, change: Change, ids: np.ndarray) -> np.ndarray:
        gone = self.keeper.drop(change, ids)
        if self.terms.are_loose:
            self.keep_for_save(gone)
        else:  # in a ring, their bytes stay until they are overwritten
            self.keep_priorities_for_save(gone)
        return gone

    def _protect(self, leaving: np.ndarray) -> None:
        for ticket in list(self.tickets):
            ticket.protect_from(leaving)

    def awaited_by_writers(self) -> str:
        if not self.terms.is_queue or self.planner is None:
            return super().awaited_by_writers()
        either = " or for the rate limiter" if self.ledger else ""
        return f"room in the queue{either}, which holds {self.held()} rows; nothing was written"

    def check_updatable(self, keys: list[Key]) -> None:
        super().check_updatable(keys)
        judges: list[Any] = [(rule, key) for rule in self.terms.rules for key in keys_of(rule)]
        for judge, key in judges + [(g, g.key) for g in filter(None, [self.terms.groups])]:
            if found := lookup(as_key(key), dict.fromkeys(keys)):
                raise ValueError(
                    f"{type(judge).__name__} has placed the rows by {spell(found)}, so that cannot "
                    "be updated. Write the rows again with their new values."
                )

    # Versions

    def _prepare_version(self, change: Change, version: int) -> None:
        super()._prepare_version(change, version)
        self._drop_expired(change, version)

    def _drop_expired(self, change: Change, version: int) -> None:
        if self.planner is not None and len(expired := self.keeper.book.expired(version)):
            self._before_rows_change(change, appending=0)
            gone = self._drop(change, self.keeper.book.with_their_groups(expired))
            self.keeper.count_dropped(change, self.terms.last_version, len(gone))

    def _after_write(self, sweep_all: bool = False) -> None:
        if self.terms.last_version and not self.terms.are_loose:  # a ring stores a stale row first
            atomically(self._drop_expired, self.version)
        super()._after_write(sweep_all)

    # Planning and handing out

    def plan(self, request: Request, pick: Any = None) -> Plan:
        return self.plan_claimed(request, Claim(), is_next=True)

    def plan_claimed(self, request: Request, claim: Claim, is_next: bool) -> Plan:
        """``is_next`` says that its consumer has no earlier batch to go on with."""
        planner = self.kept
        self.setup.check_batch_size(request.anchors)
        if self.terms.last_version:
            atomically(self._drop_expired, self.version)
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
            atomically(self._release, EVERY_LEASE)
        return planner.pick(request, reserve, is_last)

    def _are_leases_in_the_way(self) -> bool:
        """Whether no write can bring other rows."""
        room = self.kept.rows.capacity - self.held()
        is_full = room < max(self.keeper.tally.item(WRITE_SIZE), 1)
        return self.finished() or is_full or not self.terms.is_queue

    def _reserve(self, claim: Claim, ids: np.ndarray) -> None:
        def prepare(change: Change) -> None:
            self._arena.guard(change)
            self.keeper.leases.add(change, claim.lease, ids)
            self.keeper.review_leased(change, ids)

        atomically(prepare)

    def _release(self, change: Change, lease: int) -> None:
        self._arena.guard(change)
        self.keeper.release(change, lease)
        self.waiters.wake(change)

    def release(self, claim: Claim) -> None:
        """If that cannot be done now, the next batch that is planned does it."""

        def at_once() -> None:
            if self.planner is not None and self.keeper.leases.has(claim.lease):
                atomically(self._release, claim.lease)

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
                atomically(self._release, lease)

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

    def _note_lag(self, change: Change, ids: np.ndarray) -> None:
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
        change.assign(self, _lags={"lag_mean": float(lags.mean()), "lag_max": float(lags.max())})

    def hand_out(self, change: Change, claim: Claim) -> None:
        """The caller holds the lock, and commits."""
        if self.planner is None or claim.last_version < self.version:
            raise Lapsed
        terms, planner, keeper = self.terms, self.kept, self.keeper
        timeline, book = planner.table.timeline, keeper.book
        has_lease = terms.counts_uses and keeper.leases.has(claim.lease)
        if terms.counts_uses and not (has_lease or self._has_uses(claim.ids, beside_leases=False)):
            raise Lapsed
        held = claim.ids[timeline.holds(claim.ids)]
        self._note_lag(change, held)
        if not (terms.counts_uses or terms.listeners):
            return
        self._before_rows_change(change, appending=0)
        leaving = self._use(change, claim, held, has_lease) if terms.counts_uses else NO_ROWS
        for rule in terms.listeners:
            chosen = rule.handed_out(planner.rows, held.copy())
            chosen = held_ids(
                timeline, [] if chosen is None else chosen, f"{type(rule).__name__}.handed_out"
            )
            more = np.setdiff1d(book.with_their_groups(chosen), leaving)
            self._protect(more)
            keeper.count_dropped(change, rule, len(more))
            leaving = np.append(leaving, more)
        if len(leaving):
            self._drop(change, leaving)

    def _use(self, change: Change, claim: Claim, held: np.ndarray, has_lease: bool) -> np.ndarray:
        """Returns the rows that have no use left."""
        keeper, book = self.keeper, self.keeper.book
        if self.terms.is_queue and has_lease:
            keeper.leases.end(change, claim.lease)
            return held
        ids, counts = np.unique(held, return_counts=True)
        left = book.of(USES, ids) - counts
        change.put(book.lines[USES], self.kept.table.timeline.slots_of(ids), left)
        # Without a lease it may take rows that others have reserved, who must then look again.
        keeper.release(change, claim.lease if has_lease else EVERY_LEASE)
        leaving = book.with_their_groups(ids[left == 0])
        keeper.count_dropped(change, self.terms.uses, len(leaving))
        return leaving
