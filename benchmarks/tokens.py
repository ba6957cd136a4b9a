"""Ragged rows of 16 to 8,192 tokens in queues and groups, and ``KeepBest``."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torchrl.data as torchrl
from tensordict import TensorDict, lazy_stack

import rbpipe
from benchmarks.measure import in_turns, medians, seconds
from benchmarks.results import Result, figure, listed, overhead, speedups

ROWS, BATCH, GROUP, TOKEN_BYTES = 4096, 64, 8, 4
SAMPLERS = {
    "groups": lambda: rbpipe.GroupSampler("group", GROUP),
    "a queue": rbpipe.QueueSampler,
    "a queue of groups": lambda: rbpipe.GroupSampler("group", GROUP, queue=True),
}


def run() -> list[Result]:
    return [_memory(), *_groups(), *_queue(), *_keep_best(), *_scale()]


def _rollouts(count: int, first: int = 0, longest: int = 8192) -> dict[str, Any]:
    """Lengths are uniform on a logarithmic scale."""
    lengths = np.exp(np.random.default_rng(first).uniform(np.log(16), np.log(longest), count))
    tokens = torch.ones(int(lengths.astype(int).sum()), dtype=torch.int32)
    fields = {"group": (first + torch.arange(count)) // GROUP, "reward": torch.rand(count)}
    return fields | {"tokens": list(tokens.split(lengths.astype(int).tolist()))}


def _buffer(size: int, **keywords: Any) -> rbpipe.ReplayBuffer:
    storage = rbpipe.LazyTensorStorage(size, ragged=["tokens"])
    return rbpipe.ReplayBuffer(storage=storage, batch_size=BATCH, **keywords)


def _stacked(rows: dict[str, Any]) -> Any:
    each = zip(*rows.values(), strict=True)
    return lazy_stack([TensorDict(dict(zip(rows, row, strict=True))) for row in each])


def _peer(sampler: Any) -> Any:
    return torchrl.ReplayBuffer(
        storage=torchrl.LazyStackStorage(ROWS), sampler=sampler, batch_size=BATCH
    )


def _padded(batch: Any) -> Any:
    """What a training step takes, and rbpipe's batches are."""
    return batch.get("tokens", as_padded_tensor=True), batch["reward"]


def _memory() -> Result:
    buffer, ratios = _buffer(ROWS, sampler=SAMPLERS["groups"]()), []
    for turn in range(11):
        pieces = [_rollouts(BATCH, turn * ROWS + first) for first in range(0, ROWS, BATCH)]
        for rows in pieces:
            buffer.extend(rows)
        held = TOKEN_BYTES * sum(len(row) for rows in pieces for row in rows["tokens"])
        ratios.append(buffer.stats()["bytes"] / held)
    what = "Memory over eleven turns of the ring, against the tokens held"
    return what, f"{min(ratios):.2f}x to {max(ratios):.2f}x", "<= 1.3x", max(ratios) <= 1.3


def _groups() -> list[Result]:
    ours, rows = _buffer(ROWS, sampler=SAMPLERS["groups"]()), _rollouts(ROWS)
    peer = _peer(torchrl.PromptGroupSampler(samples_per_group=GROUP, group_key="group"))
    ours.extend(rows)
    peer.extend(_stacked(rows))
    jobs = {"rbpipe": ours.sample, "TorchRL": lambda: _padded(peer.sample())}
    times = in_turns(jobs | {"TorchRL, not padded": peer.sample})
    return speedups("A batch of 8 groups of 8", times, {"TorchRL": 5, "TorchRL, not padded": 5})


def _draining(buffer: Any, rows: Any, take: Callable[[], Any]) -> Callable[[], float]:
    """Fills the buffer untimed, and times a batch as the mean over half of it."""

    def trial() -> float:
        buffer.empty()
        buffer.extend(rows)
        return seconds(take, 16)

    trial()
    return trial


def _queue() -> list[Result]:
    ours, peer = _buffer(ROWS, sampler=rbpipe.QueueSampler()), _peer(torchrl.ConsumingSampler())
    stacked = _stacked(rows := _rollouts(ROWS))
    trials = {
        "rbpipe": _draining(ours, rows, ours.sample),
        "TorchRL": _draining(peer, stacked, lambda: _padded(peer.sample())),
        "TorchRL, not padded": _draining(peer, stacked, peer.sample),
    }
    return speedups(
        "A batch of 64 from a queue", medians(trials, 9), dict.fromkeys(list(trials)[1:], 5)
    )


def _keep_best() -> Iterator[Result]:
    size = 10_000
    ours = rbpipe.ReplayBuffer(
        storage=rbpipe.LazyTensorStorage(size), retention=rbpipe.KeepBest("score")
    )
    writer = torchrl.TensorDictMaxValueWriter(rank_key="score")
    peer = torchrl.TensorDictReplayBuffer(storage=torchrl.LazyTensorStorage(size), writer=writer)

    def writing(write: Callable[[Any], Any], shape: tuple[int, ...]) -> Callable[[], Any]:
        """Scores drift upwards, as a learner's do, so that about half of the new rows stay."""
        rows, steps = TensorDict({"x": torch.rand(*shape, 40)}, shape), rows_written[write.__self__]  # type: ignore[attr-defined]
        noise, count = itertools.cycle(torch.rand(999, *shape)), rows.numel()

        def job() -> None:
            steps[0] += count
            write(rows.copy().set("score", next(noise) + steps[0] / (8 * size)))

        return job

    rows_written = {ours: [0], peer: [0]}
    for buffer in rows_written:
        for _ in range(8):
            writing(buffer.extend, (size // 2,))()
    for what, method, shape in (("256 rows", "extend", (256,)), ("one row", "add", ())):
        jobs = {
            n: writing(getattr(b, method), shape) for n, b in (("rbpipe", ours), ("TorchRL", peer))
        }
        yield from speedups(f"KeepBest, writing {what}", in_turns(jobs), {"TorchRL": 5})


def _scale() -> Iterator[Result]:
    for name, sampler in SAMPLERS.items():
        jobs = {}
        for size in (20_480, 204_800):
            buffer = _buffer(size, sampler=sampler())
            jobs[f"{size:,} rows"] = _draining(buffer, _rollouts(size, longest=32), buffer.sample)
        small, large = jobs
        yield overhead(f"Drawing from {name} at {large}", medians(jobs, 5), small, 1.3, ours=large)
    buffer, rows = _buffer(ROWS, sampler=SAMPLERS["a queue of groups"]()), _rollouts(BATCH)
    yield figure(
        "A queue of groups",
        listed(in_turns({"64 rows in and out": lambda: (buffer.extend(rows), buffer.sample())})),
    )
