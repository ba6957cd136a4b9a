"""One buffer as a feed, if a batch can lapse between its planning and its hand-over."""

from typing import Any

from rbpipe.iteration.feed import Patience, Ticket
from rbpipe.iteration.gate import StoreGate
from rbpipe.iteration.local import StoreFeed
from rbpipe.iteration.tickets import Planned
from rbpipe.kernels.counters import ROW_VERSION
from rbpipe.retention.leases import Claim
from rbpipe.sampling.plans import Lapsed, NothingToSample, Plan, Request
from rbpipe.store.store import Store


class Claimed(Planned):
    def __init__(
        self, store: Store, request: Request, plan: Plan, claim: Claim, *saved: Any
    ) -> None:
        super().__init__(store, request, plan, *saved)
        self.claim = claim

    def _plan_again(self) -> Plan:
        """Only its pass can, since the batches after it must then be planned again too."""
        raise Lapsed

    def save(self) -> dict[str, Any]:
        with self._store.lock:
            is_current = self._store.keeper and self._store.keeper.is_current(self.claim)
            return super().save() | {"last_version": self.claim.last_version if is_current else -1}


class ClaimGate(StoreGate):
    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self.limits |= store.config.policy.is_queue

    @property
    def ended(self) -> bool:
        """A queue ends only once it has no row left."""
        return not self._store.config.policy.is_queue and super().ended

    def may_sample(self, rows: int) -> bool:
        return (self._store.config.policy.is_queue and self.finished) or super().may_sample(rows)

    def _count(self, ticket: Any) -> None:
        self._store.hand_out(ticket.claim)
        super()._count(ticket)

    def await_rows(self, patience: Patience, written: int, error: NothingToSample) -> bool:
        store, before = self._store, error.news or (written,)

        def attempt() -> bool | None:
            if store.keeper is not None:
                store.keeper.reclaim()
            if self.news()[: len(before)] != before:
                return True
            stuck = store.ledger is not None and store.ledger.holds_back_writers(store.held())
            return False if stuck or self.finished or store.closed or patience.abandoned() else None

        waits = self.limits or patience.timeout is not None
        return waits and self._wait(attempt, patience, error.awaited)

    def news(self) -> tuple[int, int, bool]:
        """Changes when a draw that found too few rows is worth another try."""
        store = self._store
        return self.totals()[0], store.keeper.book.reviews if store.keeper else 0, self.finished


class ClaimFeed(StoreFeed):
    gate: ClaimGate
    can_lapse = True

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self.gate, self.uses_rows_up = ClaimGate(store), store.config.policy.counts_uses

    def draw(self, request: Request, ahead: bool) -> Ticket:
        return self._draw_claimed(request, True)

    def draw_later(self, request: Request) -> Ticket:
        return self._draw_claimed(request, False)

    def _draw_claimed(self, request: Request, is_next: bool) -> Claimed:
        store = self.store
        with store.lock:
            claim = Claim(store.counters[ROW_VERSION])
            try:
                return Claimed(store, request, store.plan(request, claim, is_next), claim)
            except NothingToSample as error:
                if store.keeper is not None:
                    store.keeper.reclaim()
                error.news = self.gate.news()
                raise

    def renew(self, tickets: list[Any]) -> bool:
        with self.store.lock:
            keeper = self.store.keeper
            return keeper is not None and all(keeper.renew(ticket.claim) for ticket in tickets)

    def release(self, ticket: Any) -> None:
        """If that cannot be done now, the next batch that is planned does it."""

        def release() -> None:
            if self.store.keeper is not None:
                self.store.keeper.release(ticket.claim.lease)

        ticket.claim.abandon()
        if self.uses_rows_up and not self.store.lock.is_held_here():
            self.store.lock.attempt(release)

    def _revived(self, saved: dict[str, Any], copy: Any) -> Planned:
        claim = Claim(self.store.counters[ROW_VERSION], saved["plan"].ids, saved["last_version"])
        return Claimed(self.store, saved["request"], saved["plan"], claim, copy, True)

    def check_worker(self, split: bool, new_pass: bool = False) -> None:
        raise ValueError(
            "A stock DataLoader's workers would hand batches out long before they are used, which "
            "defeats a queue, MaxUses and MaxStaleness. Use ReplayLoader(num_workers=...)."
        )
