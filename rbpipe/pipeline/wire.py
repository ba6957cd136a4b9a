"""Batches for another process, by value. A shared-memory file for each tensor costs far more."""

import io
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from rbpipe.batch import Batch, new_batch
from rbpipe.rows.convert import NUMPY_DTYPES

_WORTH_SHARING = 1 << 18  # bytes
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def _tensor(array: np.ndarray, dtype: torch.dtype | None = None) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor if dtype is None else tensor.view(dtype)


def _batch(entries: dict[str, Any], size: tuple[int, ...], device: Any, names: Any) -> Batch:
    batch = new_batch(entries, torch.Size(size), device)
    if names is not None:
        batch.names = names
    return batch


def _reduced(batch: Batch, entries: dict[str, Any]) -> Any:
    if batch.unmarked_starts is not None or batch.is_locked:
        return batch.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    names = batch.names if batch._has_names() else None  # noqa: SLF001
    return _batch, (entries, tuple(batch.batch_size), batch.device, names)


def _by_value(tensor: torch.Tensor) -> Any:
    """``NotImplemented`` if it is more than an array on the host."""
    try:
        if tensor.dtype in NUMPY_DTYPES:
            return _tensor, (tensor.numpy(),)
        return _tensor, (tensor.view(_SAME_WIDTH[tensor.dtype.itemsize]).numpy(), tensor.dtype)
    except (KeyError, RuntimeError, TypeError):
        return NotImplemented


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is Batch:
            return _reduced(value, dict(value.items()))
        return _by_value(value) if type(value) is torch.Tensor else NotImplemented


def dumps(value: Any, take_buffer: Callable[[pickle.PickleBuffer], None] | None = None) -> bytes:
    """For ``pickle.loads``. With ``take_buffer``, the tensors' bytes go to that, with no copy."""
    file = io.BytesIO()
    _Pickler(file, protocol=5, buffer_callback=take_buffer).dump(value)
    return file.getvalue()


class _Reduced(NamedTuple):
    reduction: Any

    def __reduce_ex__(self, _: Any) -> Any:
        return self.reduction


def _for_parent(batch: Batch) -> Any:
    """From a stock DataLoader's worker, only large tensors are shared."""
    if get_worker_info() is None:
        return batch.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    entries = dict(batch.items())
    for name, leaf in entries.items():
        is_small = type(leaf) is torch.Tensor and leaf.numel() * leaf.itemsize < _WORTH_SHARING
        if is_small and (reduction := _by_value(leaf)) is not NotImplemented:
            entries[name] = _Reduced(reduction)
    return _reduced(batch, entries)


ForkingPickler.register(Batch, _for_parent)
