"""What TorchRL's names and behaviour cost, against rbpipe's own classes and against TorchRL."""

from functools import partial
from typing import Any

import torch
import torchrl.data

import rbpipe
import rbpipe.torchrl
from benchmarks.measure import in_turns
from benchmarks.results import Result, overhead, speedups
from benchmarks.workloads import BATCH, ROWS, transitions

PAIR = {"the layer": rbpipe.torchrl, "TorchRL": torchrl.data}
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
    return results + _refills(rows) + _columns(rows)


def _holding(rl: Any, rows: Any, copies: int = 1) -> Any:
    buffer = rl.TensorDictReplayBuffer(storage=rl.LazyTensorStorage(len(rows) * copies))
    for _ in range(copies):
        buffer.extend(rows.clone())
    return buffer


def _refills(rows: Any) -> list[Result]:
    """As in PPO, whose buffer holds one rollout."""
    results = []
    for count in (16, 2048):
        writes = {
            name: partial(_holding(rl, rows[:count]).extend, rows[:count].clone())
            for name, rl in PAIR.items()
        }
        what = f"A write that replaces all {count:,} rows, in the layer"
        results += speedups(what, in_turns(writes), {"TorchRL": 1}, "the layer")
    return results


def _columns(rows: Any) -> list[Result]:
    """TorchRL gives a view, so the mean makes both read the values."""
    results = []
    for held, copies in ((rows[:2048], 1), (rows, ROWS // len(rows))):
        reads = {
            name: partial(_mean_reward, _holding(rl, held, copies)) for name, rl in PAIR.items()
        }
        what = f"The mean of one column of {len(held) * copies:,} rows, in the layer"
        results += speedups(what, in_turns(reads), {"TorchRL": 1}, "the layer")
    return results


def _mean_reward(buffer: Any) -> torch.Tensor:
    return buffer["next", "reward"].mean()
