"""Batches that hold set shares of several buffers."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from rbpipe.arguments import KeyLike, amount, as_key, count, spell
from rbpipe.batch import BOOKKEEPING, BUFFER_ID, ROW_ID, WEIGHT, loadable
from rbpipe.buffer import ReplayBuffer, priority_field
from rbpipe.checkpoint import CheckpointError
from rbpipe.iteration.feed import Feed, Overwritten, Patience, SavedRows, Ticket
from rbpipe.iteration.source import ReplaySource, choose_seed
from rbpipe.native import derive
from rbpipe.pipeline.engine import Pipeline
from rbpipe.pipeline.stage import Transform
from rbpipe.sampling.samplers import PrioritizedSampler
from rbpipe.sampling.views import NStep
from rbpipe.state.addressing import first_steps_if_per_slice, integers, priorities_for, row_ids


@functools.lru_cache
def _shares(weights: tuple[float, ...], unit: int, batch_size: int) -> tuple[int, ...]:
    """Rows from each buffer, in whole slices: the largest remainders get what is left over."""
    exact = np.array(weights) / sum(weights) * (batch_size // unit)
    shares = np.floor(exact + 1e-9).astype(int)
    shares[np.argsort(shares - exact, kind="stable")[: batch_size // unit - shares.sum()]] += 1
    if batch_size % unit or ((shares == 0) & (exact > 0)).any() or not shares.any():
        raise ValueError(
            f"A batch of {batch_size} cannot be split in the ratio {list(weights)}, in multiples "
            f"of {unit}, with some for each buffer. Use a larger batch size that {unit} divides."
        )
    return tuple(int(share) * unit for share in shares)


def _join(batches: list[Any]) -> Any:
    """The fields that all batches have, one batch after the other."""
    if not all(isinstance(batch, TensorDictBase) for batch in batches):
        raise TypeError("A Mixture needs buffers whose rows have named fields.")
    if any(WEIGHT in batch.keys() for batch in batches):  # noqa: SIM118
        for batch in batches:
            batch.setdefault(WEIGHT, torch.ones_like(batch[ROW_ID], dtype=torch.float32))
    each = [set(batch.keys(True, True, is_leaf=_is_leaf)) for batch in batches]
    keys = [k for k in batches[0].keys(True, True, is_leaf=_is_leaf) if all(k in s for s in each)]
    batches = [batch.select(*keys) for batch in batches]
    for key in keys:
        leaves = [batch.get(key) for batch in batches]
        kinds = {(getattr(leaf, "dtype", None) or "str", *leaf.shape[1:]) for leaf in leaves}
        if len({kind[1:] for kind in kinds}) == 1 and {k[0] for k in kinds} == _FLOATS:
            for batch, leaf in zip(batches, leaves, strict=True):
                batch.set(key, leaf.float())
        elif len(kinds) > 1:
            raise ValueError(
                f"The buffers disagree on {spell(as_key(key))}: {sorted(map(str, kinds))}. Make "
                "them agree with dtypes=, or with a transform on one of the buffers."
            )
    return loadable(torch.cat(batches))


_FLOATS = {torch.float32, torch.float64}


def _is_leaf(kind: type) -> bool:
    return issubclass(kind, torch.Tensor) or getattr(kind, "_is_non_tensor", False)


class _MixedTicket(Ticket):
    def __init__(self, feed: "_MixedFeed", key: int, pieces: list[tuple[int, Ticket]]) -> None:
        self._feed, self._key, self.pieces = feed, key, pieces
        self.rows = sum(ticket.rows for _, ticket in pieces)
        self._info: dict[str, Any] = {}

    @property
    def settled(self) -> int:  # type: ignore[override]
        return sum(ticket.settled for _, ticket in self.pieces)

    def fetch(self, pinned: bool = False) -> Any:
        batches = []
        for piece, (member, ticket) in enumerate(self.pieces):
            stages = Pipeline(self._feed.buffers[member]._stages, defaultdict(float))
            with contextlib.suppress(Overwritten):
                batch = stages.run(ticket.fetch, derive(self._key, piece))
                if isinstance(batch, TensorDictBase):
                    batch[BUFFER_ID] = torch.full_like(batch[ROW_ID], member)
                batches.append(batch)
        if not batches:
            raise Overwritten
        mixed = _join(batches)
        self._info = mixed.select(*BOOKKEEPING, strict=False).clone().to_dict()
        return mixed

    def info(self) -> dict[str, Any]:
        return self._info

    def save(self) -> Any:
        return self._key, [(member, ticket.save()) for member, ticket in self.pieces]


class _MixedFeed(Feed):
    """A cursor is (key, batches taken, each buffer's cursor). Buffers that run out start again."""

    def __init__(self, buffers: list[ReplayBuffer], weights: list[float]) -> None:
        self._feeds: list[Any] = [buffer._feed for buffer in buffers]
        self._weights = weights
        self.buffers = buffers
        self.on_device = next((feed.on_device for feed in self._feeds if feed.on_device), None)
        slices = [buffer.sampler._slices for buffer in buffers]
        unit = math.lcm(*((s.slice_len or s.num_slices or 1) if s else 1 for s in slices))
        for flag in ("gated", "slow", "shared"):
            setattr(self, flag, any(getattr(feed, flag) for feed in self._feeds))
        self._shares = functools.partial(_shares, tuple(weights), unit)

    def __len__(self) -> int:
        return sum(map(len, self._feeds))

    def check_batch_size(self, batch_size: int) -> None:
        for feed, share in zip(self._feeds, self._shares(batch_size), strict=True):
            if share:
                feed.check_batch_size(share)

    def begin(self, seed: int, epoch: int, batch_size: int) -> Any:
        key, shares = derive(seed, epoch), enumerate(self._shares(batch_size))
        cursors = [self._feeds[i].begin(derive(key, i), 0, n) if n else None for i, n in shares]
        return key, 0, cursors

    def advance(
        self, cursor: Any, batch_size: int, rank: int, world: int, cycle: bool
    ) -> tuple[Any, Any]:
        key, position, cursors = cursor[0], cursor[1], list(cursor[2])
        requests = []
        for member, share in enumerate(self._shares(batch_size)):
            # Each rank walks through every rank's rows, so that all cursors stay the same.
            for turn in range(world if share else 0):
                taken, cursors[member] = self._feeds[member].take_rows(cursors[member], share)
                requests += [(member, request) for request in taken if turn == rank]
        return (derive(key, -1 - position * world - rank), requests), (key, position + 1, cursors)

    def draw(self, request: Any, ahead: bool) -> Ticket:
        pieces = []
        for member, part in request[1]:
            with contextlib.suppress(Overwritten):
                pieces.append((member, self._feeds[member].draw(part, ahead)))
        if not pieces:
            raise Overwritten
        return _MixedTicket(self, request[0], pieces)

    def revive(self, saved: Any) -> Ticket:
        return _MixedTicket(self, saved[0], [(i, self._feeds[i].revive(t)) for i, t in saved[1]])

    def admit(self, ticket: Ticket | None, patience: Patience | None) -> bool:
        if not isinstance(ticket, _MixedTicket):
            return all(feed.admit(None, patience) for feed in self._feeds)
        return all(self._feeds[member].admit(piece, patience) for member, piece in ticket.pieces)

    def await_rows(self, patience: Patience, written: int) -> bool:
        lacking = min(self._feeds, key=len)
        own = lacking.totals()[0]
        return self.totals()[0] != written or bool(lacking.await_rows(patience, own))

    def wake(self) -> None:
        for feed in self._feeds:
            feed.wake()

    @property
    def ended(self) -> bool:
        return self._feeds[-1].ended

    @property
    def finished(self) -> bool:
        return self._feeds[-1].finished

    def totals(self) -> tuple[int, int]:
        written, sampled = zip(*(feed.totals() for feed in self._feeds), strict=True)
        return sum(written), sum(sampled)

    def era(self) -> tuple[int, int]:
        dropped, loaded = zip(*(feed.era() for feed in self._feeds), strict=True)
        return sum(dropped), sum(loaded)

    def copy_version(self) -> int:
        return sum(feed.copy_version() for feed in self._feeds)

    def check_copy(self, split: bool) -> None:
        for feed in self._feeds:
            feed.check_copy(False)

    def lane(self) -> int:
        return max(feed.lane() for feed in self._feeds)

    def signature(self) -> Any:
        return [self._weights, [feed.signature() for feed in self._feeds]]

    def fingerprint(self) -> str:
        return " ".join(feed.fingerprint() for feed in self._feeds)

    @property
    def live(self) -> bool:
        return any(feed.live for feed in self._feeds)

    def expect_writes(self, expected: bool) -> None:
        for feed in self._feeds:
            feed.expect_writes(expected and feed is self._feeds[-1])

    def end_episodes(self) -> None:
        for feed in self._feeds:
            feed.end_episodes()

    @contextlib.contextmanager
    def still(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for feed in sorted(self._feeds, key=lambda feed: id(feed.contents)):
                stack.enter_context(feed.still())
            yield

    def parts(self, prefix: str, rows: SavedRows, priorities: bool) -> Iterator[tuple[str, Any]]:
        for member, feed in enumerate(self._feeds):
            yield from feed.parts(f"{prefix}{member}/", rows, priorities)
        yield f"{prefix}mixture", {"buffers": len(self._feeds)}

    @contextlib.contextmanager
    def restoring(self, saved: Mapping[str, Any], prefix: str) -> Iterator[bool]:
        if (buffers := saved[f"{prefix}mixture"]["buffers"]) != len(self._feeds):
            raise CheckpointError(
                f"The checkpoint is of {buffers} buffers, not {len(self._feeds)}."
            )
        with self.still(), contextlib.ExitStack() as stack:
            restored = [
                feed.restoring(saved, f"{prefix}{i}/") for i, feed in enumerate(self._feeds)
            ]
            yield all([stack.enter_context(each) for each in restored])  # noqa: C419

    def stats(self) -> dict[str, float]:
        each = [feed.stats() for feed in self._feeds]
        totals = ("rows", "capacity", "written", "sampled", "bytes")
        stats = {name: sum(member[name] for member in each) for name in totals}
        return stats | {f"{i}/{k}": v for i, member in enumerate(each) for k, v in member.items()}


def _meaning(buffer: ReplayBuffer) -> Any:
    slices = buffer.sampler._slices
    sums = [view.discount_key for view in buffer._contents.views if isinstance(view, NStep)]
    return *sums, slices and (slices.slice_len, slices.strict_length, slices.output_layout)


class Mixture(ReplaySource):
    """Endless batches with set shares from each buffer, such as half demonstrations, half live.

    Each buffer contributes through its own sampler, views and transform. A batch holds the fields
    that all of them have, buffer by buffer, and ``buffer_id`` says where each row is from.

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
        self.buffers = list(buffers)
        shares = [amount("A weight", weight) for weight in weights]
        if len(shares) != len(self.buffers) or not sum(shares):
            raise ValueError(f"Give one weight for each of the {len(buffers)} buffers, not all 0.")
        if len(set(map(id, buffers))) < len(buffers):
            raise ValueError("A buffer is in the Mixture twice. Add its weights instead.")
        for buffer in buffers:
            if not isinstance(buffer, ReplayBuffer) or buffer.storage.holds_objects:
                raise TypeError("A Mixture takes ReplayBuffers with a tensor or memmap storage.")
            if any(stage._awaits or stage.concurrency > 1 for stage in buffer._stages):
                raise ValueError(
                    "Give async and concurrent stages to the Mixture, not its buffers."
                )
        if len(set(map(_meaning, buffers))) > 1:
            raise ValueError(
                "The buffers differ in NStep, slice length or padding, so rows of one batch would "
                "mean different things. Give them the same kind of views and slices."
            )
        self._priority_key = as_key(priority_key)
        super().__init__(
            _MixedFeed(self.buffers, shares),
            batch_size=count("batch_size", batch_size),
            prefetch=prefetch,
            transform=transform,
            pin_memory=pin_memory,
            device=device,
            seed=choose_seed(seed, None),
        )

    def update_priority(self, batch: Any, priority: Any) -> None:
        """Send each row's priority to its own buffer, if that one has priorities."""
        if not isinstance(batch, Mapping):
            raise TypeError("A slot does not say which buffer it is in. Pass the batch.")
        if not any(isinstance(buffer.sampler, PrioritizedSampler) for buffer in self.buffers):
            raise TypeError("None of the Mixture's buffers has a prioritized sampler.")
        ids, members = row_ids(batch), integers(batch[BUFFER_ID], "Buffer ids")
        ids, members = (first_steps_if_per_slice(each, priority) for each in (ids, members))
        values = priorities_for(priority, ids.shape)
        for member, buffer in enumerate(self.buffers):
            own = members.ravel() == member
            if isinstance(buffer.sampler, PrioritizedSampler) and own.any():
                buffer.update_priority({ROW_ID: ids.ravel()[own]}, values[own])

    def update_tensordict_priority(self, batch: Any) -> None:
        self.update_priority(batch, priority_field(batch, self._priority_key))

    def update_rows(self, batch: Any, keys: KeyLike | Sequence[KeyLike]) -> int:
        """Write fields back to each row's own buffer. All of those must be writable."""
        members = batch[BUFFER_ID].reshape(len(batch), -1)[:, 0]
        batch = batch.exclude(BUFFER_ID)
        targets = {member: self.buffers[member] for member in members.unique().tolist()}
        for buffer in targets.values():
            buffer._contents.check_writable()
        return sum(buffer.update_rows(batch[members == i], keys) for i, buffer in targets.items())

    def __repr__(self) -> str:
        return f"Mixture({self.buffers!r}, batch_size={self.batch_size})"
