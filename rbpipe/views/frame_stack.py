"""The last few observations, as one."""

import functools
from typing import Any, ClassVar

from rbpipe.arguments import MOST_AT_ONCE, Key, KeyLike, as_key, count, spell
from rbpipe.settings import Setting, Use
from rbpipe.views.taps import Tap
from rbpipe.views.view import Fields, View


class FrameStack(View):
    """Gives a field, and its twin under ``"next"``, an axis of the last ``n`` steps, oldest first.

    At an episode's start the first frame repeats, as in Gymnasium's ``FrameStackObservation``.

    Example:
        >>> from rbpipe import FrameStack, LazyTensorStorage, ReplayBuffer
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(100), views=FrameStack("frame", 3))
        >>> slots = buffer.extend({"frame": [1, 2, 3, 4], "episode": [0, 0, 0, 1]})
        >>> buffer.read([0, 1, 2, 3])["frame"].tolist()
        [[1, 1, 1], [1, 1, 2], [1, 2, 3], [4, 4, 4]]

    Args:
        key: The field, which holds one frame a row.
        n: How many frames to stack.
    """

    _SETTINGS: ClassVar = {
        "key": Setting(lambda _, key: as_key(key), Use.ROWS),
        "n": Setting(functools.partial(count, most=MOST_AT_ONCE), Use.ROWS),
    }
    precedence = -20  # so that views which read other rows get those rows' stacks

    def __init__(self, key: KeyLike, n: int) -> None:
        self.key: Key = as_key(key)
        self.n = n

    def taps(self, fields: Fields) -> dict[Any, Tap]:
        """The stacks that replace the field and its twin."""
        frame, key = fields[self.key], fields.find(self.key)
        if frame.step_axes or frame.dtype is None or key[0] == "next" or key == ("reward",):
            raise ValueError(
                f"FrameStack cannot stack {spell(key)}. Name each numeric observation once; its "
                "twin under 'next' is stacked with it."
            )
        frames = [frame.shifted(-back) for back in reversed(range(self.n))]
        taps = {key: Tap.stack(frames)}
        if (twin := ("next", *key)) in fields:
            newest = fields[twin]
            if (newest.dtype, newest.shape) != (frame.dtype, frame.shape):
                raise ValueError(
                    f"FrameStack needs {spell(key)} to have the same type and shape as its twin "
                    "under 'next'."
                )
            taps[twin] = Tap.stack([*frames[1:], newest])
        return taps
