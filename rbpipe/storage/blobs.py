"""Fields of ``bytes``."""

from typing import Any

import numpy as np
import torch

from rbpipe.batch import strings_for
from rbpipe.kernels.heap import Values
from rbpipe.schema import Field
from rbpipe.storage.apart import InHeap
from rbpipe.storage.columns import as_objects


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
