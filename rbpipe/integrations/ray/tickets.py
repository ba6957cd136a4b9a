"""Batches on their way from the shards. Calls are dear, so each carries several."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from rbpipe.integrations.ray import wire
from rbpipe.integrations.ray.link import Calls, Link
from rbpipe.integrations.ray.shard import Drawn
from rbpipe.internals import INDEX, ROW_ID, WEIGHT, Batch, Overwritten


class Ask(NamedTuple):
    """One batch: the shard of each anchor, and what to ask of each shard."""

    shards: np.ndarray
    asks: list[Any]
    beta: float | None


class _Pool(NamedTuple):
    """The answers to a bundle, shard after shard."""

    counts: np.ndarray  # anchors, by [shard, order]
    starts: np.ndarray  # where they begin
    form: wire.Form | None
    arrays: list[np.ndarray]
    odds: np.ndarray | None  # for each anchor, the least mass on any shard over its own


class Bundle:
    """Orders that travel in one call to each shard. What they get does not depend on the others."""

    def __init__(self, link: Link, window: int) -> None:
        self._link, self.window = link, window
        self.orders: list[Ask] = []
        self.calls: Calls | None = None
        self._lock = threading.Lock()
        self._pool: _Pool | None = None

    def send(self) -> None:
        link = self._link
        with link.lock:
            if self.calls is None:
                if link.held_back == self.send:
                    link.held_back = None
                # A shard with no share is asked too, for its answer says when it deserves one.
                asks = zip(*(order.asks for order in self.orders), strict=True)
                arguments = {shard: (self.window, list(own)) for shard, own in enumerate(asks)}
                self.calls = link.send("draw", arguments)

    def pool(self) -> _Pool:
        if self._pool is None:
            self.send()
            with self._lock:
                self._pool = self._pool or self._collect()
        return self._pool

    def _collect(self) -> _Pool:
        assert self.calls is not None
        answers = self._link.receive(self.calls).values()
        self.calls = {}
        drawn: list[Drawn] = [answer for answer, _ in answers]
        counts = np.array([answer.anchors for answer in drawn])
        starts = counts.cumsum().reshape(counts.shape) - counts
        form = next((answer.form for answer in drawn if answer.form), None)
        leaves = zip(*(answer.arrays for answer in drawn if answer.arrays), strict=True)
        masses = [answer.masses for answer in drawn if answer.masses is not None]
        least = min(status.least_mass for _, status in answers)
        odds = np.minimum(least / np.concatenate(masses), 1) if masses else None
        return _Pool(counts, starts, form, [np.concatenate(leaf) for leaf in leaves], odds)

    def batch(self, place: int, whole: bool) -> Any:
        """A new batch for that order. None if nothing came, or if ``whole`` and not all did."""
        pool, order = self.pool(), self.orders[place]
        runs = zip(pool.starts[:, place].tolist(), pool.counts[:, place].tolist(), strict=True)
        anchors = np.concatenate([np.arange(start, start + count) for start, count in runs])
        if len(anchors) == len(order.shards):  # undo the grouping by shard
            anchors[order.shards.argsort(kind="stable")] = anchors.copy()
        elif whole or not len(anchors):
            return None
        assert pool.form is not None
        steps = len(pool.arrays[0]) // int(pool.counts.sum())  # above 1 for flat slices
        rows = anchors if steps == 1 else (anchors[:, None] * steps + np.arange(steps)).ravel()
        form, arrays = pool.form, [array.take(rows, axis=0) for array in pool.arrays]
        if pool.odds is not None:
            size = (len(rows), *form.nodes[0][2])
            weights = (pool.odds[anchors] ** order.beta).astype(np.float32)
            arrays.append(weights.repeat(np.prod(size) // len(anchors)).reshape(size))
            form = form._replace(leaves=[*form.leaves, (0, WEIGHT, torch.float32)])
        return form.build(arrays)


class Delivered:
    """A batch that has left the shards. Saved as data, it needs no Ray in a loader's worker."""

    copies = 0

    def __init__(self, rows: int, batch: Batch | None, bare: bool, row_dims: int) -> None:
        self.rows, self._batch, self._bare, self._row_dims = rows, batch, bare, row_dims

    def _new_batch(self) -> Any:
        return None if self._batch is None else self._batch.clone()

    def fetch(self, pinned: bool = False) -> Any:
        batch = self._new_batch()
        if batch is None:
            raise Overwritten
        return batch[wire.BARE] if self._bare else batch

    def info(self) -> dict[str, Any]:
        batch, first = self._new_batch(), (..., *[0] * self._row_dims)
        return {name: batch[name][first] for name in (INDEX, ROW_ID, WEIGHT) if name in batch}

    def save(self) -> dict[str, Any]:
        batch = self._new_batch()
        return {"rows": self.rows, "batch": batch, "bare": self._bare, "row_dims": self._row_dims}


class Ordered(Delivered):
    """``again`` orders anew, for a batch that a shard could not fill: it died, or was emptied."""

    def __init__(
        self,
        spot: tuple[Bundle, int],
        again: Callable[[], tuple[Bundle, int]] | None,
        bare: bool,
        row_dims: int,
    ) -> None:
        bundle, place = self._spot = spot
        super().__init__(len(bundle.orders[place].shards) * bundle.window, None, bare, row_dims)
        self._again, self._lock = again, threading.Lock()
        self.fetched = False

    def _new_batch(self) -> Any:
        with self._lock:
            while True:
                bundle, place = self._spot
                batch = bundle.batch(place, whole=self._again is not None)
                if batch is not None or self._again is None:
                    self.fetched = True
                    return batch
                self._spot = self._again()
