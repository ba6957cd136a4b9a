"""Batches as a ``torchdata.nodes`` node."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torchdata.nodes import BaseNode


class BatchNode(BaseNode[Any]):
    def __init__(
        self, batches: Iterable[Any], save: Callable[[], Any], restore: Callable[[Any], None]
    ) -> None:
        super().__init__()
        self._batches, self._save, self._restore = batches, save, restore
        self._iterator: Iterator[Any] = iter(())

    def reset(self, initial_state: dict[str, Any] | None = None) -> None:
        super().reset(initial_state)
        if initial_state is not None:
            self._restore(initial_state)
        self._iterator = iter(self._batches)

    def next(self) -> Any:
        return next(self._iterator)

    def get_state(self) -> Any:
        return self._save()
