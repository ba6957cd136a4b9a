import shutil
import tomllib
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy
from packaging.requirements import Requirement
from packaging.version import Version

from rbpipe import (
    CheckpointError,
    GymCollector,
    LazyTensorStorage,
    ListStorage,
    NStep,
    PrioritizedSampler,
    ReplayBuffer,
    ReplayDataModule,
    ReplayLoader,
    SamplerWithoutReplacement,
)
from tests.integrations.on_policy import train_and_resume_as_a_rank
from tests.integrations.training import (
    SETUPS,
    Learner,
    StartedElsewhere,
    Validated,
    favour_sevens,
    fit,
    prioritized,
    savers,
    trainer_for,
    write_more,
)
from tests.ranks import on_two_ranks
from tests.support import epochs_of, filled, leftovers, numbered, transitions

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def test_epochs_validation_and_accumulation_count_batches(tmp_path):
    model, trainer = Validated(), trainer_for(tmp_path, max_epochs=2, accumulate_grad_batches=4)
    data = ReplayDataModule(
        epochs_of(103, 10, prefetch=3), val_buffer=epochs_of(35, 10, prefetch=3)
    )
    trainer.fit(model, datamodule=data)
    assert (trainer.num_training_batches, trainer.global_step) == (11, 6)
    for epoch in range(2):
        assert sorted(x for e, rows in model.seen if e == epoch for x in rows) == list(range(103))
    sanity, *checks = [rows for when, rows in model.seen if when == "validation"]
    assert (len(sanity), len(checks), checks[0] == checks[1]) == (20, 2, True)
    assert sorted(checks[0]) == list(range(35))
    assert not leftovers()


def test_bf16_true_casts_floats_and_keeps_batch_sizes_integers_and_text(tmp_path):
    batches = []
    buffer = filled(transitions(300).set("word", ["w"] * 300), batch_size=4)
    trainer = trainer_for(tmp_path, max_steps=1, precision="bf16-true")
    trainer.fit(
        Learner(lambda _, batch: batches.append(batch)), datamodule=ReplayDataModule(buffer)
    )
    (batch,) = batches
    assert batch.batch_size == batch["next"].batch_size == (4,)
    assert (batch["next", "reward"].dtype, batch["index"].dtype) == (torch.bfloat16, torch.int64)
    assert batch["word"] == ["w"] * 4


def test_priorities_flow_back_under_prefetch_and_health_is_logged(tmp_path):
    buffer = filled(numbered(10), sampler=PrioritizedSampler(alpha=1), batch_size=8, prefetch=3)
    model, logger = Learner(favour_sevens), CSVLogger(tmp_path)
    trainer = trainer_for(tmp_path, max_steps=20, logger=logger, log_every_n_steps=10)
    trainer.fit(model, datamodule=ReplayDataModule(buffer))
    assert sum(rows.count(7) for _, rows in model.seen[-5:]) >= 38
    names, *lines = (line.split(",") for line in open(f"{logger.log_dir}/metrics.csv"))  # noqa: SIM115
    last = dict(zip(map(str.strip, names), map(float, lines[-1]), strict=True))
    assert {f"replay/{name}" for name in buffer.stats()} <= set(last)
    assert (len(lines), last["replay/replay_ratio"], last["replay/fill"]) == (2, 16, 1)


def assert_resumes(folder, setup, cuts, **keywords):
    batches, weights = fit(folder, setup, callbacks=savers(folder), **keywords)
    for cut in cuts:
        when, step = cut.split()
        resumed = fit(folder, setup, seed=1, resume=folder / f"{when}-step={step}.ckpt", **keywords)
        assert resumed == (batches[int(step) :], weights), cut


CUTS = ["batch 1", "batch 2", "batch 4", "epoch 4", "batch 6"]


@pytest.mark.parametrize("end", [{"max_epochs": 3}, {"max_steps": 12}])
@pytest.mark.parametrize("setup", [name for name in SETUPS if name != "endless"])
def test_a_resumed_fit_ends_with_the_same_weights(tmp_path, setup, end):
    assert_resumes(tmp_path, setup, CUTS, **end)


@pytest.mark.parametrize("end", [{"max_epochs": 3}, {"max_steps": 9}])
@pytest.mark.parametrize("kind", [Learner, Validated])
def test_a_resume_is_exact_in_epochs_that_the_trainer_cuts_short(tmp_path, kind, end):
    cuts = ["batch 1", "batch 3", "epoch 3", "batch 5"]
    assert_resumes(tmp_path, "epochs", cuts, kind=kind, limit_train_batches=3, **end)


