"""The order by weight: priorities, and which rows can start a slice."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rbpipe.kernels import priorities as kernels
from rbpipe.kernels.compiling import bound
from rbpipe.kernels.priorities import ALPHA, EPS, FAN, SETTINGS, WINDOW, Nodes, Slicing
from rbpipe.storage.arena import Directory
from rbpipe.storage.timeline import Timeline

_IDS = np.zeros(0, np.int64)


class Weighing(NamedTuple):
    """Which rows may be anchors, and what each weighs."""

    eps: float | None  # None without priorities: all anchors weigh the same
    padded: bool  # whether a run that is shorter than a slice has an anchor too
    crossing: bool  # whether a run goes on over an episode's end
    skip_last: int
    max_fraction: float | None  # a slice's priority mixes its steps' maximum and mean by this
    slices: bool


class Tree:
    """Reads and changes the tree of ``kernels/priorities.py``. The caller holds the lock."""

    def __init__(self, directory: Directory, timeline: Timeline, weighing: Weighing) -> None:
        eps, padded, crossing, skip_last, fraction, slices = weighing
        self._timeline, self._mixes = timeline, fraction is not None
        self.has_priorities = eps is not None
        slots, starts = timeline.streams * timeline.length, [0]
        size = slots
        while size > 1 or len(starts) == 1:
            size = -(-size // FAN)
            starts.append(starts[-1] + size * FAN)
        is_new, self._root = "tree" not in directory.arrays, starts[-1]
        mass, high = directory.array("tree", (2, self._root + FAN), np.float64)
        low = directory.array("tree_low", (self._root + FAN - starts[1],), np.float64)
        barred = directory.array("tree_barred", (slots,), np.uint8)
        self._settings = directory.array("tree_settings", (SETTINGS,), np.float64)
        self._admitted = directory.array("tree_admitted", (timeline.streams,), np.int64)
        self._nodes = Nodes(mass, high, low, barred, np.array(starts, np.int64), self._settings)
        self._state = self._nodes, timeline.ring
        self._slicing = None
        if slices or skip_last:
            mix = -1.0 if fraction is None else fraction
            self._slicing = Slicing(padded, crossing, skip_last, mix)
        self.by_slot = high[:slots]  # the priorities, to be read and not kept
        if is_new:
            low[:] = np.inf
            self._settings[[EPS, WINDOW]] = eps or 0.0, 1

    @property
    def mass(self) -> float:
        return self._nodes.mass.item(self._root)

    @property
    def least_mass(self) -> float:
        return self._nodes.low.item(-FAN)

    @property
    def highest_priority(self) -> float:
        return self._nodes.high.item(self._root)

    @property
    def spread(self) -> float:
        """How many times likelier the highest priority is than the least likely anchor."""
        settings = self._settings
        return float((self.highest_priority + settings[EPS]) ** settings[ALPHA] / self.least_mass)

    def is_tuned(self, alpha: float, window: int) -> bool:
        return self._settings.item(ALPHA) == alpha and self._settings.item(WINDOW) == window

    def tune(self, alpha: float, window: int) -> None:
        self._settings[[ALPHA, WINDOW]] = alpha, window
        if len(self._timeline):
            self.rebuild()

    @functools.cached_property
    def admit(self) -> Callable[[np.ndarray], bool]:
        """Takes the streams that have new rows, as a contiguous array of int64."""
        return bound(kernels.admit, (*self._state, self._slicing, self._admitted), _IDS)

    @functools.cached_property
    def draw(self) -> Callable[[int, int, float, np.ndarray, np.ndarray], bool]:
        """Takes a key, a position, beta, and new arrays for the ids and their float32 weights."""
        return bound(kernels.draw, self._state, 0, 0, 0.0, _IDS, _IDS.astype(np.float32))

    @functools.cached_property
    def _update(self) -> Callable[[np.ndarray, np.ndarray], None]:
        return bound(kernels.update, self._state, _IDS, _IDS.astype(np.float64))

    def update(self, ids: np.ndarray, priorities: np.ndarray) -> None:
        """Set the priorities of those rows that are still held. For a repeat, the last wins."""
        ids = ids.astype(np.int64)
        self._update(ids, priorities.astype(np.float64))
        if self._mixes:
            self.weigh_around(ids)

    def rebuild(self) -> None:
        kernels.weigh_all(*self._state, self._slicing)
        self.admit(np.arange(self._timeline.streams))

    def bar(self, slots: np.ndarray, is_open: np.ndarray) -> None:
        """Of these slots, let only those be drawn that still hold a row, and that are open."""
        kernels.bar(*self._state, self._slicing, slots, is_open)

    def weigh_around(self, ids: np.ndarray) -> None:
        if self._slicing is not None:
            kernels.weigh_around(*self._state, self._slicing, ids)

    def priorities(self, ids: np.ndarray) -> np.ndarray:
        return self.by_slot[self._timeline.slots_of(ids)]
