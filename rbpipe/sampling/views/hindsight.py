"""Hindsight experience replay: what was achieved later becomes what was desired."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from rbpipe.sampling.rows import Rows
from rbpipe.sampling.taps import Tap
from rbpipe.sampling.view import Fields, View

REWARD, TERMINATED = ("next", "reward"), ("next", "terminated")
TRUNCATED, DONE = ("next", "truncated"), ("next", "done")


def _where(chosen: torch.Tensor, new: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    return torch.where(chosen.view(-1, *[1] * (old.ndim - 1)), new.to(old.dtype), old)


def _done(done: Any, was_terminated: Any, terminated: Any, truncated: Any = None) -> torch.Tensor:
    """The episode may have ended for a reason that the new goal does not change."""
    otherwise = done.bool() & ~was_terminated.bool().view(done.shape)
    if truncated is not None:
        otherwise |= truncated.bool().view(done.shape)
    return (otherwise | terminated.bool().view(done.shape)).to(done.dtype)


@dataclass(frozen=True)
class _Judged:
    """A field as the user's function gives it, in the rows that have a new goal."""

    name: str
    function: Callable[..., Any]

    def __call__(self, chosen: Any, achieved: Any, goals: Any, old: torch.Tensor) -> torch.Tensor:
        new = torch.as_tensor(self.function(achieved, goals), device=old.device)
        if new.shape != old.shape and not (new.numel() == len(old) == old.numel() and new.ndim):
            raise ValueError(
                f"Hindsight's {self.name} returned shape {list(new.shape)} for {len(old)} rows, "
                f"and the field has {list(old.shape)}. Give one value for each row: reduce over "
                "the goal's own axes only, as with dim=-1."
            )
        if not old.is_floating_point() and (new.to(old.dtype) != new).any():
            raise ValueError(
                f"Hindsight's {self.name} returned values that its {old.dtype} field cannot hold. "
                "Store that field as floats, with dtypes=."
            )
        return _where(chosen, new.reshape(old.shape), old)


class Hindsight(View):
    """For a fraction of the rows, the desired goal becomes one that the episode achieved later.

    Args:
        reward: Gives the new rewards from ``(achieved, desired)``, as tensors for many rows.
        achieved: The field of the achieved goal. It is read under ``"next"``.
        desired: The field of the desired goal. Its twin under ``"next"`` changes with it.
        fraction: The probability that a row gets a new goal.
        strategy: ``"future"`` for a step from this one to the episode's end, or ``"final"``.
        terminated: Like ``reward``, for that flag. Without it, the flags stay as they are.
    """

    precedence = -4  # the other views see the episode as if it had had the new goal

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
        self._check()
        path = (self.achieved,) if isinstance(self.achieved, str) else self.achieved
        achieved, desired = fields["next", *path], fields.key(self.desired)
        if not (fields[desired].is_stored and achieved.shape == fields[desired].shape):
            raise ValueError(
                "Hindsight needs an achieved and a desired goal of one shape, which no other view "
                f"has changed. They have the shapes {achieved.shape} and {fields[desired].shape}."
            )
        chosen = Tap.computed(self._choose, "chosen").fixed()
        goal = achieved.at(self._choose, "ids").fixed()
        twins = [key for key in (desired, ("next", *desired)) if key in fields]
        taps = {
            key: Tap.combine(_where, chosen, goal, fields[key], like=fields[key]) for key in twins
        }
        for key, function in ((REWARD, self.reward), (TERMINATED, self.terminated)):
            if function is not None:
                inputs = chosen, achieved, goal, fields[key]
                taps[key] = Tap.combine(_Judged(key[1], function), *inputs, like=fields[key])
        if self.terminated is not None and DONE in fields:
            flags = [fields[DONE], fields[TERMINATED], taps[TERMINATED]]
            flags += [fields[TRUNCATED]] if TRUNCATED in fields else []
            done = Tap.combine(_done, *flags, like=fields[DONE])
            taps[DONE] = Tap.combine(_where, chosen, done, fields[DONE], like=done)
        return taps

    def _choose(self, rows: Rows, ids: np.ndarray, rng: np.random.Generator) -> dict[str, Any]:
        """The steps of a slice share one goal, from its last step on."""
        steps, goals = rows.slice_len, rows.episode(ids)[1]
        luck, places = rng.random((2, len(ids) // steps)).repeat(steps, axis=1)
        if self.strategy == "future":
            starts = np.minimum(ids[steps - 1 :: steps].repeat(steps), goals)
            choices = (goals - starts) // rows.streams + 1
            goals = starts + (places * choices).astype(np.int64) * rows.streams
        return {"ids": goals, "chosen": luck < self.fraction}
