"""How far an episode had come, when one write replaces every row that could tell."""

from typing import Any

import numpy as np

from rbpipe.episodes import BYTES, COLUMN, OFFSET, mark_after_ends, mark_new_trajectories
from rbpipe.native import address_of, long_kernel
from rbpipe.timeline import CLOSED, FLOOR, HEAD, Timeline
from rbpipe.values import addresses


@long_kernel
def _mark_openings(opens: Any, records: Any, rule: Any, columns: Any, cells: Any, at: Any) -> None:
    """A stream's row ``at`` follows the record in its cell, and each other the row before it."""
    held, new, size = np.empty(len(rule), np.int64), np.empty(len(rule), np.int64), rule[0, BYTES]
    for k in range(len(opens) if len(columns) else 0):
        for line in range(len(rule)):
            held[line] = address_of(records) + cells[k] * records.shape[1] + rule[line, OFFSET]
            new[line] = columns[rule[line, COLUMN]] + at[k] * rule[line, BYTES]
        mark_after_ends(opens[k, :1], rule, held)
        mark_new_trajectories(opens[k, :1], held[0], new[0], size)
        mark_after_ends(opens[k, 1:], rule, new)
        mark_new_trajectories(opens[k, 1:], new[0], new[0] + size, size)


def steps_before(
    state: tuple[np.ndarray, ...],
    timeline: Timeline,
    columns: list[Any],
    streams: np.ndarray,
    rows: np.ndarray,
    cuts: np.ndarray | None,
) -> np.ndarray:
    """For each stream, how many steps its episode has before the last of its ``rows``.

    ``rows`` is ``[streams, n]``: the columns' rows that come next, of which only the last is kept.
    """
    records, _, clock, rule = state
    heads, opens = clock[streams, HEAD], np.zeros(rows.shape, np.uint8)
    newest = timeline.cells_of(np.maximum(heads - 1, 0) * timeline.streams + streams)
    _mark_openings(opens, records, rule, addresses(columns), newest, rows[:, 0].copy())
    opens = opens != 0 if cuts is None else (opens != 0) | cuts[rows]
    opens[:, 0] |= (clock[streams, CLOSED] != 0) | (clock[streams, FLOOR] == heads)
    ongoing = heads - timeline.episode_starts(streams, heads) + rows.shape[1] - 1
    return np.where(opens.any(axis=1), opens[:, ::-1].argmax(axis=1), ongoing)
