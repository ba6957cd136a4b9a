"""Work on other threads, and waiting for it, when an exception can come at any time.

``concurrent.futures`` takes locks in Python code. A Ctrl-C there leaves one held for good, and a
signal handler that uses them again waits for itself. These take none.
"""

import _thread
import asyncio
import atexit
import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from queue import SimpleQueue
from typing import Any, NamedTuple, Protocol, TypeVar

from rbpipe.lock import signals_deferred

Result = TypeVar("Result")
FIRST_POLL = 1e-4
SECONDS_TO_END = 5.0  # after which a thread that was told to end is left to do so by itself


class WaitTimeout(TimeoutError):
    """A wait ran out, as opposed to a ``TimeoutError`` that a stage raised."""


class Abandoned(Exception):
    """Nobody wants the result any more."""


class Patience:
    """How long one call may wait, and whether its caller is still there."""

    __slots__ = ("_asleep", "_fate", "started", "timeout")

    def __init__(self, timeout: float | None = None) -> None:
        self.timeout, self.started = timeout, time.monotonic()
        # Not a SimpleQueue, whose `get` can wait for ever if its timeout is over when it begins.
        self._asleep = threading.Lock()
        self._asleep.acquire()
        self._fate: list[bool] = []  # whether the call takes effect. The first to say so decides

    def wake(self) -> None:
        try:  # noqa: SIM105
            self._asleep.release()
        except RuntimeError:  # it has been woken already
            pass

    def abandon(self) -> bool:
        """From any thread. False if it is too late, since the call is taking effect."""
        self._fate.append(False)
        self.wake()
        return not self._fate[0]

    @property
    def is_abandoned(self) -> bool:
        return self._fate[:1] == [False]

    def check(self) -> None:
        if self.is_abandoned:
            raise Abandoned

    def take_effect(self) -> None:
        """The last moment at which the call can be abandoned."""
        self._fate.append(True)
        self.check()

    def left(self, timeout: float | None) -> float | None:
        return None if timeout is None else max(self.started + timeout - time.monotonic(), 0)

    def for_a_lock(self, timeout: float | None) -> float:
        """What is left, as ``acquire`` takes it."""
        return -1 if (left := self.left(timeout)) is None else min(left, threading.TIMEOUT_MAX)

    def wait(
        self,
        attempt: Callable[[], Result | None],
        timeout: float | None,
        what: str | Callable[[], str],
        poll: float | None = None,
    ) -> Result:
        """Call ``attempt`` after each ``wake``, until it returns something other than None.

        With ``poll``, also call it after pauses that grow to that many seconds.
        """
        pause = FIRST_POLL
        while True:
            self.check()
            if (result := attempt()) is not None:
                return result
            if (left := self.left(timeout)) == 0:
                raise WaitTimeout(f"Timed out waiting for {what() if callable(what) else what}.")
            if poll is None:
                self._asleep.acquire(timeout=self.for_a_lock(timeout))
            else:
                self._asleep.acquire(timeout=min(pause, left or pause))
                pause = min(2 * pause, poll)

    def outcome_of(self, promise: "Promise", what: str = "") -> "Outcome":
        """A timeout of 0 waits for nobody else, and lets the call's own work finish."""
        if not promise.outcomes:
            promise.then(self.wake)
            self.wait(lambda: promise.outcomes or None, self.timeout or None, what)
        return promise.outcomes[0]


class Outcome(NamedTuple):
    value: Any
    error: BaseException | None

    def result(self) -> Any:
        if self.error is None:
            return self.value
        try:
            raise self.error
        finally:
            del self  # or the error and its traceback would keep each other alive


class Promise:
    """A result that another thread delivers. The first outcome counts."""

    __slots__ = ("_callbacks", "outcomes")

    def __init__(self) -> None:
        self.outcomes: list[Outcome] = []
        self._callbacks: list[Callable[[], Any]] = []

    def then(self, callback: Callable[[], Any]) -> None:
        """Call this once there is an outcome, on any thread."""
        self._callbacks.append(callback)
        if self.outcomes:
            self._call_back()

    def settle(self, value: Any, error: BaseException | None = None) -> None:
        self.outcomes.append(Outcome(value, error))
        self._call_back()

    def _call_back(self) -> None:
        while self._callbacks:
            try:
                callback = self._callbacks.pop()
            except IndexError:  # another thread took the last
                return
            callback()

    def cancel(self) -> None:
        if not self.outcomes:
            self.settle(None, Abandoned())

    def keep(self, job: Callable[..., Any], *args: Any) -> None:
        """Run the job on this thread, unless it was cancelled, and deliver its outcome."""
        if not self.outcomes:
            try:
                self.settle(job(*args))
            except BaseException as error:
                self.settle(None, error)

    def wait(self) -> Outcome:
        return self.outcomes[0] if self.outcomes else Patience().outcome_of(self)

    def result(self) -> Any:
        return self.wait().result()

    async def settled(self, timeout: float | None = None) -> bool:
        """Whether it has an outcome, after at most so long. Other tasks always get a turn."""
        loop = asyncio.get_running_loop()
        woken = loop.create_future()

        def wake() -> None:
            if not woken.done():
                woken.set_result(None)

        self.then(lambda: call_soon(loop, wake))
        timer = None if timeout is None else loop.call_later(timeout, wake)
        try:
            await woken
        finally:
            if timer is not None:
                timer.cancel()
        return bool(self.outcomes)


