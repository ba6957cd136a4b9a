"""The usual call, and the slowest one in a thousand."""

import time

import numpy as np

from benchmarks.measure import Job
from benchmarks.results import Result, duration, figure
from benchmarks.workloads import as_numpy, full_rbpipe, full_torchrl, single_rows, transitions

CALLS, ROUNDS = 2000, 15


def run() -> list[Result]:
    rows = transitions()
    ours, peer = full_rbpipe(rows), full_torchrl(rows)
    dicts, tensordicts = single_rows(as_numpy), single_rows()
    adds = {
        "rbpipe": lambda: ours.add(next(dicts)),
        "TorchRL": lambda: peer.add(next(tensordicts)),
    }
    return [_tail("add", adds), _tail("sample", {"rbpipe": ours.sample, "TorchRL": peer.sample})]


def _each_call(job: Job) -> np.ndarray:
    moments = [time.perf_counter()]
    for _ in range(CALLS):
        job()
        moments.append(time.perf_counter())
    return np.diff(moments)


def _tail(what: str, jobs: dict[str, Job]) -> Result:
    turns = [{name: _each_call(job) for name, job in jobs.items()} for _ in range(ROUNDS + 1)]
    parts = []
    for name in jobs:
        median, tail = np.percentile([turn[name] for turn in turns[1:]], [50, 99.9])
        parts.append(f"{name} {duration(median)} and {duration(tail)}")
    return figure(f"One {what}: the median and p99.9", ", ".join(parts))
