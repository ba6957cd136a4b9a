"""Reading and setting where Lightning's fit loop is. All uses of its internals are here.

On a resume, Lightning guesses from its counters what was left to do, and often guesses wrong. So
a checkpoint says it outright, and the loops are put there.
"""

from collections.abc import Callable
from enum import StrEnum
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.loops.fit_loop import RestartStage

from rbpipe.internals import Share, rank_and_world


class Phase(StrEnum):
    """What the fit loop does next, or is in the middle of. Checkpoints hold the values."""

    EPOCH_START = "epoch start"
    FETCH = "fetch"
    STEP = "step"  # from the batch's arrival to the schedulers' steps
    BATCH_END = "batch end"
    VALIDATION = "validation"
    VALIDATION_END = "validation end"
    EPOCH_END = "epoch end"


class Position(NamedTuple):
    phase: Phase
    epochs: int  # those that have ended
    batches: int  # of the latest epoch
    is_last_batch: bool
    total_batches: int
    global_step: int
    logged_step: int
    cut_short: bool = False  # the latest epoch was ended with batches left

    @property
    def inside_epoch(self) -> bool:
        return self.phase not in (Phase.EPOCH_START, Phase.EPOCH_END)


def position(trainer: Trainer, phase: Phase) -> Position:
    """A batch that has arrived counts as done, except at a fetch."""
    loop: Any = trainer.fit_loop
    batches = loop.epoch_loop.batch_progress
    # With `dataloader_iter`, Lightning counts a batch before the step fetches it.
    early = batches.current.ready - batches.current.completed if phase is Phase.FETCH else 0
    return Position(
        phase,
        epochs=loop.epoch_progress.current.processed,
        batches=batches.current.ready - early,
        is_last_batch=batches.is_last_batch,
        total_batches=batches.total.ready - early,
        global_step=trainer.global_step,
        logged_step=loop.epoch_loop._batches_that_stepped,
    )


def data_parallel_share(trainer: Trainer | None) -> Share:
    """Tensor-parallel ranks have the same one."""
    everyone = rank_and_world()
    group = trainer and everyone.world_size > 1 and trainer.distributed_sampler_kwargs
    return Share(group["rank"], group["num_replicas"]) if group else everyone


def batches_before_fetch(trainer: Trainer) -> int:
    """Of this epoch, without the one that is being fetched."""
    return position(trainer, Phase.FETCH).batches


def scheduler_steps(trainer: Trainer) -> int:
    return trainer.fit_loop.epoch_loop.scheduler_progress.total.completed


def is_accumulating(trainer: Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._should_accumulate()


def had_last_batch(trainer: Trainer) -> bool:
    return trainer.fit_loop.epoch_loop._num_ready_batches_reached()


def epoch_is_closed(trainer: Trainer) -> bool:
    epochs: Any = trainer.fit_loop.epoch_progress.current
    return epochs.completed == epochs.processed


def metrics(trainer: Trainer) -> dict[str, torch.Tensor]:
    """What schedulers and callbacks may monitor before the next batch logs anything."""
    logged = dict(trainer.callback_metrics)
    if had_last_batch(trainer):  # the epoch's means are otherwise computed after its end
        logged |= trainer.fit_loop.epoch_loop._results.metrics(on_step=False)["callback"]
    return {name: value.detach().cpu() for name, value in logged.items() if torch.is_tensor(value)}


def reload_training_batches(trainer: Trainer) -> None:
    """Lightning asks for a loader's length only when it gets the loader."""
    trainer.fit_loop._combined_loader = None
    trainer.fit_loop.setup_data()


def forget_validation_batches(trainer: Trainer) -> None:
    trainer.fit_loop.epoch_loop.val_loop._combined_loader = None


def training_source(trainer: Trainer) -> Any:
    """The object whose ``dataloader()`` calls ``train_dataloader`` on its ``instance``."""
    return trainer.fit_loop._data_source


def training_state_not_yet_restored(trainer: Trainer) -> dict[str, Any]:
    """During a resume's start-up, the parts of its checkpoint that Lightning restores last."""
    loading = trainer._checkpoint_connector._loaded_checkpoint
    names = ("epoch", "global_step", "loops", "optimizer_states", "lr_schedulers")
    return {name: loading[name] for name in names if name in loading}


def move_to(trainer: Trainer, to: Position, before_going_on: Callable[[], None]) -> None:
    """Call this in ``on_train_start``.

    If the position is inside an epoch or cut short, the loop goes on with that epoch's batches,
    and ``before_going_on`` is called after the last of the start-up hooks.
    """
    loop: Any = trainer.fit_loop
    epoch_loop = loop.epoch_loop
    for each in (loop, epoch_loop, epoch_loop.val_loop):
        each.on_iteration_done()  # forgets that it is restarting
    _set(loop.epoch_progress.total, to.epochs)
    _set(loop.epoch_progress.current, to.epochs)
    _set(epoch_loop.batch_progress.total, to.total_batches)
    _set(epoch_loop.batch_progress.current, to.batches)
    epoch_loop.batch_progress.is_last_batch = to.is_last_batch
    epoch_loop._batches_that_stepped = to.logged_step
    if trainer.lightning_module.automatic_optimization:
        _set(epoch_loop.automatic_optimization.optim_progress.optimizer.step.total, to.global_step)
    if to.phase is Phase.EPOCH_END:
        _step_plateau_schedulers(trainer)
    if to.inside_epoch:
        loop.epoch_progress.increment_ready()
        loop.epoch_progress.increment_started()
        loop._restart_stage = RestartStage.RESTARTED_MID_EPOCH  # skips the epoch's start hooks

    def go_on_in_place_of_reset() -> None:
        del epoch_loop.reset
        before_going_on()
        _finish_step(trainer, to.phase)

    if to.inside_epoch or to.cut_short:
        epoch_loop.reset = go_on_in_place_of_reset


def cancel_move(trainer: Trainer) -> None:
    """For a fit that ended before it came to the epoch that ``move_to`` prepared."""
    vars(trainer.fit_loop.epoch_loop).pop("reset", None)


def _set(counters: Any, value: int) -> None:
    counters.reset()
    counters.increment_by(value)


def _finish_step(trainer: Trainer, phase: Phase) -> None:
    epoch_loop: Any = trainer.fit_loop.epoch_loop
    if phase is Phase.STEP:
        epoch_loop.update_lr_schedulers("step", update_plateau_schedulers=False)
        if had_last_batch(trainer):
            epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
    if phase not in (Phase.EPOCH_START, Phase.FETCH):
        epoch_loop._skip_next_val = phase is Phase.VALIDATION_END
        epoch_loop.on_advance_end(trainer.fit_loop._data_fetcher)  # validates, if that is due


def _step_plateau_schedulers(trainer: Trainer) -> None:
    """Lightning steps them only after an epoch's checkpoint is saved."""
    loop: Any = trainer.fit_loop
    monitored = {each.monitor for each in trainer.lr_scheduler_configs if each.reduce_on_plateau}
    if monitored <= trainer.callback_metrics.keys():
        loop.epoch_progress.increment_by(-1)  # their frequency goes by the epoch that ended
        loop.epoch_loop.update_lr_schedulers("epoch", update_plateau_schedulers=True)
        loop.epoch_progress.increment_by(1)


def leave_finished_epoch(trainer: Trainer) -> None:
    """For a checkpoint that holds no ``Position``. Call this in ``on_train_start``.

    Under ``max_steps``, Lightning resumes *inside* an epoch that had ended, for one more batch.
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
