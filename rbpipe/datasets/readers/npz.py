"""The arrays in a NumPy ``.npz`` archive."""

import math
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.lib import format as npy

from rbpipe.arguments import listed
from rbpipe.datasets.faults import reading
from rbpipe.datasets.readers.common import RUN_BYTES, Notes
from rbpipe.datasets.readers.spellings import names_with_a_role

_DIRECTORY_ENTRY = b"PK\x01\x02"


class Archive(NamedTuple):
    file: zipfile.ZipFile
    arrays: dict[str, "_Member"]


def is_archive(path: Path) -> bool:
    """A link's target, as in Hugging Face's cache, may have no suffix."""
    suffix = path.suffix.lower()
    return suffix == ".npz" or (suffix not in (".hdf5", ".h5") and zipfile.is_zipfile(path))


@contextmanager
def opened(path: Path) -> Iterator[Archive]:
    with ExitStack() as files:
        with reading(path, "the archive"):
            archive = files.enter_context(zipfile.ZipFile(path))
        arrays = {}
        for member in (name for name in archive.namelist() if name.endswith(".npy")):
            with reading(path, repr(name := member.removesuffix(".npy"))):
                arrays[name] = _Member(files.enter_context(archive.open(member)))
        yield Archive(archive, arrays)


def _verify(path: Path, archive: zipfile.ZipFile) -> None:
    """Read every member to its last byte, since only there does zipfile test the checksum."""
    for member in archive.infolist():
        with reading(path, repr(member.filename.removesuffix(".npy"))):
            if _DIRECTORY_ENTRY in member.comment:  # zipfile would skip those arrays in silence
                raise zipfile.BadZipFile("its entry in the directory runs over the following ones")
            with archive.open(member) as file:
                while file.read(RUN_BYTES):
                    pass


def plain_arrays(
    path: Path, archive: Archive, keys: Mapping[str, str], notes: Notes
) -> dict[str, "_Member"]:
    _verify(path, archive.file)
    arrays = archive.arrays
    pickled = [name for name, array in arrays.items() if array.dtype.hasobject]
    if needed := names_with_a_role(arrays, keys).intersection(pickled):
        raise ValueError(
            f"{path}: {min(needed)!r} holds pickled Python objects, and loading those can run any "
            "code. Save the file again with plain arrays that have one row a step, joining "
            "episodes with np.concatenate."
        )
    if pickled:
        notes.add(
            "Left out, for holding pickled Python objects, which can run any code when loaded: "
            f"{listed([repr(name) for name in pickled])}."
        )
    return {name: array for name, array in arrays.items() if not array.dtype.hasobject}


class _Member:
    """An array in the archive that reads only the rows asked for, where ``np.load`` reads all."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        major, _ = npy.read_magic(file)
        read_header = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
        self.shape, self._column_major, self.dtype = read_header(file)
        self._data_start = file.tell()

    @cached_property
    def _whole(self) -> np.ndarray:
        self._file.seek(0)
        return npy.read_array(self._file, allow_pickle=False)

    def __getitem__(self, rows: slice) -> np.ndarray:
        if self._column_major:  # a row's values lie all over the file
            return self._whole[rows]
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._file.seek(self._data_start + rows.start * row_bytes)
        data = self._file.read((rows.stop - rows.start) * row_bytes)
        return np.frombuffer(data, self.dtype).reshape(rows.stop - rows.start, *self.shape[1:])
