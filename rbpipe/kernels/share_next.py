"""Finding which ``next`` values the following row holds too, and spilling the others to a pool."""

from typing import NamedTuple

import numpy as np

from rbpipe.kernels.compiling import address_of, inlined, long_kernel, memcmp, memcpy
from rbpipe.kernels.ring import FLOOR, HEAD, Ring, evict


class Pool(NamedTuple):
    entries: np.ndarray  # each has one row's values, field after field
    links: np.ndarray  # for each cell, its entry's number plus one, or 0 for none
    free: np.ndarray  # a stack of entries, its height first
    sizes: np.ndarray  # of the fields


@long_kernel
def mark_equal(columns: np.ndarray, size: int, is_equal: np.ndarray) -> None:
    """For each row of the columns at two addresses, whether it has the same bytes in both."""
    for row in range(len(is_equal)):
        is_equal[row] = memcmp(columns[0] + row * size, columns[1] + row * size, size) == 0


@long_kernel
def mark_spills(
    sizes: np.ndarray, current: np.ndarray, following: np.ndarray, spills: np.ndarray
) -> None:
    """Mark the rows whose ``following`` values are not the next row's ``current`` ones."""
    for row in range(len(spills) - 1):
        for field, size in enumerate(sizes):
            at = row * size
            spills[row] |= memcmp(following[field] + at, current[field] + at + size, size) != 0


@inlined
def _free(pool: Pool, cell: int) -> None:
    entry, pool.links[cell] = pool.links[cell] - 1, 0
    pool.free[0] += 1
    pool.free[pool.free[0]] = entry


@long_kernel
def spill(
    pool: Pool, ring: Ring, following: np.ndarray, streams: np.ndarray, spills: np.ndarray
) -> None:
    """Link the cells that the rows are about to fill."""
    cells, steps = ring.cells, len(spills) // len(streams)
    for k, stream in enumerate(streams):
        evict(ring, stream, min(steps, cells - 1 or 1))
        offset = ring.clock[stream, HEAD] % cells
        for row in range(k * steps, (k + 1) * steps):
            cell = stream * cells + offset
            if pool.links[cell]:
                _free(pool, cell)
            if spills[row]:
                entry = pool.free[pool.free[0]]
                pool.free[0] -= 1
                target = address_of(pool.entries) + entry * pool.entries.shape[1]
                for field, size in enumerate(pool.sizes):
                    memcpy(target, following[field] + row * size, size)
                    target += size
                pool.links[cell] = entry + 1
            offset = offset + 1 if offset + 1 < cells else 0


@long_kernel
def join(pool: Pool, ring: Ring, current: np.ndarray, streams: np.ndarray, steps: int) -> bool:
    """Let the row before each stream's new ones read from the first of them, if it is equal.

    Returns whether a row's values were spilled though its episode goes on.
    """
    (clock, edges, _, cells), links, has_jump = ring, pool.links, False
    for k, stream in enumerate(streams):
        start, head = clock[stream, HEAD] - steps, clock[stream, HEAD]
        first = max(start - 1, clock[stream, FLOOR])
        offset = first % cells
        cell = stream * cells + offset
        if first < start and links[cell]:
            held, equal = address_of(pool.entries) + (links[cell] - 1) * pool.entries.shape[1], True
            for field, size in enumerate(pool.sizes):
                equal &= memcmp(held, current[field] + k * steps * size, size) == 0
                held += size
            if equal:
                _free(pool, cell)
        for _ in range(first + 1, head):
            spilled = links[stream * cells + offset] != 0
            offset = offset + 1 if offset + 1 < cells else 0
            has_jump |= spilled and not edges[stream * cells + offset]
    return has_jump
