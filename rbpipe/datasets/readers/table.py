"""Transitions from named arrays with a row for each step, as hdf5 and npz files hold them."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from rbpipe.datasets.readers.arrays import Table, place
from rbpipe.datasets.readers.common import Fields, Notes, Run, all_set, outcome, progress, spans
from rbpipe.datasets.readers.endings import MARKS, Endings, find_endings, marked_ends
from rbpipe.datasets.readers.jumps import find_jumps
from rbpipe.datasets.readers.spellings import assign_arrays


def read_table(
    path: Path,
    arrays: Mapping[str, Any],
    notes: Notes,
    *,
    keys: Mapping[str, str] | None = None,
    max_episode_steps: int | None = None,
    drop_unobserved: bool = False,
    ignore_jumps: bool = False,
    ignore_terminals: bool = False,
) -> Iterator[Run]:
    """Each of ``arrays`` has a shape and a dtype, and is sliced from first row to last."""
    ignored = ("terminated", "done") if ignore_terminals else ()
    table = Table(path, arrays, assign_arrays(path, arrays, keys or {}, ignored, notes))
    if not table.rows:
        return
    marks, jumps = table.marks(), np.zeros(table.rows, bool)
    if table.has_next_observations and not ignore_jumps:
        jumps = find_jumps(table, marked_ends(marks, table.rows), notes)
    endings = find_endings(marks, jumps, max_episode_steps, notes)

    observed, kept = None, np.ones(table.rows, bool)
    if not table.has_next_observations:
        if marks or max_episode_steps:
            observed = np.append(~all_set(endings.done)[:-1], False)
            notes.add(
                "The file has no next observations, so each is taken from the following row. An "
                "episode's last row has none: it repeats its own observation and has "
                "('next', 'observed') unset. Do not bootstrap from it."
            )
        elif drop_unobserved:
            raise ValueError(
                f"{path} has neither next observations nor episode ends, so drop_unobserved would "
                "drop every row. Give the ends with keys= or max_episode_steps=."
            )
        else:
            notes.add("Without next observations or episode ends, rows get no next observation.")
    if drop_unobserved and observed is not None:
        kept = observed | all_set(endings.terminated)
        endings = _cut_short(endings, kept)
        notes.add(
            f"{np.count_nonzero(~kept)} rows that neither terminated nor have a next observation "
            "were dropped, and their episodes count as truncated one step earlier."
        )

    stored = [key for key in table.names if key[0] not in MARKS]
    derived = [] if observed is None else table.observations
    upcoming = {key: table.read(key, slice(0, 1)) for key in derived}
    for span in progress(spans(0, table.rows, table.row_bytes), path, " blocks"):
        fields = {key: table.read(key, span) for key in stored if key not in upcoming}
        if observed is not None:
            fields = _with_successors(table, upcoming, span, observed[span]) | fields
        if ("next", "reward") in fields:
            fields["next", "reward"] = fields["next", "reward"].reshape(span.stop - span.start, -1)
        fields |= outcome(endings.terminated[span], endings.truncated[span], endings.done[span])
        if not kept[span].all():
            fields = {key: values[kept[span]] for key, values in fields.items()}
        if kept[span].any():
            ends = endings.cuts[span][kept[span]]
            yield Run(fields, place(span), bool(ends[-1]), np.append(False, ends[:-1]))


def _with_successors(table: Table, upcoming: Fields, span: slice, observed: np.ndarray) -> Fields:
    """The observations of ``span`` and those that follow them.

    ``upcoming`` carries one row from span to span, since a compressed archive cannot step back.
    """
    fields: Fields = {}
    following = slice(span.start + 1, min(span.stop + 1, table.rows))
    for key, first in upcoming.items():
        values = np.concatenate([first, table.read(key, following)])
        upcoming[key] = values[-1:].copy()
        fields[key] = values[: len(observed)]
        fields[("next", *key)] = values[np.arange(len(observed)) + observed]
    return fields | {("next", "observed"): observed.reshape(-1, 1)}


def _cut_short(endings: Endings, kept: np.ndarray) -> Endings:
    now_last = (np.append(~kept[1:], False) & ~all_set(endings.done))[:, None]
    truncated = endings.truncated | (now_last & ~endings.terminated)
    return endings._replace(truncated=truncated, done=endings.done | now_last)
