"""Other numbers of ranks, tensor parallelism, Fabric, and the trainer's other runs."""

import contextlib
import itertools
import multiprocessing
import os
import threading

import pytest
import pytorch_lightning
import torch
from lightning.fabric import Fabric
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins.io import AsyncCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy

from rbpipe import (
    GymCollector,
    LazyTensorStorage,
    Mixture,
    ReplayBuffer,
    ReplayDataModule,
    ReplayLoader,
    SamplerWithoutReplacement,
)
from tests.integrations.training import Learner, StartedElsewhere, TensorParallel, fit, trainer_for
from tests.ranks import on_ranks, on_two_ranks
from tests.stores import Bucket
from tests.support import epochs_of, filled, flat, leftovers, numbered, transitions

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
ROWS = 61


class Stopped(Exception):
    pass


def part_of_a_fit(rank, folder, world, resume, save_at, accumulate):
    def save_and_stop(trainer, _, __, number):
        if (trainer.current_epoch, number) == (0, save_at):
            trainer.save_checkpoint(folder / f"{world}.ckpt")
            raise Stopped

    model, data = Learner(), ReplayDataModule(epochs_of(ROWS, 2, prefetch=2, seed=rank))
    keywords = {"callbacks": [LambdaCallback(on_train_batch_start=save_and_stop)], "devices": world}
    if world > 1:
        keywords["strategy"] = DDPStrategy(cluster_environment=StartedElsewhere())
    trainer = trainer_for(
        folder,
        max_epochs=2,
        accumulate_grad_batches=accumulate,
        enable_checkpointing=False,
        **keywords,
    )
    try:
        trainer.fit(model, datamodule=data, ckpt_path=resume)
    except Stopped:
        return model.seen[: len(model.seen) - save_at % accumulate]  # no step used the last ones
    return model.seen


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_run_on_two_ranks_goes_on_with_three_and_then_one_and_has_each_row_once(
    accumulate, tmp_path
):
    ranks = on_ranks(2, part_of_a_fit, tmp_path, 2, None, 5, accumulate)
    ranks += on_ranks(3, part_of_a_fit, tmp_path, 3, tmp_path / "2.ckpt", 9, accumulate)
    ranks.append(part_of_a_fit(0, tmp_path, 1, tmp_path / "3.ckpt", None, accumulate))
    assert all(ranks)
    for epoch in (0, 1):
        seen = [x for rank in ranks for number, rows in rank if number == epoch for x in rows]
        assert sorted(seen) == list(range(ROWS))


class Parallel(Learner):
    def configure_model(self):
        pass

    def act(self, observation):
        return (observation[:, 2] > 0).long()

    def training_step(self, batch):
        if "x" not in batch:
            batch["x"] = batch["observation"][:, 0]
        return super().training_step(batch)

    def validation_step(self, batch):
        self.seen.append(("validation", batch["x"].tolist()))


def tensor_parallel_fits(rank, folder):
    torch.manual_seed(rank)
    live = ReplayBuffer(storage=LazyTensorStorage(99), batch_size=4)
    collector, seen = GymCollector("CartPole-v1", warmup_steps=20), []
    for data in (
        ReplayDataModule(epochs_of(12, 4, seed=rank), val_buffer=epochs_of(8, 4, seed=rank)),
        ReplayDataModule(live, collector=collector, batches_per_epoch=3),
    ):
        strategy = ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)
        keywords = {"strategy": strategy, "plugins": [StartedElsewhere()], "devices": 2}
        model = Parallel()
        trainer_for(folder, max_epochs=2, **keywords).fit(model, datamodule=data)
        seen.append(model.seen)
    return seen


