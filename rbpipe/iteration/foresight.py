"""Planning on the pipeline's thread, while nothing about a buffer changes.

A batch is planned when the one ``prefetch`` places before it is handed out. A plan that is made
sooner is the same unless something changes meanwhile, and is then thrown away. So no result and no
checkpoint depends on how far this has come.
"""

import contextlib
import functools
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from rbpipe.iteration.feed import Feed
from rbpipe.iteration.progress import Pending, Progress
from rbpipe.pipeline.engine import Pipeline
from rbpipe.threads import Promise

# The consumer next frees its last batch. Torch gives up the GIL there, and would have to wait.
_HEAD_START = 1e-4


class Foresight:
    """Goes on after a pass's planned batches, which have all been given to its one thread."""

    def __init__(
        self, feed: Feed, progress: Progress, pipeline: Pipeline, version: int, pinned: bool
    ) -> None:
        self._feed, self._progress, self._pipeline = feed, progress, pipeline
        self._version, self._pinned = version, pinned
        self._first = progress.handed_out
        self._after = progress.pending[-1].number + 1, progress.pending[-1].cursor
        self._early: deque[tuple[Pending, Callable[[], None]]] = deque()  # each with its job
        self._due: deque[Callable[[], None]] = deque()
        self._jobs_at_once, self._is_over = 1, False
        pipeline.call_aside(self._work)

    def take(self, receive: Callable[[Any], Any] | None) -> tuple[Any, Any] | None:
        """The next batch and its ticket, if it is ready and the plan after the last is good.

        After a training step the caches are cold, so each call here costs several microseconds.
        """
        progress, pending = self._progress, self._progress.pending
        if self._is_over or not (self._early and pending):
            return None
        head, (following, job) = pending[0], self._early[0]
        outcomes = head.future and head.future.outcomes
        if not outcomes or outcomes[0].error is not None:
            return None
        batch = outcomes[0].value if receive is None else receive(outcomes[0].value)
        steps = [
            (self._early.popleft,),
            (setattr, following.ticket, "is_early", False),
            (pending.append, following),
            (self._due.append, job),
            (pending.popleft,),
            (setattr, progress, "handed_out", head.number + 1),
            (setattr, progress, "cursor", head.cursor),
        ]
        if not self._feed.hand_over_at(self._version, head.ticket.rows, steps):
            return None
        if len(self._due) >= self._jobs_at_once:
            self._pipeline.call_aside(self._work)
        return batch, head.ticket

    def end(self) -> None:
        """The batches that it has added to the pass are still fetched."""
        self._is_over = True
        if self._due:
            self._pipeline.call_aside(self._fetch_due)

    def _fetch_due(self) -> None:
        while self._due:
            self._due.popleft()()

    def _work(self) -> None:
        time.sleep(_HEAD_START)
        self._fetch_due()
        progress = self._progress
        # It grows as plans prove good, so that few are wasted between frequent writes.
        proven = progress.handed_out - self._first
        at_once = self._pipeline.jobs_at_once(min(len(progress.pending), 2 * proven))
        with contextlib.suppress(Exception):  # the pass meets it again, at that batch's turn
            while len(self._early) <= at_once and self._plan_next():
                pass
        self._jobs_at_once = at_once

    def _plan_next(self) -> bool:
        at, (number, cursor) = self._progress, self._after
        if at.limit is not None and number >= at.limit:
            return False
        step = self._feed.schedule.advance(cursor, at.batch_size, at.rank, at.world, at.cycle)
        if step is None:
            return False
        ticket, future = self._feed.draw_early(step[0]), Promise()
        fetch = functools.partial(ticket.fetch, self._pinned)
        job = functools.partial(future.keep, self._pipeline.run, fetch, at.stage_key(number))
        self._early.append((Pending(number, step[1], ticket, future), job))
        self._after = number + 1, step[1]
        return True
