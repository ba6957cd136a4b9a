"""A save is of the state at its call, whatever happens to the buffer while it is written."""

import contextlib
import copy
import fcntl
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch

import rbpipe
from rbpipe import LazyMemmapStorage, LazyTensorStorage, ListStorage, ReplayBuffer, system
from rbpipe.checkpoint import chunks, folder, targets
from tests.interrupts.cases import KINDS, as_lists, behaviour, changed_rows, in_use, one_row
from tests.stores import Bucket
from tests.support import eventually, filled, leftovers, numbered

pytestmark = pytest.mark.filterwarnings("ignore:share_next")
FORK = multiprocessing.get_context("fork")


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "_chunk_steps", lambda *_: 2)
    monkeypatch.setattr(folder, "_WRITERS", 0)  # so that a save reads no chunk ahead


def slow_bucket():
    bucket = Bucket()
    bucket.before_write = lambda _: time.sleep(0.003)
    return bucket


@contextlib.contextmanager
def held_up(folder):
    """A save to this folder reads no row until the block ends."""
    folder.mkdir(exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    try:
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def restored(kind, path):
    buffer = KINDS[kind].new()
    buffer.loads(path)
    return behaviour(buffer, kind)


def as_now(buffer, kind):
    twin = KINDS[kind].new()
    twin.load_state_dict(buffer.state_dict())
    return behaviour(twin, kind)


def change_at_random(buffer, kind, dice, turn):
    choice, rows = dice.random(), KINDS[kind].rows
    if choice < 0.25 and len(buffer) > 3:
        batch = buffer.sample()
        if isinstance(buffer.sampler, rbpipe.PrioritizedSampler):
            buffer.update_priority(batch, torch.full((4,), turn + 7.0))
    elif choice < 0.45 and kind in ("packed", "rich", "shared", "device", "timed", "compressed"):
        if len(buffer) > 4:
            buffer.update_rows(changed_rows(buffer), ["x", ("next", "done")])
    elif choice < 0.5:
        buffer.empty()
    elif kind == "queue":
        buffer.extend(rows(2, 100 + 2 * turn))
    elif choice < 0.7 and kind != "objects":
        buffer.add(one_row(kind))
    else:
        buffer.extend(rows(dice.choice([1, 2, 3, 5, 13, 30]), 100 + 30 * turn))


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"async", "limited"}))
def test_the_checkpoint_is_the_state_at_the_call_whatever_changes_meanwhile(kind):
    for seed in range(8):
        dice, bucket = random.Random(seed), slow_bucket()
        with in_use(kind) as buffer:
            expected, saving = as_now(buffer, kind), buffer.dumps(bucket.url, wait=False)
            for turn in range(8):
                change_at_random(buffer, kind, dice, turn)
            assert saving.result() is None
        assert restored(kind, bucket.url) == expected, seed


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"async", "limited"}))
def test_a_save_that_has_read_nothing_yet_stalls_no_sampler(kind, tmp_path):
    with in_use(kind) as buffer:
        expected = as_now(buffer, kind)
        with held_up(tmp_path):
            saving = buffer.dumps(tmp_path, wait=False)
            for turn in range(2):
                batch = buffer.sample()
                if isinstance(buffer.sampler, rbpipe.PrioritizedSampler):
                    buffer.update_priority(batch, torch.full((4,), turn + 7.0))
            assert not saving.done()
        saving.result()
    assert restored(kind, tmp_path) == expected


def test_a_write_waits_only_if_it_would_replace_a_row_that_is_not_saved_yet(tmp_path):
    buffer = filled(numbered(8), capacity=9)
    with held_up(tmp_path):
        saving = buffer.dumps(tmp_path, wait=False)
        assert buffer.add({"x": 8}) == 8
        with pytest.raises(TimeoutError, match="a save to read the rows"):
            buffer.add({"x": 9}, timeout=0.01)
    assert buffer.add({"x": 9}) == 0
    saving.result()
    buffer.loads(tmp_path)
    assert buffer[:]["x"].tolist() == list(range(8))


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("rule", [None, rbpipe.KeepBest("score")])
@pytest.mark.parametrize("member", [0, 1])
def test_a_writer_waits_for_its_own_chunk_and_not_for_those_before_it(rule, member):
    rows = numbered(40).set("score", -torch.arange(40))
    buffers = [filled(rows, 40, retention=copy.copy(rule)) for _ in range(2)]
    buffer, bucket, writes = buffers[member], Bucket(), threading.Semaphore(0)
    bucket.before_write = lambda _: writes.acquire()
    saving = rbpipe.Mixture(buffers, [1, 1], 2).dumps(bucket.url, wait=False)
    try:
        change = (buffer.add, rows[0]) if rule else (buffer.update_rows, buffer[39:], "x")
        (writer := threading.Thread(target=change[0], args=change[1:])).start()
        eventually(lambda: buffer._store.waiters.calls or not writer.is_alive())
        writes.release()
        writer.join()
        assert not saving.done()
    finally:
        writes.release(1000)
    saving.result()


