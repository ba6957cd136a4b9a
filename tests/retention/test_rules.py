import itertools

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

import rbpipe
from rbpipe import (
    KeepBest,
    LazyTensorStorage,
    ListStorage,
    MaxStaleness,
    MaxUses,
    NothingToSample,
    PrioritizedSampler,
    ReplayBuffer,
    Reservoir,
)
from tests.ranks import on_two_ranks
from tests.support import filled, flat, numbered, plain, transitions


def by_age(buffer, key="x"):
    rows = buffer[:]
    return rows[key][rows["row_id"].argsort()].tolist()


@pytest.mark.parametrize("at_once", [1, 2, 5])
def test_keep_best_keeps_the_highest_and_of_equals_the_first(at_once):
    buffer = ReplayBuffer(storage=LazyTensorStorage(3), retention=KeepBest("score"))
    for rows in numbered(5).set("score", torch.tensor([5, 1, 7, 3, 3])).split(at_once):
        buffer.extend(rows)
    assert by_age(buffer) == [0, 2, 3]
    assert buffer.add({"x": 5, "score": 3}) == -1
    assert buffer.stats()["dropped/KeepBest"] == 3


def test_keep_best_holds_the_top_of_a_stable_sort():
    rng = np.random.default_rng(0)
    scores = rng.choice(
        [-np.inf, -2.5, -0.0, 0.0, 1e-30, 3.0, np.inf],
        3000,
        p=[0.3, 0.3, 0.18, 0.18, 0.02, 0.01, 0.01],
    )
    rows, done = numbered(3000).set("score", torch.from_numpy(scores)), 0
    buffer = ReplayBuffer(storage=LazyTensorStorage(100), retention=KeepBest("score"))
    while done < 3000:
        buffer.extend(rows[done : (done := done + int(rng.integers(1, 150)))])
        assert by_age(buffer) == sorted(np.argsort(-scores[:done], kind="stable")[:100].tolist())


def test_keep_best_reads_the_rows_of_a_list():
    rows = [{"score": score, "tokens": [0] * score} for score in (5, 1, 7, 3)]
    buffer = filled(rows, storage=ListStorage(2), retention=KeepBest("score"))
    loaded = ReplayBuffer(storage=ListStorage(2), retention=KeepBest("score"))
    loaded.load_state_dict(buffer.state_dict())
    loaded.add({"score": 6, "tokens": []})
    assert sorted(row["score"] for row in loaded[:]) == [6, 7]


def reservoir(seed, capacity=2):
    return ReplayBuffer(storage=LazyTensorStorage(capacity), retention=Reservoir(), seed=seed)


def test_every_subset_is_equally_likely_to_be_in_a_reservoir():
    counts = dict.fromkeys(itertools.combinations(range(6), 2), 0)
    buffer = reservoir(0)
    for _ in range(1500):
        buffer.empty()
        for rows in numbered(6).split([1, 3, 1, 1]):
            buffer.extend(rows)
        counts[tuple(by_age(buffer))] += 1
    assert chisquare(list(counts.values())).pvalue > 0.01


def test_a_reservoir_follows_its_seed_and_goes_on_alike_after_a_load():
    buffers = [reservoir(seed, 20) for seed in (0, 0, 1, 2)]
    for start in range(0, 400, 50):
        if start == 200:
            buffers[3].load_state_dict(buffers[0].state_dict())
        for buffer in buffers:
            buffer.extend(numbered(50, start))
    assert by_age(buffers[0]) == by_age(buffers[1]) == by_age(buffers[3]) != by_age(buffers[2])


