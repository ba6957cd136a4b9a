"""Plans that are made early, on the pipeline's thread, change no batch and no checkpoint."""

import random
import threading
import time

import pytest
import torch

import rbpipe
from rbpipe import ReplayLoader, Stage
from rbpipe.iteration.foresight import Foresight
from rbpipe.iteration.local import StoreFeed
from tests.interrupts.test_every_line import interrupt, moments
from tests.support import epochs_of, filled, flat, leftovers, plain, transitions

DEPTH = 4


def training_step(buffer):
    """It outlasts whatever the pipelines have been given."""
    for running in list(buffer.internals._passes):
        if (crew := running._pipeline._crew) is not None:
            crew.submit(bool).wait()
    time.sleep(3e-4)


def stepping(buffer, batches):
    for batch in batches:
        yield batch
        training_step(buffer)


@pytest.fixture
def foreseen(monkeypatch):
    """The batches that were handed out on the strength of an early plan."""
    batches, take = [], Foresight.take

    def noting(self, receive):
        taken = take(self, receive)
        batches.extend([taken[0]] if taken else [])
        return taken

    monkeypatch.setattr(Foresight, "take", noting)
    return batches


def noisy(batch, generator):
    return batch.set("noise", torch.rand(batch.shape, generator=generator))


SETUPS = {
    "uniform": lambda: {"transform": Stage(noisy, rng=True)},
    "prioritized": lambda: {"sampler": rbpipe.PrioritizedSampler()},
    "epochs": lambda: {"sampler": rbpipe.SamplerWithoutReplacement()},
    "slices": lambda: {"sampler": rbpipe.SliceSampler(slice_len=2)},
    "views": lambda: {"views": [rbpipe.NStep(2, 0.5), rbpipe.Goal("x", "goal")]},
}


def life_of(name, seed):
    options, dice = SETUPS[name](), random.Random(seed)
    buffer = filled(transitions(40), batch_size=4, prefetch=DEPTH, **options)
    seen, states = [], [buffer.state_dict()]

    def negate():
        rows = buffer[:]
        buffer.update_rows(rows.set("x", -rows["x"]), "x")

    def save():
        states.append(buffer.state_dict())
        seen.append({part: saved["checksum"] for part, saved in states[-1]["parts"].items()})

    events = [
        lambda: buffer.extend(transitions(dice.choice([1, 7, 30]), 100 * len(seen))),
        lambda: (buffer.empty(), buffer.extend(transitions(25, 100 * len(seen)))),
        lambda: buffer.load_state_dict(states[-1]),
        lambda: seen.append(plain(buffer.sample(2))),
        lambda: seen.append(plain(buffer.sample(timeout=60))),
        negate,
        save,
        *{
            "prioritized": [
                lambda: buffer.update_priority([0, 1], [dice.random() * 50, 0.0]),
                lambda: setattr(buffer.sampler, "beta", dice.random()),
                lambda: setattr(buffer.sampler, "alpha", dice.random()),
            ],
            "epochs": [lambda: setattr(buffer.sampler, "shuffle", not buffer.sampler.shuffle)],
            "slices": [lambda: setattr(buffer.sampler, "slice_len", dice.choice([1, 2]))],
            "views": [lambda: setattr(options["views"][0], "n", dice.choice([1, 2, 3]))],
        }.get(name, []),
    ]
    with buffer:
        for event in dice.sample(events * 3, 3 * len(events)):
            for _ in range(dice.randrange(1, 12)):
                seen.append(plain(buffer.sample()))
                training_step(buffer)
            event()
        save()
    return seen


@pytest.mark.parametrize("name", SETUPS)
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.soak) for n in (1, 2, 3))])
def test_batches_and_checkpoints_are_those_of_planning_in_turn(name, seed, foreseen, monkeypatch):
    early = life_of(name, seed)
    assert len(foreseen) > 20
    foreseen.clear()
    monkeypatch.setattr(StoreFeed, "plans_version", lambda _: None)
    assert early == life_of(name, seed)
    assert not foreseen


@pytest.mark.parametrize("length", [None, 11, 23])
def test_epochs_end_where_they_should_and_no_stage_runs_beyond_the_prefetch(length, foreseen):
    staged = []
    buffer = epochs_of(60, 3, prefetch=DEPTH, transform=lambda batch: staged.append(1) or batch)
    loader = ReplayLoader(buffer, batches_per_epoch=length)
    calm, taken = ReplayLoader(epochs_of(60, 3), batches_per_epoch=length), []
    for _ in range(3):
        for batch in stepping(buffer, loader):
            taken.append(batch)
            assert len(staged) <= len(taken) + DEPTH
    assert flat(taken) == [x for _ in range(3) for x in flat(calm)]
    assert foreseen and len(staged) == len(taken) and not leftovers()


def test_a_stages_error_comes_at_its_place_and_finish_ends_the_pass(foreseen):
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
        training_step(buffer)
    assert firsts == [None if x == 20 else x for x in range(0, 40, 2)]
    assert int(foreseen[-1]["x"][0]) == 38
    buffer.finish()
    assert not list(batches)


def test_a_users_sampler_draws_only_on_the_consumers_thread_and_in_turn(foreseen):
    threads = []

    class Noting(rbpipe.RandomSampler):
        def draw(self, rows, count, rng):
            threads.append(threading.current_thread())
            return super().draw(rows, count, rng)

    with filled(transitions(40), batch_size=4, prefetch=DEPTH, sampler=Noting()) as buffer:
        for _ in range(12):
            buffer.sample()
            training_step(buffer)
    assert threads == [threading.current_thread()] * (12 + DEPTH) and not foreseen


def test_an_exception_at_any_line_of_such_a_hand_over_loses_and_repeats_nothing(foreseen):
    def under_way():
        buffer = epochs_of(60, 2, prefetch=DEPTH)
        for _ in range(8):
            buffer.sample()
            training_step(buffer)
        return buffer

    expected = epochs_of(60, 2)
    expected = [expected.sample()["x"].tolist() for _ in range(20)]
    with under_way() as buffer:
        before, lines = len(foreseen), moments(buffer.sample, each=True)
        assert len(foreseen) == before + 1
    for number, moment in enumerate(lines):
        with under_way() as buffer:
            interrupt(buffer.sample, moment, number)
            done = int(buffer.stats()["sampled"]) // 2
            assert done in (8, 9)
            assert [buffer.sample()["x"].tolist() for _ in range(10)] == expected[done:][:10]
