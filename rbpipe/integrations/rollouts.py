"""Lays out the steps of environments as one ``[envs, steps]`` rollout."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from rbpipe.integrations.environments import Step
from rbpipe.integrations.spaces import Fields, map_leaves


class RolloutGrid:
    """Keeps the first ``steps`` transitions of each environment, and drops any further ones."""

    def __init__(self, num_envs: int, steps: int) -> None:
        self._steps = steps
        self._filled = np.zeros(num_envs, dtype=np.int64)
        self.dropped = np.zeros(num_envs, dtype=np.int64)
        self._fields: Fields = None
        self._layout: Fields = None

    @property
    def is_full(self) -> bool:
        return bool((self._filled == self._steps).all())

    def add(self, step: Step) -> None:
        layout = map_leaves(_describe, step.rows)
        if self._fields is None:
            self._fields, self._layout = map_leaves(self._allocate, step.rows), layout
        elif layout != self._layout:
            names = sorted(self._layout.keys() | layout.keys())
            name = next(each for each in names if self._layout.get(each) != layout.get(each))
            raise ValueError(
                f"The field {name!r} was {self._layout.get(name, 'absent')} in the rollout's first "
                f"step, and is now {layout.get(name, 'absent')}. Have the policy return the same "
                "fields, shapes and types at every step."
            )
        has_room = self._filled < self._steps
        envs = np.flatnonzero(step.valid & has_room)
        times = self._filled[envs]

        def place(column: np.ndarray, leaf: Any) -> None:
            column[envs, times] = np.asarray(leaf, dtype=column.dtype)[envs]

        map_leaves(place, self._fields, step.rows)
        self._filled[envs] += 1
        self.dropped += step.valid & ~has_room

    def finish(self) -> TensorDict:
        """An episode that went on in dropped steps is truncated, so that nothing spans the gap."""
        outcome = self._fields["next"]
        cut = (self.dropped > 0) & ~outcome["done"][:, -1, 0]
        outcome["truncated"][cut, -1] = outcome["done"][cut, -1] = True
        leaves = map_leaves(
            lambda column: column.tolist() if column.dtype == object else torch.from_numpy(column),
            self._fields,
        )
        return TensorDict(leaves, batch_size=[len(self._filled), self._steps])

    def _allocate(self, leaf: Any) -> np.ndarray:
        if isinstance(leaf, list):
            return np.empty((len(leaf), self._steps), dtype=object)
        return np.empty((len(leaf), self._steps, *leaf.shape[1:]), dtype=leaf.dtype)


def _describe(leaf: Any) -> str:
    return "text" if isinstance(leaf, list) else f"{leaf.dtype.type.__name__}{list(leaf.shape[1:])}"
