"""The kernels of the orders that need no state: uniform, by age, and a permutation for epochs."""

import numpy as np

from rbpipe.native import derive, inlined, kernel, random_fraction, scramble
from rbpipe.sampling.plans import Request
from rbpipe.timeline import HEAD, TAIL, Timeline, count_held

_ROUNDS = 6
_LEAST_BITS = 8  # on fewer, a Feistel network reaches some orders far more often than others


@inlined
def _run_of(starts: np.ndarray, pick: int, guess: int) -> int:
    """The last run that starts at or before the pick. For runs of one length, it is the guess."""
    low, high = 0, len(starts) - 1
    if guess < high and starts[guess] <= pick < starts[guess + 1]:
        return guess
    while high - low > 1:
        middle = (low + high) >> 1
        low, high = (middle, high) if starts[middle] <= pick else (low, middle)
    return low


@kernel
def draw_uniform(clock: np.ndarray, key: int, position: int, ids: np.ndarray) -> bool:
    """Fill ``ids`` with rows. False if none is held."""
    key, total = derive(key, position), count_held(clock)
    if not total:
        return False
    tail = clock[0, TAIL] * (len(clock) == 1)
    for i in range(len(ids)):
        ids[i] = tail + int(random_fraction(key, i) * total)
    if len(clock) > 1:
        starts = np.empty(len(clock) + 1, np.int64)
        starts[0] = 0
        for stream in range(len(clock)):
            starts[stream + 1] = starts[stream] + clock[stream, HEAD] - clock[stream, TAIL]
        for i in range(len(ids)):
            stream = _run_of(starts, ids[i], int(ids[i] * (len(clock) / total)))
            ids[i] = (clock[stream, TAIL] + ids[i] - starts[stream]) * len(clock) + stream
    return True


@kernel
def permute(key: int, size: int, values: np.ndarray) -> None:
    """Replace each value by its image under the permutation of ``range(size)`` named ``key``.

    A Feistel network permutes the next power of two; an image beyond ``size`` goes through again.
    """
    bits = _LEAST_BITS
    while 1 << bits < size:
        bits += 1
    low_bits = np.uint64(bits // 2)
    low_mask, high_mask = np.uint64((1 << bits // 2) - 1), np.uint64((1 << bits - bits // 2) - 1)
    work, origin, left = values.astype(np.uint64), np.arange(len(values)), len(values)
    while left:
        for step in range(0, _ROUNDS, 2):
            first, second = np.uint64(derive(key, step)), np.uint64(derive(key, step + 1))
            for i in range(left):
                low = work[i] & low_mask
                high = (work[i] >> low_bits) ^ (scramble(low + first) & high_mask)
                work[i] = (high << low_bits) | (low ^ (scramble(high + second) & low_mask))
        outside = 0
        for i in range(left):
            image = np.int64(work[i])
            values[origin[i]] = image
            work[outside], origin[outside] = work[i], origin[i]
            outside += 1 if image >= size else 0
        left = outside


@kernel
def _in_epoch(
    clock: np.ndarray,
    firsts: np.ndarray,
    ends: np.ndarray,
    id_step: int,
    key: int,
    shuffle: bool,
    picks: np.ndarray,
) -> int:
    """Turn places in an epoch into anchors. Those still held come first; returns their count."""
    for i, pick in enumerate(picks):
        picks[i] = pick if pick < ends[-1] else pick % ends[-1]
    if shuffle:
        permute(key, ends[-1], picks)
    held = 0
    for pick in picks:
        run = np.searchsorted(ends, pick, side="right") if len(ends) > 1 else 0
        row = firsts[run] + (pick - (ends[run - 1] if run else 0)) * id_step
        stream = row % len(clock) if len(clock) > 1 else 0
        picks[held] = row
        held += clock[stream, TAIL] * len(clock) <= row < clock[stream, HEAD] * len(clock)
    return held


def in_epoch(timeline: Timeline, request: Request) -> np.ndarray:
    """The anchors of a request's part of its epoch, less those that are overwritten by now."""
    key, _, anchors, window, order, start, stride = request
    assert order is not None
    step = timeline.streams * (1 if order.overlap else window)
    ids = np.arange(start, start + anchors * stride, stride)
    return ids[: _in_epoch(timeline.clock, order.firsts, order.ends, step, key, order.shuffle, ids)]


@kernel
def by_age(clock: np.ndarray, ranks: np.ndarray, ids: np.ndarray) -> bool:
    """Fill ``ids`` with the rows of these ranks. False if one is out of range."""
    total, held = count_held(clock), clock[:, HEAD] - clock[:, TAIL]
    # Counted from the newest, the rows come in bands of ages that the same streams reach.
    streams = np.argsort(held, kind="mergesort")
    depths = held[streams]
    ends = np.cumsum(depths) + depths * np.arange(len(clock) - 1, -1, -1)
    for i, rank in enumerate(ranks):
        if not -total <= rank < total:
            return False
        age = -1 - rank if rank < 0 else total - 1 - rank
        if len(clock) == 1:
            ids[i] = clock[0, HEAD] - 1 - age
            continue
        band = np.searchsorted(ends, age, side="right")
        age, turn = divmod(age - (ends[band - 1] if band else 0), len(clock) - band)
        stream, age = streams[len(clock) - 1 - turn], age + (depths[band - 1] if band else 0)
        ids[i] = (clock[stream, HEAD] - 1 - age) * len(clock) + stream
    return True
