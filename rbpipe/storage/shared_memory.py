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

from rbpipe.kernels.counters import COUNTERS, DIRTY, LISTING
from rbpipe.lock import Lock
from rbpipe.storage.arena import Arena, Directory
from rbpipe.storage.copies import Copies
from rbpipe.storage.memory import (
    FileHandle,
    array_bytes,
    check_memory,
    map_region,
    reserve,
    scratch_file,
)
from rbpipe.system import HAS_FILE_LOCKS, advise, shared_memory_folder

if HAS_FILE_LOCKS:
    import fcntl

_SPINS = 40
_files: "weakref.WeakValueDictionary[tuple[int, int], _LockFile]" = weakref.WeakValueDictionary()


class _LockFile:
    """Excludes other processes. The kernel releases it when its holder dies.

    A POSIX record lock belongs to the process and is dropped when *any* descriptor of its file is
    closed. So the file serves nothing else, and a process has one object for it.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.among_threads, self._depth = file, Lock(), 0

    @classmethod
    def of(cls, file: IO[bytes]) -> "_LockFile":
        status = os.fstat(file.fileno())
        known = _files.setdefault((status.st_dev, status.st_ino), cls(file))
        if known.file is not file:
            with known.among_threads:
                file.close()
        return known

    def __reduce__(self) -> tuple[Any, ...]:
        return _LockFile.of, (FileHandle(self.file),)

    def lock(self, blocking: bool) -> bool:
        """Follow it with ``unlock``, whatever comes of it."""
        self._depth += 1
        spins = _SPINS
        while self._depth == 1:
            try:  # the lock is held for microseconds, far less than it takes to sleep and wake
                fcntl.lockf(self.file, fcntl.LOCK_EX | (fcntl.LOCK_NB if spins else 0))
                break
            except BlockingIOError:
                if not (spins := spins - 1) and not blocking:
                    return False
            except OSError as error:
                # The kernel knows processes, not threads, and so sees deadlocks that are none.
                if error.errno != errno.EDEADLK:
                    raise
                time.sleep(0.001)
        return True

    def unlock(self) -> None:
        self._depth -= 1
        if not self._depth:
            fcntl.lockf(self.file, fcntl.LOCK_UN)


class _ProcessLock(Lock):
    """Taking it also catches up with the other processes."""

    def __init__(self, file: _LockFile, catch_up: Callable[[], None]) -> None:
        self.file, self._catch_up = file, weakref.WeakMethod(catch_up)
        self.mutex, self.is_held_here = file.among_threads.mutex, file.among_threads.is_held_here

    def acquire(self, blocking: bool = True) -> bool:
        if not Lock.acquire(self, blocking):
            return False
        is_held = False
        try:
            if self.file.lock(blocking):
                if catch_up := self._catch_up():
                    catch_up()
                is_held = True
            return is_held
        finally:
            if not is_held:
                self.release()

    __enter__ = acquire

    def release(self) -> None:
        self.file.unlock()
        Lock.release(self)


class _Region(NamedTuple):
    offset: int
    size: int


class SharedArena(Arena):
    """Every array in one nameless file: the counters first, then regions in order of creation."""

    shared = True

    def __init__(self, folder: Path | None, on_disk: bool) -> None:
        if not HAS_FILE_LOCKS:
            raise ValueError("shared=True needs Linux or macOS. Write from threads, or use Ray.")
        self.folder, self.on_disk, self._file = folder, on_disk, scratch_file(folder)
        # Not beside the rows, whose file system may have no locks.
        self._lock_file = _LockFile.of(scratch_file(shared_memory_folder()))
        self._append(COUNTERS * 8)
        self._open()

    def _open(self) -> None:
        self.counters = memoryview(mmap.mmap(self._file.fileno(), COUNTERS * 8)).cast("q")
        self.lock, self.copies = _ProcessLock(self._lock_file, self._catch_up), Copies()
        self._listing_at = 0
        self._regions: list[_Region] = []  # of the published directory, and of its listing

    def watch(self, on_publish: Callable[[Directory], None], on_crash: Callable[[], None]) -> None:
        super().watch(on_publish, on_crash)
        self._on_publish = weakref.WeakMethod(on_publish)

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
            self._regions = [_Region(at, 8 + size), *_regions_of(directory.arrays)]
            self._listing_at = at
        if self.counters[DIRTY]:
            self.repair()
            self.counters[DIRTY] = 0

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
        self.lock.mutex.acquire()

    def after_fork(self, in_child: bool) -> None:
        self.lock.mutex.release()

    def __getstate__(self) -> dict[str, Any]:
        kept = {name: vars(self)[name] for name in ("folder", "on_disk", "_lock_file")}
        return {**kept, "_file": FileHandle(self._file)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._open()


def _regions_of(arrays: dict[str, Any]) -> list[_Region]:
    return [_Region(array.base.offset, len(array.base)) for array in arrays.values()]