@pytest.mark.parametrize("interval", [2, 4])
def test_a_resume_is_exact_from_the_end_of_a_validation(tmp_path, interval):
    settings = {"kind": Validated, "val_check_interval": interval, "max_epochs": 2}
    assert_resumes(tmp_path, "epochs", [f"epoch {interval}"], **settings)


@pytest.mark.parametrize("stop", [2, 4, 5])
@pytest.mark.parametrize("setup", ["epochs", "live"])
def test_a_fit_that_ran_to_max_steps_can_be_saved_and_taken_further(tmp_path, setup, stop):
    make, after_step = SETUPS[setup]
    torch.manual_seed(0)
    trainer = trainer_for(tmp_path, max_steps=stop)
    trainer.fit(Learner(after_step), datamodule=make(0))
    trainer.save_checkpoint(tmp_path / "end.ckpt")
    batches, weights = fit(tmp_path, setup, max_steps=11)
    resumed = fit(tmp_path, setup, seed=1, resume=tmp_path / "end.ckpt", max_steps=11)
    # Lightning counts an epoch that max_steps cut short, so only the numbers of epochs differ.
    assert [rows for _, rows in resumed[0]] == [rows for _, rows in batches[stop:]]
    assert resumed[1] == weights


def test_a_resume_is_exact_with_a_sampler_that_never_runs_out(tmp_path):
    assert_resumes(tmp_path, "endless", ["batch 1", "batch 5"], max_steps=9)


@pytest.mark.parametrize("cut", ["batch-step=2", "batch-step=4", "epoch-step=4"])
def test_a_bare_loader_resumes_its_order(tmp_path, cut):
    unbroken, resumed = Learner(), Learner()
    trainer = trainer_for(tmp_path, max_epochs=3, callbacks=savers(tmp_path))
    trainer.fit(unbroken, ReplayLoader(epochs_of(10, 3, prefetch=2)))
    trainer = trainer_for(tmp_path, max_epochs=3)
    trainer.fit(resumed, ReplayLoader(epochs_of(10, 3)), ckpt_path=tmp_path / f"{cut}.ckpt")
    assert resumed.seen == unbroken.seen[int(cut[-1]) :]


def test_fixed_rows_are_not_copied_and_other_ones_are_noticed(tmp_path):
    trainer = trainer_for(tmp_path, max_steps=1, callbacks=savers(tmp_path)[:1])
    trainer.fit(Learner(), datamodule=ReplayDataModule(epochs_of(200_000, 3)))
    (saved,) = tmp_path.iterdir()
    assert saved.stat().st_size < 100_000
    other = filled(numbered(200_000, start=1), sampler=SamplerWithoutReplacement(), batch_size=3)
    with pytest.raises(CheckpointError, match="not those"):
        trainer_for(tmp_path, max_steps=2).fit(
            Learner(), datamodule=ReplayDataModule(other), ckpt_path=saved
        )


@pytest.mark.parametrize("last", [True, "link"])
def test_live_rows_come_move_and_go_with_their_checkpoint(tmp_path, last):
    saver = ModelCheckpoint(tmp_path / "a", "{step}", every_n_train_steps=2, save_last=last)
    batches, _ = fit(tmp_path, "live", max_steps=7, callbacks=[saver])
    folders = sorted((tmp_path / "a").glob("*.replay"))
    assert [f.name for f in folders] == ["last.ckpt.replay", "step=6.ckpt.replay"][last == "link" :]
    assert all(len(list(folder.iterdir())) == 1 for folder in folders)
    moved = shutil.move(tmp_path / "a", tmp_path / "b")
    assert fit(tmp_path, "live", max_steps=7, resume=moved / "step=6.ckpt")[0] == batches[6:]
    shutil.rmtree(moved / "step=6.ckpt.replay")
    with pytest.raises(CheckpointError, match="rows are missing"):
        fit(tmp_path, "live", max_steps=7, resume=moved / "step=6.ckpt")


def test_a_checkpoint_that_fails_to_be_overwritten_keeps_its_own_rows(tmp_path):
    class Unsavable(Callback):
        def on_save_checkpoint(self, trainer, module, checkpoint):
            checkpoint["fault"] = (lambda: 0) if trainer.global_step == 3 else None

    saver = ModelCheckpoint(tmp_path, "only", every_n_train_steps=1, enable_version_counter=False)
    with pytest.raises(AttributeError, match="local object"):
        fit(tmp_path, "live", max_steps=8, callbacks=[saver, Unsavable()])
    resumed = fit(tmp_path, "live", max_steps=8, resume=tmp_path / "only.ckpt")
    assert resumed[0] == fit(tmp_path, "live", max_steps=8)[0][2:]


