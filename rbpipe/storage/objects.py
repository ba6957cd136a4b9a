"""Rows with no schema: ragged tensors and Python objects."""

import copy
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, is_tensor_collection

from rbpipe.atomic import Change
from rbpipe.batch import BOOKKEEPING, Batch
from rbpipe.schema import Columns
from rbpipe.storage.arena import Directory
from rbpipe.storage.table import Placement, Table
from rbpipe.timeline import ranges

OBJECTS = ()  # the key of the one column: a list of rows


def independent(row: Any) -> Any:
    """A detached copy that shares no memory with ``row``."""
    if isinstance(row, Batch):
        row = row.exclude(*BOOKKEEPING)
    if isinstance(row, torch.Tensor | TensorDictBase) or is_tensor_collection(row):
        return row.detach().clone()
    if type(row) is dict:
        return {key: independent(value) for key, value in row.items()}
    if type(row) in (list, tuple):
        return type(row)(independent(item) for item in row)
    return copy.deepcopy(row)


class ObjectTable(Table):
    """A table whose records are empty, with the rows in a dict by cell beside them."""

    def __init__(self, directory: Directory) -> None:
        super().__init__(directory)
        self.pack = None
        self._rows: dict[int, Any] = directory.arrays.setdefault("objects", {})

    def encode(self, columns: Columns) -> Columns:
        return columns

    def append(self, change: Change, columns: Columns, placement: Placement) -> None:
        cells = self.timeline.cells_of(ranges(placement.positions, placement.counts)).tolist()
        rows = columns[OBJECTS][placement.sources[0] :]
        change.keep(list(map(self._rows.get, cells)))
        change.call(self._rows.update, dict(zip(cells, rows, strict=False)))
        super().append(change, columns, placement)

    def rows(self, ids: np.ndarray) -> list[Any]:
        """The stored objects themselves. They are never changed, only replaced."""
        return [self._rows[cell] for cell in self.timeline.cells_of(ids).tolist()]

    def clear(self, change: Change) -> None:
        super().clear(change)
        change.keep(list(self._rows.values()))
        change.call(self._rows.clear)
