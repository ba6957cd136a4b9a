"""TorchRL's writers. One that keeps the best rows is a retention rule."""

from typing import Any

import numpy as np
import torch

import rbpipe
from rbpipe.torchrl import core
from rbpipe.torchrl.guards import Lendable
from rbpipe.torchrl.likeness import namesake
from rbpipe.torchrl.options import check_options, checked_reduction, nested_key, reduced
from rbpipe.torchrl.samplers import ConsumingSampler


@namesake
class RoundRobinWriter(Lendable):
    native: Any = None  # the buffer of rbpipe's that it stands for

    def __init__(self, compilable: bool = False, **options: Any) -> None:
        check_options(self, options)

    @property
    def _cursor(self) -> int:
        if self.native is None:
            return 0
        if isinstance(self.native.sampler, ConsumingSampler):
            raise AttributeError  # a row takes any free slot
        return core.next_step(self.native)


@namesake
class TensorDictRoundRobinWriter(RoundRobinWriter):
    pass


@namesake
class TensorDictMaxValueWriter(Lendable, rbpipe.Retention):
    def __init__(
        self, rank_key: Any = None, reduction: str = "sum", compilable: bool = False
    ) -> None:
        self.keys = [nested_key(rank_key) or ("next", "reward")]
        self.reduction = checked_reduction(reduction)

    def worth(self, new: Any, rng: np.random.Generator) -> Any:
        return reduced(torch.from_numpy(new[self.keys[0]]), 1, self.reduction).numpy()
