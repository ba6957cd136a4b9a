"""Arrays in memory and in nameless files, and how they are pickled."""

import errno
import math
import mmap
import shutil
import tempfile
import warnings
import weakref
from multiprocessing import context, reduction
from pathlib import Path
from typing import IO, Any

import numpy as np
import psutil
import torch

from rbpipe.arguments import spell_bytes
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


def _zeros(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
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


def allocate(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    size = array_bytes(shape, dtype)
    check_memory(size)
    array = _zeros(shape, dtype)
    if size > _WORTH_A_CHECK:
        _large_arrays.add(array.base)
    return array


def _from_pages(shape: tuple[int, ...], dtype: Any, pages: dict[int, np.ndarray]) -> np.ndarray:
    array = _zeros(shape, dtype)
    for start, page in pages.items():
        array.reshape(-1).view(np.uint8)[start : start + len(page)] = page
    return array


def _on_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.from_numpy(array).to(device)


def portable(array: Any) -> Any:
    """What to pickle in place of an array: its file for a child, else its pages in use."""
    if isinstance(array, torch.Tensor) and not array.is_meta:  # torch would share its memory
        return _Call(_on_device, portable(array.cpu().numpy()), array.device)
    if not isinstance(array, np.ndarray):
        return array
    if isinstance(region := array.base, FileRegion) and context.get_spawning_popen():
        return _Call(map_region, FileHandle(region.file), region.offset, array.shape, array.dtype)
    if isinstance(mapped := array.base, np.memmap) and mapped.mode == "r":
        return _Call(map_file, mapped.filename, "r", array.shape)
    flat = array.reshape(-1).view(np.uint8)
    pages = {at: flat[at : at + _HUGE_PAGE] for at in range(0, len(flat), _HUGE_PAGE)}
    used = {at: page.copy() for at, page in pages.items() if page.max()}
    return _Call(_from_pages, array.shape, array.dtype, used)
