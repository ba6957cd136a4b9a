"""Paths as users give them."""

import os
import re
from pathlib import Path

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
