"""Passing for TorchRL's classes where that is installed."""

import dis
import functools
import importlib
import importlib.util
import inspect
from typing import Any, NoReturn, TypeVar

Kind = TypeVar("Kind", bound=type)
_THEIRS: Any = importlib.util.find_spec("torchrl") and importlib.import_module(
    "torchrl.data.replay_buffers"
)


def is_ours(kind: type) -> bool:
    return kind.__module__.startswith(f"{__package__}.")


def their_class(kind: type) -> Any:
    """TorchRL's class that this one stands for, or None."""
    return getattr(_THEIRS, next(filter(is_ours, kind.__mro__)).__name__, None)


def namesake(kind: Kind) -> Kind:
    """A sampler or a writer counts as an instance of TorchRL's class of that name."""
    if theirs := their_class(kind):
        theirs.register(kind)
    return kind


@functools.cache
def their_attributes(theirs: type | None) -> set[str]:
    """What one of TorchRL's classes defines, and what its methods assign."""
    names: set[str] = set()
    for base in (theirs or object).__mro__:
        names |= vars(base).keys()
        for method in filter(inspect.isfunction, vars(base).values()):
            steps = dis.get_instructions(inspect.unwrap(method))
            names |= {step.argval for step in steps if step.opname == "STORE_ATTR"}
    return {name for name in names if not name.startswith(("__", "_abc_"))}


def absent(owner: type, name: str) -> AttributeError:
    return AttributeError(
        f"rbpipe.torchrl's {owner.__name__} has no {name}. See docs/migrating.md for what takes "
        "its place."
    )


class _Absent:
    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, buffer: Any, owner: type) -> NoReturn:
        raise absent(owner, self._name)


class _Local(type(getattr(_THEIRS, "ReplayBuffer", object))):  # type: ignore[misc]
    """TorchRL's metaclass would keep some arguments to itself, to start a service."""

    __call__ = type.__call__


def base_like(name: str) -> Any:
    """A base that makes a class an instance of TorchRL's buffer, and gives it none of its code."""
    if (theirs := getattr(_THEIRS, name, None)) is None:
        return type(name, (), {})
    hidden: dict[str, Any] = {own: _Absent() for own in vars(theirs) if not own.startswith("__")}
    return _Local(name, (theirs,), hidden)
