"""From what the user names to the reader for it."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rbpipe.checkpoint.folder import MANIFEST
from rbpipe.datasets.minari_ids import is_minari_id, locate
from rbpipe.datasets.readers import buffers, hdf5, minari, npz, torchrl_dumps
from rbpipe.datasets.readers.common import Notes, Run
from rbpipe.paths import local_path

_READERS: dict[str, Callable[..., Iterator[Run]]] = {
    "minari": minari.read,
    "hdf5": hdf5.read,
    "npz": npz.read,
    "torchrl": torchrl_dumps.read,
    "rbpipe": buffers.read,
}
_SUFFIXES = {".hdf5": "hdf5", ".h5": "hdf5", ".npz": "npz"}
_KINDS = (
    "a Minari id such as 'D4RL/door/human-v2', a Minari dataset's folder, an .hdf5, .h5 or .npz "
    "file, or a folder written by the dumps() of rbpipe or TorchRL"
)


@dataclass(frozen=True)
class Source:
    path: Path
    format: str
    options: dict[str, Any] = field(default_factory=dict)

    def read(self, notes: Notes) -> Iterator[Run]:
        return _READERS[self.format](self.path, notes, **self.options)


def find_source(
    name: str | os.PathLike[str],
    root: str | os.PathLike[str] | None,
    download: bool,
    table_options: dict[str, Any],
) -> Source:
    """A string in the form of a Minari id is one, unless there is such a path and no ``root``."""
    path = local_path("source", name)
    if isinstance(name, str) and is_minari_id(name) and (root is not None or not path.exists()):
        _refuse(table_options, name)  # before a download, not after it
        path = locate(name, root, download)
    elif root is not None:
        raise TypeError(f"root= says where Minari ids are kept, and {str(name)!r} is not one.")
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. A dataset is {_KINDS}.")

    if path.is_file() and path.suffix.lower() in _SUFFIXES:
        return Source(path.resolve(), _SUFFIXES[path.suffix.lower()], table_options)
    _refuse(table_options, path)
    if (path / MANIFEST).is_file():
        return Source(path.resolve(), "rbpipe")
    if (path / torchrl_dumps.MARKER).is_file():
        return Source(path.resolve(), "torchrl")
    for folder in (path / "data", path):
        if (folder / "metadata.json").is_file():
            return Source(folder.resolve(), "minari")
    raise ValueError(f"{path} is not a dataset that rbpipe can read. A dataset is {_KINDS}.")


def _refuse(table_options: dict[str, Any], source: object) -> None:
    if table_options:
        raise TypeError(
            f"{', '.join(table_options)} can be set for hdf5 and npz files only, and {source} is "
            "neither. Leave that out."
        )
