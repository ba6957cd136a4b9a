"""Overriding the DataModule's hooks, and assigning its attributes."""

import contextlib
import copy
import inspect

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

from rbpipe import (
    CheckpointError,
    GymCollector,
    LazyTensorStorage,
    PrioritizedSampler,
    ReplayBuffer,
    ReplayDataModule,
    ReplayLoader,
)
from rbpipe.recipes.dqn import DQN
from rbpipe.recipes.networks import MLP
from tests.integrations.training import (
    Learner,
    Validated,
    prioritized,
    savers,
    trainer_for,
    write_more,
)
from tests.support import epochs_of, filled, flat, leftovers, numbered

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Live(ReplayDataModule):
    def __init__(self):
        super().__init__(prioritized(), batches_per_epoch=4)


class OwnSetup(Live):
    def setup(self, stage):
        self.buffer.extend(numbered(2))


class BuiltInSetup(ReplayDataModule):
    def __init__(self):
        super().__init__(batches_per_epoch=4)
        self.batch_size = 3

    def setup(self, stage):
        self.buffer = filled(numbered(10), sampler=PrioritizedSampler(), batch_size=self.batch_size)


class LoaderMadeInSetup(Live):
    def setup(self, stage):
        super().setup(stage)
        self.loader = super().train_dataloader()

    def train_dataloader(self):
        return self.loader


class NestedState(Live):
    def state_dict(self):
        return {"replay": super().state_dict(), "mine": 7}

    def load_state_dict(self, state):
        assert state["mine"] == 7
        super().load_state_dict(state["replay"])


class NestedButNotUnpacked(Live):
    def state_dict(self):
        return {"replay": super().state_dict()}


class StateTakenTwice(Live):
    def state_dict(self):
        return super().state_dict() | {"spare": super().state_dict()}


class MergedState(Live):
    def state_dict(self):
        return super().state_dict() | {"mine": 7}


class OwnState(Live):
    def state_dict(self):
        return {"mine": 7}

    def load_state_dict(self, state):
        assert state == {"mine": 7}


class OwnReplayLoader(ReplayDataModule):
    def __init__(self):
        super().__init__(prioritized())

    def train_dataloader(self):
        return ReplayLoader(self.buffer, batches_per_epoch=4)


class LoaderInADict(Live):
    def train_dataloader(self):
        return {"replay": super().train_dataloader()}

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch["replay"]


def fit(folder, kind, resume=None, **keywords):
    torch.manual_seed(int(resume is not None))
    model = Learner(write_more)
    trainer_for(folder, max_epochs=2, **keywords).fit(model, datamodule=kind(), ckpt_path=resume)
    return model.seen, [weights.tolist() for weights in model.parameters()]


@pytest.mark.parametrize(
    "kind",
    [
        OwnSetup,
        BuiltInSetup,
        LoaderMadeInSetup,
        NestedState,
        NestedButNotUnpacked,
        StateTakenTwice,
        MergedState,
        OwnState,
        OwnReplayLoader,
        LoaderInADict,
    ],
)
def test_a_subclass_saves_its_rows_and_resumes_exactly(tmp_path, kind):
    batches, weights = fit(tmp_path, kind, callbacks=savers(tmp_path))
    for name, step in (("batch", 2), ("epoch", 4)):
        assert fit(tmp_path, kind, tmp_path / f"{name}-step={step}.ckpt") == (
            batches[step:],
            weights,
        )


@pytest.mark.parametrize("cut", ["batch-step=2", "epoch-step=4"])
def test_a_replay_loader_of_its_own_resumes_what_a_bare_one_saved(tmp_path, cut):
    class Own(ReplayDataModule):
        def train_dataloader(self):
            return ReplayLoader(self.buffer)

    bare, resumed = Learner(), Learner()
    trainer = trainer_for(tmp_path, max_epochs=2, callbacks=savers(tmp_path))
    trainer.fit(bare, ReplayLoader(epochs_of(12, 3)))
    trainer = trainer_for(tmp_path, max_epochs=2)
    trainer.fit(resumed, datamodule=Own(epochs_of(12, 3)), ckpt_path=tmp_path / f"{cut}.ckpt")
    assert resumed.seen == bare.seen[int(cut[-1]) :]


def test_a_checkpoint_of_a_class_with_another_name_says_what_is_not_restored(tmp_path):
    fit(tmp_path, Live, callbacks=savers(tmp_path))
    with pytest.warns(UserWarning, match="saved with a Live"):
        fit(tmp_path, OwnSetup, tmp_path / "epoch-step=4.ckpt")


