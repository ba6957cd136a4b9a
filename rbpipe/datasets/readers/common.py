"""What all readers share: the run of rows that they yield, and the way they speak to the user."""

import importlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import numpy as np
from tensordict import is_non_tensor

from rbpipe.arguments import Key, clipped
from rbpipe.bars import Bar

RUN_BYTES = 8 << 20

# Arrays or tensors with one entry a row. Text is a NumPy array of ``str`` objects.
Fields: TypeAlias = dict[Key, Any]
Item = TypeVar("Item")


@dataclass(frozen=True)
class Run:
    """Consecutive rows. ``place`` says where the source has them, as in "episode 3"."""

    fields: Fields
    place: str
    ends_episode: bool = False
    cuts: np.ndarray | None = None  # the rows that begin an episode, though no flag says so


class Notes(dict[str, None]):
    """Sentences for the user, each once, in the order in which they came up."""

    def add(self, sentence: str) -> None:
        self[sentence] = None


def spans(start: int, stop: int, row_bytes: int) -> list[slice]:
    """Cut a range of rows into pieces that are small enough to hold in memory."""
    step = max(1, RUN_BYTES // max(1, row_bytes))
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]


def progress(items: Iterable[Item], path: Path, unit: str) -> Iterable[Item]:
    return Bar(items, desc=f"Importing {path.name}", unit=unit, delay=0.5, mininterval=0.5)


def require(module: str, package: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {package}, which did not load ({error}). "
            f"Install it with: pip install {package}"
        ) from error


@contextmanager
def reading(path: Path, place: str) -> Iterator[None]:
    """Name the file and place in what a library raises, since damage surfaces as any error."""
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        raise ValueError(
            f"{path}: cannot read {place} ({type(error).__name__}: {clipped(str(error))}). "
            "If the data is cut off or damaged, download or record it again."
        ) from error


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
    """``values`` as an array of numbers or of ``str`` objects, or None if they are neither."""
    array = values if isinstance(values, np.ndarray) else np.array(values, dtype=object)
    if array.dtype.kind in "biufc":
        return array.astype(array.dtype.newbyteorder("="), copy=False)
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
