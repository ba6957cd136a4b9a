"""Putting a DataModule's state in each checkpoint, and its rows beside it."""

import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import AsyncCheckpointIO, CheckpointIO

from rbpipe.integrations.trainer.fit import WriteRows
from rbpipe.integrations.trainer.saved_rows import SavedRows, checkpoint_path, own_part
from rbpipe.integrations.trainer.supply import Supply
from rbpipe.internals import rank_and_world
from rbpipe.paths import Place, is_url
from rbpipe.system import sync_folder

_KEY_PREFIX = "rbpipe/"


class Checkpoints:
    """The state has a key of its own, since a subclass may nest it or leave it out of its own."""

    def __init__(self, trainer: Trainer, supply: Supply) -> None:
        self._strategy, self._supply = trainer.strategy, supply
        self._key = _KEY_PREFIX + type(supply.data).__qualname__
        self._rows = SavedRows()
        self._write_rows: WriteRows | None = None  # for the checkpoint put together last
        self._last_rows: Place | None = None
        self._unfinished: dict[Place, str | None] = {}  # saves that the plugin began, with tokens
        self._unwritten_rows: dict[str, Callable[[], None]] = {}  # by token, a call that waits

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
            write_part = functools.partial(self._write_part, self._write_rows, token)
            self._last_rows = self._rows.write(checkpoint_path(filepath), token, write_part)
        type(strategy).save_checkpoint(strategy, checkpoint, filepath, storage_options)
        if path := self._to_tidy(filepath):
            if self._in_background:
                self._unfinished[path] = token
            else:
                self._rows.checkpoint_written(path, token)
            self._rows.tidy(path)

    def _write_part(self, write_rows: WriteRows, token: str, path: Place) -> None:
        future = write_rows(path, self._earlier_part(), wait=self.background_plugin is None)

        def finish() -> None:
            if future is not None:
                future.result()
            if isinstance(path, Path):
                sync_folder(path.parent.parent)

        if future is None:
            finish()
        else:
            self._unwritten_rows[token] = finish

    @property
    def background_plugin(self) -> CheckpointIO | None:
        """The one that writes checkpoints on another thread, where it can wait for the rows.

        Not for those of other ranks, since that thread must not talk to them.
        """
        plugin: Any = self._strategy.checkpoint_io
        is_usual = type(plugin).save_checkpoint is AsyncCheckpointIO.save_checkpoint
        return plugin.checkpoint_io if is_usual and rank_and_world().world_size == 1 else None

    def save_after_rows(self, checkpoint: dict[str, Any], *args: Any, **options: Any) -> None:
        """This stands in for that plugin's method."""
        if finish := self._unwritten_rows.pop(checkpoint.get(self._key, {}).get("token"), None):
            finish()
        plugin: Any = self.background_plugin
        type(plugin).save_checkpoint(plugin, checkpoint, *args, **options)

    def remove(self, filepath: Any) -> None:
        strategy, path = self._strategy, self._to_tidy(filepath)
        if path is not None:
            self._rows.tidy()  # notices a save that has arrived, while it is still there
        type(strategy).remove_checkpoint(strategy, filepath)
        if path is not None and path in self._unfinished:
            self._rows.tidy(path)  # it may arrive yet, and then needs its rows
        elif path is not None:
            self._rows.give_up(path)

    def _to_tidy(self, filepath: Any) -> Place | None:
        """A URL is left alone until rows go there. It may be one that only a plugin knows."""
        has_rows = self._earlier_part() is not None
        is_ours = self._strategy.is_global_zero and (has_rows or not is_url(filepath))
        return checkpoint_path(filepath) if is_ours else None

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

    def _earlier_part(self) -> Place | None:
        fit = self._supply.fit
        rows = self._last_rows or (None if fit is None else fit.loaded_rows)
        return None if rows is None else own_part(rows)
