"""A place in one of fsspec's file systems, with the few methods of ``Path`` that rbpipe uses."""

import contextlib
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import IO, Any

# Where file systems say which version of a file they hold.
_STAMPS = ("etag", "generation", "md5hash", "lastmodified", "last_modified", "mtime", "created")


def stamp_of(info: dict[str, Any]) -> str:
    """It changes when the file does. Empty if the file system gives no such sign."""
    signs = sorted(f"{name}={value}" for name, value in info.items() if name.lower() in _STAMPS)
    return f"{info['size']} {' '.join(signs)}" if signs else ""


class Url:
    """It needs no rename, and takes no name for a pattern. Only a missing file counts as missing.

    fsspec's own ``exists`` would answer False to any fault.
    """

    def __init__(self, filesystem: Any, path: str) -> None:
        self.filesystem, self.path = filesystem, path.rstrip("/")

    def __str__(self) -> str:
        return str(self.filesystem.unstrip_protocol(self.path))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Url) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __truediv__(self, name: str) -> "Url":
        return Url(self.filesystem, f"{self.path}/{name}")

    @property
    def parent(self) -> "Url":
        return Url(self.filesystem, self.path.rpartition("/")[0])

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    def with_name(self, name: str) -> "Url":
        return self.parent / name

    def resolve(self) -> "Url":
        return self

    absolute = resolve

    def info(self) -> dict[str, Any]:
        """Empty if nothing is there."""
        self.filesystem.invalidate_cache(self.path)
        try:
            return dict(self.filesystem.info(self.path))
        except FileNotFoundError:
            return {}

    def exists(self) -> bool:
        return bool(self.info())

    def is_file(self) -> bool:
        return self.info().get("type") == "file"

    def is_dir(self) -> bool:
        return self.info().get("type") == "directory"

    def is_symlink(self) -> bool:
        return False

    def entries(self) -> dict["Url", dict[str, Any]]:
        """With each one's ``info``. An object store has no empty folders, so none is an error."""
        self.filesystem.invalidate_cache(self.path)
        try:
            listed = self.filesystem.ls(self.path, detail=True)
        except FileNotFoundError:
            return {}
        found = {Url(self.filesystem, info["name"]): info for info in listed}
        return {self / entry.name: info for entry, info in found.items() if entry != self}

    def iterdir(self) -> Iterator["Url"]:
        return iter(self.entries())

    def files_within(self) -> Iterator[tuple["Url", dict[str, Any]]]:
        """fsspec's own ``find`` skips a folder that it fails to list."""
        for entry, info in self.entries().items():
            yield from entry.files_within() if info["type"] == "directory" else [(entry, info)]

    def open(self, mode: str) -> IO[bytes]:
        return self.filesystem.open(self.path, mode)

    def read_bytes(self) -> bytes:
        return bytes(self.filesystem.cat_file(self.path))

    def write_bytes(self, content: bytes) -> None:
        self.filesystem.pipe_file(self.path, content)

    def mkdir(self, parents: bool, exist_ok: bool) -> None:
        self.filesystem.makedirs(self.path, exist_ok=exist_ok)

    def unlink(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.filesystem.rm_file(self.path)

    def rmdir(self) -> None:
        with contextlib.suppress(OSError):  # it went with its last file
            self.filesystem.rmdir(self.path)

    def remove_tree(self) -> None:
        for entry, info in self.entries().items():
            (entry.remove_tree if info["type"] == "directory" else entry.unlink)()
        self.rmdir()
