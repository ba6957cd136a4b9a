"""A tree over the slots, to draw rows by priority and to find those that can start a slice.

A leaf's *mass* is ``(priority + eps) ** alpha`` if its row may be an anchor, and otherwise 0. Each
node has eight children, one cache line, and is always recomputed from them, so no error builds up.
"""

from typing import NamedTuple

import numpy as np

from rbpipe.kernels.compiling import address_of, inlined, kernel, long_kernel, prefetch
from rbpipe.kernels.random import derive, random_fraction
from rbpipe.kernels.ring import HEAD, TAIL, Ring, id_in_slot

FAN = 8
ALPHA, EPS, WINDOW = range(SETTINGS := 3)  # what the masses were computed with
_NO_ANCHOR, _CLOSED = 1, 2  # why a row has no mass: it begins no slice, or a rule bars it
LARGEST_PRIORITY = float(np.finfo(np.float32).max)


class Nodes(NamedTuple):
    mass: np.ndarray  # sums. The leaves come first, and then each level
    high: np.ndarray  # the priorities, and their maxima
    low: np.ndarray  # the least positive masses, above the leaves only
    barred: np.ndarray  # for each leaf
    levels: np.ndarray  # where each begins
    settings: np.ndarray


class Slicing(NamedTuple):
    """Which rows may be anchors. Kernels take None if all may."""

    padded: bool  # whether a run that is shorter than a slice has an anchor too
    crossing: bool  # whether a run goes on over an episode's end
    skip_last: int
    max_fraction: float  # a slice's priority mixes its steps' maximum and mean by this, if not < 0


@inlined
def _refresh(nodes: Nodes, level: int, node: int) -> None:
    mass, high, low, _, levels, _ = nodes
    child, at, leaves = levels[level - 1] + node * FAN, levels[level] + node, levels[1]
    total, highest, least = 0.0, 0.0, np.inf
    for c in range(FAN):
        i = np.uint64(child + c)
        total += mass[i]
        highest = high[i] if high[i] > highest else highest
        below = (mass[i] if mass[i] > 0 else np.inf) if level == 1 else low[i - np.uint64(leaves)]
        least = below if below < least else least
    mass[at], high[at], low[at - leaves] = total, highest, least


@kernel
def _refresh_rows(nodes: Nodes, length: int, stream: int, start: int, stop: int) -> None:
    """Recompute the nodes above positions ``start`` to ``stop`` of a stream."""
    while start < stop:
        first = stream * length + start % length
        count = min(stop - start, length - start % length)
        last = first + count - 1
        for level in range(1, len(nodes.levels)):
            first, last = first // FAN, last // FAN
            for node in range(first, last + 1):
                _refresh(nodes, level, node)
        start += count


