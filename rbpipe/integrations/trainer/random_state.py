"""The global generators of torch, NumPy and Python."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np
import torch


class RandomState(NamedTuple):
    torch: Any
    cuda: Any
    numpy: Any
    python: Any
    mps: Any = None

    @classmethod
    def now(cls) -> Self:
        cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
        mps = torch.mps.get_rng_state() if torch.backends.mps.is_available() else None
        return cls(torch.get_rng_state(), cuda, np.random.get_state(), random.getstate(), mps)

    def restore(self) -> None:
        torch.set_rng_state(self.torch.cpu())
        if self.cuda is not None and torch.cuda.is_available():
            torch.cuda.set_rng_state(self.cuda.cpu())
        if self.mps is not None and torch.backends.mps.is_available():
            torch.mps.set_rng_state(self.mps.cpu())
        np.random.set_state(self.numpy)
        random.setstate(self.python)

    def saved(self) -> dict[str, Any]:
        """The keywords that make it again, in types that ``weights_only`` accepts."""
        name, words, *rest = self.numpy
        return self._asdict() | {"numpy": (name, np.asarray(words).tolist(), *rest)}


@contextmanager
def own_random_numbers(seed: int) -> Iterator[None]:
    """The generators have this seed in the block, and afterwards go on as if it had not run."""
    before = RandomState.now()
    try:
        # Not torch.manual_seed, which would also seed the generators that are not put back.
        torch.default_generator.manual_seed(seed)
        if before.cuda is not None:
            torch.cuda.manual_seed(seed)
        if before.mps is not None:
            torch.mps.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)
        yield
    finally:
        before.restore()