def test_a_stock_loader_of_its_own_warns_and_still_has_the_rows_saved(tmp_path):
    class Stock(ReplayDataModule):
        def train_dataloader(self):
            return DataLoader(self.buffer, batch_size=None)

    def rows_after(**keywords):
        data, resume = Stock(prioritized()), keywords.pop("resume", None)
        trainer = trainer_for(tmp_path, max_epochs=2, limit_train_batches=2, **keywords)
        with pytest.warns(UserWarning, match="may skip or repeat"):
            trainer.fit(Learner(write_more), datamodule=data, ckpt_path=resume)
        return data.buffer[:]["x"].tolist()

    unbroken = rows_after(callbacks=savers(tmp_path))
    assert rows_after(resume=tmp_path / "epoch-step=2.ckpt") == unbroken


def test_a_wrapper_without_a_length_warns(tmp_path):
    class Generating(Live):
        def train_dataloader(self):
            return (batch for batch in super().train_dataloader())

    with pytest.warns(UserWarning, match=r"has no len\(\)"):
        trainer_for(tmp_path, max_steps=1).fit(Learner(), datamodule=Generating())


def collecting(loader, **keywords):
    kind = type("Own", (ReplayDataModule,), {"train_dataloader": lambda self: loader(self.buffer)})
    buffer = ReplayBuffer(storage=LazyTensorStorage(99), batch_size=2)
    return kind(buffer, collector=GymCollector("CartPole-v1", warmup_steps=4), **keywords)


def test_the_collector_runs_for_a_replay_loader_of_its_own(tmp_path):
    data = collecting(ReplayLoader)
    trainer_for(tmp_path, max_steps=3).fit(DQN(MLP(4, 2, [])), datamodule=data)
    assert len(data.buffer) == 7


def test_what_a_loader_of_its_own_would_ignore_is_refused(tmp_path):
    model, trainer = DQN(MLP(4, 2, [])), trainer_for(tmp_path, max_steps=3)
    with pytest.raises(TypeError, match="collector would never run"):
        trainer.fit(model, datamodule=collecting(DataLoader))
    with pytest.raises(ValueError, match="batches_per_epoch would have no effect"):
        trainer.fit(model, datamodule=collecting(ReplayLoader, batches_per_epoch=2))


def test_loader_options_may_serve_a_test_buffer_beside_a_training_loader_of_its_own(tmp_path):
    model, trainer = DQN(MLP(4, 2, [])), trainer_for(tmp_path, max_steps=3)
    with pytest.raises(ValueError, match="device would have no effect"):
        trainer.fit(model, datamodule=collecting(ReplayLoader, device="cpu"))
    data = collecting(ReplayLoader, device="cpu", test_buffer=epochs_of(8, 4))
    trainer_for(tmp_path, max_steps=3).fit(model, datamodule=data)
    assert len(data.buffer) == 7


def validated_rows(folder, data, **keywords):
    model = Validated()
    trainer = trainer_for(folder, **{"max_epochs": 1, "num_sanity_val_steps": 0} | keywords)
    trainer.fit(model, datamodule=data)
    return [sorted(rows) for when, rows in model.seen if when == "validation"]


def test_a_val_dataloader_of_its_own_is_used_and_can_build_on_the_parents(tmp_path):
    class Own(ReplayDataModule):
        def val_dataloader(self):
            first = next(iter(super().val_dataloader()))
            return DataLoader([{"x": first["x"].min() + 100}])

    assert validated_rows(tmp_path, Own(epochs_of(4, 2), val_buffer=epochs_of(3, 3))) == [[100]]


def test_a_dataset_is_opened_though_setup_is_overridden(tmp_path):
    class Own(ReplayDataModule):
        def setup(self, stage):
            self.stage = stage

    ends = np.arange(20) % 5 == 4
    arrays = {"observations": np.zeros((20, 1)), "actions": np.zeros(20), "rewards": np.zeros(20)}
    np.savez(tmp_path / "rows.npz", **arrays, terminals=ends)
    data = Own(dataset=tmp_path / "rows.npz", val_fraction=0.25, batch_size=99)
    data.setup("fit")
    assert [len(next(iter(each))) for each in (data.val_dataloader(), data.train_dataloader())] == [
        5,
        15,
    ]


@pytest.mark.parametrize("after_step", [None, lambda *_: 1 / 0])
def test_workers_end_though_teardown_and_on_exception_are_overridden(tmp_path, after_step):
    class Own(ReplayDataModule):
        def teardown(self, stage):
            self.ended = True

        on_exception = teardown

    data = Own(epochs_of(99, 3), num_workers=1)
    with contextlib.suppress(ZeroDivisionError):
        trainer_for(tmp_path, max_steps=2).fit(Learner(after_step), datamodule=data)
    assert data.ended
    assert not leftovers()


