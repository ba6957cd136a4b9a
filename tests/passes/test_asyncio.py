"""Stages on the event loop, and calls from coroutines."""

import asyncio
import gc
import os
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from rbpipe import (
    LazyTensorStorage,
    Mixture,
    QueueSampler,
    ReplayBuffer,
    ReplayLoader,
    Retention,
    SamplerWithoutReplacement,
    Stage,
)
from tests.support import (
    echo,
    epochs_of,
    eventually,
    eventually_async,
    filled,
    flat,
    leftovers,
    numbered,
)


def in_order(count, batch_size=1, **keywords):
    return epochs_of(
        count, batch_size, sampler=SamplerWithoutReplacement(shuffle=False), **keywords
    )


def queue_of(capacity, **keywords):
    return ReplayBuffer(storage=LazyTensorStorage(capacity), sampler=QueueSampler(), **keywords)


def outcomes(batches):
    found = []
    while True:
        try:
            found.append(next(batches)["x"].item())
        except StopIteration:
            return found
        except Exception as error:
            found.append(type(error))


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_request_that_is_cancelled_inside_a_stage_is_that_batchs_error(prefetch):
    async def stage(batch):
        request = asyncio.create_task(asyncio.sleep(0))
        if batch["x"] == 1:
            request.cancel()
        await request
        return batch

    assert outcomes(iter(in_order(3, transform=stage, prefetch=prefetch))) == [0, RuntimeError, 2]


def test_a_stages_failed_task_group_is_raised_once():
    async def ask(x):
        await asyncio.sleep(0)
        assert x != 1

    async def stage(batch):
        async with asyncio.TaskGroup() as group:
            group.create_task(ask(batch["x"]))
        return batch

    assert outcomes(iter(in_order(3, transform=stage))) == [0, ExceptionGroup, 2]


def test_one_loop_serves_every_pass_and_sample_until_the_buffer_closes():
    loops = set()

    async def stage(batch):
        loops.add(asyncio.get_running_loop())
        return batch

    with in_order(3, transform=Stage(stage, 2)) as buffer:
        assert flat(buffer) == flat(ReplayLoader(buffer)) == [0, 1, 2]
        buffer.sample()
        (loop,) = loops
        assert loop.is_running()
    assert loop.is_closed()


def test_a_workers_loop_lasts_as_long_as_it_does():
    loops = []

    async def stage(batch):
        loops.append(asyncio.get_running_loop())
        return len(loops), len(set(loops))

    loader = ReplayLoader(in_order(2, transform=stage), num_workers=1, persistent_workers=True)
    assert [*loader, *loader] == [(1, 1), (2, 1), (3, 1), (4, 1)]


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_decorated_coroutine_function_is_an_async_stage(prefetch):
    assert flat(in_order(3, transform=torch.no_grad()(echo), prefetch=prefetch)) == [0, 1, 2]


def test_a_mixtures_buffer_may_have_an_async_stage():
    async def negate(batch):
        return batch.set("x", -batch["x"])

    mixture = Mixture([filled(numbered(1, 5), transform=negate), filled(numbered(1, 7))], [1, 1], 2)
    assert mixture.sample()["x"].tolist() == [-5, 7]
    assert flat(ReplayLoader(mixture, batches_per_epoch=1, num_workers=1)) == [-5, 7]


@pytest.mark.parametrize("size", [None, 2])
@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_timeout_covers_a_hung_stage_and_the_next_call_gets_its_batch(is_async, prefetch, size):
    free, calls = threading.Event(), []

    def plain(batch):
        calls.append(batch["x"][0].item())
        free.wait()
        return batch

    async def later(batch):
        return await asyncio.to_thread(plain, batch)

    with in_order(9, transform=later if is_async else plain, prefetch=prefetch) as buffer:
        try:
            with pytest.raises(TimeoutError, match="stages"):
                buffer.sample(size, timeout=0.01)
        finally:
            free.set()
        assert buffer.sample(size, timeout=60)["x"][0] == 0
    assert calls.count(0) == 1


def test_a_timeout_of_zero_waits_for_no_rows_and_lets_the_stages_finish():
    async def slow(batch):
        await asyncio.sleep(0.01)
        return batch

    with queue_of(4, batch_size=1, transform=slow) as queue:
        queue.add({"x": 3})
        assert queue.sample(timeout=0)["x"] == 3
        with pytest.raises(TimeoutError):
            queue.sample(timeout=0)


