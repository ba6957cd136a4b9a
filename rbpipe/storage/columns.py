"""Kinds of column whose values do not fit a record."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from rbpipe.arguments import Key


class Column(ABC):
    """Keeps the values of some fields beside the records, which hold an int64 *handle* for each.

    A field that is not in the schema has no place in a record, and the row's id is its handle.
    Every method but ``decode`` is called under the lock.
    """

    keys: list[Key]
    is_overgrown = False  # whether it is time to `sweep`
    fills_tensors = False  # whether `decode` wants tensors of the field's own type and shape

    def encode(self, values: Any) -> Any:
        """One field of a write, as the table is to append it."""
        return values

    @abstractmethod
    def fetch(self, handles: np.ndarray) -> Any:
        """Whatever ``decode`` needs for these flat handles, in a form that no write changes."""

    @abstractmethod
    def decode(self, fetched: Any, leaves: list[torch.Tensor]) -> list[Any]:
        """The values of some leaves of a batch, whose handles were fetched together.

        The leaves hold those handles, unless the column ``fills_tensors``.
        """

    def values(self, handles: np.ndarray) -> Any:
        """As they were written: a tensor, or an array of objects."""
        return as_objects(self.fetch(handles.ravel())).reshape(handles.shape)

    def export(self, handles: np.ndarray) -> dict[str, Any]:
        """What a checkpoint's chunk must hold beside these handles."""
        return {}

    def sweep(self, in_use: Iterable[np.ndarray], rows: int) -> None:
        """Forget the values of all other handles."""
        return

    def clear(self) -> None:
        """Every row is being dropped."""
        return


def as_objects(items: list[Any]) -> np.ndarray:
    return np.fromiter(items, object, len(items))
