"""Batches that hold set shares of several buffers."""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from rbpipe.arguments import KeyLike, amount, as_key, count, spell
from rbpipe.atomic import Change, Result
from rbpipe.batch import BOOKKEEPING, BUFFER_ID, ROW_ID, WEIGHT, loadable
from rbpipe.buffer import ReplayBuffer, priority_field
from rbpipe.checkpoint import CheckpointError
from rbpipe.checkpoint.snapshot import Restored
from rbpipe.iteration.feed import Feed, Overwritten, Patience, SavedRows, Ticket
from rbpipe.iteration.source import ReplaySource, choose_seed
from rbpipe.native import derive
from rbpipe.pipeline.engine import Pipeline
from rbpipe.pipeline.stage import Transform
from rbpipe.sampling.planner import NothingToSample
from rbpipe.sampling.samplers import PrioritizedSampler
from rbpipe.sampling.views import NStep
from rbpipe.settings import FixedList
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


@contextlib.contextmanager
def _blaming(member: int) -> Iterator[None]:
    try:
        yield
    except NothingToSample as error:
        error.member = member
        raise


class _MixedTicket(Ticket):
    def __init__(self, feed: "_MixedFeed", key: int, pieces: list[tuple[int, Ticket]]) -> None:
        self._feed, self._key, self.pieces = feed, key, pieces
        self.rows = sum(ticket.rows for _, ticket in pieces)
        self._info: dict[str, Any] = {}

    def rows_of(self, member: int) -> int:
        return sum(ticket.rows for own, ticket in self.pieces if own == member)

    @property
    def settled(self) -> int:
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

    def __init__(self, buffers: list[ReplayBuffer], weights: tuple[float, ...]) -> None:
        self._feeds: list[Any] = [buffer._feed for buffer in buffers]
        self.weights = self._first_weights = weights  # they may be annealed
        self.buffers = buffers
        self.on_device = next((feed.on_device for feed in self._feeds if feed.on_device), None)
        for flag in ("gated", "slow", "shared"):
            setattr(self, flag, any(getattr(feed, flag) for feed in self._feeds))

    def _shares(self, batch_size: int) -> tuple[int, ...]:
        return self.shares_by(self.weights, batch_size)

    def shares_by(self, weights: tuple[float, ...], batch_size: int) -> tuple[int, ...]:
        slices = [buffer.sampler._slices for buffer in self.buffers]
        unit = math.lcm(*((s.slice_len or s.num_slices or 1) if s else 1 for s in slices))
        shares = _shares(weights, unit, batch_size)
        lengths = {s._window(share) for s, share in zip(slices, shares, strict=True) if s and share}
        if len(lengths) > 1:
            raise ValueError(
                f"The buffers' shares of a batch, {list(shares)}, would have slices of "
                f"{sorted(lengths)} steps. Give every sampler the same slice_len."
            )
        return shares

    def __len__(self) -> int:
        return sum(map(len, self._feeds))

    def check_batch_size(self, batch_size: int) -> None:
        for feed, share in zip(self._feeds, self._shares(batch_size), strict=True):
            if share:
                feed.check_batch_size(share)

    def begin(self, seed: int, epoch: int, batch_size: int) -> Any:
        return derive(seed, epoch), 0, [None] * len(self._feeds)

    def advance(
        self, cursor: Any, batch_size: int, rank: int, world: int, cycle: bool
    ) -> tuple[Any, Any]:
        key, position, cursors = cursor[0], cursor[1], list(cursor[2])
        requests = []
        for member, share in enumerate(self._shares(batch_size)):
            # Each rank walks through every rank's rows, so that all cursors stay the same.
            for turn in range(world if share else 0):
                feed = self._feeds[member]
                with _blaming(member):
                    own = cursors[member] or feed.begin(derive(key, member), 0, share)
                    taken, cursors[member] = feed.take_rows(own, share)
                requests += [(member, request) for request in taken if turn == rank]
        return (derive(key, -1 - position * world - rank), requests), (key, position + 1, cursors)

    def draw(self, request: Any, ahead: bool) -> Ticket:
        pieces = []
        for member, part in request[1]:
            with contextlib.suppress(Overwritten), _blaming(member):
                pieces.append((member, self._feeds[member].draw(part, ahead)))
        if not pieces:
            raise Overwritten
        return _MixedTicket(self, request[0], pieces)

    def revive(self, saved: Any) -> Ticket:
        return _MixedTicket(self, saved[0], [(i, self._feeds[i].revive(t)) for i, t in saved[1]])

    def await_turn(self, ticket: Any, patience: Patience) -> bool:
        if ticket is None:
            return all(feed.await_allowance(0, patience) for feed in self._feeds)
        return all(feed.await_allowance(rows, patience) for feed, rows in self._owed(ticket))

    def _owed(self, ticket: _MixedTicket) -> list[tuple[Any, int]]:
        return [(feed, rows) for i, feed in enumerate(self._feeds) if (rows := ticket.rows_of(i))]

    def hand_over(self, ticket: Any, change: Change) -> bool:
        def count_all() -> bool:
            if not all(feed.may_sample(rows) for feed, rows in self._owed(ticket)):
                return False
            for feed, rows in self._owed(ticket):
                feed.count(change, rows)
            change.commit()
            return True

        return self.hold(count_all)

    def await_rows(self, patience: Patience, written: int, error: NothingToSample) -> bool:
        lacking = self._feeds[error.member]
        own = lacking.totals()[0]
        return self.totals()[0] != written or bool(lacking.await_rows(patience, own, error))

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
        return [list(self._first_weights), [feed.signature() for feed in self._feeds]]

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

    def hold(self, action: Callable[..., Result], *args: Any) -> Result:
        for feed in sorted(self._feeds, key=lambda feed: id(feed.contents)):
            action = functools.partial(feed.hold, action)
        return action(*args)

    def check_not_interrupting(self) -> None:
        for feed in self._feeds:
            feed.check_not_interrupting()

    def parts(self, prefix: str, rows: SavedRows, priorities: bool) -> Iterator[tuple[str, Any]]:
        for member, feed in enumerate(self._feeds):
            yield from feed.parts(f"{prefix}{member}/", rows, priorities)
        weights = {"first_weights": self._first_weights, "weights": self.weights}
        yield f"{prefix}mixture", {"buffers": len(self._feeds), **weights}

    def restore(self, change: Change, saved: Mapping[str, Any], prefix: str) -> Restored:
        header = saved[f"{prefix}mixture"]
        if header["buffers"] != len(self._feeds):
            raise CheckpointError(
                f"The checkpoint is of {header['buffers']} buffers, not {len(self._feeds)}."
            )
        if header.get("first_weights") == self._first_weights:
            change.assign(self, weights=header["weights"])
        each = [feed.restore(change, saved, f"{prefix}{i}/") for i, feed in enumerate(self._feeds)]
        return Restored(
            all(member.same_places for member in each),
            (sum(member.era[0] for member in each), sum(member.era[1] for member in each)),
            sum(member.written for member in each),
            sum(member.sampled for member in each),
        )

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
        self._buffers = list(buffers)
        shares = self._checked(weights)
        if len(set(map(id, buffers))) < len(buffers):
            raise ValueError("A buffer is in the Mixture twice. Add its weights instead.")
        for buffer in buffers:
            if not isinstance(buffer, ReplayBuffer) or buffer.storage.holds_objects:
                raise TypeError("A Mixture takes ReplayBuffers with a tensor or memmap storage.")
            if any(stage._awaits or stage.concurrency > 1 for stage in buffer._stages):
                raise ValueError(
                    "Give async and concurrent stages to the Mixture, not its buffers."
                )
            buffer._warn_of_overridden_sample()
        if len(set(map(_meaning, buffers))) > 1:
            raise ValueError(
                "The buffers differ in NStep, slice length or padding, so rows of one batch would "
                "mean different things. Give them the same kind of views and slices."
            )
        self._priority_key = as_key(priority_key)
        self._mixed = _MixedFeed(self._buffers, shares)
        super().__init__(
            self._mixed,
            batch_size=count("batch_size", batch_size),
            prefetch=prefetch,
            transform=transform,
            pin_memory=pin_memory,
            device=device,
            seed=choose_seed(seed, None),
        )

    def _checked(self, weights: Sequence[float]) -> tuple[float, ...]:
        shares = tuple(amount("A weight", weight) for weight in weights)
        if len(shares) != len(self._buffers) or not sum(shares):
            raise ValueError(
                f"Give one weight for each of the {len(self._buffers)} buffers, not all 0."
            )
        return shares

    @property
    def buffers(self) -> list[ReplayBuffer]:
        return FixedList(self._buffers)

    @property
    def weights(self) -> Sequence[float]:
        """The buffers' shares. New ones hold from the next batch that is planned."""
        return self._mixed.weights

    @weights.setter
    def weights(self, weights: Sequence[float]) -> None:
        shares = self._checked(weights)
        self._mixed.shares_by(shares, self._required_batch_size())
        self._mixed.weights = shares
        for buffer in self._buffers:
            buffer._contents.setting_changed()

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