async def test_a_batch_counts_only_once_its_consumer_has_it():
    received = []

    async def consume():
        async for batch in queue:
            received.append(batch)

    with queue_of(200, batch_size=1, prefetch=2) as queue:
        queue.extend(numbered(200))
        queue.finish()
        consumer = asyncio.create_task(consume())
        while not consumer.done():
            assert queue.stats()["sampled"] == len(received)
            await asyncio.sleep(0)
    assert flat(received) == list(range(200))


async def test_tasks_that_share_an_iterator_get_each_batch_once():
    async def consume():
        return [batch async for batch in batches]

    batches = aiter(epochs_of(40, 1, transform=echo))
    shares = await asyncio.gather(consume(), consume(), consume())
    assert sorted(x for share in shares for x in flat(share)) == list(range(40))


async def test_an_iterator_serves_both_for_and_async_for():
    batches = iter(in_order(4, prefetch=2))
    assert flat([next(batches), await anext(batches), next(batches), await anext(batches)]) == [
        *range(4)
    ]


def test_consumers_that_wait_on_daemon_threads_do_not_hold_up_the_exit():
    program = """
from tests.passes.test_asyncio import *
async def learn(buffer):
    async for _ in buffer: pass
async def hang(batch):
    await asyncio.Event().wait()
full = queue_of(1); full.add({"x": 0})
learners = learn(queue_of(9, batch_size=2)), learn(in_order(2, transform=hang))
for each in (*learners, full.add_async({"x": 1})):
    threading.Thread(target=asyncio.run, args=(each,), daemon=True).start()
names = {"rbpipe-helper", "rbpipe-loop"}
eventually(lambda: names <= {thread.name for thread in leftovers()})
"""
    assert subprocess.run([sys.executable, "-c", program], timeout=200).returncode == 0


# Writes


async def test_a_loop_of_add_async_lets_other_tasks_run():
    buffer = filled(numbered(9))
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.01):
            while True:
                await buffer.add_async({"x": 1})


async def test_writes_from_many_coroutines_are_stored_in_the_order_that_they_came():
    buffer = filled({"x": torch.zeros(1, 64)}, capacity=99_999)
    sizes = [1 if number % 50 else 999 for number in range(1, 2000)]
    writes = (buffer.extend_async({"x": torch.ones(n, 64) * at}) for at, n in enumerate(sizes))
    await asyncio.gather(*writes)
    assert buffer[:]["x"][:, 0].unique_consecutive().tolist() == list(range(len(sizes)))


class Slow(Retention):
    """Holds a write in its checks, which come before the point at which it takes effect."""

    def __init__(self):
        self._entered, self._free = threading.Event(), threading.Event()

    def worth(self, rows, rng):
        self._entered.set()
        assert self._free.wait(60)
        return rows.least("x")


async def test_a_long_write_leaves_the_loop_free_and_if_cancelled_writes_nothing():
    with ReplayBuffer(storage=LazyTensorStorage(9), retention=(rule := Slow())) as buffer:
        writing = asyncio.create_task(buffer.extend_async(numbered(3)))
        await eventually_async(rule._entered.is_set)
        writing.cancel()
        await asyncio.wait([writing])
        rule._free.set()
        await buffer.extend_async(numbered(2, 7))
        assert writing.cancelled() and buffer[:]["x"].tolist() == [7, 8]


@pytest.mark.parametrize("by_timeout", [False, True])
async def test_a_write_returns_if_it_was_stored_and_its_task_is_cancelled_after_that(by_timeout):
    buffer, delays = filled({"x": torch.zeros(1, 1 << 12)}, capacity=500), random.Random(0)
    rows, returned = {"x": torch.zeros(200, 1 << 12)}, []

    async def write():
        while True:
            returned.append(await buffer.extend_async(rows))

    for _ in range(40):
        if by_timeout:
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(delays.random() * 0.003):
                    await write()
        else:
            writer = asyncio.create_task(write())
            await asyncio.sleep(delays.random() * 0.003)
            writer.cancel()
            await asyncio.wait([writer])
            assert writer.cancelled()
    await buffer.extend_async(rows)
    assert buffer.stats()["written"] == 1 + 200 * (len(returned) + 1)


