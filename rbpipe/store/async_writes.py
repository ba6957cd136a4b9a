"""Waiting for a buffer from a coroutine, without blocking its loop."""

import asyncio
import time
import weakref
from collections.abc import Callable
from typing import Any

from rbpipe.store.limiter import FIRST_POLL, LONGEST_POLL, WaitTimeout
from rbpipe.store.store import Store

_lines: weakref.WeakKeyDictionary[Store, weakref.WeakValueDictionary[Any, asyncio.Lock]]
_lines = weakref.WeakKeyDictionary()


async def in_turn(store: Store, attempt: Callable[[], Any], deadline: float | None) -> Any:
    """Call ``attempt`` under the lock until it returns something other than None.

    It runs on the loop's own thread, between two awaits, so a cancelled call has changed nothing.
    A loop's coroutines take turns, first come first served, and only the first one polls.
    """
    lines = _lines.setdefault(store, weakref.WeakValueDictionary())
    line, pause = lines.setdefault(asyncio.get_running_loop(), asyncio.Lock()), FIRST_POLL
    limit = asyncio.timeout(None if deadline is None else deadline - time.monotonic())
    try:
        async with limit, line:
            while (result := store.lock.attempt(attempt)) is None:
                await asyncio.sleep(pause)
                pause = min(2 * pause, LONGEST_POLL)
            return result
    except TimeoutError:
        if not limit.expired():
            raise
        raise WaitTimeout(f"Timed out waiting for {store.awaited_by_writers()}.") from None
