"""Behaviour cloning of action chunks, which a `Window` reads."""

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rbpipe.arguments import count
from rbpipe.recipes.agent import Agent


class ActionChunking(Agent):
    """Predicts the next several discrete actions, and acts on the ensemble of its chunks.

    Batches need `Window({"action": range(chunk_size)})`. Each step is covered by the chunks of
    the last `chunk_size` observations, and `act` takes the action to which they give the most
    probability in sum. Those sums are its state, so `Evaluation` needs
    `state_shape=[chunk_size, number of actions]`.

    Example:
        >>> import torch
        >>> from rbpipe.recipes.chunking import ActionChunking
        >>> from rbpipe.recipes.networks import MLP
        >>> agent = ActionChunking(MLP(inputs=4, outputs=5 * 2), chunk_size=5)
        >>> action, votes = agent.act(torch.zeros(8, 4), votes=torch.zeros(8, 5, 2))
        >>> action.shape, votes.shape
        (torch.Size([8]), torch.Size([8, 5, 2]))

    Args:
        network: Maps a batch of observations to `chunk_size` times one logit per action.
        chunk_size: How many actions to predict, from the present one on.
        learning_rate: Of Adam.
    """

    def __init__(self, network: nn.Module, chunk_size: int, *, learning_rate: float = 1e-3) -> None:
        super().__init__()
        self.network = network
        self.chunk_size = count("chunk_size", chunk_size)
        self.learning_rate = learning_rate

    def forward(self, observation: Tensor | TensorDict) -> Tensor:
        """Logits of shape `[batch, chunk_size, actions]`."""
        logits = self.network(observation)
        if logits.shape[-1] % self.chunk_size:
            raise ValueError(
                f"The network has {logits.shape[-1]} outputs. Give it chunk_size="
                f"{self.chunk_size} times the number of actions."
            )
        return logits.unflatten(-1, (self.chunk_size, -1))

    def act(
        self, observation: Tensor | TensorDict, votes: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """`votes` sums what the episode's earlier chunks said of this step and those after it."""
        chunk = self(observation.to(self.device)).softmax(-1).cpu()
        if votes is None or votes.shape != chunk.shape:
            raise ValueError(
                "ActionChunking keeps its earlier chunks in a state. Set "
                f"state_shape={list(chunk.shape[1:])} in Evaluation or evaluate."
            )
        votes = votes + chunk
        later_votes = torch.cat([votes[:, 1:], torch.zeros_like(votes[:, :1])], dim=1)
        return votes[:, 0].argmax(-1), later_votes

    def training_step(self, batch: TensorDict) -> Tensor:
        """The cross-entropy of the actions that are not padding, logged as `train/loss`."""
        loss = self._loss(batch)
        self.log("train/loss", loss, batch_size=len(batch))
        return loss

    def validation_step(self, batch: TensorDict) -> None:
        """Logs the same loss as `val/loss`."""
        loss = self._loss(batch)
        self.log("val/loss", loss, prog_bar=True, batch_size=len(batch), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Adam on all weights."""
        return torch.optim.Adam(self.parameters(), self.learning_rate)

    def _loss(self, batch: TensorDict) -> Tensor:
        is_pad, actions = batch.get("action_is_pad", None), batch["action"]
        if is_pad is None or is_pad.shape[1] != self.chunk_size:
            raise ValueError(
                f"chunk_size={self.chunk_size} needs a Window among the views that gives action "
                f"the offsets {list(range(self.chunk_size))}."
            )
        if actions.is_floating_point():
            raise ValueError(
                f"ActionChunking predicts discrete actions, and the data's are {actions.dtype}. "
                "Convert them to indices."
            )
        # Datasets give a single action with or without a last dimension of 1.
        actions = actions.reshape(is_pad.shape).long()
        logits = self(batch["observation"])
        return nn.functional.cross_entropy(logits[~is_pad], actions[~is_pad])
