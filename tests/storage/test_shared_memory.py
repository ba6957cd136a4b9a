import itertools
import multiprocessing
import os
import random
import time

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from rbpipe import (
    LazyMemmapStorage,
    LazyTensorStorage,
    PrioritizedSampler,
    PrioritizedSliceSampler,
    ReplayBuffer,
    ReplayLoader,
    SamplerWithoutReplacement,
)
from rbpipe.kernels.counters import DIRTY
from tests.support import batches_of, eventually, filled, flat, numbered, transitions

FORK = multiprocessing.get_context("fork")


def run(target, *args, context=FORK):
    process = context.Process(target=target, args=args)
    process.start()
    process.join()
    assert process.exitcode == 0


def act(buffer, stream):
    for start in range(0, 30, 3):
        rows = transitions(3, start).set("word", [f"{stream}:{start + i}" for i in range(3)])
        buffer.extend(rows, stream=stream)
    rows = buffer[:]
    buffer.update_priority(rows, (rows["x"] % 5 != 0).float())
    buffer.sampler.beta = 0.75
    with pytest.raises(ValueError, match="lacks"):
        buffer.add({"x": 1}, stream=stream)


@pytest.mark.parametrize(
    ("method", "storage"),
    [
        ("fork", LazyTensorStorage),
        ("fork", LazyMemmapStorage),
        ("spawn", LazyTensorStorage),
        ("forkserver", LazyMemmapStorage),
    ],
)
def test_rows_edges_text_and_priorities_from_an_actor_are_seen_at_once(method, storage):
    buffer = ReplayBuffer(
        storage=storage(24, ndim=2, streams=2, shared=True, share_next=True),
        sampler=PrioritizedSliceSampler(slice_len=3, eps=0),
    )
    run(act, buffer, 1, context=multiprocessing.get_context(method))
    batch = buffer.sample(300)
    assert set(batch["x"][::3].tolist()) == {21, 22, 26, 27}
    assert batch["word"] == [f"1:{x}" for x in batch["x"].tolist()]
    assert batch["next", "observation"].equal(transitions(30)["next", "observation"][batch["x"]])
    assert (len(buffer), buffer.sampler.beta) == (12, 0.75)


@pytest.mark.parametrize(
    "loader",
    [lambda b: ReplayLoader(b, num_workers=2), lambda b: DataLoader(b, None, num_workers=1)],
)
def test_loader_workers_see_new_rows_and_priorities(loader):
    storage, sampler = LazyTensorStorage(9, shared=True), PrioritizedSampler(eps=0)
    buffer = filled({"word": ["old"]}, storage=storage, sampler=sampler, batch_size=4)
    batches = iter(loader(buffer))
    assert next(batches)["word"] == ["old"] * 4
    buffer.add({"word": "new"})
    buffer.update_priority([0], [0.0])
    assert list(itertools.islice(batches, 8))[-1]["word"] == ["new"] * 4


def test_a_stock_dataloader_refuses_to_split_an_epoch_of_changing_rows():
    storage = LazyTensorStorage(999, shared=True)
    buffer = filled(
        numbered(99), storage=storage, sampler=SamplerWithoutReplacement(), batch_size=1
    )
    loader = DataLoader(buffer, None, num_workers=2)
    assert sorted(flat(loader)) == list(range(99))
    with batches_of(loader) as batches, pytest.raises(RuntimeError, match="Use ReplayLoader"):
        for _ in batches:
            buffer.add({"x": 0})


def test_processes_that_sample_one_buffer_draw_different_batches():
    buffer, drawn = (
        filled(numbered(999), storage=LazyTensorStorage(999, shared=True)),
        FORK.SimpleQueue(),
    )
    buffer.sample(1)
    for _ in range(2):
        run(lambda: drawn.put(buffer.sample(9)["x"].tolist()))
    assert len({tuple(drawn.get()), tuple(drawn.get()), tuple(buffer.sample(9)["x"].tolist())}) == 3


def test_a_load_in_one_process_replaces_the_rows_for_all(tmp_path):
    filled(numbered(3, start=50), capacity=9).dumps(tmp_path)
    buffer = filled(numbered(9), storage=LazyTensorStorage(9, shared=True))
    run(buffer.loads, tmp_path)
    assert buffer[:]["x"].tolist() == [50, 51, 52]


