"""The bit-flipping task of Andrychowicz et al. (2017), which `DQN` solves with `Hindsight`."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch import Tensor, nn

from rbpipe.arguments import count
from rbpipe.recipes.networks import MLP

Observation = dict[str, np.ndarray]


def terminated(achieved: Tensor, desired: Tensor) -> Tensor:
    """Whether every bit is right, for each row.

    Example:
        >>> import torch
        >>> from rbpipe.recipes.bit_flipping import terminated
        >>> terminated(torch.tensor([[0, 1], [1, 1]]), torch.tensor([[0, 1], [0, 1]]))
        tensor([ True, False])
    """
    return (achieved == desired).all(dim=-1)


def reward(achieved: Tensor, desired: Tensor) -> Tensor:
    """1 at the goal and 0 elsewhere, so that a mean return is a success rate.

    Example:
        >>> import torch
        >>> from rbpipe.recipes.bit_flipping import reward
        >>> reward(torch.tensor([[0, 1], [1, 1]]), torch.tensor([[0, 1], [0, 1]]))
        tensor([1., 0.])
    """
    return terminated(achieved, desired).float()


class BitFlipping(gymnasium.Env):
    """Each action flips one bit, to turn a random string into another. Only success pays.

    Example:
        >>> from rbpipe.recipes.bit_flipping import BitFlipping
        >>> env = BitFlipping(bits=1)
        >>> observation, info = env.reset(seed=0)
        >>> observation, reward, terminated, truncated, info = env.step(0)  # flips the only bit
        >>> reward, terminated
        (1.0, True)

    Args:
        bits: The length of the strings, and the most steps in an episode.
    """

    def __init__(self, bits: int = 20) -> None:
        self._bits = count("bits", bits)
        self.action_space = spaces.Discrete(self._bits)
        self.observation_space = spaces.Dict(
            achieved_goal=spaces.MultiBinary(self._bits),
            desired_goal=spaces.MultiBinary(self._bits),
        )

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        """Starts an episode with two random strings that differ."""
        super().reset(seed=seed)
        self._steps = 0
        self._achieved, self._desired = self._random_bits(), self._random_bits()
        while self._is_solved():
            self._desired = self._random_bits()
        return self._observation(), {}

    def step(self, action: int) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        """Flips the bit whose index is `action`."""
        self._achieved[action] ^= 1
        self._steps += 1
        solved = self._is_solved()
        out_of_time = self._steps >= self._bits and not solved
        return self._observation(), float(solved), solved, out_of_time, {}

    def _random_bits(self) -> np.ndarray:
        return self.np_random.integers(2, size=self._bits, dtype=np.int8)

    def _is_solved(self) -> bool:
        return np.array_equal(self._achieved, self._desired)

    def _observation(self) -> Observation:
        return {"achieved_goal": self._achieved.copy(), "desired_goal": self._desired.copy()}


class GoalNetwork(nn.Module):
    """Gives a value for flipping each bit, from the achieved and the desired bits side by side.

    Example:
        >>> import torch
        >>> from rbpipe.recipes.bit_flipping import GoalNetwork
        >>> observation = {"achieved_goal": torch.zeros(8, 5), "desired_goal": torch.ones(8, 5)}
        >>> GoalNetwork(bits=5)(observation).shape
        torch.Size([8, 5])

    Args:
        bits: As for `BitFlipping`.
        hidden: The layer widths.
    """

    def __init__(self, bits: int = 20, hidden: Sequence[int] = (256,)) -> None:
        super().__init__()
        self.layers = MLP(2 * bits, bits, hidden)

    def forward(self, observation: TensorDict) -> Tensor:
        """Values of shape `[batch, bits]`."""
        both = torch.cat([observation["achieved_goal"], observation["desired_goal"]], dim=-1)
        return self.layers(2 * both - 1)  # centred on zero


# A config names it as rbpipe.recipes.bit_flipping:BitFlipping-v0, which imports this module.
gymnasium.register("BitFlipping-v0", entry_point=f"{__name__}:BitFlipping")
