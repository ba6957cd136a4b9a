"""Rows with no schema: ragged tensors and Python objects."""

import copy
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, is_tensor_collection

from rbpipe.batch import BOOKKEEPING, Batch
from rbpipe.schema import Columns
from rbpipe.storage.arena import Directory
from rbpipe.storage.table import Table
from rbpipe.timeline import HEAD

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

    def _append(
        self, columns: Columns, streams: np.ndarray, sources: np.ndarray, count: int
    ) -> None:
        timeline, head = self.timeline, self.timeline.clock[0, HEAD]
        cells = timeline.cells_of(timeline.ids_between(0, head, head + count)).tolist()
        super()._append(columns, streams, sources, count)
        self._rows.update(zip(cells, columns[OBJECTS][sources[0] :], strict=False))

    def rows(self, ids: np.ndarray) -> list[Any]:
        """The stored objects themselves. They are never changed, only replaced."""
        return [self._rows[cell] for cell in self.timeline.cells_of(ids).tolist()]

    def clear(self) -> None:
        super().clear()
        self._rows.clear()
