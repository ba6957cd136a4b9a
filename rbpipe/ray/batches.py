"""Batches on their way from the shards. Calls are dear, so each carries several."""

import contextlib
import pickle
import threading
from typing import TYPE_CHECKING, Any

import numpy as np

from rbpipe.internals import (
    AWAITED_BY_BATCHES,
    INDEX,
    ROW_ID,
    WEIGHT,
    Lapsed,
    Overwritten,
    Patience,
    Request,
    RowList,
    concatenated,
    padded_alike,
    wire,
)
from rbpipe.ray.link import Calls, Link
from rbpipe.ray.shard import BARE

if TYPE_CHECKING:
    from rbpipe.ray.source import ShardsSource


def in_order(pieces: list[Any], shards: np.ndarray, is_ragged: bool) -> Any:
    """The shards' pieces as one batch, whose anchors come from these shards in turn."""
    if len(pieces) == 1:
        return pieces[0]
    if is_ragged:
        padded_alike(pieces)
    steps, rest = divmod(sum(map(len, pieces)), len(shards))  # above 1 for flat slices
    if rest or not steps:  # a view has added or dropped rows
        return concatenated(pieces)
    anchors = shards.argsort(kind="stable").argsort()
    return concatenated(pieces, (anchors[:, None] * steps + np.arange(steps)).ravel())


class Bundle:
    """Requests that travel in one call to each shard. What each gets is its own affair."""

    def __init__(self, link: Link, window: int) -> None:
        self._link, self.window, self.betas = link, window, list[float | None]()
        self.requests: list[list[Request]] = []  # by batch, and then by shard
        self.calls: Calls | None = None
        self._lock, self._answers = threading.Lock(), list[Any]()

    def send(self) -> None:
        link = self._link
        with link.lock:
            if self.calls is None:
                if link.held_back == self.send:
                    link.held_back = None
                # A shard with no share is asked too, for its answer says when it deserves one.
                each = enumerate(zip(*self.requests, strict=True))
                self.calls = link.send("draw", {n: (list(own), self.betas) for n, own in each})

    def pieces(self, place: int) -> tuple[int, list[Any]]:
        """How many anchors came for that batch, and new copies of their rows."""
        self.send()
        with self._lock:
            if not self._answers:
                self._answers, self.calls = list(self._link.receive(self.calls or {}).values()), {}
        anchors, pieces, beta = 0, [], self.betas[place]
        least = min(status.least_mass for _, status in self._answers)
        for answer, status in self._answers:
            if count := answer[place][0]:
                anchors, piece = anchors + count, pickle.loads(answer[place][1])
                if beta is not None and status.least_mass != least:  # of any shard, not of its own
                    piece[WEIGHT].mul_((least / status.least_mass) ** beta)
                pieces.append(piece)
        return anchors, pieces


class ShardsBatch:
    """It is ordered as it is planned. Once revived it has its rows, and needs no Ray."""

    copies = 0
    is_fetched = _has_permit = False
    _revived: bytes | None = None

    def __init__(self, source: "ShardsSource", rows: int) -> None:
        self._source, self.rows = source, rows

    def await_answer(self, bundle: Bundle, shards: np.ndarray, must_be_whole: bool) -> None:
        self._order = bundle, len(bundle.requests) - 1, shards, must_be_whole

    def revive(self, state: dict[str, Any]) -> None:
        self._revived = wire.dumps((state["batch"], state.get("has_lapsed", False)))

    def _delivered(self) -> tuple[Any, bool]:
        """The batch or None, and whether it must be ordered anew: a shard died, or was emptied."""
        if self._revived is not None:
            return pickle.loads(self._revived)
        bundle, place, shards, must_be_whole = self._order
        (anchors, pieces), self.is_fetched = bundle.pieces(place), True
        if anchors < len(shards) and (must_be_whole or not anchors):
            return None, must_be_whole
        shards = shards if anchors == len(shards) else np.zeros(anchors)
        return in_order(pieces, shards, bool(self._source.config.storage.ragged)), False

    def fetch(self, pinned: bool = False) -> Any:
        batch, has_lapsed = self._delivered()
        if batch is None:
            raise Lapsed if has_lapsed else Overwritten
        return batch[BARE] if self._source.is_bare else batch

    def info(self) -> dict[str, Any]:
        if isinstance(batch := self._delivered()[0], RowList):
            return batch.info
        schema: Any = self._source.schema()
        first = (..., *[0] * len(schema.batch_dims(())))
        return {name: batch[name][first] for name in (INDEX, ROW_ID, WEIGHT) if name in batch}

    def state(self) -> dict[str, Any]:
        batch, has_lapsed = self._delivered()
        bare = self._source.is_bare
        return {"rows": self.rows, "batch": batch, "bare": bare, "has_lapsed": has_lapsed}

    def await_turn(self, patience: Patience) -> bool:
        """The first shard counts the batch as it allows it."""
        source = self._source

        def attempt() -> bool | None:
            is_finished = source.is_finished  # read first, so that the last writes are counted
            self._has_permit = source.permits(0, self.rows)
            return self._has_permit or (False if is_finished else None)

        return self.is_allowed() or source.poll(attempt, patience, AWAITED_BY_BATCHES)

    def is_allowed(self) -> bool:
        return self._has_permit or not self._source.waits

    def commit(self) -> None:
        self._has_permit = False

    def release(self) -> None:
        has_permit, self._has_permit = self._has_permit, False
        with contextlib.suppress(RuntimeError):  # the shards are gone
            if has_permit:
                self._source.give_back(0, self.rows)

    def renew(self) -> bool:
        return True

    def keep(self) -> None:
        """The shards gather its rows before this client's next call reaches them."""

    gather = keep