@kernel
def _mix_windows(
    priorities: np.ndarray, window: int, fraction: float, head: int, start: int, mixed: np.ndarray
) -> None:
    """The priority of each whole window from ``start`` on. ``priorities`` is one stream's ring.

    A window is the end of one block of positions and the start of the next. So it takes constant
    time, and its sum is rounded in the same way whichever other windows are computed with it.
    """
    length, stop = len(priorities), start + len(mixed)
    sums, highs = np.zeros(window), np.zeros(window)
    for edge in range((start // window + 1) * window, stop + window, window):
        for k in range(min(window - 1, head - edge)):
            value = priorities[(edge + k) % length]
            sums[k + 1], highs[k + 1] = sums[k] + value, max(highs[k], value)
        total, high = 0.0, 0.0
        for position in range(min(edge, head) - 1, max(edge - window, start) - 1, -1):
            value, beyond = priorities[position % length], position + window - edge
            total, high = total + value, max(high, value)
            if position < stop:
                mean, most = (total + sums[beyond]) / window, max(high, highs[beyond])
                mixed[position - start] = fraction * most + (1 - fraction) * mean


@kernel
def _weigh_slices(
    nodes: Nodes, ring: Ring, slicing: Slicing, stream: int, start: int, stop: int
) -> None:
    """Decide which rows may be anchors, of those whose slices reach ``start`` to ``stop``."""
    (clock, edges, length, cells), settings, fraction = ring, nodes.settings, slicing.max_fraction
    tail, head, window = clock[stream, TAIL], clock[stream, HEAD], int(settings[WINDOW])
    span = window + slicing.skip_last
    start, stop, mixed = max(start - span + 1, tail), min(stop, head), settings
    if fraction >= 0 and start < stop:
        mixed, own = np.empty(stop - start), nodes.high[stream * length : (stream + 1) * length]
        _mix_windows(own, window, fraction, head, start, mixed)
    ahead, total, high, weighed, mass = 0, 0.0, 0.0, -1.0, 0.0
    for position in range(min(stop + span - 1, head) - 1, start - 1, -1):
        is_edge = edges[stream * cells + position % cells] != 0 and not slicing.crossing
        opens, slot = position == tail or is_edge, stream * length + position % length
        priority, ahead = nodes.high[slot], ahead + 1
        total, high = total + priority, max(high, priority)
        if position < stop:
            if fraction >= 0:
                of_short_run = fraction * high + (1 - fraction) * total / ahead
                priority = mixed[position - start] if ahead >= window else of_short_run
            if priority != weighed:
                weighed, mass = priority, (priority + settings[EPS]) ** settings[ALPHA]
            is_anchor = ahead >= span or (opens and slicing.padded)
            nodes.barred[slot] = nodes.barred[slot] & _CLOSED | _NO_ANCHOR * (not is_anchor)
            nodes.mass[slot] = 0.0 if nodes.barred[slot] else mass
        if opens:
            ahead, total, high = 0, 0.0, 0.0
    _refresh_rows(nodes, length, stream, start, stop)


@kernel
def _weigh(
    nodes: Nodes, ring: Ring, slicing: Slicing | None, stream: int, start: int, stop: int
) -> None:
    """Set the masses that depend on these held positions of a stream."""
    if slicing is not None:
        _weigh_slices(nodes, ring, slicing, stream, start, stop)
        return
    weighed, mass = -1.0, 0.0
    for position in range(start, stop):
        slot = stream * ring.length + position % ring.length
        if nodes.high[slot] != weighed:
            weighed = nodes.high[slot]
            mass = (weighed + nodes.settings[EPS]) ** nodes.settings[ALPHA]
        nodes.mass[slot] = 0.0 if nodes.barred[slot] else mass
    _refresh_rows(nodes, ring.length, stream, start, stop)


@kernel
def admit(
    nodes: Nodes, ring: Ring, slicing: Slicing | None, admitted: np.ndarray, streams: np.ndarray
) -> bool:
    """Give the rows written since the last call the largest priority among the others."""
    clock, length, high, root, evicted = ring.clock, ring.length, nodes.high, nodes.levels[-1], 0.0
    for stream in streams:
        admitted[stream] = max(admitted[stream], clock[stream, TAIL])
        for position in range(admitted[stream], clock[stream, HEAD]):
            slot = stream * length + position % length
            evicted, high[slot] = max(evicted, high[slot]), 0.0
    if evicted >= high[root] > 0:
        for stream in streams:
            _refresh_rows(nodes, length, stream, admitted[stream], clock[stream, HEAD])
    priority = high[root] or 1.0
    for stream in streams:
        tail, head = clock[stream, TAIL], clock[stream, HEAD]
        for position in range(admitted[stream], head):
            high[stream * length + position % length] = priority
        _weigh(nodes, ring, slicing, stream, admitted[stream], head)
        if slicing is not None and slicing.padded:
            _weigh(nodes, ring, slicing, stream, tail, tail + 1)
        admitted[stream] = head
    return True


@long_kernel
def weigh_all(nodes: Nodes, ring: Ring, slicing: Slicing | None) -> None:
    for stream in range(len(ring.clock)):
        tail, head = ring.clock[stream, TAIL], ring.clock[stream, HEAD]
        for position in range(head, tail + ring.length):
            slot = stream * ring.length + position % ring.length
            if nodes.mass[slot] or nodes.high[slot]:  # leaves the pages of an empty ring alone
                nodes.mass[slot] = nodes.high[slot] = 0.0
        _refresh_rows(nodes, ring.length, stream, head, tail + ring.length)
        _weigh(nodes, ring, slicing, stream, tail, head)


@kernel
def weigh_around(nodes: Nodes, ring: Ring, slicing: Slicing, ids: np.ndarray) -> None:
    """Weigh the slices that include these rows or the ones after them."""
    streams, first = len(ring.clock), 0
    for i, row in enumerate(ids):
        if i + 1 == len(ids) or ids[i + 1] != row + streams:  # the end of a run of steps
            start, stop = ids[first] // streams, row // streams + 2
            _weigh_slices(nodes, ring, slicing, row % streams, start, stop)
            first = i + 1


@kernel
def bar(
    nodes: Nodes, ring: Ring, slicing: Slicing | None, slots: np.ndarray, is_open: np.ndarray
) -> None:
    """Of these slots, let only those be drawn that still hold a row, and that are open."""
    for slot in slots:
        row, (stream, offset) = id_in_slot(ring.clock, ring.length, slot), divmod(slot, ring.length)
        if row < 0:
            nodes.mass[slot] = nodes.high[slot] = nodes.barred[slot] = 0
            _refresh_rows(nodes, ring.length, stream, offset, offset + 1)
        elif nodes.barred[slot] or not is_open[slot]:
            nodes.barred[slot], position = 0 if is_open[slot] else _CLOSED, row // len(ring.clock)
            _weigh(nodes, ring, slicing, stream, position, position + 1)


@kernel
def first_invalid(priorities: np.ndarray) -> int:
    for i, priority in enumerate(priorities):
        if not 0 <= priority <= LARGEST_PRIORITY:
            return i
    return -1


@kernel
def update(nodes: Nodes, ring: Ring, ids: np.ndarray, priorities: np.ndarray) -> None:
    (mass, high, low, barred, levels, settings), clock = nodes, ring.clock
    if len(priorities) != len(ids):
        raise IndexError("Each row needs a priority.")
    touched, count = np.empty(len(ids), np.int64), 0
    for i, row in enumerate(ids):
        position, stream = divmod(row, len(clock)) if len(clock) > 1 else (row, 0)
        touched[i] = -1
        if clock[stream, TAIL] <= position < clock[stream, HEAD]:
            touched[i] = slot = stream * ring.length + position % ring.length
            prefetch(address_of(mass) + 8 * slot)
            prefetch(address_of(high) + 8 * slot)
            prefetch(address_of(barred) + slot)
            prefetch(address_of(high) + 8 * (levels[1] + slot // FAN))
            prefetch(address_of(low) + 8 * (slot // FAN))
    for i, slot in enumerate(touched):
        if slot >= 0:
            high[slot] = priorities[i]
            if not barred[slot]:
                mass[slot] = (priorities[i] + settings[EPS]) ** settings[ALPHA]
            touched[count] = slot
            count += 1
    for level in range(1, len(levels)):
        size = (levels[level] - levels[level - 1]) // FAN
        for i in range(min(size, count)):
            touched[i] //= FAN
            _refresh(nodes, level, i if size <= count else touched[i])


@kernel
def draw(
    nodes: Nodes,
    ring: Ring,
    key: int,
    position: int,
    beta: float,
    picks: np.ndarray,
    weights: np.ndarray,
) -> bool:
    """Row ids by mass, with their importance in ``weights``. False if no row has any mass."""
    mass, levels, key = nodes.mass, nodes.levels, derive(key, position)
    if not mass[levels[-1]] > 0:
        return False
    targets, before = np.empty(len(picks)), np.empty(FAN)
    before[0] = 0
    for i in range(len(picks)):
        picks[i], targets[i] = 0, random_fraction(key, i) * mass[levels[-1]]
    # All draws descend together, so each one's next line arrives while the others work.
    for level in range(len(levels) - 2, -1, -1):
        for i in range(len(picks)):
            first, target = levels[level] + picks[i] * FAN, targets[i]
            running, child = 0.0, 0
            for c in range(FAN - 1):
                running += mass[np.uint64(first + c)]
                child += running <= target
                before[c + 1] = running
            # Rounding can point past the last child with mass.
            while mass[np.uint64(first + child)] == 0:
                child -= 1
            picks[i], targets[i] = picks[i] * FAN + child, target - before[np.uint64(child)]
            if level:
                prefetch(address_of(mass) + 8 * (levels[level - 1] + picks[i] * FAN))
    for i in range(len(picks)):
        weights[i] = (nodes.low[-FAN] / mass[picks[i]]) ** beta if beta else 1.0
        picks[i] = id_in_slot(ring.clock, ring.length, picks[i])
    return True
