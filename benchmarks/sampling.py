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
from benchmarks.peers import flashbax_sample, sb3_sample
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
        "Stable-Baselines3": sb3_sample(rows),
        "flashbax": flashbax_sample(rows),
    }
    targets = {"TorchRL": 10, "cpprb": 5, "Stable-Baselines3": None, "flashbax": None}
    return speedups("Uniform sample", in_turns(contenders), targets)


def _epoch(rows: TensorDict) -> list[Result]:
    drain = partial(deque, maxlen=0)
    peers = torchrl_layouts(rows, sampler=torchrl.SamplerWithoutReplacement)
    contenders = {
        "rbpipe": partial(drain, full_rbpipe(rows, sampler=rbpipe.SamplerWithoutReplacement())),
        "TorchRL": [partial(drain, buffer) for buffer in peers],
    }
    return speedups("Epoch without replacement", in_turns(contenders, rounds=5), {"TorchRL": 10})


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
        "flashbax": flashbax_sample(rows, priorities),
    }
    what = "Prioritized sample plus update"
    return speedups(what, in_turns(contenders), {"TorchRL": 10, "cpprb": 6, "flashbax": None})


def _slices(rows: TensorDict) -> list[Result]:
    settings = {"slice_len": SLICE, "end_key": ("next", "done")}
    peers = [
        full_torchrl(rows, sampler=kind(**settings, cache_values=cache))
        for kind in (torchrl.SliceSampler, torchrl.StreamingSliceSampler)
        for cache in (False, True)
    ]
    fixed = {
        "rbpipe": full_rbpipe(rows, sampler=rbpipe.SliceSampler(slice_len=SLICE)).sample,
        "TorchRL": peers[1].sample,
    }
    results = speedups("32 slices of 8 from fixed rows", in_turns(fixed), {"TorchRL": 15})
    growing = {
        "rbpipe": rbpipe_slices(rows, ROWS),
        "TorchRL": [partial(_add_and_sample, buffer, single_rows()) for buffer in peers],
    }
    return results + speedups("Add plus 32 slices of 8", in_turns(growing), {"TorchRL": 25})


def rbpipe_slices(rows: TensorDict, size: int) -> Job:
    buffer = full_rbpipe(rows, size, sampler=rbpipe.SliceSampler(slice_len=SLICE))
    return partial(_add_and_sample, buffer, single_rows(as_numpy))


def _add_and_sample(buffer: Any, new_rows: Any) -> None:
    buffer.add(next(new_rows))
    buffer.sample()
