"""Makes a fork wait for each buffer's lock, so that the child gets a whole, unlocked copy."""

import functools
import os
import threading
import weakref
from typing import Any

_watched: weakref.WeakSet[Any] = weakref.WeakSet()
_locked: dict[int, list[Any]] = {}  # by the thread that is forking


def watch(store: Any) -> None:
    if hasattr(os, "register_at_fork"):
        _register()
    _watched.add(store)


@functools.cache
def _register() -> None:
    os.register_at_fork(
        before=_lock_all,
        after_in_parent=lambda: _unlock_all(in_child=False),
        after_in_child=lambda: _unlock_all(in_child=True),
    )


def _lock_all() -> None:
    locked = _locked[threading.get_ident()] = []
    for store in sorted(_watched, key=lambda store: store.identity):
        locked.append(store.before_fork())


def _unlock_all(in_child: bool) -> None:
    for after_fork in _locked.pop(threading.get_ident(), []):
        after_fork(in_child)