def test_the_priorities_of_rows_that_go_stale_meanwhile_are_saved(tmp_path):
    def make():
        rows = numbered(6).set("policy_version", torch.arange(6)).set("td_error", torch.arange(6.0))
        return filled(rows, sampler=rbpipe.PrioritizedSampler(), retention=rbpipe.MaxStaleness(1))

    buffer, loaded = make(), make()
    with held_up(tmp_path):
        saving = buffer.dumps(tmp_path, wait=False)
        buffer.version = 7
        assert not len(buffer)
    saving.result()
    loaded.loads(tmp_path)
    assert as_lists(loaded.sample(50)) == as_lists(make().sample(50))


def change_in_child(buffer, kind, seed):
    for turn in range(6):
        change_at_random(buffer, kind, random.Random(seed + turn), turn)
    buffer.extend(KINDS[kind].rows(14, 500))


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("shared", "fork"),
        ("queue", "fork"),
        ("shared", "forkserver"),
        pytest.param("shared", "spawn", marks=pytest.mark.soak),
    ],
)
def test_changes_from_another_process_do_not_reach_the_checkpoint(kind, method):
    buffer, context = in_use(kind), multiprocessing.get_context(method)
    for seed in range(2 if method == "fork" else 1):
        expected, written, bucket = as_now(buffer, kind), buffer.stats()["written"], slow_bucket()
        change, turn = change_in_child if kind == "shared" else use_up, context.Barrier(2)
        child = context.Process(target=in_turn, args=(turn, change, buffer, kind, seed))
        child.start()
        turn.wait()
        saving = buffer.dumps(bucket.url, wait=False)
        turn.wait()
        child.join()
        assert child.exitcode == 0 and buffer.stats()["written"] > written
        saving.result()
        assert restored(kind, bucket.url) == expected


def in_turn(turn, change, *arguments):
    turn.wait()
    turn.wait()
    change(*arguments)


def use_up(buffer, kind, seed):
    for turn in range(40):
        buffer.extend(KINDS[kind].rows(2, 100 + 100 * seed + 2 * turn))
        buffer.sample()


def test_a_forked_copy_of_a_private_buffer_leaves_its_parents_save_alone(tmp_path):
    buffer = filled(numbered(9))

    def in_child():
        buffer.dumps(tmp_path / "copy")
        own = copy.deepcopy(buffer)
        own.extend(numbered(9, 50))
        own.dumps(tmp_path / "child")

    with held_up(tmp_path / "parent"):
        saving, child = buffer.dumps(tmp_path / "parent", wait=False), FORK.Process(target=in_child)
        child.start()
        child.join()
    saving.result()
    for name, first in (("parent", 0), ("copy", 0), ("child", 50)):
        buffer.loads(tmp_path / name)
        assert buffer[:]["x"].tolist() == list(range(first, first + 9))


@pytest.mark.usefixtures("small_chunks")
def test_a_mixture_is_saved_as_it_was_at_the_call():
    def mixture():
        return rbpipe.Mixture([filled(numbered(9)), filled(numbered(9, 20))], [1, 1], 4, seed=0)

    mixed, loaded, bucket = mixture(), mixture(), slow_bucket()
    saving = mixed.dumps(bucket.url, wait=False)
    for buffer in mixed.buffers[::-1]:
        buffer.extend(numbered(9, 100))
    saving.result()
    loaded.loads(bucket.url)
    assert as_lists(loaded.sample()) == as_lists(mixture().sample())


@pytest.mark.parametrize("then", ["dumps", "loads", "close"])
def test_a_later_save_load_or_close_comes_after_the_save_in_the_background(then):
    buffer, bucket, loaded = filled(numbered(9)), Bucket(), filled(numbered(1), capacity=9)
    bucket.before_write = lambda _: time.sleep(0.02)
    first = buffer.dumps(bucket.url, wait=False)
    buffer.extend(numbered(9, 50))
    getattr(buffer, then)(*[bucket.url] * (then != "close"))
    loaded.loads(bucket.url)
    assert loaded[0]["x"] == (50 if then == "dumps" else 0)
    assert first.exception() is None
    eventually(lambda: not leftovers())


