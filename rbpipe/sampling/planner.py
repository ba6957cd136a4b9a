"""The first half of sampling: choosing rows. It is cheap, and yields plain data."""

from typing import NamedTuple

import numpy as np

from rbpipe.arguments import spell
from rbpipe.atomic import Change
from rbpipe.sampling import orders, windows
from rbpipe.sampling.samplers import PrioritizedSampler, Sampler
from rbpipe.sampling.tree import Tree
from rbpipe.sampling.views import NStep
from rbpipe.storage.table import Table, as_bytes
from rbpipe.timeline import HEAD, TAIL

_ROWS_TO_SHOW_INTERLEAVING = 1 << 14


class Plan(NamedTuple):
    ids: np.ndarray  # every row of the batch, flat; padding repeats a slice's last row
    steps: np.ndarray | None = None  # for each anchor, the real steps in its slice or n-step sum
    weights: np.ndarray | None = None  # for each anchor, its importance weight
    horizon: tuple[int, float] | None = None  # an NStep's n and gamma when it was planned


class Request(NamedTuple):
    """Which batch to plan: number ``position`` under ``key``, and its share of the epoch."""

    key: int
    position: int
    anchors: int
    window: int
    span: np.ndarray | None = None
    start: int = 0
    stride: int = 1
    order: tuple[bool, bool] | None = None  # the sampler's shuffle and overlap when the epoch began


class NothingToSample(RuntimeError):
    """The buffer holds no row, or none that its sampler can use."""

    member = 0  # in a Mixture, which buffer that is


def empty_error() -> NothingToSample:
    return NothingToSample(
        "The buffer is empty. Write rows with add() or extend() first; if another thread or "
        "process writes them, wait with sample(timeout=...) or limiter=RateLimiter(min_size=...)."
    )


