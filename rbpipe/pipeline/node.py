"""Batches as a ``torchdata.nodes`` node."""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torchdata.nodes import BaseNode

from rbpipe.cuda import Seat


class BatchNode(BaseNode[Any]):
    def __init__(
        self,
        batches: Iterable[Any],
        save: Callable[[], Any],
        restore: Callable[[Any], None],
        device: torch.device | None,
    ) -> None:
        super().__init__()
        self._batches, self._save, self._restore = batches, save, restore
        self._iterator: Iterator[Any] = iter(())
        self._device, self._seat = device, Seat(device)  # a Prefetcher reads on its own thread

    def reset(self, initial_state: dict[str, Any] | None = None) -> None:
        super().reset(initial_state)
        if self._seat.thread == threading.get_ident():
            self._seat = Seat(self._device)
        if initial_state is not None:
            self._seat.call(self._restore, initial_state)
        self._iterator = iter(self._batches)

    def next(self) -> Any:
        return self._seat.call(next, self._iterator)

    def get_state(self) -> Any:
        return self._save()
