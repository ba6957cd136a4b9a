"""Pinning a batch and moving it to a device, beside the step that uses the one before."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, is_non_tensor, is_tensor_collection

from rbpipe.batch import RowList, new_batch
from rbpipe.cuda import is_for_any_thread, on_stream, pinned


def map_tensors(
    value: Any, function: Callable[[torch.Tensor], torch.Tensor], device: torch.device | None = None
) -> Any:
    """``value`` with ``function`` applied to each tensor. Strings pass at no cost."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if is_non_tensor(value):
        return value
    if isinstance(value, TensorDict):
        entries = {name: map_tensors(item, function, device) for name, item in value.items()}
        batch = new_batch(entries, value.batch_size, device or value.device)
        if any(value.names):
            batch.names = value.names
        return batch
    if is_tensor_collection(value):
        return value.apply(function, device=device or value.device)
    if isinstance(value, RowList):
        rows = (map_tensors(row, function, device) for row in value)
        return RowList(rows, map_tensors(value.info, function, device))
    if isinstance(value, dict):
        return {name: map_tensors(item, function, device) for name, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_tensors(item, function, device) for item in value]
        return getattr(value, "_make", type(value))(items)
    return value


def can_pin(wanted: bool) -> bool:
    if wanted and not torch.cuda.is_available():
        warnings.warn("pin_memory=True has no effect, since there is no CUDA device.", stacklevel=3)
        return False
    return wanted


@functools.cache
def _side_stream(device: torch.device) -> Any:
    """One for all passes, since torch caches memory separately for each stream."""
    return torch.cuda.Stream(device)


class _InFlight(NamedTuple):
    batch: Any
    tensors: list[torch.Tensor]
    events: list[Any]


class Transfer:
    """The pipeline's last stage. Create it, and call ``receive``, on the consumer's thread."""

    def __init__(self, device: torch.device | None) -> None:
        self._stream = None
        if device is not None and device.type == "cuda":
            # The current device is a setting of each thread, so it is resolved on this one.
            index = torch.cuda.current_device() if device.index is None else device.index
            device = torch.device("cuda", index)
            self._stream = _side_stream(device)
        self.device = device
        self.pins = device is None or self._stream is not None

    def transfer(self, batch: Any) -> Any:
        device, stream = self.device, self._stream
        if device is None:
            return map_tensors(batch, pinned)
        if stream is None:
            return self._moved(batch) if is_for_any_thread(device) else batch
        tensors, streams = [], {stream}

        def send(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.is_cpu:
                with on_stream(stream):
                    tensors.append(pinned(tensor).to(device, non_blocking=True))
            else:  # a stage or a gather made it, on this thread's own stream
                tensors.append(tensor.to(device))
                streams.add(torch.cuda.current_stream(device))
            return tensors[-1]

        moved = map_tensors(batch, send, device)
        return _InFlight(moved, tensors, [each.record_event() for each in streams])

    def _moved(self, batch: Any) -> Any:
        return map_tensors(batch, lambda tensor: tensor.to(self.device), self.device)

    def receive(self, arrival: Any) -> Any:
        if not isinstance(arrival, _InFlight):
            return arrival if is_for_any_thread(self.device) else self._moved(arrival)
        stream = torch.cuda.current_stream(self.device)
        for event in arrival.events:
            stream.wait_event(event)  # the GPU waits; the host does not
        for tensor in arrival.tensors:
            tensor.record_stream(stream)  # or its memory could be reused while the step reads it
        return arrival.batch
