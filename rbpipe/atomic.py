"""Changes that no exception can split, and a lock that no exception can leave held.

Ctrl-C and other signal handlers run between any two lines of Python, but never inside a call into
compiled code. So a change is first *prepared* in Python, which may fail at any line and touches
nothing that others can see, and then *committed* by one compiled loop over compiled steps.
"""

import threading
from collections import deque
from collections.abc import Callable
from itertools import starmap
from operator import call, setitem
from typing import Any, TypeVar

import numba

Result = TypeVar("Result")
exhaust = deque[Any](maxlen=0).extend


class Change(list[tuple[Any, ...]]):
    """The steps of one change, each a function and its arguments.

    None may run Python code, and only the first few may fail.
    """

    _closing: tuple[tuple[Any, ...], ...] = ()
    cleanups: tuple[Callable[[], None], ...] = ()

    def call(self, *step: Any) -> None:
        """Call a built-in function, given first, with the other arguments."""
        self.append(step)

    def run(self, *step: Any) -> None:
        """Call a kernel, given first, that always gets arguments of the same types."""
        if not step[0].overloads:
            step[0].compile(tuple(map(numba.typeof, step[1:])))
        self.append(step)

    def put(self, container: Any, key: Any, value: Any) -> None:
        self.append((setitem, container, key, value))

    def put_last(self, container: Any, key: Any, value: Any) -> None:
        self._closing += ((setitem, container, key, value),)

    def assign(self, owner: Any, **values: Any) -> None:
        for name, value in values.items():
            self += (id, getattr(owner, name, None)), (object.__setattr__, owner, name, value)

    def keep(self, value: Any) -> None:
        """Keep alive what a step reads by its address, or replaces: freeing can run Python."""
        self.append((id, value))

    def afterwards(self, cleanup: Callable[[], None]) -> None:
        """Call this at the end, whether or not the change was made. An interrupt may skip it."""
        self.cleanups += (cleanup,)

    def abandon(self) -> None:
        """Take none of the steps so far."""
        self.clear()
        self._closing = ()

    def commit(self) -> None:
        if self._closing:
            self += self._closing
        exhaust(starmap(call, self))


def atomically(prepare: Callable[..., Result], *args: Any) -> Result:
    """Let ``prepare(change, *args)`` list the steps, and then take all of them or none."""
    change = Change()
    try:
        result = prepare(change, *args)
        change.commit()
    finally:
        for cleanup in change.cleanups:
            cleanup()
    return result


class Lock:
    """Excludes other threads. A signal handler may enter it again on the thread that holds it."""

    def __init__(self) -> None:
        mutex: Any = threading.RLock()
        self.mutex = mutex
        self.is_held_here: Callable[[], bool] = mutex._is_owned  # noqa: SLF001

    def hold(self, action: Callable[..., Result], *args: Any) -> Result:
        # On one line, so that not even a debugger can raise between the action and the release.
        with self.mutex: return action(*args)  # fmt: skip  # noqa: E701

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def hold_within(self, seconds: float | None, action: Callable[..., Any], *args: Any) -> Any:
        """Like ``hold``, or None if the time runs out. This thread must not hold it already."""
        if seconds is None:
            return self.hold(action, *args)
        try:
            if not self.mutex.acquire(timeout=seconds):
                return None
            result = action(*args)
            self.mutex.release()
        except BaseException:
            if self.is_held_here():
                self.mutex.release()
            raise
        return result
