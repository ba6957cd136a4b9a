"""The event loop of a buffer's async stages."""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from rbpipe.lock import signals_deferred
from rbpipe.threads import Thread, call_soon, close_at_exit, join


def _serve(loop: asyncio.AbstractEventLoop, stopped: asyncio.Event) -> None:
    # On its way out the runner cancels the tasks, and lets their `finally` blocks run.
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(stopped.wait())


def _stop(process: int, loop: asyncio.AbstractEventLoop, stopped: asyncio.Event) -> None:
    if os.getpid() == process:
        call_soon(loop, stopped.set)


class EventLoop:
    """It has a thread of its own, from its first use until it is closed or dropped.

    So it works whether or not the caller runs a loop, and a client made on it outlasts a pass.
    """

    def __init__(self) -> None:
        self._process, self._starting = os.getpid(), threading.Lock()
        self._running: tuple[asyncio.AbstractEventLoop, Thread, Callable[[], Any]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return EventLoop, ()

    @property
    def is_running(self) -> bool:
        return self._running is not None

    def started(self) -> asyncio.AbstractEventLoop:
        if self._process != os.getpid():  # forked: the loop's thread is not here
            self._process, self._starting, self._running = os.getpid(), threading.Lock(), None
        with signals_deferred, self._starting:
            if self._running is None:
                loop, stopped = asyncio.new_event_loop(), asyncio.Event()
                stop = weakref.finalize(self, _stop, os.getpid(), loop, stopped)
                self._running = loop, Thread("rbpipe-loop", _serve, loop, stopped), stop
                close_at_exit.add(self)
            return self._running[0]

    def close(self, wait: bool = True) -> None:
        running, self._running = self._running, None
        if running is not None:
            _, thread, stop = running
            stop()
            if wait:
                join([thread])
