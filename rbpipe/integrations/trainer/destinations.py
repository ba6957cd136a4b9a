"""Finding out before a fit whether its checkpoints can be saved."""

import contextlib
import tempfile
import uuid
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from rbpipe.paths import Place, place
from rbpipe.urls import Url


def check(trainer: Any, writes_rows: bool) -> None:
    """Without rows, only the first rank saves, and a plugin may have paths of its own kind."""
    plugin = trainer.strategy.checkpoint_io
    is_usual = type(getattr(plugin, "checkpoint_io", plugin)) is TorchCheckpointIO
    if trainer.fast_dev_run or not (writes_rows or (is_usual and trainer.is_global_zero)):
        return
    for folder in _folders(trainer):
        try:
            _try_writing(place("The checkpoints' folder", folder))
        except OSError as error:
            raise ValueError(
                f"Checkpoints cannot be saved to {folder}: {error}. Give ModelCheckpoint another "
                "dirpath, or the trainer another default_root_dir."
            ) from error


def _folders(trainer: Any) -> set[Any]:
    usual = (trainer.loggers and trainer.loggers[0].save_dir) or trainer.default_root_dir
    return {
        getattr(callback, "dirpath", None) or usual
        for callback in trainer.checkpoint_callbacks
        if isinstance(callback, OnExceptionCheckpoint)
        or (isinstance(callback, ModelCheckpoint) and (callback.save_top_k or callback.save_last))
    }


def _try_writing(folder: Place) -> None:
    if isinstance(folder, Url):
        folder.mkdir(parents=True, exist_ok=True)
        probe = folder / f"rbpipe-probe-{uuid.uuid4().hex}"
        probe.write_bytes(b"probe")
        with contextlib.suppress(OSError):  # a bucket may forbid that
            probe.unlink()
        return
    nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    tempfile.TemporaryFile(dir=nearest).close()
