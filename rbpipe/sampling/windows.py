"""From an anchor to its neighbours, never across an episode's edge, a stream or the head."""

import numpy as np

from rbpipe.native import kernel
from rbpipe.timeline import FLOOR, HEAD


@kernel
def steps_ahead(edges: np.ndarray, clock: np.ndarray, ids: np.ndarray, most: int) -> np.ndarray:
    """How many consecutive steps begin at each row, itself included, up to ``most``."""
    cells, steps = len(edges) // len(clock), np.empty(len(ids), np.int64)
    for i, row in enumerate(ids):
        position, stream = divmod(row, len(clock))
        limit, found = min(most, clock[stream, HEAD] - position), 1
        while found < limit and not edges[stream * cells + (position + found) % cells]:
            found += 1
        steps[i] = found
    return steps


@kernel
def widen(ids: np.ndarray, steps: np.ndarray, width: int, streams: int) -> np.ndarray:
    """``[len(ids), width]`` row ids. A run shorter than ``width`` repeats its last row."""
    rows = np.empty((len(ids), width), np.int64)
    for i, row in enumerate(ids):
        for step in range(width):
            rows[i, step] = row + min(step, steps[i] - 1) * streams
    return rows


@kernel
def history(edges: np.ndarray, clock: np.ndarray, ids: np.ndarray, depth: int) -> np.ndarray:
    """``[depth, len(ids)]`` cells that lead up to each row. An episode's first row repeats."""
    cells, found = len(edges) // len(clock), np.empty((depth, len(ids)), np.int64)
    for i, row in enumerate(ids):
        position, stream = divmod(row, len(clock))
        for frame in range(depth - 1, -1, -1):
            found[frame, i] = cell = stream * cells + position % cells
            if not edges[cell] and position > clock[stream, FLOOR]:
                position -= 1
    return found
