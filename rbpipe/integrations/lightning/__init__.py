"""Feeding a Lightning trainer, and resuming with it."""

from rbpipe.integrations.lightning.datamodule import ReplayDataModule

__all__ = ["ReplayDataModule"]
