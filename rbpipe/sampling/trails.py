"""Following the paths of taps from a batch's rows to the rows that its fields read."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rbpipe.sampling import windows
from rbpipe.sampling.plans import Plan
from rbpipe.sampling.rows import Rows, held_ids
from rbpipe.sampling.summaries import Summary
from rbpipe.sampling.taps import Computed, Frame, OverEpisodes, Path, Reach, Shift, Tap
from rbpipe.storage.table import Table
from rbpipe.timeline import FLOOR

_NO_LIMIT = np.zeros(0, np.int64)
_NO_RESULTS: dict[Any, Any] = {}


class Leg(NamedTuple):
    """The lines that set out from the batch's rows, or from those that one function picks."""

    path: Path
    first: int
    stop: int


def name_of(function: Any) -> str:
    owner = getattr(function, "__self__", None)
    return f"{type(owner).__name__}.{function.__name__}" if owner else repr(function)


def has_zeros(frame: Frame) -> bool:
    return any(isinstance(hop, Shift) and hop.zero for hop in frame.path)


def _picks(path: Path) -> int:
    return sum(isinstance(hop, Computed) for hop in path)


class Trails:
    """A *trail* has a line for each distinct path, with the cell that it leads to from each row.

    Shifts that set out from one place in one direction go on from one another.
    """

    def __init__(self, table: Table, stored: Sequence[Tap], derived: Sequence[Tap]) -> None:
        """The values of the ``derived`` taps are not stored, and are worked out here."""
        self._timeline = table.timeline
        frames = [frame for tap in (*stored, *derived) for frame in tap.frames]
        paths = dict.fromkeys(f.path[:end] for f in frames for end in range(1, len(f.path) + 1))
        self._onward: dict[Path, list[Any]] = defaultdict(list)
        for path in paths:
            self._onward[path[:-1]].append(path[-1])
        self.lines: dict[Path, int] = {}
        self._hops: list[tuple[int, int, bool]] = []
        self._legs: list[Leg] = []
        self._starts: list[Path] = [()]
        for path in self._starts:  # grows meanwhile
            first = self._add(path, (0, 0, False))
            self._legs.append(Leg(path, first, len(self._hops)))
        self._hop_table = np.array(self._hops, np.int64)
        self._derived = [_Derived(tap, self.lines) for tap in derived]
        self._plan_calls(table, frames)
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

    def _plan_calls(self, table: Table, frames: list[Frame]) -> None:
        """A function is called once for all its lines that lie behind the same number of picks."""
        wanted: list[Any] = [(leg.path[-1], leg.path[:-1]) for leg in self._legs[1:]]
        wanted += [f[:2] for f in frames if isinstance(f.source, Computed | OverEpisodes)]
        self._summaries = {
            source: Summary(table, source) for source, _ in wanted if type(source) is OverEpisodes
        }
        calls: dict[int, dict[Any, set[int]]] = defaultdict(lambda: defaultdict(set))
        for source, path in wanted:
            calls[_picks(path)][_caller(source)].add(self.lines[path])
        self._calls = {
            picks: [(caller, sorted(lines)) for caller, lines in own.items()]
            for picks, own in calls.items()
        }
        self.is_random = any(type(source) is Computed for source, _ in wanted)

    def follow(self, plan: Plan, rows: Rows, rng: Any) -> Plan:
        """The plan with its trail and derived values, which later writes cannot change."""
        timeline, ids, hops = self._timeline, plan.ids, self._hop_table
        cells = np.empty((len(hops), len(ids)), np.int64)
        distances, results, picked = np.empty_like(cells), _NO_RESULTS, None
        reach = _NO_LIMIT if plan.reach is None else plan.reach
        stop = self._legs[0].stop
        windows.follow(timeline.edges, timeline.clock, ids, reach, hops, 0, stop, cells, distances)
        if self._calls:
            results, picked = self._call_functions(ids, cells, distances, rows, rng)
        derived = [each.values(cells, distances, results) for each in self._derived]
        return Plan(ids, plan.steps, plan.weights, cells, self.paths, picked, derived)

    def _call_functions(
        self, ids: np.ndarray, cells: np.ndarray, distances: np.ndarray, rows: Rows, rng: Any
    ) -> tuple[dict[Any, Any], np.ndarray | None]:
        """Follow the other legs. Returns the results by caller and line, and the rows picked."""
        timeline, results, starts = self._timeline, dict[Any, Any](), [ids]
        places = ids + distances * timeline.streams  # as yet, right for the first leg alone
        for picks in range(max(self._calls) + 1):
            for caller, lines in self._calls.get(picks, ()):
                at = places[lines].ravel()
                summary = self._summaries.get(caller)
                found = caller(rows, at, rng) if summary is None else summary.of(at, rows)
                for name, values in found.items() if isinstance(found, dict) else [(None, found)]:
                    by_line = _by_line(values, len(lines), len(ids), caller)
                    results.update(zip([(caller, name, n) for n in lines], by_line, strict=True))
            for path, first, stop in self._legs[1:]:
                if _picks(path) == picks + 1:
                    pick: Any = path[-1]
                    given = _result(results, pick, self.lines[path[:-1]])
                    starts.append(own := held_ids(timeline, given, name_of(pick.function), FLOOR))
                    fixed = timeline.edges, timeline.clock, own, _NO_LIMIT, self._hop_table
                    windows.follow(*fixed, first, stop, cells, distances)
                    places[first:stop] = own + distances[first:stop] * timeline.streams
        if len(starts) == 1:
            return results, None
        picked = np.concatenate(starts)
        # A row of the history lasts as long as the batch's row that it was reached from.
        return results, picked[timeline.holds(picked)] if timeline.history else picked


