"""The first half of sampling: choosing rows. It is cheap, and yields plain data."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rbpipe.atomic import Change
from rbpipe.sampling import orders, windows
from rbpipe.sampling.dice import Dice
from rbpipe.sampling.draw import Draw, Gathered, ObjectDraw
from rbpipe.sampling.plans import Order, Plan, Request, empty_error
from rbpipe.sampling.rows import Rows, held_ids
from rbpipe.sampling.samplers import PrioritizedSampler, Sampler, is_own_code, slicing
from rbpipe.sampling.slices import ShortEpisodes
from rbpipe.sampling.taps import View
from rbpipe.sampling.tree import Tree
from rbpipe.storage.objects import ObjectTable
from rbpipe.storage.table import Table
from rbpipe.values import on_host


class Planner:
    """A sampler and its views over one table. The caller holds the lock."""

    def __init__(self, table: Table, sampler: Sampler, views: Sequence[View], decode: bool) -> None:
        self.table, self._timeline = table, table.timeline
        self._sampler, self._slices = sampler, slicing(sampler)
        self._views, self._decode = views, decode
        self._prioritized = sampler if isinstance(sampler, PrioritizedSampler) else None
        self._is_users = is_own_code(sampler, "draw")
        self.tree: Tree | None = None
        if self._prioritized or (self._slices and not sampler.exhausts):
            eps = self._prioritized.eps if self._prioritized else None
            padded = self._slices is not None and not self._slices.strict_length
            self.tree = Tree(table.directory, table.timeline, eps, padded)
        self._dice = Dice(views)
        self._short = ShortEpisodes(table, self._slices is not None and self._slices.strict_length)
        self.rows = Rows(table, self.tree, self._dice, self._short.explain_nothing)
        self._kind = ObjectDraw if isinstance(table, ObjectTable) else Draw
        self._view_draw: Draw | None = None
        self._draw: Draw | None = self._kind(table, views, self._slices, decode)
        self.plain_draw = Draw(table, decode=decode) if views or self._slices else self._draw

    @property
    def draw(self) -> Draw:
        if self._draw is None:
            self._draw = Draw(self.table, self._views, self._slices, self._decode)
        return self._draw

    def read(self, ids: np.ndarray) -> tuple[Draw, Gathered]:
        """These held rows, through the views and without the marks of slices."""
        if self._view_draw is None:
            self._view_draw = self._kind(self.table, self._views, None, self._decode)
        draw, plan = self._view_draw, Plan(ids)
        if draw.trails.is_needed:  # with dice of its own, since a sampler may be calling
            dice = Dice(self._views)
            rows = Rows(self.table, self.tree, dice, self._short.explain_nothing)
            plan = draw.trails.follow(plan, rows, dice)
        return draw, draw.gather(plan, reuse=False)

    def forget_draws(self, change: Change) -> None:
        """A view's settings are about to change."""
        change.assign(self, _draw=None, _view_draw=None)

    def is_tuned(self, window: int) -> bool:
        alpha = self._prioritized.alpha if self._prioritized else 0.0
        return self.tree is None or self.tree.is_tuned(alpha, window)

    def tune(self, change: Change, window: int) -> None:
        """Weigh every row for this slice length and the sampler's present alpha."""
        if self.tree is not None:
            self.tree.tune(change, self._prioritized.alpha if self._prioritized else 0.0, window)

    def order(self, window: int) -> Order:
        """The anchors of an epoch that starts now."""
        sampler, slices = self._sampler, self._slices
        firsts, counts = self._timeline.episodes() if slices else self._timeline.held()
        if slices is not None:
            if counts.max(initial=0) < window:
                self._short.explain(window)
            if sampler.overlap:
                counts = np.maximum(counts - window + 1, 0 if slices.strict_length else 1)
            else:
                counts = -(-counts // window)
        if not counts.any():
            raise empty_error()
        ends = np.cumsum(counts[counts > 0])
        return Order(firsts[counts > 0], ends, sampler.shuffle, sampler.overlap)

    def plan(self, request: Request) -> Plan | None:
        """None if every row of this part of an epoch has been overwritten."""
        key, position, anchors, self.rows.slice_len, order, _, _ = request
        self._dice.begin(key, position)
        weights = None
        if order is not None:
            ids = orders.in_epoch(self._timeline, request)
        elif self._is_users:
            ids, weights = self._users_anchors(request)
        elif type(ids := self._sampler.draw(self.rows, anchors, _NO_GENERATOR)) is tuple:
            ids, weights = ids
        plan = (
            Plan(ids, None, weights) if self._slices is None else self._slice(ids, weights, request)
        )
        if not len(plan.ids):
            return None
        return self.follow(plan) if (self._draw or self.draw).trails.is_needed else plan

    def follow(self, plan: Plan) -> Plan:
        return self.draw.trails.follow(plan, self.rows, self._dice)

    def _users_anchors(self, request: Request) -> tuple[np.ndarray, np.ndarray | None]:
        name, count = f"{type(self._sampler).__name__}.draw", request.anchors
        if not len(self.rows):
            raise empty_error()
        drawn = self._sampler.draw(self.rows, count, self._dice.for_sampler())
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

    def _slice(self, anchors: np.ndarray, weights: np.ndarray | None, request: Request) -> Plan:
        assert self._slices is not None
        ids, steps, all_whole = windows.slices(self._timeline, anchors, request.window)
        if all_whole:
            return Plan(ids, steps, weights)
        if not self._slices.strict_length:
            if steps.max() == 1 and request.order is None:
                self._short.look_for_interleaving(request.window)
            return Plan(ids, steps, weights)
        whole = steps == request.window
        if request.order is None:
            self._short.explain(request.window)
            raise ValueError(
                f"{type(self._sampler).__name__}.draw returned row {anchors[~whole][0]}, whose "
                f"episode has no {request.window} steps from there on. Check with rows.episode(), "
                "or pad with strict_length=False."
            )
        return self._slice(anchors[whole], None, request)  # update_rows has split a window


_NO_GENERATOR: Any = None  # the built-in samplers take their random numbers from `rows`
