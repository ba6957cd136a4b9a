"""Values that follow from whole episodes, kept until those episodes change."""

import numpy as np

from rbpipe.kernels.ring import FLOOR
from rbpipe.sampling.rows import Rows
from rbpipe.sampling.taps import OverEpisodes
from rbpipe.storage.table import Table
from rbpipe.timeline import Runs, ranges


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
