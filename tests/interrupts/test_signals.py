"""Real signals and kills, at random moments."""

import faulthandler
import gc
import itertools
import multiprocessing
import os
import random
import signal
import sys
import time

import numpy as np
import pytest
import torch

from rbpipe import LazyTensorStorage, Mixture, PrioritizedSampler, QueueSampler, ReplayBuffer
from tests.interrupts.cases import KINDS, holds_no_lock
from tests.support import eventually, filled, numbered

FORK = multiprocessing.get_context("fork")
CAPACITY, WIDTH = 200, 500
pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def in_a_process(function, *args):
    """With a main thread and a timer of its own. A crash or a hang fails the test."""

    def run():
        faulthandler.dump_traceback_later(3000, exit=True, file=sys.__stderr__)
        function(*args)

    process = FORK.Process(target=run)
    process.start()
    try:
        process.join()
    finally:
        process.kill()
    assert process.exitcode == 0


def until_interrupted(work, seconds):
    """Repeat ``work`` until a Ctrl-C, which is sent again if a finalizer swallows it."""
    armed = True

    def handler(*_):
        if armed:
            raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, handler)
    sys.unraisablehook = lambda _: None
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds, 1)
        while True:
            work()
    except KeyboardInterrupt:
        armed = False
        signal.setitimer(signal.ITIMER_REAL, 0)


def counted(**keywords):
    storage = LazyTensorStorage(CAPACITY, shared=keywords.pop("shared", False), share_next=True)
    sampler = PrioritizedSampler(alpha=1, beta=1, eps=0)
    return ReplayBuffer(storage=storage, sampler=sampler, batch_size=16, seed=0, **keywords)


def write(buffer, count):
    """Each row's values, text and priority follow from how many were written before it."""
    start = int(buffer.stats()["written"])
    numbers = torch.arange(start, start + count)
    wide = numbers[:, None].expand(count, WIDTH)
    words = list(map(str, numbers.tolist()))
    buffer.extend(
        {"x": wide, "next": {"x": wide + 1}, "word": words, "td_error": numbers % 7 + 1.0}
    )


def check_whole(buffer):
    stats, rows = buffer.stats(), buffer[:]
    newest = int(stats["written"])
    assert sorted(rows["row_id"].tolist()) == list(range(max(newest - CAPACITY, 0), newest))
    drawn = buffer.sample(64, timeout=60)
    for batch in (rows, drawn):
        assert batch["x"].eq(batch["row_id"][:, None]).all()
        assert batch["next", "x"].equal(batch["x"] + 1)
        assert batch["word"] == list(map(str, batch["row_id"].tolist()))
    torch.testing.assert_close(drawn["priority_weight"], 1 / drawn["td_error"])


def check_saved(folder):
    with counted() as restored:
        restored.loads(folder)
        check_whole(restored)


def interrupt_a_tight_loop():
    buffer, chance = filled(numbered(9), batch_size=2, prefetch=2), random.Random(0)
    for _ in range(500):
        until_interrupted(buffer.sample, 1e-5 + chance.random() * 3e-4)
        buffer.sample()


def test_no_interrupt_leaves_a_pass_waiting_for_itself():
    in_a_process(interrupt_a_tight_loop)


def same(batch):
    return batch


async def later(batch):
    return batch


SETUPS = {
    "plain": {},
    "shared": {"shared": True},
    "prefetched": {"prefetch": 2, "transform": same},
    "async": {"prefetch": 2, "transform": [same, later], "shared": True},
}


def survive_interrupts(setup, count, folder):
    buffer, chance = counted(**SETUPS[setup]), random.Random(0)
    write(buffer, CAPACITY)

    def learn():
        batch = buffer.sample()
        buffer.update_priority(batch, batch["td_error"])
        buffer.update_rows(batch, "word")

    works = [
        lambda: write(buffer, chance.randint(1, 60)),
        buffer.sample,
        learn,
        lambda: (write(buffer, 5), buffer.dumps(folder)),
        lambda: buffer.loads(folder),
    ]
    for work in works:
        work()
    for _, work in zip(range(count), itertools.cycle(works)):
        until_interrupted(work, chance.uniform(1e-4, 0.02))
        assert holds_no_lock(buffer, folder)
        check_whole(buffer)
        check_saved(folder)
    buffer.close()


@pytest.mark.parametrize("count", [25, pytest.param(500, marks=pytest.mark.soak)])
@pytest.mark.parametrize("setup", SETUPS)
def test_ctrl_c_leaves_a_whole_buffer_a_whole_checkpoint_and_no_lock(setup, count, tmp_path):
    in_a_process(survive_interrupts, setup, count, tmp_path)


