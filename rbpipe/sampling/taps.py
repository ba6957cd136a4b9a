"""What a view is made of: for each field of a batch, a *tap* that says which rows it reads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch

from rbpipe.arguments import MOST_AT_ONCE, Key, spell
from rbpipe.schema import Field, Shape

# Called as (rows, ids, rng) when a batch is planned. It returns an array with one value for each
# id, or a dict of such arrays.
RowFunction: TypeAlias = Callable[[Any, np.ndarray, np.random.Generator], Any]
# Called as (values, steps_left) with the rows of whole episodes, one episode after the other.
EpisodeFunction: TypeAlias = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Shift(NamedTuple):
    steps: int
    zero: bool  # beyond the episode, zeros in place of its first or last row


@dataclass(frozen=True)
class Computed:
    function: RowFunction
    name: str | None  # in the dict that it returns


@dataclass(frozen=True)
class OverEpisodes:
    function: EpisodeFunction
    key: Key


@dataclass(frozen=True, eq=False)
class Reach:
    """A value for each count of steps that a path's last shift can really go."""

    values: np.ndarray | None  # None stands for whether it fell short


Path: TypeAlias = tuple[Shift | Computed, ...]
_FELL_SHORT = Reach(None)


class Frame(NamedTuple):
    """One value for each row of a batch: ``source`` at the row that ``path`` leads to."""

    source: Key | Computed | OverEpisodes | Reach
    path: Path = ()
    fixed: bool = False


def _shift(steps: Any, zero: bool = False) -> Shift:
    if not isinstance(steps, int | np.integer) or abs(int(steps)) > MOST_AT_ONCE:
        raise ValueError(f"An offset is a whole number up to {MOST_AT_ONCE:,}, not {steps!r}.")
    return Shift(int(steps), zero)


def _zeroed(values: torch.Tensor, is_pad: torch.Tensor) -> torch.Tensor:
    return values.masked_fill(is_pad.view(-1, *[1] * (values.ndim - 1)), 0)


