import asyncio
import itertools
import multiprocessing
import os
import random
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import rbpipe
from rbpipe import (
    GroupSampler,
    LazyTensorStorage,
    ListStorage,
    MaxStaleness,
    QueueSampler,
    ReplayBuffer,
    ReplayLoader,
)
from tests.support import (
    FRESH_STARTS,
    TorchStorage,
    eventually,
    eventually_async,
    filled,
    first_batch,
    flat,
    leftovers,
    numbered,
    values,
)

FORK = multiprocessing.get_context("fork")


def queue(capacity=200, shared=False, **keywords):
    keywords = {"sampler": QueueSampler(), "batch_size": 8, "prefetch": 4} | keywords
    return ReplayBuffer(storage=LazyTensorStorage(capacity, shared=shared), **keywords)


def groups(capacity, batch_size=8, **keywords):
    sampler = GroupSampler("prompt", 4, queue=True)
    return queue(capacity, sampler=sampler, batch_size=batch_size, **keywords)


def answers(*prompts, start=0):
    return {"prompt": list(prompts), "x": torch.arange(start, start + len(prompts))}


def test_two_consumers_a_save_and_a_load_give_each_row_once(tmp_path):
    buffer = queue()
    buffer.extend(numbered(200))
    consumers = iter(buffer), iter(buffer)
    seen = flat(next(consumers[turn % 2]) for turn in range(7))
    buffer.dumps(tmp_path)
    resumed = queue()
    resumed.loads(tmp_path)
    resumed.finish()
    both = itertools.zip_longest(resumed, resumed)
    seen += flat(batch for pair in both for batch in pair if batch is not None)
    assert sorted(seen) == list(range(200))
    assert len(resumed) == 0


def test_a_break_and_another_size_keep_the_order():
    buffer, seen = queue(), []
    buffer.extend(numbered(101))
    for _ in range(3):
        for batch in buffer:
            seen += batch["x"].tolist()
            break
    seen += flat([buffer.sample(), buffer.sample(3), buffer.sample()])
    buffer.finish()
    with pytest.raises(rbpipe.BufferFinished):
        while True:
            seen += buffer.sample()["x"].tolist()
    assert seen == list(range(101))


@pytest.mark.parametrize("storage", [ListStorage, TorchStorage])
def test_other_storages_queue_too(storage):
    buffer = ReplayBuffer(storage=storage(4), sampler=QueueSampler(), batch_size=3)
    for start in range(0, 12, 3):
        buffer.extend([{"x": torch.tensor(start + n)} for n in range(3)])
        assert [row["x"] for row in buffer.sample()] == [start, start + 1, start + 2]


def test_a_full_queue_makes_writers_wait_and_an_empty_one_consumers():
    buffer = queue(16)

    def produce():
        for start in range(0, 500, 5):
            buffer.extend(numbered(5, start))
        buffer.finish()

    producer = threading.Thread(target=produce)
    producer.start()
    assert flat(buffer) == list(range(500))
    producer.join()


def test_a_wait_that_times_out_says_what_it_was_for():
    buffer = groups(12)
    buffer.extend(answers(*"aaaabb"))
    with pytest.raises(
        TimeoutError, match=r"batch of 8 rows: of 6 .* 4 can be drawn, 2 are in groups"
    ):
        buffer.sample(timeout=0.01)
    buffer.extend(answers(*"bbcccc"))
    with pytest.raises(TimeoutError, match="room in the queue, which holds 12 rows; nothing was"):
        buffer.add({"prompt": "d", "x": 0}, timeout=0.01)
    assert (buffer.stats()["written"], buffer.stats()["queue_depth"]) == (12, 12)


def test_rows_that_an_idle_pass_has_reserved_do_not_wedge_a_full_queue():
    buffer = queue(24)
    buffer.extend(numbered(24))
    idle = iter(buffer)
    assert flat([next(idle)]) == list(range(8))
    buffer.extend(numbered(8, 24))
    assert flat([buffer.sample(16, timeout=60)]) == list(range(8, 24))
    assert flat([next(idle)]) == list(range(24, 32))


