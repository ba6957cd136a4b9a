"""Passing for TorchRL's classes where that is installed, and refusing what is not honoured."""

import importlib
import importlib.util
from collections.abc import Sequence
from typing import Any, NoReturn, TypeVar

Kind = TypeVar("Kind", bound=type)
_THEIRS: Any = importlib.util.find_spec("torchrl") and importlib.import_module(
    "torchrl.data.replay_buffers"
)


def namesake(kind: Kind) -> Kind:
    """A sampler or a writer counts as an instance of TorchRL's class of that name."""
    if _THEIRS:
        getattr(_THEIRS, kind.__name__).register(kind)
    return kind


class _Absent:
    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, buffer: Any, owner: type | None = None) -> NoReturn:
        raise AttributeError(f"rbpipe.torchrl's buffers have no {self._name}.")


def base_like(name: str) -> Any:
    """A base that makes a class an instance of TorchRL's buffer, and gives it none of its code."""
    if not _THEIRS:
        return type(name, (), {})
    theirs = getattr(_THEIRS, name)
    hidden: dict[str, Any] = {own: _Absent() for own in vars(theirs) if not own.startswith("__")}
    return type(theirs)(name, (theirs,), hidden)


def refuse(owner: object, **given: tuple[Any, ...]) -> None:
    """Each keyword has the value that was given, and then the values that are honoured."""
    for name, (value, *honoured) in given.items():
        if not any(
            value is each or (type(value) is type(each) and value == each) for each in honoured
        ):
            raise NotImplementedError(
                f"rbpipe.torchrl's {type(owner).__name__} cannot honour {name}={value!r}. Leave it "
                "out, or see docs/migrating.md for what takes its place."
            )


def nested_key(key: Any) -> Any:
    """Hydra gives a nested key as a list."""
    return tuple(key) if isinstance(key, Sequence) and not isinstance(key, str) else key


def reduced(values: Any, leading: int, reduction: str) -> Any:
    """One number for each place along the ``leading`` axes of a tensor."""
    values = values.reshape(*values.shape[:leading], -1)
    if values.shape[-1] == 1:
        return values[..., 0]
    result = getattr(values.float() if reduction == "mean" else values, reduction)(dim=-1)
    return result[0] if isinstance(result, tuple) else result


def checked_reduction(reduction: str) -> str:
    if reduction not in ("max", "min", "mean", "median", "sum"):
        raise ValueError(f"reduction is max, min, mean, median or sum, not {reduction!r}.")
    return reduction


def made(part: Any) -> Any:
    """TorchRL also takes a function that makes a storage, a sampler or a writer."""
    return part() if callable(part) else part
