"""Each kind of sampler, at 1M rows and batch 256."""

from collections import deque
from functools import partial
from typing import Any

import cpprb
import torch
import torchrl.data as torchrl
from tensordict import TensorDict

import rbpipe
from benchmarks.measure import Job, in_turns
from benchmarks.results import Result, speedups
from benchmarks.workloads import (
    BATCH,
    ROWS,
    as_numpy,
    as_tensors,
    full_cpprb,
    full_rbpipe,
    full_torchrl,
    single_rows,
    torchrl_layouts,
    transitions,
)

ALPHA, BETA, SLICE = 0.6, 0.4, 8


def run() -> list[Result]:
    rows = transitions()
    return [*_uniform(rows), *_epoch(rows), *_prioritized(rows), *_slices(rows)]


def _uniform(rows: TensorDict) -> list[Result]:
    peer = full_cpprb(rows)
    contenders = {
        "rbpipe": full_rbpipe(rows).sample,
        "TorchRL": [buffer.sample for buffer in torchrl_layouts(rows)],
        "cpprb": lambda: as_tensors(peer.sample(BATCH)),
    }
    return speedups("Uniform sample", in_turns(contenders), {"TorchRL": 5, "cpprb": 2.5})


def _epoch(rows: TensorDict) -> list[Result]:
    drain = partial(deque, maxlen=0)
    peers = torchrl_layouts(rows, sampler=torchrl.SamplerWithoutReplacement)
    contenders = {
        "rbpipe": partial(drain, full_rbpipe(rows, sampler=rbpipe.SamplerWithoutReplacement())),
        "TorchRL": [partial(drain, buffer) for buffer in peers],
    }
    return speedups("Epoch without replacement", in_turns(contenders, rounds=5), {"TorchRL": 5})


def _prioritized(rows: TensorDict) -> list[Result]:
    priorities = torch.rand(BATCH) + 0.01
    numpy_priorities = priorities.numpy()
    ours = full_rbpipe(rows, sampler=rbpipe.PrioritizedSampler(ROWS, ALPHA, BETA))
    peers = torchrl_layouts(rows, sampler=partial(torchrl.PrioritizedSampler, ROWS, ALPHA, BETA))
    peer = full_cpprb(rows, kind=cpprb.PrioritizedReplayBuffer, alpha=ALPHA)

    def with_torchrl(buffer: Any) -> None:
        _, info = buffer.sample(return_info=True)
        buffer.update_priority(info["index"], priorities)

    def with_cpprb() -> None:
        batch = peer.sample(BATCH, beta=BETA)
        as_tensors(batch)
        peer.update_priorities(batch["indexes"], numpy_priorities)

    contenders = {
        "rbpipe": lambda: ours.update_priority(ours.sample(), priorities),
        "TorchRL": [partial(with_torchrl, buffer) for buffer in peers],
        "cpprb": with_cpprb,
    }
    what = "Prioritized sample plus update"
    return speedups(what, in_turns(contenders), {"TorchRL": 6, "cpprb": 4})


def _slices(rows: TensorDict) -> list[Result]:
    sampler = partial(torchrl.SliceSampler, slice_len=SLICE, end_key=("next", "done"))
    peers = [full_torchrl(rows, sampler=sampler(cache_values=cache)) for cache in (False, True)]
    contenders = {
        "rbpipe": rbpipe_slices(rows, ROWS),
        "TorchRL": [partial(_add_and_sample, buffer, single_rows()) for buffer in peers],
    }
    return speedups("Add plus 32 slices of 8", in_turns(contenders), {"TorchRL": 30})


def rbpipe_slices(rows: TensorDict, size: int) -> Job:
    buffer = full_rbpipe(rows, size, sampler=rbpipe.SliceSampler(slice_len=SLICE))
    return partial(_add_and_sample, buffer, single_rows(as_numpy))


def _add_and_sample(buffer: Any, new_rows: Any) -> None:
    buffer.add(next(new_rows))
    buffer.sample()
