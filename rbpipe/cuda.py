"""CUDA's current device and stream belong to a thread. These carry work from one to another."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")


class Seat:
    """This thread's stream on ``device`` or on its current GPU, for a thread that stands in."""

    def __init__(self, device: torch.device | None = None) -> None:
        self.thread, self._stream = threading.get_ident(), None
        if torch.cuda.is_initialized():
            self._stream = torch.cuda.current_stream(device if _is_cuda(device) else None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Seat, ()

    def call(self, function: Callable[..., Result], *args: Any) -> Result:
        if self._stream is None or threading.get_ident() == self.thread:
            return function(*args)
        with on_stream(self._stream):
            return function(*args)


@contextlib.contextmanager
def on_stream(stream: Any) -> Iterator[None]:
    """Leaving ``torch.cuda.stream`` opens a context on the GPU that was current before it."""
    with torch.cuda.device(stream.device):
        is_current = stream == torch.cuda.current_stream()
        with contextlib.nullcontext() if is_current else torch.cuda.stream(stream):
            yield


def for_new_threads(gpu: torch.device | None) -> Callable[[], None]:
    """What a new thread calls first. It would use the first GPU, and not this or the current."""
    number = gpu.index if gpu is not None and _is_cuda(gpu) else None
    if number is None and torch.cuda.is_initialized():
        number = torch.cuda.current_device()
    return functools.partial(torch.cuda.set_device, number) if number else lambda: None


def is_for_any_thread(device: torch.device | None) -> bool:
    """Torch can crash when two threads use one of Apple's GPUs."""
    return device is None or device.type in ("cpu", "cuda")


def _is_cuda(device: torch.device | None) -> bool:
    return device is not None and device.type == "cuda"


class Turns:
    """Orders the uses of some memory on a device, whichever streams they come from."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, None

    def take(self) -> None:
        if _is_cuda(self._device):
            stream: Any = torch.cuda.current_stream(self._device)
            if self._stream is not None and self._stream != stream:
                stream.wait_stream(self._stream)
            self._stream = stream

    def read(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy, on this thread's stream, of a tensor that was made in an earlier turn."""
        self.take()
        if self._stream is not None:
            tensor.record_stream(self._stream)  # or its memory could be reused before the copy
        return tensor.clone()


def pinned(tensor: torch.Tensor) -> torch.Tensor:
    """It is free if the tensor is pinned already."""
    if not tensor.is_cpu:
        return tensor
    # Pinning keeps the strides, and cannot write to those of an expanded tensor.
    is_expanded = tensor.layout is torch.strided and 0 in tensor.stride()
    return (tensor.contiguous() if is_expanded else tensor).pin_memory()


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The host does not wait, and the caller may reuse the tensor's memory at once."""
    if not (tensor.is_cpu and _is_cuda(device)):
        return tensor.to(device)
    staged = tensor.clone() if tensor.is_pinned() else tensor
    return pinned(staged).to(device, non_blocking=True)


class Download:
    """A tensor's present values on their way to the host, which does not wait until it asks."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._values = tensor.detach().to("cpu", non_blocking=tensor.is_cuda, copy=True)
        self._arrived = None
        if tensor.is_cuda:
            self._arrived = torch.cuda.current_stream(tensor.device).record_event()

    def values(self) -> torch.Tensor:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._values

    def zeros(self) -> torch.Tensor:
        return torch.zeros(self._values.shape, dtype=self._values.dtype, device="cpu")
