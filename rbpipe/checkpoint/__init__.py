"""Saving and loading: a checkpoint is a set of named parts, each a safetensors blob."""

from rbpipe.checkpoint.loading import storage_for
from rbpipe.checkpoint.manifest import CheckpointError

__all__ = ["CheckpointError", "storage_for"]
