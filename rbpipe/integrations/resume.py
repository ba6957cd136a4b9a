"""What a Lightning checkpoint needs for a resumed run to be the run that was never stopped.

The position, the collector and each rank's random generators go into the checkpoint. Rows that
training wrote go beside it, in ``<checkpoint>.replay/<token>/rank<N>``. The checkpoint names its
token, so one that is being overwritten is never paired with the other's rows.
"""

import functools
import random
import re
import shutil
import uuid
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.io import AsyncCheckpointIO

from rbpipe.checkpoint import CheckpointError, folder
from rbpipe.loader import ReplayLoader, from_all_ranks, rank_and_world

_TOKEN = re.compile(r"[0-9a-f]{32}")


def _beside(checkpoint: str | Path) -> Path:
    if re.match(r"\w{2,}://", str(checkpoint)):
        raise ValueError(f"A live buffer's rows need a local checkpoint path, not {checkpoint}.")
    path = Path(checkpoint).expanduser().resolve()  # last.ckpt may be a link to another
    return path.with_name(f"{path.name}.replay")


def _remove_rows(rows: Path, keep: tuple[str, ...] = ()) -> None:
    if rows.is_dir():
        for saved in rows.iterdir():
            if _TOKEN.fullmatch(saved.name) and saved.name not in keep:
                shutil.rmtree(saved)
        if not any(rows.iterdir()):
            rows.rmdir()


def _random_state() -> dict[str, Any]:
    name, words, *rest = np.random.get_state()
    return {
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
        "numpy": (name, np.asarray(words).tolist(), *rest),
        "python": random.getstate(),
    }


def _set_random_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["torch"].cpu())
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"].cpu())
    np.random.set_state(state["numpy"])
    random.setstate(state["python"])


def leave_finished_epoch(trainer: Trainer) -> None:
    """Under ``max_steps``, Lightning resumes *inside* an epoch that had ended, for one more batch.

    This puts it on the path that it takes under ``max_epochs``.
    """
    loop: Any = trainer.fit_loop
    epochs, batches = loop.epoch_progress.total, loop.epoch_loop.batch_progress
    complete = batches.is_last_batch or batches.current.ready >= trainer.num_training_batches
    closed = epochs.processed == epochs.started and not loop.epoch_loop.restarted_on_train_batch_end
    if loop.restarting and complete and closed:
        loop.epoch_loop.restarting = False
        loop.epoch_loop.on_iteration_done()
        loop.on_iteration_done()
        if epochs.completed < epochs.processed:
            loop.epoch_progress.increment_completed()


class Resume:
    """The state of one DataModule, which Lightning files under ``name``."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._loader: ReplayLoader | None = None
        self._collector: Any = None
        self._loaded: dict[str, Any] | None = None
        self._random: dict[str, Any] | None = None
        self._last_rows: Path | None = None

    def state_dict(self) -> dict[str, Any]:
        """Every rank calls this, and the first one's result is saved."""
        loader = self._loader
        if loader is None:
            return {}
        votes = from_all_ranks((loader.buffer._feed.live, uuid.uuid4().hex))
        token = votes[0][1] if any(live for live, _ in votes) else None
        own = {
            "random": self._random or _random_state(),
            "collector": self._collector and self._collector.state_dict(),
            "loader": None if token else loader.state_dict(),
        }
        return {"version": 1, "token": token, "ranks": from_all_ranks(own)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Kept for ``begin``: Lightning also loads a checkpoint just to validate it."""
        if state and state.get("version") != 1:
            raise CheckpointError("The checkpoint is from a newer rbpipe. Upgrade it.")
        self._loaded = state or None

    def forget_loaded(self) -> None:
        self._loaded = None

    def begin(self, loader: ReplayLoader, collector: Any, trainer: Trainer | None) -> None:
        self._loader, self._collector = loader, collector
        state, self._loaded = self._loaded, None
        if state is None:
            return
        if trainer is not None:
            loop = trainer.fit_loop.epoch_loop
            loader._mid_epoch = lambda: loop.batch_progress.current.ready > 0
        rank, world = rank_and_world()
        own = state["ranks"][min(rank, len(state["ranks"]) - 1)]
        if state["token"] is None:
            loader.load_state_dict(own["loader"])
        else:
            if len(state["ranks"]) != world:
                raise CheckpointError(
                    f"The checkpoint holds the live buffers of {len(state['ranks'])} rank(s), and "
                    f"this run has {world}. Resume with as many."
                )
            if trainer is None or trainer.ckpt_path is None or not _TOKEN.fullmatch(state["token"]):
                raise CheckpointError("A live buffer is restored by trainer.fit(ckpt_path=...).")
            self._last_rows = _beside(trainer.ckpt_path) / state["token"]
            if not self._last_rows.is_dir():
                raise CheckpointError(
                    f"The buffer's rows are missing from {self._last_rows}. Keep a checkpoint's "
                    "'.replay' folder beside it, under the same name."
                )
            folder.read(self._last_rows / f"rank{rank}", loader._restore)
            loader.buffer._feed.end_episodes()  # no checkpoint holds the environments
        if collector is not None and own["collector"] is not None:
            collector.load_state_dict(own["collector"])
        self._random = own["random"] if len(state["ranks"]) == world else None

    def restore_random_state(self) -> None:
        """Called as late as can be, after the start-up hooks that the unbroken run is past."""
        if self._random is not None:
            _set_random_state(self._random)
            self._random = None

    def follow_checkpoints(self, trainer: Trainer) -> None:
        """Wrap the only two calls that every rank makes and that know the checkpoint's path."""
        strategy = trainer.strategy
        strategy.save_checkpoint = functools.partial(self._save, strategy)  # type: ignore[method-assign]
        strategy.remove_checkpoint = functools.partial(self._remove, strategy)  # type: ignore[method-assign]

    def _save(
        self, strategy: Any, checkpoint: Any, filepath: Any, storage_options: Any = None
    ) -> None:
        token, earlier = checkpoint.get(self._name, {}).get("token"), self._last_rows
        if "optimizer_states" not in checkpoint:  # weights only, so nothing resumes from it
            token = None
        if token is not None:
            assert self._loader is not None
            rows, own = _beside(filepath) / token, f"rank{rank_and_world()[0]}"
            failure = None
            try:
                self._loader._dump(rows / own, earlier and earlier / own)
            except Exception as error:
                failure = error
            if any(from_all_ranks(failure is not None)):
                shutil.rmtree(rows, ignore_errors=True)
                raise failure or RuntimeError("Another rank could not save its buffer.")
            folder.sync_folder(rows.parent)
        type(strategy).save_checkpoint(strategy, checkpoint, filepath, storage_options)
        if token is not None:
            self._last_rows = rows
            # A checkpoint written in the background may not have replaced the old one yet.
            lagging = isinstance(strategy.checkpoint_io, AsyncCheckpointIO) and earlier is not None
            if strategy.is_global_zero:
                _remove_rows(
                    rows.parent, (token, earlier.name) if earlier and lagging else (token,)
                )

    def _remove(self, strategy: Any, filepath: Any) -> None:
        path = Path(filepath)
        type(strategy).remove_checkpoint(strategy, filepath)
        if strategy.is_global_zero:
            _remove_rows(path.with_name(f"{path.name}.replay"))
