"""Values of any length: ``ragged=`` fields, kept without padding, and fields of ``bytes``."""

from typing import Any

import numpy as np
import torch

from rbpipe.batch import strings_for
from rbpipe.kernels.heap import Values
from rbpipe.rows.convert import as_bytes
from rbpipe.rows.ragged import Ragged, lengths_from
from rbpipe.rows.schema import Field
from rbpipe.storage.columns.column import InHeap, as_objects


def _as_ragged(values: Values, field: Field, shape: Any = None) -> Ragged:
    if len(values.data):
        items = torch.from_numpy(values.data).view(field.dtype).view(-1, *field.shape)
    else:
        items = torch.empty((0, *field.shape), dtype=field.dtype, device="cpu")
    return Ragged(items, values.ends // field.nbytes, tuple(shape or values.ends.shape))


class RaggedRows(InHeap):
    """The field's shape is that of one item."""

    def encode(self, values: Ragged) -> torch.Tensor:
        data, ends = as_bytes(values.items).numpy().ravel(), values.ends * self.field.nbytes
        return torch.from_numpy(self.heap.put(Values(data, ends, np.zeros_like(ends))))

    def lengths(self, handles: np.ndarray) -> np.ndarray:
        return lengths_from(self.heap.ends(handles)) // self.field.nbytes

    def fetch(self, handles: np.ndarray) -> Values:
        return self.heap.get(handles)

    def decode(self, fetched: Values, leaves: list[torch.Tensor]) -> list[Any]:
        if len(leaves) == 1:
            return [_as_ragged(fetched, self.field, leaves[0].shape)]
        whole, rows = _as_ragged(fetched, self.field), np.arange(len(fetched.ends))
        parts = (whole[own] for own in np.split(rows, len(leaves)))
        return [Ragged(part.items, part.ends, tuple(leaves[0].shape)) for part in parts]

    def values(self, handles: np.ndarray) -> Ragged:
        return _as_ragged(self.fetch(handles.ravel()), self.field)

    @staticmethod
    def load(saved: dict[str, Any], field: Field) -> Ragged:
        values = Values(**saved)
        return _as_ragged(values._replace(data=values.data.copy()), field)


class Blobs(InHeap):
    def encode(self, values: np.ndarray) -> torch.Tensor:
        handles = self.heap.put(Values.of(values.ravel().tolist()))
        return torch.from_numpy(handles.reshape(values.shape))

    def fetch(self, handles: np.ndarray) -> list[bytes]:
        found = iter(self.heap.get(handles[handles != 0]).strings())
        return [next(found) if handle else b"" for handle in handles.tolist()]

    def decode(self, fetched: list[bytes], leaves: list[torch.Tensor]) -> list[Any]:
        return strings_for(fetched, leaves)

    @staticmethod
    def load(saved: dict[str, Any], field: Field) -> np.ndarray:
        return as_objects(Values(**saved).strings())
