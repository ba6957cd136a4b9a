"""Everything that rbpipe adds to a trainer: one callback, and the methods that it replaces."""

import functools
import warnings
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch.utils.hooks import RemovableHandle

from rbpipe import ListStorage
from rbpipe.gym.collector import GymCollector
from rbpipe.integrations.trainer import containers, destinations, loops
from rbpipe.integrations.trainer.checkpoints import Checkpoints
from rbpipe.integrations.trainer.journal import Journal
from rbpipe.integrations.trainer.supply import Supply
from rbpipe.internals import ReplaySource


def attach(trainer: Any, supply: Supply) -> None:
    """A run of the trainer begins with this DataModule."""
    supply.start_over()
    others = [callback for callback in trainer.callbacks if not isinstance(callback, _Hooks)]
    # As the first callback, it notes a phase before any other can fail or save in it.
    trainer.callbacks = [_Hooks(trainer, supply), *others]


class _Hooks(Callback):
    def __init__(self, trainer: Trainer, supply: Supply) -> None:
        self._trainer, self._supply = trainer, supply
        self._checkpoints = Checkpoints(trainer, supply)
        self._handles: list[RemovableHandle] = []
        self._batches = 0

    @property
    def _journal(self) -> Journal | None:
        fit, trainer = self._supply.fit, self._trainer
        fitting = trainer.state.fn is TrainerFn.FITTING and not trainer.sanity_checking
        return fit.journal if fit is not None and fitting else None

    def _raise_held_interrupt(self) -> None:
        if self._supply.fit is not None:
            self._supply.fit.interrupt.raise_if_held()

    # Setting up and tearing down.

    def _replacements(self) -> list[tuple[Any, str, Any]]:
        trainer, source = self._trainer, loops.training_source(self._trainer)
        convert_input = functools.partial(containers.convert_input, trainer)
        replacements = [
            (trainer.precision_plugin, "convert_input", convert_input),
            (trainer.strategy, "save_checkpoint", self._checkpoints.save),
            (trainer.strategy, "remove_checkpoint", self._checkpoints.remove),
            (trainer.strategy, "teardown", self._tear_down_strategy),
            (source, "dataloader", functools.partial(self._supply.training_batches_from, source)),
        ]
        if (plugin := self._checkpoints.background_plugin) is not None:
            replacements.append((plugin, "save_checkpoint", self._checkpoints.save_after_rows))
        return replacements

    def setup(self, trainer: Any, *_: Any, **__: Any) -> None:
        hyperparameters = trainer.datamodule.hparams
        if trainer.datamodule is not self._supply.data:  # it has moved on to another kind
            for owner, name, _replacement in self._replacements():
                vars(owner).pop(name, None)
            trainer.callbacks = [each for each in trainer.callbacks if each is not self]
            return
        for owner, name, replacement in self._replacements():
            setattr(owner, name, replacement)
        _warn_of_pickled_sources(hyperparameters)
        if trainer.state.fn is TrainerFn.FITTING:
            destinations.check(trainer, writes_rows=self._supply.data.collector is not None)

    def _tear_down_strategy(self) -> None:
        """The one call that comes after every checkpoint of a run, however that ends."""
        trainer, succeeded = self._trainer, False
        try:
            type(trainer.strategy).teardown(trainer.strategy)
            succeeded = not trainer.interrupted
        finally:
            loops.cancel_move(trainer)
            while self._handles:
                self._handles.pop().remove()
            self._checkpoints.all_saves_have_ended(succeeded)
            if trainer.interrupted:
                self._supply.close()

    def teardown(self, *_: Any, **__: Any) -> None:
        self._supply.close()

    # Checkpoints.

    def state_dict(self) -> dict[str, Any]:
        """Lightning calls this in each checkpoint before the DataModule's."""
        self._supply.begin_checkpoint(self._trainer)
        return {}

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        self._checkpoints.add_state(checkpoint)
        if trainer.interrupted:  # this may overwrite the checkpoint that was being resumed
            checkpoint.update(loops.training_state_not_yet_restored(trainer))

    def on_load_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn is TrainerFn.FITTING:
            self._checkpoints.take_state(checkpoint)

    # The fit loop.

    def on_fit_start(self, trainer: Trainer, *_: Any) -> None:
        data = self._supply.data
        storages = [getattr(buffer, "storage", None) for buffer in (data.buffer, data.val_buffer)]
        if any(isinstance(storage, ListStorage) for storage in storages):
            self._handles += containers.pass_lists_through_ddp(trainer)

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        if self._supply.fit is None:
            loops.leave_finished_epoch(trainer)
            return
        self._follow_buffer()
        self._supply.fit.train_starts()
        for optimizer in trainer.optimizers:
            if isinstance(optimizer, torch.optim.Optimizer):
                self._handles.append(optimizer.register_step_post_hook(self._on_optimizer_step))

    def on_train_epoch_start(self, *_: Any) -> None:
        if self._supply.fit is not None:
            self._supply.fit.epoch_starts()
            self._follow_buffer()

    def _follow_buffer(self) -> None:
        fit = self._supply.fit
        assert fit is not None
        assert fit.batches is not None
        if self._supply.sources_were_replaced or fit.batches.length_has_changed():
            loops.reload_training_batches(self._trainer)

    def _on_optimizer_step(self, *_: Any) -> None:
        if self._journal is not None:
            self._journal.optimizer_stepped()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if self._journal is not None:
            self._journal.batch_ends()
        if self._supply.forget_replaced_validation():
            loops.forget_validation_batches(trainer)
        self._batches += 1
        every = trainer.log_every_n_steps
        if trainer.loggers and every and not self._batches % every:
            self._log_health()

    def _log_health(self) -> None:
        data, trainer = self._supply.data, self._trainer
        if data.buffer is not None:
            metrics = {f"replay/{name}": value for name, value in data.buffer.stats().items()}
            if data.collector is not None:
                metrics |= {f"collector/{name}": v for name, v in data.collector.stats().items()}
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=trainer.global_step)

    def on_validation_start(self, *_: Any) -> None:
        if self._journal is not None:
            self._journal.validation_starts()
            self._raise_held_interrupt()

    def on_validation_end(self, *_: Any) -> None:
        if self._journal is not None:
            self._journal.validation_ends()

    def on_train_epoch_end(self, trainer: Trainer, *_: Any) -> None:
        if self._journal is not None:
            self._journal.epoch_ends()
        fit = self._supply.fit
        if fit is not None and fit.batches is not None and fit.batches.epochs.ran_dry:
            trainer.should_stop = True

    def on_train_end(self, *_: Any) -> None:
        if self._supply.fit is not None:
            self._supply.fit.interrupt.stop()
        self._raise_held_interrupt()


def _warn_of_pickled_sources(hyperparameters: Any) -> None:
    kinds = (ReplaySource, GymCollector)
    if names := [name for name, value in hyperparameters.items() if isinstance(value, kinds)]:
        warnings.warn(
            f"Every checkpoint will hold a pickle of {' and '.join(names)}, and load only with "
            f"weights_only=False. Call save_hyperparameters(ignore={names}).",
            stacklevel=2,
        )
