"""Fields that are computed from neighbouring rows when a batch is read."""

import functools
from typing import Any, ClassVar

from rbpipe.arguments import MOST_AT_ONCE, Key, KeyLike, amount, as_key, count
from rbpipe.settings import Settable, Setting, Use

_steps = functools.partial(count, most=MOST_AT_ONCE)


def _name(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {value!r}.")
    return value


class View(Settable):
    """``NStep`` or ``FrameStack``."""

    def __repr__(self) -> str:
        values = (repr(getattr(self, name)) for name in self._SETTINGS)
        return f"{type(self).__name__}({', '.join(values)})"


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
        "discount_key": Setting(_name, Use.ROWS),
    }

    def __init__(self, n: int, gamma: float, *, discount_key: str = "discount") -> None:
        self.n, self.gamma, self.discount_key = n, gamma, discount_key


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

    def __init__(self, key: KeyLike, n: int) -> None:
        self.key: Key = as_key(key)
        self.n = n
