"""What TorchRL's names and behaviour cost, against rbpipe's own classes and against TorchRL."""

from typing import Any

import torch
import torchrl.data

import rbpipe
import rbpipe.torchrl
from benchmarks.measure import in_turns
from benchmarks.results import Result, overhead, speedups
from benchmarks.workloads import BATCH, ROWS, transitions

KINDS = {
    "Uniform": lambda rl: rl.RandomSampler(),
    "Prioritized": lambda rl: rl.PrioritizedSampler(ROWS, 0.6, 0.4),
    "Epochs": lambda rl: rl.SamplerWithoutReplacement(),
    "Slices of 8": lambda rl: rl.SliceSampler(
        slice_len=8, **{"cache_values": True} if rl is not rbpipe else {}
    ),
}


def _full(rl: Any, make_sampler: Any, rows: torch.Tensor) -> Any:
    storage = rl.LazyTensorStorage(ROWS)
    buffer = rl.TensorDictReplayBuffer(storage=storage, sampler=make_sampler(rl), batch_size=BATCH)
    for _ in range(ROWS // len(rows)):
        buffer.extend(rows.clone())
    return buffer


def run() -> list[Result]:
    libraries = {"the layer": rbpipe.torchrl, "rbpipe": rbpipe, "TorchRL": torchrl.data}
    results, rows = [], transitions()
    for what, make in KINDS.items():
        times = in_turns({name: _full(rl, make, rows).sample for name, rl in libraries.items()})
        results.append(overhead(f"{what}, in the layer", times, "rbpipe", 1.15, "the layer"))
        results += speedups(f"{what}, in the layer", times, {"TorchRL": 1}, "the layer")
    return results
