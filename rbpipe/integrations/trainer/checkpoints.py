"""Putting a DataModule's state in each checkpoint, and its rows beside it."""

import functools
import warnings
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import AsyncCheckpointIO

from rbpipe.integrations.trainer.fit import WriteRows
from rbpipe.integrations.trainer.saved_rows import SavedRows, checkpoint_path, is_local, own_part
from rbpipe.integrations.trainer.supply import Supply

_KEY_PREFIX = "rbpipe/"


class Checkpoints:
    """The state has a key of its own, since a subclass may nest it or leave it out of its own."""

    def __init__(self, trainer: Trainer, supply: Supply) -> None:
        self._strategy, self._supply = trainer.strategy, supply
        self._key = _KEY_PREFIX + type(supply.data).__qualname__
        self._rows = SavedRows()
        self._write_rows: WriteRows | None = None  # for the checkpoint put together last
        self._last_rows: Path | None = None
        self._unfinished: dict[Path, str | None] = {}  # saves that the plugin began, with tokens

    def add_state(self, checkpoint: dict[str, Any]) -> None:
        snapshot = self._supply.end_checkpoint()
        self._write_rows = snapshot.write_rows
        if snapshot.state:
            checkpoint[self._key] = snapshot.state

    def take_state(self, checkpoint: dict[str, Any]) -> None:
        if self._supply.has_loaded:
            return
        if self._key in checkpoint:
            self._supply.load(checkpoint[self._key])
        elif other := next((key for key in checkpoint if str(key).startswith(_KEY_PREFIX)), None):
            warnings.warn(
                f"The checkpoint was saved with a {other.removeprefix(_KEY_PREFIX)}, so its buffer "
                "and position are not restored. To have them, resume with a class of that name.",
                stacklevel=2,
            )

    # These stand in for the strategy's methods, which every rank calls.

    def save(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        strategy, token = self._strategy, None
        resumable = self._key in checkpoint and "optimizer_states" in checkpoint
        if resumable and self._write_rows is not None:
            token = checkpoint[self._key]["token"]
            write_part = functools.partial(self._write_rows, earlier=self._earlier_part())
            self._last_rows = self._rows.write(checkpoint_path(filepath), token, write_part)
        type(strategy).save_checkpoint(strategy, checkpoint, filepath, storage_options)
        if strategy.is_global_zero and is_local(filepath):
            path = checkpoint_path(filepath)
            if self._in_background:
                self._unfinished[path] = token
            else:
                self._rows.checkpoint_written(path, token)
            self._rows.tidy(path)

    def remove(self, filepath: Any) -> None:
        strategy = self._strategy
        tidies = strategy.is_global_zero and is_local(filepath)
        if tidies:
            self._rows.tidy()  # notices a save that has arrived, while it is still there
        type(strategy).remove_checkpoint(strategy, filepath)
        if tidies and checkpoint_path(filepath) in self._unfinished:
            self._rows.tidy(checkpoint_path(filepath))  # it may arrive yet, and then needs its rows
        elif tidies:
            self._rows.give_up(checkpoint_path(filepath))

    def all_saves_have_ended(self, succeeded: bool) -> None:
        """Call this after the plugin's teardown, which waits for those in the background."""
        unfinished, self._unfinished = self._unfinished, {}
        for path, token in unfinished.items():
            if succeeded:
                self._rows.checkpoint_written(path, token)
        self._rows.tidy(*unfinished)
        if not succeeded or self._in_background:
            for path in self._rows.awaited():
                self._rows.give_up(path)

    @property
    def _in_background(self) -> bool:
        return isinstance(self._strategy.checkpoint_io, AsyncCheckpointIO)

    def _earlier_part(self) -> Path | None:
        fit = self._supply.fit
        rows = self._last_rows or (None if fit is None else fit.loaded_rows)
        return None if rows is None else own_part(rows)