@dataclass(frozen=True)
class Tap:
    """The values of one field of a batch. Start from those that ``View.taps`` is given.

    Taps are made by the methods below, and never changed.
    """

    frames: tuple[Frame, ...] = ()
    like: Field | None = None  # the type and shape of a frame's value, if they are known
    axes: Shape = ()  # that stacking has added
    function: Callable[..., torch.Tensor] | None = None  # of the inputs, in place of frames
    inputs: tuple["Tap", ...] = ()

    @property
    def dtype(self) -> torch.dtype | None:
        """None for strings, and where only a function's result will show it."""
        return None if self.like is None or self.like.text else self.like.dtype

    @property
    def shape(self) -> Shape | None:
        """Of one row's value. None where only a function's result will show it."""
        return None if self.like is None else self.axes + self.like.shape

    @property
    def is_stored(self) -> bool:
        """Whether it is a field just as it was written."""
        if len(self.frames) != 1 or self.axes:
            return False
        return isinstance(self.frames[0].source, tuple) and self.frames[0][1:] == ((), False)

    def shifted(self, steps: int, pad: Literal["edge", "zero"] = "edge") -> "Tap":
        """What the row that many steps later would show; earlier, if negative.

        Beyond the episode or the newest row, that is the nearest row's value, or zeros.
        """
        if pad not in ("edge", "zero"):
            raise ValueError(f"pad is 'edge' or 'zero', not {pad!r}.")
        shift = _shift(steps, pad == "zero")
        if shift.zero:
            _refuse_strings(self, "have no zero to pad with")
            if self.function is not None or any(frame.fixed for frame in self.frames):
                return Tap.combine(_zeroed, self.shifted(steps), Tap.is_pad(steps), like=self)
        return _via(self, shift) if steps else self

    def at(self, pick: RowFunction, name: str | None = None) -> "Tap":
        """What the rows would show whose ids ``pick(rows, ids, rng)`` returns.

        If it returns a dict, ``name`` says which entry has them.
        """
        return _via(self, Computed(pick, name))

    def fixed(self) -> "Tap":
        """The same values, which stay those of the batch's row when a later view shifts them."""
        return _mapped(self, lambda frame: frame._replace(fixed=True))

    def over_episodes(self, function: EpisodeFunction) -> "Tap":
        """What ``function(values, steps_left)`` makes of this stored field over whole episodes.

        Both arrays have a line for each row, one episode after the other, and so must the result.
        It is kept until the episode or the field changes.
        """
        _refuse_strings(self, "over_episodes cannot take")
        if not self.is_stored or self.like is None:
            raise ValueError("over_episodes reads a field as it is stored, and a view changed it.")
        return Tap((Frame(OverEpisodes(function, self.like.key)),))

    @classmethod
    def computed(cls, function: RowFunction, name: str | None = None) -> "Tap":
        """The array that ``function(rows, ids, rng)`` returns, or that entry of its dict."""
        return cls((Frame(Computed(function, name)),))

    @classmethod
    def is_pad(cls, steps: int) -> "Tap":
        """Whether a shift by that many steps leaves the episode."""
        return cls((Frame(_FELL_SHORT, (_shift(steps),)),), Field((), torch.bool, ()))

    @classmethod
    def reach(cls, steps: int, values: np.ndarray) -> "Tap":
        """``values[k]``, where a shift by ``steps`` can go ``k`` steps within the episode."""
        shift, values = _shift(steps), np.array(values)
        if values.shape[:1] != (abs(steps) + 1,):
            raise ValueError(f"Tap.reach needs a value for each count from 0 to {abs(steps)}.")
        like = Field((), torch.from_numpy(values).dtype, values.shape[1:])
        return cls((Frame(Reach(values), (shift,)),), like)

    @classmethod
    def combine(
        cls, function: Callable[..., torch.Tensor], *inputs: "Tap", like: "Tap | None" = None
    ) -> "Tap":
        """``function(*tensors)``, once the inputs are gathered. It may change them in place.

        Each has the rows along its first axis, and so must the result. Its type and shape are
        those of ``like``, if that is given; some views need to know them.
        """
        if not inputs:
            raise ValueError("Tap.combine needs at least one tap for its function.")
        for tap in inputs:
            _refuse_strings(tap, "cannot be combined")
        known = None
        if like is not None and like.dtype is not None and like.shape is not None:
            known = Field((), like.dtype, like.shape)
        return cls(like=known, function=function, inputs=inputs)

    @classmethod
    def stack(cls, taps: Sequence["Tap"]) -> "Tap":
        """The taps along a new first axis."""
        if not taps or any(_kind(tap) != _kind(taps[0]) for tap in taps):
            raise ValueError("Tap.stack needs one or more taps, all of one type and shape.")
        if sum(len(tap.frames) for tap in taps) > MOST_AT_ONCE:
            raise ValueError(f"A field may read {MOST_AT_ONCE:,} rows for each. Stack fewer.")
        frames = tuple(frame for tap in taps for frame in tap.frames)
        inputs = tuple(map(cls.stack, zip(*(tap.inputs for tap in taps), strict=True)))
        return replace(taps[0], frames=frames, inputs=inputs, axes=(len(taps), *taps[0].axes))


def _refuse_strings(tap: Tap, reason: str) -> None:
    if tap.like is not None and tap.like.text:
        raise ValueError(f"{spell(tap.like.key)} holds strings, which {reason}.")


def _kind(tap: Tap) -> Any:
    source = tap.function or tap.frames[0].source
    like = tap.like and (tap.like.dtype, tap.like.shape, tap.like.text)
    return tap.axes, like, len(tap.inputs), None if isinstance(source, tuple) else source


def _mapped(tap: Tap, change: Callable[[Frame], Frame]) -> Tap:
    inputs = tuple(_mapped(each, change) for each in tap.inputs)
    return Tap(tuple(map(change, tap.frames)), tap.like, tap.axes, tap.function, inputs)


def _via(tap: Tap, hop: Shift | Computed) -> Tap:
    return _mapped(tap, lambda own: own if own.fixed else Frame(own.source, (hop, *own.path)))


def history(tap: Tap) -> int:
    """How many rows before a batch's own it can read."""
    backwards = [
        -sum(min(hop.steps, 0) for hop in frame.path if isinstance(hop, Shift))
        for frame in tap.frames
    ]
    return max(*backwards, *map(history, tap.inputs), 0)
