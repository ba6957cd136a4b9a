"""Folders that are derived from a source: private, built once, whole or not at all, never stale.

An entry is called ``<name>-<state>``. The name stands for the source and the options, and the
state for the source's files as they were. Only the holder of a name's lock changes its entries.
"""

import contextlib
import errno
import json
import os
import shutil
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import xxhash
from filelock import FileLock

from rbpipe.paths import local_path
from rbpipe.system import HAS_FILE_LOCKS, if_offered, locked_file

if HAS_FILE_LOCKS:
    import fcntl

# Raise this when the same source would give other rows or files, so that old caches are rebuilt.
_VERSION = 5
_SEAL, _ORIGIN = "complete.json", "origin.json"
PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700


def cache_folder(cache_dir: str | os.PathLike[str] | None) -> Path:
    """This user's alone. A ``cache_dir`` may hold other things, and serve other users."""
    if cache_dir is not None:
        user = os.getuid() if hasattr(os, "getuid") else 0
        return local_path("cache_dir", cache_dir).resolve() / f"rbpipe-{user}"
    caches = local_path("XDG_CACHE_HOME", os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return (caches / "rbpipe").resolve()


def make_cache(cache: Path) -> None:
    """Closed to others before anything is in it, so that no file is ever within their reach."""
    cache.parent.mkdir(PRIVATE_FOLDER, parents=True, exist_ok=True)
    cache.mkdir(PRIVATE_FOLDER, exist_ok=True)
    if cache.stat().st_mode & 0o777 == PRIVATE_FOLDER:
        return
    try:
        cache.chmod(PRIVATE_FOLDER)
    except PermissionError as error:
        raise PermissionError(
            f"The cache {cache} cannot be made private. Pass a cache_dir that is your own."
        ) from error


def locked(path: Path) -> contextlib.AbstractContextManager[None]:
    return locked_file(path, mode=PRIVATE_FILE)


class Entry:
    """A folder in the cache. No sweep removes it while any process has such an object for it."""

    def __init__(self, path: Path) -> None:
        self.path, seal = path, (path / _SEAL).open("rb")
        weakref.finalize(self, seal.close)
        _claim(seal, alone=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Entry, (self.path,)


def cached(
    cache: Path,
    source: Path,
    home: Path,
    recipe: Any,
    build: Callable[[Path], None],
    files: list[Path] | None = None,
) -> Entry:
    """The folder that ``build`` fills from ``source``, or from just these ``files`` of it.

    ``recipe`` is its options, as JSON. ``home`` is the folder that would stay if the source were
    deleted.
    """
    if files is None and cache.is_relative_to(source):
        raise ValueError(f"The cache {cache} lies inside {source}. Pass another cache_dir.")
    name, marks = digest([str(source), recipe]), _marks(source, files)
    path = cache / f"{name}-{digest([_VERSION, marks])}"

    def fill(folder: Path) -> None:
        build(folder)
        if _marks(source, files) != marks:
            raise ValueError(f"{source} changed while it was read. Let its writer finish first.")
        _record_origin(folder, Path(marks[0][0]).absolute(), home.absolute())

    make_cache(cache)
    _sweep(cache, name, path)
    if entry := _if_whole(path):
        return entry
    with locked(cache / f".{name}.lock"):
        if entry := _if_whole(path):
            return entry
        _build(path, fill, source)
        for outdated in set(cache.glob(f"{name}-*")) - {path}:
            _discard(outdated)
        return Entry(path)


def digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def _build(path: Path, fill: Callable[[Path], None], source: Path) -> None:
    partial = path.with_suffix(".partial")
    if partial.exists():  # its builder was killed
        shutil.rmtree(partial)
    partial.mkdir(PRIVATE_FOLDER)
    try:
        fill(partial)
        (partial / _SEAL).write_text(json.dumps(_sizes(partial)))
        for own in partial.rglob("*"):
            own.chmod(PRIVATE_FOLDER if own.is_dir() else PRIVATE_FILE)
        if path.exists():  # but is damaged
            shutil.rmtree(path)
        partial.rename(path)
    except BaseException as error:
        shutil.rmtree(partial, ignore_errors=True)
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            mend = "Free some space, or pass a cache_dir on a larger disk."
            raise OSError(error.errno, f"{source} does not fit in {path.parent}. {mend}") from error
        raise


def _files(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir():
                yield from _files(entry.path)
            else:
                yield entry


def _marks(source: Path, files: Any) -> list[tuple[str, int, int, int]]:
    # The change time also catches a copy that preserves size and modification time.
    files = files or (_files(source) if source.is_dir() else [source])
    stats = ((os.fspath(file), file.stat()) for file in files)
    return sorted((name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats)


def _sizes(entry: Path) -> dict[str, int]:
    files = (file for file in _files(entry) if file.name != _SEAL)
    return {os.path.relpath(file, entry): file.stat().st_size for file in files}


def _if_whole(path: Path) -> Entry | None:
    """None also where something has since deleted or shortened one of the files."""
    try:
        entry = Entry(path)  # first, so that it stays whole
        return entry if json.loads((path / _SEAL).read_bytes()) == _sizes(path) else None
    except (FileNotFoundError, ValueError):
        return None


def _record_origin(entry: Path, file: Path, home: Path) -> None:
    """One file stands for the source: without any of them, the entry can never be opened again."""
    disk = next(folder for folder in file.resolve().parents if os.path.ismount(folder))
    (entry / _ORIGIN).write_text(json.dumps([str(file), str(home), str(disk)]))


def _has_lost_its_source(entry: Path) -> bool:
    file, home, disk = json.loads((entry / _ORIGIN).read_bytes())
    try:
        os.stat(file)
    except FileNotFoundError:
        return os.path.isdir(home) and os.path.ismount(disk)  # else it may come back
    return False


def _sweep(cache: Path, own_name: str, own: Path) -> None:
    """Remove what nobody will open again. What is busy or unreadable waits for a later sweep."""
    for path in set(cache.glob("[0-9a-f]" * len(own_name) + "-*")) - {own}:
        name = path.name.partition("-")[0]
        with contextlib.suppress(OSError, ValueError, NotImplementedError):
            if name == own_name or path.suffix == ".partial" or _has_lost_its_source(path):
                with FileLock(cache / f".{name}.lock", timeout=0, mode=PRIVATE_FILE):
                    _discard(path)


def _discard(path: Path) -> None:
    """Unless it is in use."""
    with contextlib.suppress(OSError):
        if path.suffix != ".partial":
            with (path / _SEAL).open("ab") as seal:
                _claim(seal, alone=True)
                seal.truncate(0)  # so that nobody begins to use it
            path = path.rename(path.with_suffix(".partial"))
        shutil.rmtree(path)


def _claim(seal: IO[bytes], alone: bool) -> None:
    """Until the file is closed. ``alone`` raises if anyone else has a claim."""
    if HAS_FILE_LOCKS:
        with if_offered():
            fcntl.flock(seal, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
