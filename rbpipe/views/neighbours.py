"""Following the paths of taps from a batch's rows to the rows that its fields read."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rbpipe.kernels import neighbours
from rbpipe.kernels.neighbours import CELLS, DISTANCES, IDS
from rbpipe.kernels.ring import FLOOR
from rbpipe.sampling.plans import Plan
from rbpipe.sampling.rows import Rows, not_held
from rbpipe.storage.table import Table
from rbpipe.storage.timeline import Runs, ranges
from rbpipe.views.taps import (
    Computed,
    Frame,
    OverEpisodes,
    Path,
    Reach,
    Shift,
    Tap,
    every_frame,
    picks_on,
)


class Summary:
    """One process's values of an ``over_episodes`` tap, by cell. It computes them on demand."""

    def __init__(self, table: Table, source: OverEpisodes) -> None:
        self._table, self._timeline, self._source = table, table.timeline, source
        self._edits = -1
        self._values: np.ndarray | None = None
        # The bounds of the episode that a value was made from. They only ever move forwards, so
        # their sum tells them apart.
        self._stamps = np.zeros(0, np.int64)

    def of(self, ids: np.ndarray, rows: Rows) -> np.ndarray:
        table, timeline = self._table, self._timeline
        edits = table.edits((self._source.key, *table.rule.keys))
        if edits != self._edits:
            self._stamps, self._edits = np.zeros(len(timeline.edges), np.int64), edits
        firsts, lasts = table.episodes.bounds(ids, FLOOR)
        cells = timeline.cells_of(ids)
        stale = self._stamps[cells] != firsts + lasts + 1
        if stale.any() or self._values is None:
            lasts, which = np.unique(lasts[stale], return_index=True)
            self._compute(firsts[stale][which], lasts, rows)
        assert self._values is not None
        return self._values[cells]

    def _compute(self, firsts: np.ndarray, lasts: np.ndarray, rows: Rows) -> None:
        timeline, function = self._timeline, self._source.function
        lengths = (lasts - firsts) // timeline.streams + 1
        ids, steps_left = timeline.ids_of(Runs(firsts, lengths)), ranges(lengths - 1, lengths, -1)
        values = np.asarray(function(rows.read(self._source.key, ids), steps_left))
        if values.shape[:1] != ids.shape:
            raise ValueError(
                f"{function!r} returned shape {list(values.shape)} for {len(ids)} rows. It must "
                "give one value for each."
            )
        if self._values is None:
            self._values = np.zeros((len(timeline.edges), *values.shape[1:]), values.dtype)
        cells = timeline.cells_of(ids)
        self._values[cells] = values
        self._stamps[cells] = np.repeat(firsts + lasts + 1, lengths)


class _Leg(NamedTuple):
    """The lines that set out from the rows that one function picks."""

    name: str | None  # of the ids in the function's result
    column: int  # which of the function's lines they are picked for
    first: int
    stop: int


class _Call(NamedTuple):
    """A function is called once for all its lines that lie behind the same number of picks."""

    function: Any  # or the `OverEpisodes` that it stands for
    lines: list[int]
    legs: list[_Leg]


