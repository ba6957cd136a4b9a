"""Runs policies in Gymnasium's environments, to fill a buffer or to score them."""

from rbpipe.gym.collector import GymCollector
from rbpipe.gym.evaluation import evaluate

__all__ = ["GymCollector", "evaluate"]
