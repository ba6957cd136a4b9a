"""The kernels that move bytes into records and out of them.

A record is one row's fields side by side, so that reading a row costs one run of cache misses
rather than one for each field.
"""

from typing import Any, NamedTuple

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
    memzero,
    prefetch,
)
from rbpipe.timeline import CLOSED, CUT, FIRST, FLOOR, HEAD, evict, ring_places

_TILE_BYTES = 1 << 16
# Filling more records side by side scatters the stores too widely for the processor to merge.
_ROWS_AT_ONCE = 4
_NEIGHBOURS = np.arange(_ROWS_AT_ONCE)
_PREFETCH_BYTES = 512


class Move(NamedTuple):
    """One copy that a gather makes for each row."""

    line: int  # of the trail, which says what cell to copy from
    record_at: int  # where the bytes are in a record
    spill_at: int  # for a twin, where they are in a spill entry, if not in the next record; else -1
    zeros: bool  # whether the line can say to read zeros
    size: int
    target: int  # which leaf they go to
    target_at: int  # where in its row
    target_step: int  # the size of its row


LINE, RECORD_AT, SPILL_AT, ZEROS, SIZE, TARGET, TARGET_AT, TARGET_STEP = range(len(Move._fields))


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
    _mark_opening_edge(records, edges, clock, rule, stream, head, cell, cells, places)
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
            _mark_opening_edge(
                records, edges, clock, rule, stream, head + done, cell, cells, places
            )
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
    links: np.ndarray,
    ids: np.ndarray,
    trail: np.ndarray,
    moves: np.ndarray,
    targets: np.ndarray,
    streams: int,
    length: int,
    start: int,
    stop: int,
) -> None:
    """Carry out ``moves`` for rows ``start`` to ``stop``. The last two targets get slots and ids.

    With an empty ``trail``, there is one line: the rows themselves.
    """
    base, width, cells = address_of(records), records.shape[1], len(records) // streams
    own = np.empty(stop - start, np.int64)
    ring_places(ids[start:stop], streams, length, own)
    memcpy(targets[-2] + 8 * start, address_of(own), 8 * len(own))
    memcpy(targets[-1] + 8 * start, address_of(ids) + 8 * start, 8 * len(own))
    if cells != length and not trail.size:
        ring_places(ids[start:stop], streams, cells, own)
    lines, tile = max(trail.shape[1], 1), max(1, _TILE_BYTES // max(width, 1))
    reach = min(width * (1 + (len(links) > 0)), _PREFETCH_BYTES)
    found = np.empty((2 * lines + 1, min(tile, stop - start)), np.int64)
    offsets = found[lines:]
    for first in range(start, stop, tile):
        count = min(tile, stop - first)
        for line in range(lines):
            for i in range(count):
                cell = trail[0, line, first + i] if trail.size else own[first - start + i]
                found[line, i] = cell
                offsets[line, i] = at = max(cell, 0) * width
                for address in range((base + at) & ~63, base + at + reach, 64):
                    prefetch(address)
                if len(links):
                    prefetch(address_of(links) + 8 * max(cell, 0))
        for m in range(len(moves)):
            line, size, step = moves[m, LINE], moves[m, SIZE], moves[m, TARGET_STEP]
            to = targets[moves[m, TARGET]] + moves[m, TARGET_AT] + first * step
            source, sources = base + moves[m, RECORD_AT], offsets[line]
            if moves[m, SPILL_AT] >= 0:
                pool, sources = address_of(spill) + moves[m, SPILL_AT] - source, offsets[-1]
                for i in range(count):
                    cell = max(found[line, i], 0)
                    is_last = cell + 1 == cells if streams == 1 else (cell + 1) % cells == 0
                    sources[i] = (cell + 1 - cells * is_last) * width
                    if links[cell]:
                        sources[i] = pool + (links[cell] - 1) * spill.shape[1]
            _copy_each(to, step, source, sources, 1, count, size)
            for i in range(count if moves[m, ZEROS] else 0):
                if found[line, i] < 0:
                    memzero(to + i * step, size)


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
