"""The lock that keeps a save from deleting parts that another save or a load is using."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from rbpipe.lock import signals_deferred
from rbpipe.paths import Place
from rbpipe.system import HAS_FILE_LOCKS, if_offered, locked_file

if HAS_FILE_LOCKS:
    import fcntl

_descriptors: set[int] = set()
_mutexes: dict[Place, threading.RLock] = {}


def _forget_in_child() -> None:
    """A child that kept a descriptor would keep its lock, even once its parent was killed."""
    while _descriptors:
        os.close(_descriptors.pop())
    _mutexes.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)


@contextlib.contextmanager
def locked(folder: Place, writing: bool) -> Iterator[None]:
    """A lock on the folder itself lets loads run side by side, and needs no right to write.

    A URL has none, and there only this process's threads are kept apart. Signal handlers wait, as
    one that saved here would wait for ever for the call that it interrupted.
    """
    with signals_deferred, contextlib.ExitStack() as held:
        if HAS_FILE_LOCKS and isinstance(folder, Path):
            _descriptors.add(descriptor := os.open(folder, os.O_RDONLY))
            held.callback(_close, descriptor)
            with contextlib.suppress(OSError):  # some cluster file systems have no locks
                fcntl.flock(descriptor, fcntl.LOCK_EX if writing else fcntl.LOCK_SH)
        else:
            held.enter_context(_mutexes.setdefault(folder.resolve(), threading.RLock()))
            if isinstance(folder, Path) and writing:
                held.enter_context(locked_file(folder / "rbpipe.lock"))
        yield


def _close(descriptor: int) -> None:
    if descriptor in _descriptors:
        _descriptors.remove(descriptor)
        with if_offered():
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child may have been forked just now
        os.close(descriptor)
