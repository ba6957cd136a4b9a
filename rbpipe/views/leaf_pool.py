"""Reusable memory for large leaves, whose page faults would otherwise cost more than their copy."""

import functools
import sys
from collections import deque
from collections.abc import Callable

import torch
from torch._C._dynamo.guards import _empty_strided_cpu  # type: ignore[attr-defined]

LARGE_LEAF = 1 << 18
_WATCHED, _SPARE = 32, 4


class _Block:
    """Memory that torch owns, so that a leaf made of it can do all that any tensor can."""

    def __init__(self, nbytes: int) -> None:
        self.storage = torch.UntypedStorage(nbytes, device="cpu")
        self._when_new = self._state()

    def _state(self) -> tuple[int, ...]:
        storage = self.storage
        tensors = torch._C._storage_Use_Count(storage._cdata)  # noqa: SLF001
        return tensors, sys.getrefcount(storage), storage.data_ptr(), storage.nbytes()

    def is_idle(self) -> bool:
        """Whether nothing refers to it, and it was neither resized nor moved to shared memory."""
        return self._state() == self._when_new


class LeafPool:
    """Lends tensors of one shape. Memory comes back only once no tensor or view refers to it."""

    def __init__(self, shape: torch.Size, dtype: torch.dtype) -> None:
        self._shape, self._dtype = shape, dtype
        self._blocks: deque[_Block] = deque(maxlen=_WATCHED)

    def __call__(self) -> torch.Tensor:
        idle = [block for block in self._blocks if block.is_idle()]
        block = idle[-1] if idle else _Block(self._shape.numel() * self._dtype.itemsize)
        for unwatched in idle[:-_SPARE] + idle[-1:]:
            self._blocks.remove(unwatched)
        leaf = torch.empty(0, dtype=self._dtype, device="cpu")
        leaf.set_(block.storage, 0, self._shape)  # type: ignore[call-overload]
        self._blocks.append(block)
        return leaf


def leaf_allocator(
    shape: torch.Size, dtype: torch.dtype, device: torch.device | None, pinned: bool
) -> Callable[[], torch.Tensor]:
    if device is not None or pinned:
        # Torch's own caches reuse this memory, once every copy that reads it has finished. Only
        # they also see the copies that a user starts.
        return lambda: torch.empty(shape, dtype=dtype, device=device or "cpu", pin_memory=pinned)
    if shape.numel() * dtype.itemsize >= LARGE_LEAF:
        return LeafPool(shape, dtype)
    # What torch's compiled code allocates with. It skips the dispatcher, and takes half the time.
    strides = torch.empty(shape, device="meta").stride()
    return functools.partial(_empty_strided_cpu, tuple(shape), strides, dtype)
