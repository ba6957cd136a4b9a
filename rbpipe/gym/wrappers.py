"""Reads and restores the running statistics of Gymnasium's normalizing wrappers."""

import itertools
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from rbpipe.gym.spaces import from_saved, map_leaves, to_saved

# By attribute, its value in each environment and then in each vector wrapper that has it.
Statistics = dict[str, list[Any]]

_ATTRIBUTES = ("obs_rms", "return_rms", "discounted_reward")


class Normalizers:
    """Goes by attribute, since that is the one way to reach wrappers in other processes."""

    def __init__(self, envs: VectorEnv) -> None:
        self._vector_wrappers = []
        while isinstance(envs, VectorWrapper):
            self._vector_wrappers.append(envs)
            envs = envs.env
        self._bare: Any = envs
        self._inner: list[str] = []
        if isinstance(envs, SyncVectorEnv | AsyncVectorEnv):
            self._inner = [name for name in _ATTRIBUTES if all(envs.call("has_wrapper_attr", name))]

    def read(self) -> Statistics:
        """Copies, in types that ``torch.load`` accepts."""
        found = {name: self._find(name) for name in _ATTRIBUTES}
        return {name: list(map(_saved, values)) for name, values in found.items() if values}

    def write(self, statistics: Statistics) -> None:
        """Environments beyond those that were read get the first ones' statistics again."""
        for name, saved in statistics.items():
            values = self._find(name)
            for value, own in zip(values, itertools.cycle(saved), strict=False):
                # In place, as users share these objects between environments.
                if isinstance(value, np.ndarray):
                    value[...] = from_saved(own)
                else:
                    vars(value).update(map_leaves(from_saved, own))
            if name in self._inner:  # other processes sent copies
                self._bare.set_attr(name, values[: self._bare.num_envs])

    def _find(self, name: str) -> list[Any]:
        inner = self._bare.get_attr(name) if name in self._inner else ()
        outer = [vars(wrapper).get(name) for wrapper in self._vector_wrappers]
        return [each for each in (*inner, *outer) if hasattr(each, "mean")]


def _saved(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return to_saved(value)
    return {name: to_saved(getattr(value, name)) for name in ("mean", "var", "count")}