class Planner:
    """An order and a window over one table. The caller holds the arena's lock."""

    def __init__(self, table: Table, sampler: Sampler, nstep: NStep | None) -> None:
        self._table, self._timeline = table, table.timeline
        self._sampler, self._slices, self._nstep = sampler, sampler._slices, nstep
        self._next_look = 0
        self.prioritized = sampler if isinstance(sampler, PrioritizedSampler) else None
        self.tree: Tree | None = None
        if self.prioritized or (self._slices and not sampler.exhausts):
            eps = self.prioritized.eps if self.prioritized else 0.0
            padded = self._slices is not None and not self._slices.strict_length
            self.tree = Tree(table.directory, table.timeline, eps, padded)

    def is_tuned(self, window: int) -> bool:
        alpha = self.prioritized.alpha if self.prioritized else 0.0
        return self.tree is None or self.tree.is_tuned(alpha, window)

    def tune(self, change: Change, window: int) -> None:
        """Weigh every row for this slice length and the sampler's present alpha."""
        if self.tree is not None:
            self.tree.tune(change, self.prioritized.alpha if self.prioritized else 0.0, window)

    def span(self, window: int) -> np.ndarray:
        """The anchors of an epoch that starts now; see ``orders.draw_epoch``."""
        timeline = self._timeline
        if self._slices is None:
            firsts, counts = timeline.held()
        else:
            firsts, lengths = timeline.episodes()
            if lengths.max(initial=0) < window:
                self._explain_short(window)
            if self._sampler.overlap:
                counts = np.maximum(lengths - window + 1, 0 if self._slices.strict_length else 1)
            else:
                counts = -(-lengths // window)
        if not counts.any():
            raise empty_error()
        return np.stack([firsts[counts > 0], np.cumsum(counts[counts > 0])])

    def plan(self, request: Request) -> Plan | None:
        """None if every row of this part of an epoch has been overwritten."""
        key, position, anchors, window, span, start, stride, order = request
        timeline, weights = self._timeline, None
        if span is not None:
            shuffle, overlap = order or (self._sampler.shuffle, self._sampler.overlap)
            id_step = timeline.streams * (1 if overlap else window)
            ids = np.arange(start, start + anchors * stride, stride)
            ids = ids[: orders.draw_epoch(timeline.clock, span, id_step, key, shuffle, ids)]
        elif self.tree is None:
            ids = np.empty(anchors, np.int64)
            if not orders.draw_uniform(timeline.clock, key, position, ids):
                raise empty_error()
        elif self.prioritized:
            ids, weights = self.tree.draw(key, position, anchors, self.prioritized.beta)
        else:
            ids, _ = self.tree.draw(key, position, anchors, 0.0)
        if not len(ids):
            if span is None:
                self._explain_nothing(window)
            return None
        if self._slices is not None:
            return self._slice(ids, weights, window)
        if self._nstep is None:
            return Plan(ids, None, weights)
        horizon = self._nstep.n, self._nstep.gamma
        return Plan(ids, windows.steps_ahead(timeline, ids, horizon[0]), weights, horizon)

    def _slice(self, ids: np.ndarray, weights: np.ndarray | None, window: int) -> Plan | None:
        assert self._slices is not None
        timeline = self._timeline
        steps = windows.steps_ahead(timeline, ids, window)
        if self._sampler.exhausts:
            if self._slices.strict_length:  # update_rows may have split a window since the start
                ids, steps = ids[steps == window], steps[steps == window]
        elif not self._slices.strict_length and window > 1 and steps.max() == 1:
            self._look_for_interleaving(window)
        rows = windows.widen(timeline, ids, steps, window)
        return Plan(rows.ravel(), steps, weights) if len(ids) else None

    def _explain_nothing(self, window: int) -> None:
        if not len(self._timeline):
            raise empty_error()
        self._explain_short(window)
        raise NothingToSample("Every priority is 0, and so is eps. Give the sampler eps > 0.")

    def _explain_short(self, window: int) -> None:
        """Raise if no episode is as long as a slice, unless padding is the right answer."""
        timeline = self._timeline
        if self._slices is None or not len(timeline):
            return
        longest = int(timeline.episodes().lengths.max())
        if longest >= window:
            return
        self._refuse_interleaved(window)
        if self._slices.strict_length:
            raise NothingToSample(
                f"No trajectory is as long as a slice of {window}: the longest has {longest} "
                "steps. Write more, shorten the slices, or pad with strict_length=False. Whole "
                "episodes are written with extend(), since add() stores one step."
            )

    def _look_for_interleaving(self, window: int) -> None:
        """Slices of one step may be right, so this waits for as many new rows as it has read."""
        head = self._timeline.clock.item(0, HEAD)
        if head >= self._next_look:
            self._refuse_interleaved(window)
            self._next_look = head + min(len(self._timeline), _ROWS_TO_SHOW_INTERLEAVING)

    def _refuse_interleaved(self, window: int) -> None:
        """Raise if the newest rows are short runs of trajectories that go on later."""
        table, timeline, rule = self._table, self._timeline, self._table.rule
        if rule.trajectory is None or timeline.streams > 1:
            return
        tail, head = timeline.clock[0, [TAIL, HEAD]]
        ids = np.arange(max(tail, head - _ROWS_TO_SHOW_INTERLEAVING), head)
        if windows.steps_ahead(timeline, ids, window).max() == window:
            return
        last_rows = ids[windows.steps_ahead(timeline, ids, 2) == 1]
        columns = {key: table.read_field(key, last_rows) for key in rule.keys}
        names = as_bytes(columns[rule.trajectory]).numpy()[~rule.flagged(columns, len(last_rows))]
        if len(np.unique(names, axis=0)) < len(names):
            raise ValueError(
                f"The trajectories in {spell(rule.trajectory)} are interleaved, so no {window} "
                "consecutive rows belong to one. Give each environment its own stream: "
                "LazyTensorStorage(max_size, ndim=2)."
            )
