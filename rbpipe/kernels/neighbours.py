"""From a row to its neighbours, never across a stream or the head, and seldom an episode's edge."""

import numpy as np

from rbpipe.kernels.compiling import address_of, inlined, kernel, memcpy, prefetch
from rbpipe.kernels.ring import FLOOR, HEAD, NO_ROW, ring_places

# Columns of `follow`'s hops: which line of cells a hop starts from, how many steps it goes, and
# whether a hop that falls short reads zeros.
PARENT, STEPS, ZERO = range(3)
# What `follow` finds for each line and row.
CELLS, DISTANCES, IDS = range(3)


@inlined
def _run_from(edges: np.ndarray, clock: np.ndarray, row: int, most: int, crossing: bool) -> int:
    cells = len(edges) // len(clock) if len(clock) > 1 else len(edges)
    position, stream = divmod(row, len(clock)) if len(clock) > 1 else (row, 0)
    limit, offset, found = min(most, clock[stream, HEAD] - position), position % cells, 1
    if crossing:
        return limit
    while found < limit:
        offset = offset + 1 if offset + 1 < cells else 0
        if edges[stream * cells + offset]:
            break
        found += 1
    return found


@kernel
def widen(
    edges: np.ndarray,
    clock: np.ndarray,
    ids: np.ndarray,
    most: int,
    crossing: bool,
    steps: np.ndarray,
    rows: np.ndarray,
) -> int:
    """Count each row's steps, and list them in ``rows`` if it has room. Returns the fewest."""
    fewest = most
    for i, row in enumerate(ids):
        steps[i] = found = _run_from(edges, clock, row, most, crossing)
        fewest = min(fewest, found)
        for step in range(most if len(rows) else 0):
            rows[i * most + step] = row + min(step, found - 1) * len(clock)
    return fewest


@kernel
def follow(
    edges: np.ndarray,
    clock: np.ndarray,
    hops: np.ndarray,
    trail: np.ndarray,
    ids: np.ndarray,
    first: int,
    stop: int,
) -> int:
    """Fill line ``first`` of the trail from ``ids``, and the lines up to ``stop`` by their hops.

    A negative cell stands for zeros, and distances are the steps from ``ids``. Returns the place
    of an id that is not kept, or -1.
    """
    cells, distances, starts = trail[CELLS], trail[DISTANCES], trail[IDS, first]
    streams, size = len(clock), len(edges) // len(clock)
    for i in range(len(ids)):
        starts[i] = ids[i]
    for i in range(len(ids) if first else 0):  # they are picked, by a function that may be wrong
        starts[i] = trail[IDS, 0, i] if ids[i] == NO_ROW else ids[i]
        position, stream = divmod(starts[i], streams) if streams > 1 else (starts[i], 0)
        if not clock[stream, FLOOR] <= position < clock[stream, HEAD]:
            return i
    ring_places(starts, streams, size, cells[first])
    distances[first] = 0
    for i in range(len(ids)):
        prefetch(address_of(edges) + cells[first, i])
        if first and (ids[i] == NO_ROW or cells[hops[first, PARENT], i] < 0):
            cells[first, i] = NO_ROW
    for line in range(first + 1, stop):
        parent, steps, zero = hops[line, PARENT], hops[line, STEPS], hops[line, ZERO]
        from_cells, from_distances = cells[parent], distances[parent]
        to_cells, to_distances, to_ids = cells[line], distances[line], trail[IDS, line]
        for i in range(len(ids)):
            cell, went, moved = from_cells[i], from_distances[i], 0
            if cell >= 0:
                position, stream = divmod(starts[i], streams) if streams > 1 else (starts[i], 0)
                base, position = stream * size, position + went
                most = min(steps, clock[stream, HEAD] - position - 1)
                least = max(steps, clock[stream, FLOOR] - position)
                while moved < most:
                    after = cell + 1 if cell + 1 < base + size else base
                    if edges[np.uint64(after)]:
                        break
                    cell, moved = after, moved + 1
                while moved > least and not edges[np.uint64(cell)]:
                    cell, moved = cell - 1 if cell > base else base + size - 1, moved - 1
                cell = NO_ROW if zero and moved != steps else cell
            to_cells[i], to_distances[i] = cell, went + moved
            to_ids[i] = starts[i] + (went + moved) * streams
    return -1


@kernel
def write_flags(address: int, mask: np.ndarray, is_new: bool) -> None:
    """Into a tensor of booleans. This is several times cheaper than any torch operation."""
    if is_new:
        memcpy(address, address_of(mask), len(mask))
    for at in range(0 if is_new else len(mask)):
        if mask[at]:
            memcpy(address + at, address_of(mask) + at, 1)
