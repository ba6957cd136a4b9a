"""A pass's worker processes, which gather its planned batches and run its stages."""

import functools
from collections import defaultdict
from typing import Any

from rbpipe.iteration.feed import Feed
from rbpipe.iteration.progress import Progress, Settings
from rbpipe.kernels.random import derive
from rbpipe.pipeline.engine import Pipeline
from rbpipe.pipeline.stage import Stage, stage_settings
from rbpipe.pipeline.workers import Workers
from rbpipe.sampling.plans import Lapsed, NothingToSample, Overwritten


def _in_worker(feed: Feed, stages: tuple[Stage, ...], local: dict[str, Any], *job: Any) -> Any:
    saved, key = job
    if not local:
        local["seconds"] = defaultdict(float)
        local["pipeline"] = Pipeline(stages, local["seconds"])
    local["seconds"].clear()
    return local["pipeline"].run(feed.revive(saved).fetch, key), dict(local["seconds"])


def _via_worker(workers: Workers, seconds: defaultdict[str, float], ticket: Any, key: int) -> Any:
    # If this process writes meanwhile, the worker may read the new rows, or find none left. The
    # ticket has then taken a copy, which is sent in their place.
    while True:
        copies = ticket.copies
        try:
            batch, spent = workers.call(ticket.save(), key)
        except (Overwritten, NothingToSample, Lapsed):
            if ticket.copies == copies:
                raise
            continue
        for name, amount in spent.items():
            seconds[name] += amount
        if ticket.copies == copies:
            return batch


class Delegates:
    """They start when they are first needed, and can start again after ``stop``."""

    def __init__(self, feed: Feed, settings: Settings) -> None:
        self._feed, self._settings = feed, settings
        self._workers: Workers | None = None
        self._copy: Any = None  # what they have a copy of

    def start(self, progress: Progress) -> None:
        """Unless they are running. The place in the pass seeds their global generators."""
        settings, feed = self._settings, self._feed
        if self._workers is None:
            self._copy = feed.copy_version(), stage_settings(settings.stages)
            if settings.idle_workers is not None:
                self._workers = settings.idle_workers.take(self._copy)
        if self._workers is None:
            answer = functools.partial(_in_worker, feed, settings.stages, {})
            key = progress.stage_key(progress.handed_out)
            seeds = [int(derive(key, -1 - worker)) for worker in range(settings.workers)]
            self._workers = Workers(answer, seeds, settings.start_method)

    def job(self, ticket: Any, key: int) -> Any:
        """None if they have been stopped."""
        workers, seconds = self._workers, self._settings.seconds
        return workers and functools.partial(_via_worker, workers, seconds, ticket, key)

    def keep_for_next_pass(self) -> bool:
        """False if they do not persist."""
        idle, workers = self._settings.idle_workers, self._workers
        if idle is None or workers is None:
            return False
        self._workers = None
        idle.keep(self._copy, workers)
        return True

    def stop(self) -> None:
        workers, self._workers = self._workers, None
        if workers is not None:
            workers.stop()
