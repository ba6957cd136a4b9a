"""The networks that the reference agents use."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn


class MLP(nn.Sequential):
    """Linear layers with ReLU between them, applied to the last dimension.

    Example:
        >>> import torch
        >>> from rbpipe.recipes.networks import MLP
        >>> MLP(inputs=4, outputs=2, hidden=[64, 64])(torch.zeros(8, 4)).shape
        torch.Size([8, 2])
    """

    def __init__(self, inputs: int, outputs: int, hidden: Sequence[int] = (256, 256)) -> None:
        layers: list[nn.Module] = []
        for width_in, width_out in pairwise([inputs, *hidden, outputs]):
            layers += [nn.Linear(width_in, width_out), nn.ReLU()]
        super().__init__(*layers[:-1])

    def forward(self, input: Tensor) -> Tensor:
        """From `[..., inputs]` of any numeric type to `[..., outputs]`."""
        first = self[0]
        assert isinstance(first, nn.Linear)
        if input.shape[-1] != first.in_features:
            raise ValueError(
                f"This MLP has inputs={first.in_features}, but was given a tensor of shape "
                f"{list(input.shape)}. Set inputs to the size of the last dimension."
            )
        return super().forward(input.to(first.weight.dtype))


class AtariNetwork(nn.Module):
    """The convolutional network of Mnih et al. (2015), for stacks of 84 x 84 uint8 frames.

    Example:
        >>> import torch
        >>> from rbpipe.recipes.networks import AtariNetwork
        >>> AtariNetwork(outputs=6)(torch.zeros(2, 4, 84, 84, dtype=torch.uint8)).shape
        torch.Size([2, 6])
    """

    def __init__(self, outputs: int, frames: int = 4) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(frames, 32, kernel_size=8, stride=4),
            nn.ReLU(),
            nn.Conv2d(32, 64, kernel_size=4, stride=2),
            nn.ReLU(),
            nn.Conv2d(64, 64, kernel_size=3),
            nn.ReLU(),
            nn.Flatten(),
            MLP(64 * 7 * 7, outputs, hidden=[512]),
        )

    def forward(self, stacks: Tensor) -> Tensor:
        """From `[batch, frames, 84, 84]` to `[batch, outputs]`."""
        # Frames may have a channel dimension of their own, which joins the stack's.
        pixels = stacks.flatten(1, -3).to(next(self.parameters()).dtype)
        return self.layers(pixels / 255)
