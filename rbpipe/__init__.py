"""A replay buffer for PyTorch that is also a proper data pipeline."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from rbpipe.buffer import ReplayBuffer, TensorDictPrioritizedReplayBuffer, TensorDictReplayBuffer
from rbpipe.checkpoint import CheckpointError
from rbpipe.loader import ReplayLoader
from rbpipe.mixture import Mixture
from rbpipe.pipeline.stage import Stage
from rbpipe.retention.rules import KeepBest, MaxStaleness, MaxUses, Reservoir, Retention
from rbpipe.sampling.plans import NothingToSample
from rbpipe.sampling.queues import GroupSampler, QueueSampler
from rbpipe.sampling.rows import Rows
from rbpipe.sampling.samplers import (
    PrioritizedSampler,
    PrioritizedSliceSampler,
    RandomSampler,
    Sampler,
    SamplerWithoutReplacement,
    SliceSampler,
    SliceSamplerWithoutReplacement,
)
from rbpipe.storage.storages import LazyMemmapStorage, LazyTensorStorage, ListStorage
from rbpipe.store.limiter import BufferFinished, RateLimiter
from rbpipe.views import (
    FrameStack,
    Goal,
    Hindsight,
    Jagged,
    NStep,
    ReturnToGo,
    Select,
    Timestep,
    Window,
)
from rbpipe.views.taps import Tap
from rbpipe.views.view import Fields, View

if TYPE_CHECKING:
    from rbpipe.datasets import (
        MinariExperienceReplay,
        Normalize,
        field_stats,
        load_dataset,
        observation_stats,
        split_dataset,
    )
    from rbpipe.datasets.exporting import export_minari
    from rbpipe.gym import GymCollector
    from rbpipe.integrations.lightning import ReplayDataModule
    from rbpipe.ray import RayReplayBuffer

# These bring in other large libraries, so they load on first use.
_LAZY = {
    "GymCollector": "gym",
    "MinariExperienceReplay": "datasets",
    "Normalize": "datasets",
    "RayReplayBuffer": "ray",
    "ReplayDataModule": "integrations.lightning",
    "export_minari": "datasets.exporting",
    "field_stats": "datasets",
    "load_dataset": "datasets",
    "observation_stats": "datasets",
    "split_dataset": "datasets",
}

__all__ = [
    "BufferFinished",
    "CheckpointError",
    "Fields",
    "FrameStack",
    "Goal",
    "GroupSampler",
    "GymCollector",
    "Hindsight",
    "Jagged",
    "KeepBest",
    "LazyMemmapStorage",
    "LazyTensorStorage",
    "ListStorage",
    "MaxStaleness",
    "MaxUses",
    "MinariExperienceReplay",
    "Mixture",
    "NStep",
    "Normalize",
    "NothingToSample",
    "PrioritizedSampler",
    "PrioritizedSliceSampler",
    "QueueSampler",
    "RandomSampler",
    "RateLimiter",
    "RayReplayBuffer",
    "ReplayBuffer",
    "ReplayDataModule",
    "ReplayLoader",
    "Reservoir",
    "Retention",
    "ReturnToGo",
    "Rows",
    "Sampler",
    "SamplerWithoutReplacement",
    "Select",
    "SliceSampler",
    "SliceSamplerWithoutReplacement",
    "Stage",
    "Tap",
    "TensorDictPrioritizedReplayBuffer",
    "TensorDictReplayBuffer",
    "Timestep",
    "View",
    "Window",
    "export_minari",
    "field_stats",
    "load_dataset",
    "observation_stats",
    "split_dataset",
]


def _is_installed(package: str) -> bool:
    try:
        return importlib.util.find_spec(package) is not None
    except (ImportError, ValueError):  # an import hook forbids it, or a mock stands in for it
        return False


# `from rbpipe import *` loads every name, and this one cannot load without its extra.
if not _is_installed("ray"):
    __all__.remove("RayReplayBuffer")


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'rbpipe' has no attribute {name!r}")
    return getattr(importlib.import_module(f"rbpipe.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
