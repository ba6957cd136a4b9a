"""Buffers of ``rbpipe.torchrl`` as a release's users set them up. Never change one."""

import torch

from rbpipe import torchrl
from tests.released.contents import digest, weights
from tests.released.scenarios import BATCH, CAPACITY, steps


def _as_tuples(start, count):
    step = torch.arange(start, start + count)
    return step, {"pair": (step / 2, step % 2 == 0)}


def _in_streams(start, count):
    return torch.stack([steps(start // 2, count // 2), steps(1000 + start // 2, count // 2)])


def _dense(**keywords):
    keywords.setdefault("storage", torchrl.LazyTensorStorage(CAPACITY))
    return torchrl.TensorDictReplayBuffer(batch_size=BATCH, **keywords)


def _prioritized():
    storage = torchrl.LazyTensorStorage(CAPACITY)
    return torchrl.TensorDictPrioritizedReplayBuffer(
        alpha=0.7, beta=0.5, storage=storage, batch_size=BATCH
    )


def _plain(storage):
    return torchrl.ReplayBuffer(storage=storage(CAPACITY), batch_size=BATCH)


# Each has a function that makes it, and one that makes its rows.
LAYER = {
    "torchrl-prioritized": (_prioritized, steps),
    "torchrl-epochs": (lambda: _dense(sampler=torchrl.SamplerWithoutReplacement()), steps),
    "torchrl-streams": (
        lambda: _dense(
            storage=torchrl.LazyTensorStorage(CAPACITY, ndim=2),
            sampler=torchrl.SliceSampler(slice_len=3),
        ),
        _in_streams,
    ),
    "torchrl-best": (lambda: _dense(writer=torchrl.TensorDictMaxValueWriter("step")), steps),
    "torchrl-compressed": (lambda: _dense(storage=torchrl.CompressedListStorage(CAPACITY)), steps),
    "torchrl-tuples": (lambda: _plain(torchrl.LazyTensorStorage), _as_tuples),
    "torchrl-list": (lambda: _plain(torchrl.ListStorage), lambda *span: list(steps(*span))),
}


def _rows(buffer):
    rows = buffer[:]
    if isinstance(rows, tuple):
        step, nested = rows
        return [step, type(nested["pair"]).__name__, list(nested["pair"])]
    return rows.flatten()[rows["step"].flatten().argsort()]


def holdings(name, buffer):
    """It samples and writes, so it comes last."""
    _, make_rows = LAYER[name]
    found = {"length": len(buffer), "written": buffer.write_count, "rows": digest(_rows(buffer))}
    if name == "torchrl-epochs":
        found["left"] = sorted(step for batch in buffer for step in batch["step"].tolist())
    if name == "torchrl-streams":
        found["slices"] = sorted(set(buffer.sample(36_000)["step"][::3].tolist()))
    buffer.extend(make_rows(120, 10))  # new rows get the highest priority so far
    if name == "torchrl-prioritized":
        found["weights"] = weights(buffer.sample(24_000))
    return found | {"rows after a write": digest(_rows(buffer))}


def run_layer(name, save):
    make, make_rows = LAYER[name]
    torch.manual_seed(7)
    buffer = make()
    buffer.extend(make_rows(0, 60))
    buffer.extend(make_rows(60, 60))
    if name == "torchrl-prioritized":
        buffer.update_priority(torch.tensor([0]), torch.tensor([12.0]))
        buffer.update_priority(torch.arange(CAPACITY), torch.arange(CAPACITY) % 9 + 0.5)
    buffer.sample(), buffer.sample()
    save(buffer)
    return holdings(name, buffer)
