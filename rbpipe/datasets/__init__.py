"""Offline datasets as replay buffers."""

from rbpipe.datasets.loading import MinariExperienceReplay, load_dataset, split_dataset
from rbpipe.datasets.normalize import Normalize
from rbpipe.datasets.statistics import field_stats, observation_stats

__all__ = [
    "MinariExperienceReplay",
    "Normalize",
    "field_stats",
    "load_dataset",
    "observation_stats",
    "split_dataset",
]
