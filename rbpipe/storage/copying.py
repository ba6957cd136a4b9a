"""The kernels that move bytes into records and out of them.

A record is one row's fields side by side, so that reading a row costs one run of cache misses
rather than one for each field.
"""

import numpy as np

from rbpipe.native import address_of, kernel, long_kernel, memcmp, memcpy, prefetch
from rbpipe.timeline import CLOSED, CUT, FIRST, FLOOR, HEAD, evict

_TILE_BYTES = 8192
_PREFETCH_BYTES = 512

# Columns of a gather's moves: which row of `cells` to follow, where the bytes are in a record and
# in a spill entry, how many they are, which target they go to, where in it, and how far apart.
SELECTOR, RECORD_AT, SPILL_AT, SIZE, TARGET, TARGET_AT, TARGET_STEP = range(7)


@kernel
def _copy(target: int, source: int, size: int) -> None:
    # With a constant size the compiler emits a few moves in place of a call.
    if size == 4:
        memcpy(target, source, 4)
    elif size == 1:
        memcpy(target, source, 1)
    elif size == 8:
        memcpy(target, source, 8)
    elif 16 <= size <= 32:
        memcpy(target, source, 16)
        memcpy(target + size - 16, source + size - 16, 16)
    elif 32 < size <= 256:
        for at in range(0, size - 32, 32):
            memcpy(target + at, source + at, 32)
        memcpy(target + size - 32, source + size - 32, 32)
    else:
        memcpy(target, source, size)


@kernel
def _edge(records: np.ndarray, rule: np.ndarray, before: int, cell: int) -> int:
    """``rule`` has (offset, size) of the trajectory id first, then of each end flag."""
    for flag in range(1, len(rule)):
        for at in range(rule[flag, 0], rule[flag, 0] + rule[flag, 1]):
            if records[before, at]:
                return FIRST
    if not rule[0, 1]:
        return 0
    ids, width = address_of(records) + rule[0, 0], records.shape[1]
    return FIRST if memcmp(ids + before * width, ids + cell * width, rule[0, 1]) else 0


@kernel
def _opening_edge(
    records: np.ndarray, clock: np.ndarray, rule: np.ndarray, stream: int, position: int
) -> int:
    cells = len(records) // len(clock)
    if position == clock[stream, HEAD] and clock[stream, CLOSED]:
        return CUT
    if position <= clock[stream, FLOOR]:
        return FIRST
    base = stream * cells
    return _edge(records, rule, base + (position - 1) % cells, base + position % cells)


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
    edges[cell] = _opening_edge(records, clock, rule, stream, head)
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
    tile = max(1, _TILE_BYTES // max(width, 1))
    for k, stream in enumerate(streams):
        head, done = clock[stream, HEAD], 0
        evict(clock, stream, count, length, cells)
        while done < count:
            offset = (head + done) % cells
            rows, cell = min(tile, count - done, cells - offset), stream * cells + offset
            for field in range(len(spans)):
                size = spans[field, 1]
                target = address_of(records) + cell * width + spans[field, 0]
                source = pointers[field] + (sources[k] + done) * size
                for i in range(rows):
                    _copy(target + i * width, source + i * size, size)
            edges[cell] = _opening_edge(records, clock, rule, stream, head + done)
            for i in range(cell + 1, cell + rows):
                edges[i] = _edge(records, rule, i - 1, i)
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
    spill_base, spill_width = address_of(spill), spill.shape[1]
    tile, reach = max(1, min(32, _TILE_BYTES // max(width, 1))), min(width, _PREFETCH_BYTES)
    for first in range(start - tile, stop, tile):
        for selector in range(len(cells)):
            for i in range(first + tile, min(first + 2 * tile, stop)):
                record = base + max(cells[selector, i], 0) * width
                for line in range(record & ~63, record + reach, 64):
                    prefetch(line)
        for m in range(len(moves) if first >= start else 0):
            selector, size, step = moves[m, SELECTOR], moves[m, SIZE], moves[m, TARGET_STEP]
            from_record, from_spill = base + moves[m, RECORD_AT], spill_base + moves[m, SPILL_AT]
            to = targets[moves[m, TARGET]] + moves[m, TARGET_AT]
            for i in range(first, min(first + tile, stop)):
                cell = cells[selector, i]
                source = (
                    from_record + cell * width if cell >= 0 else from_spill + ~cell * spill_width
                )
                _copy(to + i * step, source, size)


@long_kernel
def apply_patch(records: np.ndarray, patch: np.ndarray) -> None:
    """``patch`` is int64: rows, fields, each field's (offset, size), the cells; then the bytes."""
    rows, fields = patch[0], patch[1]
    cells = patch[2 + 2 * fields : 2 + 2 * fields + rows]
    source = address_of(cells) + 8 * rows
    for field in range(fields):
        offset, size = patch[2 + 2 * field], patch[3 + 2 * field]
        for cell in cells:
            _copy(address_of(records) + cell * records.shape[1] + offset, source, size)
            source += size