def test_an_unfinished_episode_is_not_joined_to_the_rows_written_after_a_resume(tmp_path):
    def run(**keywords):
        buffer = filled(transitions(2, episode=99), capacity=20, batch_size=1, views=NStep(2, 1))
        model = Learner(lambda buffer, _: buffer.extend(transitions(1, episode=99)))
        trainer = trainer_for(tmp_path, max_steps=3, callbacks=savers(tmp_path)[:1])
        trainer.fit(model, datamodule=ReplayDataModule(buffer), **keywords)
        return list(map(len, buffer.episodes()))

    assert run() == [5]
    assert run(ckpt_path=tmp_path / "batch-step=1.ckpt") == [3, 2]


def test_training_stops_when_a_finished_buffer_has_no_more(tmp_path):
    model, trainer = Learner(lambda buffer, _: buffer.finish()), trainer_for(tmp_path, max_steps=50)
    trainer.fit(model, datamodule=ReplayDataModule(prioritized(), batches_per_epoch=4))
    assert len(model.seen) == 1


def test_an_exception_in_a_step_leaves_no_worker(tmp_path):
    data = ReplayDataModule(epochs_of(99, 3), num_workers=1)
    with pytest.raises(ZeroDivisionError):
        trainer_for(tmp_path, max_steps=5).fit(Learner(lambda *_: 1 / 0), datamodule=data)
    assert not leftovers()


def online(**keywords):
    return ReplayBuffer(storage=LazyTensorStorage(9), batch_size=2, **keywords)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ReplayDataModule(), "either a buffer or a dataset"),
        (lambda: ReplayDataModule(online(), batch_size=3), "batch_size goes with dataset"),
        (lambda: ReplayDataModule(filled(numbered(1))), "No batch size"),
        (
            lambda: ReplayDataModule(
                online(), collector=GymCollector("CartPole-v1"), num_workers=1
            ),
            "stale",
        ),
    ],
)
def test_misuse_names_its_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def ddp_runs(rank, folder):
    def ddp():
        strategy = DDPStrategy(cluster_environment=StartedElsewhere())
        return {"strategy": strategy, "devices": 2, "max_epochs": 2}

    def own_rows(seed):
        buffer = filled(
            numbered(10, 100 * rank),
            sampler=PrioritizedSampler(),
            batch_size=3,
            prefetch=2,
            seed=seed,
        )
        return ReplayDataModule(buffer, batches_per_epoch=3, shard=False)

    SETUPS["sharded"] = lambda seed: ReplayDataModule(epochs_of(17, 3, prefetch=2, seed=seed)), None
    SETUPS["own"] = own_rows, write_more
    results = {}
    for setup in ("sharded", "own"):
        whole = fit(folder, setup, seed=rank, callbacks=savers(folder / setup)[:1], **ddp())
        saved = folder / setup / "batch-step=2.ckpt"
        assert fit(folder, setup, seed=5, resume=saved, **ddp()) == (whole[0][2:], whole[1])
        results[setup] = [rows for _, rows in whole[0]]
    results["rollouts"] = train_and_resume_as_a_rank(folder / "rollouts")
    return results


@pytest.fixture(scope="module")
def two_ranks(tmp_path_factory):
    """Starting the ranks is slow, so one pair does all the runs."""
    folder = tmp_path_factory.mktemp("ddp")
    return folder, *on_two_ranks(ddp_runs, folder, method="forkserver")


def test_two_ranks_train_on_rollouts_of_their_own_and_resume_them(two_ranks):
    _, first, second = two_ranks
    (weights, rows), (other_weights, other_rows) = first["rollouts"], second["rollouts"]
    assert weights == other_weights
    assert (len(rows), len(other_rows), rows & other_rows) == (20, 20, set())


def test_two_ranks_share_epochs_or_keep_their_own_rows_and_resume_exactly(two_ranks):
    folder, first, second = two_ranks
    assert sorted(x for rows in first["sharded"][:3] + second["sharded"][:3] for x in rows) == list(
        range(17)
    )
    assert max(first["own"][0]) < 100 <= min(second["own"][0])
    (token,) = (folder / "own" / "batch-step=2.ckpt.replay").iterdir()
    assert sorted(rank.name for rank in token.iterdir()) == ["rank0", "rank1"]


@pytest.mark.gpu
def test_batches_reach_lightning_already_on_its_gpu(tmp_path):
    class Watcher(Learner):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            devices.append(batch["x"].device)
            return batch

    devices, trainer = [], trainer_for(tmp_path, max_steps=2, accelerator="gpu", devices=1)
    trainer.fit(Watcher(), datamodule=ReplayDataModule(prioritized()))
    assert devices == [trainer.strategy.root_device] * 2


