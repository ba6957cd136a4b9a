"""A fit that is stopped anywhere resumes to the weights of one that was not."""

import collections
import functools
import os
import signal
from typing import NamedTuple

import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import (
    EarlyStopping,
    ModelCheckpoint,
    OnExceptionCheckpoint,
    RichProgressBar,
    TQDMProgressBar,
)
from lightning.pytorch.strategies import DDPStrategy
from torch.optim.lr_scheduler import ExponentialLR, ReduceLROnPlateau

from rbpipe import PrioritizedSampler, ReplayDataModule
from tests.integrations.training import Learner, StartedElsewhere, trainer_for
from tests.ranks import on_two_ranks
from tests.support import epochs_of, filled, leftovers, numbered

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Crash(Exception):
    pass


def crash():
    raise Crash


def send(number):
    return functools.partial(os.kill, os.getpid(), number)


class Trap:
    """Does something the ``visit``-th time that the fit comes to ``place``."""

    def __init__(self, place=None, visit=0, action=crash):
        self._place, self._visit, self._action = place, visit, action
        self._visits = collections.Counter()

    def __call__(self, place):
        self._visits[place] += 1
        if (place, self._visits[place]) == (self._place, self._visit):
            self._action()


class Sensitive(LightningModule):
    """Its state depends on each batch, random number, scheduler step and validation."""

    def __init__(self, trap):
        super().__init__()
        nn = torch.nn
        self.layers = nn.Sequential(
            nn.Linear(1, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 1)
        )
        self.register_buffer("epoch_hooks", torch.zeros(2))
        self.trap, self.validated = trap, []

    def training_step(self, batch):
        self.trap("training_step")
        batch["x"] += 1  # in place, which a batch that is repeated must not show
        errors = self.layers(batch["x"][:, None] / 10).square()[:, 0]
        if "priority_weight" in batch:
            self.trainer.datamodule.buffer.update_priority(batch, errors + 0.1)
            errors = errors * batch["priority_weight"]
        self.log("train", errors.mean(), on_step=False, on_epoch=True, batch_size=len(batch))
        return errors.mean()

    def validation_step(self, batch):
        noise = torch.rand(())
        self.trap("validation_step")
        self.log("worse", self.global_step + noise, batch_size=len(batch))

    def on_validation_epoch_end(self):
        self.trap("on_validation_epoch_end")
        self.validated.append(self.global_step)

    def on_train_epoch_start(self):
        noise = torch.rand(())
        self.trap("on_train_epoch_start")
        self.epoch_hooks[0] += noise

    def on_train_epoch_end(self):
        self.epoch_hooks[1] += torch.rand(())
        self.trap("on_train_epoch_end")

    def optimizer_step(self, *args):
        super().optimizer_step(*args)
        self.trap("after optimizer_step")

    def lr_scheduler_step(self, scheduler, metric):
        if isinstance(scheduler, ExponentialLR):
            self.trap("lr_scheduler_step")
        super().lr_scheduler_step(scheduler, metric)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        if self.training:
            self.trap("on_before_batch_transfer")
        return batch

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.01)
        each_step = {"scheduler": ExponentialLR(optimizer, 0.9), "interval": "step"}
        plateau = {"scheduler": ReduceLROnPlateau(optimizer, patience=0), "monitor": "worse"}
        return [optimizer], [each_step, plateau]


PLAIN_HOOKS = [
    "on_train_batch_start",
    "on_before_zero_grad",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
    "on_validation_start",
    "on_validation_batch_start",
    "on_validation_batch_end",
    "on_validation_end",
    "on_train_start",
    "on_fit_start",
]


def trapped(trap):
    def hook(name):
        return lambda *_, **__: trap(name)

    return type("Trapped", (Callback,), {name: hook(name) for name in PLAIN_HOOKS})()


def by_epochs(seed, stage):
    buffer = epochs_of(15, 3, seed=seed, transform=stage)
    return ReplayDataModule(buffer, val_buffer=epochs_of(4, 2))


def by_priority(seed, stage, prefetch=0):
    keywords = {"seed": seed, "transform": stage, "prefetch": prefetch}
    buffer = filled(numbered(15), sampler=PrioritizedSampler(), batch_size=3, **keywords)
    return ReplayDataModule(buffer, val_buffer=epochs_of(4, 2), batches_per_epoch=5)


def prefetched(seed, stage):
    return by_priority(seed, stage, prefetch=2)


class Outcome(NamedTuple):
    weights: dict
    steps: int
    epochs: int
    learning_rate: float