@pytest.mark.parametrize("prefetch", [0, 4])
@pytest.mark.parametrize(
    "sampler", [rbpipe.RandomSampler, PrioritizedSampler, rbpipe.SamplerWithoutReplacement]
)
def test_each_row_is_handed_out_just_so_often(sampler, prefetch):
    buffer = filled(
        numbered(20), sampler=sampler(), retention=MaxUses(3), batch_size=10, prefetch=prefetch
    )
    if sampler is PrioritizedSampler:
        buffer.update_priority([0], 1e12)
    assert sorted(flat(buffer.sample() for _ in range(6))) == sorted([*range(20)] * 3)
    reason = "is empty" if buffer.sampler.exhausts else "MaxUses has dropped 20"
    with pytest.raises(NothingToSample, match=reason):
        buffer.sample()
    with pytest.raises(TimeoutError):
        buffer.sample(timeout=0.01)


def test_priorities_follow_their_rows_and_not_their_slots():
    sampler = PrioritizedSampler(alpha=1, beta=1, eps=0)
    buffer = filled(numbered(4), sampler=sampler, retention=KeepBest("x"))
    old = buffer[:]
    buffer.update_priority(old, [9.0, 1.0, 1.0, 2.0])
    buffer.add({"x": 4})
    buffer.update_priority(old[:1], 1000.0)
    buffer.sampler.alpha = 1.0
    for loaded in (
        buffer,
        ReplayBuffer(storage=LazyTensorStorage(9), sampler=PrioritizedSampler(eps=0)),
    ):
        loaded.load_state_dict(buffer.state_dict()) if loaded is not buffer else None
        batch = loaded.sample(500)
        weights = dict(zip(batch["x"].tolist(), batch["priority_weight"].tolist(), strict=True))
        assert weights == {1: 1, 2: 1, 3: 0.5, 4: 0.5}


def versioned(count, version, start=0):
    return transitions(count, start).set("policy_version", torch.full((count,), version))


@pytest.mark.parametrize(
    "keywords",
    [
        dict,
        lambda: {"sampler": PrioritizedSampler()},
        lambda: {"sampler": rbpipe.SamplerWithoutReplacement()},
        lambda: {"views": [rbpipe.NStep(2, 0.5), rbpipe.FrameStack("observation", 2)]},
        lambda: {"sampler": rbpipe.PrioritizedSliceSampler(slice_len=2)},
        lambda: {"sampler": rbpipe.SliceSampler(slice_len=4, strict_length=False)},
    ],
)
def test_no_lag_is_above_the_limit_however_early_a_batch_was_planned(keywords):
    def make():
        options = {"retention": MaxStaleness(1), "batch_size": 8, "prefetch": 4, "seed": 0}
        return ReplayBuffer(storage=LazyTensorStorage(40), **options, **keywords())

    buffer, lags = make(), set()
    for version in range(20):
        buffer.version = version
        buffer.extend(versioned(7, version, 7 * version))
        assert len(buffer) == (14 if version else 7)
        resumed = make()
        resumed.load_state_dict(buffer.state_dict())
        batch = buffer.sample()
        assert plain(batch) == plain(resumed.sample())
        lags |= set((version - batch["policy_version"]).tolist())
    assert lags == {0, 1}
    assert buffer.stats()["dropped/MaxStaleness"] == 18 * 7


def test_in_streams_a_stale_row_takes_those_before_it_along():
    buffer = ReplayBuffer(storage=LazyTensorStorage(20, ndim=2), retention=MaxStaleness(0))
    buffer.extend({"x": [[0, 1, 2], [3, 4, 5]], "policy_version": [[1, 0, 1], [0, 1, 1]]})
    buffer.version = 1
    assert buffer[:]["x"].tolist() == [2, 4, 5]
    buffer.add({"x": 6, "policy_version": 0}, stream=0)
    assert set(buffer.sample(50)["x"].tolist()) == {4, 5}


def test_a_row_is_as_old_as_its_oldest_token():
    storage = LazyTensorStorage(9, ragged=["versions"])
    buffer = filled(
        {"x": [0, 1], "versions": [[3, 2, 3], [3]]},
        storage=storage,
        retention=MaxStaleness(1, "versions"),
    )
    buffer.version = torch.tensor(4)
    assert by_age(buffer) == [1]


