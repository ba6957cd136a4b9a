"""Waiting for one buffer's rows, and for its limiter."""

from collections.abc import Callable

from rbpipe.iteration.feed import Patience, Ticket
from rbpipe.kernels.counters import FINISHED
from rbpipe.sampling.plans import NothingToSample
from rbpipe.store.store import Store


class StoreGate:
    def __init__(self, store: Store) -> None:
        self._store, self._limiter = store, store.config.limiter
        self.limits = self._limiter is not None

    @property
    def finished(self) -> bool:
        return bool(self._store.counters[FINISHED])

    @property
    def ended(self) -> bool:
        # With a ratio, `await_turn` ends the pass once the samples that are owed have been taken.
        return self.finished and not (self._limiter and self._limiter.samples_per_insert)

    def check_batch_size(self, batch_size: int) -> None:
        self._store.config.check_batch_size(batch_size)
        if self._store.ledger is not None:
            with self._store.lock:
                self._store.ledger.check_sizes(1, batch_size)

    def totals(self) -> tuple[int, int]:
        return self._store.totals()

    def may_sample(self, rows: int) -> bool:
        """The caller holds the lock."""
        store = self._store
        return store.ledger is None or store.ledger.may_sample(store.held(), rows)

    def await_turn(self, ticket: Ticket | None, patience: Patience) -> bool:
        return self.await_allowance(0 if ticket is None else ticket.rows, patience)

    def await_allowance(self, rows: int, patience: Patience) -> bool:
        def attempt() -> bool | None:
            self._store.check_open()
            if self.may_sample(rows):
                return True
            return False if self.finished or patience.abandoned() else None

        return not self._limiter or self._wait(
            attempt, patience, "the rate limiter to allow a batch"
        )

    def hand_over(self, ticket: Ticket, move_on: Callable[[], None]) -> bool:
        with self._store.lock:
            if self.limits and not self.may_sample(ticket.rows):
                return False
            self._count(ticket)
            move_on()
            return True

    def _count(self, ticket: Ticket) -> None:
        self._store.count(ticket.rows)

    def await_rows(self, patience: Patience, written: int, error: NothingToSample) -> bool:
        store = self._store

        def attempt() -> bool | None:
            if self.totals()[0] != written:
                return True
            stuck = store.ledger is not None and store.ledger.holds_back_writers(store.held())
            over = self.finished or store.closed or patience.abandoned()
            return False if stuck or over else None

        waits = self.limits or patience.timeout is not None
        return waits and self._wait(attempt, patience, error.awaited)

    def _wait(self, attempt: Callable[[], bool | None], patience: Patience, what: str) -> bool:
        deadline = patience.deadline(self._limiter.timeout if self._limiter else None)
        return bool(self._store.wait(attempt, deadline, what))

    def wake(self) -> None:
        self._store.waiters.wake()
