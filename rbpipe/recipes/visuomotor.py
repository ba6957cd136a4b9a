"""Behaviour cloning of a robot's continuous action chunks, from its cameras and its state."""

from collections.abc import Sequence

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from rbpipe.arguments import count
from rbpipe.recipes.agent import Agent
from rbpipe.recipes.networks import MLP

_POINTS = 16


class Keypoints(nn.Module):
    """From uint8 images of any size, ``[batch, height, width, 3]``, to where some features are.

    Example:
        >>> import torch
        >>> from rbpipe.recipes.visuomotor import Keypoints
        >>> images = torch.zeros(2, 48, 64, 3, dtype=torch.uint8)
        >>> Keypoints()(images).shape  # two coordinates for each of 16 points
        torch.Size([2, 32])
    """

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, 16, kernel_size=5, stride=2, padding=2),
            nn.ReLU(),
            nn.Conv2d(16, 32, kernel_size=3, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(32, _POINTS, kernel_size=3, padding=1),
            nn.BatchNorm2d(_POINTS),
        )

    def forward(self, images: Tensor) -> Tensor:
        """Two coordinates from -1 to 1 for each of 16 points, as `[batch, 32]`."""
        if images.dtype is not torch.uint8:
            raise ValueError("Keypoints scales its images itself. Leave them out of Normalize.")
        maps = self.layers(images.movedim(-1, 1).to(next(self.parameters()).dtype) / 255)
        axes = (torch.linspace(-1, 1, size).to(maps) for size in maps.shape[2:])
        return (maps.flatten(2).softmax(-1) @ torch.cartesian_prod(*axes)).flatten(1)


class VisuomotorChunking(Agent):
    """Predicts the next several actions, by their absolute error.

    Batches need `Window({"action": range(chunk_size)})`, and `("observation", "state")`.

    Example:
        >>> import torch
        >>> from tensordict import TensorDict
        >>> from rbpipe.recipes.visuomotor import VisuomotorChunking
        >>> policy = VisuomotorChunking(["wrist"], state_size=7, action_size=6, chunk_size=10)
        >>> images = {"wrist": torch.zeros(2, 48, 64, 3, dtype=torch.uint8)}
        >>> policy(TensorDict(images=images, state=torch.zeros(2, 7), batch_size=2)).shape
        torch.Size([2, 10, 6])

    Args:
        cameras: Names under `("observation", "images")`.
        state_size: The length of the state.
        action_size: The length of one action.
        chunk_size: How many actions to predict, from the present one on.
        learning_rate: Of Adam.
    """

    def __init__(
        self,
        cameras: Sequence[str],
        state_size: int,
        action_size: int,
        chunk_size: int,
        *,
        learning_rate: float = 1e-3,
    ) -> None:
        super().__init__()
        self._cameras, self.eyes = list(cameras), nn.ModuleList(Keypoints() for _ in cameras)
        self._chunk_shape = count("chunk_size", chunk_size), count("action_size", action_size)
        inputs = count("state_size", state_size) + 2 * _POINTS * len(cameras)
        self.head = MLP(inputs, self._chunk_shape[0] * self._chunk_shape[1])
        self.learning_rate = learning_rate

    def forward(self, observation: TensorDict) -> Tensor:
        """Actions of shape `[batch, chunk_size, action_size]`."""
        each = zip(self._cameras, self.eyes, strict=True)
        points = [eye(observation["images", camera]) for camera, eye in each]
        features = torch.cat([observation["state"], *points], dim=1)
        return self.head(features).unflatten(1, self._chunk_shape)

    def training_step(self, batch: TensorDict) -> Tensor:
        """The absolute error of the actions that are not padding, logged as `train/loss`."""
        loss = self._loss(batch)
        self.log("train/loss", loss, batch_size=len(batch))
        return loss

    def validation_step(self, batch: TensorDict) -> None:
        """Logs the same loss as `val/loss`."""
        self.log(
            "val/loss", self._loss(batch), prog_bar=True, batch_size=len(batch), sync_dist=True
        )

    def configure_optimizers(self) -> torch.optim.Optimizer:
        """Adam on all weights."""
        return torch.optim.Adam(self.parameters(), self.learning_rate)

    def _loss(self, batch: TensorDict) -> Tensor:
        if batch["action"].shape[1:] != self._chunk_shape:
            raise ValueError(
                f"A row's actions have shape {list(batch['action'].shape[1:])}, and the policy's "
                f"{list(self._chunk_shape)}. Give action a Window of chunk_size steps."
            )
        return (self(batch["observation"]) - batch["action"])[~batch["action_is_pad"]].abs().mean()