def test_groups_come_whole_in_the_order_that_they_became_so_and_a_straggler_blocks_none():
    buffer, seen = groups(16), []
    buffer.extend(answers("late", "late", "late"))
    for first in range(0, 20, 2):
        for prompt in [first, first + 1] * 3 + [first + 1, first]:
            buffer.add({"prompt": str(prompt), "x": prompt}, timeout=0)
        batch = buffer.sample(timeout=0)
        buffer.extend(answers(f"lost {first}"), timeout=0)
        assert batch.shape == (2, 4) and batch.names == [None, None]
        seen += batch["x"].tolist()
    assert seen == [[prompt] * 4 for first in range(0, 20, 2) for prompt in (first + 1, first)]
    stats = buffer.stats()
    assert stats["dropped/incomplete"] + stats["incomplete_rows"] == 13
    assert stats["dropped_incomplete_groups"] == stats["dropped/incomplete"] - 2 > 0


def test_random_groups_are_equally_likely_and_go_whole():
    buffer = ReplayBuffer(storage=LazyTensorStorage(13), sampler=GroupSampler("prompt", 3), seed=0)
    for _ in range(3):
        buffer.extend({"prompt": torch.arange(4.0)[:, None].expand(4, 2)})
    buffer.extend({"prompt": torch.full((2, 2), 9.0)})
    counts = buffer.sample(9000)["prompt"][:, 0, 0].long().bincount().tolist()
    assert counts == [0, *[pytest.approx(1000, abs=100)] * 3]


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda buffer: buffer.extend(answers(1.0, 1.0, 1.0)), "'prompt' is 1.0 would have 5 rows"),
        (lambda buffer: buffer.extend(answers(2.0, float("nan"))), "NaN in 'prompt'"),
        (lambda buffer: buffer.extend(answers(*np.arange(2.0, 15).tolist())), "can never fit"),
        (lambda buffer: buffer.update_rows(buffer[:], "prompt"), "cannot be updated"),
        (lambda buffer: buffer.sample(6), "size=4 must divide it"),
        (lambda buffer: buffer.sample(16), "never give a batch of 16"),
        (lambda buffer: buffer.sample((2, 4)), "of set sizes"),
        (lambda buffer: groups(3, batch_size=4), "can never be whole"),
        (lambda buffer: groups(9).add({"x": 1}), "GroupSampler names the field 'prompt'"),
        (lambda buffer: first_batch(DataLoader(buffer, None, num_workers=1)), "Use ReplayLoader"),
        (lambda buffer: ReplayLoader(buffer, num_workers=1), "shared=True"),
    ],
)
def test_what_cannot_work_is_refused_and_changes_nothing(act, message):
    buffer = groups(12)
    buffer.extend(answers(1.0, 1.0))
    with pytest.raises(ValueError, match=message):
        act(buffer)
    assert (len(buffer), buffer.stats()["written"]) == (2, 2)


def test_a_write_and_a_batch_that_would_wait_for_each_other_are_an_error():
    buffer = queue(10)
    buffer.extend(numbered(5))
    with pytest.raises(ValueError, match="wait for each other for ever"):
        buffer.extend(numbered(6))


def slowly(batch):
    time.sleep(0.001)
    return batch


@pytest.mark.parametrize("workers", [0, 2])
def test_no_stale_row_comes_out_of_the_pipeline_and_no_fresh_one_is_lost(workers):
    buffer = queue(1000, True, retention=MaxStaleness(1), transform=slowly, batch_size=4)
    batches, written, seen = iter(ReplayLoader(buffer, num_workers=workers)), 0, []
    for version in range(30):
        buffer.version = version
        buffer.extend(numbered(12, written).set("policy_version", torch.full((12,), version)))
        batch, written = next(batches), written + 12
        assert batch["policy_version"].eq(max(version - 1, 0)).all()
        seen += batch["x"].tolist()
    stats = buffer.stats()
    assert seen == sorted(set(seen))
    assert len(seen) + stats["dropped/MaxStaleness"] + stats["queue_depth"] == written
    assert (stats["lag_mean"], stats["lag_max"]) == (1, 1)


def reserve_and_die(buffer):
    buffer.sample()
    os._exit(0)


@pytest.mark.parametrize("method", ["fork", *FRESH_STARTS])
def test_rows_that_a_dead_consumer_had_reserved_come_back_first(method):
    buffer = queue(shared=True)
    buffer.extend(numbered(100))
    consumer = multiprocessing.get_context(method).Process(target=reserve_and_die, args=(buffer,))
    consumer.start()
    consumer.join()
    assert flat(buffer.sample() for _ in range(6)) == list(range(8, 56))


