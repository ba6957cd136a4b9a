"""From an anchor to its neighbours, never across an episode's edge, a stream or the head."""

import numpy as np

from rbpipe.native import kernel
from rbpipe.timeline import FLOOR, HEAD, Timeline


@kernel
def _steps_ahead(
    edges: np.ndarray, clock: np.ndarray, ids: np.ndarray, most: int, steps: np.ndarray
) -> None:
    cells = len(edges) // len(clock)
    for i, row in enumerate(ids):
        position, stream = divmod(row, len(clock))
        limit, found = min(most, clock[stream, HEAD] - position), 1
        while found < limit and not edges[stream * cells + (position + found) % cells]:
            found += 1
        steps[i] = found


def steps_ahead(timeline: Timeline, ids: np.ndarray, most: int) -> np.ndarray:
    """How many consecutive steps begin at each row, itself included, up to ``most``."""
    steps = np.empty(len(ids), np.int64)
    _steps_ahead(timeline.edges, timeline.clock, ids, most, steps)
    return steps


@kernel
def _widen(ids: np.ndarray, steps: np.ndarray, streams: int, rows: np.ndarray) -> None:
    for i, row in enumerate(ids):
        for step in range(rows.shape[1]):
            rows[i, step] = row + min(step, steps[i] - 1) * streams


def widen(timeline: Timeline, ids: np.ndarray, steps: np.ndarray, width: int) -> np.ndarray:
    """``[len(ids), width]`` row ids. A run shorter than ``width`` repeats its last row."""
    rows = np.empty((len(ids), width), np.int64)
    _widen(ids, steps, timeline.streams, rows)
    return rows


@kernel
def _history(edges: np.ndarray, clock: np.ndarray, ids: np.ndarray, found: np.ndarray) -> None:
    cells = len(edges) // len(clock)
    for i, row in enumerate(ids):
        position, stream = divmod(row, len(clock))
        for frame in range(len(found) - 1, -1, -1):
            found[frame, i] = cell = stream * cells + position % cells
            if not edges[cell] and position > clock[stream, FLOOR]:
                position -= 1


def history(timeline: Timeline, ids: np.ndarray, depth: int) -> np.ndarray:
    """``[depth, len(ids)]`` cells that lead up to each row. An episode's first row repeats."""
    found = np.empty((depth, len(ids)), np.int64)
    _history(timeline.edges, timeline.clock, ids, found)
    return found
