"""Picking rows with no state: uniformly, by age, or by their places in an epoch."""

import numpy as np

from rbpipe.kernels.compiling import inlined, kernel
from rbpipe.kernels.random import derive, permute, random_fraction
from rbpipe.kernels.ring import HEAD, TAIL, count_held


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
def in_epoch(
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


@kernel
def by_age(clock: np.ndarray, ranks: np.ndarray, ids: np.ndarray) -> None:
    """Fill ``ids`` with the rows of these ranks."""
    total, held = count_held(clock), clock[:, HEAD] - clock[:, TAIL]
    # Counted from the newest, the rows come in bands of ages that the same streams reach.
    streams = np.argsort(held, kind="mergesort")
    depths = held[streams]
    ends = np.cumsum(depths) + depths * np.arange(len(clock) - 1, -1, -1)
    for i, rank in enumerate(ranks):
        age = total - 1 - rank
        if len(clock) == 1:
            ids[i] = clock[0, HEAD] - 1 - age
            continue
        band = np.searchsorted(ends, age, side="right")
        age, turn = divmod(age - (ends[band - 1] if band else 0), len(clock) - band)
        stream, age = streams[len(clock) - 1 - turn], age + (depths[band - 1] if band else 0)
        ids[i] = (clock[stream, HEAD] - 1 - age) * len(clock) + stream


@kernel
def mark_batches(tokens: np.ndarray, size: int, budget: int, opens: np.ndarray) -> None:
    """Mark the rows that open a batch of at most ``size`` rows and ``budget`` tokens."""
    rows = total = 0
    for i, own in enumerate(tokens):
        if not i or rows == size or total + own > budget:
            opens[i], rows, total = True, 0, 0
        rows, total = rows + 1, total + own
