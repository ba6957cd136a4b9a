"""Hindsight experience replay: what was achieved later becomes what was desired."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from rbpipe.sampling.rows import Rows
from rbpipe.views.taps import Tap
from rbpipe.views.view import Fields, View

REWARD, TERMINATED = ("next", "reward"), ("next", "terminated")
TRUNCATED, DONE = ("next", "truncated"), ("next", "done")


def _done(chosen: Any, done: Any, was_terminated: Any, terminated: Any, *truncated: Any) -> Any:
    """The episode may have ended for a reason that the new goal does not change."""
    new = done.bool() & ~was_terminated.bool().view(done.shape)
    for flag in (terminated, *truncated):
        new |= flag.bool().view(done.shape)
    return _where(chosen, new.to(done.dtype), done)


def _where(chosen: torch.Tensor, new: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    return torch.where(chosen.view(-1, *[1] * (old.ndim - 1)), new, old)


@dataclass(frozen=True)
class _Judged:
    """A field as the user's function gives it, in the rows that have a new goal."""

    name: str
    function: Callable[..., Any]

    def __call__(self, chosen: Any, achieved: Any, goals: Any, old: torch.Tensor) -> torch.Tensor:
        new = self.function(achieved, goals)
        if not isinstance(new, torch.Tensor):
            new = torch.as_tensor(new, device=old.device)
        if new.shape != old.shape:
            if not new.ndim or new.squeeze().shape != old.squeeze().shape or len(new) != len(old):
                raise ValueError(
                    f"Hindsight's {self.name} returned shape {list(new.shape)} for {len(old)} "
                    f"rows, and the field has {list(old.shape)}. Give one value for each row: "
                    "reduce over the goal's own axes only, as with dim=-1."
                )
            new = new.reshape(old.shape)
        if new.dtype is not old.dtype:
            if not old.is_floating_point() and (new.to(old.dtype) != new).any():
                raise ValueError(
                    f"Hindsight's {self.name} returned values that its {old.dtype} field cannot "
                    "hold. Store that field as floats, with dtypes=."
                )
            new = new.to(old.dtype)
        return _where(chosen, new, old)


class Hindsight(View):
    """For a fraction of the rows, the desired goal becomes one that the episode achieved later.

    Example:
        >>> from rbpipe import Hindsight, LazyTensorStorage, ReplayBuffer
        >>> view = Hindsight(lambda at, goal: (at == goal).float(), achieved="at", desired="goal",
        ...                  fraction=1.0, strategy="final")
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(100), views=view)
        >>> outcome = {"at": [1, 2, 3], "reward": [0.0, 0.0, 0.0], "done": [False, False, True]}
        >>> batch = buffer.read(buffer.extend({"goal": [9, 9, 9], "next": outcome}))
        >>> batch["goal"].tolist(), batch["next", "reward"].tolist()
        ([3, 3, 3], [0.0, 0.0, 1.0])

    Args:
        reward: Gives the new rewards from ``(achieved, desired)``, as tensors for many rows.
        achieved: The field of the achieved goal. It is read under ``"next"``.
        desired: The field of the desired goal. Its twin under ``"next"`` changes with it.
        fraction: The probability that a row gets a new goal.
        strategy: ``"future"`` for a step from this one to the episode's end, or ``"final"``.
        terminated: Like ``reward``, for that flag. Without it, the flags stay as they are.
    """

    precedence = -40  # the other views see the episode as if it had had the new goal

    def __init__(
        self,
        reward: Callable[[torch.Tensor, torch.Tensor], Any],
        *,
        achieved: str | Sequence[str] = ("observation", "achieved_goal"),
        desired: str | Sequence[str] = ("observation", "desired_goal"),
        fraction: float = 0.8,
        strategy: Literal["future", "final"] = "future",
        terminated: Callable[[torch.Tensor, torch.Tensor], Any] | None = None,
    ) -> None:
        self.reward, self.terminated = reward, terminated
        self.achieved, self.desired = achieved, desired
        self.fraction, self.strategy = fraction, strategy
        self._check()

    def _check(self) -> None:
        if not callable(self.reward) or not (self.terminated is None or callable(self.terminated)):
            raise TypeError(
                "Hindsight's reward and terminated are functions of (achieved, desired)."
            )
        if not 0 <= self.fraction <= 1:
            raise ValueError(f"Hindsight's fraction must be from 0 to 1, not {self.fraction}.")
        if self.strategy not in ("future", "final"):
            raise ValueError(f"Hindsight's strategy is 'future' or 'final', not {self.strategy!r}.")

    def taps(self, fields: Fields) -> dict[Any, Tap]:
        """The desired goal, and what follows from it, after relabelling."""
        self._check()
        path = (self.achieved,) if isinstance(self.achieved, str) else self.achieved
        achieved, desired = fields["next", *path], fields.find(self.desired)
        twins = [key for key in (desired, ("next", *desired)) if key in fields]
        kinds = {(tap.dtype, tap.shape) for tap in (achieved, *map(fields.__getitem__, twins))}
        if len(kinds) > 1 or not all(fields[key].is_unchanged for key in twins):
            raise ValueError(
                "Hindsight needs achieved and desired goals of one shape and type, which no other "
                f"view has changed. They are {sorted(map(str, kinds))}; dtypes= can set the types."
            )
        chosen = Tap.computed(self._choose, "chosen").fixed()
        goal = achieved.at(self._choose, "ids").fixed()
        taps = {key: goal.or_else(fields[key]) for key in twins}
        for key, function in ((REWARD, self.reward), (TERMINATED, self.terminated)):
            if function is not None:
                inputs = chosen, achieved, taps[desired], fields[key]
                taps[key] = Tap.combine(_Judged(key[1], function), *inputs, like=fields[key])
        if self.terminated is not None and DONE in fields:
            flags = [fields[DONE], fields[TERMINATED], taps[TERMINATED]]
            flags += [fields[TRUNCATED]] if TRUNCATED in fields else []
            taps[DONE] = Tap.combine(_done, chosen, *flags, like=fields[DONE])
        return taps

    def _choose(self, rows: Rows, ids: np.ndarray, rng: np.random.Generator) -> dict[str, Any]:
        (luck, places), goals = rng.random((2, len(ids))), rows.episode(ids)[1]
        if (steps := rows.slice_len) > 1:  # they share one goal, from the slice's last step on
            last = np.arange(len(ids)) // steps * steps + steps - 1
            luck, places, ids = luck[last], places[last], np.minimum(ids[last], goals)
        if self.strategy == "future":
            goals -= (places * ((goals - ids) // rows.streams + 1)).astype(np.int64) * rows.streams
        chosen = luck < self.fraction
        return {"ids": np.where(chosen, goals, -1), "chosen": chosen}
