"""A pass's worker processes, which gather its planned batches and run its stages."""

import functools
from collections import defaultdict
from typing import Any

from rbpipe.kernels.counters import ROW_VERSION
from rbpipe.passes.source import Planned, Source
from rbpipe.pipeline.event_loop import EventLoop
from rbpipe.pipeline.executor import Executor
from rbpipe.pipeline.stage import Stage, stage_settings
from rbpipe.pipeline.workers import WorkerPool, Workers
from rbpipe.sampling.plans import Lapsed, NothingToSample, Overwritten


def borrow(pool: WorkerPool, source: Source, stages: tuple[Stage, ...]) -> Workers:
    """Those of an earlier pass serve if they have the same stages and rows."""
    versions = [store.counters[ROW_VERSION] for store in source.stores if not store.shared]
    answer = functools.partial(_in_worker, source, stages, EventLoop())
    of_members = [runner.settings.stages for runner in getattr(source, "runners", ())]
    return pool.lend(answer, (versions, list(map(stage_settings, [stages, *of_members]))))


def _in_worker(
    source: Source, stages: tuple[Stage, ...], event_loop: EventLoop, state: Any, key: int
) -> tuple[Any, dict[str, float]]:
    seconds = defaultdict[str, float](float)
    batch = Executor(stages, event_loop, seconds).run(source.revive(state).fetch, key)
    return batch, dict(seconds)


def fetch(workers: Workers, seconds: defaultdict[str, float], planned: Planned, key: int) -> Any:
    # If this process writes meanwhile, the worker may read the new rows, or find none left. The
    # batch has then taken a copy, which is sent in their place.
    while True:
        copies = planned.copies
        try:
            batch, spent = workers.call(key, planned.state(), key)
        except (Overwritten, NothingToSample, Lapsed):
            if planned.copies == copies:
                raise
            continue
        for name, amount in spent.items():
            seconds[name] += amount
        if planned.copies == copies:
            return batch
