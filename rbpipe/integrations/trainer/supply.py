"""The work of a ``ReplayDataModule``, kept where no subclass can override it by accident."""

import warnings
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus

from rbpipe import ReplayLoader
from rbpipe.gym.collector import GymCollector
from rbpipe.integrations.trainer import loops, resume
from rbpipe.integrations.trainer.batches import Batches
from rbpipe.integrations.trainer.collecting import Pace
from rbpipe.integrations.trainer.fit import Fit, Snapshot
from rbpipe.integrations.trainer.resume import Loaded
from rbpipe.integrations.trainer.saved_rows import copy_own_part, find_rows
from rbpipe.internals import Epochs, ReplaySource, Steering, steer


class Sources(Protocol):
    """The attributes of the DataModule that a user may assign."""

    buffer: ReplaySource | None
    val_buffer: ReplaySource | None
    test_buffer: ReplaySource | None
    predict_buffer: ReplaySource | None
    collector: GymCollector | None
    trainer: Trainer | None


class Supply:
    """Makes loaders from the DataModule's sources, with the ``options`` that it was given."""

    def __init__(self, data: Sources, options: dict[str, Any], pace: Pace) -> None:
        self.data, self.options, self.pace = data, options, pace
        self.fit: Fit | None = None
        self.has_loaded = False  # in this run of the trainer
        self._ended_fit: Fit | None = None  # a checkpoint saved after it still holds its state
        self._loaded: Loaded | None = None
        self._validation: Batches | None = None
        self._evaluations: list[Batches] = []  # for tests and predictions
        self._saving: Trainer | None = None  # while it puts a checkpoint together
        self._snapshot: Snapshot | None = None  # for that checkpoint, however often it is asked for
        self._fed_from: tuple[object, object] = None, None  # the buffer and the collector
        self._asked = False  # whether this run has called the DataModule's own train_dataloader

    def check(self) -> None:
        """Raise if the buffer, the collector and the options do not go together."""
        buffer, collector = self.data.buffer, self.data.collector
        epochs = self._epochs_of(buffer, batches_per_epoch=self.options.get("batches_per_epoch"))
        if collector is not None and epochs.rate_limited:
            raise ValueError(
                "A collector runs on the training thread, where a limiter or a queue would make it "
                "wait for itself. Use its warm-up steps and steps per batch instead."
            )
        self.pace.check(epochs, collector, self.options)

    def close(self) -> None:
        if self.fit is not None:
            self.fit.close()
        if self._validation is not None:
            self._validation.close()
        while self._evaluations:
            self._evaluations.pop().close()
        if self.data.collector is not None:
            self.data.collector.close()

    def start_over(self) -> None:
        """The next loaders belong to another run of the trainer."""
        self.close()
        self._ended_fit = self.fit or self._ended_fit
        self.fit, self._validation = None, None
        self.has_loaded = self._asked = False
        if self._loaded is not None and self._loaded.checkpoint is not None:
            self._loaded = None

    # Loaders.

    def training_batches(self) -> Batches:
        self._asked = True
        if self.fit is None or self.fit.batches is None or self.sources_were_replaced:
            self.check()
            buffer, collector = self.data.buffer, self.data.collector
            epochs = self._epochs_of(buffer)
            defaults = {
                "shard": collector is None and not (epochs.rate_limited or epochs.can_lapse),
                "batches_per_epoch": self.pace.epoch_length(buffer, collector),
            }
            return self._feed_from(self._loader(buffer, defaults))
        return self.fit.batches

    def training_batches_from(self, source: Any) -> Any:
        """What the trainer gets for ``train_dataloader()``, which a subclass may have replaced."""
        loaders = type(source).dataloader(source)
        if source.instance is not self.data:  # the trainer has kept it from an earlier run
            self.start_over()
            return loaders
        if self._asked:
            if _lacks_length(loaders):
                self._follow_from_afar("has no len(), so Lightning fetches its batches early")
            return loaders
        self._refuse_unused_options()
        if type(loaders) is ReplayLoader and loaders.buffer is self.data.buffer:
            current = self.fit and self.fit.batches
            if current and current.loader is loaders and not self.sources_were_replaced:
                return current
            batches = self._feed_from(loaders)
            batches.tells_epoch = True
            return batches
        if self.data.collector is not None:
            raise TypeError(
                "The collector would never run, as train_dataloader() returns a "
                f"{type(loaders).__name__}. Build on super().train_dataloader(), or return a "
                "ReplayLoader of self.buffer."
            )
        if self.data.buffer is not None and self.data.buffer.batch_size is not None:
            # This loader is never iterated. It only saves and restores the buffer.
            self._feed_from(ReplayLoader(self.data.buffer, batches_per_epoch=1))
            self._follow_from_afar("is not built on super().train_dataloader()")
        return loaders

    def _follow_from_afar(self, reason: str) -> None:
        assert self.fit is not None
        if self.fit.journal is not None:
            self.fit.stop_journal()
            warnings.warn(
                f"What train_dataloader() returns {reason}. Checkpoints hold the buffer, but a "
                "resume in the middle of an epoch may skip or repeat batches.",
                stacklevel=2,
            )

    def _refuse_unused_options(self) -> None:
        self.pace.check_own_loader()
        others = self.data.val_buffer, self.data.test_buffer, self.data.predict_buffer
        evaluates = any(buffer is not None for buffer in others)
        unused = [name for name in self.options if name == "batches_per_epoch" or not evaluates]
        if unused:
            raise ValueError(
                f"{', '.join(unused)} would have no effect, as train_dataloader() makes its own "
                "loader. Pass it to that loader instead, or call super().train_dataloader()."
            )

    def _feed_from(self, loader: ReplayLoader) -> Batches:
        fit = self.fit or Fit(self.data.trainer, self.pace, self._check_unchanged)
        self._fed_from = self.data.buffer, self.data.collector
        has_trained = self._ended_fit is not None
        batches = fit.feed_from(loader, self.data.collector, self._loaded, has_trained)
        self.fit, self._loaded = fit, None
        return batches

    @property
    def sources_were_replaced(self) -> bool:
        buffer, collector = self._fed_from
        return self.data.buffer is not buffer or self.data.collector is not collector

    def _check_unchanged(self) -> None:
        if self.sources_were_replaced:
            raise RuntimeError(
                "The DataModule's buffer or collector was replaced after the epoch had begun. "
                "Assign it in on_train_epoch_end, and set batches_per_epoch if epochs never end."
            )

    def validation_batches(self) -> Batches:
        self._validation = self._repeating(self.data.val_buffer)
        return self._validation

    def evaluation_batches(self, buffer: ReplaySource) -> Batches:
        self._evaluations.append(self._repeating(buffer))
        return self._evaluations[-1]

    def _repeating(self, buffer: Any) -> Batches:
        epochs = self._epochs_of(buffer)
        length = -(-len(buffer) // epochs.batch_size) if epochs.endless else None
        loader = self._loader(buffer, {"shard": True}, batches_per_epoch=length or None)
        share = loops.data_parallel_share(self.data.trainer)
        return Batches(loader, steer(loader, Steering(repeat_first_epoch=True, share=share)))

    def forget_replaced_validation(self) -> bool:
        """Returns whether the loader that the trainer has is of an earlier ``val_buffer``."""
        if self._validation is None or self._validation.epochs.buffer is self.data.val_buffer:
            return False
        self._validation.close()
        self._validation = None
        return True

    def _loader(self, buffer: Any, defaults: dict[str, Any], **overrides: Any) -> ReplayLoader:
        trainer = self.data.trainer
        root = torch.device("cpu") if trainer is None else trainer.strategy.root_device
        if root.type == "cuda":  # before the fit, every rank's current GPU was the first
            for store in buffer.internals.source.stores:
                if store.config.storage.device == torch.device(root.type):
                    store.move_rows(root)
        if root.type == "cuda" and self._epochs_of(buffer).device is None:
            defaults = defaults | {"device": root}
        return ReplayLoader(buffer, **defaults | self.options | overrides)

    @staticmethod
    def _epochs_of(buffer: Any, **options: Any) -> Epochs:
        return steer(ReplayLoader(buffer, **options), Steering())

    # State.

    def snapshot(self) -> Snapshot:
        """Every rank calls this, and the first one's state is saved."""
        if self._saving is None:
            return self._new_snapshot(self.data.trainer)
        self._snapshot = self._snapshot or self._new_snapshot(self._saving)
        return self._snapshot

    def begin_checkpoint(self, trainer: Trainer) -> None:
        self._saving, self._snapshot = trainer, None

    def end_checkpoint(self) -> Snapshot:
        snapshot = self.snapshot()
        self._saving = self._snapshot = None
        return snapshot

    def _new_snapshot(self, trainer: Trainer | None) -> Snapshot:
        if self._loaded is not None:  # a resume that has yet to begin must not lose it
            return _as_loaded(self._loaded)
        fit = self.fit or self._ended_fit
        return Snapshot({}) if fit is None else fit.snapshot(trainer)

    def load(self, state: Mapping[str, Any]) -> None:
        resume.check_state(state)
        trainer = self.data.trainer
        if trainer is None or trainer.state.status is not TrainerStatus.RUNNING:
            self.start_over()
            self._loaded = Loaded(state, checkpoint=None)
        elif trainer.state.fn is TrainerFn.FITTING:  # otherwise only the weights are wanted
            self.has_loaded = True
            if self.fit is None:
                self._loaded = Loaded(state, trainer.ckpt_path)
            else:
                self.fit.restore(Loaded(state, trainer.ckpt_path))


def _lacks_length(loaders: Any) -> bool:
    if isinstance(loaders, Mapping | list | tuple):
        each = loaders.values() if isinstance(loaders, Mapping) else loaders
        return any(map(_lacks_length, each))
    if hasattr(loaders, "flattened"):  # Lightning's CombinedLoader
        return _lacks_length(loaders.flattened)
    return sized_len(loaders) is None


def _as_loaded(loaded: Loaded) -> Snapshot:
    state = dict(loaded.state)
    if state["token"] is None or loaded.checkpoint is None:
        return Snapshot(state)
    rows = find_rows(loaded.checkpoint, state["token"])
    return Snapshot(state, lambda path, earlier, wait: copy_own_part(rows, path))
