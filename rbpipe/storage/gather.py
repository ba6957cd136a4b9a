"""Preparing the gather of a batch, and for records in a file its reading ahead."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from rbpipe.kernels import paging, reading
from rbpipe.kernels.reading import CACHE_LINE, Move
from rbpipe.storage.share_next import Twins
from rbpipe.storage.timeline import Timeline
from rbpipe.system import paging_calls

# `reading.gather`, from its `ids` on.
Gather: TypeAlias = Callable[[np.ndarray, Any, np.ndarray, int, int, int], bool]

_TILE_BYTES = 1 << 16
_PREFETCH_BYTES = 512
_NO_POOL = np.zeros((0, 0), np.uint8)


def _reads(moves: Sequence[Move], width: int) -> list[tuple[int, int, int]]:
    """Each move's line, and where its bytes start and stop, counting from that line's record."""
    starts = [move.record_at + width * (move.spill_at >= 0) for move in moves]
    return sorted((move.line, at, at + move.size) for move, at in zip(moves, starts, strict=True))


def prepare(
    records: np.ndarray, timeline: Timeline, twins: Twins | None, moves: Sequence[Move]
) -> Gather:
    spans = np.zeros((max((move.line for move in moves), default=0) + 1, 2), np.int64)
    for line, start, stop in _reads(moves, records.shape[1]):
        first = spans[line, 0] if spans[line, 1] else start
        spans[line] = first, min(max(stop, spans[line, 1]), first + _PREFETCH_BYTES)
    row_bytes = max(sum(move.size for move in moves), CACHE_LINE * len(spans))
    # Small copies first, since a large one would evict what was prefetched.
    by_size = np.array(sorted(moves, key=lambda move: move.size), np.int64)
    fixed = records, timeline.streams, timeline.length, by_size.reshape(-1, len(Move._fields))
    job = *fixed, spans, max(_TILE_BYTES // row_bytes, 1)
    if twins is None:
        return functools.partial(reading.gather, _NO_POOL, None, *job)
    # The pool is replaced as it grows.
    return lambda *batch: reading.gather(twins.pool, twins.links, *job, *batch)


class Pager:
    """For records that are in a file."""

    def __init__(self, records: np.ndarray, streams: int) -> None:
        self._calls, self._records, self._streams = paging_calls(), records, streams
        self._batches_left = np.zeros(1, np.int64)

    def ahead_of(self, gather: Gather, moves: Sequence[Move]) -> Gather:
        spans: list[list[int]] = []
        for line, start, stop in _reads([m for m in moves if m.size], self._records.shape[1]):
            if spans and spans[-1][0] == line and start < spans[-1][2] + paging.PAGE:
                spans[-1][2] = max(spans[-1][2], stop)
            else:
                spans.append([line, start, stop])
        if self._calls is None or not spans:
            return gather
        fixed = self._calls, self._records, self._streams, np.array(spans), self._batches_left

        def ask_first(ids: Any, trail: Any, targets: Any, start: int, stop: int, at: int) -> bool:
            paging.read_ahead(*fixed, ids, trail, start, stop)
            return gather(ids, trail, targets, start, stop, at)

        return ask_first
