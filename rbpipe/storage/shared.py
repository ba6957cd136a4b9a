"""An arena that several processes use at once, and that survives the death of any of them."""

import errno
import json
import mmap
import os
import shutil
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from rbpipe.lock import Lock, Result
from rbpipe.signals import signals_deferred
from rbpipe.storage.arena import (
    Arena,
    Directory,
    FileHandle,
    array_bytes,
    check_memory,
    map_region,
    reserve,
    scratch_file,
)
from rbpipe.storage.counters import COUNTERS, DIRTY, LISTING
from rbpipe.system import HAS_FILE_LOCKS, advise, shared_memory_folder

if HAS_FILE_LOCKS:
    import fcntl

_SPINS = 40
_locks: "weakref.WeakValueDictionary[tuple[int, int], _ProcessLock]" = weakref.WeakValueDictionary()


class _ProcessLock(Lock):
    """Excludes threads and processes. The kernel releases it when its holder dies.

    A POSIX record lock belongs to the process and is dropped when *any* descriptor of its file is
    closed. So the file serves nothing else, and a process has one object for it.
    """

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__()
        self.file, self._descriptor = file, file.fileno()
        self._entered = False

    @classmethod
    def of(cls, file: IO[bytes]) -> "_ProcessLock":
        status = os.fstat(file.fileno())
        lock = _locks.setdefault((status.st_dev, status.st_ino), cls(file))
        if lock.file is not file:
            Lock.hold(lock, file.close)
        return lock

    def __reduce__(self) -> tuple[Any, ...]:
        return _ProcessLock.of, (FileHandle(self.file),)

    def hold(self, action: Callable[..., Result], *args: Any) -> Result:
        with signals_deferred, self.mutex:
            return self._hold_file(action, args)

    def hold_within(self, seconds: float, action: Callable[..., Any], *args: Any) -> Any:
        return super().hold_within(seconds, self._hold_file, action, args, seconds)

    def _hold_file(
        self, action: Callable[..., Result], args: tuple[Any, ...], seconds: float | None = None
    ) -> Any:
        if self._entered:
            return action(*args)
        try:
            self._entered = True
            return action(*args) if self._lock_file(seconds) else None
        finally:
            self._entered = False
            fcntl.lockf(self._descriptor, fcntl.LOCK_UN)

    def _lock_file(self, seconds: float | None = None) -> bool:
        spins, deadline = _SPINS, seconds and time.monotonic() + seconds
        while True:
            try:  # the lock is held for microseconds, far less than it takes to sleep and wake
                blocks = spins <= 0 and seconds is None
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | (0 if blocks else fcntl.LOCK_NB))
                return True
            except BlockingIOError:
                spins -= 1
                if spins <= 0 and deadline is not None:
                    if time.monotonic() >= deadline:
                        return False
                    time.sleep(0)
            except OSError as error:
                # The kernel knows processes, not threads, and so sees deadlocks that are none.
                if error.errno != errno.EDEADLK:
                    raise
                time.sleep(0.001)


class _Region(NamedTuple):
    offset: int
    size: int


