"""A rate limiter for all shards together. The first shard keeps the count, and clients poll."""

import threading
import time
import uuid
from collections.abc import Callable

from rbpipe import BufferFinished, NothingToSample, RateLimiter
from rbpipe.integrations.ray.link import Link
from rbpipe.internals import Ledger, Patience, Ticket, WaitTimeout, deadline_after, signals_deferred

_FIRST_PAUSE, _LONGEST_PAUSE = 2e-3, 5e-2


class ShardedGate:
    def __init__(self, link: Link, limiter: RateLimiter | None) -> None:
        self._link, self._limiter = link, limiter
        self.limits = limiter is not None

    @property
    def finished(self) -> bool:
        return any(status.finished for status in self._link.known())

    @property
    def ended(self) -> bool:
        return self.finished and not (self._limiter and self._limiter.samples_per_insert)

    def check_batch_size(self, batch_size: int) -> None:
        if self._limiter is not None:
            Ledger(self._limiter).check_sizes(batch=batch_size)

    def totals(self) -> tuple[int, int]:
        known = self._link.known()
        return sum(status.written for status in known), sum(status.sampled for status in known)

    def hand_over(self, ticket: Ticket, move_on: Callable[[], None]) -> bool:
        """The first shard has counted the batch as it allowed it."""
        with signals_deferred:
            move_on()
        return True

    def wake(self) -> None:
        """Waiters poll."""

    def _held(self) -> int:
        return sum(status.rows for status in self._link.known())

    def _permits(self, writing: int, sampling: int) -> bool:
        limiter = self._limiter
        assert limiter is not None
        if not limiter.samples_per_insert and writing:
            return True
        if self._held() < limiter.min_size:
            self._link.survey()
        held = self._held()
        if limiter.samples_per_insert and (writing or sampling):
            # A thread has one request at a time under way, so only its last can be sent again.
            caller, request = f"{self._link.identity}/{threading.get_ident()}", uuid.uuid4().hex
            return bool(self._link.ask_one(0, "permit", caller, request, held, writing, sampling))
        return held >= limiter.min_size

    def _poll(self, attempt: Callable[[], bool | None], deadline: float | None, what: str) -> bool:
        pause = _FIRST_PAUSE
        while (result := attempt()) is None:
            left = pause if deadline is None else deadline - time.monotonic()
            if left <= 0:
                raise WaitTimeout(f"Timed out waiting for {what}.")
            time.sleep(min(pause, left))
            pause = min(2 * pause, _LONGEST_PAUSE)
            self._link.recent()
        return result

    @property
    def _timeout(self) -> float | None:
        return self._limiter.timeout if self._limiter else None

    def let_write(self, rows: int) -> None:
        def attempt() -> bool | None:
            if self.finished:
                self._link.survey()  # a checkpoint may have been loaded since
            if self.finished:
                raise BufferFinished("finish() was called, so the buffer takes no more rows.")
            return self._limiter is None or self._permits(rows, 0) or None

        deadline = deadline_after(self._timeout)
        self._poll(attempt, deadline, "the rate limiter to allow a write; nothing was written")

    def await_turn(self, ticket: Ticket | None, patience: Patience) -> bool:
        def attempt() -> bool | None:
            if patience.abandoned():
                return False
            finished = self.finished  # read first, so that the last writes are counted below
            return self._permits(0, ticket.rows if ticket else 0) or (False if finished else None)

        return self._limiter is None or self._poll(
            attempt, patience.deadline(self._timeout), "the rate limiter to allow a batch"
        )

    def await_rows(self, patience: Patience, written: int, error: NothingToSample) -> bool:
        def attempt() -> bool | None:
            if patience.abandoned():
                return False
            if sum(status.written for status in self._link.survey()) != written:
                return True
            return (
                False if self.finished or self._link.ask_one(0, "is_stuck", self._held()) else None
            )

        waits = self._limiter is not None or patience.timeout is not None
        return waits and self._poll(attempt, patience.deadline(self._timeout), "rows to sample")
