"""On-policy training: ``ReplayDataModule(rollout_steps=...)``."""

from itertools import groupby

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import OnExceptionCheckpoint

from rbpipe import (
    FrameStack,
    GymCollector,
    LazyTensorStorage,
    ListStorage,
    RandomSampler,
    ReplayBuffer,
    ReplayDataModule,
    ReplayLoader,
    SamplerWithoutReplacement,
    SliceSamplerWithoutReplacement,
    Stage,
    Timestep,
    Window,
)
from tests.gym.games import Game, games, legal_action, wrapped_games
from tests.integrations.on_policy import Student, make_buffer, make_data, train
from tests.integrations.training import savers
from tests.support import epochs_of, leftovers

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def slices(**keywords):
    return SliceSamplerWithoutReplacement(**{"overlap": False} | keywords)


def unchanged(batch):
    return batch


@pytest.mark.parametrize(
    ("buffer", "loader"),
    [
        ({}, {}),
        ({"prefetch": 50, "ndim": 2}, {}),
        ({"prefetch": 8, "transform": Stage(unchanged, concurrency=3), "max_size": 10}, {}),
        ({"prefetch": 8, "transform": unchanged}, {"num_workers": 2}),
    ],
    ids=["plain", "prefetch", "stages", "workers"],
)
def test_each_epoch_goes_over_one_new_rollout_several_times(tmp_path, buffer, loader):
    model = train(tmp_path, make_data(make_buffer(**buffer), **loader))
    assert model.prepared == [0, 1, 2]
    assert [set(updates) for updates in model.rows("updates")] == [{0}] * 6 + [{6}] * 6 + [{12}] * 6
    rows = [x for batch in model.rows() for x in batch]
    passes = [tuple(rows[start : start + 10]) for start in range(0, 60, 10)]
    assert all(sorted(each) == list(range(10)) for each in passes)
    assert len(set(passes)) == 6
    assert not leftovers()


@pytest.mark.parametrize(
    ("sampler", "trainer", "per_rollout"),
    [
        (SamplerWithoutReplacement, {"limit_train_batches": 2}, 2),
        (RandomSampler, {"limit_train_batches": 2}, 2),
        (RandomSampler, {}, 6),
        (lambda: SamplerWithoutReplacement(drop_last=True), {}, 4),
    ],
)
def test_no_prefetched_batch_outlives_its_rollout(tmp_path, sampler, trainer, per_rollout):
    model = train(tmp_path, make_data(make_buffer(sampler=sampler(), prefetch=20)), **trainer)
    expected = [{per_rollout * epoch} for epoch in range(3) for _ in range(per_rollout)]
    assert [set(updates) for updates in model.rows("updates")] == expected


def test_the_length_is_known_ahead_and_a_rollout_follows_the_epochs_start_hook(tmp_path):
    events, built = [], []

    class Planner(Student):
        def configure_optimizers(self):
            events.append(self.trainer.estimated_stepping_batches)
            return super().configure_optimizers()

        def on_train_epoch_start(self):
            events.append("start")

        def act(self, observation):
            events.append("act")
            return super().act(observation)

        def validation_step(self, batch):
            events.append("validate")

    def build():
        built.append(games())
        return built[-1]

    data = make_data(collector=GymCollector(build), val_buffer=epochs_of(3, 3))
    train(tmp_path, data, Planner, max_epochs=2, num_sanity_val_steps=0, val_check_interval=3)
    assert [event for event, _ in groupby(events)] == [12, *["start", "act", "validate"] * 2]
    assert events.count("validate") == 4
    assert [envs.closed for envs in built] == [True]


