import copy
import itertools
import threading

import pytest
import torch
from tensordict import TensorDict

from rbpipe import (
    CheckpointError,
    LazyTensorStorage,
    Mixture,
    PrioritizedSampler,
    RateLimiter,
    ReplayBuffer,
    ReplayLoader,
    SliceSampler,
)
from tests.ranks import on_two_ranks
from tests.support import epochs_of, eventually, filled, flat, numbered, plain, transitions


def mixed(**keywords):
    live = filled(numbered(9, start=100), capacity=20, sampler=PrioritizedSampler(alpha=1, eps=0))
    return Mixture([epochs_of(10, None), live], [3, 1], 4, seed=0, **keywords)


def test_every_batch_has_the_set_shares_and_epochs_run_on_across_batches():
    batches = list(itertools.islice(mixed(prefetch=2), 10))
    assert flat(batches, "buffer_id") == [0, 0, 0, 1] * 10
    rows = flat(batch[:3] for batch in batches)
    assert all(sorted(rows[at : at + 10]) == list(range(10)) for at in (0, 10, 20))
    assert min(flat(batch[3:] for batch in batches)) >= 100


def test_workers_change_no_batch():
    runs = [ReplayLoader(mixed(), batches_per_epoch=5, num_workers=n) for n in (0, 2)]
    assert list(map(plain, runs[0])) == list(map(plain, runs[1]))


def test_priorities_and_fields_go_back_to_each_rows_own_buffer():
    mixture = mixed()
    batch = mixture.sample(400)
    mixture.update_tensordict_priority(batch.set("td_error", (batch["x"] == 104).float()))
    assert set(mixture.sample(400)[300:]["x"].tolist()) == {104}
    assert mixture.sample()["priority_weight"].tolist() == [1] * 4
    assert mixture.update_rows(batch.set("x", -batch["x"]), "x") == 19
    assert flat([buffer[:2] for buffer in mixture.buffers]) == [0, -1, -100, -101]


def test_a_batch_has_the_common_fields_after_each_buffers_own_transform():
    first = {"r": torch.ones(2, dtype=torch.float64), "w": ["a", "a"], "only": [1, 2]}
    second = {"r": torch.ones(2), "w": ["b", "b"]}
    buffers = [filled(first, 2, transform=lambda b: b.set("r", b["r"] * 2)), filled(second, 2)]
    batch = Mixture(buffers, [1, 1], 2).sample()
    assert (batch["r"].tolist(), batch["r"].dtype, batch["w"]) == (
        [2, 1],
        torch.float32,
        ["a", "b"],
    )
    assert "only" not in batch.keys()  # noqa: SIM118


def test_shares_are_whole_slices():
    buffers = [filled(transitions(9), sampler=SliceSampler(slice_len=3)) for _ in range(2)]
    assert Mixture(buffers, [1, 1], 9).sample()["buffer_id"].tolist() == [0] * 6 + [1] * 3


def test_a_load_that_one_buffer_refuses_changes_none(tmp_path):
    mixed().dumps(tmp_path)
    other = Mixture([filled(numbered(1), capacity=10), filled({"y": [1]}, capacity=20)], [1, 1], 2)
    with pytest.raises(CheckpointError, match="do not fit"):
        other.loads(tmp_path)
    assert list(map(len, other.buffers)) == [1, 1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda a, b: Mixture([a, b], [1], 4), "one weight for each"),
        (lambda a, b: Mixture([a, b], [1, -1], 4), "weight"),
        (lambda a, b: Mixture([a, b], [100, 1], 4), "some for each"),
        (lambda a, b: Mixture([a, a], [1, 1], 4), "twice"),
        (lambda a, b: Mixture([a, copy.copy(a)], [1, 1], 4), "twice"),
        (lambda a, b: Mixture([a, b], [1, 1], 4).sample(), "disagree on 'x'"),
    ],
)
def test_misuse_names_its_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make(filled(numbered(3)), filled({"x": torch.zeros(3, 2)}, 3))


def demonstrations_seen(rank):
    return flat(batch[:3] for batch in ReplayLoader(mixed(), batches_per_epoch=5))


def test_ranks_split_each_epoch_of_a_mixed_buffer():
    first, second = on_two_ranks(demonstrations_seen)
    assert sorted(first + second) == sorted(list(range(10)) * 3)