def counter_row(counter):
    """16 kB, with the counter in every field."""
    return {key: torch.full((1024,), counter, dtype=torch.int32) for key in "abcd"}


def torn(batch):
    rows = torch.cat([batch[key] for key in "abcd"], dim=1)
    return int((rows.amin(1) != rows.amax(1)).sum())


def write_for_ever(buffer):
    for counter in itertools.count():
        buffer.add(counter_row(counter))


@pytest.mark.parametrize("rows", [20_000, pytest.param(10_000_000, marks=pytest.mark.soak)])
def test_a_reader_beside_a_writing_process_sees_no_torn_row(rows):
    buffer = ReplayBuffer(storage=LazyTensorStorage(16, shared=True), batch_size=50, prefetch=1)
    writer = FORK.Process(target=write_for_ever, args=(buffer,))
    writer.start()
    try:
        eventually(lambda: len(buffer))
        sampled, before = 0, buffer.stats()["written"]
        while sampled < rows or buffer.stats()["written"] < before + 1000:
            assert not torn(buffer.sample())
            sampled += 50
    finally:
        writer.kill()
        writer.join()


def rich_rows(start, count):
    counters = torch.arange(start, start + count, dtype=torch.int32)[:, None]
    rows = {key: counters.expand(count, 1024) for key in "abcd"}
    following = {"a": (counters + 1).expand(count, 1024), "done": counters % 7 == 6}
    return {**rows, "state": rows["a"], "word": [str(int(c)) for c in counters], "next": following}


def churn(buffer, stream, started):
    buffer.end_episodes(stream=stream)
    for step in itertools.count():
        buffer.extend(rich_rows(step * 40, 40), stream=stream)
        batch = buffer.sample()
        buffer.update_priority(batch, torch.rand(len(batch)) + 0.1)
        buffer.update_rows(batch.set("state", -batch["state"]), "state")
        started.value = 1


@pytest.mark.filterwarnings("ignore:share_next")
@pytest.mark.parametrize("compress", [[], ["a", "state"]], ids=["plain", "compressed"])
@pytest.mark.parametrize("kills", [20, pytest.param(600, marks=pytest.mark.soak)])
def test_a_killed_writer_blocks_no_one_and_leaves_no_half_row(kills, compress):
    shape = {"ndim": 2, "streams": 2, "share_next": True, "compress": compress}
    buffer = ReplayBuffer(
        storage=LazyTensorStorage(128, shared=True, **shape),
        sampler=PrioritizedSliceSampler(slice_len=2, truncated_key=None),
        batch_size=64,
    )
    buffer.extend(rich_rows(0, 7), stream=0)
    buffer.update_rows(buffer.sample(), "state")
    pause, died_mid_change = random.Random(0), 0
    while kills > 0 or not died_mid_change:
        started = FORK.RawValue("b")
        writer = FORK.Process(target=churn, args=(buffer, 1, started))
        writer.start()
        eventually(lambda started=started: started.value)
        time.sleep(pause.uniform(0, 0.005))
        writer.kill()
        writer.join()
        kills -= 1
        died_mid_change += buffer._store.counters[DIRTY]
        buffer.extend(rich_rows(0, 7), stream=0)
        slices = buffer.sample()
        assert slices["a"][1::2].equal(slices["a"][::2] + 1)
        for batch in (buffer[:], slices):
            assert not torn(batch)
            assert batch["next", "a"].equal(batch["a"] + 1)
            assert batch["state"].eq(batch["state"][:, :1]).all()
            assert batch["word"] == list(map(str, batch["a"][:, 0].tolist()))


def test_shared_memory_has_no_name_and_so_cannot_outlive_its_users():
    buffer = filled(numbered(9), storage=LazyTensorStorage(9, shared=True))
    mapped = [m.path for m in psutil.Process().memory_maps() if m.path.startswith("/dev/shm/#")]
    assert len(buffer) == 9
    assert mapped
    assert not any(map(os.path.exists, mapped))
