"""Double DQN, for uniform or prioritized and one-step or n-step batches."""

import copy
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rbpipe import Mixture, PrioritizedSampler
from rbpipe.arguments import amount, count, optional_count
from rbpipe.recipes.agent import Agent, column, discounts


class DQN(Agent):
    """Learns action values from transitions, and explores epsilon-greedily in train mode.

    Under gradient accumulation, the batches of one optimizer step count as one.

    Example:
        >>> import lightning
        >>> from rbpipe import GymCollector, LazyTensorStorage, ReplayBuffer, ReplayDataModule
        >>> from rbpipe.recipes.dqn import DQN
        >>> from rbpipe.recipes.networks import MLP
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(1000), batch_size=32)
        >>> data = ReplayDataModule(buffer, collector=GymCollector("CartPole-v1", warmup_steps=50))
        >>> lightning.Trainer(max_steps=10, devices=1, barebones=True).fit(DQN(MLP(4, 2)), data)
        >>> len(buffer)  # the warm-up, and a step for each batch
        60

    Args:
        network: Maps a batch of observations to one value per action.
        learning_rate: Of Adam.
        gamma: The discount of one-step batches; 0.99 by default. Batches from `NStep` bring their
            own, so leave it out with those.
        target_update_batches: Batches between copies to the target network.
        final_epsilon: The share of random actions falls from 1 to this.
        exploration_batches: Over how many batches it falls.
        beta_batches: Raise a prioritized sampler's `beta` to 1 over this many batches.
    """

    def __init__(
        self,
        network: nn.Module,
        *,
        learning_rate: float = 1e-3,
        gamma: float | None = None,
        target_update_batches: int = 100,
        final_epsilon: float = 0.05,
        exploration_batches: int = 5000,
        beta_batches: int | None = None,
    ) -> None:
        super().__init__()
        self.network = network
        self.target_network = copy.deepcopy(network).requires_grad_(False)
        self.learning_rate = learning_rate
        self.gamma = None if gamma is None else amount("gamma", gamma, most=1)
        self.target_update_batches = count("target_update_batches", target_update_batches)
        self.final_epsilon = amount("final_epsilon", final_epsilon, most=1)
        self.exploration_batches = count("exploration_batches", exploration_batches)
        self.beta_batches = optional_count("beta_batches", beta_batches)

    def act(self, observation: Tensor | TensorDict) -> Tensor:
        """The best action for each observation; in train mode, sometimes a random one."""
        values = self.network(observation.to(self.device))
        greedy = values.argmax(-1).cpu()
        if not self.training:
            return greedy
        epsilon = max(self.final_epsilon, 1 - self.global_step / self.exploration_batches)
        explore = torch.rand(greedy.shape) < epsilon
        return torch.where(explore, torch.randint_like(greedy, values.shape[-1]), greedy)

    def training_step(self, batch: TensorDict) -> Tensor:
        """The mean squared TD error. A prioritized buffer gets the errors as priorities."""
        if self.global_step % self.target_update_batches == 0:
            self.target_network.load_state_dict(self.network.state_dict())
        values = self.network(batch["observation"]).gather(-1, column(batch, "action"))
        td_error = (self._targets(batch) - values).squeeze(-1)
        losses = td_error.square()
        if "priority_weight" in batch:
            losses = losses * column(batch, "priority_weight")[:, 0]
            self._buffer().update_priority(batch, td_error.abs())
        elif self.beta_batches is not None:
            raise ValueError("beta_batches needs a PrioritizedSampler. Add one, or leave it out.")
        loss = losses.mean()
        self.log("train/loss", loss, batch_size=len(losses))
        return loss

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        """Steps the optimizer, and with `beta_batches` raises `beta`."""
        # Not in training_step, which a resume may repeat.
        super().optimizer_step(*args, **kwargs)
        if self.beta_batches is not None:
            # An even share of what is left: a straight line that needs no state of its own.
            batches_left = max(self.beta_batches - self.global_step, 1)
            buffer = self._buffer()
            members = buffer.buffers if isinstance(buffer, Mixture) else [buffer]
            for sampler in (member.sampler for member in members):
                if isinstance(sampler, PrioritizedSampler):
                    sampler.beta += (1 - sampler.beta) / batches_left

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Adam on `network`, and not on its target."""
        return torch.optim.Adam(self.network.parameters(), self.learning_rate)

    @torch.no_grad()
    def _targets(self, batch: TensorDict) -> Tensor:
        successor = batch["next", "observation"]
        best_action = self.network(successor).argmax(-1, keepdim=True)
        next_values = self.target_network(successor).gather(-1, best_action)
        return column(batch, "next", "reward") + discounts(batch, self.gamma) * next_values

    def _buffer(self) -> Any:
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if not hasattr(data, "buffer"):
            raise TypeError(
                "DQN updates priorities through the DataModule's buffer. Call "
                "trainer.fit(model, datamodule=ReplayDataModule(buffer))."
            )
        return data.buffer
