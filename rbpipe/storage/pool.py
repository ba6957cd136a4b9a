"""Reusable memory for large leaves, whose page faults would otherwise cost more than their copy."""

import functools
import weakref
from collections import deque
from collections.abc import Callable

import torch

from rbpipe.storage.arena import zeros

LARGE_LEAF = 1 << 18


class LeafPool:
    """Lends tensors of one shape. Memory comes back only once no tensor or view refers to it."""

    def __init__(self, shape: torch.Size, dtype: torch.dtype, spare: int = 4) -> None:
        self._shape, self._dtype = shape, dtype
        self._idle: deque[memoryview] = deque(maxlen=spare)

    def __call__(self) -> torch.Tensor:
        try:
            block = self._idle.pop()
        except IndexError:
            size = self._shape.numel() * self._dtype.itemsize
            padded = zeros((size + 64,), "u1")
            block = padded[-padded.ctypes.data % 64 :][:size].data
        # The tensor's storage keeps `lease` alive, so its death means that the last user is gone.
        lease = memoryview(block)
        weakref.finalize(lease, self._idle.append, block).atexit = False
        return torch.frombuffer(lease, dtype=self._dtype).view(self._shape)


def leaf_allocator(
    shape: torch.Size, dtype: torch.dtype, device: torch.device | None, pinned: bool
) -> Callable[[], torch.Tensor]:
    if device is not None or pinned:
        # Torch's own caches reuse this memory, once every copy that reads it has finished. Only
        # they also see the copies that a user starts.
        return lambda: torch.empty(shape, dtype=dtype, device=device or "cpu", pin_memory=pinned)
    if shape.numel() * dtype.itemsize >= LARGE_LEAF:
        return LeafPool(shape, dtype)
    with torch.inference_mode(False):
        return functools.partial(torch.empty_like, torch.empty(shape, dtype=dtype, device="cpu"))
