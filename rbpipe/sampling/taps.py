"""What a view is made of: for each field of a batch, a *tap* that says which rows it reads."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final, Literal, NamedTuple, TypeAlias

import numpy as np
import torch

from rbpipe.arguments import MOST_AT_ONCE, Key, KeyLike, as_key, spell
from rbpipe.schema import Field, Schema, Shape, find, lookup
from rbpipe.settings import Settable, Setting, Use, as_is

# Called as (rows, ids, rng) when a batch is planned, and returns one value for each id.
RowFunction: TypeAlias = Callable[[Any, np.ndarray, np.random.Generator], np.ndarray]
# A batch before it is nested. Keys are as in a TensorDict: a name, or a tuple of names.
FlatBatch: TypeAlias = dict[Any, Any]
DISTANCE: Final = "distance"


class Shift(NamedTuple):
    steps: int
    zero: bool  # beyond the episode, zeros in place of its first or last row


class Frame(NamedTuple):
    """One value for each row of a batch: ``source`` at the row that ``path`` leads to."""

    source: Key | RowFunction | Literal["distance"]
    path: tuple[Shift | RowFunction, ...] = ()


@dataclass(frozen=True)
class Tap:
    """The values of one field of a batch. Start from those that ``View.taps`` is given."""

    frames: tuple[Frame, ...]
    field: Field | None = None  # what is stored, unless the values are computed
    axes: Shape = ()  # that stacking has added

    @classmethod
    def computed(cls, function: RowFunction) -> "Tap":
        """The array that ``function(rows, ids, rng)`` returns when the batch is planned."""
        return cls((Frame(function),))

    @classmethod
    def distance(cls) -> "Tap":
        """0; and once it is shifted, how many steps the shift really went."""
        return cls((Frame(DISTANCE),))

    @classmethod
    def stack(cls, taps: Sequence["Tap"]) -> "Tap":
        """The taps along a new first axis."""
        kinds = {
            (tap.axes, tap.field.describe() if tap.field else tap.frames[0].source) for tap in taps
        }
        if len(kinds) != 1:
            raise ValueError("Tap.stack needs one or more taps, all of one type and shape.")
        frames = tuple(frame for tap in taps for frame in tap.frames)
        return cls(frames, taps[0].field, (len(taps), *taps[0].axes))

    def shifted(self, steps: int, pad: Literal["edge", "zero"] = "edge") -> "Tap":
        """What the row that many steps later would show; earlier, if negative.

        Beyond the episode or the newest row, that is the nearest row's value, or zeros.
        """
        if pad not in ("edge", "zero"):
            raise ValueError(f"pad is 'edge' or 'zero', not {pad!r}.")
        if not isinstance(steps, int | np.integer) or abs(steps) > MOST_AT_ONCE:
            raise ValueError(f"An offset is a whole number up to {MOST_AT_ONCE:,}, not {steps!r}.")
        if pad == "zero" and self.field is not None and self.field.text:
            raise ValueError(
                f"{spell(self.field.key)} holds strings, which have no zero to pad with."
            )
        return self._via(Shift(int(steps), pad == "zero")) if steps else self

    def at(self, pick: RowFunction) -> "Tap":
        """What the rows would show whose ids ``pick(rows, ids, rng)`` returns."""
        return self._via(pick)

    def _via(self, hop: Shift | RowFunction) -> "Tap":
        frames = tuple(Frame(source, (hop, *path)) for source, path in self.frames)
        return replace(self, frames=frames)

    @property
    def history(self) -> int:
        """How many rows before a batch's own it can read."""
        return max(
            -sum(min(hop.steps, 0) for hop in frame.path if isinstance(hop, Shift))
            for frame in self.frames
        )


def short(key: Key) -> Any:
    return key[0] if len(key) == 1 else key


def is_private(key: Any) -> bool:
    return isinstance(key, tuple) and bool(key) and isinstance(key[0], View)


class Fields(Mapping[Any, Tap]):
    """The taps of a batch so far: the stored fields, as the earlier views left them."""

    def __init__(self, schema: Schema, taps: Mapping[Any, Tap], wanted_by: str) -> None:
        self._schema, self._wanted_by = schema, wanted_by
        self._taps = {key: tap for key, tap in taps.items() if not is_private(key)}

    def key(self, key: KeyLike) -> Any:
        """A field's key as a batch spells it. An error if there is no such field."""
        return short(find(as_key(key), self._taps, self._wanted_by))

    def __getitem__(self, key: KeyLike) -> Tap:
        return self._taps[as_key(self.key(key))]

    def __contains__(self, key: Any) -> bool:
        return lookup(as_key(key), self._taps) is not None

    def __iter__(self) -> Iterator[Any]:
        return map(short, self._taps)

    def __len__(self) -> int:
        return len(self._taps)

    def under(self, key: KeyLike) -> list[Any]:
        """The keys at or below a key."""
        nodes = {whole[:end]: None for whole in self._taps for end in range(1, len(whole) + 1)}
        node = find(as_key(key), nodes, self._wanted_by)
        return [short(whole) for whole in self._taps if whole[: len(node)] == node]

    def claim(self, key: KeyLike, mend: str) -> None:
        """Raise, with this advice, if a new field of that key would hide another."""
        path = as_key(key)
        if any(path[: len(other)] == other[: len(path)] for other in self._taps):
            raise ValueError(
                f"Batches would get a field {spell(path)}, which the rows have. {mend}"
            )


class View(Settable):
    """Changes which rows the fields of a batch read, and may then finish the batch."""

    precedence = 0  # views with a lower one are applied first
    needs_episodes = True

    def _setting(self, name: str) -> Setting | None:
        """Any public attribute may bear on the taps, so they are asked for again after a change."""
        if name in ("precedence", "needs_episodes"):
            return Setting(as_is, Use.BUFFER)
        return super()._setting(name) or (None if name[0] == "_" else Setting(as_is))

    def taps(self, fields: Fields) -> Mapping[Any, Tap | None]:
        """The fields to add or replace, and as None those to leave out.

        A key ``(self, name)`` is for ``finish`` alone, and is in no batch.
        """
        return {}

    def finish(self, batch: dict[Any, torch.Tensor]) -> None:
        """Change the gathered fields in place. Any thread may call this."""

    def check_written_back(self, batch: Any, keys: list[Key]) -> None:
        """Raise if ``update_rows`` would store, under these keys, what this view put there."""


def tapped(schema: Schema, views: Sequence[View]) -> dict[Any, Tap]:
    """Every field of a batch, by its full key."""
    taps: dict[Any, Tap] = {key: Tap((Frame(key),), f) for key, f in schema.fields.items()}
    for view in views:
        name = type(view).__name__
        for key, tap in view.taps(Fields(schema, taps, name)).items():
            key = key if is_private(key) else as_key(key)
            if tap is None:
                taps.pop(key, None)
            elif not isinstance(tap, Tap):
                raise TypeError(f"{name}.taps must give a Tap or None for each key, not {tap!r}.")
            elif tap.axes and not is_private(key) and schema.batch_dims(key[:-1]):
                raise ValueError(
                    f"{name} needs {spell(key)} to have no batch dimensions within a row, since it "
                    "adds an axis of steps. Use ndim=2 for streams."
                )
            else:
                taps[key] = tap
    return taps
