"""Work on other threads that is safe to start and to wait for when an exception can come any time.

``concurrent.futures`` takes locks in Python code. A Ctrl-C there leaves one held for good, and a
signal handler that uses them again waits for itself. These take none.
"""

import _thread
import atexit
import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from rbpipe.lock import signals_deferred


class Bell:
    """Wakes the one thread that waits on it."""

    def __init__(self) -> None:
        self._rings: SimpleQueue[None] = SimpleQueue()
        self.ring = self._rings.put

    def reset(self) -> None:
        """Call before each ``wait``, and before looking at what is waited for."""
        with contextlib.suppress(Empty):
            while True:
                self._rings.get_nowait()

    def wait(self, timeout: float | None) -> None:
        with contextlib.suppress(Empty):
            self._rings.get(timeout=timeout)


class _Outcome(NamedTuple):
    value: Any
    error: BaseException | None


class Promise:
    """A result that another thread delivers. The first outcome counts."""

    def __init__(self) -> None:
        self.outcomes: list[_Outcome] = []
        self._news: SimpleQueue[None] = SimpleQueue()
        self._then: Callable[[], None] | None = None

    @property
    def outcome(self) -> _Outcome:
        return self.outcomes[0]

    def then(self, callback: Callable[[], None]) -> None:
        """Call this once or twice, on any thread, when there is an outcome."""
        self._then = callback
        if self.outcomes:
            callback()

    def settle(self, value: Any, error: BaseException | None = None) -> None:
        self.outcomes.append(_Outcome(value, error))
        self._news.put(None)
        if self._then is not None:
            self._then()

    def cancel(self) -> None:
        self.settle(None, CancelledError())

    def keep(self, job: Callable[..., Any], *args: Any) -> None:
        """Run the job on this thread, unless it was cancelled, and deliver its outcome."""
        if not self.outcomes:
            try:
                self.settle(job(*args))
            except BaseException as error:
                self.settle(None, error)

    def wait(self, timeout: float | None = None) -> None:
        if not self.outcomes:
            with contextlib.suppress(Empty):
                self._news.put(self._news.get(timeout=timeout))  # another thread may wait too

    def result(self) -> Any:
        self.wait()
        value, error = self.outcome
        if error is not None:
            raise error
        return value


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

    def is_current(self) -> bool:
        return self.ident == threading.get_ident()


def _work(jobs: SimpleQueue[Any], stopped: list[bool], enlist: Callable[[], None]) -> None:
    enlist()
    while (job := jobs.get()) is not None:
        if stopped:
            job[0].cancel()
        job[0].keep(*job[1:])
        del job  # or an idle thread would keep the last batch, and its buffer, alive
    jobs.put(None)


class Crew:
    """Up to ``size`` threads that take jobs in order. They end when it is stopped or dropped."""

    def __init__(self, size: int, name: str, enlist: Callable[[], None] = lambda: None) -> None:
        self._size, self._name, self._enlist = size, name, enlist
        self._jobs: SimpleQueue[Any] = SimpleQueue()
        self._threads: list[Thread] = []
        self._creator = os.getpid()
        self._stopped: list[bool] = []
        weakref.finalize(self, self._jobs.put, None)
        _crews.add(self)

    def submit(self, job: Callable[..., Any], *args: Any) -> Promise:
        promise = Promise()
        if len(self._threads) < self._size:
            work = _work, self._jobs, self._stopped, self._enlist
            with signals_deferred:
                self._threads.append(Thread(self._name, *work))
        self._jobs.put((promise, job, *args))
        if self._stopped:
            promise.cancel()
        return promise

    def includes_this_thread(self) -> bool:
        return any(thread.is_current() for thread in self._threads)

    def stop(self, wait: bool = True) -> None:
        """Cancel the jobs that have not begun."""
        self._stopped.append(True)
        self._jobs.put(None)
        # A forked child has the object but not its threads.
        if wait and os.getpid() == self._creator:
            for thread in self._threads:
                thread.join()


_crews: weakref.WeakSet[Crew] = weakref.WeakSet()


@atexit.register
def _stop_crews() -> None:
    """A thread that is still inside torch when Python ends would abort the process."""
    for crew in list(_crews):
        crew.stop()
