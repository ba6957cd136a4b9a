"""The first half of sampling: from a place in a pass to the anchors of its batch."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from rbpipe.kernels.compiling import bound
from rbpipe.kernels.orders import draw_uniform, in_epoch
from rbpipe.kernels.random import derive
from rbpipe.rows.convert import on_host
from rbpipe.sampling import samplers, token_budget
from rbpipe.sampling.diagnostics import ShortEpisodes
from rbpipe.sampling.plans import Cursor, NothingToSample, Order, Plan, Request, empty_error
from rbpipe.sampling.priorities import Weighing
from rbpipe.sampling.randomness import Randomness
from rbpipe.sampling.rows import Rows, held_ids
from rbpipe.sampling.samplers import RandomSampler, Sampler, slice_length, slicing
from rbpipe.storage.table import Table
from rbpipe.storage.timeline import Timeline
from rbpipe.storage.unordered import UnorderedTimeline

_MOST_REDRAWS, _MOST_EPOCHS_IN_A_BATCH = 200, 4096
_NO_GENERATOR: Any = None  # the built-in samplers take their random numbers from `rows`


def check_epochs_in_a_batch(epochs: int) -> None:
    if epochs > _MOST_EPOCHS_IN_A_BATCH:
        raise ValueError(
            f"A batch may run through at most {_MOST_EPOCHS_IN_A_BATCH:,} epochs. Ask for fewer "
            "rows, or sample with replacement."
        )


class Cursors(ABC):
    """The half of a ``Source`` that needs no rows: a sampler's epochs, and each rank's share."""

    def __init__(self, config: Any) -> None:
        self.config, self._sampler, self._slices = config, config.sampler, config.slices
        self.exhausts: bool = config.sampler.exhausts
        self._cuts: tuple[Any, int, np.ndarray] = None, 0, np.zeros(0)  # the latest, for ranks

    @abstractmethod
    def order(self, window: int, batch_size: int, key: int) -> Order:
        """The anchors of an epoch that starts now."""

    def window(self, batch_size: int) -> int:
        return 1 if self._slices is None else slice_length(self._slices, batch_size)

    def check_stacking(self) -> bool:
        self.config.check_joinable(
            "sample((groups, size)) stacks batches", "Take one batch, and reshape it"
        )
        return self._slices is None or self._slices.num_slices is None

    def _steps(self, anchors: int, per_batch: int, world: int) -> int:
        full, rest = divmod(anchors, per_batch * world)
        if self._sampler.drop_last and not full:
            raise NothingToSample(
                f"drop_last=True leaves no batch: an epoch has {anchors} rows or slices, and a "
                f"step takes {per_batch * world}. Write more, or lower the batch size."
            )
        return full + bool(rest and not self._sampler.drop_last)

    def length(self, batch_size: int, world: int) -> int:
        order = self.order(window := self.window(batch_size), batch_size, 0)
        if order.cuts is not None:
            return -(-(len(order.cuts) - 1) // world)
        return self._steps(order.size, batch_size // window, world)

    def start(self, seed: int, epoch: int, batch_size: int) -> Cursor:
        key, window, order = derive(seed, epoch), self.window(batch_size), None
        if self.exhausts:
            samplers.check(self._sampler)
            order = self.order(window, batch_size, key)
        return Cursor(seed, epoch, key, 0, 0, window, order)

    def advance(
        self, cursor: Cursor, batch_size: int, rank: int, world: int, cycle: bool
    ) -> tuple[Request, Cursor] | None:
        seed, epoch, key, batches, taken, epoch_window, order, dealt = cursor
        window = 1 if self._slices is None else slice_length(self._slices, batch_size)
        size = batch_size // window
        if order is None:
            request = Request(key, batches * world + rank, size, window)
            return request, Cursor(seed, epoch, key, batches + 1, 0, window, None)
        total = order.size - dealt
        if order.cuts is not None and taken < total:
            return self._advance_by_cuts(cursor, batch_size, rank, world)
        if order.cuts is not None or (dealt and self._sampler.drop_last and total < size * world):
            start = count = 0
        elif world == 1:
            start, count = taken, min(size, total - taken)
            if count < size and self._sampler.drop_last:
                self._steps(total, size, 1)  # raises if the epoch has no batch at all
                count = 0
        else:
            start, count = self._share(total, size, batches, rank, world)
        if count <= 0 or window != epoch_window:
            following = self.start(seed, epoch + 1, batch_size) if cycle else None
            return following and self.advance(following, batch_size, rank, world, False)
        request = Request(key, batches, count, window, order, dealt + start * world + rank, world)
        return request, Cursor(seed, epoch, key, batches + 1, taken + size, window, order, dealt)

    def _advance_by_cuts(
        self, cursor: Cursor, batch_size: int, rank: int, world: int
    ) -> tuple[Request, Cursor]:
        order: Any = cursor.order
        if self._cuts[0] is not order or self._cuts[1] != world:
            self._cuts = order, world, token_budget.for_ranks(order.cuts, world)
        cuts, taken = self._cuts[2], cursor.anchors
        first = int(np.searchsorted(cuts, taken, side="right")) - 1
        own = (first + rank) % (len(cuts) - 1)
        start, stop, after = cuts[[own, own + 1, min(first + world, len(cuts) - 1)]].tolist()
        if world == 1:  # sample() may ask for fewer rows than the epoch was cut for
            start = taken
            stop = after = min(stop, start + batch_size)
        request = Request(cursor.key, cursor.batches, stop - start, 1, order, start)
        return request, cursor._replace(batches=cursor.batches + 1, anchors=after)

    def reshare(self, cursor: Cursor, batch_size: int, old_world: int, world: int) -> Cursor:
        if cursor.order is None:  # go on after the last random draw
            return cursor._replace(batches=-(-cursor.batches * old_world // world))
        if cursor.order.cuts is not None:
            cuts = token_budget.for_ranks(cursor.order.cuts, old_world)
            rest = cuts[min(cursor.batches * old_world, len(cuts) - 1) :]
            order = cursor.order._replace(cuts=rest)
            return cursor._replace(batches=0, anchors=int(rest[0]), order=order)
        total, size = cursor.order.size - cursor.dealt, batch_size // cursor.window
        # Whatever the ranks have had so far lies at the front of the order, with no gap.
        step, done = cursor.batches, total
        if not self._sampler.drop_last or total >= size * old_world:
            shares = [self._share(total, size, step, rank, old_world) for rank in range(old_world)]
            done = sum(start for start, _ in shares) if shares[0][1] else total
        return cursor._replace(batches=0, anchors=0, dealt=cursor.dealt + done)

    def take_rows(self, cursor: Cursor, rows: int) -> tuple[list[Request], Cursor]:
        """Requests for exactly ``rows`` rows, running on into the next epoch if need be."""
        requests, left = [], rows // self.window(rows)
        while left:
            step = self.advance(cursor, rows, 0, 1, True)
            assert step is not None
            request, cursor = step
            if request.anchors > left:
                request = request._replace(anchors=left)
                cursor = cursor._replace(anchors=request.start + left)
            requests.append(request)
            left -= request.anchors
            check_epochs_in_a_batch(len(requests))
        return requests, cursor

    def _share(self, total: int, size: int, step: int, rank: int, world: int) -> tuple[int, int]:
        """Of a rank's every ``world``-th anchor, where this step's batch starts, and its size.

        The last batches shrink so that none is empty. Only a rank with fewer anchors than steps
        runs past the epoch's end, and so repeats one.
        """
        steps = self._steps(total, size, world)
        if step >= steps:
            return 0, 0
        own = max(len(range(rank, total, world)), steps)
        start, stop = (min(k * size, own - (steps - k)) for k in (step, step + 1))
        return start, stop - start


def _in_epoch(timeline: Timeline, request: Request) -> np.ndarray:
    """The anchors of a request's part of its epoch, less those that are overwritten by now."""
    key, _, anchors, window, order, start, stride = request
    assert order is not None
    step = timeline.streams * (1 if order.overlap else window)
    ids = np.arange(start, start + anchors * stride, stride)
    return ids[: in_epoch(timeline.clock, order.firsts, order.ends, step, key, order.shuffle, ids)]


