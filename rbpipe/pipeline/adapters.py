"""Batches as a DataPipe or a DataLoader of ``torch.utils.data``."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, get_worker_info


class _Opaque:
    """A DataLoader walks a DataPipe's graph by pickling every attribute that is a collection."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self.batches = batches


class BatchPipe(IterDataPipe[Any]):
    def __init__(self, batches: Iterable[Any]) -> None:
        self._source = _Opaque(batches)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._source.batches)

    @property
    def apply_sharding(self) -> Callable[..., None]:
        """With this method, torch refuses a sharding_filter that would split the batches again."""
        if (info := get_worker_info()) is None or info.num_workers == 1:
            raise AttributeError("apply_sharding")
        return self._split

    def _split(self, *_: Any) -> None:
        """Each worker plans only its own share."""

    def __repr__(self) -> str:
        return "rbpipe's DataPipe, which splits itself among workers and takes no sharding_filter"

    __str__ = __repr__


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
