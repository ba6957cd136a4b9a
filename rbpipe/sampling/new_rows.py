"""What a retention rule may know of the rows that are being written."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from rbpipe.arguments import Key, KeyLike, as_key, spell
from rbpipe.sampling.rows import as_numpy, field_of_objects
from rbpipe.schema import Schema
from rbpipe.storage.objects import OBJECTS


class NewRows:
    """``new[key]`` gives a field as ``rows.read`` does, and ``len(new)`` counts the rows."""

    def __init__(self, schema: Schema, column: Callable[[Key], Any], count: int) -> None:
        self._schema, self._column, self._count = schema, column, count
        self.wanted_by = ""  # for messages

    def for_the(self, wanted_by: str) -> Self:
        self.wanted_by = wanted_by
        return self

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, key: KeyLike) -> np.ndarray:
        if self._schema.fields:
            field = self._schema.field(key, self.wanted_by)
            return as_numpy(self._column(field.key)).copy()
        return field_of_objects(self._column(OBJECTS), key, self.wanted_by)

    def least(self, key: KeyLike) -> np.ndarray:
        """Each row's least value in that field, or NaN if it has none."""
        values = self[key]
        rows = values if values.dtype.hasobject else [values]
        if any(np.asarray(row).dtype.kind not in "biuf" for row in rows):
            raise ValueError(f"{self.wanted_by} needs numbers in {spell(as_key(key))}.")
        if values.dtype.hasobject or not values.size:
            return np.array([np.min(row) if np.size(row) else np.nan for row in values], np.float64)
        return values.reshape(len(values), -1).min(axis=1).astype(np.float64)
