"""The kernels that move bytes into records.

A record is one row's fields side by side, so that reading a row costs one run of cache misses
rather than one for each field.
"""

from typing import Any

import numpy as np

from rbpipe.episodes import (
    BYTES,
    COLUMN,
    OFFSET,
    ends_episode,
    mark_after_ends,
    mark_new_trajectories,
)
from rbpipe.native import (
    address_of,
    inlined,
    kernel,
    long_kernel,
    memcmp,
    memcpy,
)
from rbpipe.timeline import CLOSED, CUT, FIRST, FLOOR, HEAD, evict

# Filling more records side by side scatters the stores too widely for the processor to merge.
_ROWS_AT_ONCE = 4
_NEIGHBOURS = np.arange(_ROWS_AT_ONCE)


@inlined
def copy_each(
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
def _opens(base: int, width: int, rule: np.ndarray, before: int, cell: int, places: Any) -> bool:
    """Whether the record in ``cell`` opens an episode. ``places`` is scratch space."""
    earlier, at, size = base + before * width, rule[0, OFFSET], rule[0, BYTES]
    opens = size > 0 and memcmp(earlier + at, base + cell * width + at, size) != 0
    for line in range(len(rule)):
        places[line] = earlier + rule[line, OFFSET]
    for flag in range(1, len(rule)):
        opens |= ends_episode(rule, places, flag, 0)
    return opens


@inlined
def _mark_opening_edge(
    records: np.ndarray,
    edges: np.ndarray,
    clock: np.ndarray,
    rule: np.ndarray,
    stream: int,
    position: int,
    cell: int,
    cells: int,
    places: np.ndarray,
) -> None:
    before = cell - 1 if cell > stream * cells else cell + cells - 1
    opens = _opens(address_of(records), records.shape[1], rule, before, cell, places)
    is_cut = position == clock[stream, HEAD] and clock[stream, CLOSED] != 0
    edges[cell] = CUT if is_cut else FIRST * (opens or position <= clock[stream, FLOOR])


@long_kernel
def mark_edges(
    records: np.ndarray, edges: np.ndarray, clock: np.ndarray, rule: np.ndarray, ids: np.ndarray
) -> None:
    """Work out afresh, from their fields, which of these rows open an episode."""
    cells, places = len(records) // len(clock), np.empty(len(rule), np.int64)
    for row in ids:
        position, stream = divmod(row, len(clock))
        if clock[stream, FLOOR] < position < clock[stream, HEAD]:
            cell = stream * cells + position % cells
            before = stream * cells + (position - 1) % cells
            opens = _opens(address_of(records), records.shape[1], rule, before, cell, places)
            edges[cell] = edges[cell] & CUT | FIRST * opens


@inlined
def _append_run(
    records: np.ndarray,
    edges: np.ndarray,
    clock: np.ndarray,
    rule: np.ndarray,
    spans: np.ndarray,
    pointers: np.ndarray,
    places: np.ndarray,
    stream: int,
    first: int,
    count: int,
    length: int,
) -> None:
    """The head moves last, so a writer that is killed leaves no half row."""
    cells, width, base = len(records) // len(clock), records.shape[1], address_of(records)
    head, done = clock[stream, HEAD], 0
    evict(clock, edges, stream, count, length)
    while done < count:
        offset = (head + done) % cells
        rows, cell = min(count - done, cells - offset), stream * cells + offset
        for row in range(0, rows, _ROWS_AT_ONCE):
            few, target = min(_ROWS_AT_ONCE, rows - row), base + (cell + row) * width
            for field in range(len(spans)):
                size, to = spans[field, 1], target + spans[field, 0]
                source = pointers[field] + (first + done + row) * size
                if few == _ROWS_AT_ONCE:
                    copy_each(to, width, source, _NEIGHBOURS, size, _ROWS_AT_ONCE, size)
                else:
                    copy_each(to, width, source, _NEIGHBOURS, size, few, size)
        _mark_opening_edge(records, edges, clock, rule, stream, head + done, cell, cells, places)
        if rows > 1:
            later = edges[cell + 1 : cell + rows]
            later[:] = 0
            for line in range(len(rule) if len(pointers) else 0):
                places[line] = pointers[rule[line, COLUMN]] + (first + done) * rule[line, BYTES]
            mark_after_ends(later, rule, places)
            mark_new_trajectories(later, places[0], places[0] + rule[0, BYTES], rule[0, BYTES])
        done += rows
    clock[stream, HEAD] = head + count
    clock[stream, CLOSED] = 0


@kernel
def append_block(
    records: np.ndarray,
    edges: np.ndarray,
    clock: np.ndarray,
    rule: np.ndarray,
    spans: np.ndarray,
    length: int,
    block: bytes,
    streams: np.ndarray,
    steps: int,
    slots: np.ndarray,
) -> None:
    """Append ``steps`` rows to each stream. ``block`` has each field's values in turn."""
    rows, scratch = len(streams) * steps, np.empty(len(spans) + len(rule), np.int64)
    if len(block) != rows * records.shape[1] or len(slots) != rows or steps > length:
        raise IndexError("The block does not fit the records.")
    pointers, places = scratch[: len(spans)], scratch[len(spans) :]
    for field in range(len(spans)):
        pointers[field] = address_of(np.frombuffer(block, np.uint8)) + rows * spans[field, 0]
    for k, stream in enumerate(streams):
        for step in range(steps):
            slots[k * steps + step] = stream * length + (clock[stream, HEAD] + step) % length
        _append_run(
            records, edges, clock, rule, spans, pointers, places, stream, k * steps, steps, length
        )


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
    places = np.empty(len(rule), np.int64)
    for k, stream in enumerate(streams):
        first, count = sources[k], counts[k]
        _append_run(
            records, edges, clock, rule, spans, pointers, places, stream, first, count, length
        )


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
