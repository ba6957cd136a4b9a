"""The lock under which a buffer is read and changed."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from rbpipe.signals import signals_deferred

Result = TypeVar("Result")


class Lock:
    """Excludes other threads and signal handlers. The thread that holds it may enter it again."""

    def __init__(self) -> None:
        mutex: Any = threading.RLock()
        self.mutex = mutex
        self.is_held_here: Callable[[], bool] = mutex._is_owned  # noqa: SLF001

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def hold(self, action: Callable[..., Result], *args: Any) -> Result:
        with signals_deferred, self.mutex:
            return action(*args)

    def hold_within(self, seconds: float, action: Callable[..., Any], *args: Any) -> Any:
        """Like ``hold``, or None if the time runs out."""
        with signals_deferred:
            if not self.mutex.acquire(timeout=seconds):
                return None
            try:
                return action(*args)
            finally:
                self.mutex.release()
