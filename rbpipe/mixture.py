"""Batches that hold set shares of several buffers."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from rbpipe.arguments import Key, KeyLike, amount, as_key, count
from rbpipe.batch import BUFFER_ID, ROW_ID
from rbpipe.buffer import ReplayBuffer, priority_field
from rbpipe.iteration.local import store_of
from rbpipe.iteration.runner import Runner
from rbpipe.iteration.source import ReplaySource, choose_seed
from rbpipe.mixing.feed import MixedFeed
from rbpipe.pipeline.stage import Step, Transform
from rbpipe.rows.convert import integers
from rbpipe.rows.schema import spellings
from rbpipe.sampling.samplers import PrioritizedSampler
from rbpipe.settings import FixedList
from rbpipe.store.config import Config
from rbpipe.store.indexing import is_per_slice, priorities_for, row_ids
from rbpipe.views import Jagged, NStep, Window


def _meaning(config: Config) -> Any:
    slices, sums = (
        config.slices,
        [view.discount_key for view in config.views if isinstance(view, NStep)],
    )
    names = "slice_len", "strict_length", "output_layout", "cross_episodes"
    return *sums, slices and tuple(getattr(slices, name) for name in names)


def _check_member(config: Config) -> None:
    is_jagged = any(isinstance(view, Jagged) for view in config.views)
    if config.policy.watches_batches or config.policy.groups or config.token_budget or is_jagged:
        raise ValueError(
            "A Mixture sets each buffer's share of a batch and joins them, so they can have no "
            "queue, groups, token budget, Jagged or rule that acts at hand-out. KeepBest and "
            "Reservoir work. For the others, sample each buffer by itself."
        )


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
        buffers: Sequence[ReplayBuffer],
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
            if not isinstance(buffer, ReplayBuffer) or buffer.storage.holds_objects:
                raise TypeError("A Mixture takes ReplayBuffers with a tensor or memmap storage.")
            if any(Step(each).awaits or each.concurrency > 1 for each in buffer.internals.stages):
                raise ValueError(
                    "Give async and concurrent stages to the Mixture, not its buffers."
                )
            _check_member(store_of(buffer).config)
            buffer.internals.warn_of_bypass()
        # Two handles to the same rows have one lock.
        if len({store_of(buffer).lock.mutex for buffer in buffers}) < len(buffers):
            raise ValueError("A buffer is in the Mixture twice. Add its weights instead.")
        self._mixed = MixedFeed([buffer.internals for buffer in buffers], shares)
        if len({_meaning(feed.store.config) for feed in self._mixed.feeds}) > 1:
            raise ValueError(
                "The buffers differ in NStep, slice length, padding or crossing, so rows of one "
                "batch would mean different things. Give them the same views and slices."
            )
        _check_windows([feed.store.config for feed in self._mixed.feeds])
        self._priority_key = as_key(priority_key)
        runner = Runner(
            self._mixed,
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
    def buffers(self) -> list[ReplayBuffer]:
        """The buffers, in the order that ``buffer_id`` counts them."""
        return FixedList(self._buffers)

    @property
    def weights(self) -> Sequence[float]:
        """The buffers' shares. New ones hold from the next batch that is planned."""
        return self._mixed.schedule.weights

    @weights.setter
    def weights(self, weights: Sequence[float]) -> None:
        shares = self._checked(weights)
        self._mixed.schedule.shares(self.internals.required_batch_size(), shares)
        self._mixed.schedule.weights = shares
        for feed in self._mixed.feeds:  # so that copies in other processes know that they are stale
            with feed.store.lock:
                feed.store.arena.copies.announce(to_rows=False)

    def update_priority(self, batch: Any, priority: Any) -> None:
        """Send each row's priority to its own buffer, if that one has priorities."""
        if not isinstance(batch, Mapping):
            raise TypeError("A slot does not say which buffer it is in. Pass the batch.")
        if not any(isinstance(buffer.sampler, PrioritizedSampler) for buffer in self.buffers):
            raise TypeError("None of the Mixture's buffers has a prioritized sampler.")
        ids, members = row_ids(batch), integers(batch[BUFFER_ID], "Buffer ids")
        sliced = self._mixed.feeds[0].store.config.slices is not None
        if is_per_slice(ids, priority):
            ids, members = ids if sliced else ids[:, 0], members[:, 0]
        else:
            ids = ids.ravel()
        values = priorities_for(priority, members.shape)
        for member, buffer in enumerate(self.buffers):
            own = members.ravel() == member
            if isinstance(buffer.sampler, PrioritizedSampler) and own.any():
                buffer.update_priority({ROW_ID: ids[own]}, values[own])

    def update_tensordict_priority(self, batch: Any) -> None:
        """``update_priority`` with the batch's own ``priority_key`` field."""
        self.update_priority(batch, priority_field(batch, self._priority_key))

    def update_rows(self, batch: Any, keys: KeyLike | Sequence[KeyLike]) -> int:
        """Write fields back to each row's own buffer. All of those must be writable."""
        table = self._mixed.feeds[0].store.table
        members = batch[BUFFER_ID][(..., *[0] * len(table.schema.batch_dims(()) if table else ()))]
        batch = batch.exclude(BUFFER_ID)
        targets = {member: self.buffers[member] for member in members.unique().tolist()}
        for member in targets:
            self._mixed.feeds[member].store.check_writable()
        return sum(buffer.update_rows(batch[members == i], keys) for i, buffer in targets.items())

    def __repr__(self) -> str:
        return f"Mixture({self.buffers!r}, batch_size={self.batch_size})"