def _caller(source: Any) -> Any:
    return source.function if type(source) is Computed else source


def _by_line(values: Any, lines: int, count: int, function: Any) -> np.ndarray:
    values = np.array(values)
    if values.shape[:1] != (lines * count,) or values.dtype.kind not in "biufc":
        raise ValueError(
            f"{name_of(function)} returned {values.dtype}{list(values.shape)} for {lines * count} "
            "rows. It must give numbers, one value for each."
        )
    return values.reshape(lines, count, *values.shape[1:])


def _result(results: dict[Any, Any], source: Any, line: int) -> np.ndarray:
    name = getattr(source, "name", None)
    if (_caller(source), name, line) not in results:
        wanted = "an array, since its tap names no entry" if name is None else f"an entry {name!r}"
        raise ValueError(f"{name_of(source.function)} must return {wanted}.")
    return results[_caller(source), name, line]


class _Derived:
    """A tap whose values come from the trail or from a function."""

    def __init__(self, tap: Tap, lines: dict[Path, int]) -> None:
        self._source, self._axes = tap.frames[0].source, tap.axes
        self._lines = [lines[frame.path] for frame in tap.frames]
        self._has_zeros = any(map(has_zeros, tap.frames))
        if isinstance(self._source, Reach):
            hops: list[Any] = [frame.path[-1] for frame in tap.frames]
            self._steps = np.array([hop.steps for hop in hops])[:, None]
            parents = [lines[frame.path[:-1]] for frame in tap.frames]
            self._parents = parents if any(parents) else None
            self._is_simple = not (tap.axes or self._parents or hops[0].steps < 0)

    def values(self, cells: np.ndarray, distances: np.ndarray, results: Any) -> np.ndarray:
        """``[rows, *axes, ...]``."""
        source, lines = self._source, self._lines
        if not isinstance(source, Reach):
            each = [_result(results, source, line) for line in lines]
            values = np.stack(each) if self._axes or self._has_zeros else each[0][None]
        elif self._is_simple and source.values is not None:
            return source.values.take(distances[lines[0]], 0)
        else:
            gone = distances[lines] - (distances[self._parents] if self._parents else 0)
            values = gone != self._steps if source.values is None else source.values[abs(gone)]
        if self._has_zeros:
            values[cells[lines] < 0] = 0
        return values.swapaxes(0, 1).reshape(cells.shape[1], *self._axes, *values.shape[2:])
