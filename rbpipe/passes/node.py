"""Batches as a ``torchdata.nodes`` node."""

import threading
from typing import Any

from torchdata.nodes import BaseNode

from rbpipe.cuda import Seat
from rbpipe.passes.runner import LATEST, Runner


class BatchNode(BaseNode[Any]):
    def __init__(self, batches: Any, runner: Runner) -> None:
        super().__init__()
        self._batches, self._runner = batches, runner
        self._iterator: Any = None
        self._seat = Seat(runner.settings.device)  # a Prefetcher reads on its own thread

    def reset(self, initial_state: dict[str, Any] | None = None) -> None:
        super().reset(initial_state)
        if self._seat.thread == threading.get_ident():
            self._seat = Seat(self._runner.settings.device)
        self._iterator = iter(self._batches)
        if initial_state is not None:
            own = self._iterator if self._has_state else self._batches
            self._seat.call(own.load_state_dict, initial_state)

    @property
    def _has_state(self) -> bool:
        """Not if a subclass has wrapped the iterator. Then it is the buffer's latest pass."""
        return hasattr(self._iterator, "progress_now")

    def next(self) -> Any:
        return self._seat.call(next, self._iterator)

    def get_state(self) -> Any:
        progress = self._seat.call(self._iterator.progress_now) if self._has_state else LATEST
        return self._runner.late_state(progress)
