"""The kernel that copies bytes out of records, and the threads that share a large batch."""

from typing import Any, NamedTuple

import numpy as np
import torch

from rbpipe.native import address_of, inlined, long_kernel, memcpy, memzero, prefetch
from rbpipe.storage.copying import copy_each
from rbpipe.threads import in_shares
from rbpipe.timeline import ring_places
from rbpipe.values import addresses

BYTES_PER_THREAD = 2 << 20
NO_TRAIL = np.zeros((0, 0), np.int64)
NO_SPILL = np.zeros((0, 0), np.uint8), np.zeros(0, np.int64)
_TILE_BYTES = 1 << 16
_PREFETCH_BYTES = 512
_CACHE_LINE = 64


NEVER, ZERO_IT, KEEP_IT = range(3)


class Move(NamedTuple):
    """One copy that a gather makes for each row."""

    line: int  # of the trail, which says what cell to copy from
    record_at: int  # where the bytes are in a record
    spill_at: int  # for a twin, where they are in a spill entry, if not in the next record; else -1
    no_row: int  # what to do where the line has no cell: NEVER, ZERO_IT or KEEP_IT
    size: int
    target: int  # which leaf they go to
    target_at: int  # where in its row
    target_step: int  # the size of its row


LINE, RECORD_AT, SPILL_AT, NO_ROW, SIZE, TARGET, TARGET_AT, TARGET_STEP = range(len(Move._fields))


@inlined
def _bytes_read(moves: np.ndarray, width: int, spans: np.ndarray) -> int:
    """Note which of a record's bytes each line reads. Returns about how many that makes a row."""
    spans[:, 0], spans[:, 1], total = 2 * width, 0, 0
    for m in range(len(moves)):
        line, at = moves[m, LINE], moves[m, RECORD_AT] + width * (moves[m, SPILL_AT] >= 0)
        spans[line, 0] = min(spans[line, 0], at)
        spans[line, 1] = max(spans[line, 1], at + moves[m, SIZE])
        total += moves[m, SIZE]
    return max(total, _CACHE_LINE * len(spans))


@long_kernel
def gather(
    records: np.ndarray,
    spill: np.ndarray,
    links: np.ndarray,
    streams: int,
    length: int,
    moves: np.ndarray,
    ids: np.ndarray,
    trail: np.ndarray,
    targets: np.ndarray,
    start: int,
    stop: int,
    at: int,
) -> bool:
    """Carry out ``moves`` for ``ids[start:stop]``, whose batch begins at row ``at`` of the targets.

    The last two targets get slots and ids. With an empty ``trail``, there is one line: the rows
    themselves. False if the targets have no memory, as in torch's fake mode.
    """
    if not targets[-1]:
        return False
    base, width, cells = address_of(records), records.shape[1], len(records) // streams
    own = np.empty(stop - start, np.int64)
    ring_places(ids[start:stop], streams, length, own)
    memcpy(targets[-2] + 8 * (at + start), address_of(own), 8 * len(own))
    memcpy(targets[-1] + 8 * (at + start), address_of(ids) + 8 * start, 8 * len(own))
    if cells != length and not trail.size:
        ring_places(ids[start:stop], streams, cells, own)
    found, at_first = (trail, 0) if trail.size else (own.reshape(1, len(own)), start)
    lines = len(found)
    spans = np.empty((lines, 2), np.int64)
    tile = max(1, _TILE_BYTES // _bytes_read(moves, width, spans))
    offsets = np.empty((lines + 1, min(tile, stop - start)), np.int64)
    for first in range(start, stop, tile):
        count, done = min(tile, stop - first), first - at_first
        for line in range(lines):
            low = base + spans[line, 0]
            high = min(base + spans[line, 1], low + _PREFETCH_BYTES)
            for i in range(count):
                offsets[line, i] = offset = max(found[line, done + i], 0) * width
                for address in range((low + offset) & -_CACHE_LINE, high + offset, _CACHE_LINE):
                    prefetch(address)
                if len(links):
                    prefetch(address_of(links) + 8 * max(found[line, done + i], 0))
        for m in range(len(moves)):
            line, size, step = moves[m, LINE], moves[m, SIZE], moves[m, TARGET_STEP]
            to = targets[moves[m, TARGET]] + moves[m, TARGET_AT] + (at + first) * step
            source, sources = base + moves[m, RECORD_AT], offsets[line]
            if moves[m, SPILL_AT] >= 0:
                pool, sources = address_of(spill) + moves[m, SPILL_AT] - source, offsets[-1]
                for i in range(count):
                    cell = max(found[line, done + i], 0)
                    is_last = cell + 1 == cells if streams == 1 else (cell + 1) % cells == 0
                    sources[i] = (cell + 1 - cells * is_last) * width
                    if links[cell]:
                        sources[i] = pool + (links[cell] - 1) * spill.shape[1]
            if moves[m, NO_ROW] != KEEP_IT:
                copy_each(to, step, source, sources, 1, count, size)
            for i in range(count if moves[m, NO_ROW] else 0):
                if found[line, done + i] < 0 and moves[m, NO_ROW] == ZERO_IT:
                    memzero(to + i * step, size)
                elif found[line, done + i] >= 0 and moves[m, NO_ROW] == KEEP_IT:
                    memcpy(to + i * step, source + sources[i], size)
    return True


def gather_in_threads(
    kernel: Any, ids: np.ndarray, trail: np.ndarray, leaves: list[Any], nbytes: int, at: int
) -> None:
    """``kernel`` is ``gather`` with its arguments up to the moves. Torch sets the thread count."""
    targets, shares = addresses(leaves), min(torch.get_num_threads(), nbytes // BYTES_PER_THREAD)
    in_shares(lambda *span: kernel(ids, trail, targets, *span, at), (), len(ids), shares, leaves)
