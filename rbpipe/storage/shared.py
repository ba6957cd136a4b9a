"""An arena that several processes use at once, and that survives the death of any of them."""

import contextlib
import errno
import fcntl
import json
import mmap
import os
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np

from rbpipe.storage.arena import (
    Arena,
    Directory,
    FileHandle,
    array_bytes,
    map_region,
    reserve,
    scratch_file,
)
from rbpipe.storage.counters import COUNTERS, DIRTY, LISTING

SHARED_MEMORY = Path("/dev/shm")
_SPINS = 40
_locks: "weakref.WeakValueDictionary[tuple[int, int], _ProcessLock]" = weakref.WeakValueDictionary()


class _ProcessLock:
    """Excludes threads and processes. The kernel releases it when its holder dies.

    A POSIX record lock belongs to the process and is dropped when *any* descriptor of its file is
    closed. So the file serves nothing else, and a process has one object for it.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.threads = threading.RLock()
        self.depth = 0

    @classmethod
    def of(cls, file: IO[bytes]) -> "_ProcessLock":
        status = os.fstat(file.fileno())
        lock = _locks.setdefault((status.st_dev, status.st_ino), cls(file))
        if lock.file is not file:
            with lock.threads:
                file.close()
        return lock

    def __reduce__(self) -> tuple[Any, ...]:
        return _ProcessLock.of, (FileHandle(self.file),)

    def acquire(self) -> None:
        self.threads.acquire()
        self.depth += 1
        try:
            if self.depth == 1:
                self._lock_file()
        except BaseException:
            self.release()
            raise

    def _lock_file(self) -> None:
        descriptor, spins = self.file.fileno(), _SPINS
        while True:
            try:  # the lock is held for microseconds, far less than it takes to sleep and wake
                fcntl.lockf(descriptor, fcntl.LOCK_EX | (fcntl.LOCK_NB if spins > 0 else 0))
                return
            except BlockingIOError:
                spins -= 1
            except OSError as error:
                # The kernel knows processes, not threads, and so sees deadlocks that are none.
                if error.errno != errno.EDEADLK:
                    raise
                time.sleep(0.001)

    def release(self) -> None:
        try:
            self.depth -= 1
            if not self.depth:
                fcntl.lockf(self.file.fileno(), fcntl.LOCK_UN)
        finally:
            self.threads.release()


class SharedArena(Arena):
    """Every array in one nameless file: the counters first, then regions in order of creation.

    The arena is its own ``lock``. Taking it also catches up with the other processes, through
    ``on_publish`` if one of them switched the directory and ``on_crash`` if one died mid-change.
    """

    shared = True

    def __init__(self, folder: Path | None, on_disk: bool) -> None:
        self.folder, self.on_disk = folder, on_disk
        self._file = scratch_file(folder)
        self._mutex = _ProcessLock.of(scratch_file(folder))
        self._append(COUNTERS * 8)
        self._open()

    def _open(self) -> None:
        self.counters = memoryview(mmap.mmap(self._file.fileno(), COUNTERS * 8)).cast("q")
        self._listing_at = 0
        self._regions: list[tuple[int, int]] = []
        self._beacons, self._original = {}, None

    def watch(self, on_publish: Callable[[Directory], None], on_crash: Callable[[], None]) -> None:
        self._on_publish = weakref.WeakMethod(on_publish)
        self._on_crash = weakref.WeakMethod(on_crash)

    @property
    def lock(self) -> Any:
        return self

    def __enter__(self) -> None:
        self._mutex.acquire()
        counters = self.counters
        if (counters[LISTING] != self._listing_at or counters[DIRTY]) and self._mutex.depth == 1:
            try:
                self._catch_up()
            except BaseException:
                self._mutex.release()
                raise

    def __exit__(self, *_: object) -> None:
        self._mutex.release()

    def _catch_up(self) -> None:
        at = self.counters[LISTING]
        if at != self._listing_at and (on_publish := self._on_publish()):
            size = int.from_bytes(os.pread(self._file.fileno(), 8, at), "little")
            listing = json.loads(os.pread(self._file.fileno(), size, at + 8))
            directory = Directory(self, listing["meta"])
            for name, (offset, shape, dtype) in listing["arrays"].items():
                directory.arrays[name] = map_region(self._file, offset, tuple(shape), dtype)
            directory.published = True
            on_publish(directory)
            self._listing_at, self._regions = at, _regions_of(directory)
        if self.counters[DIRTY] and (on_crash := self._on_crash()):
            on_crash()

    def _append(self, size: int) -> int:
        end = os.fstat(self._file.fileno()).st_size
        offset = end + -end % mmap.ALLOCATIONGRANULARITY
        mend = (
            "Lower max_size, free some space, or set scratch_dir to a larger disk."
            if self.on_disk
            else "Lower max_size, enlarge it (for Docker, --shm-size), or use "
            "LazyMemmapStorage(shared=True)."
        )
        reserve(self._file, self.folder, offset, size, mend)
        return offset

    def allocate(self, shape: tuple[int, ...], dtype: Any, bulk: bool = False) -> np.ndarray:
        return map_region(self._file, self._append(array_bytes(shape, dtype)), shape, dtype)

    def publish(self, directory: Directory) -> None:
        arrays = {
            name: (a.base.offset, a.shape, a.dtype.str) for name, a in directory.arrays.items()
        }
        listing = json.dumps({"meta": directory.meta, "arrays": arrays}).encode()
        at = self._append(8 + len(listing))
        os.pwrite(self._file.fileno(), len(listing).to_bytes(8, "little") + listing, at)
        self.counters[LISTING] = self._listing_at = at
        directory.published = True
        before, self._regions = self._regions, _regions_of(directory)
        self._release([region for region in before if region not in self._regions])

    def discard(self, directory: Directory) -> None:
        self._release(_regions_of(directory))
        super().discard(directory)

    def _release(self, regions: list[tuple[int, int]]) -> None:
        for offset, size in regions:
            # A file system that cannot punch holes keeps the blocks until the buffer goes.
            with (
                contextlib.suppress(OSError),
                mmap.mmap(self._file.fileno(), size, offset=offset) as region,
            ):
                region.madvise(mmap.MADV_REMOVE)

    def before_fork(self) -> None:
        self._mutex.threads.acquire()

    def after_fork(self, in_child: bool) -> None:
        self._mutex.threads.release()

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: self.__dict__[name] for name in ("folder", "on_disk", "_mutex")}
        return {**kept, "_file": FileHandle(self._file)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._open()


def _regions_of(directory: Directory) -> list[tuple[int, int]]:
    return [(array.base.offset, len(array.base)) for array in directory.arrays.values()]