async def test_a_write_with_no_time_to_wait_is_stored_if_there_is_room_though_the_lock_is_busy():
    with queue_of(4) as queue:
        queue.add({"x": 0})
        with ThreadPoolExecutor(1) as other:
            other.submit(queue._store.lock.acquire).result()
            writes = [asyncio.create_task(queue.add_async({"x": x}, timeout=0)) for x in (1, 2)]
            await asyncio.sleep(0.02)
            other.submit(queue._store.lock.release)
        await asyncio.gather(*writes)
        assert queue.sample(3)["x"].tolist() == [0, 1, 2]


async def test_a_write_behind_one_that_waits_for_room_has_its_own_timeout():
    with queue_of(1) as queue:
        queue.add({"x": 0})
        first = asyncio.create_task(queue.add_async({"x": 1}))
        await asyncio.sleep(0)
        with pytest.raises(TimeoutError, match="room in the queue"):
            await queue.add_async({"x": 2}, timeout=0.01)
        assert queue.sample(1)["x"] == 0
        await first
        assert queue.sample(1)["x"] == 1 and not len(queue)


async def test_close_ends_the_writes_that_wait():
    queue = queue_of(1)
    queue.add({"x": 0})
    writes = asyncio.gather(*(queue.add_async({"x": 1}) for _ in "ab"), return_exceptions=True)
    await asyncio.sleep(0.02)
    queue.close()
    assert all("is closed" in str(error) for error in await writes)
    await eventually_async(lambda: not leftovers())


# Cancellation at random moments


def plain_stage(batch):
    return batch


def held():
    return threading.active_count(), psutil.Process(os.getpid()).num_fds()


async def consume_under_cancellation(buffer, is_queue, delays):
    """A queue's consumer begins anew each time, and an epoch's goes on with its iterator."""
    rows, cancellations, batches = [], 0, aiter(buffer)

    async def consume():
        async for batch in buffer if is_queue else batches:
            rows.extend(batch["x"].tolist())

    while True:
        consumer = asyncio.create_task(consume())
        until = time.perf_counter() + delays.random() * 0.002
        while time.perf_counter() < until:
            await asyncio.sleep(0 if delays.random() < 0.95 else 1e-4)
        if not consumer.cancel():
            consumer.result()
            return rows, cancellations
        cancellations += 1
        await asyncio.wait([consumer])


@pytest.mark.parametrize("least", [10, pytest.param(850, marks=pytest.mark.soak)])
@pytest.mark.parametrize("prefetch", [0, 3])
@pytest.mark.parametrize("stage", [None, plain_stage, echo])
@pytest.mark.parametrize("is_queue", [False, True])
def test_cancellations_at_random_moments_lose_nothing_and_leave_nothing(
    is_queue, stage, prefetch, least
):
    gc.collect()
    eventually(lambda: not leftovers())
    before, delays, total = held(), random.Random(0), 0
    while total < least:
        sampler = QueueSampler() if is_queue else SamplerWithoutReplacement(shuffle=False)
        buffer = epochs_of(200, 2, sampler=sampler, transform=stage, prefetch=prefetch)
        buffer.finish()
        rows, cancellations = asyncio.run(consume_under_cancellation(buffer, is_queue, delays))
        assert rows == list(range(200))
        assert buffer.stats()["sampled"] == 200
        total += cancellations
    del buffer
    eventually(lambda: gc.collect() is not None and held() == before)
    print(f"\n{total} cancellations")


async def test_many_writes_can_time_out_behind_one_that_waits():
    with queue_of(1) as queue:
        queue.add({"x": 0})
        first = asyncio.create_task(queue.add_async({"x": 1}))
        late = (queue.add_async({"x": 2}, timeout=0.001) for _ in range(1500))
        errors = await asyncio.gather(*late, return_exceptions=True)
        assert all(isinstance(error, TimeoutError) for error in errors)
        queue.sample(1)
        await first
        assert queue.sample(1)["x"] == 1


async def test_an_async_writes_timeout_covers_its_own_work():
    with ReplayBuffer(storage=LazyTensorStorage(9), retention=(rule := Slow())) as buffer:
        with pytest.raises(TimeoutError, match="nothing was written"):
            await buffer.extend_async(numbered(3), timeout=0.01)
        rule._free.set()
        await buffer.extend_async(numbered(1, 7))
        assert buffer[:]["x"].tolist() == [7]


def test_close_ends_a_wait_in_the_async_stage_of_a_mixtures_buffer():
    async def hang(batch):
        threading.Thread(target=mixture.close).start()
        await asyncio.Event().wait()

    with filled(numbered(1), transform=hang) as member:
        mixture = Mixture([member], [1], 1)
        assert not list(mixture)
