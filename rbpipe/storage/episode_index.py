"""Each row's episode, found by a search among the episodes' starts and not by a walk through it."""

from typing import Any

import numpy as np

from rbpipe.kernels import episodes as kernels
from rbpipe.storage.timeline import Runs, Timeline


class EpisodeIndex:
    """Each process makes its own when it is first asked, and then looks only at new rows."""

    def __init__(self, timeline: Timeline, edits: np.ndarray, fields: list[int]) -> None:
        """``edits`` counts the updates of each field. Those of ``fields`` can move a start."""
        self._timeline, self._edits, self._fields, self._listed_at = timeline, edits, fields, -1
        self._starts = self._known = np.zeros((0, 0), np.int64)

    def bounds(self, ids: np.ndarray, oldest: int) -> Any:
        """The first and last id of each row's episode, going back as far as that clock column.

        None if one of the rows is not kept.
        """
        bounds = np.empty((2, len(ids)), np.int64)
        return bounds if kernels.find_bounds(*self._state(), ids, oldest, bounds) else None

    def counts(self) -> np.ndarray:
        """How many episodes have rows held, up to and with each stream."""
        ends = np.empty(self._timeline.streams, np.int64)
        kernels.count_episodes(*self._state(), ends)
        return ends

    def by_number(self, numbers: np.ndarray) -> Any:
        """The first and last held id of each of these episodes. None if one is not there."""
        ends, bounds = self.counts(), np.empty((2, len(numbers)), np.int64)
        listed = self._timeline.clock, self._starts, self._known
        return bounds if kernels.find_by_number(*listed, ends, numbers, bounds) else None

    def runs(self) -> Runs:
        """The held rows of each episode: stream by stream, oldest first."""
        firsts, lasts = self.by_number(np.arange(self.counts()[-1]))
        return Runs(firsts, (lasts - firsts) // self._timeline.streams + 1)

    def _state(self) -> tuple[np.ndarray, ...]:
        timeline, edits = self._timeline, sum(map(self._edits.item, self._fields))
        if edits != self._listed_at:
            self._starts = np.empty((timeline.streams, timeline.cells), np.int64)
            self._known = np.zeros((timeline.streams, 3), np.int64)
            self._listed_at = edits
        return timeline.clock, timeline.edges, self._starts, self._known
