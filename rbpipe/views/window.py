"""Chunks of actions, and histories of observations."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from rbpipe.views.taps import Tap
from rbpipe.views.view import Fields, View

_MOST_OFFSETS = 65_536


def _range(stop: int, start: int = 0, step: int = 1) -> range:
    return range(start, stop, step)


def _checked(key: Any, offsets: Any) -> tuple[int, ...]:
    try:
        offsets = _range(**offsets) if isinstance(offsets, Mapping) else offsets
        fits = 0 < len(offsets) <= _MOST_OFFSETS
        steps = tuple(map(operator.index, offsets)) if fits else ()
    except (TypeError, ValueError, OverflowError):
        steps = ()
    if not steps or max(map(abs, steps)) > _MOST_OFFSETS:
        raise ValueError(
            f"The offsets of {key!r} must be 1 to {_MOST_OFFSETS:,} whole numbers of steps, none "
            f"further off than that, such as [-1, 0] or range(16). They are {offsets!r:.80}."
        )
    return steps


def _pairs(offsets: Any) -> tuple[tuple[Any, tuple[int, ...]], ...]:
    if not isinstance(offsets, Mapping | tuple) or not offsets:
        raise ValueError(f"Window needs offsets by key, as {{'action': [0, 1]}}, not {offsets!r}.")
    return tuple((key, _checked(key, steps)) for key, steps in dict(offsets).items())


class Window(View):
    """Gives fields an axis of the steps at some offsets from the batch's row.

    Beside each goes ``<name>_is_pad``, which is true where the offset left the episode.

    Example:
        >>> from rbpipe import LazyTensorStorage, ReplayBuffer, Window
        >>> view = Window({"action": range(3)})
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(100), views=view)
        >>> slots = buffer.extend({"action": [5, 6, 7], "episode": [0, 0, 0]})
        >>> batch = buffer.read([0, 1])
        >>> batch["action"].tolist(), batch["action_is_pad"].tolist()
        ([[5, 6, 7], [6, 7, 7]], [[False, False, False], [False, False, True]])

    Args:
        offsets: For each field or nested node, its offsets: ``{"action": range(16)}``. In a
            config, a range is ``{start: 0, stop: 16}``.
        pad: Beyond the episode, repeat its first or last step (``"edge"``), or give ``"zero"``.
        skip_last: Never draw an episode's last so many rows.
    """

    precedence = 20  # it can read what any other built-in view adds

    def __init__(
        self,
        offsets: Mapping[Any, Sequence[int] | Mapping[str, int]],
        *,
        pad: Literal["edge", "zero"] = "edge",
        skip_last: int = 0,
    ) -> None:
        if pad not in ("edge", "zero"):
            raise ValueError(f"pad is 'edge' or 'zero', not {pad!r}.")
        self.offsets: Any = offsets
        self.pad, self.skip_last = pad, skip_last

    def __setattr__(self, name: str, value: Any) -> None:
        """The offsets are kept as pairs, since a change inside a dict would go unnoticed."""
        super().__setattr__(name, _pairs(value) if name == "offsets" else value)

    def taps(self, fields: Fields) -> dict[Any, Tap]:
        """The windows that replace the fields, and their padding masks."""
        taps: dict[Any, Tap] = {}
        for name, steps in self.offsets:
            node = fields.find(name)
            for key in fields.under(node):
                if key in taps:
                    raise ValueError(f"Window has two lists of offsets for {key}. Keep one.")
                taps[key] = Tap.stack(fields[key].shifted(step, self.pad) for step in steps)
            mask = (*node[:-1], f"{node[-1]}_is_pad")
            fields.claim(mask, "Rename yours, and give each field one Window.")
            taps[mask] = Tap.stack([Tap.padding(step) for step in steps])
        return taps