def is_on_a_loop() -> bool:
    return asyncio._get_running_loop() is not None  # noqa: SLF001


def call_soon(loop: asyncio.AbstractEventLoop, callback: Callable[..., Any], *args: Any) -> None:
    with contextlib.suppress(RuntimeError):  # it has been closed
        loop.call_soon_threadsafe(callback, *args)


def in_background(job: Callable[..., Any], *args: Any) -> Promise:
    """Run a short job on a new thread, which keeps its arguments alive until it ends."""
    promise = Promise()
    _thread.start_new_thread(lambda: promise.keep(job, *args), ())
    return promise


def in_shares(
    job: Callable[..., Any], arguments: tuple[Any, ...], count: int, shares: int, alive: Any
) -> None:
    """Call ``job(*arguments, start, stop)`` for even shares of ``count``, on a thread for each.

    ``alive`` outlasts the jobs, even on a thread that nobody waits for after a Ctrl-C.
    """
    if shares <= 1:
        job(*arguments, 0, count)
        return

    def work(share: int, alive: Any = tuple(alive)) -> None:
        job(*arguments, count * share // shares, count * (share + 1) // shares)

    helpers = [in_background(work, share) for share in range(1, shares)]
    work(0)
    for helper in helpers:
        helper.result()


class Thread(threading.Thread):
    """One that starts at once."""

    def __init__(
        self, name: str, target: Callable[..., None], *args: Any, daemon: bool = True
    ) -> None:
        super().__init__(None, target, name, args, daemon=daemon)
        with signals_deferred:
            self.start()


def join(threads: Iterable[threading.Thread]) -> None:
    """A user's code may hang, so this waits for a few seconds at most."""
    patience = Patience()
    for thread in threads:
        if thread is not threading.current_thread():  # the collector can run on any
            thread.join(patience.left(SECONDS_TO_END))


def _work(jobs: SimpleQueue[Any], enlist: Callable[[], None]) -> None:
    enlist()
    while (job := jobs.get()) is not None:
        job[0].keep(*job[1:])
        del job  # or an idle thread would keep the last batch, and its buffer, alive
    jobs.put(None)


class Crew:
    """Up to ``size`` threads that take jobs in order. They end when it is closed or dropped."""

    def __init__(self, size: int, name: str, enlist: Callable[[], None] = lambda: None) -> None:
        self._size, self._name, self._enlist = size, name, enlist
        self._jobs: SimpleQueue[Any] = SimpleQueue()
        self.threads: list[Thread] = []
        self._dismiss = weakref.finalize(self, self._jobs.put, None)
        close_at_exit.add(self)

    def submit(self, job: Callable[..., Any], *args: Any) -> Promise:
        promise = Promise()
        self._jobs.put((promise, job, *args))
        if len(self.threads) < self._size:
            with signals_deferred:
                self.threads.append(Thread(self._name, _work, self._jobs, self._enlist))
        if not self._dismiss.alive:
            promise.cancel()
        return promise

    def close(self, wait: bool = True) -> None:
        """They first do the jobs that they have, unless those are cancelled."""
        self._dismiss()
        if wait:
            join(self.threads)


class Closable(Protocol):
    def close(self, wait: bool = True) -> None: ...


class Running:
    """Things to close, held weakly. Unlike a ``WeakSet``, it can be listed while it grows."""

    def __init__(self) -> None:
        self._each: weakref.WeakValueDictionary[int, Closable] = weakref.WeakValueDictionary()
        self.clear = self._each.clear

    def add(self, running: Closable) -> None:
        self._each[id(running)] = running

    def __iter__(self) -> Iterator[Closable]:
        return (each for ref in self._each.valuerefs() if (each := ref()) is not None)


close_at_exit = Running()
if hasattr(os, "register_at_fork"):  # a child has the objects but not their threads
    os.register_at_fork(after_in_child=close_at_exit.clear)


@atexit.register
def _end_threads() -> None:
    """A thread that is still inside torch when Python ends would abort the process."""
    for running in close_at_exit:
        running.close(wait=False)
    join(thread for thread in threading.enumerate() if isinstance(thread, Thread))
