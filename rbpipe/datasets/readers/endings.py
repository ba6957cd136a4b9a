"""Where and why episodes end, from whichever marks a table has."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from rbpipe.datasets.readers.common import Notes, all_set

MARKS = ("terminated", "truncated", "done", "episode_start")


class Endings(NamedTuple):
    """Flags shaped ``[rows, agents]`` or ``[rows, 1]``, and the ``cuts``: ends that have no flag.

    Where only ``done`` is set, the file does not say why.
    """

    terminated: np.ndarray
    truncated: np.ndarray
    done: np.ndarray
    cuts: np.ndarray


def marked_ends(marks: Mapping[str, np.ndarray], rows: int) -> np.ndarray:
    """Whether each row ends an episode. ``marks`` holds those of ``MARKS`` that the file has."""
    unset = np.zeros((rows, 1), bool)
    terminated, truncated = marks.get("terminated", unset), marks.get("truncated", unset)
    ended = all_set(terminated | truncated | marks.get("done", unset))
    if "episode_start" in marks:
        ended[:-1] |= all_set(marks["episode_start"])[1:]
    return ended


def marks_every_end(marks: Mapping[str, np.ndarray]) -> bool:
    return "done" in marks or "episode_start" in marks


def find_endings(
    marks: Mapping[str, np.ndarray], jumps: np.ndarray, limit: int | None, notes: Notes
) -> Endings:
    """``jumps`` are the ends that only the observations show; ``limit`` is the time limit."""
    unset = np.zeros((len(jumps), 1), bool)
    terminated, truncated = marks.get("terminated", unset), marks.get("truncated", unset)
    ended = marked_ends(marks, len(jumps))[:, None]
    done = marks.get("done", unset) | ended
    # The recording may have stopped at any step, so its last row gets no cause by deduction.
    done[-1] |= "episode_start" in marks
    _note_repeated_terminations(terminated, truncated, notes)

    if limit is not None:
        at_limit = (_steps_taken(ended[:, 0] | jumps) % limit == 0)[:, None]
        truncated = truncated | (at_limit & ~terminated)
        done |= at_limit
    knows_truncation = "truncated" in marks or limit is not None
    if "terminated" in marks and marks_every_end(marks) and not knows_truncation:
        truncated = ended & ~terminated
    elif "terminated" not in marks and knows_truncation:
        terminated = ended & ~truncated
    elif not knows_truncation and marks_every_end(marks):
        notes.add(
            "The file does not tell termination from time-out, so an episode's last row has "
            "`done` set and neither `terminated` nor `truncated`. Pass max_episode_steps= to "
            "tell them apart, or keys={'terminated': ...} if an array marks true terminations."
        )
    elif not knows_truncation:
        risk = "" if jumps.any() else ", and any episodes that timed out run on into the next"
        notes.add(
            f"The file marks no {'time-outs' if marks else 'episode ends'}, so no row is "
            f"`truncated`{risk}. If there was a time limit, pass max_episode_steps=; if an array "
            "marks the ends, name it in keys=."
        )

    cuts = jumps & ~all_set(done)
    if cuts.any():
        notes.count(
            "At {:,} of the rows with no end flag, the next observation is not the following "
            "row's observation. An episode ends at each, and no flag is set there. Pass "
            "ignore_jumps=True to let the episodes run on.",
            np.count_nonzero(cuts),
        )
    return Endings(terminated, truncated, done, cuts)


def _steps_taken(ended: np.ndarray) -> np.ndarray:
    """For each row, the steps up to and including it since the last end."""
    counts = np.arange(1, len(ended) + 1)
    counts[1:] -= np.maximum.accumulate(counts * ended)[:-1]
    return counts


def _note_repeated_terminations(
    terminated: np.ndarray, truncated: np.ndarray, notes: Notes
) -> None:
    """AntMaze sets the flag on every step near the goal, and goes on until the time-out."""
    rows = all_set(terminated)
    repeated = np.count_nonzero(rows[:-1] & rows[1:])
    if truncated.any() and 2 * repeated > np.count_nonzero(rows):
        notes.count(
            "{:,} terminated rows follow another, so each is an episode of one step. If episodes "
            "end only at their time-outs, pass ignore_terminals=True.",
            repeated,
        )
