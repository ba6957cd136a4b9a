"""Transitions from named arrays with a row for each step, as hdf5 and npz files hold them."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rbpipe.arguments import Key
from rbpipe.datasets.readers.common import (
    Fields,
    Notes,
    Run,
    as_column,
    outcome,
    progress,
    reading,
    spans,
)
from rbpipe.datasets.readers.endings import MARKS, Endings, find_endings
from rbpipe.datasets.readers.spellings import assign_arrays


def read_table(
    path: Path,
    arrays: Mapping[str, Any],
    notes: Notes,
    *,
    keys: Mapping[str, str] | None = None,
    max_episode_steps: int | None = None,
    drop_unobserved: bool = False,
) -> Iterator[Run]:
    """Each of ``arrays`` has a shape and a dtype, and is sliced from first row to last."""
    table = _Table(path, arrays, assign_arrays(path, arrays, keys or {}, notes))
    if not table.rows:
        return
    marks = {mark: table.flags(mark) for mark in MARKS if (mark,) in table.names}
    endings = find_endings(marks, table.rows, max_episode_steps, notes)
    current = [key for key in table.names if key[0] == "observation"]

    observed, kept = None, np.ones(table.rows, bool)
    if ("next", *current[0]) not in table.names:
        if marks or max_episode_steps:
            observed = np.append(~endings.done[:-1], False)
            notes.add(
                "The file has no next observations, so each is taken from the following row. An "
                "episode's last row has none: it repeats its own observation and has "
                "('next', 'observed') unset. Do not bootstrap from it."
            )
        elif drop_unobserved:
            raise ValueError(
                f"{path} has neither next observations nor episode ends, so drop_unobserved would "
                "drop every row. Give the ends with keys= or max_episode_steps=."
            )
        else:
            notes.add("Without next observations or episode ends, rows get no next observation.")
    if drop_unobserved and observed is not None:
        kept = observed | endings.terminated
        endings = _cut_short(endings, kept)
        notes.add(
            f"{np.count_nonzero(~kept)} rows that neither terminated nor have a next observation "
            "were dropped, and their episodes count as truncated one step earlier."
        )

    stored = [key for key in table.names if key[0] not in MARKS]
    upcoming = {} if observed is None else {key: table.read(key, slice(0, 1)) for key in current}
    for span in progress(spans(0, table.rows, table.row_bytes), path, " blocks"):
        fields = {key: table.read(key, span) for key in stored if key not in upcoming}
        if observed is not None:
            fields = _with_successors(table, upcoming, span, observed[span]) | fields
        if ("next", "reward") in fields:
            fields["next", "reward"] = fields["next", "reward"].reshape(span.stop - span.start, -1)
        fields |= outcome(*(flags[span] for flags in endings))
        if not kept[span].all():
            fields = {key: values[kept[span]] for key, values in fields.items()}
        if kept[span].any():
            yield Run(fields, _place(span))


class _Table:
    def __init__(self, path: Path, arrays: Mapping[str, Any], names: dict[Key, str]) -> None:
        self._path, self._arrays, self.names = path, arrays, names
        used = [arrays[name] for name in names.values()]
        self.rows: int = used[0].shape[0]
        self.row_bytes = sum(math.prod(array.shape[1:]) * array.dtype.itemsize for array in used)

    def read(self, key: Key, span: slice) -> np.ndarray:
        name = self.names[key]
        with reading(self._path, f"{_place(span)} of {name!r}"):
            column = as_column(self._arrays[name][span])
        if column is None:
            raise ValueError(
                f"{self._path}: {name!r} holds neither UTF-8 text nor numbers of one shape in "
                f"{_place(span)}. Save it as a plain array."
            )
        return column

    def flags(self, mark: str) -> np.ndarray:
        values = self.read((mark,), slice(0, self.rows))
        if values.size != self.rows or not ((values == 0) | (values == 1)).all():
            raise ValueError(
                f"{self._path}: {self.names[mark,]!r} is read as {mark!r}, so it must hold one 0 "
                "or 1 for each row. Name another array with keys=."
            )
        return values.reshape(-1).astype(bool)


def _place(span: slice) -> str:
    return f"rows {span.start} to {span.stop - 1}"


def _with_successors(table: _Table, upcoming: Fields, span: slice, observed: np.ndarray) -> Fields:
    """The observations of ``span`` and those that follow them.

    ``upcoming`` carries one row from span to span, since a compressed archive cannot step back.
    """
    fields: Fields = {}
    following = slice(span.start + 1, min(span.stop + 1, table.rows))
    for key, first in upcoming.items():
        values = np.concatenate([first, table.read(key, following)])
        upcoming[key] = values[-1:].copy()
        fields[key] = values[: len(observed)]
        fields[("next", *key)] = values[np.arange(len(observed)) + observed]
    return fields | {("next", "observed"): observed.reshape(-1, 1)}


def _cut_short(endings: Endings, kept: np.ndarray) -> Endings:
    now_last = np.append(~kept[1:], False) & ~endings.done
    return Endings(endings.terminated, endings.truncated | now_last, endings.done | now_last)
