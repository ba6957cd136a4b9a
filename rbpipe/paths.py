"""Paths as users give them."""

import os
import re
from pathlib import Path
from typing import TypeAlias

import fsspec
from fsspec.implementations.local import LocalFileSystem

from rbpipe.urls import Url

Place: TypeAlias = Path | Url

# One slash is enough, since ``Path`` turns "s3://bucket" into "s3:/bucket". A single letter is a
# Windows drive, and "::" chains fsspec's protocols.
_URL = re.compile(r"[A-Za-z][\w+.-]+(::[\w+.-]+)*:/")


def local_path(name: str, path: str | os.PathLike[str]) -> Path:
    """The argument ``name`` with ``~`` expanded. A URL is refused: it would name a local folder."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} must be a path, not {path!r}.")
    text = os.fspath(path)
    if _URL.match(text):
        raise ValueError(
            f"{name} must be a local path, and {text!r} is a URL. Mount that storage, or use a "
            "local path and copy the files. If a local folder has this name, give its full path."
        )
    return Path(os.path.expanduser(text))


def is_url(path: object) -> bool:
    return isinstance(path, str | os.PathLike) and _URL.match(os.fspath(path)) is not None


def place(name: str, path: str | os.PathLike[str] | Url) -> Place:
    """The argument ``name``, which may be a local path or one of fsspec's URLs."""
    if isinstance(path, Url):
        return path
    if not is_url(path):
        return local_path(name, path)
    if "://" not in (text := os.fspath(path)):
        raise ValueError(
            f"{name} is {text!r}, a URL that has lost a slash, as it does in a Path. Give it as a "
            "string. If a local folder has this name, give its full path."
        )
    try:
        filesystem, inner = fsspec.core.url_to_fs(text)
    except (ImportError, ValueError) as error:
        raise ValueError(f"{name} is a URL that fsspec cannot open here: {error}") from error
    return Path(inner) if isinstance(filesystem, LocalFileSystem) else Url(filesystem, inner)
