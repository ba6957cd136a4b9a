"""Where a buffer's arrays live: this process's memory, or a file for the large ones."""

import errno
import functools
import math
import mmap
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Callable
from multiprocessing import context, reduction
from pathlib import Path
from typing import IO, Any

import numpy as np
import psutil
import torch

from rbpipe.arguments import spell_bytes
from rbpipe.lock import Lock
from rbpipe.storage.counters import COUNTERS, ROW_VERSION, VERSION
from rbpipe.system import advise, claim_blocks, free_memory

_HUGE_PAGE = 2 << 20
_WORTH_A_CHECK = 64 << 20
_large_arrays: weakref.WeakSet[Any] = weakref.WeakSet()


class FileRegion(mmap.mmap):
    """A mapping that remembers its place, so that another process can map it too."""

    file: IO[bytes]
    offset: int


def map_region(file: IO[bytes], offset: int, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    region = FileRegion(file.fileno(), array_bytes(shape, dtype), offset=offset)
    region.file, region.offset = file, offset
    return np.ndarray(shape, dtype, region)


def map_file(path: Any, mode: Any, shape: tuple[int, ...] | None) -> np.ndarray:
    return np.asarray(np.memmap(path, np.uint8, mode, shape=shape))


def array_bytes(shape: tuple[int, ...], dtype: Any) -> int:
    return max(math.prod(shape) * np.dtype(dtype).itemsize, 1)


def scratch_file(folder: Path | None) -> IO[bytes]:
    """A file with no name: it cannot clash with another, and no crash can leave it behind."""
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryFile(dir=folder, buffering=0)


def reserve(file: IO[bytes], folder: Path | None, offset: int, size: int, mend: str) -> None:
    where = folder or tempfile.gettempdir()
    free = shutil.disk_usage(where).free
    try:
        if size > free:
            raise OSError(errno.ENOSPC, f"{spell_bytes(free)} is free")
        claim_blocks(file, offset, size)
    except OSError as error:
        file.truncate(offset)
        message = f"The storage needs {spell_bytes(size)} in {where}: {error.strerror}. {mend}"
        raise OSError(error.errno, message) from None


class FileHandle:
    """Pickles as an open file of the receiving process."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (reduction.DupFd(self.file.fileno()),)


def _reopen(duplicate: Any) -> IO[bytes]:
    return open(duplicate.detach(), "r+b", buffering=0)


class _Call:
    """Pickles as the result of a call."""

    def __init__(self, function: Any, *args: Any) -> None:
        self.call = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self.call


def zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = array_bytes(shape, dtype)
    if size < _HUGE_PAGE:
        return np.zeros(shape, dtype)
    memory = mmap.mmap(-1, size + -size % _HUGE_PAGE, access=mmap.ACCESS_COPY)
    advise(memory, "MADV_HUGEPAGE")  # random reads otherwise miss the TLB on every row
    return np.ndarray(shape, dtype, memory)


def check_memory(size: int) -> None:
    """The system gives an array its memory only as it is filled, and then kills if it has none."""
    if size <= _WORTH_A_CHECK:
        return
    free = free_memory()
    mend = (
        "Lower max_size, use LazyMemmapStorage, store narrower types with dtypes=, or store "
        "observations once with share_next=True and FrameStack."
    )
    if size > free:
        raise MemoryError(
            f"The storage needs {spell_bytes(size)} of memory and {spell_bytes(free)} is "
            f"available. {mend}"
        )
    together = size + sum(map(len, _large_arrays))
    if together > (room := free + psutil.Process().memory_info().rss):
        warnings.warn(
            f"Once they are full, this process's storages need {spell_bytes(together)} of memory, "
            f"and it can have {spell_bytes(room)}. It will be killed if they all fill. {mend}",
            stacklevel=2,
        )


def _from_pages(shape: tuple[int, ...], dtype: Any, pages: dict[int, np.ndarray]) -> np.ndarray:
    array = zeros(shape, dtype)
    for start, page in pages.items():
        array.reshape(-1).view(np.uint8)[start : start + len(page)] = page
    return array


def _on_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy(array).to(device)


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
        arrays = {name: self.arena.portable(array) for name, array in self.arrays.items()}
        return {**self.__dict__, "arrays": arrays}


class Arena:
    """Memory that belongs to one process.

    Copies of it end up in other processes, by fork or by spawn. A *beacon*, a scrap of shared
    memory, lets them see that the original has changed since.
    """

    shared = False
    on_disk = False

    def __init__(self) -> None:
        self.counters: Any = [0] * COUNTERS
        self.lock: Any = Lock()
        self._beacons: dict[str, np.ndarray] = {}
        self._original: np.ndarray | None = None

    def allocate(self, shape: tuple[int, ...], dtype: Any, bulk: bool = False) -> np.ndarray:
        size = array_bytes(shape, dtype)
        check_memory(size)
        array = zeros(shape, dtype)
        if size > _WORTH_A_CHECK:
            _large_arrays.add(array.base)
        return array

    def file_for_saves(self) -> IO[bytes]:
        """Where a running save's rows wait, if they are overwritten before it has read them."""
        return scratch_file(None)

    def publisher(self, directory: Directory) -> Callable[[], None]:
        """A call that cannot fail, and makes this draft as it is now the arena's directory."""
        return functools.partial(setattr, directory, "published", True)

    def relist(self, directory: Directory, arrays: dict[str, Any]) -> None:
        """The directory is about to have these arrays."""

    def discard(self, directory: Directory) -> None:
        """Release a draft that was not published, even while a traceback still refers to it."""
        if not directory.published:
            directory.arrays.clear()

    def take_over(self) -> None:
        """Before this process writes to what may be only a copy."""
        if self._original is not None:
            self._diverge()

    def announce(self, to_rows: bool = False) -> None:
        """Begin each change with this, so that a copy never trusts what it read meanwhile."""
        self.take_over()
        self.counters[VERSION] += 1
        self.counters[ROW_VERSION] += to_rows
        for beacon in self._beacons.values():
            beacon[:] = self._versions()

    @property
    def is_copy(self) -> bool:
        return self._original is not None

    def _diverge(self) -> None:
        self._original = None
        warnings.warn(
            "This process has only a copy of the buffer, so the process that made it will not see "
            "this change. If it should, create the storage with shared=True.",
            stacklevel=2,
        )

    @property
    def stale(self) -> bool:
        return self._original is not None and self._original[0] != self.counters[VERSION]

    @property
    def stale_rows(self) -> bool:
        return self._original is not None and self._original[1] != self.counters[ROW_VERSION]

    def _versions(self) -> tuple[int, int]:
        return self.counters[VERSION], self.counters[ROW_VERSION]

    def _beacon(self, start_method: str) -> np.ndarray:
        if self._original is not None:
            return self._original
        if start_method not in self._beacons:
            if start_method == "fork":
                beacon = np.ndarray(2, np.int64, mmap.mmap(-1, 16))
            else:
                file = scratch_file(None)
                file.write(bytes(16))
                beacon = map_region(file, 0, (2,), np.int64)
            beacon[:] = self._versions()
            self._beacons[start_method] = beacon
        return self._beacons[start_method]

    def before_fork(self) -> None:
        self.lock.mutex.acquire()  # the child must not begin in the middle of another's write
        self._beacon("fork")

    def after_fork(self, in_child: bool) -> None:
        if in_child:
            self._original, self._beacons = self._beacon("fork"), {}
        self.lock.mutex.release()

    def portable(self, array: Any) -> Any:
        """What to pickle in place of an array: its file for a child, else its pages in use."""
        if isinstance(array, torch.Tensor) and not array.is_meta:  # torch would share its memory
            return _Call(_on_device, self.portable(array.cpu().numpy()), array.device)
        if not isinstance(array, np.ndarray):
            return array
        if isinstance(region := array.base, FileRegion) and context.get_spawning_popen():
            handle = FileHandle(region.file)
            return _Call(map_region, handle, region.offset, array.shape, array.dtype)
        if isinstance(mapped := array.base, np.memmap) and mapped.mode == "r":
            return _Call(map_file, mapped.filename, "r", array.shape)
        flat = array.reshape(-1).view(np.uint8)
        pages = {at: flat[at : at + _HUGE_PAGE] for at in range(0, len(flat), _HUGE_PAGE)}
        used = {at: page.copy() for at, page in pages.items() if page.max()}
        return _Call(_from_pages, array.shape, array.dtype, used)

    def __getstate__(self) -> dict[str, Any]:
        original = self.portable(self._beacon("spawn")) if context.get_spawning_popen() else None
        return {**self.__dict__, "_beacons": {}, "_original": original}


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

    def file_for_saves(self) -> IO[bytes]:
        return scratch_file(self.folder)

    def _diverge(self) -> None:
        raise RuntimeError(
            "This LazyMemmapStorage belongs to another process, whose rows a write from here "
            "would corrupt. Create it with shared=True."
        )
