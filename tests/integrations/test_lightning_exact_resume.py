"""``GymCollector(exact_resume=True)`` under a trainer."""

import os
import random
import signal
from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.strategies import DDPStrategy

from rbpipe import (
    GymCollector,
    LazyTensorStorage,
    Mixture,
    NStep,
    PrioritizedSampler,
    ReplayBuffer,
    ReplayDataModule,
    SamplerWithoutReplacement,
)
from rbpipe.recipes.dqn import DQN
from rbpipe.recipes.evaluation import Evaluation
from rbpipe.recipes.networks import MLP
from rbpipe.recipes.ppo import PPO
from tests.gym.games import Walk
from tests.integrations.kills import assert_survives_three_kills
from tests.integrations.training import StartedElsewhere, TensorParallel, savers, trainer_for
from tests.ranks import on_two_ranks
from tests.support import plain

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "error:The collector")

lenient = partial(Walk, is_strict=False)
endless = partial(lenient, 10**9)


def dqn(env=lenient):
    buffer = ReplayBuffer(
        storage=LazyTensorStorage(45, ndim=2, share_next=True),
        sampler=PrioritizedSampler(),
        views=[NStep(3, gamma=0.9)],
        batch_size=8,
        prefetch=2,
    )
    collector = GymCollector(env, num_envs=3, warmup_steps=20, steps_per_batch=4, exact_resume=True)
    model = DQN(MLP(3, 3, [8]), exploration_batches=10, target_update_batches=3, beta_batches=9)
    return model, ReplayDataModule(buffer, collector=collector, batches_per_epoch=4)


class Drawing(Walk):
    """A replay of it moves torch's global generator, which the resumed run must not notice."""

    def step(self, action):
        torch.rand(())
        return super().step(action)


def ppo():
    storage, sampler = LazyTensorStorage(12), SamplerWithoutReplacement()
    buffer = ReplayBuffer(storage=storage, sampler=sampler, batch_size=6, prefetch=2)
    collector = GymCollector(Drawing, num_envs=3, info_keys="action_mask", exact_resume=True)
    data = ReplayDataModule(buffer, collector=collector, rollout_steps=4, rollout_epochs=2)
    return PPO(MLP(3, 3, [8]), MLP(3, 1, [8])), data


def fit(folder, setup, seed=0, resume=None, max_epochs=3, **keywords):
    torch.manual_seed(seed)
    model, data = setup()
    trainer = trainer_for(folder, max_epochs=max_epochs, **keywords)
    if resume is not None:
        torch.load(resume, weights_only=True)  # as Lightning does from 2.6 on
    trainer.fit(model, datamodule=data, ckpt_path=resume)
    weights = [each.tolist() for each in model.parameters()]
    return weights, plain(data.buffer[:].exclude("row_id")), data.collector.stats()


def lengths(buffer):
    return [len(episode) for episode in buffer.episodes()]


@pytest.mark.parametrize("setup", [dqn, ppo])
def test_every_checkpoint_resumes_to_the_unbroken_weights(tmp_path, setup):
    unbroken = fit(tmp_path, setup, callbacks=savers(tmp_path))
    saved = [path for path in tmp_path.glob("*.ckpt") if "step=12" not in path.name]
    assert len(saved) == 13
    for path in saved:
        assert fit(tmp_path, setup, seed=1, resume=path) == unbroken, path.name


@pytest.mark.parametrize("setup", [dqn, ppo])
def test_a_checkpoint_saved_after_the_fit_resumes(tmp_path, setup):
    torch.manual_seed(0)
    model, data = setup()
    trainer = trainer_for(tmp_path, max_epochs=1)
    trainer.fit(model, datamodule=data)
    trainer.save_checkpoint(tmp_path / "after.ckpt")
    assert fit(tmp_path, setup, seed=1, resume=tmp_path / "after.ckpt") == fit(tmp_path, setup)


def test_ctrl_c_while_the_environments_step_resumes_exactly(tmp_path):
    class Interrupting(Walk):
        steps = 0

        def step(self, action):
            Interrupting.steps += 1
            if Interrupting.steps == 44:
                os.kill(os.getpid(), signal.SIGINT)
            return super().step(action)

    saver = OnExceptionCheckpoint(tmp_path, "stopped")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(SystemExit):
            fit(tmp_path, partial(dqn, partial(Interrupting, is_strict=False)), callbacks=[saver])
    finally:
        signal.signal(signal.SIGINT, before)
    assert fit(tmp_path, dqn, seed=1, resume=tmp_path / "stopped.ckpt") == fit(tmp_path, dqn)


