"""From a row to its neighbours, never across an episode's edge, a stream or the head."""

import numpy as np

from rbpipe.native import inlined, kernel
from rbpipe.timeline import FLOOR, HEAD, TAIL, Timeline, ring_places

# Columns of `follow`'s hops: which line of cells a hop starts from, how many steps it goes, and
# whether a hop that falls short reads zeros.
PARENT, STEPS, ZERO = range(3)


@inlined
def _run_from(edges: np.ndarray, clock: np.ndarray, row: int, most: int) -> int:
    cells = len(edges) // len(clock) if len(clock) > 1 else len(edges)
    position, stream = divmod(row, len(clock)) if len(clock) > 1 else (row, 0)
    limit, offset, found = min(most, clock[stream, HEAD] - position), position % cells, 1
    while found < limit:
        offset = offset + 1 if offset + 1 < cells else 0
        if edges[stream * cells + offset]:
            break
        found += 1
    return found


@kernel
def _widen(
    edges: np.ndarray,
    clock: np.ndarray,
    ids: np.ndarray,
    most: int,
    steps: np.ndarray,
    rows: np.ndarray,
) -> int:
    """Count each row's steps, and list them in ``rows`` if it has room. Returns the fewest."""
    fewest = most
    for i, row in enumerate(ids):
        steps[i] = found = _run_from(edges, clock, row, most)
        fewest = min(fewest, found)
        for step in range(most if len(rows) else 0):
            rows[i * most + step] = row + min(step, found - 1) * len(clock)
    return fewest


def steps_ahead(timeline: Timeline, ids: np.ndarray, most: int) -> np.ndarray:
    """How many consecutive steps begin at each row, itself included, up to ``most``."""
    steps = np.empty(len(ids), np.int64)
    _widen(timeline.edges, timeline.clock, ids, most, steps, steps[:0])
    return steps


def slices(timeline: Timeline, ids: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray, bool]:
    """The rows of the slices that begin at ``ids``, their real steps, and whether all are whole.

    A run shorter than ``width`` repeats its last row.
    """
    rows, steps = np.empty(len(ids) * width, np.int64), np.empty(len(ids), np.int64)
    return rows, steps, _widen(timeline.edges, timeline.clock, ids, width, steps, rows) == width


@kernel
def _bounds(edges: np.ndarray, clock: np.ndarray, ids: np.ndarray, bounds: np.ndarray) -> None:
    streams, cells = len(clock), len(edges) // len(clock)
    latest = np.full((2, streams), -1)  # so that a run of one episode's rows reads it once
    for i, row in enumerate(ids):
        position, stream = divmod(row, streams)
        if not latest[0, stream] <= row <= latest[1, stream]:
            offset = position % cells
            while position > clock[stream, TAIL] and not edges[stream * cells + offset]:
                position, offset = position - 1, offset - 1 if offset else cells - 1
            latest[0, stream] = position * streams + stream
            latest[1, stream] = row + (_run_from(edges, clock, row, cells) - 1) * streams
        bounds[0, i], bounds[1, i] = latest[0, stream], latest[1, stream]


def episode_bounds(timeline: Timeline, ids: np.ndarray) -> np.ndarray:
    """The first and the last held row of each row's episode."""
    bounds = np.empty((2, len(ids)), np.int64)
    _bounds(timeline.edges, timeline.clock, ids, bounds)
    return bounds


@kernel
def follow(
    edges: np.ndarray,
    clock: np.ndarray,
    ids: np.ndarray,
    reach: np.ndarray,
    hops: np.ndarray,
    first: int,
    stop: int,
    trail: np.ndarray,
) -> None:
    """Fill line ``first`` of the trail from ``ids``, and the lines up to ``stop`` by their hops.

    ``trail[0]`` has cells, or ``~cell`` for zeros, and ``trail[1]`` the steps from ``ids``. If
    ``reach`` is not empty, each row sees only that many steps ahead, itself included.
    """
    cells, distances, size = trail[0], trail[1], len(edges) // len(clock)
    ring_places(ids, len(clock), size, cells[first])
    distances[first] = 0
    base, head, floor = -size, 0, 0
    for line in range(first + 1, stop):
        parent, steps = hops[line, PARENT], hops[line, STEPS]
        for i in range(len(ids)):
            cell, went, moved = cells[parent, i], distances[parent, i], 0
            if cell >= 0 and not base <= cell < base + size:
                stream = cell // size
                base = stream * size
                head, floor = base + clock[stream, HEAD] % size, base + clock[stream, FLOOR] % size
            while cell >= 0 and moved < steps and (not len(reach) or went + moved + 1 < reach[i]):
                after = cell + 1 if cell + 1 < base + size else base
                if after == head or edges[after]:
                    break
                cell, moved = after, moved + 1
            while cell >= 0 and moved > steps and cell != floor and not edges[cell]:
                cell, moved = cell - 1 if cell > base else base + size - 1, moved - 1
            cells[line, i] = ~cell if hops[line, ZERO] and cell >= 0 and moved != steps else cell
            distances[line, i] = went + moved
