"""Why a buffer has no slice to give, and noticing rows of several environments in one stream."""

import warnings
from collections import Counter
from typing import NoReturn

import numpy as np

from rbpipe.arguments import Key, spell
from rbpipe.kernels.ring import CUT, HEAD, TAIL
from rbpipe.rows.convert import as_bytes
from rbpipe.sampling.plans import NothingToSample, empty_error
from rbpipe.sampling.priorities import Weighing
from rbpipe.storage.share_next import twinned
from rbpipe.storage.table import Table

MEND = "Give each environment its own stream: LazyTensorStorage(max_size, ndim=2)."
MOST_ROWS = 1 << 14
_MOST_BYTES = 8 << 20
_PROBES, _LEAST_PROBES = 32, 8


def newest_ids(table: Table, most: int = MOST_ROWS) -> np.ndarray:
    tail, head = table.timeline.clock[0, [TAIL, HEAD]]
    return np.arange(max(tail, head - most), head)


def resumptions(table: Table, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where a trajectory that no flag has ended breaks off, and where its id next turns up."""
    rule, timeline = table.rule, table.timeline
    if rule.trajectory is None or not len(ids):
        return ids[:0], ids[:0]
    after = np.append(timeline.edges[timeline.cells_of(ids[1:])], CUT)
    lasts, is_cut = ids[after != 0], after[after != 0] & CUT != 0
    columns = {key: table.read_field(key, lasts) for key in rule.keys}
    ended = rule.flagged(columns, len(lasts)) | is_cut
    names = np.unique(as_bytes(columns[rule.trajectory]).numpy(), axis=0, return_inverse=True)[1]
    # A source of several files may number the episodes of each from 0.
    names, files = names.ravel(), np.cumsum(is_cut) - is_cut
    runs = np.lexsort((names, files))
    resumes = (np.diff(names[runs]) == 0) & (np.diff(files[runs]) == 0) & ~ended[runs[:-1]]
    return lasts[runs[:-1][resumes]], lasts[runs[1:][resumes] - 1] + 1


def _values(table: Table, key: Key, ids: np.ndarray) -> np.ndarray:
    """One item for each row, to compare."""
    raw = as_bytes(table.read_values(key, ids)).numpy()
    return raw.view(f"V{raw.shape[1]}").ravel()


def _lag(table: Table, key: Key) -> int | None:
    """How many rows later the ``next`` values turn up, if that is always the same and not 1."""
    timeline = table.timeline
    ids = newest_ids(table, min(MOST_ROWS, _MOST_BYTES // table.schema.fields[key].nbytes))
    if len(ids) <= _LEAST_PROBES:
        return None
    now, then = _values(table, key, ids), _values(table, ("next", *key), ids)
    jumps = (then[:-1] != now[1:]) & (timeline.edges[timeline.cells_of(ids[1:])] == 0)
    probes = np.flatnonzero(jumps)[:_PROBES]
    lags = Counter(int(np.argmax(now[row + 1 :] == then[row])) + 1 for row in probes.tolist())
    del lags[1]  # found nowhere
    lag, agreeing = (lags.most_common(1) or [(0, 0)])[0]
    return lag if agreeing >= max(_LEAST_PROBES, len(probes) / 2) else None


class Interleaving:
    """Warns once. It looks again each time that the count of rows written has doubled."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._next_look = 0.0 if table.timeline.streams == 1 else np.inf

    def look(self) -> None:
        head = self._table.timeline.clock.item(0, HEAD)
        if head >= self._next_look:
            evidence = self._evidence()
            self._next_look = np.inf if evidence else 2 * head
            if evidence:
                warnings.warn(
                    f"These rows seem to come from several environments in turn: {evidence}. So "
                    f"views and slices do not see whole episodes. {MEND}",
                    stacklevel=2,
                )

    def _evidence(self) -> str | None:
        table, fields = self._table, self._table.schema.fields
        twins = [key for key in twinned(table.schema) if 0 < fields[key].nbytes <= _MOST_BYTES]
        twins = [key for key in twins if not (table.is_frozen and key in table.column_of)]  # slow
        key = max(twins, key=lambda key: fields[key].nbytes, default=None)
        ends, starts = (ids[:_PROBES] for ids in resumptions(table, newest_ids(table)))
        if key is not None and len(ends):  # an id may also just be used again
            ends = ends[_values(table, ("next", *key), ends) == _values(table, key, starts)]
        if len(ends):
            return f"a trajectory in {spell(table.rule.trajectory or ())} goes on after another's"
        if key is not None and (lag := _lag(table, key)):
            return f"a row's next {spell(key)} is that of the row {lag} places later"
        return None


class ShortEpisodes:
    """Finds out why episodes are shorter than a slice."""

    def __init__(self, table: Table, weighing: Weighing) -> None:
        self._table, self._timeline, self._weighing = table, table.timeline, weighing
        self._next_look = 0

    def explain_nothing(self, window: int) -> NoReturn:
        if not len(self._timeline):
            raise empty_error()
        self.explain(window)
        raise NothingToSample("Every priority is 0, and so is eps. Give the sampler eps > 0.")

    def explain(self, window: int) -> None:
        """Raise if no run is as long as an anchor needs, unless padding is the right answer."""
        timeline, (_, padded, crossing, skip, *_) = self._timeline, self._weighing
        runs = timeline.held() if crossing else self._table.episodes.runs()
        longest = int(runs.lengths.max(initial=0))
        if not 0 < longest < window + skip:
            return
        if crossing and not padded:
            raise NothingToSample(
                f"No stream is as long as a slice of {window}: the longest has {longest} steps. "
                "Write more, shorten the slices, or raise max_size."
            )
        self._refuse_interleaved(window + skip)
        if skip:
            raise NothingToSample(
                f"skip_last={skip} leaves nothing to draw: that takes an episode of "
                f"{window + skip} steps, and the longest has {longest}. Write more, or lower it."
            )
        if not padded:
            raise NothingToSample(
                f"No trajectory is as long as a slice of {window}: the longest has {longest} "
                "steps. Write more, shorten the slices, pad with strict_length=False, or let them "
                "run on with cross_episodes=True. Whole episodes are written with extend(), since "
                "add() stores one step."
            )

    def look_for_interleaving(self, window: int) -> None:
        """Slices of one step may be right, so this waits for as many new rows as it has read."""
        head = self._timeline.clock.item(0, HEAD)
        if head >= self._next_look:
            self._refuse_interleaved(window)
            self._next_look = head + min(len(self._timeline), MOST_ROWS)

    def _refuse_interleaved(self, window: int) -> None:
        """Raise if the newest rows are short runs of trajectories that go on later."""
        table, timeline, key = self._table, self._timeline, self._table.rule.trajectory
        if key is None or timeline.streams > 1:
            return
        ids = newest_ids(table)
        are_short = timeline.steps_ahead(ids, window).max() < window
        if are_short and len(resumptions(table, ids)[0]):
            raise ValueError(
                f"The trajectories in {spell(key)} are interleaved, so no {window} "
                f"consecutive rows belong to one. {MEND}"
            )
