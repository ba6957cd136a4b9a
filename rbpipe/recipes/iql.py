"""Implicit Q-learning (Kostrikov et al., 2021), for continuous actions learned from a dataset."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rbpipe.arguments import amount, count
from rbpipe.recipes.agent import Agent, column, discounts
from rbpipe.recipes.networks import MLP
from rbpipe.settings import FixedArguments

_LARGEST_WEIGHT = 100.0


class IQL(FixedArguments, Agent):
    """Values only the actions in the data, and imitates those that did better than usual.

    Example:
        >>> import torch
        >>> from rbpipe.recipes.iql import IQL
        >>> agent = IQL(observation_size=3, action_size=1, max_action=2.0)
        >>> action = agent.act(torch.randn(8, 3))
        >>> action.shape, bool(action.abs().max() <= 2)
        (torch.Size([8, 1]), True)

    Args:
        observation_size: The length of an observation vector.
        action_size: The length of an action vector.
        max_action: Actions lie between `-max_action` and `max_action`.
        hidden: The layer widths of every network.
        learning_rate: Of Adam.
        gamma: The discount of one-step batches; 0.99 by default. Batches from `NStep` bring their
            own, so leave it out with those.
        expectile: From 0.5, which values a state by its usual action, towards 1, by its best.
        inverse_temperature: How much more the policy imitates better actions. 0 is plain cloning.
        reward_scale: Multiplies the rewards.
        target_rate: The share by which the target critics move towards the critics each batch.
    """

    _fixed_arguments = ("observation_size", "action_size", "hidden")

    def __init__(
        self,
        observation_size: int,
        action_size: int,
        *,
        max_action: float = 1.0,
        hidden: Sequence[int] = (256, 256),
        learning_rate: float = 3e-4,
        gamma: float | None = None,
        expectile: float = 0.7,
        inverse_temperature: float = 3.0,
        reward_scale: float = 1.0,
        target_rate: float = 0.005,
    ) -> None:
        super().__init__()
        observation_size = count("observation_size", observation_size)
        action_size = count("action_size", action_size)
        self.policy = MLP(observation_size, action_size, hidden)
        self.value = MLP(observation_size, 1, hidden)
        self.critics = nn.ModuleList(
            MLP(observation_size + action_size, 1, hidden) for _ in range(2)
        )
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.max_action = amount("max_action", max_action)
        self.learning_rate = learning_rate
        self.gamma = None if gamma is None else amount("gamma", gamma, most=1)
        self.expectile = amount("expectile", expectile, most=1)
        self.inverse_temperature = amount("inverse_temperature", inverse_temperature)
        self.reward_scale = amount("reward_scale", reward_scale)
        self.target_rate = amount("target_rate", target_rate, most=1)

    def act(self, observation: Tensor) -> Tensor:
        """The policy's action for each observation, without noise."""
        return self.max_action * self.policy(observation.to(self.device)).tanh()

    def training_step(self, batch: TensorDict) -> Tensor:
        """The sum of the value, policy and critic losses, each logged under `train/`."""
        return self._loss(batch, "train")

    def validation_step(self, batch: TensorDict) -> None:
        """Logs the three losses under `val/`."""
        self._loss(batch, "val")

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        """Steps the optimizer, and moves the target critics."""
        # Not in on_train_batch_end, which Lightning calls after it has saved a checkpoint.
        super().optimizer_step(*args, **kwargs)
        for _ in range(self.trainer.accumulate_grad_batches):
            self._move_targets()

    @torch.no_grad()
    def _move_targets(self) -> None:
        for target, critic in zip(
            self.target_critics.parameters(), self.critics.parameters(), strict=True
        ):
            target.lerp_(critic, self.target_rate)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """One Adam for the policy, the value and the critics."""
        learned = [parameter for parameter in self.parameters() if parameter.requires_grad]
        return torch.optim.Adam(learned, self.learning_rate, fused=True)

    def _loss(self, batch: TensorDict, stage: str) -> Tensor:
        """Each term reaches the weights of one network alone, so one optimizer serves all."""
        observation, action = batch["observation"], batch["action"].reshape(len(batch), -1)
        pair = torch.cat([observation, action], dim=-1)
        target_value = torch.minimum(*(critic(pair) for critic in self.target_critics))
        advantage = target_value - self.value(observation)
        asymmetry = torch.where(advantage > 0, self.expectile, 1 - self.expectile)
        imitation = (self.inverse_temperature * advantage.detach()).exp().clamp(max=_LARGEST_WEIGHT)
        mistake = (self.policy(observation).tanh() - action / self.max_action).square()
        target, known = self._targets(batch)
        losses = {
            f"{stage}/value_loss": (asymmetry * advantage.square()).mean(),
            f"{stage}/policy_loss": (imitation * mistake).mean(),
            f"{stage}/critic_loss": torch.stack(
                [known * (critic(pair) - target).square() for critic in self.critics]
            ).mean(),
        }
        self.log_dict(losses, batch_size=len(batch), sync_dist=not self.training)
        return torch.stack(list(losses.values())).sum()

    @torch.no_grad()
    def _targets(self, batch: TensorDict) -> tuple[Tensor, Tensor]:
        """The critics' targets, and for which rows the data settles them."""
        next_value = self.value(batch["next", "observation"])
        reward = self.reward_scale * column(batch, "next", "reward").to(next_value)
        known = torch.ones_like(next_value, dtype=torch.bool)
        if ("next", "observed") in batch:
            terminated = column(batch, "next", "terminated")
            known = terminated.logical_or(column(batch, "next", "observed"))
        return reward + discounts(batch, self.gamma) * next_value, known