class Solved(rbpipe.Retention):
    """Turns odd rows away, and lets a row go once it has been seen with a low priority."""

    def uses(self, new):
        return np.where(new["x"] % 2, 0, np.inf)

    def handed_out(self, rows, ids):
        return ids[rows.priorities(ids) < 0.5]


def test_a_rule_of_ones_own_has_a_say_at_writes_and_at_hand_outs():
    buffer = filled(
        numbered(10),
        sampler=PrioritizedSampler(alpha=0),
        retention=Solved(),
        prefetch=2,
        batch_size=50,
    )
    buffer.update_priority(buffer[:], buffer[:]["x"] / 10)
    buffer.sample()
    assert by_age(buffer) == [6, 8]
    assert buffer.stats()["dropped/Solved"] == 8


class Newest(rbpipe.Sampler):
    def draw(self, rows, count, rng):
        return rows.ids(-1 - rng.integers(2, size=count))


def test_a_sampler_of_ones_own_views_and_a_mixture_work_on_kept_rows():
    rows = numbered(9).set("score", torch.tensor([9, 9, 0, 9, 0, 0, 9, 0, 0]))
    best = filled(
        rows, 4, sampler=Newest(), retention=KeepBest("score"), views=rbpipe.Select(["x"])
    )
    batch = rbpipe.Mixture([best, filled(numbered(1, 50))], [1, 1], 60, prefetch=2).sample()
    assert set(batch["x"].tolist()) == {3, 6, 50}


def test_a_planned_batch_shows_its_rows_even_if_better_ones_have_replaced_them():
    def second(write):
        buffer = filled(numbered(8), retention=KeepBest("x"), prefetch=2, batch_size=4)
        buffer.sample()
        buffer.extend(numbered(write, 100))
        return plain(buffer.sample())

    assert second(8) == second(0)


def test_rows_move_between_a_ring_and_other_rules(tmp_path):
    ring = filled(numbered(9), 6)
    best = ReplayBuffer(storage=LazyTensorStorage(6), retention=KeepBest("x"))
    best.load_state_dict(ring.state_dict())
    best.extend({"x": [4, 0]})
    best.dumps(tmp_path)
    queue = ReplayBuffer(storage=LazyTensorStorage(7), sampler=rbpipe.QueueSampler())
    for loaded in (ring, queue):
        loaded.loads(tmp_path)
    expected = [4, 5, 6, 7, 8, 4]
    assert (
        by_age(ring)
        == flat([queue.sample(6)])
        == flat([rbpipe.load_dataset(tmp_path)[:]])
        == expected
    )


def test_a_second_save_writes_only_the_parts_whose_rows_changed(tmp_path):
    def rows(count):
        return {"score": torch.rand(count), "x": torch.rand(count, 250)}

    buffer = filled(rows(20_000), 20_000, retention=KeepBest("score"))
    buffer.dumps(tmp_path)
    before = set(tmp_path.rglob("*"))
    buffer.extend(rows(4))
    buffer.dumps(tmp_path)
    assert sum(path.stat().st_size for path in set(tmp_path.rglob("*")) - before) < 5_000_000


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (
            lambda b: b.add({"score": float("nan"), "policy_version": 5}),
            "KeepBest got NaN from 'score'",
        ),
        (lambda b: b.add({"score": 1.0, "policy_version": float("nan")}), "MaxStaleness got NaN"),
        (lambda b: setattr(b, "version", 4), "cannot go back from 5 to 4"),
        (lambda b: setattr(b, "version", 5.5), "whole number"),
        (lambda b: b.update_rows(b[:], "score"), "KeepBest has placed the rows by 'score'"),
        (lambda b: setattr(b._config.policy.rules[1], "n", 9), "before the first write"),
        (lambda b: setattr(b, "retention", None), "is fixed"),
        (
            lambda b: setattr(rbpipe.Mixture([filled(numbered(1))], [1], 1), "version", 1),
            "is fixed",
        ),
        (lambda b: rbpipe.Mixture([b], [1], 1), "acts at hand-out"),
        (lambda b: filled(numbered(1), retention=KeepBest("score")), "KeepBest names the field"),
        (lambda b: filled({"x": [[1, 2]]}, retention=KeepBest("x")), "one number for each of 1"),
        (lambda b: filled(numbered(1), retention=rbpipe.Retention()), "needs one of"),
        (lambda b: filled(numbered(1), retention=MaxUses), "rules such as"),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(act, message):
    rules = [KeepBest("score"), MaxStaleness(2)]
    buffer = filled({"score": [0.5], "policy_version": [5.0]}, 1, retention=rules)
    buffer.version = 5
    with pytest.raises((ValueError, TypeError, AttributeError), match=message):
        act(buffer)
    assert (by_age(buffer, "score"), buffer.version, buffer.stats()["written"]) == ([0.5], 5, 1)


