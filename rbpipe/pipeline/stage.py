"""One step that every batch goes through."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

from rbpipe.arguments import count, flag
from rbpipe.settings import Settable, Setting

# TorchRL's transforms that have their own inverse half, and leave a write as it is unless they are
# given keys to invert or one of the switches. Any other that has such a half does act on a write.
_IDLE_ON_WRITES = {
    *("ActionChunkTransform", "ActionTokenizerTransform", "BatchSizeTransform", "CatFrames"),
    *("DTypeCastTransform", "DeviceCastTransform", "ExcludeTransform", "FlattenAction"),
    *("ModuleTransform", "RemoveEmptySpecs", "RenameTransform", "Stack", "Tokenizer", "Transform"),
}
_SWITCHES = ("inverse", "as_inverse")
_MOST_CONCURRENCY = 1024  # a plain stage has a thread for each


def _acts_on_writes(fn: Any) -> bool:
    """TorchRL's transforms can have an inverse half, which would be skipped without a word."""
    if not hasattr(fn, "in_keys_inv"):
        return False
    inner = getattr(fn, "transforms", None)
    if inner is not None:
        return any(map(_acts_on_writes, inner))
    if fn.in_keys_inv or any(getattr(fn, switch, False) is True for switch in _SWITCHES):
        return True
    inverting = [kind for kind in type(fn).__mro__ if {"_inv_call", "inv"} & vars(kind).keys()]
    return bool(inverting) and inverting[0].__name__ not in _IDLE_ON_WRITES


def _function(name: str, fn: Any) -> Callable[..., Any]:
    if not callable(fn):
        raise TypeError(f"A stage needs a function, not {fn!r}.")
    if _acts_on_writes(fn):
        raise ValueError(
            f"{type(fn).__name__} acts when rows are written, and stages run only when they are "
            "read. Apply it before you write; for n-step returns use views=[NStep(...)]."
        )
    return fn


class Stage(Settable):
    """A function from a batch to a batch, or to an awaitable of one. Batches keep their order.

    Example:
        >>> from rbpipe import LazyTensorStorage, ReplayBuffer, Stage
        >>> double = Stage(lambda batch: batch.set("x", 2 * batch["x"]), concurrency=2)
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(100), transform=double, batch_size=3)
        >>> slot = buffer.add({"x": 21})
        >>> buffer.sample()["x"].tolist()
        [42, 42, 42]
        >>> buffer.close()

    Args:
        fn: Called as ``fn(batch)``. It may change the batch in place, and must return one.
        concurrency: How many batches it may work on at once.
        rng: Call ``fn(batch, generator)`` with a ``torch.Generator`` seeded for that batch, so
            that the result does not depend on prefetch, concurrency or workers. It is on the
            batch's device.
    """

    _SETTINGS: ClassVar = {
        "fn": Setting(_function),
        "concurrency": Setting(functools.partial(count, most=_MOST_CONCURRENCY)),
        "rng": Setting(flag),
    }

    def __init__(self, fn: Callable[..., Any], concurrency: int = 1, rng: bool = False) -> None:
        self.fn, self.concurrency, self.rng = fn, concurrency, rng


Transform: TypeAlias = Stage | Callable[..., Any] | Sequence[Stage | Callable[..., Any]] | None


def stage_settings(stages: tuple[Stage, ...]) -> list[Any]:
    """A pass or a worker that began with others is out of date."""
    return [(stage.fn, stage.concurrency, stage.rng) for stage in stages]


def as_stages(transform: Transform) -> tuple[Stage, ...]:
    if transform is None:
        return ()
    items: Any = transform if isinstance(transform, list | tuple) else [transform]
    return tuple(item if isinstance(item, Stage) else Stage(item) for item in items)
