"""The order by weight: a tree over the slots, for priorities and for the rows that start a slice.

A leaf's *mass* is ``(priority + eps) ** alpha`` if its row may be an anchor, and otherwise 0. Each
node has eight children, one cache line, and is always recomputed from them, so no error builds up.
``nodes[MASS]`` holds sums, ``nodes[HIGH]`` the priorities and their maxima, and ``low`` the least
positive masses above the leaves.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rbpipe.native import (
    address_of,
    compiled,
    derive,
    inlined,
    kernel,
    long_kernel,
    prefetch,
    random_fraction,
)
from rbpipe.storage.arena import Directory
from rbpipe.timeline import HEAD, TAIL, Timeline, id_in_slot

FAN = 8
MASS, HIGH = range(2)
# The settings that the masses were computed with. MIX is negative to weigh by first steps.
ALPHA, EPS, WINDOW, PADDED, CROSSING, SKIP, MIX, BARS = range(_SETTINGS := 8)
# Bits of `legal`. A row has mass if it can begin a slice, and its buffer's terms do not bar it.
_ANCHOR, _BARRED = 1, 2
LARGEST_PRIORITY = float(np.finfo(np.float32).max)


class Weighing(NamedTuple):
    """Which rows may be anchors, and what each weighs."""

    eps: float | None  # None without priorities: all anchors weigh the same
    padded: bool  # whether a run that is shorter than a slice has an anchor too
    crossing: bool  # whether a run goes on over an episode's end
    skip_last: int
    max_fraction: float | None  # a slice's priority mixes its steps' maximum and mean by this


@inlined
def _refresh(nodes: Any, low: Any, levels: Any, level: int, node: int) -> None:
    child, at = levels[level - 1] + node * FAN, levels[level] + node
    total, highest, least = 0.0, 0.0, np.inf
    leaves = levels[1]
    for c in range(FAN):
        i = np.uint64(child + c)
        mass = nodes[MASS, i]
        total += mass
        highest = nodes[HIGH, i] if nodes[HIGH, i] > highest else highest
        below = (mass if mass > 0 else np.inf) if level == 1 else low[i - np.uint64(leaves)]
        least = below if below < least else least
    nodes[MASS, at], nodes[HIGH, at], low[at - leaves] = total, highest, least


@kernel
def _refresh_rows(
    nodes: Any, low: Any, levels: Any, length: int, stream: int, start: int, stop: int
) -> None:
    """Recompute the nodes above positions ``start`` to ``stop`` of a stream."""
    while start < stop:
        first = stream * length + start % length
        count = min(stop - start, length - start % length)
        last = first + count - 1
        for level in range(1, len(levels)):
            first, last = first // FAN, last // FAN
            for node in range(first, last + 1):
                _refresh(nodes, low, levels, level, node)
        start += count


@kernel
def _mix_windows(
    priorities: Any, window: int, fraction: float, head: int, start: int, mixed: Any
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
def _weigh(
    nodes: Any,
    low: Any,
    legal: Any,
    levels: Any,
    settings: Any,
    edges: Any,
    clock: Any,
    length: int,
    stream: int,
    start: int,
    stop: int,
) -> None:
    """Decide which rows from ``start`` to ``stop`` may be anchors, and set their masses."""
    cells, window, fraction = len(edges) // len(clock), int(settings[WINDOW]), settings[MIX]
    tail, head, span = clock[stream, TAIL], clock[stream, HEAD], window + int(settings[SKIP])
    start, stop, mixed = max(start, tail), min(stop, head), settings
    if fraction >= 0 and start < stop:
        mixed, own = np.empty(stop - start), nodes[HIGH, stream * length : (stream + 1) * length]
        _mix_windows(own, window, fraction, head, start, mixed)
    ahead, total, high, weighed, mass = 0, 0.0, 0.0, -1.0, 0.0
    for position in range(min(stop + span - 1, head) - 1, start - 1, -1):
        is_edge = edges[stream * cells + position % cells] != 0 and not settings[CROSSING]
        opens, slot = position == tail or is_edge, stream * length + position % length
        priority, ahead = nodes[HIGH, slot], ahead + 1
        total, high = total + priority, max(high, priority)
        if position < stop:
            if fraction >= 0:
                of_short_run = fraction * high + (1 - fraction) * total / ahead
                priority = mixed[position - start] if ahead >= window else of_short_run
            if priority != weighed:
                weighed, mass = priority, (priority + settings[EPS]) ** settings[ALPHA]
            is_anchor = ahead >= span or (opens and settings[PADDED] > 0)
            legal[slot] = legal[slot] & _BARRED | is_anchor
            nodes[MASS, slot] = mass if legal[slot] == _ANCHOR else 0.0
        if opens:
            ahead, total, high = 0, 0.0, 0.0
    _refresh_rows(nodes, low, levels, length, stream, start, stop)


@kernel
def _admit(
    nodes: Any,
    low: Any,
    legal: Any,
    levels: Any,
    settings: Any,
    edges: Any,
    clock: Any,
    length: int,
    admitted: Any,
    streams: Any,
) -> None:
    """Give the rows written since the last call the largest priority among the others."""
    root, evicted = levels[-1], 0.0
    for stream in streams:
        for position in range(max(admitted[stream], clock[stream, TAIL]), clock[stream, HEAD]):
            slot = stream * length + position % length
            evicted, nodes[HIGH, slot] = max(evicted, nodes[HIGH, slot]), 0.0
    if evicted >= nodes[HIGH, root] > 0:
        for stream in streams:
            start = max(admitted[stream], clock[stream, TAIL])
            _refresh_rows(nodes, low, levels, length, stream, start, clock[stream, HEAD])
    priority = nodes[HIGH, root] or 1.0
    tree = (nodes, low, legal, levels, settings, edges, clock, length)
    for stream in streams:
        tail, head = clock[stream, TAIL], clock[stream, HEAD]
        start = max(admitted[stream], tail)
        for position in range(start, head):
            nodes[HIGH, stream * length + position % length] = priority
        _weigh(*tree, stream, start - int(settings[WINDOW] + settings[SKIP]) + 1, head)
        if settings[PADDED]:
            _weigh(*tree, stream, tail, tail + 1)
        admitted[stream] = head


@long_kernel
def _weigh_all(
    nodes: Any,
    low: Any,
    legal: Any,
    levels: Any,
    settings: Any,
    edges: Any,
    clock: Any,
    length: int,
) -> None:
    for stream in range(len(clock)):
        tail, head = clock[stream, TAIL], clock[stream, HEAD]
        for position in range(head, tail + length):
            slot = stream * length + position % length
            if nodes[MASS, slot] or nodes[HIGH, slot]:  # leaves the pages of an empty ring alone
                nodes[MASS, slot] = nodes[HIGH, slot] = 0.0
        _refresh_rows(nodes, low, levels, length, stream, head, tail + length)
        _weigh(nodes, low, legal, levels, settings, edges, clock, length, stream, tail, head)


@kernel
def _weigh_around(
    nodes: Any,
    low: Any,
    legal: Any,
    levels: Any,
    settings: Any,
    edges: Any,
    clock: Any,
    length: int,
    ids: Any,
) -> None:
    """Weigh the windows that include these rows or the ones after them."""
    tree = (nodes, low, legal, levels, settings, edges, clock, length)
    span, streams, first = int(settings[WINDOW] + settings[SKIP]), len(clock), 0
    for i, row in enumerate(ids):
        if i + 1 == len(ids) or ids[i + 1] != row + streams:  # the end of a run of steps
            start = ids[first] // streams - span + 1
            _weigh(*tree, row % streams, start, row // streams + 2)
            first = i + 1


@kernel
def _bar(
    nodes: Any,
    low: Any,
    legal: Any,
    levels: Any,
    settings: Any,
    edges: Any,
    clock: Any,
    length: int,
    slots: Any,
    is_open: Any,
) -> None:
    tree, settings[BARS] = (nodes, low, legal, levels, settings, edges, clock, length), True
    for slot in slots:
        row, stream = id_in_slot(clock, length, slot), slot // length
        if row >= 0 and is_open[slot] and legal[slot] == _ANCHOR and not settings[PADDED]:
            continue
        legal[slot] = 0 if is_open[slot] or row < 0 else _BARRED
        if row >= 0:
            _weigh(*tree, stream, row // len(clock), row // len(clock) + 1)
        else:
            nodes[MASS, slot] = nodes[HIGH, slot] = 0.0
            _refresh_rows(nodes, low, levels, length, stream, slot % length, slot % length + 1)


@kernel
def first_invalid(priorities: np.ndarray) -> int:
    for i, priority in enumerate(priorities):
        if not 0 <= priority <= LARGEST_PRIORITY:
            return i
    return -1


@kernel
def _update(
    nodes: Any,
    low: Any,
    legal: Any,
    levels: Any,
    settings: Any,
    clock: Any,
    length: int,
    ids: Any,
    priorities: Any,
) -> None:
    touched, count = np.empty(len(ids), np.int64), 0
    for i, row in enumerate(ids):
        position, stream = divmod(row, len(clock)) if len(clock) > 1 else (row, 0)
        touched[i] = -1
        if clock[stream, TAIL] <= position < clock[stream, HEAD]:
            touched[i] = stream * length + position % length
            prefetch(address_of(nodes) + 8 * touched[i])
            prefetch(address_of(nodes) + 8 * (touched[i] + nodes.shape[1]))
            prefetch(address_of(nodes) + 8 * (touched[i] // FAN + levels[1] + nodes.shape[1]))
            prefetch(address_of(low) + 8 * (touched[i] // FAN))
    for i, slot in enumerate(touched):
        if slot >= 0:
            nodes[HIGH, slot] = priority = priorities[i]
            if settings[WINDOW] + settings[SKIP] + settings[BARS] == 1 or legal[slot] == _ANCHOR:
                nodes[MASS, slot] = (priority + settings[EPS]) ** settings[ALPHA]
            touched[count] = slot
            count += 1
    for level in range(1, len(levels)):
        size = (levels[level] - levels[level - 1]) // FAN
        if size <= count:
            for node in range(size):
                _refresh(nodes, low, levels, level, node)
        else:
            for i in range(count):
                touched[i] //= FAN
                _refresh(nodes, low, levels, level, touched[i])


@kernel
def _draw(
    nodes: Any,
    low: Any,
    levels: Any,
    clock: Any,
    length: int,
    key: int,
    position: int,
    beta: float,
    picks: Any,
    weights: Any,
) -> bool:
    """Row ids by mass, with their importance in ``weights``. False if no row has any mass."""
    mass, key, before = nodes[MASS], derive(key, position), np.zeros(FAN)
    if not mass[levels[-1]] > 0:
        return False
    picks[:] = 0
    targets = np.empty(len(picks))
    for i in range(len(picks)):
        targets[i] = random_fraction(key, i) * mass[levels[-1]]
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
    for i, slot in enumerate(picks):
        weights[i] = (low[-FAN] / mass[slot]) ** beta if beta else 1.0
        picks[i] = id_in_slot(clock, length, slot)
    return True


class Tree:
    """Reads and changes the tree. The caller holds the arena's lock."""

    def __init__(self, directory: Directory, timeline: Timeline, weighing: Weighing) -> None:
        eps, padded, crossing, skip_last, fraction = weighing
        self._timeline, self._mixes = timeline, fraction is not None
        self.has_priorities, self.skips_rows = eps is not None, skip_last > 0
        slots, starts = timeline.streams * timeline.length, [0]
        size = slots
        while size > 1 or len(starts) == 1:
            size = -(-size // FAN)
            starts.append(starts[-1] + size * FAN)
        self._levels, fresh = np.array(starts, np.int64), "tree" not in directory.arrays
        self._nodes = directory.array("tree", (2, starts[-1] + FAN), np.float64)
        self._low = directory.array("tree_low", (starts[-1] + FAN - starts[1],), np.float64)
        self._settings = directory.array("tree_settings", (_SETTINGS,), np.float64)
        self._admitted = directory.array("tree_admitted", (timeline.streams,), np.int64)
        legal = directory.array("tree_legal", (slots,), np.uint8)
        self._state = (self._nodes, self._low, legal, self._levels, self._settings)
        self._rows = (timeline.edges, timeline.clock, timeline.length)
        self._admitting: Callable[[np.ndarray], None] | None = None
        self._for_draws = (self._nodes, self._low, self._levels, *self._rows[1:])
        if fresh:
            self._low[:] = np.inf
            mix = -1 if fraction is None else fraction
            self._settings[:] = 0, eps or 0.0, 1, padded, crossing, skip_last, mix, False

    @property
    def mass(self) -> float:
        return float(self._nodes[MASS, self._levels[-1]])

    @property
    def least_mass(self) -> float:
        return float(self._low.item(-FAN))

    @property
    def highest_priority(self) -> float:
        return float(self._nodes[HIGH, self._levels[-1]])

    @property
    def spread(self) -> float:
        """How many times likelier the highest priority is than the least likely anchor."""
        settings = self._settings
        return float((self.highest_priority + settings[EPS]) ** settings[ALPHA] / self.least_mass)

    def is_tuned(self, alpha: float, window: int) -> bool:
        return bool(self._settings.item(ALPHA) == alpha and self._settings.item(WINDOW) == window)

    def tune(self, alpha: float, window: int) -> None:
        self._settings[[ALPHA, WINDOW]] = alpha, window
        if len(self._timeline):
            self.rebuild()

    def admit(self, streams: np.ndarray) -> None:
        """``streams`` is always a plain array of int64."""
        if self._admitting is None:
            fixed = *self._state, *self._rows, self._admitted
            self._admitting = functools.partial(compiled(_admit, (*fixed, streams)), *fixed)
        self._admitting(streams)

    def rebuild(self) -> None:
        _weigh_all(*self._state, *self._rows)
        self.admit(np.arange(self._timeline.streams))

    def bar(self, slots: np.ndarray, is_open: np.ndarray) -> None:
        """Of these slots, let only those be drawn that still hold a row, and that are open."""
        _bar(*self._state, *self._rows, slots, is_open)

    def weigh_around(self, ids: np.ndarray) -> None:
        _weigh_around(*self._state, *self._rows, ids)

    def update(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        """Set the priorities of those rows that are still held. For a repeat, the last wins."""
        ids = ids if ids.flags.writeable else ids.copy()
        _update(*self._state, *self._rows[1:], ids, priorities.astype(np.float64))
        if self._mixes:
            self.weigh_around(ids)

    def priorities(self, ids: np.ndarray) -> np.ndarray:
        return self._nodes[HIGH, self._timeline.slots_of(ids)]

    @property
    def by_slot(self) -> np.ndarray:
        """The priorities, to be read and not kept."""
        return self._nodes[HIGH, : self._timeline.streams * self._timeline.length]

    def draw(self, key: int, position: int, beta: float, ids: Any, weights: Any) -> bool:
        """Fill in row ids and their importance weights. False if no row has any mass."""
        return _draw(*self._for_draws, key, position, beta, ids, weights)
