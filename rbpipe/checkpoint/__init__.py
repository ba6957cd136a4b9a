"""Saving and loading: a checkpoint is a set of named parts, each a safetensors blob."""

from rbpipe.checkpoint.manifest import CheckpointError
from rbpipe.checkpoint.refilling import storage_for

__all__ = ["CheckpointError", "storage_for"]
