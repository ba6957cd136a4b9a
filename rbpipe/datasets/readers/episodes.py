"""Rows from a source that keeps its episodes apart."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from rbpipe.arguments import Key
from rbpipe.datasets.faults import in_episode
from rbpipe.datasets.readers import table as tables
from rbpipe.datasets.readers.arrays import Table
from rbpipe.datasets.readers.common import Notes, Run
from rbpipe.datasets.readers.endings import marked_ends, marks_every_end
from rbpipe.datasets.readers.options import Options
from rbpipe.datasets.readers.spellings import Naming, assign_arrays


@dataclass(frozen=True)
class Episode:
    """Named arrays with a row for each step. Each has a shape and a dtype, and can be sliced."""

    id: int
    path: Path
    arrays: Mapping[str, Any]
    is_whole: bool = True  # or else its flags may end episodes within it
    keeps_names: bool = False  # whether arrays with no role stay where they are
    extras: Mapping[Key, Any] = field(default_factory=dict)  # further arrays, by their fields
    terminated: bool | None = None  # if the source says that once for the episode
    is_fragment: bool = False  # if the source says that the recording stopped before the end

    @property
    def where(self) -> str:
        return f"{self.path}: episode {self.id}"


class Lazy:
    """An array whose rows are made only if they are read."""

    dtype = np.dtype(object)

    def __init__(self, rows: int, read: Callable[[slice], np.ndarray]) -> None:
        self.shape, self._read = (rows,), read

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self._read(rows)


class Stretch:
    """Some consecutive rows of an array, unread."""

    def __init__(self, array: Any, start: int, stop: int) -> None:
        self._array, self._start = array, start
        self.shape, self.dtype = (stop - start, *array.shape[1:]), array.dtype

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self._array[self._start + rows.start : self._start + rows.stop]


def _nested_names(names: Iterable[str]) -> dict[str, str]:
    """Dots nest like slashes, except where that would put one array inside another."""
    paths = {name: name.replace(".", "/") for name in names}
    leaves = set(paths.values())
    for name, path in paths.items():
        inside = [at for at, letter in enumerate(path) if letter == "/" and path[:at] in leaves]
        if inside:
            paths[name] = path[: inside[0]] + path[inside[0] :].replace("/", ".")
    return paths


def field_names(episode: Episode, options: Options, notes: Notes) -> dict[Key, str]:
    """The name of the array behind each field. No array is read for this."""
    paths = _nested_names(episode.arrays)
    keys = {role: paths.get(name, name.replace(".", "/")) for role, name in options.keys.items()}
    if "next/reward" in paths.values():
        keys.setdefault("reward", "next/reward")
    arrays = {path: episode.arrays[name] for name, path in paths.items()}
    naming = Naming.OWN if episode.keeps_names else Naming.EPISODE
    names = assign_arrays(episode.where, arrays, replace(options, keys=keys), notes, naming)
    if ("next", "reward") not in names:
        names = {key: name for key, name in names.items() if key[:2] != ("next", "observation")}
    originals = {path: name for name, path in paths.items()}
    return {key: originals[path] for key, path in names.items()}


def episode_runs(episodes: Iterable[Episode], options: Options, notes: Notes) -> Iterator[Run]:
    for episode in episodes:
        with in_episode(episode.id):
            for run in _runs(episode, options, notes):
                yield replace(run, place=f"episode {episode.id}", episode=episode.id)


def _runs(episode: Episode, options: Options, notes: Notes) -> Iterator[Run]:
    table = Table(episode.where, episode.arrays, field_names(episode, options, notes))
    if not table.rows:
        return
    if not episode.keeps_names:
        tables.note_time_steps(table, episode.arrays, options, notes)
    marks, last = tables.marks_of(table, options), tables.last_of(table.rows)
    if episode.is_whole:
        marks = {mark: flags & last for mark, flags in marks.items() if mark != "episode_start"}
        options = replace(options, ignore_jumps=True)
    if episode.terminated is not None:
        marks["terminated"] = last & episode.terminated
    if episode.is_fragment:
        marks["truncated"] = last
    are_all_marked = episode.is_whole or marks_every_end(marks)
    _note_repeated_ends(marks, table.rows, notes)
    marks["done"] = marks.get("done", False) | last
    # Without rewards nobody bootstraps, so rows say neither what came next nor why they ended.
    has_rewards = ("next", "reward") in table.names
    own_notes = notes if has_rewards else Notes()
    steps = tables.find_steps(table, marks, are_all_marked, options, own_notes)
    if has_rewards:
        flags = tables.flags_of(steps)
    else:
        own_notes.pass_counts_to(notes)
        flags = {("next", "done"): steps.endings.done}
        if options.alignment:
            table.observations = []  # it still moves actions, but adds no next observation
        else:
            steps = steps._replace(observed=None)
    extras: dict[Key, Any] = {
        ("episode",): np.full(table.rows, episode.id),
        **episode.extras,
        **flags,
    }
    yield from tables.transitions(table, steps, extras, options)


def _note_repeated_ends(marks: Mapping[str, np.ndarray], rows: int, notes: Notes) -> None:
    ended = marked_ends(marks, rows)
    if repeated := np.count_nonzero(ended[:-1] & ended[1:]):
        notes.count(
            "{:,} rows with an end flag follow another, so each is an episode of one step. If the "
            "flags mark every step after a success, pass ignore_terminals=True.",
            repeated,
        )
