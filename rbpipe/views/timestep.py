"""Each step's number in its episode."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rbpipe.sampling.rows import Rows
from rbpipe.views.taps import Tap
from rbpipe.views.view import Fields, View


def _timesteps(rows: Rows, ids: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return rows.timesteps(ids)


class Timestep(View):
    """Adds the step's number in its episode, from 0, also once the episode's start is overwritten.

    Example:
        >>> from rbpipe import LazyTensorStorage, ReplayBuffer, Timestep
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(100), views=Timestep())
        >>> slots = buffer.extend({"episode": [0, 0, 0, 1, 1]})
        >>> buffer.read([0, 1, 2, 3, 4])["timestep"].tolist()
        [0, 1, 2, 0, 1]

    Args:
        out: Where to put it.
    """

    precedence = -30

    def __init__(self, out: str | Sequence[str] = "timestep") -> None:
        self.out = out

    def taps(self, fields: Fields) -> dict[Any, Tap]:
        """The step's number, under ``out``."""
        out = fields.claim(self.out, "Choose another with Timestep(out=...).")
        return {out: Tap.computed(_timesteps)}