def interrupt_a_queue(count):
    """Only a batch that was handed out, and interrupted on its way back, is not seen."""
    storage, chance, seen = LazyTensorStorage(64, shared=True), random.Random(0), []
    queue = ReplayBuffer(storage=storage, sampler=QueueSampler(), batch_size=4, prefetch=2)

    def work():
        if len(queue) < 32:
            queue.extend(numbered(8, int(queue.stats()["written"])))
        seen.extend(queue.sample(timeout=60)["x"].tolist())

    work()
    for _ in range(count):
        until_interrupted(work, chance.uniform(1e-4, 0.005))
        stats = queue.stats()
        held = range(int(stats["sampled"]), int(stats["written"]))
        assert sorted(queue[:]["x"].tolist()) == list(held)
    assert seen == sorted(set(seen))
    assert len(seen) >= stats["sampled"] - 4 * count


def interrupt_a_mixture(count):
    members, chance = [counted(), counted(shared=True)], random.Random(0)
    mixture = Mixture(members, [1, 1], 16, prefetch=2)
    for member in members:
        write(member, CAPACITY)
    saved = mixture.state_dict()

    def work():
        mixture.sample()
        if chance.random() < 0.3:
            mixture.load_state_dict(saved)

    for _ in range(count):
        until_interrupted(work, chance.uniform(1e-4, 0.02))
        assert members[0].stats()["sampled"] == members[1].stats()["sampled"]
    for member in members:
        check_whole(member)


@pytest.mark.parametrize("count", [25, pytest.param(500, marks=pytest.mark.soak)])
@pytest.mark.parametrize("interrupt", [interrupt_a_queue, interrupt_a_mixture])
def test_ctrl_c_splits_no_hand_over_and_no_load_of_several_buffers(interrupt, count):
    in_a_process(interrupt, count)


def act(buffer):
    while True:
        write(buffer, 20)


def save_on_preemption(count, folder):
    buffer, chance, saves = counted(shared=True, prefetch=2, transform=same), random.Random(0), []
    write(buffer, CAPACITY)
    actor = FORK.Process(target=act, args=(buffer,), daemon=True)
    actor.start()
    signal.signal(signal.SIGALRM, lambda *_: saves.append(buffer.dumps(folder)))
    for number in range(count):
        signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-4, 0.01))
        while len(saves) == number:
            batch = buffer.sample()
            buffer.update_priority(batch, batch["td_error"])
        check_saved(folder)
    assert actor.is_alive()
    actor.kill()


@pytest.mark.parametrize("count", [15, pytest.param(300, marks=pytest.mark.soak)])
def test_a_signal_handler_saves_a_whole_checkpoint_beside_an_actor(count, tmp_path):
    in_a_process(save_on_preemption, count, tmp_path)


def interrupt_large_gathers(count):
    torch.set_num_threads(3)
    buffer = ReplayBuffer(storage=LazyTensorStorage(1024))
    # Not with torch, whose own threads hang after a fork if the parent has used them.
    buffer.extend({"x": np.ones((1024, 28224), np.uint8)})
    buffer[:]
    chance = random.Random(0)
    for _ in range(count):
        until_interrupted(lambda: buffer[:], chance.uniform(1e-4, 0.02))
        gc.collect(0)
    assert buffer[:]["x"].numpy().all()


@pytest.mark.parametrize("count", [30, pytest.param(300, marks=pytest.mark.soak)])
def test_ctrl_c_frees_no_batch_that_a_thread_is_filling(count):
    in_a_process(interrupt_large_gathers, count)


def keep_loading(folder, started):
    own = KINDS["packed"].new()
    while True:
        own.loads(folder)
        started.value = 1


@pytest.mark.parametrize("kills", [10, pytest.param(300, marks=pytest.mark.soak)])
def test_a_child_that_is_killed_in_a_load_holds_up_no_save(kills, tmp_path):
    buffer, chance = filled(numbered(9)), random.Random(0)
    buffer.dumps(tmp_path)
    for number in range(kills):
        started = FORK.RawValue("b")
        child = FORK.Process(target=keep_loading, args=(tmp_path, started))
        child.start()
        eventually(lambda started=started: started.value)
        time.sleep(chance.uniform(0, 0.005))
        os.kill(child.pid, signal.SIGKILL)
        child.join()
        buffer.add({"x": number})
        buffer.dumps(tmp_path)
    buffer.loads(tmp_path)
    assert buffer.stats()["written"] == 9 + kills
