"""The first half of sampling: choosing rows. It is cheap, and yields plain data."""

from typing import NamedTuple

import numpy as np

from rbpipe.arguments import spell
from rbpipe.sampling import orders, windows
from rbpipe.sampling.samplers import PrioritizedSampler, Sampler
from rbpipe.sampling.tree import Tree
from rbpipe.storage.table import Table
from rbpipe.timeline import HEAD, TAIL


class Plan(NamedTuple):
    ids: np.ndarray  # every row of the batch, flat; padding repeats a slice's last row
    steps: np.ndarray | None = None  # for each anchor, the real steps in its slice or n-step sum
    weights: np.ndarray | None = None  # for each anchor, its importance weight


class Request(NamedTuple):
    """Which batch to plan: number ``position`` under ``key``, and its share of the epoch."""

    key: int
    position: int
    anchors: int
    window: int
    span: np.ndarray | None = None
    start: int = 0
    stride: int = 1


class NothingToSample(RuntimeError):
    """The buffer holds no row, or none that its sampler can use."""


def empty_error() -> NothingToSample:
    return NothingToSample(
        "The buffer is empty. Write rows with add() or extend() first; if another thread or "
        "process writes them, wait with sample(timeout=...) or limiter=RateLimiter(min_size=...)."
    )


class Planner:
    """An order and a window over one table. The caller holds the arena's lock."""

    def __init__(self, table: Table, sampler: Sampler, lookahead: int | None) -> None:
        self._table, self._timeline = table, table.timeline
        self._sampler, self._slices, self._lookahead = sampler, sampler._slices, lookahead
        self.prioritized = sampler if isinstance(sampler, PrioritizedSampler) else None
        self.tree: Tree | None = None
        if self.prioritized or (self._slices and not sampler.exhausts):
            eps = self.prioritized.eps if self.prioritized else 0.0
            padded = self._slices is not None and not self._slices.strict_length
            self.tree = Tree(table.directory, table.timeline, eps, padded)

    def is_tuned(self, window: int) -> bool:
        alpha = self.prioritized.alpha if self.prioritized else 0.0
        return self.tree is None or self.tree.is_tuned(alpha, window)

    def tune(self, window: int) -> None:
        """Weigh every row for this slice length and the sampler's present alpha."""
        if self.tree is not None:
            self.tree.tune(self.prioritized.alpha if self.prioritized else 0.0, window)

    def span(self, window: int) -> np.ndarray:
        """The anchors of an epoch that starts now; see ``orders.draw_epoch``."""
        timeline = self._timeline
        if self._slices is None:
            tails = timeline.clock[:, TAIL]
            firsts = tails * timeline.streams + np.arange(timeline.streams)
            counts = timeline.clock[:, HEAD] - tails
        else:
            runs = [timeline.episodes(stream) for stream in range(timeline.streams)]
            firsts = np.concatenate([run[0] * len(runs) + s for s, run in enumerate(runs)])
            lengths = np.concatenate([run[1] for run in runs])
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
        key, position, anchors, window, span, start, stride = request
        timeline, weights = self._timeline, None
        if span is not None:
            id_step = timeline.streams * (1 if self._sampler.overlap else window)
            part = (start, start + anchors * stride, stride)
            ids = orders.draw_epoch(
                timeline.clock, span, id_step, key, self._sampler.shuffle, *part
            )
        elif self.tree is None:
            ids = orders.draw_uniform(timeline.clock, key, position, anchors)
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
        if self._lookahead is None:
            return Plan(ids, None, weights)
        steps = windows.steps_ahead(timeline.edges, timeline.clock, ids, self._lookahead)
        return Plan(ids, steps, weights)

    def _slice(self, ids: np.ndarray, weights: np.ndarray | None, window: int) -> Plan | None:
        assert self._slices is not None
        timeline = self._timeline
        steps = windows.steps_ahead(timeline.edges, timeline.clock, ids, window)
        if self._sampler.exhausts:
            if self._slices.strict_length:  # update_rows may have split a window since the start
                ids, steps = ids[steps == window], steps[steps == window]
        elif not self._slices.strict_length and window > 1 and steps.max() == 1:
            self._explain_short(window)
        rows = windows.widen(ids, steps, window, timeline.streams)
        return Plan(rows.ravel(), steps, weights) if len(ids) else None

    def _explain_nothing(self, window: int) -> None:
        if not len(self._timeline):
            raise empty_error()
        self._explain_short(window)
        raise NothingToSample("Every priority is 0, and so is eps. Give the sampler eps > 0.")

    def _explain_short(self, window: int) -> None:
        """Raise if no episode is as long as a slice, unless padding is the right answer."""
        timeline, rule = self._timeline, self._table.rule
        if self._slices is None or not len(timeline):
            return
        runs = [timeline.episodes(stream) for stream in range(timeline.streams)]
        longest = max(int(lengths.max(initial=0)) for _, lengths in runs)
        if longest >= window:
            return
        if rule.trajectory is not None and timeline.streams == 1:
            last_rows = runs[0][0] + runs[0][1] - 1
            unfinished = np.ones(len(last_rows), bool)
            for key in rule.ends:
                unfinished &= ~self._table.read_bytes(key, last_rows).any(axis=1)
            names = self._table.read_bytes(rule.trajectory, last_rows)[unfinished]
            if len(np.unique(names, axis=0)) < len(names):
                raise ValueError(
                    f"The trajectories in {spell(rule.trajectory)} are interleaved, so no {window} "
                    "consecutive rows belong to one. Give each environment its own stream: "
                    "LazyTensorStorage(max_size, ndim=2)."
                )
        if self._slices.strict_length:
            raise NothingToSample(
                f"No trajectory is as long as a slice of {window}: the longest has {longest} "
                "steps. Write more, shorten the slices, or pad with strict_length=False."
            )
