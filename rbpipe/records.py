"""The named tuples that a checkpoint may hold. Their names and fields are part of its format."""

from collections.abc import Callable
from typing import Any, TypeVar

Kind = TypeVar("Kind", bound=type)
KINDS: dict[str, Any] = {}
NAMES: dict[type, str] = {}


def record(name: str) -> Callable[[Kind], Kind]:
    def register(kind: Kind) -> Kind:
        KINDS[name], NAMES[kind] = kind, name
        return kind

    return register
