import itertools
import random
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import NormalizeObservation, TransformObservation
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from matplotlib.image import imread

from rbpipe import GymCollector, LazyTensorStorage, ReplayBuffer, ReplayDataModule
from rbpipe.gym.evaluation import evaluate
from rbpipe.recipes.evaluation import Evaluation
from tests.integrations.training import trainer_for

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def balance(observation):
    return (observation[:, 2] + observation[:, 3] > 0).long()


def cartpole(steps):
    return gymnasium.make("CartPole-v1", max_episode_steps=steps)


class Improving(LightningModule):
    """Pushes left for four batches, and balances from then on."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1).eval()
        self.seen = []

    def act(self, observation):
        assert not self.training
        self.seen.append(tuple(observation[0].tolist()))
        return balance(observation) * (self.global_step > 4)

    def training_step(self, batch):
        assert self.training and not self.layer.training
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def fit(folder, agent, **keywords):
    evaluation = Evaluation(
        partial(cartpole, 30), every_n_batches=2, episodes=2, final_episodes=3, **keywords
    )
    trainer = Trainer(
        max_steps=10,
        accelerator="cpu",
        callbacks=evaluation,
        default_root_dir=folder,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(agent, iter(torch.ones(10, 1)))
    return trainer, evaluation


@pytest.mark.parametrize("mode", AutoresetMode)
def test_short_episodes_do_not_crowd_out_long_ones(mode):
    envs = SyncVectorEnv([partial(cartpole, 20), partial(cartpole, 2)], autoreset_mode=mode)
    assert sorted(evaluate(balance, envs, episodes=5)) == [2, 2, 20, 20, 20]


def test_training_stops_at_the_target_and_reports(tmp_path, capsys):
    trainer, evaluation = fit(tmp_path, Improving(), stop_at_return=30)
    assert trainer.global_step == 6
    assert evaluation.final_return == 30
    assert "Evaluation return: 30.0" in capsys.readouterr().out
    assert imread(tmp_path / "learning_curve.png").std() > 0


def test_no_evaluation_repeats_the_episodes_of_another(tmp_path):
    agent = Improving()
    trainer, _ = fit(tmp_path, agent)
    assert trainer.global_step == 10
    assert len(set(agent.seen)) == len(agent.seen) > 200


def test_a_module_that_cannot_act_is_refused_before_training():
    with pytest.raises(TypeError, match=r"act\(observation\)"):
        Evaluation("CartPole-v1").setup(Trainer(barebones=True), LightningModule(), "fit")


class Noisy(LightningModule):
    """Acts by all three global generators, also in eval mode."""

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)
        self.evaluated_on, self.noises = [], []

    def act(self, observation):
        noise = torch.randn(len(observation), 1) + np.random.normal() + random.random()
        if not self.training:
            self.evaluated_on.append(observation)
            self.noises.append(noise.item())
        return (self.layer(observation) + noise).tanh()

    def training_step(self, batch):
        return (self.layer(batch["observation"]) - batch["action"]).square().mean()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def short_pendulum():
    random.random()  # building an environment may draw too
    return gymnasium.make("Pendulum-v1", max_episode_steps=5)


def fit_online(folder, *callbacks, env=short_pendulum, resume=None, **keywords):
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    agent, buffer = Noisy(), ReplayBuffer(storage=LazyTensorStorage(999), batch_size=8)
    collector = GymCollector(env, **{"warmup_steps": 8} | keywords)
    trainer = trainer_for(folder, max_steps=12, callbacks=list(callbacks))
    trainer.fit(agent, ReplayDataModule(buffer, collector=collector), ckpt_path=resume)
    return agent


def test_how_often_a_sampling_policy_is_evaluated_does_not_change_its_weights(tmp_path):
    unwatched = fit_online(tmp_path).layer.weight
    for every in (2, 5):
        evaluation = Evaluation(short_pendulum, every_n_batches=every, episodes=1, final_episodes=1)
        agent = fit_online(tmp_path, evaluation)
        assert agent.layer.weight.equal(unwatched)
        assert len(set(agent.noises)) == len(agent.noises) == 5 * (12 // every + 1)


def test_a_policy_is_evaluated_on_the_scale_that_the_collectors_wrappers_have_learned(tmp_path):
    def constant(value):
        pendulum = short_pendulum()
        return TransformObservation(pendulum, lambda seen: seen * 0 + value(), None)

    by_turns = itertools.cycle([-1, 1]).__next__  # a mean of 0 and a deviation of 1
    scaled = {"wrappers": [NormalizeObservation]}
    judge = partial(Evaluation, partial(constant, lambda: 2), final_episodes=1, **scaled)
    saver = ModelCheckpoint(tmp_path, "trained", every_n_train_steps=12)
    env = partial(constant, by_turns)
    trained = fit_online(tmp_path, judge(), saver, env=env, warmup_steps=900, **scaled)
    loaded, trainer = Noisy(), trainer_for(tmp_path, callbacks=[judge()])
    trainer.validate(loaded, [torch.zeros(1)], ckpt_path=tmp_path / "trained.ckpt")
    for agent in (trained, loaded):
        assert agent.evaluated_on[0][0].tolist() == pytest.approx([2, 2, 2], abs=0.02)


@pytest.mark.parametrize(("goal", "steps"), [(-1000, 4), (1, 12)])
def test_a_run_that_reached_its_return_stays_stopped_unless_the_goal_is_raised(
    tmp_path, goal, steps
):
    def judge(goal):
        options = {"every_n_batches": 4, "episodes": 1, "final_episodes": 1}
        return Evaluation(short_pendulum, stop_at_return=goal, **options)

    fit_online(tmp_path, judge(-1000), ModelCheckpoint(tmp_path, "stopped", every_n_train_steps=4))
    resumed = fit_online(tmp_path, judge(goal), resume=tmp_path / "stopped.ckpt")
    assert resumed.global_step == steps
