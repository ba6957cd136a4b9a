"""Why a buffer that holds rows may have no slice to give."""

from typing import NoReturn

from rbpipe.arguments import spell
from rbpipe.kernels.ring import HEAD
from rbpipe.sampling import interleaving, windows
from rbpipe.sampling.plans import NothingToSample, empty_error
from rbpipe.sampling.tree import Weighing
from rbpipe.storage.table import Table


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
            self._next_look = head + min(len(self._timeline), interleaving.MOST_ROWS)

    def _refuse_interleaved(self, window: int) -> None:
        """Raise if the newest rows are short runs of trajectories that go on later."""
        table, timeline, key = self._table, self._timeline, self._table.rule.trajectory
        if key is None or timeline.streams > 1:
            return
        ids = interleaving.newest_ids(table)
        are_short = windows.steps_ahead(timeline, ids, window).max() < window
        if are_short and len(interleaving.resumptions(table, ids)[0]):
            raise ValueError(
                f"The trajectories in {spell(key)} are interleaved, so no {window} "
                f"consecutive rows belong to one. {interleaving.MEND}"
            )
