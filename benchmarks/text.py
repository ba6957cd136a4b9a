"""Sampling rows that each have a string."""

import torch
from tensordict import NonTensorStack

from benchmarks.measure import in_turns
from benchmarks.results import Result, overhead, speedups
from benchmarks.workloads import full_rbpipe, full_torchrl, transitions

SIZE, MISSIONS = 20_000, 1000


def run() -> list[Result]:
    rows = transitions(SIZE // 10)
    numbers = torch.randint(MISSIONS, (len(rows),))
    strings = NonTensorStack(*(f"go to the door of room {n}" for n in numbers.tolist()))
    with_numbers, with_strings = (rows.copy().set("mission", v) for v in (numbers, strings))
    buffers = {
        "ids": full_rbpipe(with_strings, SIZE, text="ids"),
        "an integer field": full_rbpipe(with_numbers, SIZE),
        "rbpipe": full_rbpipe(with_strings, SIZE),
        "TorchRL": full_torchrl(with_strings, SIZE),
    }
    # Reading the field counts, so that no contender can put its work off.
    times = in_turns({name: lambda b=b: b.sample()["mission"] for name, b in buffers.items()})
    return [
        overhead('Sample with text="ids"', times, "an integer field", 1, ours="ids"),
        *speedups("Sample with strings", times, {"TorchRL": 3}),
    ]