def test_a_subclass_that_forgets_the_constructor_or_the_buffer_is_told_so(tmp_path):
    no_constructor = type("Own", (ReplayDataModule,), {"__init__": lambda self: None})
    no_buffer = type("Own", (ReplayDataModule,), {"setup": lambda self, stage: None})
    with pytest.raises(TypeError, match=r"super\(\).__init__"):
        trainer_for(tmp_path, max_steps=1).fit(Learner(), datamodule=no_constructor())
    with pytest.raises(ValueError, match="either a buffer or a dataset"):
        trainer_for(tmp_path, max_steps=1).fit(Learner(), datamodule=no_buffer())


def test_a_buffer_among_the_hyperparameters_brings_a_warning(tmp_path):
    class Own(ReplayDataModule):
        def __init__(self, buffer):
            super().__init__(buffer)
            self.save_hyperparameters()

    with pytest.warns(UserWarning, match=r"ignore=\['buffer'\]"):
        trainer_for(tmp_path, max_steps=1).fit(Learner(), datamodule=Own(epochs_of(4, 2)))


def test_every_argument_is_an_attribute_or_cannot_be_assigned():
    data = ReplayDataModule(epochs_of(4, 2))
    for name in inspect.signature(ReplayDataModule).parameters.keys() - set(dir(data)):
        with pytest.raises(AttributeError, match=f"{name} is fixed"):
            setattr(data, name, 1)


def test_an_option_with_two_values_is_refused():
    with pytest.raises(ValueError, match="batch_size is also in dataset_options"):
        ReplayDataModule(dataset="rows.npz", batch_size=2, dataset_options={"batch_size": 3})


def test_a_val_buffer_can_be_assigned_before_a_fit_and_during_it(tmp_path):
    data = ReplayDataModule(epochs_of(4, 2))
    data.val_buffer = epochs_of(2, 2)
    swap = LambdaCallback(
        on_train_epoch_end=lambda *_: setattr(data, "val_buffer", epochs_of(5, 2))
    )
    rows = validated_rows(tmp_path, data, max_epochs=2, callbacks=[swap])
    assert rows == [[0, 1], [0, 1, 2, 3, 4]]


def test_a_buffer_assigned_between_epochs_is_used_and_within_one_is_refused(tmp_path):
    def rows_by_epoch(hook):
        model, data = Learner(), ReplayDataModule(epochs_of(4, 2))
        swap = LambdaCallback(**{hook: lambda *_: setattr(data, "buffer", epochs_of(6, 2))})
        trainer_for(tmp_path, max_epochs=2, callbacks=[swap]).fit(model, datamodule=data)
        return [sorted(x for e, rows in model.seen if e == epoch for x in rows) for epoch in (0, 1)]

    assert rows_by_epoch("on_train_epoch_end") == [list(range(4)), list(range(6))]
    with pytest.raises(RuntimeError, match="Assign it in on_train_epoch_end"):
        rows_by_epoch("on_train_batch_end")


def test_a_state_loaded_before_a_fit_is_used_and_a_foreign_one_is_refused(tmp_path):
    first, second = (ReplayDataModule(epochs_of(9, 3, seed=seed)) for seed in (0, 1))
    flat(first.train_dataloader())
    second.load_state_dict(first.state_dict())
    model = Learner()
    trainer_for(tmp_path, max_epochs=1).fit(model, datamodule=second)
    assert [x for _, rows in model.seen for x in rows] == flat(first.train_dataloader())
    with pytest.raises(CheckpointError, match="Pass that dict itself"):
        first.load_state_dict({"replay": first.state_dict()})


def test_a_copy_has_a_buffer_of_its_own(tmp_path):
    model, twin = Learner(), copy.copy(ReplayDataModule(epochs_of(4, 2)))
    twin.buffer = epochs_of(1, 1)
    trainer_for(tmp_path, max_epochs=1).fit(model, datamodule=twin)
    assert model.seen == [(0, [0])]


def test_a_trainer_can_go_on_to_another_kind_of_datamodule(tmp_path):
    class Plain(LightningDataModule):
        def train_dataloader(self):
            return DataLoader([{"x": 5}])

    trainer, model = trainer_for(tmp_path, max_epochs=1), Learner(write_more)
    trainer.fit(model, datamodule=Live())
    trainer.fit_loop.max_epochs, model.after_step = 2, None
    trainer.fit(model, datamodule=Plain())
    trainer.save_checkpoint(tmp_path / "plain.ckpt")
    assert model.seen[-1] == (1, [5])
    assert [path.name for path in tmp_path.iterdir()] == ["plain.ckpt"]


def test_the_learning_rate_finder_leaves_the_fit_its_whole_epochs(tmp_path):
    model, data = Learner(), ReplayDataModule(epochs_of(12, 3))
    trainer = trainer_for(tmp_path, max_epochs=1)
    Tuner(trainer).lr_find(model, datamodule=data, num_training=6, update_attr=False)
    model.seen.clear()
    trainer.fit(model, datamodule=data)
    assert sorted(x for _, rows in model.seen for x in rows) == list(range(12))
