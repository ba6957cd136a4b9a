"""TorchRL's buffer for hindsight experience replay, whose goals a view reads."""

from collections.abc import Callable
from enum import StrEnum
from typing import Any

import numpy as np

import rbpipe
from rbpipe.arguments import amount, as_key
from rbpipe.torchrl.likeness import base_like
from rbpipe.torchrl.variants import TensorDictReplayBuffer

_GOAL = "<goal>"


class HindsightStrategy(StrEnum):
    FUTURE = "future"
    FINAL = "final"
    EPISODE = "episode"
    RANDOM = "random"


class _Goals(rbpipe.View):
    def __init__(self, key: Any, strategy: str, end_key: Any) -> None:
        self.key, self.strategy, self.end_keys = key, strategy, [end_key]

    def taps(self, fields: rbpipe.Fields) -> dict[Any, rbpipe.Tap]:
        return {_GOAL: fields[self.key].at(self._choose)}

    def _choose(self, rows: rbpipe.Rows, ids: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if self.strategy == "random":
            return rows.ids(rng.integers(len(rows), size=len(ids)))
        firsts, lasts = rows.episode(ids)
        starts = {"future": ids, "final": lasts, "episode": firsts}[self.strategy]
        return starts + rng.integers((lasts - starts) // rows.streams + 1) * rows.streams


class HERReplayBuffer(TensorDictReplayBuffer, base_like("HERReplayBuffer")):  # type: ignore[misc]
    def __init__(
        self,
        reward_fn: Callable[[Any], Any],
        *,
        her_ratio: float = 0.8,
        strategy: str = "future",
        goal_key: Any = "desired_goal",
        achieved_goal_key: Any = "achieved_goal",
        reward_key: Any = ("next", "reward"),
        end_key: Any = ("next", "done"),
        **options: Any,
    ) -> None:
        self.reward_fn, self.her_ratio = reward_fn, amount("her_ratio", her_ratio, most=1)
        self.goal_key, self.reward_key = as_key(goal_key), as_key(reward_key)
        strategy = HindsightStrategy(strategy).value
        self._goals = _Goals(as_key(achieved_goal_key), strategy, as_key(end_key))
        super().__init__(**options)

    def _views(self) -> list[rbpipe.View]:
        return [self._goals]

    def _completed(self, batch: Any, info: dict[Any, Any]) -> Any:
        goals = batch.pop(_GOAL)
        batch = super()._completed(batch, info)
        if count := int(self.her_ratio * len(batch)):
            for key in (self.goal_key, ("next", *self.goal_key)):
                if key == self.goal_key or batch.get(key, None) is not None:
                    batch.get(key)[:count] = goals[:count]
            rewards = batch.get(self.reward_key)[:count]
            rewards[...] = self.reward_fn(batch[:count]).view_as(rewards)
        return batch
