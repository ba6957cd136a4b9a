import asyncio
import gc
import itertools
import os
import signal
import subprocess
import sys
import threading
import traceback
import weakref

import pytest
import torch

from rbpipe import RateLimiter, ReplayLoader, SamplerWithoutReplacement, Stage
from tests.support import (
    echo,
    epochs_of,
    eventually,
    eventually_async,
    filled,
    flat,
    leftovers,
    numbered,
    of_passes,
    values,
)


def counting(count, **keywords):
    return epochs_of(count, 1, sampler=SamplerWithoutReplacement(shuffle=False), **keywords)


def same(batch):
    return batch


STAGES = {"plain": [same], "async": [echo], "mixed": [Stage(same, 2), Stage(echo, 3), same]}


@pytest.fixture(autouse=True)
def _nothing_is_left_from_other_tests():
    gc.collect()
    eventually(lambda: not leftovers())


def test_async_stages_overlap_up_to_their_concurrency_and_keep_the_order():
    barrier, running, later, peak = asyncio.Barrier(4), set(), [], []

    async def meet(batch):
        running.add(number := batch["x"].item())
        peak.append(len(running))
        await barrier.wait()
        for _ in range(10 * (3 - number % 4)):  # the later of the four finish first
            await asyncio.sleep(0)
        running.remove(number)
        return batch

    def note(batch):
        later.append(batch["x"].item())
        return batch

    assert (
        flat(counting(12, transform=[Stage(meet, 4), note], prefetch=8)) == later == list(range(12))
    )
    assert max(peak) == 4


def test_plain_stages_overlap_on_threads():
    barrier = threading.Barrier(3, timeout=60)

    def meet(batch):
        barrier.wait()
        return batch

    assert flat(counting(9, transform=Stage(meet, concurrency=3))) == list(range(9))


def add_noise(batch, generator):
    return batch.set("noise", torch.randint(10**9, batch.shape, generator=generator))


def test_a_stages_generator_depends_on_the_batch_alone():
    def noise(prefetch, concurrency=1, workers=0):
        buffer = counting(6, prefetch=prefetch, transform=Stage(add_noise, concurrency, rng=True))
        loader = ReplayLoader(buffer, num_workers=workers)
        return flat(loader, "noise") + flat(loader, "noise")

    assert noise(0) == noise(1) == noise(4, concurrency=3) == noise(2, workers=2)
    assert len(set(noise(0))) == 12


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_production_stops_at_the_prefetch_depth(kind):
    made = []

    def note(batch):
        made.append(batch["x"].item())
        return batch

    batches = iter(counting(50, prefetch=2, transform=[*STAGES[kind], note]))
    for taken in range(1, 6):
        next(batches)
        eventually(lambda taken=taken: len(made) >= taken + 2)
    batches.close()
    assert made == list(range(7))


def test_a_consumer_that_is_busy_between_batches_gets_them_gathered_in_the_background():
    batches = iter(counting(9, prefetch=2))
    next(batches)
    assert leftovers()
    assert flat(batches) == list(range(1, 9))
    assert not leftovers()


class Unlucky(Exception):
    pass


def fail_at_three(batch):
    if batch["x"] == 3:
        raise Unlucky
    return batch


async def fail_at_three_later(batch):
    return fail_at_three(batch)


@pytest.mark.parametrize(("prefetch", "workers"), [(0, 0), (4, 0), (2, 2)])
@pytest.mark.parametrize("stages", [[fail_at_three], [fail_at_three_later], [fail_at_three, echo]])
def test_an_error_arrives_in_its_place_as_itself_and_the_pass_can_go_on(stages, prefetch, workers):
    batches = iter(
        ReplayLoader(counting(7, prefetch=prefetch, transform=stages), num_workers=workers)
    )
    assert flat(itertools.islice(batches, 3)) == [0, 1, 2]
    with pytest.raises(Unlucky) as caught:
        next(batches)
    assert "in fail_at_three" in "".join(traceback.format_exception(caught.value))
    assert flat(batches) == [4, 5, 6]
    assert not of_passes()


def raises(error):
    def stage(batch):
        raise error

    return stage


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("others", [[], [echo]])
@pytest.mark.parametrize(
    ("stage", "error", "message"),
    [
        (lambda batch: None, TypeError, "must return the batch"),
        (lambda batch: asyncio.sleep(0), TypeError, "must return the batch"),
        (raises(asyncio.CancelledError), RuntimeError, "raised CancelledError"),
        (raises(StopIteration), RuntimeError, "raised StopIteration"),
        (raises(TimeoutError("mine")), TimeoutError, "mine"),
        (raises(SystemExit("mine")), SystemExit, "mine"),
    ],
)
def test_a_faulty_stage_never_ends_an_epoch_quietly(stage, error, message, others, prefetch):
    with pytest.raises(error, match=message) as caught:
        for _ in counting(3, prefetch=prefetch, transform=[stage, *others]):
            pytest.fail("no batch can pass")
    assert caught.traceback and not of_passes()