def in_layout(rank, folder, layout, resume, kind):
    """``layout`` counts the data-parallel ranks and the tensor-parallel ones.

    Without a checkpoint to resume, it saves in the middle of accumulating, and stops.
    """

    def save_and_stop(trainer, *_):
        if resume is None and trainer.fit_loop.total_batch_idx == 5:
            trainer.save_checkpoint(folder / "saved.ckpt")
            raise Stopped

    buffer, options = epochs_of(48, 2), {}
    if kind == "mixed":
        buffer, options = Mixture([buffer], [1], 2, seed=0), {"batches_per_epoch": 24}
    elif kind == "unsharded":
        buffer, options = (
            filled(numbered(9999), batch_size=2),
            {"batches_per_epoch": 9, "shard": False},
        )
    keywords = {"callbacks": [LambdaCallback(on_train_batch_start=save_and_stop)]}
    if layout != (1, 1):
        strategy = TensorParallel() if layout == (1, 2) else DDPStrategy()
        keywords |= {"strategy": strategy, "devices": 2}
    model, keywords["plugins"] = Parallel(), [StartedElsewhere()]
    trainer = trainer_for(
        folder, max_epochs=1, accumulate_grad_batches=4, enable_checkpointing=False, **keywords
    )
    with contextlib.suppress(Stopped):
        trainer.fit(model, datamodule=ReplayDataModule(buffer, **options), ckpt_path=resume)
    return [x for _, rows in model.seen[: None if resume else 4] for x in rows]


@pytest.mark.parametrize(
    ("layout", "kind"), [((1, 2), "plain"), ((1, 2), "mixed"), ((2, 1), "unsharded")]
)
def test_batches_that_no_step_used_come_again_and_new_ranks_draw_their_own(layout, kind, tmp_path):
    before = in_layout(0, tmp_path, (1, 1), None, kind)
    first, second = on_two_ranks(in_layout, tmp_path, layout, tmp_path / "saved.ckpt", kind)
    if kind == "unsharded":
        assert len({*before, *first, *second}) == 8 + 10 + 10
    else:
        assert first == second and sorted(before + first) == list(range(48))


def test_two_tensor_parallel_ranks_see_equal_batches_of_fixed_and_of_collected_rows(tmp_path):
    first, second = on_two_ranks(tensor_parallel_fits, tmp_path)
    assert first == second
    assert sorted(x for epoch, rows in first[0] if epoch == 0 for x in rows) == list(range(12))
    assert len(first[1]) == 6


def under_fabric(rank, folder):
    fabric = Fabric(accelerator="cpu", strategy="ddp", devices=2, plugins=[StartedElsewhere()])
    fabric.launch()

    def prepared():
        loader = ReplayLoader(epochs_of(20, 2, seed=rank, prefetch=2))
        return loader, fabric.setup_dataloaders(loader.as_dataloader())

    loader, batches = prepared()
    first, second = list(batches), iter(batches)
    assert len(batches) == len(first) == 5 and first[0].batch_size == (2,)
    begun = flat(itertools.islice(second, 2))
    fabric.save(folder / "saved.ckpt", {"loader": loader})
    loader, batches = prepared()
    fabric.load(folder / "saved.ckpt", {"loader": loader})
    rest = flat(batches)
    assert rest == flat(second)
    return flat(first), begun + rest


def test_fabric_splits_epochs_and_resumes_in_the_middle_of_one(tmp_path):
    ranks = on_two_ranks(under_fabric, tmp_path)
    for first, second in zip(*ranks, strict=True):
        assert sorted(first + second) == list(range(20))
    assert ranks[0][0] != ranks[0][1]


class Old(pytorch_lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch):
        self.seen += batch["x"].tolist()
        return self.weight.square()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def old_trainer():
    return pytorch_lightning.Trainer(accelerator="cpu", barebones=True, max_epochs=1)


@pytest.mark.filterwarnings("ignore:::pytorch_lightning")
def test_the_old_packages_trainer_takes_a_loader_and_is_told_what_to_import_for_the_rest():
    old_trainer().fit(model := Old(), ReplayLoader(epochs_of(6, 2)))
    assert sorted(model.seen) == list(range(6))
    with pytest.raises(TypeError, match=r"import lightning\.pytorch as pl"):
        old_trainer().fit(Old(), datamodule=ReplayDataModule(epochs_of(6, 2)))
    with pytest.raises(ValueError, match=r"import lightning\.pytorch as pl"):
        old_trainer().fit(Old(), ReplayDataModule(epochs_of(6, 2)))


class Evaluated(Learner):
    def test_step(self, batch):
        self.seen += batch["x"].tolist()

    def predict_step(self, batch):
        return batch["x"]


