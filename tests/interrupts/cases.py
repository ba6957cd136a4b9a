"""Buffers, calls on them, and a way to tell their states apart."""

import contextlib
import fcntl
import functools
import os
import struct
import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict

import rbpipe
from rbpipe import LazyTensorStorage, ReplayBuffer
from tests.support import TorchStorage, plain, transitions

LENGTH = 12


@functools.cache
def steps(count, start=0):
    return transitions(count, start).to_dict()


@functools.cache
def both(count, start=0):
    """Two streams, with text."""
    rows = torch.stack([transitions(count, start), transitions(count, start + 100)]).to_dict()
    return rows | {"word": np.char.multiply(rows["x"].numpy().astype(str), 30)}


def objects(count, start=0):
    return [{"x": torch.tensor(start + i)} for i in range(count)]


def rich(**storage):
    """Every structure that a write keeps in step: streams, twins, text, a tree, and history."""
    return ReplayBuffer(
        storage=LazyTensorStorage(2 * LENGTH, ndim=2, streams=2, share_next=True, **storage),
        sampler=rbpipe.PrioritizedSliceSampler(slice_len=2, truncated_key=None),
        views=rbpipe.FrameStack("observation", 2),
        batch_size=4,
        seed=0,
        text="ids",
    )


def flat(storage=LazyTensorStorage, sampler=rbpipe.PrioritizedSampler, **keywords):
    return ReplayBuffer(
        storage=storage(LENGTH), sampler=sampler(), batch_size=4, seed=0, **keywords
    )


def answers(count, start=0):
    x = torch.arange(start, start + count)
    return {"x": x, "prompt": x // 2, "tokens": [torch.arange(n % 3) for n in x]}


def group_queue():
    return ReplayBuffer(
        storage=LazyTensorStorage(64, shared=True, ragged=["tokens"]),
        sampler=rbpipe.GroupSampler("prompt", 2, queue=True),
        batch_size=2,
        prefetch=1,
    )


def over_time():
    """The views that keep something between batches."""
    return [rbpipe.ReturnToGo(0.5), rbpipe.Timestep(), rbpipe.Goal("x", "goal")]


def doubled(batch):
    return batch.set("x", 2 * batch["x"])


async def awaited(batch):
    return batch


class Kind(NamedTuple):
    new: Callable
    rows: Callable


KINDS = {
    "packed": Kind(flat, steps),
    "rich": Kind(rich, both),
    "shared": Kind(lambda: rich(shared=True), both),
    "compressed": Kind(lambda: rich(compress=["observation"]), both),
    "objects": Kind(lambda: flat(rbpipe.ListStorage), objects),
    "device": Kind(lambda: flat(TorchStorage, views=rbpipe.NStep(2, 0.5)), steps),
    "prefetched": Kind(lambda: flat(prefetch=2, transform=doubled), steps),
    "async": Kind(lambda: flat(prefetch=1, transform=[doubled, awaited]), steps),
    "epochs": Kind(
        lambda: flat(sampler=rbpipe.SamplerWithoutReplacement, transform=doubled), steps
    ),
    "timed": Kind(lambda: flat(views=over_time()), steps),
    "best": Kind(lambda: flat(retention=[rbpipe.KeepBest("x"), rbpipe.MaxUses(9)]), steps),
    "queue": Kind(group_queue, answers),
    "lagging": Kind(lambda: flat(priority_lag=1), steps),
    "limited": Kind(lambda: flat(limiter=rbpipe.RateLimiter(1, 1, 1000)), steps),
}


def first_of(rows):
    return {name: first_of(v) if isinstance(v, dict) else v[:, 0] for name, v in rows.items()}


def one_row(kind):
    return TensorDict(steps(1, 16), [1])[0] if KINDS[kind].rows is steps else first_of(both(1, 16))


def changed_rows(buffer):
    batch = buffer[:].flatten()[2:5]
    return batch.set(("next", "done"), ~batch["next", "done"]).set("x", -batch["x"])


def in_use(kind):
    """Wrapped, with priorities, and in the middle of sampling."""
    buffer = KINDS[kind].new()
    buffer.extend(KINDS[kind].rows(9))
    buffer.extend(KINDS[kind].rows(7, 9))
    batch = buffer.sample()
    if isinstance(buffer.sampler, rbpipe.PrioritizedSampler):
        buffer.update_priority(batch, torch.arange(2.0, 6.0))
    return buffer


def as_lists(batch):
    if isinstance(batch, list):
        return [plain(row) for row in batch], plain(batch.info)
    return plain(batch)


def behaviour(buffer, kind):
    """What a user can see of the buffer now, and after another write."""
    seen = [{name: buffer.stats()[name] for name in ("rows", "written", "sampled")}]
    for turn in range(2):
        if len(buffer):
            seen += [as_lists(buffer[:]), [slots.tolist() for slots in buffer.episodes()]]
            seen += [as_lists(buffer.sample()) for _ in range(2)]
            if KINDS[kind].rows is both:
                seen.append(buffer.decode(seen[-1]["word"]))
        buffer.extend(KINDS[kind].rows(5, 50 + 10 * turn * (kind == "queue")))
    buffer.close()
    return seen


def _leaves_its_file_locked(buffer):
    lock = buffer._store.lock
    # This kind of query also reports the asking process's own lock, which a prefetching thread
    # takes rightly, but only while it has the mutex.
    query = struct.pack("hhqqi", fcntl.F_WRLCK, 0, 0, 0, 0)
    with lock.mutex:
        answer = fcntl.fcntl(lock.file.file, fcntl.F_OFD_GETLK, query)
    return struct.unpack("hhqqi", answer)[0] != fcntl.F_UNLCK


def holds_no_lock(buffer, folder):
    """Another thread can take its turn, and no file is locked against another process."""
    is_free = []

    def use():
        # First, since any call on the buffer would release it.
        if buffer.storage.shared and _leaves_its_file_locked(buffer):
            return
        len(buffer)
        sampling = buffer.internals.sampling
        with sampling._turn if sampling else contextlib.nullcontext():
            is_free.append(True)

    other = threading.Thread(target=use, daemon=True)
    other.start()
    other.join(60)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    finally:
        os.close(descriptor)
    return is_free == [True]