def test_two_threads_can_save_one_buffer_to_one_folder_at_once(tmp_path):
    buffer = filled(numbered(9))

    def work(start):
        for turn in range(20):
            buffer.extend(numbered(9, start + 9 * turn))
            buffer.dumps(tmp_path)
            buffer.loads(tmp_path)
            seen.append(buffer[:]["x"].diff().eq(1).all())

    seen, threads = [], [threading.Thread(target=work, args=(n,)) for n in (0, 1000)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(seen) == 40 and all(seen)


def test_a_save_goes_to_the_folder_that_its_path_meant_at_the_call(tmp_path, monkeypatch):
    buffer = filled(numbered(9))
    monkeypatch.chdir(tmp_path)
    with held_up(tmp_path / "saved"):
        saving = buffer.dumps("saved", wait=False)
        monkeypatch.chdir(tmp_path / "saved")
        twin = copy.deepcopy(buffer)
    saving.result()
    with held_up(tmp_path / "saved"):
        twins_saving = twin.dumps(tmp_path / "saved", wait=False)
    twins_saving.result()
    assert [path.parent.name for path in tmp_path.rglob("rbpipe.json")] == ["saved"]


def test_setting_the_clock_makes_no_process_seem_dead(monkeypatch):
    token = system.this_process()
    monkeypatch.setattr(psutil.Process, "create_time", lambda _: 12345.0)
    assert system.is_alive(token)


def test_a_failure_reaches_the_future_and_is_also_a_warning(tmp_path):
    buffer = filled(numbered(9))
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="in the background failed"):
        saving = buffer.dumps(tmp_path / "file", wait=False)
        with pytest.raises(OSError, match="Could not save"):
            saving.result()
    assert buffer.dumps(tmp_path / "good", wait=False).result() is None


@pytest.mark.filterwarnings("ignore:A save in the background failed")
@pytest.mark.parametrize("then", ["dumps", "close"])
def test_a_failure_that_nobody_asked_for_is_raised_once_by_the_next_save_or_close(then, tmp_path):
    buffer = filled(numbered(9))
    (tmp_path / "file").touch()
    buffer.dumps(tmp_path / "file", wait=False)
    arguments = [tmp_path / "good"] * (then == "dumps")
    with pytest.raises(OSError, match="Could not save"):
        getattr(buffer, then)(*arguments)
    getattr(buffer, then)(*arguments)
    assert (tmp_path / "good").exists() == (then == "dumps")


def test_a_failure_that_nobody_asked_for_fails_the_program(tmp_path):
    (tmp_path / "file").touch()
    program = (
        "import atexit, sys; atexit.register(print, 'tidied up'); import rbpipe;"
        "buffer = rbpipe.ReplayBuffer(storage=rbpipe.LazyTensorStorage(9));"
        "buffer.dumps(sys.argv[1], wait=False)"
    )
    run = subprocess.run(
        [sys.executable, "-c", program, tmp_path / "file"], capture_output=True, text=True
    )
    assert (run.returncode, run.stdout) == (1, "tidied up\n")
    assert "This is from a save in the background" in run.stderr


def test_a_child_that_was_forked_during_a_save_does_not_keep_the_folders_lock(tmp_path):
    stay, pids = FORK.Event(), FORK.SimpleQueue()

    def fork_and_die(*_):
        if not (pid := os.fork()):
            stay.wait(120)
            os._exit(0)
        pids.put(pid)
        os.kill(os.getpid(), signal.SIGKILL)

    def save():
        targets.Disk.commit = fork_and_die
        filled(numbered(9)).dumps(tmp_path)

    (saver := FORK.Process(target=save)).start()
    orphan, descriptor = pids.get(), os.open(tmp_path, os.O_RDONLY)
    try:
        eventually(lambda: saver.exitcode is not None and is_free(descriptor))
        assert psutil.pid_exists(orphan)
    finally:
        os.close(descriptor)
        os.kill(orphan, signal.SIGKILL)


def is_free(descriptor):
    with contextlib.suppress(BlockingIOError):
        return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB) is None


def test_a_save_needs_no_room_on_the_scratch_disk(tmp_path):
    storage = LazyMemmapStorage(9, scratch_dir=tmp_path / "scratch")
    buffer = filled(numbered(9), storage=storage)
    (tmp_path / "scratch").rmdir()
    (tmp_path / "scratch").touch()  # nothing more can be made there
    buffer.dumps(tmp_path / "saved")
    loaded = filled(numbered(1), capacity=9)
    loaded.loads(tmp_path / "saved")
    assert len(loaded) == 9


