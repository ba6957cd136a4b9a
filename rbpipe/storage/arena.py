"""Where a buffer's arrays live: this process's memory, or a file for the large ones."""

import array
import functools
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from rbpipe.kernels.counters import COUNTERS, DIRTY, SAVER
from rbpipe.lock import Lock
from rbpipe.storage.copies import Copies
from rbpipe.storage.memory import allocate, array_bytes, map_region, portable, reserve, scratch_file


class Directory:
    """One consistent set of named arrays, and the plain data that describes them.

    It is a draft until the arena publishes it, so a failed first write or load leaves no trace.
    """

    def __init__(self, arena: "Arena", meta: dict[str, Any]) -> None:
        self.arena = arena
        self.meta = meta
        self.arrays: dict[str, Any] = {}
        self.published = False

    def allocate(self, shape: tuple[int, ...], dtype: Any, bulk: bool = False) -> np.ndarray:
        """A zeroed array that has no name yet. ``bulk`` arrays may go to disk."""
        return self.arena.allocate(shape, dtype, bulk)

    def array(self, name: str, shape: tuple[int, ...], dtype: Any, bulk: bool = False) -> Any:
        """The array of that name, zeroed if it is new."""
        if name not in self.arrays:
            self.replace(**{name: self.allocate(shape, dtype, bulk)})
        return self.arrays[name]

    def replace(self, **arrays: Any) -> None:
        """Add or replace these arrays, and drop those given as None."""
        arrays = {name: own for name, own in (self.arrays | arrays).items() if own is not None}
        self.arena.relist(self, arrays)
        self.arrays = arrays

    def __getstate__(self) -> dict[str, Any]:
        arrays = {name: portable(own) for name, own in self.arrays.items()}
        return {**self.__dict__, "arrays": arrays}


class Mutation:
    """Surrounds changes that belong together, and no user's code.

    If a kill or an exception splits them, all that follows from the rows is derived afresh.
    """

    def __init__(self, arena: "Arena") -> None:
        self._arena = arena

    def __enter__(self) -> None:
        self._arena.counters[DIRTY] = 1

    def __exit__(self, error: type | None, *_: object) -> None:
        if error is not None:
            self._arena.repair()
        self._arena.counters[DIRTY] = 0


class Arena:
    """Memory that belongs to one process. Others can only have copies of it."""

    shared = False
    on_disk = False

    def __init__(self) -> None:
        self.counters: Any = array.array("q", [0] * COUNTERS)
        self.lock, self.copies = Lock(), Copies()

    def watch(self, on_publish: Callable[[Directory], None], on_crash: Callable[[], None]) -> None:
        """Call these methods when another process has published, or a change was cut short."""
        self._on_crash = weakref.WeakMethod(on_crash)

    def repair(self) -> None:
        if on_crash := self._on_crash():
            on_crash()

    def allocate(self, shape: tuple[int, ...], dtype: Any, bulk: bool = False) -> np.ndarray:
        return allocate(shape, dtype)

    def publisher(self, directory: Directory) -> Callable[[], None]:
        """A call that cannot fail, and makes this draft as it is now the arena's directory."""
        return functools.partial(setattr, directory, "published", True)

    def relist(self, directory: Directory, arrays: dict[str, Any]) -> None:
        """The directory is about to have these arrays."""

    def discard(self, directory: Directory) -> None:
        """Release a draft that was not published, even while a traceback still refers to it."""
        if not directory.published:
            directory.arrays.clear()

    def before_fork(self) -> None:
        self.lock.mutex.acquire()  # the child must not begin in the middle of another's write
        self.copies.expect(by_fork=True)

    def after_fork(self, in_child: bool) -> None:
        if in_child:
            self.copies = self.copies.in_child()
            self.lock.check = self.copies.check
        self.lock.mutex.release()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_on_crash": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.lock.check = self.copies.check if self.copies.is_copy else None
        self.counters[SAVER] = 0


class DiskArena(Arena):
    """Rows in a scratch file, the rest in memory."""

    on_disk = True

    def __init__(self, folder: Path | None) -> None:
        super().__init__()
        self.folder = folder

    def allocate(self, shape: tuple[int, ...], dtype: Any, bulk: bool = False) -> np.ndarray:
        if not bulk:
            return super().allocate(shape, dtype)
        file = scratch_file(self.folder)
        try:
            mend = "Lower max_size, free some space, or set scratch_dir to a larger disk."
            reserve(file, self.folder, 0, array_bytes(shape, dtype), mend)
        except OSError:
            file.close()
            raise
        return map_region(file, 0, shape, dtype)
