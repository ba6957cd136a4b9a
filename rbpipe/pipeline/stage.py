"""One step that every batch goes through."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from rbpipe.arguments import count


def _acts_on_writes(fn: Any) -> bool:
    """TorchRL's transforms can have an inverse half, which would be skipped without a word."""
    if not hasattr(fn, "in_keys_inv"):
        return False
    inner = getattr(fn, "transforms", None)
    if inner is not None:
        return any(map(_acts_on_writes, inner))
    return bool(fn.in_keys_inv) or type(fn).__name__ == "MultiStepTransform"


class Stage:
    """A function from a batch to a batch, plain or ``async def``. Batches keep their order.

    Args:
        fn: Called as ``fn(batch)``. It may change the batch in place, and must return one.
        concurrency: How many batches it may work on at once.
        rng: Call ``fn(batch, generator)`` with a ``torch.Generator`` seeded for that batch, so
            that the result does not depend on prefetch, concurrency or workers.
    """

    def __init__(self, fn: Callable[..., Any], concurrency: int = 1, rng: bool = False) -> None:
        if not callable(fn):
            raise TypeError(f"A stage needs a function, not {fn!r}.")
        if _acts_on_writes(fn):
            raise ValueError(
                f"{type(fn).__name__} acts when rows are written, and stages run only when they "
                "are read. Apply it before you write; for n-step returns use views=[NStep(...)]."
            )
        self.fn, self.rng = fn, rng
        self.concurrency = count("concurrency", concurrency)
        self._name: str = getattr(fn, "__name__", type(fn).__name__)
        self._awaits = any(map(inspect.iscoroutinefunction, (fn, type(fn).__call__)))

    def _call(self, batch: Any, seed: int) -> Any:
        try:
            if self.rng:
                return self.fn(batch, torch.Generator().manual_seed(seed))
            return self.fn(batch)
        except (StopIteration, StopAsyncIteration) as error:
            # Passed on as it is, this would end the epoch early without a word.
            raise RuntimeError(f"The stage {self._name} raised {type(error).__name__}.") from error

    def _checked(self, result: Any) -> Any:
        if result is None:
            raise TypeError(f"The stage {self._name} returned None. It must return the batch.")
        if inspect.iscoroutine(result):
            result.close()
            raise TypeError(
                f"The stage {self._name} returned a coroutine. Declare it with `async def` and "
                "await the result, or bind arguments with functools.partial."
            )
        return result


Transform: TypeAlias = Stage | Callable[..., Any] | Sequence[Stage | Callable[..., Any]] | None


def as_stages(transform: Transform) -> tuple[Stage, ...]:
    if transform is None:
        return ()
    items: Any = transform if isinstance(transform, list | tuple) else [transform]
    return tuple(item if isinstance(item, Stage) else Stage(item) for item in items)
