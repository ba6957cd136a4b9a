import copy
import pickle
import threading

import pytest
import torch

from rbpipe import (
    LazyMemmapStorage,
    LazyTensorStorage,
    NothingToSample,
    NStep,
    PrioritizedSampler,
    RandomSampler,
    ReplayBuffer,
    SamplerWithoutReplacement,
    SliceSampler,
    Stage,
)
from tests.support import epochs_of, filled, flat, numbered, plain, transitions, values


def test_prefetch_does_not_blur_the_end_of_an_epoch():
    buffer = epochs_of(10, 3, prefetch=4)
    passes = [list(buffer), list(buffer)]
    samples = [buffer.sample() for _ in range(12)]
    for batches in (*passes, samples[:4], samples[4:8], samples[8:]):
        assert list(map(len, batches)) == [3, 3, 3, 1]
        assert sorted(flat(batches)) == list(range(10))
    assert flat(passes[0]) != flat(passes[1])
    assert flat(samples[:4]) != flat(samples[4:8])


def test_a_pass_after_a_break_is_whole():
    buffer = epochs_of(103, 10, prefetch=3)
    for number, _ in enumerate(buffer, 1):
        if number == 9:
            break
    assert sorted(flat(buffer)) == list(range(103))


@pytest.mark.parametrize("prefetch", [0, 3])
def test_a_pass_ends_though_rows_keep_arriving(prefetch):
    buffer, seen = epochs_of(20, 3, capacity=1000, prefetch=prefetch), []
    for batch in buffer:
        seen += batch["x"].tolist()
        buffer.extend(numbered(5, start=100))
    assert sorted(seen) == list(range(20))


def test_a_pass_leaves_out_rows_that_were_overwritten_meanwhile():
    buffer = epochs_of(10, 2, sampler=SamplerWithoutReplacement(shuffle=False))
    batches = iter(buffer)
    next(batches)
    buffer.extend(numbered(5, start=100))
    assert values(batches) == [[5], [6, 7], [8, 9]]


def test_passes_are_independent_and_idle_until_their_first_batch():
    buffer, fresh = epochs_of(10, 3, capacity=20), epochs_of(12, 3, capacity=20)
    unused, first, second = iter(buffer), iter(buffer), iter(buffer)
    buffer.extend(numbered(2, start=10))
    pairs = list(zip(first, second, strict=True))
    assert [values(each) for each in zip(*pairs, strict=True)] == [values(fresh), values(fresh)]
    del unused


def test_drop_last_drops_only_the_short_batch():
    assert list(map(len, epochs_of(10, 3, sampler=SamplerWithoutReplacement(True)))) == [3, 3, 3]
    with pytest.raises(NothingToSample, match="leaves no batch"):
        epochs_of(2, 3, sampler=SamplerWithoutReplacement(True)).sample()


def test_sample_keeps_its_epoch_across_batch_sizes_at_any_prefetch():
    def draws(prefetch):
        buffer = epochs_of(20, 4, prefetch=prefetch)
        return [buffer.sample(size) for size in (None, 7, None, 1, None)]

    assert sorted(flat(draws(3))) == list(range(20))
    assert values(draws(3)) == values(draws(0))


def test_the_seed_comes_from_torch_at_construction_and_sampling_leaves_torch_alone():
    def draws(**keywords):
        buffer = filled(numbered(99), seed=None, **keywords)
        before = torch.get_rng_state()
        drawn = buffer.sample(20)["x"].tolist()
        assert torch.get_rng_state().equal(before)
        return drawn

    torch.manual_seed(0)
    first, second = draws(), draws()
    torch.manual_seed(0)
    assert draws() == first != second
    assert draws(generator=torch.Generator().manual_seed(0)) == first


def test_batches_prefetched_before_empty_are_not_handed_out():
    buffer = filled(numbered(9), batch_size=4, prefetch=3)
    buffer.sample()
    buffer.empty()
    buffer.extend(numbered(9, start=100))
    assert buffer.sample()["x"].min() >= 100


def double(batch):
    batch["x"].mul_(2)
    return batch


def online_run(make_sampler, storage=LazyTensorStorage, **keywords):
    """A ring so small that most planned rows are overwritten before they are handed out."""
    buffer = filled(
        transitions(12),
        storage=storage(12),
        sampler=make_sampler(),
        batch_size=4,
        prefetch=3,
        **keywords,
    )
    batches = []
    for step in range(30):
        batches.append(buffer.sample())
        buffer.extend(transitions(5, start=12 + 5 * step))
        if step % 7 == 0:
            buffer.update_rows(buffer[:].set("observation", torch.zeros(12, 1)), "observation")
    return batches


@pytest.mark.parametrize(
    "sampler",
    [
        RandomSampler,
        SamplerWithoutReplacement,
        PrioritizedSampler,
        lambda: SliceSampler(slice_len=2),
    ],
)
def test_with_writes_on_the_training_thread_batches_do_not_depend_on_when_they_are_gathered(
    sampler,
):
    on_the_spot = online_run(sampler)
    in_background = online_run(sampler, LazyMemmapStorage, transform=double)
    assert [plain(double(batch)) for batch in on_the_spot] == list(map(plain, in_background))
    assert all(batch["x"].equal(batch["row_id"] * 2) for batch in in_background)


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("sampler", [RandomSampler, PrioritizedSampler])
def test_threads_that_write_and_read_at_once_never_see_a_torn_row(sampler, prefetch):
    def row(counter):
        return {key: torch.full((1024,), counter, dtype=torch.int32) for key in "abcd"}

    buffer = ReplayBuffer(
        storage=LazyTensorStorage(8), sampler=sampler(), batch_size=8, prefetch=prefetch
    )
    buffer.add(row(0))
    stop, whole, counters = threading.Event(), [], set()

    def write(counter):
        while not stop.is_set():
            buffer.extend([row(counter := counter + 2)])

    def read():
        while len(whole) < 300 or len(counters) < 50:
            rows = torch.cat(list(buffer.sample().select(*"abcd").values()), dim=1)
            counters.update(rows[:, 0].tolist())
            whole.append(rows.eq(rows[:, :1]).all())

    writers = [threading.Thread(target=write, args=(first,)) for first in range(2)]
    readers = [threading.Thread(target=read) for _ in range(2)]
    for thread in writers + readers:
        thread.start()
    for thread in readers:
        thread.join()
    stop.set()
    for thread in writers:
        thread.join()
    assert len(whole) >= 300
    assert all(whole)


@pytest.mark.parametrize("prefetch", [0, 2])
def test_threads_that_sample_together_share_an_epoch(prefetch):
    buffer, batches = epochs_of(400, 2, prefetch=prefetch), []
    threads = [
        threading.Thread(target=lambda: batches.extend([buffer.sample() for _ in range(50)]))
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(flat(batches)) == list(range(400))


@pytest.mark.parametrize("storage", [LazyTensorStorage, LazyMemmapStorage])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda b: pickle.loads(pickle.dumps(b))])
def test_a_copy_is_independent_and_goes_on_alike(duplicate, storage):
    keywords = {"sampler": PrioritizedSampler(), "views": NStep(2, 0.9), "transform": Stage(double)}
    buffer = filled(transitions(9), storage=storage(100_000), batch_size=4, prefetch=2, **keywords)
    buffer.sample()
    twin = duplicate(buffer)
    assert plain(twin.sample()) == plain(buffer.sample())
    twin.extend(transitions(3))
    twin.sampler.beta = 1
    assert (len(buffer), len(twin), buffer.sampler.beta) == (9, 12, 0.4)
