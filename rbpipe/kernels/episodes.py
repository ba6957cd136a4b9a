"""A list of where episodes start, kept for each stream in a ring of its own, and searches in it."""

import numpy as np

from rbpipe.kernels.compiling import inlined, kernel
from rbpipe.kernels.ring import FLOOR, HEAD, ORIGIN, TAIL

# For each stream: where its ring of starts begins, how many it has, and the next row to look at.
_OLDEST, _COUNT, _SEEN = range(3)


@inlined
def _start(starts: np.ndarray, known: np.ndarray, stream: int, number: int) -> int:
    at = known[stream, _OLDEST] + number
    return starts[stream, at if at < starts.shape[1] else at - starts.shape[1]]


@kernel
def _catch_up(
    clock: np.ndarray, edges: np.ndarray, starts: np.ndarray, known: np.ndarray, stream: int
) -> None:
    """List just the starts after the stream's floor."""
    cells, floor = starts.shape[1], clock[stream, FLOOR]
    while known[stream, _COUNT] and _start(starts, known, stream, 0) <= floor:
        known[stream, _OLDEST] = (known[stream, _OLDEST] + 1) % cells
        known[stream, _COUNT] -= 1
    first = max(known[stream, _SEEN], floor + 1)
    offset = first % cells
    for position in range(first, clock[stream, HEAD]):
        if edges[stream * cells + offset]:
            starts[stream, (known[stream, _OLDEST] + known[stream, _COUNT]) % cells] = position
            known[stream, _COUNT] += 1
        offset = offset + 1 if offset + 1 < cells else 0
    known[stream, _SEEN] = clock[stream, HEAD]


@inlined
def _starts_up_to(
    starts: np.ndarray, known: np.ndarray, stream: int, position: int, share: float
) -> int:
    """How many lie at or before the position. The search widens from that ``share`` of them."""
    count, step = known[stream, _COUNT], 1
    low = high = int(share * count)
    while low > 0 and _start(starts, known, stream, low - 1) > position:
        low, high, step = max(low - step, 0), low - 1, 2 * step
    while high < count and _start(starts, known, stream, high) <= position:
        low, high, step = high + 1, min(high + step, count), 2 * step
    while low < high:
        middle = (low + high) >> 1
        is_before = _start(starts, known, stream, middle) <= position
        low, high = (middle + 1, high) if is_before else (low, middle)
    return low


@kernel
def find_bounds(
    clock: np.ndarray,
    edges: np.ndarray,
    starts: np.ndarray,
    known: np.ndarray,
    ids: np.ndarray,
    oldest: int,
    bounds: np.ndarray,
) -> bool:
    streams, latest, first, after = len(clock), -1, 0, 0
    for i, row in enumerate(ids):
        position, stream = divmod(row, streams) if streams > 1 else (row, 0)
        if not clock[stream, FLOOR] <= position < clock[stream, HEAD]:
            return False
        if stream != latest or not first <= position < after:
            floor, head, latest = clock[stream, FLOOR], clock[stream, HEAD], stream
            if known[stream, _SEEN] != head:
                _catch_up(clock, edges, starts, known, stream)
            before = _starts_up_to(
                starts, known, stream, position, (position - floor) / (head - floor)
            )
            first = _start(starts, known, stream, before - 1) if before else clock[stream, ORIGIN]
            after = (
                _start(starts, known, stream, before) if before < known[stream, _COUNT] else head
            )
        bounds[0, i] = max(first, min(clock[stream, oldest], position)) * streams + stream
        bounds[1, i] = (after - 1) * streams + stream
    return True


@kernel
def count_episodes(
    clock: np.ndarray, edges: np.ndarray, starts: np.ndarray, known: np.ndarray, ends: np.ndarray
) -> None:
    """How many episodes have rows held, up to and with each stream."""
    total = 0
    for stream in range(len(clock)):
        if known[stream, _SEEN] != clock[stream, HEAD]:
            _catch_up(clock, edges, starts, known, stream)
        if clock[stream, HEAD] > clock[stream, TAIL]:
            gone = _starts_up_to(starts, known, stream, clock[stream, TAIL], 0.0)
            total += known[stream, _COUNT] - gone + 1
        ends[stream] = total


@kernel
def find_by_number(
    clock: np.ndarray,
    starts: np.ndarray,
    known: np.ndarray,
    ends: np.ndarray,
    numbers: np.ndarray,
    bounds: np.ndarray,
) -> bool:
    for i, number in enumerate(numbers):
        if not 0 <= number < ends[-1]:
            return False
        stream = np.searchsorted(ends, number, "right")
        count, tail = known[stream, _COUNT], clock[stream, TAIL]
        following = count - (ends[stream] - 1 - number)
        first = max(_start(starts, known, stream, following - 1), tail) if following else tail
        after = (
            _start(starts, known, stream, following) if following < count else clock[stream, HEAD]
        )
        bounds[0, i], bounds[1, i] = first * len(clock) + stream, (after - 1) * len(clock) + stream
    return True