def test_epochs_follow_a_buffer_that_grows(tmp_path):
    class Growing(Learner):
        def grow(self):
            buffer = self.trainer.datamodule.buffer
            buffer.extend(numbered(10, start=len(buffer)))

    def run(hook):
        model = type("Model", (Growing,), {hook: Growing.grow})()
        data = ReplayDataModule(epochs_of(10, 5, capacity=99))
        trainer_for(tmp_path, max_epochs=3).fit(model, datamodule=data)
        return [
            sorted(x for e, rows in model.seen if e == epoch for x in rows) for epoch in range(3)
        ]

    assert run("on_train_epoch_end") == [list(range(count)) for count in (10, 20, 30)]
    with pytest.warns(UserWarning, match="leaves out some rows"):
        run("on_train_epoch_start")


def test_a_checkpoint_of_weights_only_has_no_rows_beside_it(tmp_path):
    saver = ModelCheckpoint(tmp_path, every_n_train_steps=2, save_weights_only=True)
    fit(tmp_path, "live", max_steps=2, callbacks=[saver])
    assert [path.suffix for path in tmp_path.iterdir()] == [".ckpt"]


def test_lightning_is_capped_at_the_minor_version_whose_internals_are_tested():
    root = Path(__file__).parents[2]
    dependencies = tomllib.loads((root / "pyproject.toml").read_text())["project"]["dependencies"]
    (allowed,) = (r.specifier for r in map(Requirement, dependencies) if r.name == "lightning")
    pins = dict(
        line.partition("==")[::2] for line in (root / "constraints.txt").read_text().split()
    )
    newest = Version(pins["lightning"])
    assert newest in allowed
    assert lightning.__version__ in allowed
    assert f"{newest.major}.{newest.minor + 1}.0" not in allowed


class ListLearner(Learner):
    def training_step(self, batch):
        batch = batch[0] if isinstance(batch, tuple) else batch
        self.seen.append(batch)
        if self.trainer.datamodule is not None:
            self.trainer.datamodule.buffer.update_priority(batch, batch["index"] + 1.0)
        return self.layers(torch.stack([row["x"] for row in batch])).mean()


def listed(**keywords):
    rows = [{"x": torch.tensor([float(number)])} for number in range(10)]
    storage, sampler = ListStorage(10), PrioritizedSampler()
    return filled(rows, storage=storage, sampler=sampler, batch_size=4, **keywords)


def assert_whole(batches, dtype=torch.float32):
    assert len(batches) == 2
    for batch in batches:
        assert batch["index"].tolist() == [row["x"].item() for row in batch]
        assert (batch["priority_weight"].shape, batch[0]["x"].dtype) == ((4,), dtype)


@pytest.mark.parametrize("transform", [None, lambda batch: (batch, "label")])
@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("32-true", torch.float32), ("bf16-true", torch.bfloat16), ("64-true", torch.float64)],
)
def test_list_batches_keep_their_index_and_weights(tmp_path, precision, dtype, transform):
    model, trainer = ListLearner(), trainer_for(tmp_path, max_steps=2, precision=precision)
    trainer.fit(model, datamodule=ReplayDataModule(listed(transform=transform)))
    assert_whole(model.seen, dtype)


def test_list_batches_of_a_bare_loader_keep_their_index_or_say_why_not(tmp_path):
    model = ListLearner()
    trainer_for(tmp_path, max_steps=2).fit(model, ReplayLoader(listed()))
    assert_whole(model.seen)
    trainer_for(tmp_path, max_steps=1, precision="64-true").fit(model, ReplayLoader(listed()))
    with pytest.raises(KeyError, match="use ReplayDataModule"):
        model.seen[-1]["index"]


def test_a_list_batch_moves_with_its_index():
    moved = listed().sample().to("meta")
    assert (moved[0]["x"].device.type, moved["index"].device.type) == ("meta", "meta")


def lists_under_ddp(rank, folder):
    class MovingInputs(DDPStrategy):
        """DDP walks through its inputs only if it has a device id, as it does on a GPU."""

        def configure_ddp(self):
            super().configure_ddp()
            self.model.device_ids = [0]

    model, strategy = ListLearner(), MovingInputs(cluster_environment=StartedElsewhere())
    trainer = trainer_for(folder, max_steps=2, strategy=strategy, devices=2)
    trainer.fit(model, datamodule=ReplayDataModule(listed(), shard=False))
    assert_whole(model.seen)
    return len(model._forward_pre_hooks)


def test_list_batches_keep_their_index_under_ddp_and_no_hook_stays_on_the_module(tmp_path):
    assert on_two_ranks(lists_under_ddp, tmp_path, method="forkserver") == [0, 0]
