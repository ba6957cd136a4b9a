"""D4RL-style hdf5 files: one dataset a field, with a row for each step."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rbpipe.datasets.readers.common import Notes, Run, reading, require
from rbpipe.datasets.readers.table import read_table


def read(path: Path, notes: Notes, **options: Any) -> Iterator[Run]:
    h5py = require("h5py", "h5py", "Reading an hdf5 file")
    arrays = {}

    def collect(name: str, item: Any) -> None:
        # D4RL keeps policy weights under "metadata", where a length may match the rows by chance.
        if isinstance(item, h5py.Dataset) and not name.startswith("metadata/"):
            arrays[name] = item

    with reading(path, "the file"):
        file = h5py.File(path, "r")
    with file:
        with reading(path, "the file"):
            file.visititems(collect)
        yield from read_table(path, arrays, notes, **options)
