import math
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from lightning.pytorch import Trainer
from tensordict import TensorDict

from rbpipe import (
    GymCollector,
    LazyTensorStorage,
    ReplayBuffer,
    ReplayDataModule,
    SamplerWithoutReplacement,
    cli,
)
from rbpipe.recipes.networks import MLP
from rbpipe.recipes.ppo import PPO, generalized_advantages

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def column(*streams):
    return torch.tensor(streams)[..., None]


def test_advantages_bootstrap_at_truncation_and_never_cross_an_episodes_end():
    terminated = column([0, 1, 0, 0], [0, 0, 0, 0]).bool()
    truncated = column([0, 0, 0, 0], [0, 1, 0, 0]).bool()
    outcome = {
        "observation": column(*[[2.0, 8, 4, 6]] * 2),
        "reward": column(*[[1.0, 3, 2, 5]] * 2),
        "terminated": terminated,
        "done": terminated | truncated,
    }
    rollout = TensorDict({"observation": column(*[[1.0, 2, 3, 4]] * 2), "next": outcome}, [2, 4])
    # An observation is its own value.
    PPO(MLP(1, 2), torch.nn.Identity(), gamma=0.5, gae_lambda=0.25).prepare_rollout(rollout)
    # The errors r + v' / 2 - v are 1, 5, 1 and 4; with termination the second is 3 - 2 = 1.
    # The first and the third gain an eighth of the one after them.
    advantages = [[1.125, 1, 1.5, 4], [1.625, 5, 1.5, 4]]
    assert rollout["advantage"][..., 0].tolist() == advantages
    assert rollout["value_target"][..., 0].tolist() == [[2.125, 3, 4.5, 8], [2.625, 7, 4.5, 8]]


@pytest.mark.filterwarnings("ignore:You are trying to `self.log")
def test_the_loss_clips_only_the_changes_that_would_gain():
    agent = PPO(torch.nn.Identity(), MLP(2, 1, []), value_weight=0.25, entropy_weight=0.1)
    torch.nn.init.zeros_(agent.critic[0].bias)
    ratios = torch.tensor([2, 0.5, 2, 0.5])
    batch = {
        "observation": torch.zeros(4, 2),
        "action": torch.zeros(4).long(),
        "log_prob": (0.5 / ratios).log(),
        "advantage": column(7.0, 7, 3, 3),  # 1, 1, -1 and -1 once normalized
        "value_target": column(2.0, 2, 2, 2),
    }
    gain = (1.2 + 0.5 - 2 - 0.8) / 4
    loss = agent.training_step(TensorDict(batch, [4]))
    assert loss.item() == pytest.approx(0.25 * 4 - gain - 0.1 * math.log(2))
    padded = TensorDict(batch, [4])[[0, 1, 2, 3, 3, 3]].set(
        ("collector", "mask"), torch.arange(6) < 4
    )
    assert agent.training_step(padded) == loss


@pytest.mark.filterwarnings("ignore:You are trying to `self.log")
@pytest.mark.parametrize("key", ["action", "log_prob", "advantage", "value_target"])
def test_the_loss_is_the_same_for_a_field_with_and_without_a_last_axis(key):
    torch.manual_seed(0)
    agent = PPO(MLP(2, 3), MLP(2, 1))
    fields = {name: torch.randn(6) for name in ("log_prob", "advantage", "value_target")}
    batch = TensorDict(fields, [6]).set("observation", torch.randn(6, 2))
    batch["action"] = torch.arange(6) % 3
    assert agent.training_step(batch) == agent.training_step(
        batch.clone().set(key, batch[key][:, None])
    )


def test_advantages_are_right_for_rewards_and_flags_with_no_last_axis():
    ended = torch.tensor([[0, 1], [1, 0]], dtype=torch.uint8)
    outcome = {"reward": torch.tensor([[1.0, 2], [3, 4]]), "terminated": ended, "done": ended}
    value = torch.ones(2, 2, 1)
    advantage = generalized_advantages(value, value, outcome, gamma=1, gae_lambda=1)
    assert advantage.tolist() == column([2, 1], [2, 4]).tolist()


class Doors(gymnasium.Env):
    """Door 1 pays, door 0 does not, and door 2 must never be tried."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {"action_mask": np.array([1, 1, 0], np.int8)}

    def step(self, action):
        assert action != 2
        return np.ones(1, np.float32), action, True, False, {"action_mask": np.zeros(3, np.int8)}


def fit(agent, **keywords):
    buffer = ReplayBuffer(
        storage=LazyTensorStorage(32), sampler=SamplerWithoutReplacement(), batch_size=16
    )
    collector = GymCollector(Doors, num_envs=4, info_keys=["action_mask"])
    trainer = Trainer(max_epochs=8, accelerator="cpu", barebones=True)
    trainer.fit(agent, ReplayDataModule(buffer, collector=collector, **keywords))


def test_it_learns_the_best_action_that_the_mask_allows():
    torch.manual_seed(0)
    agent = PPO(MLP(1, 3, []), MLP(1, 1, []), learning_rate=0.1, entropy_weight=0.01)
    for weights in agent.parameters():
        torch.nn.init.zeros_(weights)
    observation, info = torch.ones(200, 1), {"action_mask": torch.tensor([[1, 1, 0]])}
    assert agent.act(observation, info)["action"].float().mean() < 0.6
    fit(agent, rollout_steps=8, rollout_epochs=2)
    assert agent.act(observation, info)["action"].float().mean() > 0.9
    assert agent.critic(observation[0]).item() == pytest.approx(1, abs=0.3)


def test_it_samples_in_train_mode_only():
    torch.manual_seed(0)
    agent, observation = PPO(torch.nn.Identity(), MLP(2, 1)), torch.tensor([[0.0, 0.1]] * 100)
    assert agent.act(observation)["action"].unique().tolist() == [0, 1]
    assert agent.eval().act(observation)["action"].unique().tolist() == [1]
    with pytest.raises(RuntimeError, match=r"Call train\(\) first"):
        agent.prepare_rollout(TensorDict())


def test_replayed_rows_and_a_critic_with_several_outputs_are_refused():
    with pytest.raises(ValueError, match="rollout_steps"):
        fit(PPO(MLP(1, 3), MLP(1, 1)), batches_per_epoch=1)
    with pytest.raises(ValueError, match="Give it one output"):
        fit(PPO(MLP(1, 3), MLP(1, 2)), rollout_steps=8)


def test_the_config_trains_and_resumes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    config = Path(__file__).parents[2] / "configs" / "ppo_cartpole.yaml"
    command = ["fit", f"--config={config}", "--data.rollout_steps=16", "--data.rollout_epochs=2"]
    command += ["--trainer.callbacks.final_episodes=1", "--data.collector.info_keys={x: 0.0}"]
    cli.main([*command, "--trainer.max_epochs=1"])
    [saved] = tmp_path.rglob("*.ckpt")
    cli.main([*command, "--trainer.max_epochs=2", f"--ckpt_path={saved}"])
    assert capsys.readouterr().out.count("Evaluation return") == 2
    [resumed] = tmp_path.rglob("epoch=1-step=4.ckpt")
    assert torch.load(resumed)["ReplayDataModule"]["ranks"][0]["collector"]["steps"] == 2 * 16 * 16
