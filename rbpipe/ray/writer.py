"""Rows on their way to the shards. A write is checked in full before any shard sees a part."""

from typing import Any

import numpy as np

from rbpipe import BufferFinished
from rbpipe.internals import Patience, Write, checked_write, wire
from rbpipe.ray.source import ShardsSource

# A shard, which of a write's rows it gets, their streams there, and whether they follow its last.
_Route = tuple[int, np.ndarray, np.ndarray, bool]


def checked(source: ShardsSource, *write: Any) -> Write | tuple[int, ...]:
    source.link.check_usable()
    known = source.schema()
    rows = checked_write(source.config, known, source.layout.streams, *write)
    if known is None and isinstance(rows, Write):
        source.schema(rows.schema)
        return checked(source, *write)  # another writer may have won
    return rows


def write(source: ShardsSource, rows: Write | tuple[int, ...], patience: Patience) -> np.ndarray:
    if not isinstance(rows, Write):
        return np.zeros(rows, np.int64)
    count = len(rows.streams) * rows.steps

    def attempt() -> bool | None:
        if source.is_finished and any(status.finished for status in source.link.survey()):
            raise BufferFinished("finish() was called, so the buffer takes no more rows.")
        return source.permits(count, 0) or None

    source.poll(attempt, patience, "the rate limiter to allow a write; nothing was written")
    with source.lock:
        if patience.is_abandoned:
            source.give_back(count, 0)
        patience.take_effect()
        is_flat = source.config.storage.ndim == 1
        routes = _deal(source, count) if is_flat else _by_stream(source, rows)
        return _send(source, rows, routes).reshape(rows.shape)


def _deal(source: ShardsSource, count: int) -> list[_Route]:
    layout, in_order, rows = source.layout, source.config.is_in_order, np.arange(count)
    first = source.lane() % layout.shards * layout.length  # writers begin apart
    shards, routes = layout.deal(first + source.turn + rows, in_order), []
    source.turn += count
    if in_order:
        runs = np.split(rows, np.flatnonzero(np.diff(shards)) + 1)
    else:
        runs = [rows[shards == shard] for shard in np.unique(shards)]
    for run in runs:
        shard = int(shards[run[0]])
        routes.append(
            (shard, run, np.zeros(1, np.int64), shard == source.last_shard or not in_order)
        )
        source.last_shard = shard
    return routes


def _by_stream(source: ShardsSource, rows: Write) -> list[_Route]:
    local, shards = np.divmod(rows.streams, source.layout.shards)
    places = np.arange(len(shards) * rows.steps).reshape(len(shards), -1)
    each = ((shard, shards == shard) for shard in np.unique(shards).tolist())
    return [(shard, places[is_own].ravel(), local[is_own], True) for shard, is_own in each]


def _send(source: ShardsSource, rows: Write, routes: list[_Route]) -> np.ndarray:
    link, pieces = source.link, dict[int, list[Any]]()
    for shard, own, streams, continues in routes:
        piece: Any = rows if len(routes) == 1 else rows.of_rows(own)
        sizes = {"streams": streams, "steps": len(own) // len(streams), "shape": own.shape}
        pieces.setdefault(shard, []).append((piece._replace(schema=None, **sizes), continues))
    link.writes += 1
    head = link.identity, link.writes, source.schema_text
    answers = link.ask("write", {shard: (*head, wire.dumps(own)) for shard, own in pieces.items()})
    slots = np.empty(len(rows.streams) * rows.steps, np.int64)
    for shard, own, *_ in routes:
        slots[own] = answers[shard].pop(0)
    return slots
