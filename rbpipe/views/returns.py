"""The reward that is still to come."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rbpipe.views.taps import Tap
from rbpipe.views.view import Fields, View


@dataclass(frozen=True)
class _DiscountedSums:
    gamma: float

    def __call__(self, rewards: np.ndarray, steps_left: np.ndarray) -> np.ndarray:
        """Each round doubles the steps that a sum covers, in all episodes at once."""
        sums, covered = rewards.astype(np.float64), 1
        going = np.flatnonzero(steps_left)
        while len(going) and self.gamma**covered:
            sums[going] += self.gamma**covered * sums[going + covered]
            covered *= 2
            going = going[steps_left[going] >= covered]
        return sums if rewards.dtype == np.float64 else sums.astype(np.float32)


class ReturnToGo(View):
    """Adds the discounted sum of the rewards from this step to the episode's end.

    Example:
        >>> from rbpipe import LazyTensorStorage, ReplayBuffer, ReturnToGo
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(100), views=ReturnToGo())
        >>> slots = buffer.extend({"episode": [0, 0, 1], "next": {"reward": [1.0, 2.0, 5.0]}})
        >>> buffer.read([0, 1, 2])["return_to_go"].tolist()
        [3.0, 2.0, 5.0]

    Args:
        gamma: The discount of one step.
        out: Where to put the sum, which is shaped like the reward.
        reward_key: The field to sum.
    """

    precedence = -30  # it sums single steps, which NStep replaces

    def __init__(
        self,
        gamma: float = 1.0,
        out: str | Sequence[str] = "return_to_go",
        *,
        reward_key: str | Sequence[str] = ("next", "reward"),
    ) -> None:
        self.gamma, self.out, self.reward_key = gamma, out, reward_key
        self._check()

    def _check(self) -> None:
        if not 0 <= self.gamma <= 1:
            raise ValueError(f"ReturnToGo's gamma must be from 0 to 1, not {self.gamma}.")

    def taps(self, fields: Fields) -> dict[Any, Tap]:
        """The sum, under ``out``."""
        self._check()
        reward = fields[self.reward_key]
        if not reward.is_unchanged:
            raise ValueError(
                "ReturnToGo sums the stored rewards, and another view, such as Hindsight, replaces "
                "them. Drop one of the two, or sum a Window of the new rewards."
            )
        out = fields.claim(self.out, "Choose another with ReturnToGo(out=...).")
        return {out: reward.over_episodes(_DiscountedSums(float(self.gamma)))}
