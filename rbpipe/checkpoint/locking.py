"""The lock that keeps a save from deleting parts that another save or a load is using."""

import fcntl
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from rbpipe.atomic import Change, Result, atomically


class Visit(NamedTuple):
    """One thread's use of a folder. A signal handler that interrupts it shares its lock."""

    descriptor: int
    mode: int
    spared: set[str]  # what such a handler has saved, which the interrupted save must not delete


_visits: dict[tuple[int, ...], Visit] = {}


def locked(folder: Path, writing: bool, action: Callable[[Visit, bool], Result]) -> Result:
    """Call ``action(visit, interrupting)`` with the folder locked."""
    status = folder.stat()
    key = os.getpid(), threading.get_ident(), status.st_dev, status.st_ino
    if key in _visits:
        _lock(_visits[key].descriptor, _visits[key].mode)
        return action(_visits[key], True)
    mode = fcntl.LOCK_EX if writing else fcntl.LOCK_SH
    try:
        visit = _visits[key] = Visit(os.open(folder, os.O_RDONLY | os.O_DIRECTORY), mode, set())
        _lock(visit.descriptor, mode)
        result = action(visit, False)
        atomically(_leave, key)
    except BaseException:
        atomically(_leave, key)
        raise
    return result


def _lock(descriptor: int, mode: int) -> None:
    try:
        fcntl.flock(descriptor, mode)
    except OSError as error:  # some cluster file systems have no locks
        if error.errno is None:  # but this one is a signal handler's, such as a TimeoutError
            raise


def _leave(change: Change, key: tuple[int, ...]) -> None:
    if key in _visits:
        descriptor = _visits[key].descriptor
        _lock(descriptor, fcntl.LOCK_UN)  # a child forked meanwhile would otherwise keep it
        change.call(_visits.pop, key)
        change.call(os.close, descriptor)