@pytest.mark.parametrize("prefetch", [0, 2])
@pytest.mark.parametrize("way", ["empty", "load"])
def test_shares_hold_after_a_buffers_rows_are_replaced(way, prefetch):
    first = epochs_of(100, None)
    mixture = Mixture([first, filled(numbered(3))], [1, 1], 4, prefetch=prefetch)
    mixture.sample()
    if way == "empty":
        first.empty()
        first.extend(numbered(10, start=500))
    else:
        sampler = first.sampler
        first.load_state_dict(filled(numbered(10, 500), 100, sampler=sampler).state_dict())
    assert sorted(flat(mixture.sample()[:2] for _ in range(5))) == list(range(500, 510))


def test_a_mixed_batch_is_refused_by_one_of_its_buffers():
    mixture = mixed()
    with pytest.raises(ValueError, match="Give it to the Mixture"):
        mixture.buffers[1].update_priority(mixture.sample(), 9.0)


def test_sample_with_a_timeout_waits_for_the_empty_buffer():
    live = ReplayBuffer(storage=LazyTensorStorage(9))
    with pytest.raises(TimeoutError):
        Mixture([filled(numbered(3)), live], [1, 1], 2).sample(timeout=0.01)


def test_shares_that_would_give_slices_of_two_lengths_are_refused():
    buffers = [
        filled(transitions(20, episode=10), sampler=SliceSampler(num_slices=2)) for _ in "ab"
    ]
    with pytest.raises(ValueError, match=r"slices of \[2, 6\] steps"):
        Mixture(buffers, [1, 3], 16)
    assert len(Mixture(buffers, [1, 1], 16).sample()) == 16


def test_a_wait_is_for_the_buffer_that_has_nothing_to_sample_even_if_it_is_the_larger():
    small = filled(transitions(5), sampler=SliceSampler(slice_len=2))
    large = filled(transitions(20, episode=1), 40, sampler=SliceSampler(slice_len=2))

    def write():
        eventually(lambda: large._store.waiters.calls)
        large.extend(transitions(5))

    threading.Thread(target=write, daemon=True).start()
    assert len(Mixture([small, large], [1, 1], 4).sample(timeout=60)) == 4


def test_the_info_follows_rows_that_a_buffers_stage_has_moved_or_dropped():
    sorting = filled(numbered(99), transform=lambda batch: batch[batch["x"].argsort()[1:]])
    batch, info = Mixture([sorting, filled(numbered(9))], [1, 1], 8).sample(return_info=True)
    assert plain(info) == plain(batch.select("index", "row_id", "buffer_id"))


@pytest.mark.parametrize("priority", [[5.0, 7, 5, 7], [[5.0, 2], [7, 3], [5, 2], [7, 3]]])
def test_rows_with_agents_get_their_priorities_as_in_a_lone_buffer(priority):
    class Oldest(PrioritizedSampler):
        def draw(self, rows, count, rng):
            self._seen = rows.priorities(ids := rows.ids(range(len(rows)))).tolist()
            return ids[:count]

    rows = TensorDict(x=torch.zeros(4, 2), batch_size=[4, 2])
    mixture = Mixture([filled(rows, sampler=Oldest()) for _ in "ab"], [1, 1], 4)
    mixture.update_priority(mixture.sample(), torch.tensor(priority))
    mixture.sample()
    assert [buffer.sampler._seen for buffer in mixture.buffers] == [[5, 7, 1, 1]] * 2


def test_a_buffer_with_no_share_is_not_waited_for():
    live = ReplayBuffer(storage=LazyTensorStorage(9), limiter=RateLimiter(min_size=5))
    batch = Mixture([filled(numbered(3)), live], [1, 0], 4).sample(timeout=60)
    assert batch["buffer_id"].tolist() == [0] * 4


def test_a_limiter_counts_a_share_that_spans_two_epochs_as_one():
    limited = epochs_of(3, None, limiter=RateLimiter(1, min_size=3, tolerance=3))
    mixture = Mixture([filled(numbered(3)), limited], [1, 1], 4)
    mixture.sample()
    with pytest.raises(TimeoutError):
        mixture.sample(timeout=0)


def test_persistent_workers_get_a_stage_that_is_added_to_one_of_the_buffers():
    with Mixture([member := filled(numbered(1, 5))], [1], 1) as mixture:
        loader = ReplayLoader(mixture, batches_per_epoch=1, num_workers=1, persistent_workers=True)
        assert flat(loader) == [5]
        member.append_transform(lambda batch: batch.set("x", -batch["x"]))
        assert flat(loader) == [-5]