@pytest.mark.parametrize(
    "keywords",
    [
        lambda: {"sampler": rbpipe.SliceSampler(slice_len=2)},
        lambda: {"views": rbpipe.NStep(2, 0.5)},
        lambda: {"storage": LazyTensorStorage(9, share_next=True)},
        lambda: {"storage": LazyTensorStorage(9, ndim=2)},
    ],
)
def test_an_own_rule_that_lets_rows_leave_out_of_order_is_refused_beside_neighbours(keywords):
    with pytest.raises(ValueError, match="out of order"):
        filled(transitions(9), retention=Solved(), **keywords())


def epochs_on_a_rank(rank):
    best = filled(
        numbered(30),
        10,
        retention=KeepBest("x"),
        sampler=rbpipe.SamplerWithoutReplacement(),
        batch_size=3,
    )
    with pytest.raises(ValueError, match="shard=False"):
        next(iter(rbpipe.ReplayLoader(filled(numbered(9), retention=MaxUses(1), batch_size=3))))
    return flat(rbpipe.ReplayLoader(best))


def test_ranks_share_an_epoch_of_kept_rows_but_not_rows_that_are_used_up():
    assert sorted(itertools.chain(*on_two_ranks(epochs_on_a_rank))) == list(range(20, 30))


def test_a_lists_rows_may_have_a_version_for_each_of_their_tokens():
    buffer = ReplayBuffer(storage=ListStorage(4), retention=MaxStaleness(1))
    buffer.extend([{"policy_version": [0, 1, 1]}, {"policy_version": [1, 1]}])
    buffer.version = 2
    assert [row["policy_version"] for row in buffer[:]] == [[1, 1]]


def test_a_rule_may_name_its_one_key_without_a_list():
    class Best(rbpipe.Retention):
        keys = "score"

        def worth(self, new, rng):
            return new["score"]

    buffer = filled({"score": [1.0]}, retention=Best())
    with pytest.raises(ValueError, match="placed the rows by 'score'"):
        buffer.update_rows(buffer[:], "score")
    with pytest.raises(ValueError, match="NaN from 'score'"):
        buffer.add({"score": np.nan})


