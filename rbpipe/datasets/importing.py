"""Streaming a reader's runs to disk, in columns that fit every one of them."""

import contextlib
import shutil
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from rbpipe.arguments import Key, spell
from rbpipe.datasets.frozen import FrozenWriter, ValueFile
from rbpipe.datasets.media.frames import Frame
from rbpipe.datasets.readers.common import Fields, Notes, Run, with_twins
from rbpipe.internals import BYTES, PADDED, RAGGED, Field, Ragged, as_bytes, as_dtype, nested


def import_rows(
    read: Callable[[Notes], Generator[Run, None, None]],
    source: Path,
    folder: Path,
    dtypes: dict[Key, torch.dtype],
) -> list[str]:
    """Write all rows into the new ``folder``, and return the notes for the user.

    The first run sets the columns. If a later one needs others, the rest of the source is read to
    settle them and the writing starts over, so no source is read more than twice.
    """
    column_notes = Notes()
    columns = _Columns(source, column_notes)
    while True:
        folder.mkdir()
        notes = Notes()  # new for each pass, or its counts would double
        with contextlib.closing(read(notes)) as runs:
            if _write(runs, columns, folder, columns.widened | dtypes):
                return notes.sentences() + column_notes.sentences()
            for run in runs:
                columns.adapt(run)
        shutil.rmtree(folder)


class _Type(NamedTuple):
    dtype: Any  # or, for objects, "str" or the kind of column that keeps them apart
    shape: tuple[int, ...]
    of_items: Any = None  # the dtype of a ragged row's items

    @classmethod
    def of(cls, leaf: Any) -> "_Type":
        if isinstance(leaf, Ragged):
            return cls(RAGGED, tuple(leaf.items.shape[1:]), leaf.items.dtype)
        if not (isinstance(leaf, np.ndarray) and leaf.dtype.hasobject):
            return cls(leaf.dtype, tuple(leaf.shape[1:]))
        if isinstance(first := leaf.flat[0], Frame):
            return cls(first.kind, first.shape)
        return cls(BYTES if isinstance(first, bytes) else "str", leaf.shape[1:])

    @property
    def is_numeric(self) -> bool:
        return not isinstance(self.dtype, str)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class _Columns:
    """The fields that all runs so far have in common, with types that hold all their values."""

    def __init__(self, source: Path, notes: Notes) -> None:
        self.source, self._notes = source, notes
        self.types: dict[Key, _Type] = {}
        self.widened: dict[Key, torch.dtype] = {}
        self._left_out: set[Key] = set()

    def adapt(self, run: Run) -> bool:
        """Make room for ``run``. True if that changes a column."""
        types = {key: _Type.of(leaf) for key, leaf in run.fields.items()}
        self.types = self.types or types
        before = dict(self.types)
        for key in before | types:
            if key not in self._left_out and str(before.get(key)) != str(types.get(key)):
                self._reconcile(key, types.get(key), run)
        return self.types != before

    def _reconcile(self, key: Key, theirs: _Type | None, run: Run) -> None:
        ours = self.types.get(key)
        if ours and theirs and ours.shape == theirs.shape and ours.is_numeric and theirs.is_numeric:
            dtype = np.promote_types(ours.dtype, theirs.dtype)
            self.types[key], self.widened[key] = _Type(dtype, ours.shape), as_dtype(dtype)
            return
        fault = (
            f"{spell(key)} is {theirs or 'absent'} in {run.place} but {ours or 'absent'} before it"
        )
        if key[0] != "info" and key[:2] != ("next", "info"):
            raise ValueError(
                f"{self.source}: {fault}. Every episode needs the same fields: name those in "
                "fields=, or bring images to one size with resize=."
            )
        self._notes.add(f"{fault}, so it was left out.")
        self._left_out.add(key)
        self.types.pop(key, None)
        self.widened.pop(key, None)


def _write(
    runs: Iterator[Run], columns: _Columns, folder: Path, dtypes: dict[Key, torch.dtype]
) -> bool:
    """False if it had to stop at a run that changes the columns."""
    with FrozenWriter(folder, dtypes) as writer:
        files = None
        for run in runs:
            if columns.adapt(run):
                return False
            files = _value_files(writer, columns.types) if files is None else files
            fields = {key: run.fields[key] for key in columns.types}
            for keys, file in files:
                fields |= _as_handles({key: fields[key] for key in keys}, file)
            try:
                writer.append(nested(fields), run.cuts)
            except (ValueError, TypeError) as error:
                raise ValueError(f"{columns.source}: {run.place}: {error}") from error
            if run.ends_episode:
                writer.end_episode()
        if not columns.types:
            raise ValueError(f"{columns.source} holds no steps. Record some first.")
    return True


def _value_files(
    writer: FrozenWriter, types: dict[Key, _Type]
) -> list[tuple[list[Key], ValueFile]]:
    """One for each field of bytes or of ragged rows, and for images together with their twins."""
    files = []
    for key in (key for key, own in types.items() if str(own.dtype) == BYTES):
        field = Field(key, torch.int64, types[key].shape, text=True, binary=True)
        files.append(([key], writer.keep_apart(BYTES, [field])))
    for key in (key for key, own in types.items() if own.of_items):
        field = Field(key, types[key].of_items, types[key].shape, ragged=PADDED)
        files.append(([key], writer.keep_apart(RAGGED, [field])))
    images = {key: own for key, own in types.items() if not own.is_numeric}
    images = {key: own for key, own in images.items() if own.dtype not in (BYTES, RAGGED, "str")}
    for kind in dict.fromkeys(images.values()):
        for keys in with_twins([key for key in images if images[key] == kind]):
            fields = [Field(key, torch.uint8, kind.shape) for key in keys]
            files.append((keys, writer.keep_apart(kind.dtype, fields)))
    return files


def _as_handles(fields: Fields, file: ValueFile) -> Fields:
    """An object that both an observation and a next one hold is stored once."""
    if isinstance(rows := next(iter(fields.values())), Ragged):
        strings = (as_bytes(row).numpy().tobytes() for row in rows.rows())
        return dict.fromkeys(fields, np.array(list(map(file.put, strings))))
    items = {id(item): item for values in fields.values() for item in values.flat}
    handles = {
        number: item.put(file) if isinstance(item, Frame) else file.put(item)
        for number, item in items.items()
    }
    return {
        key: np.array([handles[id(item)] for item in values.flat]).reshape(values.shape)
        for key, values in fields.items()
    }
