"""Fields of ``bytes``."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from rbpipe.batch import strings_for
from rbpipe.schema import Field
from rbpipe.storage.apart import Apart, Site
from rbpipe.storage.columns import as_objects
from rbpipe.storage.heap import Heap, Values


class Blobs(Apart):
    """Each value as it is, in a heap."""

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._heap = Heap(site.directory, site.name, site.timeline)

    def encode(self, values: np.ndarray) -> torch.Tensor:
        handles = self._heap.put(Values.of(values.ravel().tolist()))
        return torch.from_numpy(handles.reshape(values.shape))

    def fetch(self, handles: np.ndarray) -> list[bytes]:
        found = iter(self._heap.get(handles[handles != 0]).strings())
        return [next(found) if handle else b"" for handle in handles.tolist()]

    def decode(self, fetched: list[bytes], leaves: list[torch.Tensor]) -> list[Any]:
        return strings_for(fetched, leaves)

    def save(self, handles: np.ndarray) -> dict[str, Any]:
        return self._heap.get(handles)._asdict()

    @staticmethod
    def load(saved: dict[str, Any], field: Field) -> np.ndarray:
        return as_objects(Values(**saved).strings())

    @property
    def is_overgrown(self) -> bool:  # type: ignore[override]
        return self._heap.wants_sweep

    def sweep(self, in_use: Iterable[np.ndarray], rows: int) -> None:
        self._heap.sweep(np.concatenate([np.zeros(1, np.int64), *in_use]))
