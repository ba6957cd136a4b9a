import asyncio
import multiprocessing
import threading

import pytest

from rbpipe import (
    BufferFinished,
    LazyTensorStorage,
    RateLimiter,
    ReplayBuffer,
    SamplerWithoutReplacement,
    SliceSampler,
)
from tests.support import eventually, filled, flat, numbered, transitions


def limited(limiter, shared=False, **keywords):
    storage = LazyTensorStorage(100, shared=shared)
    return ReplayBuffer(storage=storage, limiter=limiter, batch_size=4, **keywords)


def allowed(step):
    for count in range(1000):
        try:
            step()
        except TimeoutError:
            return count
    return None


@pytest.mark.parametrize("prefetch", [0, 5])
def test_each_side_may_be_ahead_by_the_tolerance_and_no_more(prefetch):
    buffer = limited(RateLimiter(2, min_size=10, tolerance=8, timeout=0), prefetch=prefetch)
    buffer.extend(numbered(9))
    assert allowed(buffer.sample) == 0
    assert allowed(lambda: buffer.add({"x": 0})) == 1 + 8 / 2
    assert len(buffer) == 14
    assert allowed(buffer.sample) == (8 + 8) / 4
    assert allowed(lambda: buffer.add({"x": 0})) == (8 + 8) / 2


def write_and_finish(buffer):
    for number in range(200):
        buffer.add({"x": number})
        stats = buffer.stats()
        assert 2 * (stats["written"] - 10) - stats["sampled"] <= 8
    buffer.finish()


@pytest.mark.parametrize("prefetch", [0, 3])
@pytest.mark.parametrize("actor", [threading.Thread, multiprocessing.get_context("fork").Process])
@pytest.mark.parametrize("awaited", [False, True])
def test_the_ratio_holds_and_finish_ends_iteration(awaited, actor, prefetch):
    buffer = limited(RateLimiter(2, 10, 8), shared=actor is not threading.Thread, prefetch=prefetch)
    writer = actor(target=write_and_finish, args=(buffer,))
    writer.start()

    async def consume():
        return [batch async for batch in buffer]

    batches = asyncio.run(consume()) if awaited else list(buffer)
    writer.join()
    assert len(batches) == (2 * 190 + 8) // 4
    with pytest.raises(BufferFinished):
        buffer.sample()


@pytest.mark.parametrize("end", [ReplayBuffer.finish, ReplayBuffer.close])
@pytest.mark.parametrize(
    ("rows", "call"), [(0, ReplayBuffer.sample), (5, lambda b: b.add({"x": 0}))]
)
def test_finish_and_close_wake_a_sampler_or_a_writer_that_waits(rows, call, end):
    buffer, errors = limited(RateLimiter(1, 1, 4)), []
    buffer.extend(numbered(rows))

    def wait():
        with pytest.raises(RuntimeError, match=r"finish|closed") as caught:
            call(buffer)
        errors.append(caught)

    thread = threading.Thread(target=wait)
    thread.start()
    eventually(lambda: buffer._store.waiters.calls)
    end(buffer)
    thread.join()
    assert len(errors) == 1


def test_sample_with_a_timeout_waits_for_rows_that_it_can_use():
    buffer = ReplayBuffer(storage=LazyTensorStorage(9), sampler=SliceSampler(slice_len=3))
    with pytest.raises(TimeoutError, match="rows to sample"):
        buffer.sample(3, timeout=0.01)

    def write():
        for row in transitions(3):
            eventually(lambda: buffer._store.waiters.calls)
            buffer.add(row)

    threading.Thread(target=write).start()
    assert buffer.sample(3, timeout=120)["x"].tolist() == [0, 1, 2]


def test_without_a_limiter_finish_ends_endless_passes_only():
    endless = filled(numbered(5), batch_size=2)
    epochs = filled(numbered(5), batch_size=2, sampler=SamplerWithoutReplacement())
    for taken, _ in enumerate(endless, 1):
        if taken == 3:
            endless.finish()
    epochs.finish()
    assert (taken, len(endless.sample()), len(flat(epochs))) == (3, 2, 5)
    with pytest.raises(BufferFinished):
        endless.add({"x": 0})


def test_settings_that_would_deadlock_are_refused():
    with pytest.raises(ValueError, match="Raise it to 3"):
        limited(RateLimiter(2, 1, 2.9))
    with pytest.raises(ValueError, match="never be reached"):
        limited(RateLimiter(min_size=101))
    buffer = limited(RateLimiter(2, 1, 3))
    buffer.add({"x": 0})
    with pytest.raises(ValueError, match="write of 2 rows"):
        buffer.extend(numbered(2))
    with pytest.raises(ValueError, match="batch of 5"):
        buffer.sample(5)
    assert len(buffer.sample(3)) == 3


def test_a_batch_of_another_size_that_timed_out_is_not_handed_out_later():
    buffer = limited(RateLimiter(1, 1, 20, timeout=0))
    buffer.add({"x": 0})
    with pytest.raises(TimeoutError):
        buffer.sample(30)
    assert len(buffer.sample()) == 4
