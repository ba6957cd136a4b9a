"""Slices that run over the ends of episodes, and slices weighed by all their steps."""

import pytest
import torch

import rbpipe
from rbpipe import (
    FrameStack,
    LazyTensorStorage,
    NothingToSample,
    PrioritizedSliceSampler,
    SliceSampler,
    SliceSamplerWithoutReplacement,
)
from tests.support import TorchStorage, filled, plain, transitions

BY_TIME = {"slice_len": 8, "output_layout": "batch_time"}
CROSSING = {**BY_TIME, "cross_episodes": True}


def shares(first_steps):
    steps, counts = first_steps.unique(return_counts=True)
    return dict(zip(steps.tolist(), (counts / counts.sum()).tolist(), strict=True))


@pytest.mark.parametrize("storage", [LazyTensorStorage, TorchStorage])
def test_every_window_of_the_stream_is_equally_likely_and_no_stack_mixes_episodes(storage):
    keywords = {"sampler": SliceSampler(**CROSSING), "views": FrameStack("observation", 2)}
    buffer = filled(transitions(20, episode=3), storage=storage(17), **keywords)
    buffer.end_episodes()
    buffer.extend(transitions(2, 20, episode=3))
    batch = buffer.sample(8 * 20_000)
    x = batch["x"]
    assert shares(x[:, 0]) == pytest.approx(dict.fromkeys(range(5, 15), 0.1), abs=0.01)
    assert x.diff().eq(1).all()
    opens = (x % 3 == 0) | (x == 20)
    assert batch["observation"][:, :, 0, 0].long().equal(x - 1 + opens.long())
    opens[:, 0] = True
    assert batch["is_init"].equal(opens[..., None])


@pytest.mark.parametrize("layout", ["flat", "batch_time"])
def test_stored_flags_stay_and_a_stored_is_init_gains_the_starts(layout):
    rows = transitions(8, episode=3).set("is_init", torch.arange(8) == 4)
    sampler = SliceSampler(slice_len=8, cross_episodes=True, output_layout=layout)
    batch = filled(rows, sampler=sampler).sample(8).reshape(8)
    assert plain(batch["next"]) == plain(rows["next"])
    assert batch["is_init"].nonzero().flatten().tolist() == [0, 3, 4, 6]


def test_crossing_set_after_the_constructor_leaves_the_flags_too():
    sampler = SliceSampler(slice_len=2)
    sampler.cross_episodes = True
    assert not filled(transitions(2), sampler=sampler).sample(2)["next", "done"].any()


def rollout(steps, **slices):
    rows = torch.stack([transitions(steps, 100 * env, episode=3) for env in range(2)])
    sampler = SliceSamplerWithoutReplacement(**CROSSING, **slices)
    return filled(rows, storage=LazyTensorStorage(99, ndim=2), sampler=sampler, batch_size=8)


def test_an_epoch_has_each_window_once_or_without_overlap_each_step():
    assert sorted(batch["x"][0, 0] for batch in rollout(10)) == [0, 1, 2, 100, 101, 102]
    assert sorted(batch["x"][0, 0] for batch in rollout(16, overlap=False)) == [0, 8, 100, 108]
    with pytest.raises(ValueError, match=r"stream of 10 rows.*strict_length=False"):
        list(rollout(10, overlap=False))
    padded = rollout(10, overlap=False, strict_length=False)
    assert sum(batch["collector", "mask"].sum() for batch in padded) == 20


def test_a_stream_shorter_than_a_slice_has_none():
    with pytest.raises(NothingToSample, match="No stream is as long as a slice of 8"):
        filled(transitions(7), sampler=SliceSampler(**CROSSING)).sample(8)


def test_a_mixture_refuses_crossing_slices_beside_others():
    buffers = [filled(transitions(9), sampler=SliceSampler(**kind)) for kind in (BY_TIME, CROSSING)]
    with pytest.raises(ValueError, match="crossing"):
        rbpipe.Mixture(buffers, [1, 1], 16)


def weighed(fraction, **slices):
    sampler = PrioritizedSliceSampler(alpha=1, beta=1, eps=0, max_fraction=fraction, **slices)
    return filled(transitions(20, episode=10), sampler=sampler)


@pytest.mark.parametrize(
    ("fraction", "priority"), [(None, 1), (1, 1000), (0, 1007 / 8), (0.9, 900 + 100.7 / 8)]
)
def test_a_window_weighs_a_mix_of_its_maximum_and_its_mean(fraction, priority):
    buffer = weighed(fraction, **BY_TIME)
    buffer.update_priority([9], [1000.0])
    batch = buffer.sample(8 * 20_000)
    first, total = batch["x"][:, 0], priority + 5
    assert shares(first)[2] == pytest.approx(priority / total, abs=0.01)
    assert batch["priority_weight"][first == 2].unique().item() == pytest.approx(1 / priority)
    assert batch["priority_weight"][first != 2].eq(1).all()


@pytest.mark.parametrize("mixed", [False, True])
def test_one_priority_a_slice_goes_to_all_the_steps_that_weigh_it(mixed):
    buffer = weighed(0, **CROSSING)
    source = rbpipe.Mixture([buffer], [1], 8) if mixed else buffer
    batch = source.sample(8)
    source.update_priority(batch, [9.0])
    many = buffer.sample(8 * 1000)
    overlap = (8 - (many["x"][:, 0] - batch["x"][0, 0]).abs()).clamp(min=0)
    assert many["priority_weight"][:, 0].tolist() == pytest.approx(
        ((1 + overlap.min()) / (1 + overlap)).tolist()
    )


def test_weights_are_the_same_bit_for_bit_after_a_load():
    first, second, generator = weighed(0.3, **CROSSING), weighed(0.3, **CROSSING), torch.Generator()
    for step in range(20, 60):
        first.add(transitions(1, step, episode=10)[0])
        first.update_priority(first.sample(16), torch.rand(2, 8, generator=generator))
    second.load_state_dict(first.state_dict())
    assert plain(first.sample(800)) == plain(second.sample(800))
    assert first._store.planner.tree.mass == second._store.planner.tree.mass
