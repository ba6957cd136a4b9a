"""Batches as a ``torch.utils.data`` DataPipe."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import IterDataPipe


class _Opaque:
    """A DataLoader walks a DataPipe's graph by pickling every attribute that is a collection."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self.batches = batches


class BatchPipe(IterDataPipe[Any]):
    def __init__(self, batches: Iterable[Any]) -> None:
        self._source = _Opaque(batches)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._source.batches)
