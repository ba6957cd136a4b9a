"""Writes from coroutines. All but the quickest run on a thread, so that the loop goes on."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable
from typing import TypeVar

from rbpipe.store.limiter import LONGEST_POLL
from rbpipe.threads import FIRST_POLL, Patience, Promise, Thread, WaitTimeout

Slots = TypeVar("Slots")
_A_TURN = 0.002  # seconds


class WriteLine:
    """A buffer's async writes in one process. Each loop's are stored in the order of coming."""

    def __init__(self) -> None:
        self._lines: dict[asyncio.AbstractEventLoop, deque[Promise]] = {}
        self._refusal = ""  # while the first in line finds no room
        self._busy_since: float | None = None  # when a write first held the loop, in this turn

    def may_write_at_once(self) -> bool:
        """Not if that would overtake another write, or keep other tasks waiting."""
        return not (self._lines or self._has_had_its_turn())

    def _has_had_its_turn(self) -> bool:
        if self._busy_since is None:
            self._busy_since = time.monotonic()
            asyncio.get_running_loop().call_soon(self._note_yield)
        return time.monotonic() - self._busy_since > _A_TURN

    def _note_yield(self) -> None:
        self._busy_since = None

    async def write(self, attempt: Callable[[Patience], Slots], timeout: float | None) -> Slots:
        """``attempt`` raises ``WaitTimeout`` if it must wait. If this raises, it wrote nothing."""
        patience, own = Patience(timeout), Promise()
        line = self._lines.setdefault(loop := asyncio.get_running_loop(), deque())
        line.append(own)
        try:
            left = timeout
            while line[0] is not own and not await own.settled(left):
                if timeout or self._refusal:
                    raise WaitTimeout(self._refusal or "Timed out waiting for earlier writes.")
                left = _A_TURN
            return await self._in_turn(attempt, patience)
        finally:
            line.remove(own)
            if line:
                line[0].cancel()
            else:
                del self._lines[loop]

    async def _in_turn(self, attempt: Callable[[Patience], Slots], patience: Patience) -> Slots:
        if self._has_had_its_turn():
            await asyncio.sleep(0)
            self._note_yield()
        pause, timeout = FIRST_POLL, patience.timeout
        try:
            while True:
                try:
                    return await self._aside(attempt, patience.left(timeout or None))
                except WaitTimeout as refusal:
                    if patience.left(timeout) == 0:
                        raise
                    self._refusal = str(refusal)
                await asyncio.sleep(pause)
                pause = min(2 * pause, LONGEST_POLL)
        finally:
            self._refusal = ""

    async def _aside(self, attempt: Callable[[Patience], Slots], left: float | None) -> Slots:
        """The loop waits out a short one, so that no cancellation can come too late for it."""
        promise, patience = Promise(), Patience(0)
        Thread("rbpipe-write", promise.keep, attempt, patience)
        try:
            with contextlib.suppress(WaitTimeout):
                Patience(_A_TURN).outcome_of(promise)
            if not (promise.outcomes or await promise.settled(left)) and patience.abandon():
                raise WaitTimeout(self._refusal or "Timed out in a write; nothing was written.")
            if not promise.outcomes:
                await promise.settled()
        except BaseException as error:
            if patience.abandon() or not isinstance(error, asyncio.CancelledError):
                raise
            await _finish_before_cancelling(promise)
        return promise.outcomes.pop().result()


async def _finish_before_cancelling(promise: Promise) -> None:
    """The rows are being stored, so the call returns, and its task is cancelled after that."""
    task = asyncio.current_task()
    assert task is not None
    requests = task.cancelling()
    while not promise.outcomes:
        with contextlib.suppress(asyncio.CancelledError):
            await promise.settled()

    def cancel_again() -> None:
        # An `asyncio.timeout` that has been left by now has taken its request back.
        if task.cancelling() >= requests and task.cancel():
            task.uncancel()

    asyncio.get_running_loop().call_soon(cancel_again)
