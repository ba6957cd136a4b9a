"""TorchRL's samplers of single rows, as subclasses of rbpipe's."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import rbpipe
from rbpipe import NothingToSample, Rows
from rbpipe.torchrl.guards import Lendable
from rbpipe.torchrl.likeness import namesake
from rbpipe.torchrl.options import checked_reduction, nested_key, refuse

Rng = np.random.Generator


@namesake
class RandomSampler(Lendable, rbpipe.RandomSampler):
    def __init__(self) -> None:
        """Without this, ``Lendable`` would let any argument pass."""


@namesake
class PrioritizedSampler(Lendable, rbpipe.PrioritizedSampler):
    _beta = rbpipe.PrioritizedSampler.beta

    def __init__(
        self,
        max_capacity: int,
        alpha: float,
        beta: float,
        eps: float | None = 1e-8,
        dtype: Any = torch.float32,
        reduction: str | None = "max",
        max_priority_within_buffer: bool = False,
        device: Any = None,
    ) -> None:
        eps = 1e-8 if eps is None else eps
        rbpipe.PrioritizedSampler.__init__(self, None, alpha, beta, eps)
        self.max_size = max_capacity  # it grows to the storage's
        self.reduction = checked_reduction(reduction or "max")
        self.max_priority_within_buffer = max_priority_within_buffer


class InEpochs(Lendable, rbpipe.Sampler):
    """Draws each row or episode, by its number, once an epoch. A new count begins a new epoch.

    An epoch's last draw is filled up with repeats. The buffer keeps only ``share_delivered``.
    """

    share_delivered, ran_out = 1.0, False

    def __init__(self, drop_last: bool = False, shuffle: bool = True) -> None:
        self._drop_last, self._shuffle = drop_last, shuffle
        self._total, self._left = 0, np.zeros(0, np.int64)

    def smallest_draw(self, count: int) -> int:
        return count if self._drop_last else 1

    def next_numbers(self, total: int, count: int, rng: Rng) -> np.ndarray:
        if self._drop_last and total < count:
            raise ValueError(f"drop_last=True leaves no batch of {count} among {total}.")
        if total != self._total or len(self._left) < self.smallest_draw(count):
            self._total = total
            self._left = rng.permutation(total) if self._shuffle else np.arange(total)
        numbers, self._left = self._left[:count], self._left[count:]
        self.share_delivered = len(numbers) / count
        self.ran_out = len(self._left) < self.smallest_draw(count)
        return numbers if len(numbers) == count else np.resize(numbers, count)

    def state_dict(self) -> dict[str, Any]:
        return {"total": self._total, "left": self._left}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._total, self._left = state["total"], state["left"]

    def restart(self) -> None:
        self._total = 0


@namesake
class SamplerWithoutReplacement(InEpochs):
    def draw(self, rows: Rows, count: int, rng: Rng) -> Any:
        numbers = self.next_numbers(len(rows), count, rng)
        if rows.streams > 1:
            return rows.ids(numbers)
        oldest = rows.ids(0)  # the numbers are slots, so a write does not move them
        return oldest + (numbers - oldest) % rows.capacity


@namesake
class ConsumingSampler(Lendable, rbpipe.Sampler):
    """Its buffer gets the rule ``MaxUses``."""

    def __init__(self, max_sample_count: int = 1) -> None:
        self.rule = rbpipe.MaxUses(max_sample_count)

    def draw(self, rows: Rows, count: int, rng: Rng) -> Any:
        ids = np.zeros(0, np.int64)
        while len(ids) < count:
            ids = np.union1d(ids, rows.random_ids(count))
        return rng.permutation(ids)[:count]


@namesake
class StalenessAwareSampler(Lendable, rbpipe.Sampler):
    def __init__(
        self,
        max_staleness: int = -1,
        staleness_weight_fn: Callable[[torch.Tensor], torch.Tensor] | None = None,
        version_key: Any = "policy_version",
    ) -> None:
        self.max_staleness, self.version_key = max_staleness, nested_key(version_key)
        self.consumer_version, self._weigh = 0, staleness_weight_fn

    def increment_consumer_version(self) -> None:
        self.consumer_version += 1

    def staleness(self, versions: torch.Tensor) -> torch.Tensor:
        return self.consumer_version - versions.reshape(len(versions), -1)[:, 0].float()

    def draw(self, rows: Rows, count: int, rng: Rng) -> Any:
        ids = rows.ids(np.arange(len(rows)))
        staleness = self.staleness(torch.from_numpy(rows.read(self.version_key, ids)))
        if self.max_staleness >= 0:
            is_fresh = staleness <= self.max_staleness
            ids, staleness = ids[is_fresh.numpy()], staleness[is_fresh]
        if not len(ids):
            raise NothingToSample(f"Every row is staler than max_staleness={self.max_staleness}.")
        weights = self._weigh(staleness) if self._weigh else 1 / (1 + staleness.clamp(min=0))
        return rng.choice(ids, count, p=(odds := weights.double().numpy()) / odds.sum())

    def state_dict(self) -> dict[str, Any]:
        return {"consumer_version": self.consumer_version}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.consumer_version = state["consumer_version"]


@namesake
class PromptGroupSampler(Lendable, rbpipe.Sampler):
    """Groups have any size here, so it cannot be a ``GroupSampler``."""

    def __init__(
        self,
        *,
        num_groups: int | None = None,
        samples_per_group: int | None = None,
        group_key: Any = "query",
        strategy: str = "random",
        reward_key: Any = ("next", "reward"),
        cache_groups: bool = True,
    ) -> None:
        if (num_groups is None) == (samples_per_group is None):
            raise TypeError("Give either num_groups or samples_per_group.")
        refuse(self, "strategy", strategy, "random", "recency", "reward", "variance")
        self.num_groups, self.samples_per_group = num_groups, samples_per_group
        self.group_key, self.reward_key = nested_key(group_key), nested_key(reward_key)
        self.strategy, self.cache_groups = strategy, cache_groups
        self._listed: tuple[Any, list[np.ndarray]] = None, []

    def _groups(self, rows: Rows) -> list[np.ndarray]:
        """The ids of each group's rows, oldest first."""
        ids = rows.ids(np.arange(len(rows)))
        if not (self.cache_groups and np.array_equal(ids, self._listed[0])):
            names = rows.read(self.group_key, ids).reshape(len(ids))
            _, numbers, sizes = np.unique(names, return_inverse=True, return_counts=True)
            self._listed = ids, np.split(ids[numbers.argsort(kind="stable")], sizes.cumsum()[:-1])
        return self._listed[1]

    def draw(self, rows: Rows, count: int, rng: Rng) -> Any:
        given = self.num_groups or self.samples_per_group or 1
        if count % given:
            raise ValueError(f"The batch size counts rows, so {given} must divide it, not {count}.")
        size, groups = self.samples_per_group or count // given, self._groups(rows)
        chosen = rng.choice(len(groups), count // size, replace=len(groups) < count // size)
        return np.concatenate([self._among(rows, groups[each], size, rng) for each in chosen])

    def _among(self, rows: Rows, ids: np.ndarray, size: int, rng: Rng) -> np.ndarray:
        if len(ids) < size:
            return np.append(ids, rng.choice(ids, size - len(ids)))
        if self.strategy in ("random", "recency"):
            return ids[-size:] if self.strategy == "recency" else rng.choice(ids, size, False)
        rewards = rows.read(self.reward_key, ids).reshape(len(ids), -1).mean(axis=1)
        order = rewards.argsort(kind="stable")
        # The widest spread takes some of the lowest, and the rest from the highest.
        lows = range(size + 1) if self.strategy == "variance" else [0]
        options = [np.append(order[:low], order[len(ids) - size + low :]) for low in lows]
        return ids[max(options, key=lambda own: (rewards[own].var().round(9), rewards[own].sum()))]
