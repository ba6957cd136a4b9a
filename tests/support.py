"""Rows and helpers that many tests use."""

import asyncio
import contextlib
import multiprocessing
import threading
import time

import pytest
import torch
from tensordict import TensorDict
from torch.utils.data import DataLoader

from rbpipe import LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement
from rbpipe.storage.device import DeviceTable
from rbpipe.storage.storages import open_table

# Start methods whose process inherits nothing from the test's.
FRESH_STARTS = ["forkserver", pytest.param("spawn", marks=pytest.mark.soak)]


class TorchStorage(LazyTensorStorage):
    """The accelerator's table, which is all torch calls, on the CPU."""


@open_table.register
def _on_the_cpu(storage: TorchStorage, directory):
    return DeviceTable(directory, torch.device("cpu"))


def numbered(count, start=0):
    return TensorDict({"x": torch.arange(start, start + count)}, [count])


def transitions(count, start=0, episode=5):
    """Row ``t`` observes ``t``, earns ``t + 1``, and ends an episode every ``episode`` steps."""
    steps = torch.arange(start, start + count)
    ends = (steps % episode == episode - 1)[:, None]
    following = {
        "observation": torch.where(ends, -steps[:, None], steps[:, None] + 1).float(),
        "reward": steps[:, None] + 1.0,
        "terminated": ends,
        "truncated": torch.zeros_like(ends),
        "done": ends.clone(),
    }
    fields = {"x": steps, "observation": steps[:, None].float(), "next": following}
    return TensorDict(fields, [count])


def episodes_of(*lengths):
    rows = transitions(sum(lengths), episode=10**6)
    for flag in ("terminated", "done"):
        rows["next", flag][torch.tensor(lengths).cumsum(0) - 1] = True
    return rows


def everything(buffer):
    """The rows held, oldest first, through the views."""
    return buffer.read(buffer[:]["row_id"].sort().values)


def filled(rows, capacity=None, **keywords):
    keywords.setdefault("storage", LazyTensorStorage(capacity or len(rows)))
    keywords.setdefault("seed", 0)
    buffer = ReplayBuffer(**keywords)
    buffer.extend(rows)
    return buffer


def epochs_of(count, batch_size, **keywords):
    keywords.setdefault("sampler", SamplerWithoutReplacement())
    return filled(numbered(count), batch_size=batch_size, **keywords)


async def echo(batch):
    await asyncio.sleep(0)
    return batch


def values(batches, key="x"):
    return [batch[key].tolist() for batch in batches]


def flat(batches, key="x"):
    return [value for batch in batches for value in batch[key].flatten().tolist()]


def plain(batch):
    """A batch as nested lists, for comparing exactly."""
    return {
        name: plain(v) if isinstance(v, TensorDict) else v.tolist() for name, v in batch.items()
    }


@contextlib.contextmanager
def batches_of(loader):
    """Left to the collector after an error, a DataLoader waits 5 s for each of its workers."""
    batches = iter(loader)
    try:
        yield batches
    finally:
        if isinstance(loader, DataLoader):
            batches._shutdown_workers()


def first_batch(loader):
    with batches_of(loader) as batches:
        return next(batches)


def leftovers():
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("rbpipe")]
    return threads + multiprocessing.active_children()


def of_passes():
    """The leftovers but for buffers' event loops, which outlast their passes."""
    return [each for each in leftovers() if each.name != "rbpipe-loop"]


def eventually(condition):
    """Wait for another thread or process. The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


async def eventually_async(condition):
    await asyncio.to_thread(eventually, condition)
