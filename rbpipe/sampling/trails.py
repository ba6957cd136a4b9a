"""Following the paths of taps from a batch's rows to the rows that its fields read."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rbpipe.sampling import windows
from rbpipe.sampling.dice import Dice
from rbpipe.sampling.plans import Plan
from rbpipe.sampling.rows import Rows, held_ids
from rbpipe.sampling.taps import Frame, RowFunction, Shift, Tap
from rbpipe.timeline import Timeline

_NO_LIMIT = np.zeros(0, np.int64)


def _name(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    return f"{type(owner).__name__}.{function.__name__}" if owner else repr(function)


class Trails:
    """A *trail* has a line for each distinct path, with the cell that it leads to from each row.

    Shifts that set out from one place in one direction go on from one another.
    """

    def __init__(self, timeline: Timeline, taps: Iterable[Tap]) -> None:
        self._timeline = timeline
        frames = [frame for tap in taps for frame in tap.frames]
        paths = dict.fromkeys(f.path[:end] for f in frames for end in range(len(f.path) + 1))
        self._onward: dict[Any, list[Any]] = {path: [] for path in (*paths, ())}
        for path in filter(None, paths):
            self._onward[path[:-1]].append(path[-1])
        self.lines: dict[Any, int] = {}
        self._hops: list[tuple[int, int, bool]] = []
        self._origins: list[int] = []  # for each line, that of the latest pick on its path
        self._legs: list[tuple[Any, int, int]] = []  # a path that ends in a pick, and its lines
        self._picks: list[Any] = [()]
        for path in self._picks:  # grows meanwhile
            first = len(self._hops)
            self._add(path, (0, 0, False), first)
            self._legs.append((path, first, len(self._hops)))
        self._hop_table = np.array(self._hops, np.int64)
        self._computed: list[Any] = list(
            dict.fromkeys(frame for frame in frames if callable(frame.source))
        )
        self.is_needed = len(self._hops) > 1 or any(type(f.source) is not tuple for f in frames)
        # A trail is good only for the same paths through a table of the same size.
        self.paths = (timeline.cells, len(self._computed), *self._hop_table.ravel().tolist())
        self.is_random = len(self._legs) > 1 or bool(self._computed)

    def _add(self, path: Any, hop: tuple[int, int, bool], origin: int) -> int:
        line = self.lines[path] = len(self._hops)
        self._hops.append(hop)
        self._origins.append(origin)
        self._picks += [(*path, pick) for pick in self._onward[path] if callable(pick)]
        shifts = [each for each in self._onward[path] if isinstance(each, Shift)]
        latest: dict[tuple[bool, bool], tuple[int, int]] = {}
        for shift in sorted(shifts, key=lambda shift: abs(shift.steps)):
            direction = shift.steps > 0, shift.zero
            parent, gone = latest.get(direction, (line, 0))
            added = self._add((*path, shift), (parent, shift.steps - gone, shift.zero), origin)
            latest[direction] = added, shift.steps
        return line

    def follow(self, plan: Plan, rows: Rows, dice: Dice) -> Plan:
        """The plan with its trail, which later writes cannot change."""
        timeline, ids = self._timeline, plan.ids
        trail = np.empty((2, len(self._hops), len(ids)), np.int64)
        fixed = timeline.edges, timeline.clock
        reach = _NO_LIMIT if plan.reach is None else plan.reach
        windows.follow(*fixed, ids, reach, self._hop_table, 0, self._legs[0][2], trail)
        if not self.is_random:
            return Plan(ids, plan.steps, plan.weights, trail, self.paths)
        starts = {0: ids}

        def call(function: RowFunction, path: Any) -> np.ndarray:
            line = self.lines[path]
            at = starts[self._origins[line]] + trail[1, line] * timeline.streams
            values = np.array(function(rows, at, dice.for_view(function)))
            if values.shape[:1] != at.shape:
                raise ValueError(
                    f"{_name(function)} returned shape {list(values.shape)} for {len(at)} rows. "
                    "It must give one value for each."
                )
            return values

        for path, first, stop in self._legs[1:]:
            starts[first] = held_ids(timeline, call(path[-1], path[:-1]), _name(path[-1]))
            windows.follow(*fixed, starts[first], _NO_LIMIT, self._hop_table, first, stop, trail)
        computed = [call(source, path) for source, path in self._computed]
        for values, frame in zip(computed, self._computed, strict=True):
            values[trail[0, self.lines[frame.path]] < 0] = 0
        picked = np.concatenate(list(starts.values()))
        return Plan(ids, plan.steps, plan.weights, trail, self.paths, picked, computed)

    def values(self, plan: Plan, frames: Sequence[Frame]) -> np.ndarray:
        """A new array of what is not stored: ``[rows, ...]``, or ``[rows, frames, ...]``."""
        assert plan.trail is not None
        each = [
            plan.computed[self._computed.index(frame)]
            if callable(frame.source) and plan.computed
            else plan.trail[1, self.lines[frame.path]]
            for frame in frames
        ]
        return each[0].copy() if len(each) == 1 else np.stack(each, axis=1)
