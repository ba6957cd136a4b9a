"""``sample((groups, size))``: several full batches as one."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from tensordict import is_tensor_collection

from rbpipe.arguments import MOST_AT_ONCE, MOST_IN_A_BATCH, count
from rbpipe.batch import RowList, loadable
from rbpipe.passes.source import Planned
from rbpipe.rows.ragged import padded_alike
from rbpipe.sampling.orders import check_epochs_in_a_batch
from rbpipe.sampling.plans import NothingToSample

_MOST_LEFT_OUT = 1000


def sample_groups(
    take: Callable[[int, float | None], tuple[Any, Planned]],
    can_fill_up: bool,
    shape: Sequence[int],
    timeout: float | None,
    with_info: bool,
) -> tuple[Any, dict[str, torch.Tensor]]:
    if len(shape) != 2:
        raise ValueError(f"batch_size is a number or (groups, size), not {shape!r}.")
    groups = count("groups", shape[0], most=MOST_AT_ONCE)
    size = count("batch_size", shape[1], most=MOST_IN_A_BATCH // groups)
    started = time.monotonic()

    def full_batch() -> tuple[Any, Any]:
        """An epoch's short last batch is filled up from the next epoch, or else left out."""
        batches, infos, lacking, left_out = [], [], size, 0
        while lacking:
            left = timeout and max(started + timeout - time.monotonic(), 0)
            batch, planned = take(lacking, left)
            if planned.rows == lacking or can_fill_up:
                batches.append(batch)
                infos.append(planned.info() if with_info else {})
                lacking -= planned.rows
                check_epochs_in_a_batch(len(batches))
            elif (left_out := left_out + 1) > _MOST_LEFT_OUT:
                raise NothingToSample(
                    f"The epochs give no full batch of {size} steps for a group. Write more, or "
                    "give the sampler slice_len in place of num_slices."
                )
        if len(batches) == 1:
            return batches[0], infos[0]
        return _joined(torch.cat, batches), _joined(torch.cat, infos)

    batches, infos = zip(*(full_batch() for _ in range(groups)), strict=True)
    return _joined(torch.stack, batches), _joined(torch.stack, infos)


def _joined(join: Callable[[Any], Any], parts: Sequence[Any]) -> Any:
    first = parts[0]
    if isinstance(first, torch.Tensor) or is_tensor_collection(first):
        padded_alike(parts)
        return loadable(join(parts))
    if isinstance(first, RowList):
        rows = parts if join is torch.stack else [row for part in parts for row in part]
        return RowList(rows, _joined(join, [part.info for part in parts]))
    if isinstance(first, dict):
        return {name: _joined(join, [part[name] for part in parts]) for name in first}
    if isinstance(first, tuple | list):
        items = [_joined(join, each) for each in zip(*parts, strict=True)]
        return getattr(first, "_make", type(first))(items)
    raise TypeError(
        f"A stage has made a {type(first).__name__} of the batch, and those cannot be stacked. "
        "Return tensors, or call sample() for each batch."
    )
