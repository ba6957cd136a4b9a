"""Copying bytes out of records, into the leaves of a batch."""

from typing import NamedTuple

import numpy as np

from rbpipe.kernels.compiling import address_of, long_kernel, memcpy, prefetch
from rbpipe.kernels.ring import ring_places
from rbpipe.kernels.writing import copy_each

CACHE_LINE = 64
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


_LINE, _RECORD_AT, _SPILL_AT, _NO_ROW, _SIZE, _TARGET, _TARGET_AT, _TARGET_STEP = range(8)


@long_kernel
def gather(
    spill: np.ndarray,
    links: np.ndarray | None,
    records: np.ndarray,
    streams: int,
    length: int,
    moves: np.ndarray,
    spans: np.ndarray,
    tile: int,
    ids: np.ndarray,
    trail: np.ndarray | None,
    targets: np.ndarray,
    start: int,
    stop: int,
    at: int,
) -> bool:
    """Carry out ``moves`` for ``ids[start:stop]``, whose batch begins at row ``at`` of the targets.

    It takes ``tile`` rows at a time, and first prefetches the ``spans`` of their records. With no
    ``trail``, there is one line: the rows themselves. The last two targets get slots and ids.
    False if a target has no memory, as in torch's fake mode.
    """
    if not targets[-1]:
        return False
    for m in range(len(moves)):
        if moves[m, _SIZE] and not targets[moves[m, _TARGET]]:
            return False
    base, width, cells = address_of(records), records.shape[1], len(records) // streams
    scratch = np.empty((len(spans) + 2, min(tile, stop - start)), np.int64)
    own, offsets = scratch[-1], scratch
    for first in range(start, stop, tile):
        count = min(tile, stop - first)
        ring_places(ids[first : first + count], streams, length, own)
        memcpy(targets[-2] + 8 * (at + first), address_of(own), 8 * count)
        memcpy(targets[-1] + 8 * (at + first), address_of(ids) + 8 * first, 8 * count)
        if trail is None and cells != length:
            ring_places(ids[first : first + count], streams, cells, own)
        for line in range(len(spans)):
            low, high = base + spans[line, 0], base + spans[line, 1]
            for i in range(count):
                cell = own[i] if trail is None else max(trail[line, first + i], 0)
                offsets[line, i] = offset = cell * width
                for address in range((low + offset) & -CACHE_LINE, high + offset, CACHE_LINE):
                    prefetch(address)
                if links is not None:
                    prefetch(address_of(links) + 8 * cell)
        for m in range(len(moves)):
            line, size, step = moves[m, _LINE], moves[m, _SIZE], moves[m, _TARGET_STEP]
            to = targets[moves[m, _TARGET]] + moves[m, _TARGET_AT] + (at + first) * step
            source, sources = base + moves[m, _RECORD_AT], offsets[line]
            if links is not None and moves[m, _SPILL_AT] >= 0:
                pool, sources = address_of(spill) + moves[m, _SPILL_AT] - source, scratch[-2]
                for i in range(count):
                    cell = own[i] if trail is None else max(trail[line, first + i], 0)
                    is_last = cell + 1 == cells if streams == 1 else (cell + 1) % cells == 0
                    sources[i] = (cell + 1 - cells * is_last) * width
                    if links[cell]:
                        sources[i] = pool + (links[cell] - 1) * spill.shape[1]
            if moves[m, _NO_ROW] != KEEP_IT:
                copy_each(to, step, source, sources, 1, count, size)
            if trail is not None and moves[m, _NO_ROW]:
                zeros = np.zeros(size, np.uint8)
                for i in range(count):
                    if trail[line, first + i] < 0 and moves[m, _NO_ROW] == ZERO_IT:
                        memcpy(to + i * step, address_of(zeros), size)
                    elif trail[line, first + i] >= 0 and moves[m, _NO_ROW] == KEEP_IT:
                        memcpy(to + i * step, source + sources[i], size)
    return True


@long_kernel
def pad(items: int, ends: np.ndarray, size: int, target: int, is_pad: np.ndarray) -> None:
    """Copy ragged rows, with items of ``size`` bytes, into rows of one length. Zeros fill them."""
    longest = is_pad.shape[1]
    zeros = np.zeros(longest * size, np.uint8)
    for row, end in enumerate(ends):
        start, to = ends[row - 1] if row else 0, target + row * longest * size
        length = end - start
        memcpy(to, items + start * size, length * size)
        memcpy(to + length * size, address_of(zeros), (longest - length) * size)
        is_pad[row, :length] = False
        is_pad[row, length:] = True
