"""What all readers share: the run of rows that they yield, and the way they speak to the user."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
from tensordict import is_non_tensor

from rbpipe.arguments import Key
from rbpipe.bars import Bar
from rbpipe.datasets.faults import printable
from rbpipe.datasets.media.frames import holds_frames

RUN_BYTES = 8 << 20

# Arrays or tensors with one entry a row. Text and encoded images are NumPy arrays of objects.
Fields: TypeAlias = dict[Key, Any]
Item = TypeVar("Item")


@dataclass(frozen=True)
class Run:
    """Consecutive rows. ``place`` says where the source has them, as in "episode 3"."""

    fields: Fields
    place: str
    ends_episode: bool = False
    cuts: np.ndarray | None = None  # the rows that begin an episode, though no flag says so
    episode: int | None = None  # its id, if the source can leave it out

    @property
    def rows(self) -> int:
        return len(next(iter(self.fields.values())))

    def with_fields(self, fields: Fields) -> "Run":
        return replace(self, fields=fields)

    def piece(self, span: slice) -> "Run":
        return replace(
            self,
            fields={key: values[span] for key, values in self.fields.items()},
            ends_episode=self.ends_episode and span.stop == self.rows,
            cuts=None if self.cuts is None else self.cuts[span],
        )


class Notes:
    """Sentences for the user, each once, in the order in which they came up."""

    def __init__(self) -> None:
        self._counts: dict[str, int | None] = {}

    def add(self, sentence: str) -> None:
        self._counts[printable(sentence)] = None

    def count(self, template: str, number: Any) -> None:
        """A sentence with a place for a number, which is summed over the episodes."""
        self._counts[template] = (self._counts.get(template) or 0) + int(number)

    def pass_counts_to(self, other: "Notes") -> None:
        """Only the sentences that count rows."""
        for template, number in self._counts.items():
            if number is not None:
                other.count(template, number)

    def sentences(self) -> list[str]:
        return [text if n is None else text.format(n) for text, n in self._counts.items()]


def with_twins(keys: Collection[Key]) -> list[list[Key]]:
    """Each key, together with its twin under "next" if that is among them."""
    firsts = [key for key in keys if not (key[:1] == ("next",) and key[1:] in keys)]
    return [[key, ("next", *key)] if ("next", *key) in keys else [key] for key in firsts]


def spans(start: int, stop: int, row_bytes: int) -> list[slice]:
    """Cut a range of rows into pieces that are small enough to hold in memory."""
    step = max(1, RUN_BYTES // max(1, row_bytes))
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def progress(items: Iterable[Item], path: Path, unit: str) -> Iterable[Item]:
    label = f"Importing {printable(path.name)}"
    return Bar(items, desc=label, unit=unit, delay=0.5, mininterval=0.5)


def flatten(value: Any, key: Key = ()) -> Fields:
    """The leaves of nested mappings and tuples. A tuple's members are named "0", "1" and so on."""
    if isinstance(value, tuple):
        value = {str(position): member for position, member in enumerate(value)}
    if not isinstance(value, Mapping) or is_non_tensor(value):
        return {key: value}
    leaves: Fields = {}
    for name, member in value.items():
        leaves |= flatten(member, (*key, name))
    return leaves


def as_column(values: Any) -> np.ndarray | None:
    """``values`` as an array of numbers, strings or encoded images; or else None."""
    array = values if isinstance(values, np.ndarray) else np.array(values, dtype=object)
    if array.dtype.kind in "biufc":
        return array.astype(array.dtype.newbyteorder("="), copy=False)
    if holds_frames(array):
        return array
    items = array.ravel().tolist()
    if not all(isinstance(item, str | bytes) for item in items):
        return None
    try:
        text = [item if isinstance(item, str) else item.decode() for item in items]
    except UnicodeDecodeError:
        return None
    return np.array(text, dtype=object).reshape(array.shape)


def all_set(flag: np.ndarray) -> np.ndarray:
    """For each row of ``[rows, agents]``: as in a buffer, a flag counts once every agent has it."""
    return np.asarray(flag.all(axis=1))


def outcome(terminated: np.ndarray, truncated: np.ndarray, done: np.ndarray) -> Fields:
    flags = {"terminated": terminated, "truncated": truncated, "done": done}
    return {("next", name): flag for name, flag in flags.items()}
