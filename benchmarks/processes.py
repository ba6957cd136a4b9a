"""One process adds single rows while another samples, both as fast as they can."""

import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing import get_context
from multiprocessing.connection import Connection

import cpprb
import torchrl.data as torchrl

import rbpipe
from benchmarks.measure import Job
from benchmarks.results import Result, speedups
from benchmarks.workloads import (
    BATCH,
    ROWS,
    as_cpprb,
    as_numpy,
    as_tensors,
    full_cpprb,
    full_rbpipe,
    full_torchrl,
    single_rows,
    transitions,
)

ROUNDS, TURN = 11, 0.25
FORK = get_context("fork")


def run() -> list[Result]:
    rows = transitions()
    rows["next", "reward"].zero_()  # the writers' rewards are not, so their rows can be told
    ours = full_rbpipe(rows, storage=rbpipe.LazyTensorStorage(ROWS, shared=True))
    theirs = full_torchrl(rows, storage=torchrl.LazyMemmapStorage(ROWS), shared=True)
    peer = full_cpprb(rows, kind=cpprb.MPReplayBuffer, ctx=FORK)
    nested, tensordicts, flat = single_rows(as_numpy), single_rows(), single_rows(as_cpprb)
    times = _in_pairs(
        {
            "rbpipe": (lambda: ours.add(next(nested)), ours.sample),
            "TorchRL": (lambda: theirs.add(next(tensordicts)), theirs.sample),
            "cpprb": (lambda: peer.add(**next(flat)), lambda: as_tensors(peer.sample(BATCH))),
        }
    )
    rewards = [buffer[:]["next", "reward"] for buffer in (ours, theirs)]
    rewards.append(peer.get_all_transitions()["next_reward"])
    if not all(seen.any() for seen in rewards):
        raise RuntimeError("A buffer did not share its writer's rows, so its rates mean nothing.")
    targets = {"TorchRL": 2, "cpprb": 1}
    return [
        *speedups("Shared: add beside a sampler process", times[0], targets),
        *speedups("Shared: sample beside a writer process", times[1], targets),
    ]


def _in_pairs(pairs: dict[str, tuple[Job, Job]]) -> list[dict[str, float]]:
    """Seconds a call for the first and the second jobs. A pair runs at once; pairs take turns."""
    with ExitStack() as stack:
        pipes = {
            name: [stack.enter_context(_process(job)) for job in pair]
            for name, pair in pairs.items()
        }
        readings: dict[str, list[list[float]]] = {name: [] for name in pairs}
        for _ in range(ROUNDS):
            for name, both in pipes.items():
                for pipe in both:
                    pipe.send(TURN)
                readings[name].append([pipe.recv() for pipe in both])
    return [
        {name: statistics.median(turn[side] for turn in turns) for name, turns in readings.items()}
        for side in (0, 1)
    ]


@contextmanager
def _process(job: Job) -> Iterator[Connection]:
    near, far = FORK.Pipe()
    process = FORK.Process(target=_serve, args=(job, far))
    process.start()
    far.close()
    try:
        yield near
    finally:
        process.kill()
        process.join()


def _serve(job: Job, pipe: Connection) -> None:
    while True:
        turn, start, calls = pipe.recv(), time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < turn:
            job()
            calls += 1
        pipe.send(elapsed / calls)