def test_concurrency_that_prefetch_would_cancel_is_refused():
    with pytest.raises(ValueError, match="Raise prefetch"):
        counting(3, prefetch=2, transform=Stage(echo, concurrency=8))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", STAGES)
def test_break_leaves_nothing_behind(kind, workers):
    loader = ReplayLoader(counting(50, prefetch=3, transform=STAGES[kind]), num_workers=workers)
    for _ in loader:
        assert leftovers()
        break
    assert not of_passes()


def test_shutdown_cancels_an_async_stage_and_lets_it_clean_up():
    started, cleaned = [], []

    async def hang(batch):
        if batch["x"] > 0:
            started.append(1)
            try:
                await asyncio.Event().wait()
            finally:
                cleaned.append(1)
        return batch

    for _ in counting(9, transform=Stage(hang, concurrency=2)):
        eventually(lambda: len(started) == 2)
        break
    assert (len(cleaned), of_passes()) == (2, [])


def test_closing_or_dropping_a_buffer_ends_the_threads_of_sample():
    with counting(9, prefetch=2, transform=echo) as buffer:
        buffer.sample()
        assert leftovers()
    assert not leftovers()
    counting(9, prefetch=2, transform=echo).sample()
    assert not of_passes()
    eventually(lambda: not leftovers())


def test_ctrl_c_loses_no_batch():
    sent, raised = [], []

    def raise_once(*_):
        if not raised:
            raised.append(True)
            raise KeyboardInterrupt

    async def interrupt_once(batch):
        if not sent:
            sent.append(True)
            while not raised:  # a signal that comes just before a wait begins does not end it
                os.kill(os.getpid(), signal.SIGINT)
                await asyncio.sleep(0.05)
        return batch

    batches = iter(counting(4, prefetch=2, transform=interrupt_once))
    before = signal.signal(signal.SIGINT, raise_once)
    try:
        with pytest.raises(KeyboardInterrupt):
            next(batches)
    finally:
        signal.signal(signal.SIGINT, before)
    assert flat(batches) == [0, 1, 2, 3]


def test_a_program_exits_quietly_in_the_middle_of_passes():
    program = """
from tests.pipeline.test_executor import *
passes = [iter(ReplayLoader(counting(99, prefetch=3, transform=STAGES["mixed"]), num_workers=n))
          for n in (1, 0)]
print([next(batches)["x"].item() for batches in passes])
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "[0, 0]\n", "")


def test_append_transform_applies_to_batches_already_prefetched():
    buffer = counting(9, prefetch=2, transform=same)
    buffer.sample()
    assert buffer.append_transform(lambda batch: batch["x"].item()).sample() == 1


@pytest.mark.parametrize("kind", STAGES)
async def test_async_for_and_plain_for_give_the_same_batches_inside_a_running_loop(kind):
    awaited = [batch async for batch in epochs_of(10, 3, prefetch=2, transform=STAGES[kind])]
    assert values(awaited) == values(epochs_of(10, 3, transform=STAGES[kind]))
    await eventually_async(lambda: not leftovers())


@pytest.mark.parametrize("prefetch", [0, 2])
async def test_async_for_leaves_the_callers_loop_free(prefetch):
    loop = asyncio.get_running_loop()

    def needs_the_loop(batch):
        return asyncio.run_coroutine_threadsafe(echo(batch), loop).result(timeout=60)

    assert len([b async for b in counting(3, prefetch=prefetch, transform=needs_the_loop)]) == 3


@pytest.mark.parametrize("waits_in", ["stage", "limiter"])
@pytest.mark.parametrize("prefetch", [0, 2])
async def test_cancellation_leaves_nothing_behind(waits_in, prefetch):
    async def hang(batch):
        await asyncio.Event().wait()

    keywords = {"transform": hang} if waits_in == "stage" else {"limiter": RateLimiter(min_size=9)}
    buffer = filled(numbered(3), capacity=9, batch_size=1, prefetch=prefetch, **keywords)
    with pytest.raises(TimeoutError) as caught:
        async with asyncio.timeout(0.05):
            async for _ in buffer:
                pytest.fail("no batch can be ready")
    await eventually_async(lambda: not of_passes())
    assert caught.traceback


async def test_break_in_async_for_leaves_nothing_behind():
    async for _ in ReplayLoader(counting(50, prefetch=3, transform=STAGES["mixed"])):
        break
    await eventually_async(lambda: not leftovers())


@pytest.mark.parametrize("workers", [0, 1])
def test_a_buffer_in_a_cycle_with_its_stage_is_collected_even_under_its_own_lock(workers):
    class Agent:
        def __init__(self):
            self.buffer = counting(99, prefetch=3, transform=[self.stage, same])
            self.batches = iter(ReplayLoader(self.buffer, num_workers=workers))

        async def stage(self, batch):
            return batch

    agent = Agent()
    next(agent.batches)
    agent.buffer.sample()
    lock, buffer = agent.buffer._store.lock.mutex, weakref.ref(agent.buffer)
    del agent

    def collected():
        with lock:
            gc.collect()
        return buffer() is None and not leftovers()

    eventually(collected)
