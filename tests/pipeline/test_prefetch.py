import threading

import pytest

import rbpipe
from rbpipe import ReplayLoader
from tests.support import epochs_of, filled, flat, leftovers, transitions

DEPTH = 8


@pytest.mark.parametrize("length", [None, 11, 23])
def test_epochs_end_where_they_should_and_no_stage_runs_beyond_the_prefetch(length):
    staged = []
    buffer = epochs_of(60, 3, prefetch=DEPTH, transform=lambda batch: staged.append(1) or batch)
    loader = ReplayLoader(buffer, batches_per_epoch=length)
    calm, taken = ReplayLoader(epochs_of(60, 3), batches_per_epoch=length), []
    for _ in range(3):
        for batch in loader:
            taken.append(batch)
            assert len(staged) <= len(taken) + DEPTH
    assert flat(taken) == [x for _ in range(3) for x in flat(calm)]
    assert len(staged) == len(taken) and not leftovers()


def test_a_stages_error_comes_at_its_place_and_finish_ends_the_pass():
    def failing(batch):
        if batch["x"][0] == 20:
            raise KeyError("the eleventh")
        return batch

    sampler = rbpipe.SamplerWithoutReplacement(shuffle=False)
    buffer = epochs_of(60, 2, sampler=sampler, prefetch=DEPTH, transform=failing)
    batches, firsts = iter(ReplayLoader(buffer, batches_per_epoch=99)), []
    for _ in range(20):
        try:
            firsts.append(int(next(batches)["x"][0]))
        except KeyError:
            firsts.append(None)
    assert firsts == [None if x == 20 else x for x in range(0, 40, 2)]
    buffer.finish()
    assert not list(batches)


def test_a_users_sampler_draws_only_on_the_consumers_thread_and_in_turn():
    threads = []

    class Noting(rbpipe.RandomSampler):
        def draw(self, rows, count, rng):
            threads.append(threading.current_thread())
            return super().draw(rows, count, rng)

    with filled(transitions(40), batch_size=4, prefetch=DEPTH, sampler=Noting()) as buffer:
        for _ in range(12):
            buffer.sample()
    assert threads == [threading.current_thread()] * (12 + DEPTH)