def test_a_rule_keeps_what_it_knew_of_its_rows_when_a_resume_changes_another():
    def make(lag):
        rules = [Reservoir(), MaxUses(2), MaxStaleness(lag)]
        return ReplayBuffer(storage=LazyTensorStorage(100), retention=rules, seed=0)

    saved, resumed = make(1), make(2)
    saved.extend({"x": torch.arange(10_000), "policy_version": torch.zeros(10_000)})
    saved.sample(50)
    with pytest.warns(UserWarning, match="begins afresh"):
        resumed.load_state_dict(state := saved.state_dict())
    resumed.sample(150)
    assert len(resumed) == 0
    with pytest.warns(UserWarning, match="begins afresh"):
        resumed.load_state_dict(state)
    resumed.extend({"x": torch.arange(10_000, 11_000), "policy_version": torch.zeros(1000)})
    assert (resumed[:]["x"] >= 10_000).sum() < 40


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
@pytest.mark.parametrize("start", [2**53 - 20, 1_800_000_000_000_000_000, 2**63 - 50, -(2**62) - 9])
@pytest.mark.parametrize("at_once", [1, 40])
def test_keep_best_tells_large_integers_apart_also_after_a_load(dtype, start, at_once):
    start, offsets = abs(start) if dtype is np.uint64 else start, np.arange(40) * 7 % 40
    times = np.array([start + int(offset) for offset in offsets], dtype)
    saved, buffer = (
        ReplayBuffer(storage=LazyTensorStorage(3), retention=KeepBest("t")) for _ in "ab"
    )
    saved.extend({"t": times[:20]})
    buffer.load_state_dict(saved.state_dict())
    for at in range(20, 40, at_once):
        buffer.extend({"t": times[at : at + at_once]})
    assert sorted(buffer[:]["t"].tolist()) == [start + 37, start + 38, start + 39]


def stale_steps(versions):
    buffer = ReplayBuffer(storage=LazyTensorStorage(9), retention=MaxStaleness(3))
    outcome = {"reward": [1.0] * 6, "terminated": [False, False, True, False, False, False]}
    buffer.version = 3
    buffer.extend({"policy_version": versions, "next": outcome})
    return buffer


@pytest.mark.parametrize(
    ("versions", "returns"),
    [
        ([9, 9, 9, 9, 9, 9], [3, 2, 1, 3, 2, 1]),
        ([9, 0, 9, 9, 9, 9], [1, 1, 3, 2, 1]),  # it goes stale
        ([9, 9, 9, 9, -1, 9], [3, 2, 1, 1, 1]),  # it is turned away
    ],
)
def test_max_staleness_keeps_episodes_and_joins_no_rows_across_one_that_left(versions, returns):
    saved, again = stale_steps(versions), stale_steps([9] * 6)
    saved.version = 4
    again.load_state_dict(saved.state_dict())
    summing = ReplayBuffer(storage=LazyTensorStorage(9), views=rbpipe.NStep(3, 1.0))
    summing.load_state_dict(again.state_dict())
    assert summing.read(summing[:]["row_id"].sort()[0])["next", "reward"].tolist() == returns
    assert len(saved.episodes()) == len(again.episodes()) == returns.count(1)


@pytest.mark.parametrize("gap", ["end_episodes", "stale", "turned away"])
def test_the_row_after_a_gap_begins_an_episode(gap):
    buffer = stale_steps([9, 9, 9, 9, 9, {"stale": 0, "turned away": -1}.get(gap, 9)])
    buffer.version = 4
    if gap == "end_episodes":
        buffer.end_episodes()
    buffer.add({"policy_version": 9, "next": {"reward": 1.0, "terminated": False}})
    assert len(buffer.episodes()[-1]) == 1


def test_a_sampler_finds_rows_by_age_under_a_rule_without_listing_them(monkeypatch):
    class ByAge(rbpipe.Sampler):
        def draw(self, rows, count, rng):
            return rows.ids(np.arange(-count, 0))

    rng = np.random.default_rng(0)
    buffer = ReplayBuffer(storage=LazyTensorStorage(7), sampler=ByAge(), retention=KeepBest("k"))
    for step in range(60):
        buffer.extend({"x": [2 * step, 2 * step + 1], "k": step / 9 + rng.random(2)})
        with monkeypatch.context() as patch:
            patch.setattr(buffer._store.table.timeline, "held_ids", None)
            batch = buffer.sample(len(buffer))
        assert batch["x"].tolist() == sorted(buffer[:]["x"].tolist())