class Picker:
    """Turns a request into anchors, by an epoch's order or by the sampler's ``draw``."""

    def __init__(
        self,
        table: Table,
        sampler: Sampler,
        weighing: Weighing,
        rows: Rows,
        randomness: Randomness,
        short: ShortEpisodes,
    ) -> None:
        self._episodes, self._timeline = table.episodes, table.timeline
        self._sampler, self._weighing = sampler, weighing
        self._rows, self._randomness, self._short = rows, randomness, short
        self._is_users = samplers.is_own_code(sampler, "draw")
        is_random = getattr(sampler.draw, "__func__", None) is RandomSampler.draw
        self._is_uniform = is_random and not (
            weighing.skip_last or isinstance(table.timeline, UnorderedTimeline)
        )

    @functools.cached_property
    def _draw_uniform(self) -> Callable[[int, int, np.ndarray], bool]:
        return bound(draw_uniform, (self._timeline.clock,), 0, 0, np.empty(0, np.int64))

    def order(self, window: int) -> Order:
        """The anchors of an epoch that starts now."""
        sampler, (_, padded, crossing, skip, *_) = self._sampler, self._weighing
        by_episode = skip or (slicing(sampler) and not crossing)
        firsts, counts = self._episodes.runs() if by_episode else self._timeline.held()
        if counts.max(initial=0) < window + skip:
            self._short.explain(window)
        if sampler.overlap:
            counts = np.maximum(counts - window - skip + 1, padded & (counts > 0))
        elif padded or not (counts % window).any():
            counts = -(-counts // window)
        else:
            raise ValueError(
                f"Slices of {window} that do not overlap would leave out the end of a stream of "
                f"{counts[counts % window > 0][0]} rows. Choose a length that divides it, or pad "
                "with strict_length=False."
            )
        if not counts.any():
            raise empty_error()
        ends = np.cumsum(counts[counts > 0])
        return Order(firsts[counts > 0], ends, sampler.shuffle, sampler.overlap)

    def pick(self, request: Request) -> Plan:
        """It has no rows if all of this part of an epoch have been overwritten."""
        key, position, count, window, order, _, _ = request
        if order is not None:
            return Plan(_in_epoch(self._timeline, request))
        if self._is_uniform:  # what its `draw` comes to
            ids = np.empty(count, np.int64)
            if not self._draw_uniform(key, position, ids):
                raise empty_error()
            return Plan(ids)
        self._randomness.begin(key, position)
        self._rows.slice_len = window
        if self._is_users:
            return self._users_anchors(count, window)
        drawn = self._sampler.draw(self._rows, count, _NO_GENERATOR)
        return Plan(drawn[0], None, drawn[1]) if type(drawn) is tuple else Plan(drawn)

    def _users_anchors(self, count: int, window: int) -> Plan:
        """Those that a view's ``skip_last`` rules out are drawn again."""
        if not len(self._timeline):
            raise empty_error()
        rng, skip = self._randomness.for_sampler(), self._weighing.skip_last
        ids, weights = self._users_draw(count, rng)
        for _ in range(_MOST_REDRAWS):
            if not skip:
                return Plan(ids, None, weights)
            late = self._timeline.steps_ahead(ids, window + skip) < window + skip
            if not late.any():
                return Plan(ids, None, weights)
            ids[late], new_weights = self._users_draw(int(late.sum()), rng)
            if weights is not None:
                weights[late] = new_weights
        self._short.explain(window)
        raise NothingToSample(
            f"{type(self._sampler).__name__}.draw keeps returning rows that skip_last={skip} rules "
            "out. Take them from rows.weighted_ids(), or check with rows.episode()."
        )

    def _users_draw(self, count: int, rng: Any) -> tuple[np.ndarray, np.ndarray | None]:
        name, drawn = (
            f"{type(self._sampler).__name__}.draw",
            self._sampler.draw(self._rows, count, rng),
        )
        ids, weights = drawn if isinstance(drawn, tuple) else (drawn, None)
        ids = held_ids(self._timeline, ids, name)
        if len(ids) != count:
            raise ValueError(
                f"{name} returned {len(ids)} row ids, where {count} were asked for. If there are "
                "too few rows as yet, raise rbpipe.NothingToSample."
            )
        if weights is not None:
            weights = np.array(on_host(weights), np.float32)
            if weights.shape != ids.shape or not np.isfinite(weights).all():
                raise ValueError(f"{name} must return one finite weight for each of {count} ids.")
        return ids, weights
