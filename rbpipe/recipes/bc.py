"""Behaviour cloning: supervised learning of a dataset's actions."""

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rbpipe.recipes.agent import Agent


class BehaviorCloning(Agent):
    """Imitates discrete actions by cross-entropy, and continuous ones by squared error.

    Example:
        >>> import torch
        >>> from rbpipe.recipes.bc import BehaviorCloning
        >>> from rbpipe.recipes.networks import MLP
        >>> agent = BehaviorCloning(MLP(inputs=17, outputs=6), continuous=True)
        >>> agent.act(torch.zeros(8, 17)).shape
        torch.Size([8, 6])

    Args:
        network: Maps a batch of observations to one logit per action, or to continuous actions.
        continuous: Whether actions are real vectors rather than indices.
        learning_rate: Of Adam.
    """

    def __init__(
        self, network: nn.Module, *, continuous: bool = False, learning_rate: float = 1e-3
    ) -> None:
        super().__init__()
        self.network = network
        self.continuous = continuous
        self.learning_rate = learning_rate

    def act(self, observation: Tensor | TensorDict) -> Tensor:
        """The likeliest action for each observation, or the continuous one predicted."""
        output = self.network(observation.to(self.device))
        return output if self.continuous else output.argmax(-1)

    def training_step(self, batch: TensorDict) -> Tensor:
        """The loss of a batch, logged as `train/loss`."""
        loss = self._measure(batch)["loss"]
        self.log("train/loss", loss, batch_size=len(batch))
        return loss

    def validation_step(self, batch: TensorDict) -> None:
        """Logs `val/loss`, and for discrete actions `val/accuracy`."""
        metrics = {f"val/{name}": value for name, value in self._measure(batch).items()}
        self.log_dict(metrics, prog_bar=True, batch_size=len(batch), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Adam on all weights."""
        return torch.optim.Adam(self.parameters(), self.learning_rate)

    def _measure(self, batch: TensorDict) -> dict[str, Tensor]:
        output, action = self.network(batch["observation"]), batch["action"]
        if action.is_floating_point() != self.continuous:
            raise ValueError(
                f"The data's actions are {action.dtype}, but continuous={self.continuous}. Set "
                f"continuous={not self.continuous}, or convert the actions."
            )
        # Datasets give a single action with or without a last dimension of 1.
        if self.continuous:
            return {"loss": nn.functional.mse_loss(output, action.reshape_as(output).to(output))}
        action = action.reshape(len(output)).long()
        return {
            "loss": nn.functional.cross_entropy(output, action),
            "accuracy": (output.argmax(-1) == action).float().mean(),
        }
