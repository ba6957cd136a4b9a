"""Batches that hold set shares of several buffers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rbpipe.arguments import Key, KeyLike, amount, as_key, count
from rbpipe.batch import BUFFER_ID, ROW_ID
from rbpipe.buffer import BaseBuffer, priority_field
from rbpipe.passes.iterable import ReplaySource, choose_seed
from rbpipe.passes.mixture_source import MixtureSource
from rbpipe.passes.runner import Runner
from rbpipe.pipeline.stage import Transform
from rbpipe.rows.convert import integers
from rbpipe.rows.schema import spellings
from rbpipe.sampling.samplers import PrioritizedSampler
from rbpipe.settings import FixedList
from rbpipe.store.config import Config
from rbpipe.store.indexing import addressed_priorities, ids_field, with_row_dims
from rbpipe.views import NStep, Window


def _meaning(config: Config) -> Any:
    slices, sums = (
        config.slices,
        [view.discount_key for view in config.views if isinstance(view, NStep)],
    )
    names = "slice_len", "strict_length", "output_layout", "cross_episodes"
    return *sums, slices and tuple(getattr(slices, name) for name in names)


def _check_windows(configs: list[Config]) -> None:
    seen: dict[Key, Any] = {}
    for view in (view for config in configs for view in config.views if isinstance(view, Window)):
        for key, steps in view.offsets:
            if seen.setdefault(spellings(as_key(key))[1], (steps, view.pad)) != (steps, view.pad):
                raise ValueError(
                    f"The buffers' windows of {key!r} differ, so rows of one batch would mean "
                    "different things. Give them the same offsets and pad."
                )


class Mixture(ReplaySource):
    """Endless batches with set shares from each buffer, such as half demonstrations, half live.

    Each buffer contributes through its own sampler, views and transform. A batch holds the fields
    that all of them have, buffer by buffer, and ``buffer_id`` says where each row is from.

    Example:
        >>> from rbpipe import LazyTensorStorage, Mixture, ReplayBuffer
        >>> demos, live = (ReplayBuffer(storage=LazyTensorStorage(100)) for _ in range(2))
        >>> slots = demos.add({"x": 10}), live.add({"x": 20})
        >>> batch = Mixture([demos, live], weights=[1, 3], batch_size=4).sample()
        >>> batch["x"].tolist(), batch["buffer_id"].tolist()
        ([10, 20, 20, 20], [0, 1, 1, 1])

    Args:
        buffers: The buffers. A collector writes to the last, and its ``finish()`` ends iteration.
        weights: Their shares of a batch, in any unit.
        batch_size: Rows in a batch.

    The other arguments are those of ``ReplayBuffer``.
    """

    def __init__(
        self,
        buffers: Sequence[BaseBuffer],
        weights: Sequence[float],
        batch_size: int,
        *,
        prefetch: int | None = None,
        transform: Transform = None,
        pin_memory: bool = False,
        device: str | torch.device | None = None,
        seed: int | None = None,
        priority_key: KeyLike = "td_error",
    ) -> None:
        self._buffers = list(buffers)
        shares = self._checked(weights)
        for buffer in buffers:
            if not isinstance(buffer, BaseBuffer) or buffer.storage.holds_objects:
                raise TypeError("A Mixture takes buffers with a tensor or memmap storage.")
            if any(stage.concurrency > 1 for stage in buffer.internals.settings.stages):
                raise ValueError("Give concurrent stages to the Mixture, not its buffers.")
            buffer.internals.check_not_overridden()
        self._source = source = MixtureSource([buffer.internals for buffer in buffers], shares)
        # Two handles to the same rows have one lock.
        if len({member.lock.mutex for member in source.members}) < len(buffers):
            raise ValueError("A buffer is in the Mixture twice. Add its weights instead.")
        configs: list[Config] = [member.config for member in source.members]
        for config in configs:
            config.check_joinable("A Mixture joins shares", "Sample such a buffer by itself")
        if len(set(map(_meaning, configs))) > 1:
            raise ValueError(
                "The buffers differ in NStep, slice length, padding or crossing, so rows of one "
                "batch would mean different things. Give them the same views and slices."
            )
        _check_windows(configs)
        self._priority_key = as_key(priority_key)
        runner = Runner(
            source,
            batch_size=count("batch_size", batch_size),
            prefetch=prefetch,
            transform=transform,
            pin_memory=pin_memory,
            device=device,
            seed=choose_seed(seed, None),
        )
        super().__init__(runner)

    def _checked(self, weights: Sequence[float]) -> tuple[float, ...]:
        shares = tuple(amount("A weight", weight) for weight in weights)
        if len(shares) != len(self._buffers) or not sum(shares):
            raise ValueError(
                f"Give one weight for each of the {len(self._buffers)} buffers, not all 0."
            )
        return shares

    @property
    def buffers(self) -> list[Any]:
        """The buffers, in the order that ``buffer_id`` counts them."""
        return FixedList(self._buffers)

    @property
    def weights(self) -> Sequence[float]:
        """The buffers' shares. New ones hold from the next batch that is planned."""
        return self._source.weights

    @weights.setter
    def weights(self, weights: Sequence[float]) -> None:
        shares = self._checked(weights)
        self._source.shares(self.internals.required_batch_size(), shares)
        self._source.weights = shares
        for store in self._source.stores:  # their copies in other processes are now stale
            with store.lock:
                store.arena.copies.announce(to_rows=False)

    @torch.compiler.disable
    def update_priority(self, batch: Any, priority: Any) -> None:
        """Send each row's priority to its own buffer, if that one has priorities."""
        if not isinstance(batch, Mapping):
            raise TypeError("A slot does not say which buffer it is in. Pass the batch.")
        if not any(isinstance(buffer.sampler, PrioritizedSampler) for buffer in self.buffers):
            raise TypeError("None of the Mixture's buffers has a prioritized sampler.")
        ids = integers(ids_field(batch, of_one_buffer=False), "Row ids")
        members, places = integers(batch[BUFFER_ID], "Buffer ids").ravel(), np.arange(ids.size)
        target, updates = {ROW_ID: places.reshape(ids.shape)}, []
        for member, buffer in enumerate(self._buffers):
            schema = self._source.members[member].schema()
            if schema is not None and isinstance(buffer.sampler, PrioritizedSampler):
                places, _, values = addressed_priorities(target, priority, schema, buffer.sampler)
                if (is_own := members[places] == member).any():
                    own = with_row_dims(ids.ravel()[places[is_own]], schema.batch_dims(()))
                    updates.append((buffer, {ROW_ID: own}, values[is_own]))
        for buffer, rows, values in updates:
            buffer.update_priority(rows, values)

    @torch.compiler.disable
    def update_tensordict_priority(self, batch: Any) -> None:
        """``update_priority`` with the batch's own ``priority_key`` field."""
        self.update_priority(batch, priority_field(batch, self._priority_key))

    @torch.compiler.disable
    def update_rows(self, batch: Any, keys: KeyLike | Sequence[KeyLike]) -> int:
        """Write fields back to each row's own buffer. All of those must be writable."""
        schema = next(filter(None, (member.schema() for member in self._source.members)), None)
        members = batch[BUFFER_ID][(..., *[0] * len(schema.batch_dims(()) if schema else ()))]
        batch = batch.exclude(BUFFER_ID)
        targets: Any = {member: self._buffers[member] for member in members.unique().tolist()}
        for buffer in targets.values():
            for store in buffer.internals.source.stores:
                store.check_writable()
        return sum(buffer.update_rows(batch[members == i], keys) for i, buffer in targets.items())

    def __repr__(self) -> str:
        return f"Mixture({self.buffers!r}, batch_size={self.batch_size})"
