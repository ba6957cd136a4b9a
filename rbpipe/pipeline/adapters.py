"""Batches as a DataPipe or a DataLoader of ``torch.utils.data``."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe


class _Opaque:
    """A DataLoader walks a DataPipe's graph by pickling every attribute that is a collection."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self.batches = batches


class BatchPipe(IterDataPipe[Any]):
    def __init__(self, batches: Iterable[Any]) -> None:
        self._source = _Opaque(batches)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._source.batches)


class BatchLoader(DataLoader[Any]):
    """Hands a loader's batches on. Its dataset only tells frameworks to add no sampler."""

    def __init__(self, loader: Any, dataset: IterableDataset[Any]) -> None:
        super().__init__(dataset, batch_size=None)
        self._loader = loader

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Any:
        return iter(self._loader)

    def state_dict(self) -> Any:
        return self._loader.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self._loader.load_state_dict(state)