class SharedArena(Arena):
    """Every array in one nameless file: the counters first, then regions in order of creation.

    The arena is its own ``lock``. Taking it also catches up with the other processes, through
    ``on_publish`` if one of them switched the directory and ``on_crash`` if one died mid-change.
    """

    shared = True

    def __init__(self, folder: Path | None, on_disk: bool) -> None:
        if not HAS_FILE_LOCKS:
            raise ValueError("shared=True needs Linux or macOS. Write from threads, or use Ray.")
        self.folder, self.on_disk = folder, on_disk
        self._file, self._saves_file = (
            scratch_file(folder),
            scratch_file(folder if on_disk else None),
        )
        # Not beside the rows, whose file system may have no locks.
        self._lock = _ProcessLock.of(scratch_file(shared_memory_folder()))
        self._append(COUNTERS * 8)
        self._open()

    def _open(self) -> None:
        self.counters = memoryview(mmap.mmap(self._file.fileno(), COUNTERS * 8)).cast("q")
        self.mutex, self.is_held_here = self._lock.mutex, self._lock.is_held_here
        self._listing_at = 0
        self._regions: list[_Region] = []  # of the published directory, and of its listing
        self._beacons, self._original = {}, None

    def watch(self, on_publish: Callable[[Directory], None], on_crash: Callable[[], None]) -> None:
        self._on_publish = weakref.WeakMethod(on_publish)
        self._on_crash = weakref.WeakMethod(on_crash)

    @property
    def lock(self) -> Any:
        return self

    def hold(self, action: Callable[..., Result], *args: Any) -> Result:
        return self._lock.hold(self._caught_up, action, args)

    def hold_within(self, seconds: float, action: Callable[[], Any]) -> Any:
        return self._lock.hold_within(seconds, self._caught_up, action, ())

    def file_for_saves(self) -> IO[bytes]:
        return self._saves_file

    def _caught_up(self, action: Callable[..., Result], args: tuple[Any, ...]) -> Result:
        at = self.counters[LISTING]
        if at != self._listing_at and (on_publish := self._on_publish()):
            size = int.from_bytes(os.pread(self._file.fileno(), 8, at), "little")
            listing = json.loads(os.pread(self._file.fileno(), size, at + 8))
            directory = Directory(self, listing["meta"])
            for name, (offset, shape, dtype) in listing["arrays"].items():
                directory.arrays[name] = map_region(self._file, offset, tuple(shape), dtype)
            directory.published = True
            on_publish(directory)
            self._regions = [_Region(at, 8 + size), *_regions_of(directory.arrays)]
            self._listing_at = at
        if self.counters[DIRTY] and (on_crash := self._on_crash()):
            on_crash()
            self.counters[DIRTY] = 0
        return action(*args)

    def _append(self, size: int) -> int:
        end = os.fstat(self._file.fileno()).st_size
        offset = end + -end % mmap.ALLOCATIONGRANULARITY
        mend = (
            "Lower max_size, free some space, or set scratch_dir to a larger disk."
            if self.on_disk
            else "Lower max_size, enlarge it (for Docker, --shm-size), or use "
            "LazyMemmapStorage(shared=True)."
        )
        if not self.on_disk and self.folder and size <= shutil.disk_usage(self.folder).free:
            check_memory(size)  # a cgroup counts shared memory too
        reserve(self._file, self.folder, offset, size, mend)
        return offset

    def allocate(self, shape: tuple[int, ...], dtype: Any, bulk: bool = False) -> np.ndarray:
        return map_region(self._file, self._append(array_bytes(shape, dtype)), shape, dtype)

    def publisher(self, directory: Directory) -> Callable[[], None]:
        regions = self._list(directory.meta, directory.arrays)

        def publish() -> None:
            directory.published = True
            self._switch_to(regions)

        return publish

    def relist(self, directory: Directory, arrays: dict[str, Any]) -> None:
        if directory.published:
            self._switch_to(self._list(directory.meta, arrays))
        else:
            self._release(_regions_of(directory.arrays), _regions_of(arrays))

    def _list(self, meta: dict[str, Any], arrays: dict[str, Any]) -> list[_Region]:
        """Describe the arrays in the file. Returns the regions of that listing, and of them."""
        places = {name: (a.base.offset, a.shape, a.dtype.str) for name, a in arrays.items()}
        listing = json.dumps({"meta": meta, "arrays": places}).encode()
        at = self._append(8 + len(listing))
        os.pwrite(self._file.fileno(), len(listing).to_bytes(8, "little") + listing, at)
        return [_Region(at, 8 + len(listing)), *_regions_of(arrays)]

    def _switch_to(self, regions: list[_Region]) -> None:
        before, self._regions = self._regions, regions
        self.counters[LISTING] = self._listing_at = regions[0].offset
        self._release(before, regions)

    def discard(self, directory: Directory) -> None:
        if not directory.published:
            self._release(_regions_of(directory.arrays), [])
        super().discard(directory)

    def _release(self, regions: list[_Region], in_use: list[_Region]) -> None:
        for offset, size in set(regions).difference(in_use):
            # A file system that cannot punch holes keeps the blocks until the buffer goes.
            with mmap.mmap(self._file.fileno(), size, offset=offset) as region:
                advise(region, "MADV_REMOVE")

    def before_fork(self) -> None:
        self.mutex.acquire()

    def after_fork(self, in_child: bool) -> None:
        self.mutex.release()

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: self.__dict__[name] for name in ("folder", "on_disk", "_lock")}
        return {
            **kept,
            "_file": FileHandle(self._file),
            "_saves_file": FileHandle(self._saves_file),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._open()


def _regions_of(arrays: dict[str, Any]) -> list[_Region]:
    return [_Region(array.base.offset, len(array.base)) for array in arrays.values()]
