"""``make bench-gpu``: batches from RAM to a CUDA device, against TorchRL and a bare pinned copy."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torchrl.data as torchrl
from tensordict import TensorDict

import rbpipe
from benchmarks.measure import Job, in_turns, seconds
from benchmarks.results import Result, duration, figure, listed, machine, speedups, table
from benchmarks.workloads import BATCH, PIXEL_ROWS, ROWS, full_rbpipe, full_torchrl, transitions

PREFETCH, STEP = 4, 0.005
# Turns are long, since each ends by waiting for the device.
ROUNDS, TURN = 7, 0.4


def run(device: torch.device) -> list[Result]:
    small, pixels = transitions(), transitions(1000, pixels=True)
    return [
        *_from_ram("Small rows", small, ROWS, device, bandwidth=False),
        *_from_ram("Pixels", pixels, PIXEL_ROWS, device, bandwidth=True),
        _on_device(small, device),
    ]


def _synchronize(device: torch.device) -> Job:
    return partial(torch.get_device_module(device).synchronize, device)


def _from_ram(
    what: str, rows: TensorDict, size: int, device: torch.device, bandwidth: bool
) -> list[Result]:
    options = {"pin_memory": device.type == "cuda", "prefetch": PREFETCH}
    one_batch, peer = rows[:BATCH], full_torchrl(rows, size, **options)
    host = torch.zeros(one_batch.bytes(), dtype=torch.uint8, pin_memory=options["pin_memory"])
    target = torch.empty_like(host, device=device)
    with full_rbpipe(rows, size, device=device, **options) as ours:
        feeds = {
            "rbpipe": iter(ours).__next__,
            "TorchRL": lambda: peer.sample().to(device, non_blocking=True),
        }
        bare = {"a bare pinned copy": partial(target.copy_, host, non_blocking=True)}
        times = in_turns(feeds | bare, ROUNDS, TURN, _synchronize(device), lead_in=PREFETCH)
        results = speedups(f"{what} to the device", times, {"TorchRL": 3})
        if bandwidth:
            results.append(_bandwidth(what, times, len(host)))
        return [*results, _waiting(what, feeds, one_batch.to(device), device)]


def _bandwidth(what: str, times: dict[str, float], batch_bytes: int) -> Result:
    ours, bare = (batch_bytes / times[name] / 1e9 for name in ("rbpipe", "a bare pinned copy"))
    measured = f"{ours / bare:.0%} (rbpipe {ours:.1f} GB/s, a bare pinned copy {bare:.1f} GB/s)"
    return (
        f"{what}, share of a bare pinned copy's bandwidth",
        measured,
        ">= 90%",
        ours >= 0.9 * bare,
    )


def _waiting(
    what: str, feeds: dict[str, Job], resident: TensorDict, device: torch.device
) -> Result:
    """How much longer a step takes than with a batch that is on the device already.

    Timing ``next`` would miss the time that the device spends waiting for a copy.
    """
    step = _training_step(device)
    feeds = feeds | {"resident": lambda: resident}
    loops = {name: lambda feed=feed: step(feed()) for name, feed in feeds.items()}
    times = in_turns(loops, ROUNDS, TURN, lead_in=PREFETCH)
    alone = times.pop("resident")
    share = times["rbpipe"] / alone - 1
    measured = f"{share:.1%} of the step ({listed(times)}, the step alone {duration(alone)})"
    return f"{what}, waiting beside a 5 ms step", measured, "< 2%", share < 0.02


def _training_step(device: torch.device) -> Callable[[Any], float]:
    """About ``STEP`` seconds of work in a few long kernels, which leave the GIL free."""
    side, synchronize = 2048 if device.type == "cuda" else 128, _synchronize(device)
    weights, trial = (torch.randn(rows, side, device=device) for rows in (side, 4 * side))
    multiply = partial(torch.mm, trial, weights)
    seconds(multiply, 50, synchronize)  # brings the clocks up
    rows = round(len(trial) * STEP / seconds(multiply, 50, synchronize))
    inputs = torch.randn(max(rows, 1), side, device=device)

    def step(batch: Any) -> float:
        # The work depends on the batch, and ends in a wait for the result, as logging a loss does.
        last_value = batch["next", "observation"].flatten()[-1]
        return torch.mm(inputs, weights + last_value)[0, 0].item()

    return step


def _on_device(rows: TensorDict, device: torch.device) -> Result:
    rows = rows.to(device)
    ours = full_rbpipe(rows, storage=rbpipe.LazyTensorStorage(ROWS, device=device))
    peer = full_torchrl(rows, storage=torchrl.LazyTensorStorage(ROWS, device=device))
    contenders = {"rbpipe": ours.sample, "TorchRL": peer.sample}
    times = in_turns(contenders, settle=_synchronize(device))
    return figure("Uniform sample from a storage on the device", listed(times))


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("These benchmarks need a CUDA device, and torch finds none. Try `make bench`.")
    results = run(torch.device("cuda", torch.cuda.current_device()))
    hardware = f"{torch.cuda.get_device_name()}, {torch.get_num_threads()} threads; {machine()}"
    print(hardware, table(results), sep="\n\n")
