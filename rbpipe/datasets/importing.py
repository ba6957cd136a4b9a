"""Streaming a reader's runs to disk, in columns that fit every one of them."""

import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rbpipe.arguments import Key, spell
from rbpipe.datasets.readers.common import Notes, Run
from rbpipe.schema import nested
from rbpipe.storage.frozen import FrozenWriter
from rbpipe.values import as_dtype


def import_rows(
    read: Callable[[Notes], Iterator[Run]],
    source: Path,
    folder: Path,
    dtypes: dict[Key, torch.dtype],
) -> list[str]:
    """Write all rows into the new ``folder``, and return the notes for the user.

    The first run sets the columns. If a later one needs others, the rest of the source is read to
    settle them and the writing starts over, so no source is read more than twice.
    """
    notes = Notes()
    columns = _Columns(source, notes)
    while True:
        folder.mkdir()
        runs = read(notes)
        if _write(runs, columns, folder, columns.widened | dtypes):
            return list(notes)
        for run in runs:
            columns.adapt(run)
        shutil.rmtree(folder)


class _Columns:
    """The fields that all runs so far have in common, with types that hold all their values."""

    def __init__(self, source: Path, notes: Notes) -> None:
        self.source, self._notes = source, notes
        self.types: dict[Key, tuple[Any, tuple[int, ...]]] = {}
        self.widened: dict[Key, torch.dtype] = {}
        self._left_out: set[Key] = set()

    def adapt(self, run: Run) -> bool:
        """Make room for ``run``. True if that changes a column."""
        types = {key: (leaf.dtype, tuple(leaf.shape[1:])) for key, leaf in run.fields.items()}
        self.types = self.types or types
        if types == self.types:
            return False
        before = dict(self.types)
        for key in before | types:
            if key not in self._left_out and before.get(key) != types.get(key):
                self._reconcile(key, types.get(key), run.place)
        return self.types != before

    def _reconcile(self, key: Key, theirs: tuple[Any, tuple[int, ...]] | None, place: str) -> None:
        ours = self.types.get(key)
        if ours and theirs and ours[1] == theirs[1] and object not in (ours[0], theirs[0]):
            dtype = np.promote_types(ours[0], theirs[0])
            self.types[key], self.widened[key] = (dtype, ours[1]), as_dtype(dtype)
            return
        fault = f"{spell(key)} is {_describe(theirs)} in {place} but {_describe(ours)} before it"
        if key[0] != "info" and key[:2] != ("next", "info"):
            raise ValueError(f"{self.source}: {fault}. Every episode needs the same fields.")
        self._notes.add(f"{fault}, so it was left out.")
        self._left_out.add(key)
        self.types.pop(key, None)
        self.widened.pop(key, None)


def _describe(column: tuple[Any, tuple[int, ...]] | None) -> str:
    if column is None:
        return "absent"
    return f"{'str' if column[0].hasobject else column[0]}{list(column[1])}"


def _write(
    runs: Iterator[Run], columns: _Columns, folder: Path, dtypes: dict[Key, torch.dtype]
) -> bool:
    """False if it had to stop at a run that changes the columns."""
    with FrozenWriter(folder, dtypes) as writer:
        for run in runs:
            if columns.adapt(run):
                return False
            try:
                writer.append(nested({key: run.fields[key] for key in columns.types}), run.cuts)
            except (ValueError, TypeError) as error:
                raise ValueError(f"{columns.source}: {run.place}: {error}") from error
            if run.ends_episode:
                writer.end_episode()
        if not columns.types:
            raise ValueError(f"{columns.source} holds no steps. Record some first.")
    return True
