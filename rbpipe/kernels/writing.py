"""Moving bytes into records.

A record is one row's fields side by side, so that reading a row costs one run of cache misses
rather than one for each field.
"""

from typing import NamedTuple

import numpy as np

from rbpipe.kernels.compiling import address_of, inlined, long_kernel, memcmp, memcpy, tiny_kernel
from rbpipe.kernels.counters import DRAWN, LIVE, ROW_VERSION, WRITTEN
from rbpipe.kernels.ring import CLOSED, CUT, FIRST, FLOOR, HEAD, Ring, evict

# Filling more records side by side scatters the stores too widely for the processor to merge.
_ROWS_AT_ONCE = 8
_NEIGHBOURS = np.arange(_ROWS_AT_ONCE)
# An episode ends if every agent of some group has a flag set. Their bytes are listed in that order.
LAST_OF_AGENT, LAST_OF_GROUP = 1, 2


class Records(NamedTuple):
    data: np.ndarray  # [cells, width] bytes
    fields: np.ndarray  # each one's offset in a record, and its size
    flags: np.ndarray  # for each byte of an end flag: its offset, a mask, and what it is last of
    trajectory: tuple[int, int]  # the offset and size of the id


@inlined
def copy_each(
    target: int, step: int, base: int, rows: np.ndarray, stride: int, count: int, size: int
) -> None:
    """Copy ``size`` bytes from each ``base + rows[i] * stride`` to ``target + i * step``."""
    # With a constant size the compiler emits a few moves in place of a call.
    for i in range(count):
        to, source = target + i * step, base + rows[i] * stride
        if size == 1:
            memcpy(to, source, 1)
        elif size == 4:
            memcpy(to, source, 4)
        elif 8 <= size <= 16:
            memcpy(to, source, 8)
            memcpy(to + size - 8, source + size - 8, 8)
        elif 16 < size <= 32:
            memcpy(to, source, 16)
            memcpy(to + size - 16, source + size - 16, 16)
        elif 64 <= size <= 96:
            memcpy(to, source, 64)
            memcpy(to + size - 32, source + size - 32, 32)
        else:
            memcpy(to, source, size)


@inlined
def _opens(records: Records, before: int, cell: int) -> bool:
    """Whether the record in ``cell`` opens an episode."""
    data, flags, (at, size) = records.data, records.flags, records.trajectory
    ids, width = address_of(data) + at, data.shape[1]
    opens = size > 0 and memcmp(ids + before * width, ids + cell * width, size) != 0
    has_ended, all_have = False, True
    for line in range(len(flags)):
        has_ended |= data[np.uint64(before), np.uint64(flags[line, 0])] & flags[line, 1] != 0
        if flags[line, 2]:
            has_ended, all_have = False, all_have & has_ended
        if flags[line, 2] == LAST_OF_GROUP:
            opens, all_have = opens | all_have, True
    return opens


@long_kernel
def mark_edges(records: Records, ring: Ring, ids: np.ndarray) -> None:
    """Work out afresh, from their fields, which of these rows open an episode."""
    clock, edges, _, cells = ring
    for row in ids:
        position, stream = divmod(row, len(clock))
        if clock[stream, FLOOR] < position < clock[stream, HEAD]:
            cell = stream * cells + position % cells
            before = stream * cells + (position - 1) % cells
            edges[cell] = edges[cell] & CUT | FIRST * _opens(records, before, cell)


@tiny_kernel
def append(
    records: Records,
    ring: Ring,
    block: np.ndarray,
    columns: np.ndarray,
    cuts: np.ndarray,
    streams: np.ndarray,
    steps: int,
    slots: np.ndarray,
) -> bool:
    """Append ``steps`` rows to each stream, and fill in their slots.

    Each field's rows lie at its address in ``columns``, or else in turn in ``block``. If there are
    ``cuts``, they mark the rows that must begin an episode. The head moves last, so a writer that
    is killed leaves no half row.
    """
    (clock, edges, length, cells), fields = ring, records.fields
    rows, width, row, opening = len(streams) * steps, records.data.shape[1], 0, FIRST
    has_values = len(columns) == len(fields) or len(block) == rows * width
    if not has_values or len(slots) != rows or (len(cuts) and len(cuts) != rows):
        raise IndexError("The write does not fit the records.")
    while row < rows:
        # One old row stays each time, to tell whether the new ones go on with its episode.
        stream, count = streams[row // steps], min(steps - row % steps, cells - 1 or 1)
        if not 0 <= stream < len(clock):
            raise IndexError("There is no such stream.")
        evict(ring, stream, count)
        if row % steps == 0:
            opening = CUT if clock[stream, CLOSED] else FIRST
        position, stop = clock[stream, HEAD], row + count
        offset, slot = position % cells, position % length
        before, first = stream * cells + (offset or cells) - 1, stream * cells + offset
        while row < stop:
            few, cell = min(_ROWS_AT_ONCE, stop - row, cells - offset), stream * cells + offset
            for field in range(len(fields)):
                at, size = fields[field, 0], fields[field, 1]
                values = columns[field] if len(columns) else address_of(block) + rows * at
                target = address_of(records.data) + cell * width + at
                copy_each(target, width, values + row * size, _NEIGHBOURS, size, few, size)
            for _ in range(few):
                edge = FIRST if _opens(records, before, cell) else CUT * (len(cuts) and cuts[row])
                edges[np.uint64(cell)], slots[np.uint64(row)] = edge, stream * length + slot
                before, cell, row = cell, cell + 1, row + 1
                slot = slot + 1 if slot + 1 < length else 0
            offset = offset + few if offset + few < cells else 0
        if clock[stream, CLOSED] or position <= clock[stream, FLOOR]:
            edges[first] = CUT if clock[stream, CLOSED] else FIRST
        clock[stream, HEAD] = position + count
        clock[stream, CLOSED] = 0
        if row % steps == 0 and steps >= cells:
            # The oldest row now follows none. Checkpoints' fingerprints cover that mark.
            edges[np.uint64(stream * cells + offset)] = opening
    return True


@long_kernel
def append_without_gil(
    records: Records,
    ring: Ring,
    block: np.ndarray,
    columns: np.ndarray,
    cuts: np.ndarray,
    streams: np.ndarray,
    steps: int,
    slots: np.ndarray,
) -> bool:
    return append(records, ring, block, columns, cuts, streams, steps, slots)


@tiny_kernel
def count_write(counters: np.ndarray, horizon: np.ndarray, rows: int) -> bool:
    """Count these rows as written, unless that takes the count beyond the horizon."""
    if counters[WRITTEN] + rows > horizon[0]:
        return False
    counters[WRITTEN] += rows
    counters[ROW_VERSION] += 1
    counters[LIVE] |= counters[DRAWN]
    return True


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
