"""Rewards summed over several steps."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from rbpipe.arguments import MOST_AT_ONCE, KeyLike, amount, as_key, count, optional_key, spell
from rbpipe.rows.episodes import END_FLAGS
from rbpipe.settings import Setting, Use
from rbpipe.views.taps import Tap
from rbpipe.views.view import Fields, View

REWARD, TERMINATED, STEPS = ("next", "reward"), ("next", "terminated"), "steps_to_next_obs"
_FLAGS = ("terminated_key", "truncated_key", "done_key")


def _short_key(name: str, key: KeyLike) -> Any:
    path = as_key(key)
    return path[0] if len(path) == 1 else path


def _keys(name: str, keys: Any) -> Any:
    is_one = keys and isinstance(keys, str | tuple) and isinstance(keys[0], str)
    return None if keys is None else tuple(map(as_key, [keys] if is_one else keys))


def _powers(gamma: float, n: int, dtype: torch.dtype | None) -> np.ndarray:
    return (gamma ** np.arange(n + 1)).astype(np.float64 if dtype is torch.float64 else np.float32)


@functools.lru_cache(maxsize=16)
def _weights(gamma: float, n: int, dtype: torch.dtype, device: torch.device, axes: int) -> Any:
    """Those of ``n`` rewards, before so many axes; and whether none of them is 0."""
    powers = _powers(gamma, n, dtype)[:-1].reshape(-1, *[1] * axes)
    with torch.inference_mode(False):
        return torch.from_numpy(powers).to(device), bool(powers.all())


@dataclass(frozen=True)
class _DiscountedSum:
    gamma: float

    def __call__(self, rewards: torch.Tensor, flags: torch.Tensor | None = None) -> torch.Tensor:
        """Over the second axis, up to the first step that has its flag set."""
        dtype, shape = rewards.dtype, rewards.shape
        weights, all_count = _weights(self.gamma, shape[1], dtype, rewards.device, len(shape) - 2)
        if flags is not None:
            ended = (flags != 0).reshape(*shape[:2], -1).cumsum(1)[:, :-1, :, None] > 0
            rewards.view(*shape[:2], ended.shape[2], -1)[:, 1:].masked_fill_(ended, 0)
        weighted = rewards * weights
        if not all_count:  # 0 times an infinite reward would be NaN
            weighted = torch.where(weights > 0, weighted, 0)
        total = weighted.sum(1)
        return total.to(dtype) if total.dtype is not dtype and dtype.is_floating_point else total


def _unless_terminated(discounts: torch.Tensor, terminated: torch.Tensor) -> torch.Tensor:
    is_bool = terminated.dtype is torch.bool
    return discounts.masked_fill_(terminated if is_bool else terminated != 0, 0)


def _not_by_time(done: torch.Tensor, truncated: torch.Tensor) -> torch.Tensor:
    return done.masked_fill_(truncated.view(done.shape) != 0, 0)


def _at_any_step(flags: torch.Tensor) -> torch.Tensor:
    return (flags != 0).any(1).to(flags.dtype)


def _either(done: torch.Tensor, terminated: torch.Tensor) -> torch.Tensor:
    return done.masked_fill_(terminated != 0, 1)


class NStep(View):
    """Looks up to ``n`` steps ahead, stopping at the episode's end or the newest row.

    ``("next", "reward")`` becomes the discounted sum, and the other fields under ``"next"`` are
    those of the last step. ``steps_to_next_obs`` says how many steps that was, and the discount is
    ``gamma ** steps``, or 0 if the episode terminated. So the target is
    ``reward + discount * value(next observation)``.

    ``n`` and ``gamma`` can be set at any time, and hold from the next batch that is planned.

    Example:
        >>> from rbpipe import LazyTensorStorage, NStep, ReplayBuffer
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(100), views=NStep(2, gamma=0.5))
        >>> outcome = {"reward": [1.0, 1.0, 1.0], "terminated": [False, False, True]}
        >>> slots = buffer.extend({"next": outcome})
        >>> batch = buffer.read([0, 1, 2])
        >>> batch["next", "reward"].tolist(), batch["discount"].tolist()
        ([1.5, 1.5, 1.0], [0.25, 0.0, 0.0])

    Args:
        n: The most steps to sum.
        gamma: The discount of one step.
        discount_key: Where to put the discount.
        reward_key: The reward, if it is not ``("next", "reward")``.
        terminated_key: The flag for termination, if it is not ``("next", "terminated")``.
        truncated_key: A flag for time limits. Like the other two, it also ends the episode.
        done_key: A flag for both. Beside ``truncated_key``, it can stand in for ``terminated_key``.
        next_keys: A list of more fields and nodes to take from the last step. The flags always
            are, and so is ``"next"``; or, if the reward is not under that, whatever has a name that
            begins with ``next``.
    """

    _SETTINGS: ClassVar = {
        "n": Setting(functools.partial(count, most=MOST_AT_ONCE)),
        "gamma": Setting(functools.partial(amount, most=1)),
        "discount_key": Setting(_short_key, Use.ROWS),
        **dict.fromkeys(("reward_key", *_FLAGS), Setting(optional_key, Use.ROWS)),
        "next_keys": Setting(_keys, Use.ROWS),
    }
    reward_key: Any = None
    terminated_key: Any = None
    truncated_key: Any = None
    done_key: Any = None
    next_keys: Any = None

    def __init__(
        self,
        n: int,
        gamma: float,
        *,
        discount_key: KeyLike = "discount",
        reward_key: KeyLike | None = None,
        terminated_key: KeyLike | None = None,
        truncated_key: KeyLike | None = None,
        done_key: KeyLike | None = None,
        next_keys: str | Sequence[KeyLike] | None = None,
    ) -> None:
        self.n, self.gamma, self.discount_key = n, gamma, discount_key
        self.reward_key, self.next_keys = reward_key, next_keys
        self.terminated_key, self.truncated_key = terminated_key, truncated_key
        self.done_key = done_key

    @property
    def end_keys(self) -> Sequence[Any]:  # type: ignore[override]
        """The flags that were named, each of which ends an episode."""
        return [key for name in _FLAGS if (key := getattr(self, name))]

    def taps(self, fields: Fields) -> dict[Any, Tap]:
        """The summed reward, the last step's fields, the discount and the number of steps."""
        reward_key, last = fields.find(self.reward_key or REWARD), self.n - 1
        reward, (flag_key, flag) = fields[reward_key], self._termination(fields)
        if reward.shape is None or flag.shape is None or reward.dtype is None:
            raise ValueError("NStep needs a reward and a flag that are numbers of a known shape.")
        fields.claim(self.discount_key, "Choose another with NStep(discount_key=...).")
        fields.claim(STEPS, "Store single steps: NStep sums them when a batch is read.")
        taps = {key: fields[key].shifted(last) for key in self._of_last_step(fields, reward_key)}
        summed, terminated = [self._over_steps(reward)], flag.shifted(last)
        parts = [fields[key] for key in ([flag_key] if flag_key else self.end_keys)]
        if math.prod(flag.shape) > 1 or not all(part.is_unchanged for part in parts):
            # An agent's own end, or one that a view has moved, may come before the last step.
            flags = self._over_steps(flag)
            terminated = Tap.combine(_at_any_step, flags, like=flag)
            own = math.prod(flag.shape) in (1, *np.cumprod(reward.shape).tolist())
            summed += [flags] * own
            taps |= self._flags_after(taps, flag_key, terminated) if flag_key else {}
        powers = _powers(self.gamma, self.n, reward.dtype)[1:].reshape(-1, *[1] * len(flag.shape))
        discounts = Tap.by_distance(last, np.broadcast_to(powers, (self.n, *flag.shape)))
        like = reward if reward.dtype.is_floating_point else None
        return taps | {
            reward_key: Tap.combine(_DiscountedSum(self.gamma), *summed, like=like),
            self.discount_key: Tap.combine(_unless_terminated, discounts, terminated),
            STEPS: Tap.by_distance(
                last, np.arange(1, self.n + 1).reshape(-1, *[1] * len(reward.shape))
            ),
        }

    def _over_steps(self, tap: Tap) -> Tap:
        return Tap.stack([tap.shifted(step, pad="zero") for step in range(self.n)])

    def _termination(self, fields: Fields) -> tuple[Any, Tap]:
        """The flag's key, unless it is made of two others, and its tap."""
        if self.terminated_key is None and self.done_key and self.truncated_key:
            done, truncated = fields[self.done_key], fields[self.truncated_key]
            if math.prod(done.shape or ()) != math.prod(truncated.shape or ()):
                raise ValueError("NStep needs done_key and truncated_key to be of one size.")
            return None, Tap.combine(_not_by_time, done, truncated, like=done)
        if self.terminated_key is None and TERMINATED not in fields:
            raise ValueError(
                f"NStep needs the field {spell(TERMINATED)}, to tell termination from truncation. "
                "Write it with every row, or name your own with terminated_key=, or with both "
                "done_key= and truncated_key=."
            )
        key = fields.find(self.terminated_key or TERMINATED)
        return key, fields[key]

    def _of_last_step(self, fields: Fields, reward_key: Any) -> list[Any]:
        named = ["next"] if reward_key[0] == "next" else [k for k in fields if k[0][:4] == "next"]
        if not named and self.next_keys is None:
            raise ValueError(
                "NStep finds no field whose name begins with 'next'. Name the next observation "
                "with next_keys=[...], or pass [] if the rows have none."
            )
        flags = list(map(fields.find, self.end_keys))
        beside = [(*key[:-1], name) for key in (reward_key, *flags) for name in END_FLAGS]
        flags += [key for key in (*beside, TERMINATED) if key in fields]
        return [k for node in (*named, *(self.next_keys or ()), *flags) for k in fields.under(node)]

    def _flags_after(self, taps: dict[Any, Tap], key: Any, terminated: Tap) -> dict[Any, Tap]:
        done_key = (*key[:-1], "done")
        if done_key not in taps or taps[done_key].shape != terminated.shape:
            return {key: terminated}
        done = Tap.combine(_either, taps[done_key], terminated, like=taps[done_key])
        return {key: terminated, done_key: done}
