"""A buffer on a local Ray: batches against TorchRL's, and a shard's processor time."""

import contextlib
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import ray
import torch
import torchrl.data as torchrl

import rbpipe
from benchmarks.measure import in_turns, medians
from benchmarks.results import Result, figure, listed, speedups
from benchmarks.workloads import BATCH, transitions
from rbpipe.ray.runtime import connect

ROWS, PREFETCH, ROWS_PER_WRITE, CALLS = 200_000, 16, 64, 200


def run() -> list[Result]:
    connect("local")  # first, so that TorchRL does not start a Ray with the default settings
    try:
        return _batches() + _shard_costs()
    finally:
        ray.shutdown()


def _ours(shards: int, **options: Any) -> Any:
    storage = rbpipe.LazyTensorStorage(ROWS)
    buffer = rbpipe.RayReplayBuffer(shards, storage=storage, batch_size=BATCH, **options)
    buffer.extend(transitions(ROWS))
    return buffer


def _theirs(plain_dict: bool, **options: Any) -> Any:
    """Its "distributed" transport is left out: that one cannot be kept to loopback."""
    storage = partial(torchrl.LazyTensorStorage, ROWS)
    buffer = torchrl.RayReplayBuffer(
        storage=storage, batch_size=BATCH, remote_config={"num_cpus": 0}, **options
    )
    rows = transitions(ROWS)
    buffer.extend(rows.flatten_keys("_").to_dict() if plain_dict else rows)
    return buffer


def _batches() -> list[Result]:
    with contextlib.ExitStack() as stack:
        peers = [
            stack.enter_context(contextlib.closing(_theirs(plain_dict, prefetch=depth)))
            for plain_dict in (False, True)
            for depth in (None, 2)
        ]
        contenders = {
            "one shard": stack.enter_context(_ours(1, prefetch=PREFETCH)).sample,
            "two shards": stack.enter_context(_ours(2, prefetch=PREFETCH)).sample,
            "no prefetch": stack.enter_context(_ours(1)).sample,
            "TorchRL": [peer.sample for peer in peers],
        }
        times = in_turns(contenders, rounds=9, turn=0.15, lead_in=2 * PREFETCH)
    what = f"Batch of {BATCH} from Ray"
    return [
        *speedups(f"{what}, prefetch={PREFETCH}", times, {"TorchRL": 2}, ours="one shard"),
        *speedups(f"{what}, prefetch={PREFETCH}", times, {"TorchRL": 2}, ours="two shards"),
        figure(f"{what}, one shard", listed({"no prefetch": times["no prefetch"]})),
    ]


def _shard_costs() -> list[Result]:
    """Processor time in the shard's process, Ray's threads included, and in the caller's."""
    rows, priorities = transitions(ROWS_PER_WRITE), torch.rand(BATCH)
    with _ours(1, sampler=rbpipe.PrioritizedSampler()) as buffer:
        actor = buffer._link.actors[0]
        clocks = {
            "shard": lambda: ray.get(actor.__ray_call__.remote(lambda _: time.process_time())),
            "caller": time.process_time,
        }
        jobs = {
            f"write of {ROWS_PER_WRITE} rows": partial(buffer.extend, rows),
            f"prioritized batch of {BATCH}, not prefetched": buffer.sample,
            f"update of {BATCH} priorities": partial(
                buffer.update_priority, buffer.sample(), priorities
            ),
        }
        results = []
        for what, job in jobs.items():
            trials = {side: partial(_spent, clock, job) for side, clock in clocks.items()}
            results.append(figure(f"Processor time on Ray: {what}", listed(medians(trials, 3))))
        return results


def _spent(clock: Callable[[], float], job: Callable[[], Any]) -> float:
    start = clock()
    for _ in range(CALLS):
        job()
    return (clock() - start) / CALLS