def test_the_hook_is_optional_and_the_collectors_own_policy_wins(tmp_path):
    class Plain(LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.rows = torch.nn.Linear(1, 1), []

        def act(self, observation):
            raise AssertionError

        def training_step(self, batch):
            self.rows += [int(row["action"]) for row in batch]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    collector = GymCollector(Game(9), policy=legal_action)
    buffer = ReplayBuffer(
        storage=ListStorage(4), sampler=SamplerWithoutReplacement(shuffle=False), batch_size=3
    )
    data = ReplayDataModule(buffer, collector=collector, rollout_steps=4)
    assert train(tmp_path, data, Plain, max_epochs=2).rows == [0, 1, 2, 0, 1, 2, 0, 1]


@pytest.mark.parametrize("build", [games, wrapped_games])
@pytest.mark.parametrize("length", [3, 6])
def test_recurrent_minibatches_are_whole_sequences_that_replay_the_policy(tmp_path, build, length):
    class Remembering(Student):
        def act(self, observation, state):
            state = state + observation[:, 2:] + 1
            return super().act(observation) | {"memory": state}, state

    sampler = slices(slice_len=length, cross_episodes=True, output_layout="batch_time")
    buffer = make_buffer(ndim=2, sampler=sampler, batch_size=6, prefetch=9)
    data = make_data(buffer, collector=GymCollector(build, state_shape=[1]), rollout_steps=6)
    model = train(tmp_path, data, Remembering)
    assert [batch.shape for batch in model.batches] == [(6 // length, length)] * 12
    for number in range(6):
        whole_pass = torch.cat(model.batches[2 * number : 2 * number + 2])
        assert sorted(whole_pass["x"].tolist()) == torch.arange(12).view(-1, length).tolist()
        assert whole_pass["updates"].unique().tolist() == [number // 2 * 4]
        assert whole_pass["is_init"][:, 1:].any()
        state = torch.tensor(torch.nan)
        for step in whole_pass.unbind(1):
            state = torch.where(step["is_init"], step["recurrent_state"], state)
            state = state + step["observation"][:, 2:] + 1
            assert torch.equal(state, step["memory"])


def test_a_second_fit_collects_anew(tmp_path):
    data = make_data()
    train(tmp_path, data, max_steps=2)
    assert train(tmp_path, data, max_epochs=1).prepared == [0]


def test_a_resume_finishes_the_saved_rollout_exactly_and_then_collects(tmp_path):
    def run(seed, **keywords):
        return train(tmp_path, make_data(make_buffer(prefetch=3, seed=seed)), seed=seed, **keywords)

    whole = run(0, max_epochs=2, callbacks=savers(tmp_path / "saves"))
    for step in (7, 9, 11):  # in the first pass, between the two, and before the last batch
        resumed = run(1, max_epochs=2, resume=tmp_path / "saves" / f"batch-step={step}.ckpt")
        assert resumed.prepared == []
        assert resumed.rows("observation") == whole.rows("observation")[step:]
        assert resumed.weights() == whole.weights()
    for name, left in (("batch-step=4", 2), ("batch-step=6", 0), ("epoch-step=6", 0)):
        resumed = run(1, max_epochs=2, resume=tmp_path / "saves" / f"{name}.ckpt")
        assert resumed.prepared == [1]
        assert [set(updates) for updates in resumed.rows("updates")] == [{0}] * left + [{6}] * 6
        assert resumed.rows() == whole.rows()[6 - left :]


@pytest.mark.parametrize(
    ("hook", "step", "collects"),
    [
        ("act", 0, [0, 1]),
        ("act", 6, [1]),
        ("prepare_rollout", 6, [1]),
        ("training_step", 6, []),
        ("training_step", 8, []),
    ],
)
def test_a_resume_after_a_failure_takes_each_remaining_batch(tmp_path, hook, step, collects):
    def fail(self, argument):
        if self.global_step == step:
            raise RuntimeError("lost power")
        return getattr(Student, hook)(self, argument)

    saver = OnExceptionCheckpoint(tmp_path, "failed")
    with pytest.raises(RuntimeError, match="lost power"):
        train(tmp_path, make_data(), type("Failing", (Student,), {hook: fail}), callbacks=[saver])
    resumed = train(tmp_path, make_data(), resume=tmp_path / "failed.ckpt", max_epochs=2)
    assert resumed.prepared == collects
    assert [set(updates) for updates in resumed.rows("updates")] == ([{0}] * 6 + [{6}] * 6)[step:]


def test_a_step_that_fetches_for_itself_resumes_with_a_new_rollout(tmp_path):
    class Fetching(Student):
        def training_step(self, dataloader_iter):
            return super().training_step(next(dataloader_iter)[0])

    short = {"model": Fetching, "limit_train_batches": 2}
    train(tmp_path, make_data(), max_epochs=1, callbacks=savers(tmp_path)[1:], **short)
    resumed = train(tmp_path, make_data(), resume=tmp_path / "epoch-step=2.ckpt", **short)
    assert [set(updates) for updates in resumed.rows("updates")] == [{2}, {2}, {4}, {4}]


def test_a_resume_with_other_rollouts_does_not_use_the_saved_one(tmp_path):
    train(tmp_path, make_data(), max_steps=3, callbacks=savers(tmp_path)[:1])
    saved = tmp_path / "batch-step=2.ckpt"
    with pytest.warns(UserWarning, match="a new one begins"):
        resumed = train(tmp_path, make_data(rollout_epochs=3), resume=saved, max_epochs=1)
    assert {updates for batch in resumed.rows("updates") for updates in batch} == {2}


class OwnLoader(ReplayDataModule):
    def train_dataloader(self):
        return ReplayLoader(self.buffer)


class WithHook(ReplayDataModule):
    def prepare_rollout(self, rollout):
        return rollout


def collecting(**keywords):
    return make_data(collector=GymCollector(games, **keywords))


def sliced(steps=6, ndim=2, **keywords):
    buffer = make_buffer(ndim=ndim, sampler=slices(slice_len=2, **keywords))
    return make_data(buffer, rollout_steps=steps)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: make_data(rollout_steps=0), "rollout_steps must be"),
        (lambda: make_data(rollout_epochs=0), "rollout_epochs must be"),
        (lambda: make_data(rollout_steps=None), "goes with rollout_steps"),
        (lambda: make_data(collector=None), "needs a collector"),
        (lambda: make_data(make_buffer(views=FrameStack("observation", 2))), "whole stacks"),
        (lambda: make_data(make_buffer(9)), "has 10 rows, and the storage holds 9"),
        (lambda: make_data(epochs_of(20, 4)), "the 20 that it holds would be lost"),
        (lambda: sliced(ndim=1, cross_episodes=True), "ndim=2"),
        (
            lambda: make_data(make_buffer(storage=LazyTensorStorage(30, ndim=2, streams=3))),
            "3 streams, and a rollout has 2",
        ),
        (
            lambda: make_data(make_buffer(sampler=SamplerWithoutReplacement(True), batch_size=11)),
            "drop_last=True leaves no batch",
        ),
        (lambda: sliced(strict_length=False), "stop at an episode's end"),
        (lambda: sliced(5, cross_episodes=True), "2 steps do not fill a rollout of 5"),
        (lambda: sliced(cross_episodes=True, overlap=True), "Overlapping slices"),
        (lambda: make_data(make_buffer(views=Timestep())), "count from 0 again"),
        (lambda: make_data(make_buffer(views=Window({"x": [0]}, skip_last=1))), "skip_last would"),
        (lambda: make_data(kind=WithHook), "Move it to the LightningModule"),
        (lambda: collecting(warmup_steps=5), "warmup_steps would have no effect"),
        (lambda: collecting(steps_per_batch=2), "steps_per_batch would have no effect"),
        (lambda: collecting(stream=[0, 1]), "stream would have no effect"),
        (lambda: make_data(kind=OwnLoader), "rollout_steps would have no effect"),
    ],
)
def test_a_setup_that_cannot_be_on_policy_is_refused(tmp_path, build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        train(tmp_path, build())


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (lambda _, rollout: rollout["action"], "returned a Tensor"),
        (lambda _, rollout: rollout[:, 1:], r"from \[2, 5\] to \[2, 4\]"),
    ],
)
def test_a_hook_that_returns_no_whole_rollout_is_refused(tmp_path, prepare, message):
    with pytest.raises((ValueError, TypeError), match=message):
        train(tmp_path, make_data(), type("Wrong", (Student,), {"prepare_rollout": prepare}))
