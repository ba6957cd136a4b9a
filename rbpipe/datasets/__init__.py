"""Offline datasets as replay buffers."""

from rbpipe.datasets.loading import MinariExperienceReplay, load_dataset, split_dataset
from rbpipe.datasets.statistics import observation_stats

__all__ = ["MinariExperienceReplay", "load_dataset", "observation_stats", "split_dataset"]
