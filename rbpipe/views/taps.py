"""What a view is made of: for each field of a batch, a *tap* that says which rows it reads."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import torch

from rbpipe.arguments import MOST_AT_ONCE, Key, spell
from rbpipe.rows.ragged import JAGGED
from rbpipe.rows.schema import Field, Shape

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
    otherwise: "Frame | None" = None  # read in place of zeros


def _shift(steps: Any, zero: bool = False) -> Shift:
    if not isinstance(steps, int | np.integer) or abs(int(steps)) > MOST_AT_ONCE:
        raise ValueError(f"An offset is a whole number up to {MOST_AT_ONCE:,}, not {steps!r}.")
    return Shift(int(steps), zero)


def _zeroed(values: torch.Tensor, is_pad: torch.Tensor) -> torch.Tensor:
    return values.masked_fill(is_pad.view(-1, *[1] * (values.ndim - 1)), 0)


def _stacked(*values: torch.Tensor) -> torch.Tensor:
    return torch.stack(values, dim=1)


def _kept(values: torch.Tensor, is_row: torch.Tensor) -> torch.Tensor:
    return _zeroed(values, ~is_row)


@dataclass(frozen=True)
class Tap:
    """The values of one field of a batch. Start from those that ``View.taps`` is given.

    Taps are made by the methods below, and never changed. Their fields are for rbpipe alone.

    Example:
        >>> from rbpipe import LazyTensorStorage, ReplayBuffer, Tap, View
        >>> class Velocity(View):
        ...     def taps(self, fields):
        ...         now, before = fields["x"], fields["x"].shifted(-1)
        ...         return {"velocity": Tap.combine(lambda a, b: a - b, now, before)}
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(100), views=Velocity())
        >>> slots = buffer.extend({"x": [1, 4, 9], "episode": [0, 0, 0]})
        >>> buffer.read([0, 1, 2])["velocity"].tolist()
        [0, 3, 5]
    """

    frames: tuple[Frame, ...] = ()
    like: Field | None = None  # the type and shape of a frame's value, if they are known
    axes: Shape = ()  # that stacking has added
    function: Callable[..., torch.Tensor] | None = None  # of the inputs, in place of frames
    inputs: tuple["Tap", ...] = ()
    inner_axes: int = 0  # of steps, in what the function returns

    @property
    def dtype(self) -> torch.dtype | None:
        """None for strings, and where only a function's result will show it."""
        return None if self.like is None or self.like.text else self.like.dtype

    @property
    def shape(self) -> Shape | None:
        """Of one row's value. None where only a function's result will show it."""
        return None if self.like is None else self.axes + self.like.shape

    @property
    def step_axes(self) -> int:
        """How many of the first axes of its shape were added by stacking."""
        return len(self.axes) + self.inner_axes

    @property
    def is_unchanged(self) -> bool:
        """Whether it is a field just as it was written."""
        if len(self.frames) != 1 or self.axes:
            return False
        return isinstance(self.frames[0].source, tuple) and self.frames[0] == Frame(
            self.frames[0].source
        )

    def shifted(self, steps: int, pad: Literal["edge", "zero"] = "edge") -> "Tap":
        """What the row that many steps later would show; earlier, if negative.

        Beyond the episode or the newest row, that is the nearest row's value, or zeros.
        """
        if pad not in ("edge", "zero"):
            raise ValueError(f"pad is 'edge' or 'zero', not {pad!r}.")
        shift = _shift(steps, pad == "zero")
        if shift.zero:
            _refuse_strings(self, "have no zero to pad with")
            if self.function is not None or any(f.fixed or f.otherwise for f in self.frames):
                return Tap.combine(_zeroed, self.shifted(steps), Tap.padding(steps), like=self)
        return _via(self, shift) if steps else self

    def at(self, function: RowFunction, name: str | None = None) -> "Tap":
        """What the rows would show whose ids ``function(rows, ids, rng)`` returns.

        If it returns a dict, ``name`` says which entry has them. The id -1 reads zeros.
        """
        hop = Computed(function, name)
        if self.function is not None or any(frame.otherwise for frame in self.frames):
            return Tap.combine(_kept, _via(self, hop), _via(_TRUE, hop), like=self)
        return _via(self, hop)

    def or_else(self, other: "Tap") -> "Tap":
        """``other``'s value where this tap would read zeros. Both must read stored fields."""
        frames = *self.frames, *other.frames
        is_simple = all(isinstance(f.source, tuple) and not f.otherwise for f in frames)
        if _kind(self) != _kind(other) or self.inputs or not is_simple:
            raise ValueError("or_else needs two taps of stored fields, of one type and shape.")
        pairs = zip(self.frames, other.frames, strict=True)
        return replace(self, frames=tuple(own._replace(otherwise=its) for own, its in pairs))

    def jagged(self) -> "Tap":
        """The same ragged field as a jagged nested tensor, in place of padding and a mask."""
        if self.like is None or not self.like.ragged:
            name = spell(self.like.key) if self.like else "A computed field"
            raise ValueError(f"{name} is not ragged. Name it in the storage's ragged= too.")
        return replace(self, like=replace(self.like, ragged=JAGGED))

    def fixed(self) -> "Tap":
        """The same values, which stay those of the batch's row when a later view shifts them."""
        return _mapped(self, lambda frame: frame._replace(fixed=True))

    def over_episodes(self, function: EpisodeFunction) -> "Tap":
        """What ``function(values, steps_left)`` makes of this stored field over whole episodes.

        Both arrays have a line for each row, one episode after the other, and so must the result.
        It is kept until the episode or the field changes.
        """
        _refuse_strings(self, "over_episodes cannot take")
        if not self.is_unchanged or self.like is None:
            raise ValueError("over_episodes reads a field as it is stored, and a view changed it.")
        return Tap((Frame(OverEpisodes(function, self.like.key)),))

    @classmethod
    def computed(cls, function: RowFunction, name: str | None = None) -> "Tap":
        """The array that ``function(rows, ids, rng)`` returns, or that entry of its dict."""
        return cls((Frame(Computed(function, name)),))

    @classmethod
    def padding(cls, steps: int) -> "Tap":
        """Whether a shift by that many steps leaves the episode."""
        return cls((Frame(_FELL_SHORT, (_shift(steps),)),), Field((), torch.bool, ()))

    @classmethod
    def by_distance(cls, steps: int, values: np.ndarray) -> "Tap":
        """``values[k]``, where a shift by ``steps`` can go ``k`` steps within the episode."""
        shift, values = _shift(steps), np.array(values)
        if values.shape[:1] != (abs(steps) + 1,):
            raise ValueError(
                f"Tap.by_distance needs a value for each count from 0 to {abs(steps)}."
            )
        like = Field((), torch.from_numpy(values).dtype, values.shape[1:])
        return cls((Frame(Reach(values), (shift,)),), like)

    @classmethod
    def combine(
        cls, function: Callable[..., torch.Tensor], *taps: "Tap", like: "Tap | None" = None
    ) -> "Tap":
        """``function(*tensors)``, once the taps are gathered. It may change them in place.

        Each has the rows along its first axis, and so must the result. Its type and shape are
        those of ``like``, if that is given; some views need to know them.
        """
        if not taps:
            raise ValueError("Tap.combine needs at least one tap for its function.")
        for tap in taps:
            _refuse_strings(tap, "cannot be combined")
        if like is None or like.like is None or like.shape is None:
            return cls(function=function, inputs=taps, inner_axes=like.step_axes if like else 0)
        known = replace(like.like, shape=like.shape)
        return cls(like=known, function=function, inputs=taps, inner_axes=like.step_axes)

    @classmethod
    def stack(cls, taps: Iterable["Tap"]) -> "Tap":
        """The taps along a new first axis."""
        given, taps, reads = taps, list[Tap](), 0
        for tap in given:
            taps.append(tap)
            if (reads := reads + len(tap.frames)) > MOST_AT_ONCE:
                raise ValueError(f"A field may read {MOST_AT_ONCE:,} rows for each. Stack fewer.")
        if len({(tap.dtype, tap.shape) for tap in taps}) != 1:
            raise ValueError("Tap.stack needs one or more taps, all of one type and shape.")
        _refuse_ragged(taps[0], "cannot be stacked")
        stacked = replace(taps[0], axes=(len(taps), *taps[0].axes))
        if any(_kind(tap) != _kind(taps[0]) for tap in taps):  # they cannot be made in one go
            return cls.combine(_stacked, *taps, like=stacked)
        frames = tuple(frame for tap in taps for frame in tap.frames)
        inputs = tuple(map(cls.stack, zip(*(tap.inputs for tap in taps), strict=True)))
        return replace(stacked, frames=frames, inputs=inputs)


