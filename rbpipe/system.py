"""What only some systems and file systems offer. Everything works without it."""

import contextlib
import ctypes
import errno
import functools
import importlib.util
import mmap
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import psutil
from filelock import FileLock

HAS_FILE_LOCKS = importlib.util.find_spec("fcntl") is not None
_SHARED_MEMORY = Path("/dev/shm")
_OWN_CGROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_NOT_OFFERED = {
    *(errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP),
    *(errno.ENOLCK, errno.EACCES, errno.EPERM),
}
_PID_BITS, _START_FIELD = 32, 19


@contextlib.contextmanager
def if_offered() -> Iterator[None]:
    """Lustre and NFS refuse some calls. Other errors, and a signal handler's, pass through."""
    try:
        yield
    except NotImplementedError:  # how filelock says so
        pass
    except OSError as error:
        if error.errno not in _NOT_OFFERED:
            raise


@contextlib.contextmanager
def locked_file(path: Path, **options: Any) -> Iterator[None]:
    lock = FileLock(path, **options)
    with if_offered():
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def shared_memory_folder() -> Path | None:
    """None stands for the temporary folder."""
    return _SHARED_MEMORY if _SHARED_MEMORY.is_dir() else None


def advise(memory: mmap.mmap, advice: str) -> None:
    if hasattr(mmap, advice):
        with if_offered():
            memory.madvise(getattr(mmap, advice))


def paging_calls() -> tuple[int, int, int] | None:
    """For a kernel: the addresses of ``mincore`` and ``madvise``, and the advice to read ahead."""
    if not hasattr(mmap, "MADV_WILLNEED"):
        return None
    library = ctypes.CDLL(None)
    found: Any = [ctypes.cast(library[name], ctypes.c_void_p) for name in ("mincore", "madvise")]
    return found[0].value, found[1].value, mmap.MADV_WILLNEED


def claim_blocks(file: IO[bytes], offset: int, size: int) -> None:
    """Lengthen the file. A write to a mapped page that the disk cannot back would be a SIGBUS."""
    file.truncate(offset + size)
    if hasattr(os, "posix_fallocate"):
        with if_offered():
            os.posix_fallocate(file.fileno(), offset, size)


def start_writing_back(file: IO[bytes], offset: int, size: int) -> None:
    if hasattr(os, "posix_fadvise"):
        with if_offered():
            os.posix_fadvise(file.fileno(), offset, size, os.POSIX_FADV_DONTNEED)


def sync_folder(folder: Path) -> None:
    """Make its new names outlast a power cut. Windows does not open folders at all."""
    with if_offered():
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def free_memory() -> int:
    """On this machine, and under the limits of a container or a cluster's job."""
    return min([psutil.virtual_memory().available, *_free_in_cgroups()])


def _free_in_cgroups() -> Iterator[int]:
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, own = line.split(":", 2)
        if not controllers:
            root, limit, usage, cache = _CGROUPS, "memory.max", "memory.current", "{}_file"
        elif "memory" in controllers.split(","):
            root, cache = _CGROUPS / "memory", "total_{}_file"
            limit, usage = "memory.limit_in_bytes", "memory.usage_in_bytes"
        else:
            continue
        for level in (group := Path(own.lstrip("/")), *group.parents):
            with contextlib.suppress(OSError, ValueError):  # it has no limit, or is not mounted
                most, used = (int((root / level / name).read_text()) for name in (limit, usage))
                stat = dict(map(str.split, (root / level / "memory.stat").read_text().splitlines()))
                reclaimable = sum(int(stat.get(cache.format(k), 0)) for k in ("active", "inactive"))
                yield max(most - used + reclaimable, 0)


def _token_of(pid: int) -> int:
    """With its start time, since the system uses a dead process's number again. 0 if it is dead."""
    try:
        process = psutil.Process(pid)
        is_dead = process.status() == psutil.STATUS_ZOMBIE
        return 0 if is_dead else (_start_of(process) % (1 << 30) << _PID_BITS) + pid
    except (psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
        return 0


def _start_of(process: psutil.Process) -> int:
    """On Linux, psutil's start time moves when the clock is set. Its ticks since boot do not."""
    if not psutil.LINUX:
        return int(process.create_time())
    after_name = Path(f"/proc/{process.pid}/stat").read_bytes().rpartition(b")")[2]
    return int(after_name.split()[_START_FIELD])


_own_token = functools.cache(_token_of)


def this_process() -> int:
    return _own_token(os.getpid())


def is_alive(token: int) -> bool:
    return _token_of(token % (1 << _PID_BITS)) == token


def check_interpreter() -> None:
    """Short kernels, and much that threads share, count on the GIL."""
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        raise RuntimeError(
            "rbpipe needs Python's global interpreter lock, and this free-threaded build runs "
            "without it. Start it with PYTHON_GIL=1, or use a usual build."
        )
