"""Data-parallel shares, and an epoch that goes on with another number of ranks."""

import itertools
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rbpipe import (
    LazyTensorStorage,
    Mixture,
    QueueSampler,
    ReplayLoader,
    SamplerWithoutReplacement,
    SliceSamplerWithoutReplacement,
)
from tests.ranks import on_ranks, on_two_ranks
from tests.support import epochs_of, filled, flat, numbered, transitions, values


def test_rank_and_world_size_split_an_epoch_with_no_process_group():
    shares = [flat(ReplayLoader(epochs_of(23, 4), rank=rank, world_size=3)) for rank in range(3)]
    assert sorted(itertools.chain(*shares)) == list(range(23))
    assert len(ReplayLoader(epochs_of(23, 4), rank=2, world_size=3)) == 2


@pytest.mark.parametrize("share", [{"rank": 0}, {"world_size": 2}, {"rank": 2, "world_size": 2}])
def test_a_rank_needs_a_world_that_has_it(share):
    with pytest.raises(ValueError, match="rank"):
        ReplayLoader(epochs_of(4, 2), **share)


def in_pairs(process):
    share = {"rank": process // 2, "world_size": 2}
    shared_out = values(ReplayLoader(epochs_of(20, 4, seed=process), **share))
    own = values(ReplayLoader(epochs_of(20, 4, seed=process % 2), shard=False, **share))
    unlike = filled(numbered(8, start=process == 3), batch_size=2)
    with pytest.raises(RuntimeError, match="Ranks 2 and 3 differ in their contents"):
        next(iter(ReplayLoader(unlike, shard=False, **share)))
    storage = LazyTensorStorage(8, shared=True)
    queue = filled(numbered(8), storage=storage, sampler=QueueSampler(), batch_size=2)
    with pytest.raises(ValueError, match="broadcast"):
        next(iter(ReplayLoader(queue, shard=False, **share)))
    return shared_out, own


def test_processes_of_one_rank_get_equal_batches_though_seeded_differently():
    first, its_peer, second, other_peer = on_ranks(4, in_pairs)
    assert (first, second) == (its_peer, other_peer)
    assert sorted(itertools.chain(*first[0], *second[0])) == list(range(20))
    assert first[1] != second[1]


def in_stages(make, stages, **options):
    """Each stage is a number of ranks and of steps. Returns every rank's batches at each."""
    state, seen = None, []
    for world, steps in stages:
        loaders = [ReplayLoader(make(), rank=r, world_size=world, **options) for r in range(world)]
        for loader in loaders if state else ():
            loader.sampler.set_epoch(0)
            loader.load_state_dict(state)
        for loader in loaders:
            loader.sampler.set_epoch(0)
        seen.append([values(itertools.islice(loader, steps)) for loader in loaders])
        state = loaders[0].state_dict()
    return seen


def rows_in(stages):
    return [x for stage in stages for rank in stage for batch in rank for x in batch]


@settings(max_examples=150)
@given(
    rows=st.integers(1, 60),
    batch_size=st.integers(1, 5),
    stages=st.lists(st.tuples(st.integers(1, 4), st.integers(1, 5)), min_size=1, max_size=3),
    last_world=st.integers(1, 4),
    prefetch=st.sampled_from([0, 3]),
    budget=st.booleans(),
)
def test_other_ranks_get_each_remaining_row_once(
    rows, batch_size, stages, last_world, prefetch, budget
):
    def make():
        if not budget:
            return epochs_of(rows, batch_size, prefetch=prefetch)
        tokens = {"x": torch.arange(rows), "t": [torch.zeros(1 + n % 7) for n in range(rows)]}
        options = {"storage": LazyTensorStorage(rows, ragged=["t"]), "token_budget": 12}
        return filled(tokens, sampler=SamplerWithoutReplacement(), batch_size=batch_size, **options)

    seen = in_stages(make, [*stages, (last_world, None)])
    assert all(len({len(rank) for rank in stage}) == 1 for stage in seen)
    found = rows_in(seen)
    assert set(found) == set(range(rows))
    if len(found) > rows:  # only to give every rank a batch in the last step
        last = next(stage for stage in reversed(seen) if stage[0])
        assert len(found) - rows < len(last)
        earlier = rows_in([*seen[: seen.index(last)], [rank[:-1] for rank in last]])
        assert len(earlier) == len(set(earlier))


def test_with_drop_last_other_ranks_take_whole_steps_only():
    def make():
        return epochs_of(23, 2, sampler=SamplerWithoutReplacement(drop_last=True))

    found = rows_in(in_stages(make, [(2, 2), (3, None)]))
    assert len(found) == len(set(found)) == 8 + 12
    assert len(rows_in(in_stages(make, [(2, 5), (3, 1), (4, None)]))) == 20


def test_other_ranks_get_each_remaining_slice_once():
    def make():
        sampler = SliceSamplerWithoutReplacement(slice_len=2)
        return filled(transitions(40), sampler=sampler, batch_size=4)

    starts = rows_in(in_stages(make, [(2, 3), (3, 1), (1, None)]))[::2]
    assert sorted(starts) == [x for x in range(40) if x % 5 < 4]


@pytest.mark.parametrize("mixed", [False, True])
def test_random_draws_go_on_with_fewer_ranks_and_repeat_no_batch(mixed):
    def make():
        buffer = filled(numbered(10_000), batch_size=4)
        return Mixture([buffer, filled(numbered(99))], [1, 1], 4, seed=0) if mixed else buffer

    with warnings.catch_warnings(action="error"):
        before, after = in_stages(make, [(3, 4), (1, None)], batches_per_epoch=12)
    assert len(after[0]) == 8
    assert len({tuple(batch) for rank in before + after for batch in rank}) == 20


def test_a_loop_that_stops_at_len_is_told_that_it_left_rows_out():
    saved, loader = (ReplayLoader(epochs_of(24, 1), rank=0, world_size=n) for n in (1, 4))
    list(itertools.islice(saved, 4))
    loader.load_state_dict(saved.state_dict())
    list(itertools.islice(loader, len(loader) - 4))
    with pytest.raises(RuntimeError, match="rows left"):
        next(iter(loader))


def first_steps(rank):
    loader = ReplayLoader(epochs_of(30, 2, seed=rank))
    return flat(itertools.islice(loader, 3)), loader.state_dict()


def test_one_process_finishes_the_epoch_of_two_real_ranks():
    (first, state), (second, _) = on_two_ranks(first_steps)
    loader = ReplayLoader(epochs_of(30, 2))
    loader.load_state_dict(state)
    assert sorted(first + second + flat(loader)) == list(range(30))