def run(folder, make, trap=None, resume=None, callbacks=(), kind=Sensitive, **settings):
    """Three epochs of five batches. Returns what it came to, and at which steps it validated."""
    seed, trap = int(resume is not None), trap or Trap()

    def stage(batch):
        trap("fetch")
        return batch

    torch.manual_seed(seed)
    model = kind(trap)
    callbacks = [trapped(trap), OnExceptionCheckpoint(folder), *callbacks]
    settings = {"max_epochs": 3, "num_sanity_val_steps": 0} | settings
    trainer = trainer_for(folder, callbacks=callbacks, **settings)
    try:
        trainer.fit(model, datamodule=make(seed, stage), ckpt_path=resume)
    except (Crash, SystemExit):
        return None, model.validated
    weights = {name: value.tolist() for name, value in model.state_dict().items()}
    rate = trainer.optimizers[0].param_groups[0]["lr"]
    return Outcome(weights, trainer.global_step, trainer.current_epoch, rate), model.validated


@pytest.fixture(autouse=True)
def _usual_ctrl_c():
    """Lightning leaves Ctrl-C ignored after one, and a test runner may start with it so."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def assert_resumes_after(traps, folder, make, **settings):
    unbroken, validations = run(folder / "unbroken", make, **settings)
    saved, validated = None, []
    for trap in traps:
        outcome, some = run(folder / "broken", make, trap, saved, **settings)
        assert outcome is None
        saved, validated = folder / "broken" / "on_exception.ckpt", validated + some
    resumed, rest = run(folder / "broken", make, resume=saved, **settings)
    assert resumed == unbroken
    assert validated + rest == validations
    assert not leftovers()


BATCH_HOOKS = [
    "fetch",
    "on_before_batch_transfer",
    "on_train_batch_start",
    "training_step",
    "on_before_backward",
    "on_after_backward",
    "on_train_batch_end",
]
STEP_HOOKS = [
    "on_before_zero_grad",
    "on_before_optimizer_step",
    "after optimizer_step",
    "lr_scheduler_step",
]
EPOCH_HOOKS = [
    "on_train_epoch_start",
    "on_validation_start",
    "on_validation_batch_start",
    "validation_step",
    "on_validation_batch_end",
    "on_validation_epoch_end",
    "on_validation_end",
    "on_train_epoch_end",
]


@pytest.mark.parametrize("batch", [6, 8, 10], ids=["first", "middle", "last"])
@pytest.mark.parametrize("hook", BATCH_HOOKS + STEP_HOOKS)
def test_an_exception_at_any_hook_of_a_step_loses_no_batch_or_validation(tmp_path, hook, batch):
    assert_resumes_after([Trap(hook, batch)], tmp_path, by_priority)


@pytest.mark.parametrize("end", [{}, {"max_steps": 15}])
@pytest.mark.parametrize("hook", EPOCH_HOOKS)
def test_an_exception_around_an_epoch_or_in_its_validation_loses_nothing(tmp_path, hook, end):
    assert_resumes_after([Trap(hook, 2)], tmp_path, by_epochs, **end)


@pytest.mark.parametrize("make", [by_epochs, by_priority, prefetched])
@pytest.mark.parametrize(
    ("hook", "batch"),
    [
        ("fetch", 1),
        ("fetch", 8),
        ("on_after_backward", 8),
        ("on_train_batch_end", 7),
        ("training_step", 10),
    ],
)
def test_amid_accumulation_a_resume_goes_back_to_the_last_step(tmp_path, hook, batch, make):
    assert_resumes_after([Trap(hook, batch)], tmp_path, make, accumulate_grad_batches=3)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(
    ("hook", "visit"),
    [("fetch", 4), ("training_step", 3), ("on_after_backward", 5), ("validation_step", 1)],
)
def test_ctrl_c_and_sigterm_lose_nothing(tmp_path, hook, visit, number):
    trap = Trap(hook, visit, send(number))
    assert_resumes_after([trap], tmp_path, by_priority, accumulate_grad_batches=2)


@pytest.mark.parametrize("again", ["on_fit_start", "on_train_start", "training_step", "fetch"])
def test_a_resume_that_is_itself_stopped_at_once_loses_nothing(tmp_path, again):
    traps = [Trap("on_after_backward", 8), Trap(again, 1)]
    assert_resumes_after(traps, tmp_path, by_priority, accumulate_grad_batches=3)


class TwoOptimizers(Sensitive):
    """It also writes rows, so no part of its step can be done twice."""

    def __init__(self, trap):
        super().__init__(trap)
        self.automatic_optimization = False

    def training_step(self, batch):
        self.trainer.datamodule.buffer.add({"x": self.global_step})
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch))
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(self.layers[index].parameters()) for index in (0, 3)]


def test_ctrl_c_waits_for_the_end_of_the_step(tmp_path):
    trap = Trap("training_step", 6, send(signal.SIGINT))
    unbroken, _ = run(tmp_path, by_priority, kind=TwoOptimizers)
    assert run(tmp_path, by_priority, trap, kind=TwoOptimizers)[0] is None
    saved = tmp_path / "on_exception.ckpt"
    assert torch.load(saved)["global_step"] == 6
    resumed, _ = run(tmp_path, by_priority, resume=saved, kind=TwoOptimizers)
    assert resumed == unbroken


def test_a_second_ctrl_c_does_not_wait_and_neither_does_one_that_saves_nothing(tmp_path):
    def steps_finished(presses, callbacks):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        trainer = trainer_for(tmp_path, max_steps=3, callbacks=callbacks)
        model = Learner(lambda *_: [signal.raise_signal(signal.SIGINT) for _ in range(presses)])
        with pytest.raises(SystemExit):
            trainer.fit(model, datamodule=ReplayDataModule(epochs_of(9, 3)))
        return trainer.global_step

    def saver():
        return [ModelCheckpoint(tmp_path, save_on_exception=True)]

    assert steps_finished(1, saver()) == 1
    assert steps_finished(2, saver()) == 0
    assert steps_finished(1, []) == 0


def test_a_fit_leaves_ctrl_c_as_it_found_it(tmp_path):
    run(tmp_path, by_epochs, max_epochs=1)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


class SaveEachBatch(Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.save_checkpoint(
            f"{trainer.default_root_dir}/{trainer.fit_loop.total_batch_idx}.ckpt"
        )


@pytest.mark.parametrize("make", [by_epochs, prefetched])
def test_a_checkpoint_after_any_batch_of_an_accumulation_resumes_exactly(tmp_path, make):
    settings = {"accumulate_grad_batches": 3, "max_epochs": 2}
    unbroken, _ = run(tmp_path, make, callbacks=[SaveEachBatch()], **settings)
    for batch in range(7):
        resumed, _ = run(tmp_path, make, resume=tmp_path / f"{batch}.ckpt", **settings)
        assert resumed == unbroken, batch


def test_a_fit_that_is_told_to_stop_amid_accumulation_goes_on_under_max_steps(tmp_path):
    class Stop(Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            trainer.should_stop = index == 3

    def weights(callbacks=(), **keywords):
        torch.manual_seed(0)
        model, settings = Learner(), {"max_steps": 4, "accumulate_grad_batches": 3}
        trainer = trainer_for(tmp_path, callbacks=list(callbacks), **settings)
        trainer.fit(model, datamodule=ReplayDataModule(epochs_of(24, 3)), **keywords)
        return [each.tolist() for each in model.parameters()]

    weights([Stop(), ModelCheckpoint(tmp_path, "stopped")])
    assert weights(ckpt_path=tmp_path / "stopped.ckpt") == weights()


@pytest.mark.parametrize("bar", [TQDMProgressBar, RichProgressBar])
@pytest.mark.parametrize("hook", ["on_validation_start", "on_validation_end"])
def test_callbacks_find_the_metrics_of_an_epoch_that_a_resume_only_closes(tmp_path, hook, bar):
    def watched(*args, **keywords):
        callbacks = [EarlyStopping("train", patience=9), EarlyStopping("worse", patience=9), bar()]
        run(tmp_path, by_epochs, *args, callbacks=callbacks, enable_progress_bar=True, **keywords)
        return [(each.best_score.item(), each.wait_count) for each in callbacks[:2]]

    unbroken = watched()
    watched(Trap(hook, 1))
    assert watched(resume=tmp_path / "on_exception.ckpt") == unbroken


def test_a_resumed_epoch_keeps_its_length_though_its_buffer_has_grown(tmp_path):
    def growing(seed, stage):
        buffer = epochs_of(15, 3, capacity=999, seed=seed)
        return ReplayDataModule(buffer, val_buffer=epochs_of(4, 2))

    assert_resumes_after([Trap("on_train_batch_end", 4)], tmp_path, growing, kind=TwoOptimizers)


def test_a_batch_that_cannot_be_saved_is_skipped_with_a_warning(tmp_path):
    class Unpacking(Sensitive):
        def training_step(self, batch):
            return super().training_step(batch[0])

    def make(seed, stage):
        return by_epochs(seed, lambda batch: (batch, object()))

    with pytest.warns(UserWarning, match=r"will skip 1 batch.*builtins\.object"):
        run(tmp_path, make, Trap("training_step", 5), kind=Unpacking)
    resumed, validated = run(tmp_path, make, resume=tmp_path / "on_exception.ckpt", kind=Unpacking)
    assert (resumed.steps, validated) == (14, [4, 9, 14])


def ranks_stopped_apart(rank, folder):
    def ddp(*args, **keywords):
        strategy = DDPStrategy(cluster_environment=StartedElsewhere())
        settings = {"strategy": strategy, "devices": 2, "accumulate_grad_batches": 2}
        return run(folder, by_priority, *args, **settings, **keywords)[0]

    unbroken = ddp()
    assert ddp(Trap(["on_before_optimizer_step", "after optimizer_step"][rank], 2)) is None
    return ddp(resume=folder / "on_exception.ckpt"), unbroken


def test_ranks_that_stop_on_either_side_of_an_optimizer_step_resume_together(tmp_path):
    (resumed, unbroken), _ = on_two_ranks(ranks_stopped_apart, tmp_path, method="forkserver")
    assert resumed == unbroken