def name_of(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    return f"{type(owner).__name__}.{function.__name__}" if owner else repr(function)


def has_zeros(frame: Frame) -> bool:
    return any(isinstance(hop, Computed) or hop.zero for hop in frame.path)


class Trails:
    """A *trail* has a line for each distinct path, with the cell that it leads to from each row.

    Shifts that set out from one place in one direction go on from one another.
    """

    def __init__(self, table: Table, stored: Sequence[Tap], derived: Sequence[Tap]) -> None:
        """The values of the ``derived`` taps are not stored, and are worked out here."""
        self._timeline = table.timeline
        frames = [frame for tap in (*stored, *derived) for frame in every_frame(tap)]
        paths = dict.fromkeys(f.path[:end] for f in frames for end in range(1, len(f.path) + 1))
        self._onward: dict[Path, list[Any]] = defaultdict(list)
        for path in paths:
            self._onward[path[:-1]].append(path[-1])
        self.lines: dict[Path, int] = {}
        self._hops: list[tuple[int, int, bool]] = []
        self._starts: list[Path] = [()]
        spans = {}
        for path in self._starts:  # grows meanwhile
            parent = self.lines.get(path[:-1], 0)
            spans[path] = self._add(path, (parent, 0, False)), len(self._hops)
        self._hop_table, self._first_stop = np.array(self._hops, np.int64), spans[()][1]
        self._firsts = [first for first, _ in spans.values()]
        self._calls: list[_Call] = []
        self._columns: dict[tuple[Any, int], tuple[int, int]] = {}  # by function and line
        self._plan_calls(frames, spans)
        self._derived = [_Derived(tap, self.lines, self._columns, self._calls) for tap in derived]
        over_episodes = {
            call.function for call in self._calls if type(call.function) is OverEpisodes
        }
        self._summaries = {source: Summary(table, source) for source in over_episodes}
        self.is_random = any(call.function not in over_episodes for call in self._calls)
        self.is_needed = len(self._hops) > 1 or bool(derived)
        # A trail is good only for the same paths through a table of the same size.
        self.paths = (table.timeline.cells, len(derived), *self._hop_table.ravel().tolist())

    def _add(self, path: Path, hop: tuple[int, int, bool]) -> int:
        line = self.lines[path] = len(self._hops)
        self._hops.append(hop)
        self._starts += [(*path, each) for each in self._onward[path] if isinstance(each, Computed)]
        shifts = [each for each in self._onward[path] if isinstance(each, Shift)]
        latest: dict[tuple[bool, bool], tuple[int, int]] = {}
        for shift in sorted(shifts, key=lambda shift: abs(shift.steps)):
            direction = shift.steps > 0, shift.zero
            parent, gone = latest.get(direction, (line, 0))
            added = self._add((*path, shift), (parent, shift.steps - gone, shift.zero))
            latest[direction] = added, shift.steps
        return line

    def _plan_calls(self, frames: list[Frame], spans: dict[Path, tuple[int, int]]) -> None:
        picks: list[Any] = [(path[-1], path[:-1]) for path in spans if path]
        wanted = picks + [f[:2] for f in frames if isinstance(f.source, Computed | OverEpisodes)]
        numbers: dict[tuple[Any, int], int] = {}
        for source, path in sorted(wanted, key=lambda each: picks_on(each[1])):
            function, line = _function(source), self.lines[path]
            number = numbers.setdefault((function, picks_on(path)), len(numbers))
            if number == len(self._calls):
                self._calls.append(_Call(function, [], []))
            if (function, line) not in self._columns:
                self._columns[function, line] = number, len(self._calls[number].lines)
                self._calls[number].lines.append(line)
        for pick, path in picks:
            number, column = self._columns[pick.function, self.lines[path]]
            self._calls[number].legs.append(_Leg(pick.name, column, *spans[*path, pick]))

    def follow(self, plan: Plan, rows: Rows, rng: Any) -> Plan:
        """The plan with its trail and derived values, which later writes cannot change."""
        timeline, ids, picked = self._timeline, plan.ids, None
        trail = np.empty((3, len(self._hops), len(ids)), np.int64)
        fixed = timeline.edges, timeline.clock, self._hop_table, trail
        neighbours.follow(*fixed, ids, 0, self._first_stop)
        results = [self._call(call, fixed, rows, rng) for call in self._calls]
        if len(self._firsts) > 1:
            is_all = len(self._firsts) == len(self._hops)
            picked = (trail[IDS] if is_all else trail[IDS, self._firsts]).ravel()
            if timeline.history:  # such a row lasts as long as the one that it was reached from
                picked = picked[timeline.holds(picked)]
        derived = [each.values(trail, results) for each in self._derived]
        return Plan(ids, plan.steps, plan.weights, trail[CELLS], self.paths, picked, derived)

    def _call(self, call: _Call, fixed: Any, rows: Rows, rng: Any) -> dict[Any, np.ndarray]:
        """The function's arrays by name, each row's lines side by side. Its picks are followed."""
        (function, lines, legs), trail = call, fixed[-1]
        ids = trail[IDS, lines[0]].copy() if len(lines) == 1 else trail[IDS, lines].T.ravel()
        summary = self._summaries.get(function) if self._summaries else None
        found = function(rows, ids, rng) if summary is None else summary.of(ids, rows)
        results = {}
        for name, given in found.items() if isinstance(found, dict) else [(None, found)]:
            values = results[name] = np.asarray(given)
            if values.shape[:1] != ids.shape or values.dtype.kind not in "biufc":
                raise ValueError(
                    f"{name_of(function)} returned {values.dtype}{list(values.shape)} for "
                    f"{len(ids)} rows. It must give numbers, one value for each."
                )
        for name, column, first, stop in legs:
            picks = _named(results, name, function)
            if picks.ndim != 1 or picks.dtype.kind not in "iu":
                raise TypeError(f"{name_of(function)} must return one row id for each row.")
            picks = (picks if len(lines) == 1 else picks[column :: len(lines)]).astype(np.int64)
            if (stray := neighbours.follow(*fixed, picks, first, stop)) >= 0:
                raise not_held(picks[stray], name_of(function))
        return results


def _function(source: Any) -> Any:
    return source.function if type(source) is Computed else source


def _named(results: dict[Any, np.ndarray], name: str | None, function: Any) -> np.ndarray:
    if name not in results:
        wanted = "an array, since its tap names no entry" if name is None else f"an entry {name!r}"
        raise ValueError(f"{name_of(function)} must return {wanted}.")
    return results[name]


class _Derived:
    """A tap whose values come from the trail or from a function."""

    def __init__(
        self, tap: Tap, lines: dict[Path, int], columns: dict[Any, Any], calls: list[_Call]
    ) -> None:
        self._source: Any = tap.frames[0].source
        self._axes, self._has_zeros = tap.axes, any(map(has_zeros, tap.frames))
        self._lines = np.array([lines[frame.path] for frame in tap.frames])
        if isinstance(self._source, Reach):
            hops: list[Any] = [frame.path[-1] for frame in tap.frames]
            self._steps = np.array([hop.steps for hop in hops])
            parents = [lines[frame.path[:-1]] for frame in tap.frames]
            self._parents = np.array(parents) if any(parents) else None
            is_direct = self._source.values is not None and hops[0].steps >= 0
            self._is_direct = is_direct and not (tap.axes or any(parents))
        else:
            places = [columns[_function(self._source), line] for line in self._lines.tolist()]
            self._call, self._columns = places[0][0], np.array([column for _, column in places])
            self._width = len(calls[self._call].lines)
            self._is_direct = self._width == 1 and not (tap.axes or self._has_zeros)

    def values(self, trail: np.ndarray, results: list[Any]) -> np.ndarray:
        """A new array, ``[rows, *axes, ...]``."""
        source, rows = self._source, trail.shape[2]
        if isinstance(source, Reach):
            if self._is_direct:
                return source.values.take(trail[DISTANCES, self._lines.item(0)], 0)  # type: ignore[union-attr]
            gone = trail[DISTANCES].take(self._lines, 0)
            if self._parents is not None:
                gone -= trail[DISTANCES].take(self._parents, 0)
            if source.values is None:
                values = np.not_equal(gone.T, self._steps, order="C")
            else:
                values = source.values.take(abs(gone.T), 0)
        else:
            values = _named(results[self._call], getattr(source, "name", None), source.function)
            if self._is_direct:
                return values.copy()
            values = values.reshape(rows, self._width, *values.shape[1:]).take(self._columns, 1)
        if self._has_zeros:
            values[trail[CELLS, self._lines].T < 0] = 0
        return values.reshape(rows, *self._axes, *values.shape[2:])
