"""Where and why episodes end, from whichever marks a table has."""

from typing import NamedTuple

import numpy as np

from rbpipe.datasets.readers.common import Notes

MARKS = ("terminated", "truncated", "done", "episode_start")


class Endings(NamedTuple):
    """A flag for each row. Where only ``done`` is set, the file does not say why."""

    terminated: np.ndarray
    truncated: np.ndarray
    done: np.ndarray


def find_endings(
    marks: dict[str, np.ndarray], rows: int, limit: int | None, notes: Notes
) -> Endings:
    """``marks`` holds those of ``MARKS`` that the file has; ``limit`` is the time limit."""
    unset = np.zeros(rows, bool)
    terminated, truncated = marks.get("terminated", unset), marks.get("truncated", unset)
    done = terminated | truncated | marks.get("done", unset)
    if "episode_start" in marks:
        done[:-1] |= marks["episode_start"][1:]
    # The recording may have stopped at any step, so its last row gets no cause by deduction.
    ended = done.copy()
    done[-1] |= "episode_start" in marks

    if limit is not None:
        at_limit = _steps_taken(ended) % limit == 0
        truncated = truncated | (at_limit & ~terminated)
        done |= at_limit
        notes.add(f"An episode that reaches {limit} steps counts as truncated there.")
    knows_truncation = "truncated" in marks or limit is not None
    marks_every_end = "done" in marks or "episode_start" in marks
    if "terminated" in marks and marks_every_end and not knows_truncation:
        truncated = ended & ~terminated
    elif "terminated" not in marks and knows_truncation:
        terminated = ended & ~truncated
    elif not knows_truncation and marks_every_end:
        notes.add(
            "The file does not tell termination from time-out, so an episode's last row has "
            "`done` set and neither `terminated` nor `truncated`. Pass max_episode_steps= to "
            "tell them apart, or keys={'terminated': ...} if an array marks true terminations."
        )
    elif not knows_truncation:
        notes.add(
            f"The file marks no {'time-outs' if marks else 'episode ends'}, so no row is "
            "`truncated`, and any episodes that timed out run on into the next. If there was a "
            "time limit, pass max_episode_steps=; if an array marks the ends, name it in keys=."
        )
    return Endings(terminated, truncated, done)


def _steps_taken(ended: np.ndarray) -> np.ndarray:
    """For each row, the steps up to and including it since the last marked end."""
    counts = np.arange(1, len(ended) + 1)
    counts[1:] -= np.maximum.accumulate(counts * ended)[:-1]
    return counts
