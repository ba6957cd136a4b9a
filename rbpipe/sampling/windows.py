"""From a row to its neighbours, never across a stream or the head, and seldom an episode's edge."""

import numpy as np

from rbpipe.kernels.neighbours import widen
from rbpipe.timeline import Timeline


def steps_ahead(timeline: Timeline, ids: np.ndarray, most: int) -> np.ndarray:
    """How many consecutive steps begin at each row, itself included, up to ``most``."""
    steps = np.empty(len(ids), np.int64)
    widen(timeline.edges, timeline.clock, ids, most, False, steps, steps[:0])
    return steps


def slices(
    timeline: Timeline, ids: np.ndarray, width: int, crossing: bool
) -> tuple[np.ndarray, np.ndarray, bool]:
    """The rows of the slices that begin at ``ids``, their real steps, and whether all are whole.

    A run shorter than ``width`` repeats its last row.
    """
    rows, steps = np.empty(len(ids) * width, np.int64), np.empty(len(ids), np.int64)
    fewest = widen(timeline.edges, timeline.clock, ids, width, crossing, steps, rows)
    return rows, steps, fewest == width
