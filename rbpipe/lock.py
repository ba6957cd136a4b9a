"""The lock under which a buffer is read and changed. It keeps out threads and signal handlers.

Python runs handlers on the main thread, between any two lines. Blocking a signal does not stop
that, since another thread then receives it. So each handler is swapped for one that takes a note.
"""

import contextlib
import os
import signal
import threading
from _signal import getsignal  # those in `signal` take ten times as long, to convert to enums
from _signal import signal as set_handler
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import starmap
from operator import call
from threading import get_ident
from types import FrameType
from typing import Any, Protocol, TypeAlias

Handler: TypeAlias = Callable[[int, FrameType | None], object]

# Those that stop, preempt or time a job. Looking at all would add a tenth to a small call.
_NAMES = "INT TERM HUP QUIT BREAK USR1 USR2 ALRM VTALRM PROF XCPU CHLD"
_SIGNALS = [int(n) for name in _NAMES.split() if (n := getattr(signal, f"SIG{name}", None))]
_A_MOMENT = 1e-3  # or a busy writer could keep an event loop out for ever


class _StandIn(partial[None]):
    """Its one argument is the handler that it stands for."""


class _Deferral:
    """The handlers run when the outermost block ends. A second Ctrl-C is let through at once."""

    def __init__(self) -> None:
        self._main_thread, self._depth = threading.main_thread().ident, 0
        self._swapped: list[tuple[int, _StandIn]] = []
        self._noted: dict[int, tuple[Handler, FrameType | None]] = {}

    def __enter__(self) -> None:
        if get_ident() != self._main_thread:
            return
        if not self._depth:
            swapped = []
            for number in _SIGNALS:
                if callable(handler := getsignal(number)):
                    stand_in = handler if type(handler) is _StandIn else _StandIn(_note, handler)
                    set_handler(number, stand_in)
                    swapped.append((number, stand_in))
            self._swapped = swapped
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        if get_ident() != self._main_thread:
            return
        if self._depth > 1:
            self._depth -= 1
            return
        # From here on a handler can raise. A stand-in that it leaves behind passes signals on.
        swapped, self._swapped = self._swapped, []
        try:
            self._depth = 0
            for number, stand_in in swapped:
                if getsignal(number) is stand_in:
                    set_handler(number, stand_in.args[0])
        finally:
            if self._noted:
                self._run_noted()

    def note(self, handler: Handler, number: int, frame: FrameType | None) -> None:
        if self._depth and not (number == signal.SIGINT and number in self._noted):
            self._noted[number] = handler, frame
        else:
            self._noted.pop(number, None)
            handler(number, frame)

    def _run_noted(self) -> None:
        """They are called, since raising a signal again would wake an asyncio loop twice."""
        if self._noted:
            number = next(iter(self._noted))
            handler, frame = self._noted.pop(number)
            try:
                handler(number, frame)
            finally:
                self._run_noted()

    def allow_interrupt(self) -> None:
        """For long work that may fail here: raise if Python's own Ctrl-C handler is waiting to."""
        handler, _ = self._noted.get(signal.SIGINT, (None, None))
        if handler is signal.default_int_handler and get_ident() == self._main_thread:
            del self._noted[signal.SIGINT]
            raise KeyboardInterrupt

    def after_fork(self) -> None:
        """The thread that forked is the child's main one."""
        self._noted.clear()
        if get_ident() != self._main_thread:
            self._main_thread, self._depth = get_ident(), 0


signals_deferred = _Deferral()
_note, _defer, _resume = (
    signals_deferred.note,
    signals_deferred.__enter__,
    signals_deferred.__exit__,
)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=signals_deferred.after_fork)


class Lock:
    """The thread that holds it may enter it again. Signals are deferred until it is released."""

    check: Callable[[], None] | None = None  # called after each block, which it can fail

    def __init__(self) -> None:
        mutex: Any = threading.RLock()
        self.mutex, self._take, self._give = mutex, (mutex.acquire,), (mutex.release,)
        self.is_held_here: Callable[[], bool] = mutex._is_owned  # noqa: SLF001

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def acquire(self, blocking: bool = True) -> bool:
        _defer()
        try:
            if self.mutex.acquire() if blocking else self.mutex.acquire(timeout=_A_MOMENT):
                return True
        except BaseException:  # a second Ctrl-C
            _resume()
            raise
        _resume()
        return False

    def release(self) -> None:
        self.mutex.release()
        _resume()

    __enter__ = acquire

    def __exit__(self, *_: object) -> None:
        self.release()
        if self.check is not None:
            self.check()

    @contextlib.contextmanager
    def unchecked(self) -> Iterator[None]:
        self.acquire()
        try:
            yield
        finally:
            self.release()

    def attempt(self, action: Callable[[], Any]) -> Any:
        """Call it under the lock; or return None, if another thread or process keeps that."""
        if not self.acquire(blocking=False):
            return None
        try:
            return action()
        finally:
            self.release()

    def call_all(self, calls: Iterable[tuple[Any, ...]]) -> bool:
        """``all(kernel(*args) for kernel, *args in calls)`` under the lock, for compiled kernels.

        No Python runs in between, and so no handler. That saves deferring them.
        """
        try:
            _, is_done, _ = starmap(call, (self._take, (all, starmap(call, calls)), self._give))
        except Exception:
            if self.is_held_here():
                self.mutex.release()
            raise
        return is_done


class HasLock(Protocol):
    identity: int  # locks are taken in this order, in every process

    @property
    def lock(self) -> Lock: ...


class Locks(Lock):
    """Those of several owners as one. An owner may get another lock while nobody holds this."""

    def __init__(self, owners: Iterable[HasLock]) -> None:
        self._owners = sorted(owners, key=lambda owner: owner.identity)
        self._held: list[list[Lock]] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Locks, (self._owners,)

    def is_held_here(self) -> bool:
        for owner in self._owners:  # noqa: SIM110  # half the time of any()
            if owner.lock.is_held_here():
                return True
        return False

    def acquire(self, blocking: bool = True) -> bool:
        locks: list[Lock] = []
        try:
            for owner in self._owners:
                if not (lock := owner.lock).acquire(blocking):
                    return False
                locks.append(lock)
            self._held.append(locks)
            locks = []
            return True
        finally:
            _release(locks)

    __enter__ = acquire

    def release(self) -> None:
        _release(self._held.pop())

    def __exit__(self, *_: object) -> None:
        _release(locks := self._held.pop())
        for lock in locks:
            if lock.check is not None:
                lock.check()


def _release(locks: list[Lock]) -> None:
    """Only the last can raise, since handlers run then."""
    for lock in reversed(locks):
        lock.release()
