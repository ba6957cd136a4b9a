"""Passes while their buffer changes under them, and across a save."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import rbpipe
from rbpipe import (
    FrameStack,
    GroupSampler,
    KeepBest,
    LazyTensorStorage,
    MaxStaleness,
    MaxUses,
    Mixture,
    NStep,
    PrioritizedSampler,
    QueueSampler,
    RateLimiter,
    ReplayBuffer,
    ReplayLoader,
    SamplerWithoutReplacement,
    Stage,
    View,
)
from tests.support import epochs_of, eventually, filled, flat, numbered, plain, transitions, values


@pytest.mark.parametrize("change", ["append", "concurrency"])
def test_a_change_of_stages_does_not_end_a_wait(change):
    stage, got = Stage(lambda batch: batch), []
    limiter = RateLimiter(min_size=2)
    buffer = ReplayBuffer(storage=LazyTensorStorage(9), limiter=limiter, transform=stage)
    waiting = threading.Thread(target=lambda: got.append(buffer.sample(2)))
    waiting.start()
    eventually(lambda: buffer._store.waiters.calls)
    if change == "append":
        buffer.append_transform(lambda batch: batch.set("x", -batch["x"]))
    else:
        stage.concurrency = 2
    buffer.extend({"x": [3, 3]})
    waiting.join()
    buffer.close()
    assert values(got) == [[-3, -3] if change == "append" else [3, 3]]


def test_a_load_does_not_end_a_wait():
    waiting, saved = (epochs_of(n, 2, capacity=9, limiter=RateLimiter(min_size=2)) for n in (1, 2))
    with ThreadPoolExecutor(1) as other:
        batch = other.submit(waiting.sample)
        eventually(lambda: waiting._store.waiters.calls)
        waiting.load_state_dict(saved.state_dict())
        assert sorted(batch.result()["x"].tolist()) == [0, 1]


@pytest.mark.parametrize("rule", [None, MaxStaleness(1), KeepBest("policy_version"), MaxUses(2)])
@pytest.mark.parametrize("prefetch", [0, 2])
def test_empty_ends_an_epoch_under_any_rule(rule, prefetch):
    options = {"sampler": SamplerWithoutReplacement(), "retention": rule, "prefetch": prefetch}
    batches = iter(buffer := filled({"policy_version": [0] * 10}, 10, batch_size=2, **options))
    next(batches)
    buffer.empty()
    assert not list(batches)


@pytest.mark.parametrize("reads_back", [False, True])
def test_an_update_copies_only_the_planned_batches_that_read_its_rows(reads_back):
    threads = []

    class Noting(View):
        def finish(self, batch):
            threads.append(threading.current_thread())
            return batch

    views = [Noting(), *[FrameStack("observation", 2)] * reads_back]
    sampler, rows = SamplerWithoutReplacement(shuffle=False), transitions(20, episode=99)
    buffer = filled(rows, sampler=sampler, views=views, batch_size=2, prefetch=4)
    for batch in buffer:
        stored = buffer[batch["index"]]
        buffer.update_rows(stored.set("observation", stored["observation"] - 99), "observation")
        assert batch["observation"].min() >= 0 or batch["x"][0] > 4 * 2
    assert threads.count(threading.current_thread()) == (9 if reads_back else 0)


def resumes_at_every_step(make, step):
    whole, states, batches = make(), [], []
    for number in range(12):
        states.append(whole.state_dict())
        batches.append(plain(step(whole, number)))
    for first, state in enumerate(states):
        with make() as resumed:
            resumed.load_state_dict(state)
            assert [plain(step(resumed, n)) for n in range(first, 12)] == batches[first:]
    whole.close()


@pytest.mark.parametrize("seed", range(3))
def test_a_resume_under_max_uses_gives_the_batches_whose_rows_were_replaced(seed):
    def step(buffer, number):
        batch = buffer.sample()
        buffer.extend(numbered(5, 8 + 5 * number))
        return batch

    options = {"retention": MaxUses(4), "batch_size": 2, "prefetch": 2, "seed": seed}
    resumes_at_every_step(lambda: filled(numbered(8), **options), step)


@pytest.mark.parametrize("seed", range(3))
def test_under_max_staleness_a_batch_does_not_depend_on_when_it_is_gathered(seed):
    def rows(number):
        """The stale row is the last, and takes the fresh ones before it along."""
        versions = torch.tensor([number + 9] * 7 + [number])
        return transitions(8, 8 * number).set("policy_version", versions)

    def step(buffer, number):
        batch = buffer.sample()
        buffer.extend(rows(number + 1))
        buffer.version = number + 1
        buffer.extend(rows(number + 2))
        return batch

    def make():
        options = {"retention": MaxStaleness(0), "views": NStep(2, 0.5), "prefetch": 3}
        return filled(rows(0), 99, batch_size=2, seed=seed, **options)

    resumes_at_every_step(make, step)


def test_a_view_that_anneals_from_before_the_first_write_is_resumed():
    def step(buffer, number):
        views[buffer].gamma = 0.5 + number / 100
        buffer.extend(transitions(5, 5 * number))
        return buffer.sample()

    def make():
        view = NStep(2, 0.99)
        buffer = ReplayBuffer(storage=LazyTensorStorage(99), views=view, batch_size=4, seed=0)
        views[buffer] = view
        return buffer

    views = {}
    resumes_at_every_step(make, step)


@pytest.mark.parametrize("sampler", [QueueSampler, lambda: GroupSampler("g", 2, queue=True)])
def test_a_prefetching_queue_is_oldest_first_however_one_consumer_asks(sampler):
    rows = numbered(24).set("g", torch.arange(24) // 2)
    with filled(rows, sampler=sampler(), batch_size=2, prefetch=3) as queue:
        queue.finish()
        loop = iter(queue)
        taken = [queue.sample(), queue.sample(), next(loop), queue.sample(), next(loop), *queue]
    assert flat(taken) == list(range(24))


def test_consumers_that_work_side_by_side_keep_their_prefetched_batches():
    staged, turn = [], threading.Barrier(2, timeout=60)
    options = {"prefetch": 1, "transform": lambda batch: staged.append(1) or batch}
    queue = epochs_of(99, 1, sampler=QueueSampler(), **options)

    def consume():
        for _ in itertools.islice(queue, 20):
            turn.wait()

    other = threading.Thread(target=consume)
    other.start()
    consume()
    other.join()
    assert 40 <= len(staged) <= 40 + 4


def test_a_subclass_that_overrides_sample_cannot_be_iterated():
    class Scaled(ReplayBuffer):
        def sample(self, *args, **options):
            return super().sample(*args, **options)["x"] / 2

    buffer = Scaled(storage=LazyTensorStorage(9), batch_size=1)
    buffer.add({"x": 4})
    assert buffer.sample() == 2
    for use in (list, lambda own: list(ReplayLoader(own)), lambda own: Mixture([own], [1], 1)):
        with pytest.raises(TypeError, match=r"Scaled\.sample"):
            use(buffer)


def test_a_view_that_raises_stop_iteration_does_not_end_an_epoch_quietly():
    class Exhausted(View):
        needs_episodes = False

        def finish(self, batch):
            return next(iter(()))

    with pytest.raises(RuntimeError, match="StopIteration"):
        list(epochs_of(4, 2, views=Exhausted()))


def test_torch_compile_does_not_trace_into_a_buffer():
    def step(buffer, rows):
        buffer.extend(rows)
        batch = buffer.sample()
        errors = batch["x"] * 2.0
        buffer.update_priority(batch, errors)
        return errors

    def run(step):
        buffer = filled(transitions(9), 64, sampler=PrioritizedSampler(), batch_size=8)
        return [step(buffer, transitions(2, n)).tolist() for n in range(12)]

    torch.compiler.reset()
    assert run(torch.compile(step, backend="eager")) == run(step)
    traced = {Path(code().co_filename) for code in torch._dynamo.convert_frame.input_codes.seen}
    assert Path(__file__) in traced
    assert not [path for path in traced if Path(rbpipe.__file__).parent in path.parents]
