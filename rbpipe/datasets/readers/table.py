"""Transitions from named arrays with a row for each step: a whole file's, or one episode's."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rbpipe.arguments import Key, listed
from rbpipe.datasets.readers.arrays import Table, place
from rbpipe.datasets.readers.common import Fields, Notes, Run, all_set, outcome
from rbpipe.datasets.readers.endings import (
    MARKS,
    Endings,
    find_endings,
    marked_ends,
    marks_every_end,
)
from rbpipe.datasets.readers.hints import hinted, time_step_arrays
from rbpipe.datasets.readers.jumps import find_jumps
from rbpipe.datasets.readers.options import FINAL_OBSERVATION, OBSERVED, PREVIOUS_ACTION, Options
from rbpipe.datasets.readers.spellings import assign_arrays, end_flag_names


class Steps(NamedTuple):
    """What becomes of each of a table's rows."""

    endings: Endings
    kept: np.ndarray
    observed: np.ndarray | None  # whether the following row has its next observation, if needed


def read_table(
    path: Path, arrays: Mapping[str, Any], options: Options, notes: Notes
) -> Iterator[Run]:
    """Each of ``arrays`` has a shape and a dtype, and is sliced from first row to last."""
    table = Table(path, arrays, assign_arrays(path, arrays, options, notes), path)
    if ("next", "reward") not in table.names:
        notes.add("No rewards were found, so rows have none. keys={'reward': ...} can name them.")
    if table.rows:
        note_time_steps(table, arrays, options, notes)
        marks = marks_of(table, options)
        steps = find_steps(table, marks, marks_every_end(marks), options, notes)
        yield from transitions(table, steps, flags_of(steps), options)


def note_time_steps(
    table: Table, arrays: Mapping[str, Any], options: Options, notes: Notes
) -> None:
    names = time_step_arrays(arrays)
    if names and not (options.alignment or table.has_next_observations):
        notes.add(
            f"Files with {listed(list(map(repr, names)))} often hold in each row the action and "
            "reward that led to its observation, as ExORL's and Dreamer's do. If these do, pass "
            f"alignment={PREVIOUS_ACTION!r}, or each action is paired with the wrong observation."
        )


def marks_of(table: Table, options: Options) -> dict[str, np.ndarray]:
    marks = table.marks()
    is_ambiguous = "truncated" not in marks and "terminated" not in options.keys
    if options.alignment == FINAL_OBSERVATION and is_ambiguous and "terminated" in marks:
        marks["truncated"] = marks.pop("terminated")  # OGBench calls its time limit "terminals"
    hints = hinted(table, marks)
    if options.ignore_terminals:
        hints.pop("terminated", None)
    return marks | hints


def find_steps(
    table: Table, marks: dict[str, np.ndarray], are_all_marked: bool, options: Options, notes: Notes
) -> Steps:
    """Unless the ends ``are_all_marked``, the source may have been reset at the time limit."""
    limit, jumps = options.max_episode_steps, np.zeros(table.rows, bool)
    if limit is not None:
        notes.add(f"An episode that reaches {limit} steps counts as truncated there.")
    if options.alignment:
        return _aligned(table, marks, are_all_marked, limit, notes)
    if table.has_next_observations and not options.ignore_jumps:
        jumps = find_jumps(table, marked_ends(marks, table.rows), notes)
    endings, kept = find_endings(marks, jumps, limit, notes), np.ones(table.rows, bool)
    if table.has_next_observations:
        return Steps(endings, kept, None)
    if not (marks or limit):
        if options.drop_unobserved:
            raise ValueError(
                f"{table.path} has neither next observations nor episode ends, so drop_unobserved "
                "would drop every row. Give the ends with keys= or max_episode_steps=."
            )
        notes.add("Without next observations or episode ends, rows get no next observation.")
        return Steps(endings, kept, None)
    observed = np.append(~all_set(endings.done)[:-1], False)
    notes.add(
        "The file has no next observations, so each is taken from the following row. An episode's "
        "last row has none: it repeats its own observation and has ('next', 'observed') unset. Do "
        "not bootstrap from it. If that row is there only for its observation, as in OGBench, "
        f"pass alignment={FINAL_OBSERVATION!r}."
    )
    if options.drop_unobserved:
        kept = observed | all_set(endings.terminated)
        endings = _cut_short(endings, kept)
        notes.count(
            "{} rows that neither terminated nor have a next observation were dropped, and their "
            "episodes count as truncated one step earlier.",
            np.count_nonzero(~kept),
        )
    return Steps(endings, kept, observed)


