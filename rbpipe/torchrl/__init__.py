"""TorchRL's replay buffers by their names, signatures and behaviour. See docs/migrating.md.

Example:
    >>> import torch
    >>> from tensordict import TensorDict
    >>> from rbpipe.torchrl import LazyTensorStorage, TensorDictReplayBuffer  # was torchrl.data
    >>> buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(100), batch_size=4)
    >>> buffer.extend(TensorDict(observation=torch.zeros(3, 5), batch_size=3))
    tensor([0, 1, 2])
    >>> buffer.sample()["observation"].shape
    torch.Size([4, 5])
"""

import importlib
from typing import Any

from rbpipe.torchrl.buffers import ReplayBuffer
from rbpipe.torchrl.hindsight import HERReplayBuffer, HindsightStrategy
from rbpipe.torchrl.lists import LazyStackStorage, ListStorage
from rbpipe.torchrl.samplers import (
    ConsumingSampler,
    PrioritizedSampler,
    PromptGroupSampler,
    RandomSampler,
    SamplerWithoutReplacement,
    StalenessAwareSampler,
)
from rbpipe.torchrl.slices import (
    PrioritizedSliceSampler,
    SliceSampler,
    SliceSamplerWithoutReplacement,
)
from rbpipe.torchrl.storages import (
    CompressedListStorage,
    LazyMemmapStorage,
    LazyTensorStorage,
    TensorStorage,
)
from rbpipe.torchrl.variants import (
    PrioritizedReplayBuffer,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from rbpipe.torchrl.writers import (
    RoundRobinWriter,
    TensorDictMaxValueWriter,
    TensorDictRoundRobinWriter,
)

__all__ = [
    "CompressedListStorage",
    "ConsumingSampler",
    "HERReplayBuffer",
    "HindsightStrategy",
    "LazyMemmapStorage",
    "LazyStackStorage",
    "LazyTensorStorage",
    "ListStorage",
    "PrioritizedReplayBuffer",
    "PrioritizedSampler",
    "PrioritizedSliceSampler",
    "PromptGroupSampler",
    "RandomSampler",
    "ReplayBuffer",
    "RoundRobinWriter",
    "SamplerWithoutReplacement",
    "SliceSampler",
    "SliceSamplerWithoutReplacement",
    "StalenessAwareSampler",
    "TensorDictMaxValueWriter",
    "TensorDictPrioritizedReplayBuffer",
    "TensorDictReplayBuffer",
    "TensorDictRoundRobinWriter",
    "TensorStorage",
]
_SCHEDULERS = ("LambdaScheduler", "LinearScheduler", "SchedulerList", "StepScheduler")


def __getattr__(name: str) -> Any:
    """TorchRL's own schedulers work on these buffers, so they are handed on."""
    if name not in _SCHEDULERS:
        raise AttributeError(f"rbpipe.torchrl has no {name}. See docs/migrating.md.")
    return getattr(importlib.import_module("torchrl.data.replay_buffers.scheduler"), name)
