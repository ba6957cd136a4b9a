"""The kernels that move bytes into records and out of them.

A record is one row's fields side by side, so that reading a row costs one run of cache misses
rather than one for each field.
"""

from typing import Any

import numpy as np

from rbpipe.native import (
    address_of,
    byte_at,
    inlined,
    kernel,
    long_kernel,
    memcmp,
    memcpy,
    prefetch,
)
from rbpipe.timeline import CLOSED, CUT, FIRST, FLOOR, HEAD, evict, ring_places

_TILE_BYTES = 1 << 16
# Filling more records side by side scatters the stores too widely for the processor to merge.
_ROWS_AT_ONCE = 4
_NEIGHBOURS = np.arange(_ROWS_AT_ONCE)
_PREFETCH_BYTES = 512

# Columns of a gather's moves: which row of `cells` to follow, where the bytes are in a record and
# in a spill entry (or -1), how many they are, which target they go to, where in it, and how far
# apart they land.
SELECTOR, RECORD_AT, SPILL_AT, SIZE, TARGET, TARGET_AT, TARGET_STEP = range(7)


@inlined
def _copy_each(
    target: int, step: int, base: int, rows: Any, stride: int, count: int, size: int
) -> None:
    """Copy ``size`` bytes from each ``base + rows[i] * stride`` to ``target + i * step``."""
    # With a constant size the compiler emits a few moves in place of a call.
    if size == 1:
        for i in range(count):
            memcpy(target + i * step, base + rows[i] * stride, 1)
    elif size == 4:
        for i in range(count):
            memcpy(target + i * step, base + rows[i] * stride, 4)
    elif 8 <= size <= 16:
        for i in range(count):
            memcpy(target + i * step, base + rows[i] * stride, 8)
            memcpy(target + i * step + size - 8, base + rows[i] * stride + size - 8, 8)
    elif 16 < size <= 32:
        for i in range(count):
            memcpy(target + i * step, base + rows[i] * stride, 16)
            memcpy(target + i * step + size - 16, base + rows[i] * stride + size - 16, 16)
    elif 64 <= size <= 96:
        for i in range(count):
            memcpy(target + i * step, base + rows[i] * stride, 64)
            memcpy(target + i * step + size - 32, base + rows[i] * stride + size - 32, 32)
    else:
        for i in range(count):
            memcpy(target + i * step, base + rows[i] * stride, size)