def _aligned(
    table: Table,
    marks: dict[str, np.ndarray],
    are_all_marked: bool,
    limit: int | None,
    notes: Notes,
) -> Steps:
    """An episode's last row is only an observation, and its flags belong to the row before."""
    if table.has_next_observations:
        raise ValueError(f"{table.path} holds next observations already. Leave out alignment=.")
    marks = marks | {"done": marks.get("done", False) | last_of(table.rows)}
    no_jumps = np.zeros(table.rows, bool)
    if limit and are_all_marked:  # the row after the limit is then a step like any other
        is_final = marked_ends(marks, table.rows)[:, None]
        marks = {mark: marks[mark] for mark in marks.keys() - {"episode_start"}}
        marks["done"] = marks["done"] | is_final
        earlier = {mark: np.roll(flags, -1, axis=0) for mark, flags in marks.items()}
        earlier["done"] |= is_final
        kept = ~is_final[:, 0]
        return Steps(find_endings(earlier, no_jumps, limit, notes), kept, kept)
    found = find_endings(marks, no_jumps, limit and limit + 1, notes)
    kept = ~all_set(found.done)
    return Steps(Endings(*(np.roll(flags, -1, axis=0) for flags in found)), kept, kept)


def last_of(rows: int) -> np.ndarray:
    return (np.arange(rows) == rows - 1)[:, None]


def _cut_short(endings: Endings, kept: np.ndarray) -> Endings:
    now_last = (np.append(~kept[1:], False) & ~all_set(endings.done))[:, None]
    truncated = endings.truncated | (now_last & ~endings.terminated)
    return endings._replace(truncated=truncated, done=endings.done | now_last)


def flags_of(steps: Steps) -> Fields:
    flags = outcome(steps.endings.terminated, steps.endings.truncated, steps.endings.done)
    # Under an alignment the two are one array: every row kept is observed, so no flag is needed.
    if steps.observed is None or steps.observed is steps.kept:
        return flags
    return {OBSERVED: steps.observed[:, None]} | flags


def transitions(table: Table, steps: Steps, extras: Fields, options: Options) -> Iterator[Run]:
    """``extras`` are further fields, with an entry for each of the table's rows."""
    stored = [key for key in table.names if key[0] not in MARKS]
    # The fields that are read from the following row, and what they are called there.
    later = {("next", *key): key for key in table.observations if steps.observed is not None}
    if options.alignment == PREVIOUS_ACTION:
        later |= {key: key for key in stored if _led_here(key)}
    if options.alignment:
        flags = end_flag_names(options.keys)
        later |= {key: key for key in stored if table.names[key] in flags}
    wanted = options.picked(dict.fromkeys([*stored, *later, *extras]), table.path)
    later = {key: origin for key, origin in later.items() if key in wanted}
    upcoming = {origin: table.read(origin, slice(0, 1)) for origin in later.values()}
    for span in table.blocks(table.rows):
        fields = {key: values[span] for key, values in extras.items() if key in wanted}
        for key, origin in later.items():
            assert steps.observed is not None
            # One row is carried from span to span, since a compressed archive cannot step back.
            values = upcoming[origin]
            following = slice(span.start + 1, min(span.stop + 1, table.rows))
            if following.stop > following.start:
                values = np.concatenate([values, table.read(origin, following)])
            upcoming[origin], observed = values[-1:].copy(), steps.observed[span]
            fields[origin] = values[: len(observed)]
            fields[key] = values[np.arange(len(observed)) + observed]
        fields = {key: fields[key] if key in fields else table.read(key, span) for key in wanted}
        if ("next", "reward") in fields:
            fields["next", "reward"] = fields["next", "reward"].reshape(span.stop - span.start, -1)
        if not (kept := steps.kept[span]).all():
            fields = {key: values[kept] for key, values in fields.items()}
        if kept.any():
            ends = steps.endings.cuts[span][kept]
            yield Run(fields, place(span), bool(ends[-1]), np.append(False, ends[:-1]))


def _led_here(key: Key) -> bool:
    """Whether, under "previous_action", the field describes the step before its row."""
    return key[0] in ("action", "next") or key in (("info", "discount"), ("discount",))
