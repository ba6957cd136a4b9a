"""Progress bars that cannot stop the work that they show."""

import contextlib
import weakref
from typing import Any, ClassVar

from tqdm.auto import tqdm


class _NoLock(contextlib.nullcontext[None]):
    def acquire(self, *_: Any, **__: Any) -> bool:
        return True

    def release(self) -> None:
        pass


class Bar(tqdm):
    """tqdm's own lock is shared with forked processes, and one that is killed keeps it for good."""

    _lock = _NoLock()
    _instances: ClassVar[weakref.WeakSet[Any]] = weakref.WeakSet()
    monitor_interval = 0

    def display(self, *args: Any, **options: Any) -> None:
        # A signal handler cannot write to a stream while the code that it interrupted does.
        with contextlib.suppress(RuntimeError):
            super().display(*args, **options)