@inlined
def _mark_edges(edges: np.ndarray, before: int, row: int, size: int, is_id: bool) -> None:
    """Mark the rows that one field of the rule makes first in their episode.

    The field's values begin at ``row``, and those of the rows before them at ``before``.
    """
    if is_id:
        for i in range(len(edges) if size else 0):
            edges[i] |= FIRST * (memcmp(before + i * size, row + i * size, size) != 0)
    elif size == 1:
        for i in range(len(edges)):
            edges[i] |= FIRST * (byte_at(before + i) != 0)
    else:
        for i in range(len(edges) * size):
            edges[i // size] |= FIRST * (byte_at(before + i) != 0)


@inlined
def _mark_opening_edge(
    records: np.ndarray,
    edges: np.ndarray,
    clock: np.ndarray,
    rule: np.ndarray,
    stream: int,
    position: int,
) -> None:
    """``rule`` has (offset, size, column) of the trajectory id first, then of each end flag."""
    cells, width = len(records) // len(clock), records.shape[1]
    cell, before = stream * cells + position % cells, stream * cells + (position - 1) % cells
    if position == clock[stream, HEAD] and clock[stream, CLOSED]:
        edges[cell] = CUT
    elif position <= clock[stream, FLOOR]:
        edges[cell] = FIRST
    else:
        edges[cell] = 0
        for part in range(len(rule)):
            field, size = address_of(records) + rule[part, 0], rule[part, 1]
            own = edges[cell : cell + 1]
            _mark_edges(own, field + before * width, field + cell * width, size, part == 0)


@kernel
def append_record(
    records: np.ndarray,
    edges: np.ndarray,
    clock: np.ndarray,
    rule: np.ndarray,
    record: np.ndarray,
    stream: int,
    length: int,
) -> int:
    """Append one packed row and return its slot. The head moves last: that commits it."""
    cells, width, head = len(records) // len(clock), records.shape[1], clock[stream, HEAD]
    evict(clock, stream, 1, length, cells)
    cell = stream * cells + head % cells
    memcpy(address_of(records) + cell * width, address_of(record), width)
    _mark_opening_edge(records, edges, clock, rule, stream, head)
    clock[stream, HEAD] = head + 1
    clock[stream, CLOSED] = 0
    return stream * length + head % length


@long_kernel
def append_columns(
    records: np.ndarray,
    edges: np.ndarray,
    clock: np.ndarray,
    rule: np.ndarray,
    spans: np.ndarray,
    pointers: np.ndarray,
    streams: np.ndarray,
    sources: np.ndarray,
    count: int,
    length: int,
) -> None:
    """Append ``count`` rows to each stream, from its ``sources`` row of the columns on."""
    cells, width = len(records) // len(clock), records.shape[1]
    base = address_of(records)
    for k, stream in enumerate(streams):
        head, done = clock[stream, HEAD], 0
        evict(clock, stream, count, length, cells)
        while done < count:
            offset = (head + done) % cells
            rows, cell = min(count - done, cells - offset), stream * cells + offset
            for row in range(0, rows, _ROWS_AT_ONCE):
                few, target = min(_ROWS_AT_ONCE, rows - row), base + (cell + row) * width
                for field in range(len(spans)):
                    size, to = spans[field, 1], target + spans[field, 0]
                    source = pointers[field] + (sources[k] + done + row) * size
                    if few == _ROWS_AT_ONCE:
                        _copy_each(to, width, source, _NEIGHBOURS, size, _ROWS_AT_ONCE, size)
                    else:
                        _copy_each(to, width, source, _NEIGHBOURS, size, few, size)
            _mark_opening_edge(records, edges, clock, rule, stream, head + done)
            later = edges[cell + 1 : cell + rows]
            later[:] = 0
            for part in range(len(rule) if len(pointers) else 0):
                size = rule[part, 1]
                first = pointers[rule[part, 2]] + (sources[k] + done) * size
                _mark_edges(later, first, first + size, size, part == 0)
            done += rows
        clock[stream, HEAD] = head + count
        clock[stream, CLOSED] = 0


@long_kernel
def gather(
    records: np.ndarray,
    spill: np.ndarray,
    cells: np.ndarray,
    moves: np.ndarray,
    targets: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Carry out ``moves`` for rows ``start`` to ``stop``. A negative cell is ``~spill_entry``."""
    base, width = address_of(records), records.shape[1]
    tile, reach = max(1, _TILE_BYTES // max(width, 1)), min(width, _PREFETCH_BYTES)
    offsets = np.empty((len(cells) + 1, min(tile, stop - start)), np.int64)
    for first in range(start, stop, tile):
        count = min(tile, stop - first)
        for selector in range(len(cells)):
            for i in range(count):
                offsets[selector, i] = at = max(cells[selector, first + i], 0) * width
                for line in range((base + at) & ~63, base + at + reach, 64):
                    prefetch(line)
        for m in range(len(moves)):
            selector, size, step = moves[m, SELECTOR], moves[m, SIZE], moves[m, TARGET_STEP]
            to = targets[moves[m, TARGET]] + moves[m, TARGET_AT] + first * step
            source, sources = base + moves[m, RECORD_AT], offsets[selector]
            if moves[m, SPILL_AT] >= 0:
                pool, sources = address_of(spill) + moves[m, SPILL_AT] - source, offsets[-1]
                for i in range(count):
                    cell = cells[selector, first + i]
                    sources[i] = cell * width if cell >= 0 else pool + ~cell * spill.shape[1]
            _copy_each(to, step, source, sources, 1, count, size)


@long_kernel
def gather_rows(
    records: np.ndarray,
    ids: np.ndarray,
    streams: int,
    length: int,
    moves: np.ndarray,
    targets: np.ndarray,
) -> None:
    """``gather`` for moves that follow the rows themselves, and then slots and ids."""
    cells = ring_places(ids, streams, len(records) // streams)
    slots = cells if len(records) == streams * length else ring_places(ids, streams, length)
    gather(records, records, cells.reshape(1, -1), moves, targets, 0, len(ids))
    memcpy(targets[-2], address_of(slots), 8 * len(ids))
    memcpy(targets[-1], address_of(ids), 8 * len(ids))


@long_kernel
def apply_patch(records: np.ndarray, patch: np.ndarray) -> None:
    """``patch`` is int64: rows, fields, each field's (offset, size), the cells; then the bytes."""
    rows, fields = patch[0], patch[1]
    cells = patch[2 + 2 * fields : 2 + 2 * fields + rows]
    source = address_of(cells) + 8 * rows
    for field in range(fields):
        offset, size = patch[2 + 2 * field], patch[3 + 2 * field]
        for cell in cells:
            memcpy(address_of(records) + cell * records.shape[1] + offset, source, size)
            source += size
