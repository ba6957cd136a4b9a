"""Time and memory at 100k, 1M and 10M rows."""

from functools import partial

from tensordict import TensorDict

import rbpipe
from benchmarks.measure import in_new_process, in_turns, resident_growth
from benchmarks.results import Result, figure, listed, overhead
from benchmarks.sampling import rbpipe_slices
from benchmarks.workloads import (
    BATCH,
    as_tensors,
    full_cpprb,
    full_rbpipe,
    full_torchrl,
    transitions,
)

SIZES = {"100k rows": 100_000, "1M rows": 1_000_000, "10M rows": 10_000_000}


def run() -> list[Result]:
    rows = transitions()
    return [*in_new_process(_sample_and_memory), _epoch_start(rows), _slices(rows)]


def _sample_and_memory() -> list[Result]:
    rows, results = transitions(10_000), []
    libraries = {
        "rbpipe": full_rbpipe,
        "TorchRL": partial(full_torchrl, plain_dict=True),
        "cpprb": full_cpprb,
    }
    # Nothing is freed before the end, so that no buffer can hide in memory that another has left.
    kept = [fill(rows, len(rows)) for fill in libraries.values()]
    for label, size in SIZES.items():
        built = {name: resident_growth(partial(f, rows, size)) for name, f in libraries.items()}
        kept.append(built)
        contenders = {name: buffer.sample for name, (buffer, _) in built.items()}
        contenders["cpprb"] = lambda sample=contenders["cpprb"]: as_tensors(sample(BATCH))
        memory = ", ".join(f"{name} {grown / 1e6:,.0f} MB" for name, (_, grown) in built.items())
        results.append(figure(f"Uniform sample at {label}", listed(in_turns(contenders))))
        results.append(figure(f"Resident memory at {label}", memory))
    return results


def _epoch_start(rows: TensorDict) -> Result:
    buffers = {
        label: full_rbpipe(rows, size, sampler=rbpipe.SamplerWithoutReplacement())
        for label, size in SIZES.items()
    }
    times = in_turns({label: lambda b=b: next(iter(b)) for label, b in buffers.items()})
    growth = times["10M rows"] / times["100k rows"]
    measured = f"{growth:.2f}x as long ({listed(times)})"
    # A batch misses more caches in a larger buffer; a pause that grew with the rows would be 100x.
    return "An epoch's first batch at 10M rows, against 100k", measured, "<= 1.5x", growth <= 1.5


def _slices(rows: TensorDict) -> Result:
    jobs = {label: rbpipe_slices(rows, SIZES[label]) for label in ("1M rows", "10M rows")}
    return overhead("Add plus slices at 10M rows", in_turns(jobs), "1M rows", 1.5, ours="10M rows")
