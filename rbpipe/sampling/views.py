"""Fields that are computed from neighbouring rows when a batch is read."""

import functools
from typing import Any, ClassVar

import numpy as np
import torch

from rbpipe.arguments import MOST_AT_ONCE, Key, KeyLike, amount, as_key, count, spell
from rbpipe.sampling.taps import Fields, FlatBatch, Tap, View, short
from rbpipe.settings import Setting, Use

REWARD, TERMINATED, STEPS = ("next", "reward"), ("next", "terminated"), "steps_to_next_obs"
_steps = functools.partial(count, most=MOST_AT_ONCE)


@functools.lru_cache(maxsize=16)
def _powers(gamma: float, n: int, wide: bool, device: torch.device, axes: int) -> Any:
    """The weights of ``n`` rewards, before ``axes`` axes; and the discount after each of them."""
    powers = (gamma ** np.arange(n + 1)).astype(np.float64 if wide else np.float32)
    with torch.inference_mode(False):
        table = torch.from_numpy(powers).to(device)
        return table[:-1].reshape(-1, *[1] * axes), table[1:], bool(powers[-2])


class NStep(View):
    """Looks up to ``n`` steps ahead, stopping at the episode's end or the newest row.

    ``("next", "reward")`` becomes the discounted sum, and the other fields under ``"next"`` are
    those of the last step. ``steps_to_next_obs`` says how many steps that was, and the discount is
    ``gamma ** steps``, or 0 if the episode terminated. So the target is
    ``reward + discount * value(next observation)``.

    ``n`` and ``gamma`` can be set at any time, and hold from the next batch that is planned.

    Args:
        n: The most steps to sum.
        gamma: The discount of one step.
        discount_key: Where to put the discount.
    """

    _SETTINGS: ClassVar = {
        "n": Setting(_steps, Use.SHARDS),
        "gamma": Setting(functools.partial(amount, most=1), Use.SHARDS),
        "discount_key": Setting(lambda _, key: short(as_key(key)), Use.ROWS),
    }

    def __init__(self, n: int, gamma: float, *, discount_key: str = "discount") -> None:
        self.n, self.gamma, self.discount_key = n, gamma, discount_key

    def taps(self, fields: Fields) -> dict[Any, Tap]:
        reward, last = fields[REWARD], self.n - 1
        if TERMINATED not in fields:
            raise ValueError(
                f"NStep needs the field {spell(TERMINATED)}, to tell termination from truncation. "
                "Write it with every row."
            )
        fields.claim(self.discount_key, "Choose another with NStep(discount_key=...).")
        fields.claim(STEPS, "Store single steps: NStep sums them when a batch is read.")
        taps = {key: fields[key].shifted(last) for key in fields.under("next")}
        taps[REWARD] = Tap.stack([reward.shifted(step, pad="zero") for step in range(self.n)])
        return taps | dict.fromkeys((self.discount_key, STEPS), Tap.distance().shifted(last))

    def finish(self, batch: FlatBatch) -> None:
        rewards, terminated, went = batch[REWARD], batch[TERMINATED], batch[STEPS]
        dtype, axes = rewards.dtype, rewards.ndim - 2
        weights, discounts, all_count = _powers(
            self.gamma, rewards.shape[1], dtype is torch.float64, rewards.device, axes
        )
        # 0 times an infinite reward would be NaN.
        weighted = (
            rewards * weights if all_count else torch.where(weights > 0, rewards * weights, 0)
        )
        total = weighted.sum(1)
        narrower = dtype.is_floating_point and total.dtype is not dtype
        batch[REWARD] = total.to(dtype) if narrower else total
        went = went.view(-1, *[1] * axes)
        alike = (
            went if terminated.ndim == went.ndim else went.view(-1, *[1] * (terminated.ndim - 1))
        )
        batch[self.discount_key] = discounts.take(alike) * terminated.logical_not()
        batch[STEPS] = went + 1

    def check_written_back(self, batch: Any, keys: list[Key]) -> None:
        if batch.get(STEPS, None) is not None and any(key[0] == "next" for key in keys):
            raise ValueError(
                "In an NStep batch, the fields under 'next' belong to later rows. Change those of "
                "the single steps instead, which buffer[batch['index']] gives."
            )


class FrameStack(View):
    """Gives a field, and its twin under ``"next"``, an axis of the last ``n`` steps, oldest first.

    At an episode's start the first frame repeats, as in Gymnasium's ``FrameStackObservation``.

    Args:
        key: The field, which holds one frame a row.
        n: How many frames to stack.
    """

    _SETTINGS: ClassVar = {
        "key": Setting(lambda _, key: as_key(key), Use.ROWS),
        "n": Setting(_steps, Use.ROWS),
    }
    precedence = -1  # so that views which read other rows get those rows' stacks

    def __init__(self, key: KeyLike, n: int) -> None:
        self.key: Key = as_key(key)
        self.n = n

    def taps(self, fields: Fields) -> dict[Any, Tap]:
        frame, key = fields[self.key], as_key(fields.key(self.key))
        if (
            frame.axes
            or key[0] == "next"
            or key == REWARD[1:]
            or not frame.field
            or frame.field.text
        ):
            raise ValueError(
                f"FrameStack cannot stack {spell(key)}. Name each numeric observation once; its "
                "twin under 'next' is stacked with it."
            )
        frames = [frame.shifted(-back) for back in reversed(range(self.n))]
        taps = {key: Tap.stack(frames)}
        if (twin := ("next", *key)) in fields:
            newest = fields[twin]
            if not newest.field or newest.field.describe() != frame.field.describe():
                raise ValueError(
                    f"FrameStack needs {spell(key)} to have the same type and shape as its twin "
                    "under 'next'."
                )
            taps[twin] = Tap.stack([*frames[1:], newest])
        return taps
