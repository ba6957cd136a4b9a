"""Lays out the steps of environments as one ``[envs, steps]`` rollout."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from rbpipe.gym.actor import pushed
from rbpipe.gym.environments import Step
from rbpipe.gym.spaces import Fields, map_leaves


def with_stacks(step: Step, frames: Fields) -> Step:
    """A rollout holds whole stacks, since its first rows need frames from before it."""
    if frames is not None:
        outcome, step.rows["observation"] = step.rows["next"], frames
        outcome["observation"] = map_leaves(pushed, frames, outcome["observation"])
    return step


def lay_out(steps: list[Step], length: int) -> TensorDict:
    """Keeps the first ``length`` transitions of each environment, and drops any further ones."""
    first = map_leaves(_describe, steps[0].rows)
    for step in steps:
        if (layout := map_leaves(_describe, step.rows)) != first:
            name = min(each for each in first | layout if first.get(each) != layout.get(each))
            raise ValueError(
                f"The field {name!r} was {first.get(name, 'absent')} in the rollout's first "
                f"step, and is now {layout.get(name, 'absent')}. Have the policy return the same "
                "fields, shapes and types at every step."
            )
    valid = np.stack([step.valid for step in steps], axis=1)
    kept = valid & (valid.cumsum(axis=1) <= length)

    def joined(*leaves: Any) -> Any:
        if isinstance(leaves[0], list):
            return np.array(leaves, dtype=object).T[kept].reshape(-1, length).tolist()
        grid = np.stack(leaves, axis=1)
        grid = grid if kept.all() else grid[kept].reshape(len(kept), length, *grid.shape[2:])
        return torch.from_numpy(grid)

    fields = map_leaves(joined, *(step.rows for step in steps))
    # An episode that went on in dropped steps is truncated, so that nothing spans the gap.
    outcome = fields["next"]
    cut = torch.from_numpy(valid.sum(axis=1) > length) & ~outcome["done"][:, -1, 0]
    outcome["truncated"][cut, -1] = outcome["done"][cut, -1] = True
    return TensorDict(fields, batch_size=[len(kept), length])


def _describe(leaf: Any) -> str:
    return "text" if isinstance(leaf, list) else f"{leaf.dtype.type.__name__}{list(leaf.shape[1:])}"
