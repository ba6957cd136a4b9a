"""TorchRL's buffers that add keys to their batches, or come with priorities."""

from typing import Any

import torch
from tensordict import is_tensor_collection

from rbpipe.torchrl import samplers
from rbpipe.torchrl.buffers import HIGHEST, ReplayBuffer
from rbpipe.torchrl.containers import spread, without_bookkeeping
from rbpipe.torchrl.likeness import base_like
from rbpipe.torchrl.lists import ListStorage
from rbpipe.torchrl.options import made, nested_key, reduced


class TensorDictReplayBuffer(ReplayBuffer, base_like("TensorDictReplayBuffer")):  # type: ignore[misc]
    """Its batches have ``index`` and the like, and ``priority_key`` gives rows their priorities."""

    _adds_keys = True

    def __init__(self, *, priority_key: Any = "td_error", **options: Any) -> None:
        self.priority_key = nested_key(priority_key)
        super().__init__(**options)

    def _write(self, data: Any, time_axes: int, reads_priorities: bool) -> Any:
        index = super()._write(without_bookkeeping(data), time_axes, reads_priorities)
        usual = TensorDictReplayBuffer.update_tensordict_priority
        is_overridden = type(self).update_tensordict_priority is not usual
        if is_overridden and not time_axes and data is not None:  # TorchRL's add calls it
            row = data.copy().set("index", spread(torch.as_tensor(index), data))
            self.update_tensordict_priority(row)
        return index

    def _priorities_in(self, data: Any, axes: int) -> torch.Tensor | None:
        errors = data.get(self.priority_key, None) if is_tensor_collection(data) else None
        if errors is None:
            return None
        priorities = reduced(errors.detach(), axes, self._sampler.reduction)
        if not (priorities.isfinite() & (priorities >= 0)).all():
            raise ValueError(f"{self.priority_key} has a negative or infinite value, or a NaN.")
        return priorities

    def update_tensordict_priority(self, data: Any) -> None:
        if isinstance(self._sampler, samplers.PrioritizedSampler):
            index, errors = data.get("index"), data.get(self.priority_key, None)
            axes = min(index.ndim, 1) if self._storage.ndim == 1 else index.ndim - 1
            if errors is None:
                errors = self._counts[HIGHEST].expand(index.shape[:axes])
            elif errors.ndim > axes:
                errors = reduced(errors, axes, self._sampler.reduction)
            if self._storage.ndim == 1 and index.ndim > 1:
                index = index.flatten(1)[:, 0]
            self.update_priority(index, errors)


def _prioritized(
    alpha: float, beta: float, eps: float, reduction: str, options: dict[str, Any]
) -> dict[str, Any]:
    storage = made(options.pop("storage", None))
    storage = ListStorage(1000) if storage is None else storage
    options.pop("dtype", None)
    if options.get("sampler") is None:
        options["sampler"] = samplers.PrioritizedSampler(
            storage.max_size, alpha, beta, eps, reduction=reduction
        )
    return options | {"storage": storage}


class PrioritizedReplayBuffer(ReplayBuffer, base_like("PrioritizedReplayBuffer")):  # type: ignore[misc]
    def __init__(self, *, alpha: float, beta: float, eps: float = 1e-8, **options: Any) -> None:
        super().__init__(**_prioritized(alpha, beta, eps, "max", options))


class TensorDictPrioritizedReplayBuffer(
    TensorDictReplayBuffer,
    base_like("TensorDictPrioritizedReplayBuffer"),  # type: ignore[misc]
):
    def __init__(
        self,
        *,
        alpha: float,
        beta: float,
        eps: float = 1e-8,
        reduction: str = "max",
        **options: Any,
    ) -> None:
        if options.get("sampler") is not None:
            raise TypeError(
                "TensorDictPrioritizedReplayBuffer makes its own sampler from alpha and beta. "
                "Give yours to a TensorDictReplayBuffer."
            )
        super().__init__(**_prioritized(alpha, beta, eps, reduction, options))
