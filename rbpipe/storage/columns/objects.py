"""Rows with no schema: ragged tensors and Python objects."""

import copy
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, is_tensor_collection

from rbpipe.batch import BOOKKEEPING, Batch
from rbpipe.storage.arena import Directory
from rbpipe.storage.columns.column import Column
from rbpipe.storage.timeline import Timeline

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


class Objects(Column):
    """Whole rows, in a dict by cell. They are never changed, only replaced."""

    def __init__(self, directory: Directory, timeline: Timeline) -> None:
        self.keys, self._timeline = [OBJECTS], timeline
        self._rows: dict[int, Any] = directory.arrays.setdefault("objects", {})

    def put(self, cells: np.ndarray, rows: list[Any]) -> None:
        self._rows.update(zip(cells.tolist(), rows, strict=True))

    def fetch(self, handles: np.ndarray) -> list[Any]:
        return [self._rows[cell] for cell in self._timeline.cells_of(handles).tolist()]

    def decode(self, fetched: list[Any], leaves: list[torch.Tensor]) -> list[Any]:
        return [list(map(independent, fetched))]

    def export(self, handles: np.ndarray) -> dict[str, Any]:
        return {"objects": self.fetch(handles)}

    def clear(self) -> None:
        self._rows.clear()
