"""Fields that are computed from neighbouring rows when a batch is read."""

from rbpipe.arguments import KeyLike, amount, as_key, count


class View:
    """``NStep`` or ``FrameStack``."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, vars(self).values()))})"


class NStep(View):
    """Looks up to ``n`` steps ahead, stopping at the episode's end or the newest row.

    ``("next", "reward")`` becomes the discounted sum, and the other fields under ``"next"`` are
    those of the last step. ``steps_to_next_obs`` says how many steps that was, and the discount is
    ``gamma ** steps``, or 0 if the episode terminated. So the target is
    ``reward + discount * value(next observation)``.

    Args:
        n: The most steps to sum.
        gamma: The discount of one step.
        discount_key: Where to put the discount.
    """

    def __init__(self, n: int, gamma: float, *, discount_key: str = "discount") -> None:
        self.n = count("n", n)
        self.gamma = amount("gamma", gamma, most=1)
        self.discount_key = discount_key


class FrameStack(View):
    """Gives a field, and its twin under ``"next"``, an axis of the last ``n`` steps, oldest first.

    At an episode's start the first frame repeats, as in Gymnasium's ``FrameStackObservation``.

    Args:
        key: The field, which holds one frame a row.
        n: How many frames to stack.
    """

    def __init__(self, key: KeyLike, n: int) -> None:
        self.key = as_key(key)
        self.n = count("n", n)