def test_a_run_that_reached_its_return_stays_stopped_unless_the_goal_is_raised(tmp_path):
    def run(goal, *others, **keywords):
        judge = Evaluation(lenient, every_n_batches=6, final_episodes=2, stop_at_return=goal)
        return fit(tmp_path, dqn, callbacks=[judge, *others], **keywords), judge.final_return

    unbroken = run(0, ModelCheckpoint(tmp_path, "stopped", every_n_train_steps=6))
    assert run(0, seed=1, resume=tmp_path / "stopped.ckpt") == unbroken
    (*_, stats), _ = run(100, seed=1, resume=tmp_path / "stopped.ckpt")
    assert stats["env_steps"] > unbroken[0][2]["env_steps"]


@pytest.mark.parametrize("streams", [2, None])
def test_episodes_that_the_collector_does_not_write_are_ended(tmp_path, streams):
    def write(buffer, **keywords):
        GymCollector(endless, warmup_steps=4, **keywords).collect(buffer, 4)

    def train(epochs, **keywords):
        other, live = (
            ReplayBuffer(storage=LazyTensorStorage(100, ndim=2, streams=count))
            for count in (1, streams)
        )
        write(live, num_envs=2)
        collector = GymCollector(endless, stream=0, exact_resume=True)
        mixture = Mixture([other, live], weights=[1, 1], batch_size=4)
        data = ReplayDataModule(mixture, collector=collector, batches_per_epoch=3)
        write(other)

        def go_on_writing(*_):
            other.add(row, stream=[0])
            live.add(row, stream=[1])

        row = other[:].reshape(-1)[:1].select("observation", "action", "next")
        callbacks = [*savers(tmp_path), LambdaCallback(on_train_epoch_start=go_on_writing)]
        trainer = trainer_for(tmp_path, max_epochs=epochs, callbacks=callbacks)
        trainer.fit(DQN(MLP(3, 3, [8])), datamodule=data, **keywords)
        return lengths(other), lengths(live)

    assert train(1) == ([5], [2, 3, 3])
    assert train(2, ckpt_path=tmp_path / "epoch-step=3.ckpt") == ([5, 1], [2, 6, 3, 1])


def resume_on_a_rank(rank, folder, kind):
    def run(**keywords):
        strategy = kind(cluster_environment=StartedElsewhere(), process_group_backend="gloo")
        return fit(folder, dqn, devices=2, strategy=strategy, max_epochs=2, **keywords)

    unbroken = run(callbacks=savers(folder))
    return unbroken, run(seed=1, resume=folder / "batch-step=3.ckpt")


@pytest.mark.parametrize("kind", [DDPStrategy, TensorParallel])
def test_each_rank_resumes_its_own_episodes_or_its_first_peers(tmp_path, kind):
    (first, first_resumed), (second, second_resumed) = on_two_ranks(
        resume_on_a_rank, tmp_path, kind
    )
    assert (first_resumed, second_resumed) == (first, second)
    assert (first[1] == second[1]) == (kind is TensorParallel)


def train_after_collecting_apart(rank, folder):
    def setup():
        model, data = dqn(endless)
        data.collector.collect(data.buffer, 12)
        buffers.append(data.buffer)
        return model, data

    buffers = []
    strategy = TensorParallel(cluster_environment=StartedElsewhere(), process_group_backend="gloo")
    fit(folder, setup, seed=rank, devices=2, strategy=strategy, max_steps=1)
    return [length == 4 for length in lengths(buffers[0])]


def test_a_peers_own_rows_are_not_joined_to_the_first_peers_episodes(tmp_path):
    assert on_two_ranks(train_after_collecting_apart, tmp_path)[1] == [True, False] * 3


def test_a_short_demo_killed_three_times_ends_with_the_same_weights(tmp_path):
    arguments = [
        *("demo", "--trainer.max_epochs=3", "--data.batches_per_epoch=30"),
        "--trainer.callbacks.every_n_batches=40",
    ]
    assert_survives_three_kills(tmp_path, arguments, save_every=7, chance=random.Random(0))
