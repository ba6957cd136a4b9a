"""Folders that are derived from a source: built once, whole or not at all, and never stale."""

import errno
import json
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from rbpipe.paths import local_path
from rbpipe.system import locked_file

# Raise this when the same source would give other rows or files, so that old caches are rebuilt.
_VERSION = 4
_SEAL = "complete.json"


def cache_folder(cache_dir: str | os.PathLike[str] | None) -> Path:
    if cache_dir is not None:
        return local_path("cache_dir", cache_dir).resolve()
    caches = local_path("XDG_CACHE_HOME", os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return (caches / "rbpipe").resolve()


def cached(
    cache_dir: Path,
    source: Path,
    recipe: Any,
    build: Callable[[Path], None],
    files: list[Path] | None = None,
) -> Path:
    """The folder that ``build`` fills from ``source``, or from just these ``files`` of it.

    ``recipe`` is its options, as JSON.
    """
    if files is None and cache_dir.is_relative_to(source):
        raise ValueError(f"The cache {cache_dir} lies inside {source}. Pass another cache_dir.")
    name, state = _digest([str(source), recipe]), _state_of(source, files)
    entry = cache_dir / f"{name}-{state}"
    if _is_whole(entry):
        return entry
    cache_dir.mkdir(parents=True, exist_ok=True)
    with locked_file(cache_dir / f".{name}.lock"):
        if _is_whole(entry):
            return entry
        partial = cache_dir / f"{name}.partial"
        if partial.exists():  # its builder was killed
            shutil.rmtree(partial)
        partial.mkdir()
        try:
            build(partial)
            if _state_of(source, files) != state:
                raise ValueError(
                    f"{source} changed while it was read. Let its writer finish first."
                )
            _seal(partial)
            for outdated in cache_dir.glob(f"{name}-*"):
                shutil.rmtree(outdated)
            partial.rename(entry)
        except BaseException as error:
            shutil.rmtree(partial, ignore_errors=True)
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                mend = "Free some space, or pass a cache_dir on a larger disk."
                raise OSError(
                    error.errno, f"{source} does not fit in {cache_dir}. {mend}"
                ) from error
            raise
    return entry


def _digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(value, sort_keys=True).encode())


def _files(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir():
                yield from _files(entry.path)
            else:
                yield entry


def _state_of(source: Path, files: Any) -> str:
    # The change time also catches a copy that preserves size and modification time.
    files = files or (_files(source) if source.is_dir() else [source])
    stats = ((os.fspath(file), file.stat()) for file in files)
    marks = sorted((name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats)
    return _digest([_VERSION, marks])


def _sizes(entry: Path) -> dict[str, int]:
    files = (file for file in _files(entry) if file.name != _SEAL)
    return {os.path.relpath(file, entry): file.stat().st_size for file in files}


def _seal(entry: Path) -> None:
    (entry / _SEAL).write_text(json.dumps(_sizes(entry)))


def _is_whole(entry: Path) -> bool:
    """False also where something has since deleted or shortened one of the files."""
    try:
        return bool(json.loads((entry / _SEAL).read_bytes()) == _sizes(entry))
    except (FileNotFoundError, ValueError):
        return False
