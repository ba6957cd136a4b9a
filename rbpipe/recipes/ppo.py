"""Proximal policy optimization (Schulman et al., 2017) for discrete actions."""

import torch
from tensordict import TensorDict
from torch import Tensor, nn
from torch.distributions import Categorical

from rbpipe.arguments import amount
from rbpipe.recipes.agent import Agent, column


def generalized_advantages(
    value: Tensor, next_value: Tensor, outcome: TensorDict, *, gamma: float, gae_lambda: float
) -> Tensor:
    """The values and the result are `[envs, steps, 1]`. `outcome` is a rollout's `"next"`.

    Example:
        >>> import torch
        >>> from rbpipe.recipes.ppo import generalized_advantages
        >>> value, done = torch.zeros(1, 3, 1), torch.tensor([[[False], [False], [True]]])
        >>> outcome = {"reward": torch.ones(1, 3, 1), "terminated": done, "done": done}
        >>> generalized_advantages(value, value, outcome, gamma=1.0, gae_lambda=0.5).flatten()
        tensor([1.7500, 1.5000, 1.0000])
    """
    # A field with no last axis would broadcast against the values.
    reward, terminated, done, next_value = (
        each.reshape_as(value)
        for each in (outcome["reward"], outcome["terminated"], outcome["done"], next_value)
    )
    # A time limit does not end the task, so only termination stops the bootstrap.
    td_error = reward + gamma * next_value * (terminated == 0) - value
    carried = gamma * gae_lambda * (done == 0)
    advantage = td_error.clone()
    for time in reversed(range(advantage.shape[1] - 1)):
        advantage[:, time] += carried[:, time] * advantage[:, time + 1]
    return advantage


class PPO(Agent):
    """Learns from the rollouts of `ReplayDataModule(rollout_steps=...)`.

    It samples its actions in train mode, and takes the likeliest in eval mode. If the collector's
    `info_keys` has `"action_mask"`, it takes only the actions that this allows.

    Example:
        >>> from rbpipe import GymCollector
        >>> from rbpipe.recipes.networks import MLP
        >>> from rbpipe.recipes.ppo import PPO
        >>> agent = PPO(actor=MLP(4, 2), critic=MLP(4, 1))
        >>> rollout = GymCollector("CartPole-v1", num_envs=2).rollout(16, agent.act)
        >>> agent.prepare_rollout(rollout)  # under a trainer, ReplayDataModule does both
        >>> rollout["advantage"].shape
        torch.Size([2, 16, 1])

    Args:
        actor: Maps a batch of observations to one logit per action.
        critic: Maps a batch of observations to values, shaped `[rows, 1]`.
        learning_rate: Of Adam.
        gamma: The discount.
        gae_lambda: From 0, for one-step advantages, to 1, for whole returns.
        clip_range: An action's probability gains nothing by changing more than this share.
        value_weight: Of the critic's squared error in the loss.
        entropy_weight: Of the bonus for a policy that keeps exploring.
    """

    def __init__(
        self,
        actor: nn.Module,
        critic: nn.Module,
        *,
        learning_rate: float = 3e-4,
        gamma: float = 0.99,
        gae_lambda: float = 0.95,
        clip_range: float = 0.2,
        value_weight: float = 0.5,
        entropy_weight: float = 0.0,
    ) -> None:
        super().__init__()
        self.actor, self.critic = actor, critic
        self.learning_rate = learning_rate
        self.gamma = amount("gamma", gamma, most=1)
        self.gae_lambda = amount("gae_lambda", gae_lambda, most=1)
        self.clip_range = amount("clip_range", clip_range)
        self.value_weight = amount("value_weight", value_weight)
        self.entropy_weight = amount("entropy_weight", entropy_weight)

    def act(self, observation: Tensor, info: TensorDict | None = None) -> dict[str, Tensor]:
        """An `"action"` for each observation, with its `"log_prob"`."""
        policy = self._policy(observation.to(self.device), info)
        action = policy.sample() if self.training else policy.mode
        return {"action": action, "log_prob": policy.log_prob(action)}

    def prepare_rollout(self, rollout: TensorDict) -> None:
        """Adds `"advantage"` and `"value_target"` to a rollout, in place."""
        if not self.training:
            raise RuntimeError("In eval mode PPO does not sample its actions. Call train() first.")
        value, next_value = (
            self._value(observation.flatten(0, 1).to(self.device)).cpu().unflatten(0, rollout.shape)
            for observation in (rollout["observation"], rollout["next", "observation"])
        )
        rollout["advantage"] = generalized_advantages(
            value, next_value, rollout["next"], gamma=self.gamma, gae_lambda=self.gae_lambda
        )
        rollout["value_target"] = rollout["advantage"] + value

    def training_step(self, batch: TensorDict) -> Tensor:
        """The clipped objective, the critic's error and the entropy bonus, as one loss."""
        if "advantage" not in batch:
            raise ValueError("PPO learns from rollouts. Give the ReplayDataModule rollout_steps.")
        batch = batch.reshape(-1)  # slices are just rows to networks with no memory
        if ("collector", "mask") in batch:
            batch = batch[batch["collector", "mask"]]
        policy = self._policy(batch["observation"], batch.get("info", None))
        action, log_prob, advantage = (
            column(batch, key)[:, 0] for key in ("action", "log_prob", "advantage")
        )
        advantage = (advantage - advantage.mean()) / (advantage.std(correction=0) + 1e-8)
        ratio = (policy.log_prob(action) - log_prob).exp()
        clipped = ratio.clamp(1 - self.clip_range, 1 + self.clip_range)
        gain = torch.minimum(ratio * advantage, clipped * advantage).mean()
        value = self._value(batch["observation"])
        value_error = (value - column(batch, "value_target")).square().mean()
        entropy = policy.entropy().mean()
        loss = self.value_weight * value_error - gain - self.entropy_weight * entropy
        self.log_dict({"train/loss": loss, "train/entropy": entropy}, batch_size=len(batch))
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """One Adam for the actor and the critic."""
        return torch.optim.Adam(self.parameters(), self.learning_rate)

    def _policy(self, observation: Tensor, info: TensorDict | None) -> Categorical:
        logits = self.actor(observation).float()
        if info is not None and "action_mask" in info:
            logits = logits.masked_fill(info["action_mask"].to(self.device) == 0, -torch.inf)
        return Categorical(logits=logits)

    def _value(self, observation: Tensor) -> Tensor:
        value = self.critic(observation).float()
        if value.shape != (len(observation), 1):
            raise ValueError(
                f"The critic returned the shape {list(value.shape)} for {len(observation)} "
                "observations. Give it one output, in a last dimension of its own."
            )
        return value