def produce(buffer, number, rows, written, allowed):
    """Each write notes itself first, so that whoever goes on after a kill repeats no row."""
    while (start := int(written[number])) < rows:
        eventually(lambda: written[:2].sum() < allowed)
        written[number] = start + 64
        x = torch.arange(start, start + 64) + number * rows
        buffer.extend({"x": x, "prompt": x // 4})
        written[2:][x] = 1


def consume(buffer, counts):
    for batch in buffer:
        counts[batch["x"].flatten()] += 1


@pytest.mark.parametrize("sampler", [QueueSampler, lambda: GroupSampler("prompt", 4, queue=True)])
@pytest.mark.parametrize("rows", [19_200, pytest.param(512_000, marks=pytest.mark.soak)])
def test_killed_producers_and_consumers_lose_only_what_they_held_and_repeat_nothing(sampler, rows):
    buffer = queue(1024, True, sampler=sampler(), batch_size=32, prefetch=3)
    buffer.extend({"x": torch.zeros(32, dtype=torch.int64), "prompt": torch.arange(32) // 4})
    buffer.sample(32)  # so that no process must compile
    written = torch.zeros(2 + 2 * rows, dtype=torch.int64).share_memory_()
    counts = torch.zeros(2, 2 * rows, dtype=torch.int64).share_memory_()
    allowed = torch.tensor(8000).share_memory_()  # or they could finish between two kills
    jobs = [(produce, (buffer, n, rows, written, allowed)) for n in (0, 1)]
    jobs += [(consume, (buffer, counts[n])) for n in (0, 1)]

    def started(job):
        (process := FORK.Process(target=jobs[job][0], args=jobs[job][1])).start()
        return process

    processes, kills, rng = list(map(started, range(4))), [0] * 4, random.Random(0)
    try:
        while written[:2].min() < rows:
            target = int(written[:2].sum()) + rng.randrange(1, 4000)
            allowed.fill_(target + 4000)
            eventually(lambda target=target: written[:2].sum() >= min(target, 2 * rows))
            # In turn a producer and a consumer.
            processes[job := 2 * (sum(kills) % 2) + rng.randrange(2)].kill()
            processes[job].join()
            processes[job], kills[job] = started(job), kills[job] + 1
        allowed.fill_(4 * rows)
        for process in processes[:2]:
            process.join()
        buffer.finish()
        for process in processes[2:]:
            process.join()
            assert process.exitcode == 0
    finally:
        for process in processes:
            process.kill()
    lost = int(((counts.sum(0) == 0) & (written[2:] == 1)).sum())
    print(f"{int(counts.sum()):,} rows, kills {kills}, {lost} lost with their consumer")
    assert counts.sum(0).max() == 1
    assert min(sum(kills[:2]), sum(kills[2:])) > 0
    assert lost <= 32 * sum(kills[2:])
    assert buffer.stats()["queue_depth"] == 0


async def test_coroutines_wait_for_room_in_turn_without_blocking_their_loop():
    buffer = queue(8, batch_size=4)

    async def produce():
        await asyncio.gather(*(buffer.add_async({"x": x}) for x in range(100)))
        buffer.finish()

    producer = asyncio.create_task(produce())
    assert flat([batch async for batch in buffer]) == list(range(100))
    await producer


async def test_a_cancelled_write_has_written_nothing():
    buffer = queue(8)
    assert (await buffer.extend_async(numbered(8))).tolist() == list(range(8))
    waiting = asyncio.create_task(buffer.extend_async(numbered(8, 100)))
    await asyncio.sleep(0.01)
    with pytest.raises(TimeoutError, match="room in the queue"):
        await buffer.extend_async(numbered(8, 200), timeout=0.01)
    assert values([buffer.sample()]) == [list(range(8))]
    waiting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await waiting
    assert (len(buffer), buffer.stats()["written"]) == (0, 8)


@pytest.mark.parametrize("shared", [False, True])
async def test_a_coroutine_does_not_block_on_the_lock_either(shared):
    buffer, holding, done = queue(shared=shared), FORK.Event(), FORK.Event()

    def hold():
        with buffer._store.lock:
            holding.set()
            done.wait()

    (holder := (FORK.Process if shared else threading.Thread)(target=hold)).start()
    holding.wait()
    writing = asyncio.create_task(buffer.add_async({"x": 1}))
    await asyncio.sleep(0.01)
    assert not writing.done()
    done.set()
    assert await writing == 0
    holder.join()


async def test_a_coroutine_waits_for_the_limiter_too():
    buffer = ReplayBuffer(
        storage=LazyTensorStorage(9), limiter=rbpipe.RateLimiter(1, 1, 1, timeout=0.01)
    )
    with pytest.raises(TimeoutError, match="rate limiter"):
        for x in range(9):
            await buffer.add_async({"x": x})
    assert len(buffer) == 2


@pytest.mark.parametrize(
    "names", [[1, "one"], [[1], [1, 2], [1, 2, 3]], [np.arange(2, dtype=np.int32), [2, 3]]]
)
def test_a_lists_rows_find_their_group_whatever_was_written_with_them(names):
    sampler = GroupSampler("prompt", 2, queue=True)
    buffer = ReplayBuffer(storage=ListStorage(8), sampler=sampler)
    rows = [{"prompt": name, "x": x} for x, name in enumerate(names)]
    buffer.extend(rows)
    for row in rows:
        buffer.add(row)
        assert [each["x"] for each in buffer.sample(2, timeout=0)] == [row["x"]] * 2


@pytest.mark.parametrize(
    ("storage", "versions", "lag"),
    [
        (lambda: ListStorage(4), [1, 2], 2),
        (lambda: LazyTensorStorage(4, ragged=["policy_version"]), [[1, 2], []], 2),
        (lambda: LazyTensorStorage(4), torch.zeros(2, 0), None),
        (lambda: LazyTensorStorage(4), ["v1", "v2"], None),
        (lambda: ListStorage(4), [None, "v2"], None),
    ],
)
def test_a_queue_gives_the_lag_of_the_rows_that_have_a_version(storage, versions, lag):
    buffer = ReplayBuffer(storage=storage(), sampler=QueueSampler())
    buffer.extend([{"policy_version": version} for version in versions])
    buffer.version = 3
    assert len(buffer.sample(2)) == 2
    assert buffer.stats().get("lag_max") == lag


@pytest.mark.parametrize("storage", [LazyTensorStorage, ListStorage])
def test_a_version_that_is_text_is_refused_by_name(storage):
    buffer = ReplayBuffer(storage=storage(4), retention=MaxStaleness(1))
    with pytest.raises(ValueError, match="MaxStaleness needs numbers in 'policy_version'"):
        buffer.add({"policy_version": "v1"})


@pytest.mark.parametrize("prefetch", [0, 2])
async def test_a_cancelled_anext_loses_no_batch_though_the_thread_had_it_ready(prefetch):
    ready = []
    options = {"sampler": QueueSampler(), "batch_size": 2, "prefetch": prefetch}
    buffer = filled(numbered(6), transform=lambda batch: ready.append(1) or batch, **options)
    waiting = asyncio.ensure_future(anext(aiter(buffer)))
    await asyncio.sleep(0)
    eventually(lambda: ready)
    time.sleep(0.05)  # the loop is busy, so the coroutine cannot have had it
    waiting.cancel()
    await asyncio.wait([waiting])
    await eventually_async(lambda: not leftovers())
    buffer.finish()
    assert values([batch async for batch in buffer]) == [[0, 1], [2, 3], [4, 5]]


def raise_rewards(buffer):
    rows = buffer[:]
    buffer.update_rows(rows.set("x", rows["x"] + 10), "x")


@pytest.mark.parametrize("how", ["here", "in another process", "before a save"])
def test_an_update_reaches_rows_that_are_prefetched(how):
    buffer = queue(shared=True, batch_size=1, transform=torch.clone)
    buffer.extend(numbered(4))
    assert buffer.sample()["x"] == 0
    eventually(
        lambda: all(each.promise.outcomes for each in buffer.internals.sampling.progress.pending)
    )
    if how == "in another process":
        (other := FORK.Process(target=raise_rewards, args=(buffer,))).start()
        other.join()
    else:
        raise_rewards(buffer)
    if how == "before a save":
        buffer.load_state_dict(buffer.state_dict())
    assert flat(buffer.sample() for _ in range(3)) == [11, 12, 13]
    buffer.close()
