"""Writing a feed's checkpoint while its rows go on changing, on this thread or on another."""

import warnings
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from rbpipe.atomic import Change
from rbpipe.checkpoint import folder
from rbpipe.checkpoint.codec import Later, pack
from rbpipe.checkpoint.unsaved import Loan
from rbpipe.iteration.feed import Feed
from rbpipe.paths import Place
from rbpipe.threads import Promise, Thread

Parts = Iterable[tuple[str, Any]]


class _Saving(Future[None]):
    """A signal handler can wait for it, though the call that it interrupted holds the lock."""

    def __init__(self, before_waiting: Callable[[], None]) -> None:
        super().__init__()
        self._before_waiting = weakref.WeakMethod(before_waiting)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        if not self.done() and (before_waiting := self._before_waiting()):
            before_waiting()
        return super().exception(timeout)

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        return super().result()


class Saves:
    """One process's saves of a feed. Each first waits for the one in the background."""

    def __init__(self, feed: Feed) -> None:
        self._feed, self._saver = feed, feed.saver
        self._background: Promise | None = None
        self._turns: weakref.WeakSet[folder.Turn] = weakref.WeakSet()

    def await_background(self) -> None:
        if (running := self._background) is not None and not running.is_settled:
            self._before_waiting()
            running.wait()

    def _before_waiting(self) -> None:
        if self._saver.is_held_here():  # by a signal handler, or by the call it interrupted
            self._saver.hold(self._saver.set_aside)

    def save(
        self, path: Place, parts: Callable[[Loan | None], Parts], earlier: Place | None, wait: bool
    ) -> Future[None] | None:
        """``parts`` is called under the lock. Without ``wait``, it returns a future."""
        self.await_background()
        saver, loan, owners = self._saver, Loan(Change(), not wait), list[str]()
        is_nested, path = saver.is_held_here(), path.absolute()  # the working folder may change

        def begin() -> Callable[[], None] | None:
            stats = self._feed.stats()
            nbytes = int(stats["bytes"] * stats["rows"] / stats["capacity"])
            self._turns.add(turn := folder.Turn(path, self._turns))
            if is_nested or not saver.can_lend():
                saver.set_aside(for_a_save=True)
                folder.save(path, parts(None), nbytes, earlier, turn)
                return None
            fixed = [(name, _as_now(value, name)) for name, value in parts(loan)]
            return lambda: folder.save(path, fixed, nbytes, earlier, turn)

        future: Future[None] | None = None if wait else _Saving(self._before_waiting)
        try:
            write = saver.hold(begin)
            if write is not None and future is not None:
                self._start(write, loan, owners, future)
                return future
            if write is not None:
                write()
            _end(loan)
        except BaseException:
            owners.append("caller")
            if owners[0] == "caller":
                _end(loan)
            raise
        if future is not None:
            future.set_result(None)
        return future

    def _start(
        self, write: Callable[[], None], loan: Loan, owners: list[str], future: Future[None]
    ) -> None:
        """The first to be listed in ``owners`` ends the loan, should the caller be interrupted."""
        done, taken_over = Promise(), Promise()

        def run() -> None:
            owners.append("thread")
            if owners[0] != "thread":
                return
            self._background = done
            taken_over.settle(None)
            try:
                write()
            except BaseException as error:
                _end(loan)
                try:
                    warnings.warn(f"A save in the background failed: {error}", stacklevel=1)
                finally:
                    done.settle(None)
                    future.set_exception(error)
            else:
                _end(loan)
                done.settle(None)
                future.set_result(None)

        future.set_running_or_notify_cancel()
        Thread("rbpipe-save", run, daemon=False).check_started()
        taken_over.wait()


def _as_now(value: Any, name: str) -> Later:
    if isinstance(value, Later):
        return value
    content = pack(value, name)
    return Later(lambda: content)


def _end(loan: Loan) -> None:
    """Only the first call counts."""
    Change([*loan.ending, (loan.ending.clear,)]).commit()
    for cleanup in loan.ending.cleanups:
        cleanup()
