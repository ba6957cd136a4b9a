"""Asking the disk for all of a batch's rows at once. A gather alone would wait for each in turn."""

import mmap
from collections.abc import Callable
from typing import Any

import numpy as np

from rbpipe.native import address_of, call_c, long_kernel
from rbpipe.storage.gathering import Move
from rbpipe.system import paging_calls
from rbpipe.timeline import ring_places

# Asking for a row that is in memory costs several times its copy. So a batch looks at a few rows,
# and only if one is absent does it ask, as do so many batches after it.
_LOOKS, _BATCHES_AFTER_A_MISS = 2, 64
_PAGE = mmap.PAGESIZE


@long_kernel
def _ask(
    calls: tuple[int, int, int],
    records: np.ndarray,
    streams: int,
    spans: np.ndarray,
    left: np.ndarray,
    ids: np.ndarray,
    trail: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """``spans`` has a line of the trail, and the bytes that it reads. ``left`` counts batches."""
    is_resident, advise, will_need = calls
    base, width, answer = address_of(records), records.shape[1], np.ones(1, np.uint8)
    own = np.empty(0 if trail.size else stop - start, np.int64)
    ring_places(ids[start : start + len(own)], streams, len(records) // streams, own)
    for look in range(min(_LOOKS, stop - start)):
        line, at, _ = spans[(ids[start] + look) % len(spans)]
        row = look * (stop - start) // _LOOKS
        cell = max(trail[line, start + row], 0) if trail.size else own[row]
        call_c(is_resident, ((base + cell * width + at) & -_PAGE, 1, address_of(answer)))
        if not answer[0] & 1:
            left[0] = _BATCHES_AFTER_A_MISS
    if left[0] <= 0:
        return
    left[0] -= 1
    asked = 0, 0
    for row in range(stop - start):
        for line, first, end in spans:
            record = base + (max(trail[line, start + row], 0) if trail.size else own[row]) * width
            pages = (record + first) & -_PAGE, (record + end + _PAGE - 1) & -_PAGE
            if pages != asked:
                call_c(advise, (pages[0], pages[1] - pages[0], will_need))
                asked = pages


def _spans(moves: np.ndarray, width: int) -> np.ndarray:
    """Those of one line that are less than a page apart are joined."""
    spans: list[list[int]] = []
    named = [Move(*move) for move in moves.tolist()]
    reads = [(m.line, m.record_at + width * (m.spill_at >= 0), m.size) for m in named if m.size]
    for line, at, size in sorted(reads):
        if spans and spans[-1][0] == line and at < spans[-1][2] + _PAGE:
            spans[-1][2] = max(spans[-1][2], at + size)
        else:
            spans.append([line, at, at + size])
    return np.array(spans, np.int64).reshape(-1, 3)


class Pager:
    """For records that are in a file."""

    def __init__(self, records: np.ndarray, streams: int) -> None:
        self._calls, self._records, self._streams = paging_calls(), records, streams
        self._batches_left = np.zeros(1, np.int64)

    def ahead_of(self, gather: Callable[..., bool], moves: np.ndarray) -> Callable[..., bool]:
        """``gather`` is that kernel with its arguments up to the moves."""
        spans = _spans(moves, self._records.shape[1])
        if self._calls is None or not len(spans):
            return gather
        fixed = self._calls, self._records, self._streams, spans, self._batches_left

        def ask_first(ids: Any, trail: Any, targets: Any, start: int, stop: int, at: int) -> bool:
            _ask(*fixed, ids, trail, start, stop)
            return gather(ids, trail, targets, start, stop, at)

        return ask_first