def _refuse_ragged(tap: Tap, reason: str) -> None:
    if tap.like is not None and tap.like.ragged:
        raise ValueError(f"{spell(tap.like.key)} holds ragged rows, which {reason}.")


def _refuse_strings(tap: Tap, reason: str) -> None:
    _refuse_ragged(tap, reason)
    if tap.like is not None and tap.like.text:
        raise ValueError(f"{spell(tap.like.key)} holds strings, which {reason}.")


def picks_on(path: Path) -> int:
    return sum(isinstance(hop, Computed) for hop in path)


def _kind(tap: Tap) -> Any:
    like = tap.like and (tap.like.dtype, tap.like.shape, tap.like.text)
    if tap.function is not None:
        return tap.axes, like, tap.function, [(each.dtype, each.shape) for each in tap.inputs]
    source, path, *_ = tap.frames[0]
    return tap.axes, like, None if isinstance(source, tuple) else (source, picks_on(path))


def _mapped(tap: Tap, change: Callable[[Frame], Frame]) -> Tap:
    def whole(frame: Frame) -> Frame:
        changed = change(frame)
        return changed._replace(otherwise=change(frame.otherwise)) if frame.otherwise else changed

    inputs = tuple(_mapped(each, change) for each in tap.inputs)
    frames = tuple(map(whole, tap.frames))
    return Tap(frames, tap.like, tap.axes, tap.function, inputs, tap.inner_axes)


def _via(tap: Tap, hop: Shift | Computed) -> Tap:
    return _mapped(tap, lambda own: own if own.fixed else Frame(own.source, (hop, *own.path)))


def every_frame(tap: Tap) -> list[Frame]:
    own = [each for frame in tap.frames for each in (frame, frame.otherwise) if each]
    return own + [frame for each in tap.inputs for frame in every_frame(each)]


def history(tap: Tap) -> int:
    """How many rows before a batch's own it can read."""
    return max(
        -sum(min(hop.steps, 0) for hop in frame.path if isinstance(hop, Shift))
        for frame in every_frame(tap)
    )


_TRUE = Tap.by_distance(0, np.ones(1, bool))
