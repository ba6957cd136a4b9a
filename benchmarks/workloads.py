"""The rows that the benchmarks use, and full buffers of them in each library."""

import itertools
import logging
from collections.abc import Iterator
from typing import Any

import cpprb
import numpy as np
import torch
import torchrl.data as torchrl
from tensordict import TensorDict

import rbpipe

ROWS, PIXEL_ROWS, BATCH, EPISODE = 1_000_000, 10_000, 256, 200

logging.getLogger("torchrl").setLevel(logging.WARNING)


def transitions(count: int = 100_000, pixels: bool = False) -> TensorDict:
    """Rows of 166 bytes in 6 leaves; or the same with two 4 x 84 x 84 images as observations."""

    def observations() -> torch.Tensor:
        if pixels:
            return torch.randint(256, (count, 4, 84, 84), dtype=torch.uint8)
        return torch.randn(count, 17)

    done = (torch.arange(1, count + 1) % EPISODE == 0).unsqueeze(1)
    outcome = {
        "observation": observations(),
        "reward": torch.randn(count, 1),
        "terminated": done.clone(),
        "done": done,
    }
    rows = {"observation": observations(), "action": torch.randn(count, 6), "next": outcome}
    return TensorDict(rows, [count])


def as_numpy(rows: TensorDict) -> dict[str, Any]:
    return {
        key: as_numpy(value) if isinstance(value, TensorDict) else value.numpy()
        for key, value in rows.items()
    }


def as_cpprb(rows: TensorDict) -> dict[str, np.ndarray]:
    return as_numpy(rows.flatten_keys("_"))


def as_tensors(batch: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
    return {key: torch.from_numpy(value) for key, value in batch.items()}


def single_rows(convert: Any = TensorDict.clone) -> Iterator[Any]:
    """One episode's rows, over and over, converted ahead of time."""
    return itertools.cycle([convert(row) for row in transitions(EPISODE).unbind(0)])


def full_rbpipe(rows: Any, size: int = ROWS, storage: Any = None, **options: Any) -> Any:
    storage = rbpipe.LazyTensorStorage(size) if storage is None else storage
    return _filled(rbpipe.ReplayBuffer(storage=storage, batch_size=BATCH, **options), rows, size)


def full_torchrl(
    rows: Any,
    size: int = ROWS,
    storage: Any = None,
    plain_dict: bool = False,
    **options: Any,
) -> Any:
    """TorchRL's plain ``ReplayBuffer``, which is faster than its ``TensorDictReplayBuffer``."""
    storage = torchrl.LazyTensorStorage(size) if storage is None else storage
    buffer = torchrl.ReplayBuffer(storage=storage, batch_size=BATCH, **options)
    return _filled(buffer, rows, size, plain_dict)


def torchrl_layouts(
    rows: Any, size: int = ROWS, storage: Any = torchrl.LazyTensorStorage, sampler: Any = None
) -> list[Any]:
    """A buffer of TensorDicts and one of plain dicts: which is faster depends on the work."""
    return [
        full_torchrl(rows, size, storage(size), plain_dict, sampler=sampler and sampler())
        for plain_dict in (False, True)
    ]


def full_cpprb(
    rows: TensorDict, size: int = ROWS, kind: Any = cpprb.ReplayBuffer, **options: Any
) -> Any:
    columns = as_cpprb(rows)
    fields = {key: {"shape": v.shape[1:], "dtype": v.dtype} for key, v in columns.items()}
    buffer = kind(size, fields, **options)
    for _ in range(size // len(rows)):
        buffer.add(**columns)
    return buffer


def _filled(buffer: Any, rows: TensorDict, size: int, plain_dict: bool = False) -> Any:
    for _ in range(size // len(rows)):
        buffer.extend(rows.flatten_keys("_").to_dict() if plain_dict else rows)
    assert len(buffer) == size
    return buffer
