"""Kinds of column whose values do not fit a record."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from rbpipe.arguments import Key
from rbpipe.atomic import Change
from rbpipe.schema import Columns
from rbpipe.timeline import Runs


class Column(ABC):
    """Keeps the values of some fields beside the records, which hold an int64 *handle* for each.

    A field that is not in the schema has no place in a record, and the row's id is its handle.
    Every method but ``decode`` is called under the lock.
    """

    keys: list[Key]
    is_overgrown = False  # whether it is time to `sweep`

    def encode(self, values: Any) -> Any:
        """One field of a write, as the table is to append it."""
        return values

    def append(self, change: Change, rows: Runs, columns: Columns, source: int) -> None:
        """These rows get the encoded values from ``source`` on."""
        return

    @abstractmethod
    def fetch(self, handles: np.ndarray) -> Any:
        """Whatever ``decode`` needs, in a form that no later write changes."""

    @abstractmethod
    def decode(self, fetched: Any, shape: torch.Size) -> Any:
        """A batch's values."""

    @abstractmethod
    def export(self, handles: np.ndarray) -> dict[str, Any]:
        """What a checkpoint's chunk must hold beside these handles."""

    def sweep(self, in_use: Iterable[np.ndarray], rows: int) -> None:
        """Forget the values of all other handles."""
        return

    def clear(self, change: Change) -> None:
        """Every row is being dropped."""
        return
