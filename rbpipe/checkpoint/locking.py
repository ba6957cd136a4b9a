"""The lock that keeps a save from deleting parts that another save or a load is using."""

import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from rbpipe.atomic import Change, Lock, Result, atomically
from rbpipe.paths import Place
from rbpipe.system import HAS_FILE_LOCKS, locked_file

if HAS_FILE_LOCKS:
    import fcntl


class Visit(NamedTuple):
    """One thread's use of a folder. A signal handler that interrupts it shares its lock."""

    descriptor: int | None
    writing: bool
    spared: set[str]  # what such a handler has saved, which the interrupted save must not delete


_visits: dict[tuple[object, ...], Visit] = {}
_turns: dict[tuple[object, ...], Lock] = {}


def locked(folder: Place, writing: bool, action: Callable[[Visit, bool], Result]) -> Result:
    """Call ``action(visit, interrupting)`` with the folder locked.

    A lock on the folder itself lets loads run side by side, and needs no right to write. A URL has
    none, and there only this process's threads are kept apart.
    """
    key = os.getpid(), folder.resolve()
    if (visit := _visits.get((*key, threading.get_ident()))) is not None:
        _lock(visit)
        return action(visit, True)
    if HAS_FILE_LOCKS and isinstance(folder, Path):
        return _visit(key, folder, writing, action)
    if isinstance(folder, Path) and writing:
        action = _under_lock_file(folder / "rbpipe.lock", action)
    return _turns.setdefault(key, Lock()).hold(_visit, key, None, writing, action)


def _under_lock_file(
    path: Path, action: Callable[[Visit, bool], Result]
) -> Callable[[Visit, bool], Result]:
    def with_lock(visit: Visit, interrupting: bool) -> Result:
        with locked_file(path):
            return action(visit, interrupting)

    return with_lock


def _visit(
    key: tuple[object, ...],
    to_lock: Path | None,
    writing: bool,
    action: Callable[[Visit, bool], Result],
) -> Result:
    key = (*key, threading.get_ident())
    try:
        visit = _visits[key] = Visit(
            os.open(to_lock, os.O_RDONLY) if to_lock else None, writing, set()
        )
        _lock(visit)
        result = action(visit, False)
        atomically(_leave, key)
    except BaseException:
        atomically(_leave, key)
        raise
    return result


def _lock(visit: Visit) -> None:
    if visit.descriptor is not None:
        _flock(visit.descriptor, fcntl.LOCK_EX if visit.writing else fcntl.LOCK_SH)


def _flock(descriptor: int, mode: int) -> None:
    try:
        fcntl.flock(descriptor, mode)
    except OSError as error:  # some cluster file systems have no locks
        if error.errno is None:  # but this one is a signal handler's, such as a TimeoutError
            raise


def _leave(change: Change, key: tuple[object, ...]) -> None:
    if key in _visits:
        change.call(_visits.pop, key)
        if (descriptor := _visits[key].descriptor) is not None:
            _flock(descriptor, fcntl.LOCK_UN)  # a child forked meanwhile would otherwise keep it
            change.call(os.close, descriptor)
