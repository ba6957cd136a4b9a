"""The kernels that move bytes into records and out of them.

A record is one row's fields side by side, so that reading a row costs one run of cache misses
rather than one for each field.
"""

from typing import Any

import numpy as np

from rbpipe.episodes import BYTES, COLUMN, OFFSET, mark_after_ends, mark_new_trajectories
from rbpipe.native import address_of, inlined, kernel, long_kernel, memcpy, prefetch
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
def _edge_from_records(
    records: np.ndarray, rule: np.ndarray, before: int, cell: int, edge: np.ndarray, places: Any
) -> None:
    """Mark ``edge[0]`` if the row in ``cell`` opens an episode. ``places`` is scratch space."""
    base, width = address_of(records), records.shape[1]
    for line in range(len(rule)):
        places[line] = base + before * width + rule[line, OFFSET]
    mark_after_ends(edge, rule, places)
    mark_new_trajectories(edge, places[0], base + cell * width + rule[0, OFFSET], rule[0, BYTES])


@inlined
def _mark_opening_edge(
    records: np.ndarray,
    edges: np.ndarray,
    clock: np.ndarray,
    rule: np.ndarray,
    stream: int,
    position: int,
    places: np.ndarray,
) -> None:
    cells = len(records) // len(clock)
    cell, before = stream * cells + position % cells, stream * cells + (position - 1) % cells
    if position == clock[stream, HEAD] and clock[stream, CLOSED]:
        edges[cell] = CUT
    elif position <= clock[stream, FLOOR]:
        edges[cell] = FIRST
    else:
        edges[cell] = 0
        _edge_from_records(records, rule, before, cell, edges[cell : cell + 1], places)


@long_kernel
def mark_edges(
    records: np.ndarray, edges: np.ndarray, clock: np.ndarray, rule: np.ndarray, ids: np.ndarray
) -> None:
    """Work out afresh, from their fields, which of these rows open an episode."""
    cells, places = len(records) // len(clock), np.empty(len(rule), np.int64)
    edge = np.empty(1, np.uint8)
    for row in ids:
        position, stream = divmod(row, len(clock))
        if clock[stream, FLOOR] < position < clock[stream, HEAD]:
            cell = stream * cells + position % cells
            before = stream * cells + (position - 1) % cells
            edge[0] = edges[cell] & CUT
            _edge_from_records(records, rule, before, cell, edge, places)
            edges[cell] = edge[0]


@kernel
def append_record(
    records: np.ndarray,
    edges: np.ndarray,
    clock: np.ndarray,
    rule: np.ndarray,
    places: np.ndarray,
    record: bytes,
    stream: int,
    length: int,
) -> None:
    """Append one packed row. The head moves last, so a writer that is killed leaves no half row."""
    cells, width, head = len(records) // len(clock), records.shape[1], clock[stream, HEAD]
    evict(clock, stream, 1, length, cells)
    cell = stream * cells + head % cells
    memcpy(address_of(records) + cell * width, address_of(np.frombuffer(record, np.uint8)), width)
    _mark_opening_edge(records, edges, clock, rule, stream, head, places)
    clock[stream, HEAD] = head + 1
    clock[stream, CLOSED] = 0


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
    counts: np.ndarray,
    length: int,
) -> None:
    """Append ``counts`` rows to each stream, from its ``sources`` row of the columns on."""
    cells, width = len(records) // len(clock), records.shape[1]
    base, places = address_of(records), np.empty(len(rule), np.int64)
    for k, stream in enumerate(streams):
        head, count, done = clock[stream, HEAD], counts[k], 0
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
            _mark_opening_edge(records, edges, clock, rule, stream, head + done, places)
            if rows > 1:
                later = edges[cell + 1 : cell + rows]
                later[:] = 0
                for line in range(len(rule) if len(pointers) else 0):
                    places[line] = pointers[rule[line, COLUMN]]
                    places[line] += (sources[k] + done) * rule[line, BYTES]
                mark_after_ends(later, rule, places)
                mark_new_trajectories(later, places[0], places[0] + rule[0, BYTES], rule[0, BYTES])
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
    places = np.empty(len(ids), np.int64)
    ring_places(ids, streams, len(records) // streams, places)
    gather(records, records, places.reshape(1, -1), moves, targets, 0, len(ids))
    if len(records) != streams * length:
        ring_places(ids, streams, length, places)
    memcpy(targets[-2], address_of(places), 8 * len(ids))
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
