from pathlib import Path
from typing import ClassVar

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from lightning.pytorch import Callback

from rbpipe import GymCollector, LazyTensorStorage, ReplayBuffer, cli
from rbpipe.gym.evaluation import evaluate
from rbpipe.recipes.bit_flipping import BitFlipping, reward, terminated

CONFIG = Path(__file__).parents[2] / "configs" / "dqn_hindsight.yaml"
ENV = "rbpipe.recipes.bit_flipping:BitFlipping-v0"


def flip_a_wrong_bit(observation):
    return (observation["achieved_goal"] ^ observation["desired_goal"]).argmax(-1)


def test_the_environment_keeps_to_the_rules_of_gymnasium():
    check_env(gymnasium.make(ENV).unwrapped)


@pytest.mark.parametrize("bits", [1, 3, 20])
def test_every_episode_can_be_solved_in_time_and_pays_once(bits):
    returns = evaluate(flip_a_wrong_bit, ENV, 30, env_kwargs={"bits": bits})
    assert returns.tolist() == [1] * 30


def test_an_unsolved_episode_pays_nothing_and_is_truncated_after_as_many_steps_as_bits():
    env = BitFlipping(20)
    start, _ = env.reset(seed=0)
    steps = [env.step(7) for _ in range(20)]
    assert np.flatnonzero(steps[0][0]["achieved_goal"] ^ start["achieved_goal"]).tolist() == [7]
    assert [step[1:4] for step in steps] == [(0, False, False)] * 19 + [(0, False, True)]


def test_the_functions_for_hindsight_agree_with_the_environment():
    buffer = ReplayBuffer(storage=LazyTensorStorage(100))
    GymCollector(ENV, env_kwargs={"bits": 3}, warmup_steps=100, seed=0).collect(buffer, 100)
    outcome = buffer[:]["next"]
    goals = outcome["observation", "achieved_goal"], outcome["observation", "desired_goal"]
    assert 0 < outcome["reward"].sum() < 100
    assert torch.equal(reward(*goals), outcome["reward"][:, 0])
    assert torch.equal(terminated(*goals), outcome["terminated"][:, 0])


class RewardWatcher(Callback):
    shares: ClassVar = []

    def on_train_batch_start(self, trainer, module, batch, batch_index):
        self.shares.append(batch["next", "reward"].mean().item())


@pytest.mark.parametrize(
    ("options", "lowest", "highest"), [([], 0.1, 0.8), (["--data.buffer.views", "[]"], 0, 0)]
)
def test_the_config_trains_on_rewards_only_with_hindsight(
    options, lowest, highest, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(RewardWatcher, "shares", [])
    brief = [
        "--trainer.max_steps=3",
        "--data.collector.warmup_steps=640",
        "--trainer.callbacks.final_episodes=1",
        "--trainer.callbacks.num_envs=1",
        f"--trainer.callbacks+={__name__}.RewardWatcher",
    ]
    cli.main(["fit", "--config", str(CONFIG), *brief, *options])
    assert [lowest <= share <= highest for share in RewardWatcher.shares] == [True] * 3
