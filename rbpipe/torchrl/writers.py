"""TorchRL's writers. One that keeps the best rows is a retention rule."""

from typing import Any

import numpy as np
import torch

import rbpipe
from rbpipe.torchrl.likeness import checked_reduction, namesake, nested_key, reduced, refuse


@namesake
class RoundRobinWriter:
    def __init__(self, compilable: bool = False, *, track_generations: bool = False) -> None:
        refuse(self, track_generations=(track_generations, False))


@namesake
class TensorDictRoundRobinWriter(RoundRobinWriter):
    pass


@namesake
class TensorDictMaxValueWriter(rbpipe.Retention):
    def __init__(
        self, rank_key: Any = None, reduction: str = "sum", compilable: bool = False
    ) -> None:
        self.keys = [nested_key(rank_key) or ("next", "reward")]
        self.reduction = checked_reduction(reduction)

    def worth(self, new: Any, rng: np.random.Generator) -> Any:
        return reduced(torch.from_numpy(new[self.keys[0]]), 1, self.reduction).numpy()