@pytest.mark.filterwarnings("ignore:A save in the background failed")
def test_a_row_that_cannot_be_saved_fails_the_save_and_not_the_write_that_replaces_it(tmp_path):
    buffer = filled([range(3)], storage=ListStorage(1))
    saving = buffer.dumps(tmp_path, wait=False)
    buffer.add(1)
    with pytest.raises(TypeError, match="without pickle"):
        saving.result()


def test_a_program_that_ends_first_finishes_its_save(tmp_path):
    program = (
        "import sys, torch, rbpipe;"
        "buffer = rbpipe.ReplayBuffer(storage=rbpipe.LazyTensorStorage(1000));"
        "buffer.extend({'x': torch.ones(1000, 10_000)});"
        "buffer.dumps(sys.argv[1], wait=False)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    buffer = ReplayBuffer(storage=LazyTensorStorage(1000))
    buffer.loads(tmp_path)
    assert buffer[:]["x"].sum() == 1e7


# Kills, beside a writer and a sampler.


def stamped(first, count, width):
    number = torch.arange(first, first + count)
    return {"number": number, "filling": number[:, None].expand(count, width)}


def write_for_ever(buffer, width):
    step = max(buffer.storage.max_size // 500, 1)
    while True:
        buffer.extend(stamped(int(buffer.stats()["written"]), step, width))


def sample_for_ever(buffer):
    while True:
        buffer.sample(8)


def save_for_ever(buffer, folder, calls):
    while True:
        before = buffer.stats()["written"]
        saving = buffer.dumps(folder, wait=False)
        calls.append((before, buffer.stats()["written"]))
        saving.result()


class Log:
    """For each save, the rows written just before and just after its call."""

    def __init__(self):
        self.entries, self.count = FORK.RawArray("q", 200_000), FORK.RawValue("q", 0)

    def append(self, pair):
        self.entries[2 * self.count.value : 2 * self.count.value + 2] = pair
        self.count.value += 1

    def pairs(self):
        return torch.tensor(self.entries[: 2 * self.count.value]).view(-1, 2)


def started(target, *args):
    process = FORK.Process(target=target, args=args, daemon=True)
    process.start()
    return process


def kill(process):
    process.kill()
    process.join()


@pytest.mark.parametrize(
    ("rows", "width", "kills"),
    [
        (2000, 255, 5),
        pytest.param(2000, 255, 150, marks=pytest.mark.soak),
        pytest.param(250_000, 999, 4, marks=pytest.mark.soak, id="2 GB"),
    ],
)
def test_a_saver_killed_beside_a_writer_and_a_sampler_leaves_the_state_of_one_call(
    rows, width, kills, tmp_path
):
    storage = LazyMemmapStorage(rows, scratch_dir=tmp_path, shared=True)
    buffer, calls, dice = ReplayBuffer(storage=storage), Log(), random.Random(0)
    for first in range(0, rows, 1000):
        buffer.extend(stamped(first, 1000, width))
    began = time.monotonic()
    buffer.dumps(tmp_path / "saved")
    seconds, states = time.monotonic() - began, set()
    calls.append((rows, rows))
    loaded = ReplayBuffer(storage=LazyTensorStorage(rows))
    while kills > 0 or len(states) < 2:
        others = [started(write_for_ever, buffer, width), started(sample_for_ever, buffer)]
        count, saver = calls.count.value, started(save_for_ever, buffer, tmp_path / "saved", calls)
        eventually(lambda least=count + kills % 2: calls.count.value > least)
        time.sleep(dice.uniform(0, 2 * seconds))
        kill(saver)
        written = buffer.stats()["written"]
        eventually(lambda written=written: buffer.stats()["written"] > written + rows // 10)
        with buffer._store.lock:
            list(map(kill, others))
        loaded.loads(tmp_path / "saved")
        written, pairs = loaded.stats()["written"], calls.pairs()
        # The last call may have been killed before it was logged.
        assert ((pairs[:, 0] <= written) & (written <= pairs[:, 1])).any() or written >= pairs[
            -1, 1
        ]
        for ids in torch.arange(written - rows, written).split(10_000):
            batch = loaded.read(ids)
            assert batch["number"].equal(ids)
            assert batch["filling"].eq(ids[:, None]).all()
        states.add(written)
        kills -= 1
