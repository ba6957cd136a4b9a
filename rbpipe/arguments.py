"""Checks shared by the public constructors."""

import math
import numbers
from collections.abc import Collection, Sequence
from typing import TypeAlias

Key: TypeAlias = tuple[str, ...]
KeyLike: TypeAlias = str | tuple[str, ...] | list[str]


# The most steps that a view reads for one row, and the most batches in a pipeline.
MOST_AT_ONCE = 1 << 16
MOST_IN_A_BATCH = 1 << 28
_LIST_CHARACTERS = 240


def count(name: str, value: object, least: int = 1, most: float = math.inf) -> int:
    """A whole number, also when written as ``1e6``."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    number = float(value)
    if not number.is_integer() or number < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    if number > most:
        raise ValueError(f"{name} may be at most {most:,}, not {value!r}.")
    return int(value) if isinstance(value, numbers.Integral) else int(number)


def optional_count(name: str, value: object, least: int = 1, most: float = math.inf) -> int | None:
    return None if value is None else count(name, value, least, most)


def optional_batch_size(value: object) -> int | None:
    return optional_count("batch_size", value, most=MOST_IN_A_BATCH)


def flag(name: str, value: object) -> bool:
    if isinstance(value, str):
        raise TypeError(f"{name} must be True or False, not the text {value!r}.")
    return bool(value)


def amount(name: str, value: object, most: float = math.inf) -> float:
    """A finite number from 0 to ``most``."""
    if isinstance(value, bool | str) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    number = float(value)
    if not (0 <= number <= most and math.isfinite(number)):
        bounds = "of at least 0" if most == math.inf else f"from 0 to {most:g}"
        raise ValueError(f"{name} must be a finite number {bounds}, not {value!r}.")
    return number


def optional_amount(name: str, value: object) -> float | None:
    return None if value is None else amount(name, value)


def as_key(key: KeyLike) -> Key:
    path = (key,) if isinstance(key, str) else key
    if not (isinstance(path, Sequence) and path and all(isinstance(part, str) for part in path)):
        raise TypeError(f"A key is a string or a tuple of strings, not {key!r}.")
    return tuple(path)


def optional_key(name: str, key: KeyLike | None) -> Key | None:
    return None if key is None else as_key(key)


def spell(key: Key) -> str:
    """A key as a user would type it."""
    if not key:
        return "the row"
    return repr(key[0] if len(key) == 1 else key)


def spell_bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 1000:
            return f"{size:.3g} {unit}" if size < 999 else f"{size:.0f} {unit}"
        size /= 1000
    return f"{size:.3g} PB"


def listed(names: Collection[str]) -> str:
    """As many of the names as fit in a message of a few lines, and the number of the others."""
    shown: list[str] = []
    for name in names:
        if shown and len(", ".join([*shown, name])) > _LIST_CHARACTERS:
            return f"{', '.join(shown)} and {len(names) - len(shown):,} more"
        shown.append(clipped(name))
    return ", ".join(shown) or "none"


def clipped(text: str) -> str:
    return text if len(text) <= _LIST_CHARACTERS else f"{text[:_LIST_CHARACTERS]}..."