def test_test_and_predict_go_once_over_their_own_buffers(tmp_path):
    in_order = epochs_of(7, 3, sampler=SamplerWithoutReplacement(shuffle=False), prefetch=2)
    data = ReplayDataModule(test_buffer=epochs_of(5, 2), predict_buffer=in_order, num_workers=1)
    trainer, model = trainer_for(tmp_path), Evaluated()
    trainer.test(model, datamodule=data, verbose=False)
    assert sorted(model.seen) == list(range(5))
    assert torch.cat(trainer.predict(model, datamodule=data)).tolist() == list(range(7))
    assert not leftovers()
    with pytest.raises(ValueError, match="test_buffer"):
        trainer.test(model, datamodule=ReplayDataModule(epochs_of(4, 2)))
    with pytest.raises(ValueError, match="miss others"):
        trainer.predict(
            model, ReplayDataModule(predict_buffer=filled(transitions(4), batch_size=2))
        )
    with pytest.raises(ValueError, match="batch_size goes with dataset"):
        ReplayDataModule(predict_buffer=in_order, batch_size=8)
    assert str(data) == "ReplayDataModule(test_buffer: 5 rows, predict_buffer: 7 rows)"
    with pytest.raises(ValueError, match="either a buffer or a dataset"):
        trainer.fit(model, datamodule=data)


@pytest.mark.parametrize("setup", ["epochs", "part epochs"])
def test_overfit_batches_are_the_same_in_every_epoch(setup, tmp_path):
    seen, _ = fit(tmp_path, setup, max_epochs=3, overfit_batches=2)
    assert [rows for _, rows in seen] == [rows for _, rows in seen[:2]] * 3


def with_pid(batch):
    return batch.set("x", torch.full_like(batch["x"], os.getpid()))


def test_persistent_workers_last_through_a_fit_and_end_with_it(tmp_path):
    buffer, model = epochs_of(8, 2, transform=with_pid), Learner()
    data = ReplayDataModule(buffer, num_workers=1, persistent_workers=True)
    trainer_for(tmp_path, max_epochs=3, limit_train_batches=2).fit(model, datamodule=data)
    assert len({pid for _, rows in model.seen for pid in rows}) == 1
    assert not multiprocessing.active_children()


def test_with_async_checkpoints_training_goes_on_while_the_rows_are_written(tmp_path):
    bucket, has_gone_on, order = Bucket(), threading.Event(), []

    def hold_up_rows(path):
        if ".replay/" in path:
            assert has_gone_on.wait(60)
        order.append(path.rpartition("/")[2])

    def note_step(trainer, *_):
        if trainer.global_step == 6:
            has_gone_on.set()

    bucket.before_write = hold_up_rows
    saver = ModelCheckpoint(bucket.url, "saved", every_n_train_steps=4)
    callbacks = [saver, LambdaCallback(on_train_batch_start=note_step)]
    unbroken = fit(
        tmp_path, "live", max_steps=7, callbacks=callbacks, plugins=[AsyncCheckpointIO()]
    )
    assert order[-2:] == ["rbpipe.json", "saved.ckpt"]
    resumed = fit(tmp_path, "live", max_steps=7, resume=f"{bucket.url}/saved.ckpt")
    assert resumed == (unbroken[0][4:], unbroken[1])


@pytest.mark.parametrize("as_tuple", [False, True])
def test_a_bare_loaders_batches_keep_their_size_under_a_true_precision(as_tuple, tmp_path):
    class Sized(Learner):
        def training_step(self, batch):
            batch = batch[0] if as_tuple else batch
            self.seen.append((batch.batch_size, batch["y"].dtype, batch["next"].batch_size))

    rows, model = transitions(4).set("y", torch.ones(4)), Sized()
    buffer = filled(rows, batch_size=2, transform=(lambda batch: (batch, 1)) if as_tuple else None)
    trainer = trainer_for(tmp_path, max_epochs=1, precision="bf16-true")
    trainer.fit(model, ReplayLoader(buffer, batches_per_epoch=1))
    assert model.seen == [((2,), torch.bfloat16, (2,))]
