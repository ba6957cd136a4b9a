"""A file's arrays by the fields that they stand for, checked as they are read."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rbpipe.arguments import Key, count
from rbpipe.datasets.faults import reading
from rbpipe.datasets.readers.common import as_column, progress, spans
from rbpipe.datasets.readers.endings import MARKS

_MOST_ROWS = 1 << 32


class Table:
    """``names`` gives the array behind each field. Each of ``arrays`` has a shape and a dtype."""

    def __init__(
        self,
        path: object,
        arrays: Mapping[str, Any],
        names: dict[Key, str],
        bar: Path | None = None,
    ) -> None:
        """``path`` names the table in messages. ``bar`` names its progress bar, if it has one."""
        self.path, self._arrays, self.names, self._bar = path, arrays, names, bar
        used = [arrays[name] for name in names.values()]
        self.rows = count(f"The number of rows in {path}", used[0].shape[0], 0, _MOST_ROWS)
        self.row_bytes = sum(math.prod(array.shape[1:]) * array.dtype.itemsize for array in used)
        self.observations = [key for key in names if key[0] == "observation"]
        self.has_next_observations = any(key[:2] == ("next", "observation") for key in names)

    def blocks(self, rows: int) -> Iterable[slice]:
        pieces = spans(0, rows, self.row_bytes)
        return progress(pieces, self._bar, " blocks") if self._bar else pieces

    def read(self, key: Key, span: slice) -> np.ndarray:
        name = self.names[key]
        with reading(self.path, f"{place(span)} of {name!r}"):
            column = as_column(self._arrays[name][span])
        if column is None:
            raise ValueError(
                f"{self.path}: {name!r} holds neither UTF-8 text nor numbers of one shape in "
                f"{place(span)}. Save it as a plain array, or leave it out with fields=."
            )
        return column

    def marks(self) -> dict[str, np.ndarray]:
        """Those of ``MARKS`` that the file has, shaped ``[rows, agents]`` or ``[rows, 1]``."""
        marks = {mark: self._flags(mark) for mark in MARKS if (mark,) in self.names}
        widths = {self.names[mark,]: flags.shape[1] for mark, flags in marks.items()}
        if len(set(widths.values()) - {1}) > 1:
            raise ValueError(
                f"{self.path}: the flags are for different numbers of agents: {widths}. Save each "
                "with one value a row, or one for every agent."
            )
        return marks

    def _flags(self, mark: str) -> np.ndarray:
        values = self.read((mark,), slice(0, self.rows))
        if not values.size or not ((values == 0) | (values == 1)).all():
            raise ValueError(
                f"{self.path}: {self.names[mark,]!r} is read as {mark!r}, so it must hold one 0 "
                "or 1 for each row, or for each row and agent. Name another array with keys=."
            )
        return values.reshape(self.rows, -1).astype(bool)


def place(span: slice) -> str:
    return f"rows {span.start} to {span.stop - 1}"
