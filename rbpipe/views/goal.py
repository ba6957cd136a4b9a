"""Goals for goal-conditioned agents, taken from other rows."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rbpipe.sampling.rows import Rows
from rbpipe.views.taps import Tap
from rbpipe.views.view import Fields, View


class Goal(View):
    """``out`` is ``key`` from another row, and ``<out>_steps`` how far off that is, or -1.

    Example:
        >>> from rbpipe import Goal, LazyTensorStorage, ReplayBuffer
        >>> view = Goal("position", out="goal")
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(100), views=view, seed=0)
        >>> slots = buffer.extend({"position": [10, 11, 12, 13], "episode": [0, 0, 0, 0]})
        >>> batch = buffer.sample(4)
        >>> [batch[key].tolist() for key in ("position", "goal", "goal_steps")]
        [[11, 12, 12, 10], [13, 12, 13, 11], [2, 0, 1, 1]]

    Args:
        key: The field or nested node to read.
        out: Where to put it.
        future: The probability of a step from this one to the episode's end.
        current: The probability of this row.
        random: The probability of any row of the buffer. Its distance is given as -1.
        discount: Without it, the future steps are equally likely. With it, the distance is
            geometric, from 1 with mean ``1 / (1 - discount)``, and stops at the episode's end.
    """

    precedence = -10  # a goal is one step, even if its field has a window

    def __init__(
        self,
        key: str | Sequence[str],
        out: str | Sequence[str],
        *,
        future: float = 1.0,
        current: float = 0.0,
        random: float = 0.0,
        discount: float | None = None,
    ) -> None:
        self.key, self.out, self.discount = key, out, discount
        self.future, self.current, self.random = future, current, random
        self._check()

    def _check(self) -> None:
        odds = self.future, self.current, self.random
        if not (min(odds) >= 0 and math.isclose(sum(odds), 1, abs_tol=1e-6)):
            raise ValueError(
                f"Goal's future={odds[0]}, current={odds[1]} and random={odds[2]} are "
                "probabilities: none may be negative, and they must sum to 1. Give all three."
            )
        if self.discount is not None and not 0 <= self.discount < 1:
            raise ValueError(
                f"Goal's discount must be from 0 to below 1, not {self.discount}. For equally "
                "likely steps, pass None."
            )
        if self.discount is not None and not self.future:
            raise ValueError("Goal's discount shapes the future goals, and future=0 draws none.")

    def taps(self, fields: Fields) -> dict[Any, Tap]:
        """The goal and its distance."""
        self._check()
        node, out = fields.find(self.key), fields.claim(self.out, "Choose another out.")
        steps = fields.claim((*out[:-1], f"{out[-1]}_steps"), "Choose another out.")
        goals = {out + key[len(node) :]: fields[key] for key in fields.under(node)}
        taps = {key: goal.at(self._choose, "ids") for key, goal in goals.items()}
        return taps | {steps: Tap.computed(self._choose, "steps")}

    def _choose(self, rows: Rows, ids: np.ndarray, rng: np.random.Generator) -> dict[str, Any]:
        kinds, places = rng.random((2, len(ids)))
        left = (rows.episode(ids)[1] - ids) // rows.streams
        if self.discount is None:
            steps = (places * (left + 1)).astype(np.int64)
        else:
            steps = np.minimum(rng.geometric(1 - self.discount, len(ids)), left)
        steps[kinds < self.random + self.current] = 0
        goals, anywhere = ids + steps * rows.streams, kinds < self.random
        goals[anywhere] = rows.ids((places[anywhere] * len(rows)).astype(np.int64))
        steps[anywhere] = -1
        return {"ids": goals, "steps": steps}
