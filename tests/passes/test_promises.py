"""What every iterator promises, over every face, source and kind of stage."""

import asyncio
import copy
import gc
import random
import threading

import pytest
import ray

from rbpipe import RateLimiter
from tests.passes.faces import BATCH, BATCHES, END, ROWS, cases, on_ray
from tests.support import eventually, eventually_async, leftovers, numbered, of_passes

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")
EVERY_ROW = list(range(ROWS))


@pytest.fixture(scope="module")
def shards():
    with on_ray():
        yield
    ray.shutdown()


@pytest.fixture(autouse=True)
def _nothing_is_left_running(request, case):
    if case.source == "ray":
        request.getfixturevalue("shards")
    yield
    if leftovers():
        gc.collect()  # a node and its loader refer to each other
    eventually(lambda: not leftovers())


def has_stages(case):
    return case.stages not in ("none", "prefetch")


async def assert_ends(case, reader):
    if case.ends:
        assert [await reader.next(), await reader.next()] == [END, END]
    reader.drop()


@cases()
async def test_each_row_comes_once_and_then_a_clean_end(case):
    with case.make()[0] as source:
        reader = case.read(case.wrap(source))
        rows = await reader.rows(BATCHES)
        await assert_ends(case, reader)
    assert (rows if case.source == "queue" else sorted(rows)) == EVERY_ROW


class Unlucky(Exception):
    pass


@cases(has_stages)
async def test_a_stages_error_comes_once_at_its_place_and_no_stage_runs_twice(case):
    seen, found = [], []

    def work(batch):
        seen.append(batch["x"].tolist())
        if 5 in batch["x"]:
            raise Unlucky
        return batch

    with case.make(work)[0] as source:
        reader = case.read(case.wrap(source))
        for _ in range(BATCHES):
            try:
                found.append(await reader.next())
            except Unlucky:
                found.append(None)
        await assert_ends(case, reader)
    rows = [x for batch in found for x in batch or ()]
    assert (found.count(None), len(set(rows) - {5})) == (1, ROWS - BATCH)
    if case.ends and "workers" not in case.face:
        assert sorted(x for batch in seen for x in batch) == EVERY_ROW
    if case.source == "queue":
        assert found.index(None) == 5 // BATCH


@cases(lambda case: not case.has_stock_workers)  # those refuse a buffer that is being written
async def test_after_a_time_out_it_goes_on(case):
    limiter = RateLimiter(min_size=ROWS, timeout=0.01)
    source, written = case.make(rows=ROWS - 1, limiter=limiter)
    with source:
        reader = case.read(case.wrap(source))
        with pytest.raises(TimeoutError, match="rate limiter"):
            await reader.next()
        written.extend(numbered(1, ROWS - 1))
        rows = await reader.rows(1)
        if case.source == "queue":
            written.finish()
        rows += await reader.rows(BATCHES - 1)
        await assert_ends(case, reader)
    assert sorted(rows) == EVERY_ROW


@cases(lambda case: case.face.startswith("async"))
async def test_a_cancelled_wait_loses_and_reorders_nothing(case):
    delays, rows, cancelled = random.Random(0), [], 0
    with case.make()[0] as source:
        calm = await case.read(case.wrap(source)).rows(BATCHES)
    with case.make()[0] as source:
        reader = case.read(case.wrap(source))
        while len(rows) < ROWS:
            waiting = asyncio.create_task(reader.next())
            await asyncio.sleep(delays.choice([0, 0, 1e-4, 2e-3]))
            if waiting.cancel():
                cancelled += 1
            else:
                rows += waiting.result()
            await asyncio.wait([waiting])
        await assert_ends(case, reader)
    assert cancelled
    # Each client of Ray's shards has an order of its own.
    assert sorted(rows) == EVERY_ROW if case.source == "ray" else rows == calm


@cases()
async def test_a_break_ends_the_pass_and_the_next_is_whole(case):
    with case.make()[0] as source:
        reader = case.read(case.wrap(source))
        first = await reader.rows(2)
        reader.drop()
        del reader
        gc.collect(1)
        if case.face != "node":  # whose loader keeps it until the next
            await eventually_async(lambda: not of_passes())
        reader = case.read(case.wrap(source))
        if case.source == "queue":
            assert first + await reader.rows(BATCHES - 2) == EVERY_ROW
        else:
            assert sorted(await reader.rows(BATCHES)) == EVERY_ROW
        await assert_ends(case, reader)


@cases(lambda case: case.face != "DataLoader workers")  # that has no state
async def test_a_save_at_any_position_resumes_with_the_rest(case):
    def saver(source, iterable):
        return iterable if hasattr(iterable, "state_dict") else source

    states, batches, rows_by_then = [], [], []
    with case.make()[0] as source:
        reader = case.read(iterable := case.wrap(source))
        for _ in range(BATCHES):
            batches.append(await reader.next())
            if saver(source, iterable) is not source and case.source != "queue":
                next(iter(source))  # any other pass
            states.append(copy.deepcopy(saver(source, iterable).state_dict()))
            rows_by_then.append(source.state_dict() if case.face == "node" else None)
        reader.drop()
    for taken, state in enumerate(states, 1):
        with case.make(seed=7)[0] as source:
            if case.face == "node":  # whose state has none
                source.load_state_dict(rows_by_then[taken - 1])
            own = saver(source, iterable := case.wrap(source))
            own.load_state_dict(state)
            if taken < BATCHES or own is not source:  # the buffer itself begins the next epoch
                reader = case.read(iterable)
                assert [await reader.next() for _ in batches[taken:]] == batches[taken:]
                await assert_ends(case, reader)


@cases()
async def test_two_passes_at_once_do_not_disturb_each_other(case):
    with case.make()[0] as source:
        readers, rows = [case.read(case.wrap(source)) for _ in range(2)], [[], []]
        for _ in range(BATCHES // 2 if case.source == "queue" else BATCHES):
            for reader, own in zip(readers, rows, strict=True):
                own += await reader.next()
        for reader in readers:
            await assert_ends(case, reader)
    if case.source == "queue":
        assert sorted(rows[0] + rows[1]) == EVERY_ROW
    else:
        assert sorted(rows[0]) == sorted(rows[1]) == EVERY_ROW


@cases(lambda case: not case.has_stock_workers)  # those have copies of their own
async def test_close_ends_a_waiting_consumer_cleanly(case):
    source, _ = case.make(rows=ROWS - 1, limiter=RateLimiter(min_size=ROWS))
    reader = case.read(case.wrap(source))
    closing = threading.Timer(0.02, source.close)
    closing.start()
    assert await reader.next() is END
    closing.join()
    reader.drop()
