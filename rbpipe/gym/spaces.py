"""Converts between a batch of values of a Gymnasium space and the fields of rows.

As fields, a Dict is a dict, a Tuple is a dict with the keys "0", "1", ..., text is a list of
strings, and all else is an array. Every leaf has one entry per environment.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

Fields = Any

_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def to_fields(space: spaces.Space, values: Any) -> Fields:
    """Copies `values`, since a vector environment may reuse its arrays."""
    if isinstance(space, _ARRAY_SPACES):
        return np.array(values, dtype=space.dtype)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return {str(key): to_fields(part, values[key]) for key, part in _parts(space)}
    # Judged by value, because environments such as BabyAI have their own space for text.
    if all(isinstance(value, str) for value in values):
        return list(values)
    raise TypeError(
        f"Values of the space {space} have no fixed shape, so they cannot be rows. Wrap the "
        "environment so that it uses arrays, text, and Dict or Tuple spaces of those."
    )


def overwrite(space: spaces.Space, fields: Fields, position: int, value: Any) -> None:
    """Replaces one environment's entry of `fields` by a single value of `space`."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, part in _parts(space):
            overwrite(part, fields[str(key)], position, value[key])
    else:
        fields[position] = value


def to_actions(space: spaces.Space, output: Any, num_envs: int) -> Any:
    """Checks a policy's output and gives it the form that a vector environment takes."""
    if isinstance(space, spaces.Dict):
        return {key: to_actions(part, output[key], num_envs) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(to_actions(part, output[key], num_envs) for key, part in enumerate(space))
    if not isinstance(space, _ARRAY_SPACES):
        return tuple(output)
    actions = to_numpy(output)
    expected = (num_envs, *(space.shape or ()))
    if actions.shape != expected:
        raise ValueError(
            f"The policy returned actions of shape {list(actions.shape)}, but {num_envs} "
            f"environment(s) with the action space {space} need {list(expected)}. Return one "
            "action per observation, also for a single environment."
        )
    if actions.dtype.kind == "f" and not np.issubdtype(space.dtype, np.floating):
        raise TypeError(
            f"The policy returned {actions.dtype} actions, but the action space {space} needs "
            "integers. Return the index of the chosen action, for instance with argmax."
        )
    return actions.astype(space.dtype)


def redraw(space: spaces.Space, actions: Any, mask: Fields, rng: np.random.Generator) -> None:
    """Replaces discrete actions by random ones that `mask` allows, or by any if it allows none."""
    if isinstance(space, spaces.Dict | spaces.Tuple) and isinstance(mask, dict):
        for key, part in _parts(space):
            redraw(part, actions[key], mask.get(str(key)), rng)
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete) and mask is not None:
        sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        if np.size(mask) != len(actions) * sizes.sum():
            raise ValueError(
                f"The action_mask has shape {list(np.shape(mask)[1:])}, so the warm-up cannot "
                f"follow it in {space}. Give it {sizes.sum()} flags, or another name."
            )
        scores = (rng.random(mask.shape) + (mask != 0)).reshape(len(actions), -1)
        best = [part.argmax(1) for part in np.split(scores, sizes.cumsum()[:-1], axis=1)]
        actions[:] = np.stack(best, axis=1).reshape(actions.shape) + space.start


def to_numpy(value: Any) -> np.ndarray:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    if value.dtype == torch.bfloat16:  # NumPy has no such type.
        value = value.float()
    return value.numpy(force=True)


def to_saved(leaf: Any) -> Any:
    """A copy of an array as a tensor, which ``torch.load`` accepts. Other values stay."""
    is_array = isinstance(leaf, np.ndarray | np.generic | bytearray)
    return torch.from_numpy(np.array(leaf)) if is_array else leaf


def from_saved(leaf: Any) -> Any:
    return to_numpy(leaf).copy() if isinstance(leaf, torch.Tensor) else leaf


def map_leaves(fn: Callable[..., Any], fields: Fields, *others: Fields) -> Fields:
    if isinstance(fields, dict):
        return {
            key: map_leaves(fn, part, *(other[key] for other in others))
            for key, part in fields.items()
        }
    return fn(fields, *others)


def _parts(space: spaces.Dict | spaces.Tuple) -> list[tuple[Any, spaces.Space]]:
    return list(space.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces))
