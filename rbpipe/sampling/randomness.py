"""The random numbers of one batch. They follow from its key and position, so none are saved."""

from typing import Any

import numpy as np

from rbpipe.kernels.random import derive

_SPREAD = 0x9E3779B97F4A7C15F39CC0605CEDC835  # odd, so that no two keys give one state
_SAMPLER, _VIEWS, _RULES = 1, 2, 3  # branches


class Randomness:
    def __init__(self) -> None:
        self._generator = np.random.Generator(np.random.PCG64(0))
        self._state: dict[str, Any] = dict(self._generator.bit_generator.state)
        self.key = self.position = self.throws = 0

    def begin(self, key: int, position: int) -> None:
        self.key, self.position, self.throws = key, position, 0

    def throw(self) -> tuple[int, int]:
        """A key and a position for a kernel, new at each call."""
        self.throws += 1
        return self.key ^ (self.throws - 1), self.position

    def for_sampler(self) -> np.random.Generator:
        return self._seeded(derive(derive(self.key, self.position), _SAMPLER))

    def for_rules(self) -> np.random.Generator:
        return self._seeded(derive(derive(self.key, self.position), _RULES))

    def for_views(self, key: int, position: int, start: int) -> np.random.Generator:
        """In an epoch the ranks have one position, and differ in their ``start``."""
        self.begin(derive(derive(derive(key, position), _VIEWS), start), 0)
        return self._seeded(self.key)

    def _seeded(self, key: int) -> np.random.Generator:
        # Setting a generator's state takes a tenth of the time of making one.
        self._state["state"]["state"] = (key + 1) * _SPREAD % 2**128
        self._generator.bit_generator.state = self._state
        return self._generator
