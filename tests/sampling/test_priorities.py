import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from rbpipe import (
    LazyTensorStorage,
    NothingToSample,
    PrioritizedSampler,
    ReplayBuffer,
    TensorDictPrioritizedReplayBuffer,
)
from tests.support import filled, numbered


def prioritized(count, capacity=None, **keywords):
    settings = {"alpha": 1, "beta": 1, "eps": 0, **keywords}
    return filled(numbered(count), capacity, sampler=PrioritizedSampler(**settings))


def priorities(buffer):
    """Relative to the least, by slot. With alpha and beta 1, that is one over the weight."""
    batch = buffer.sample(20_000)
    found = dict(zip(batch["index"].tolist(), (1 / batch["priority_weight"]).tolist(), strict=True))
    return pytest.approx([found[slot] for slot in sorted(found)])


def test_many_extreme_updates_leave_no_error_behind():
    buffer, slots = prioritized(4, capacity=1000), np.arange(4)
    for step in range(100_000):
        buffer.update_priority(slots, 1e-3 if step % 2 else 1e6)
    buffer.update_priority(slots, [1, 2, 3, 4])
    counts = buffer.sample(100_000)["index"].bincount()
    assert chisquare(counts, [10_000, 20_000, 30_000, 40_000]).pvalue > 0.01


def test_an_old_batch_does_not_touch_the_row_that_replaced_it_but_a_slot_does():
    buffer = prioritized(2)
    old = buffer[:]
    buffer.add({"x": 2})
    buffer.update_priority(old, [9.0, 3.0])
    assert priorities(buffer) == [1, 3]
    buffer.update_priority(old["index"], [9.0, 3.0])
    assert priorities(buffer) == [3, 1]


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -1.0, 1e300])
def test_an_invalid_priority_changes_nothing(bad):
    buffer = prioritized(2)
    with pytest.raises(ValueError, match="number 1 is"):
        buffer.update_priority([0, 1], [5.0, bad])
    assert priorities(buffer) == [1, 1]


def test_a_new_row_gets_the_largest_priority_now_held():
    buffer = prioritized(2, capacity=3)
    buffer.update_priority(0, 1e30)
    buffer.update_priority([0, 1], [1.0, 4.0])
    buffer.add({"x": 2})
    assert priorities(buffer) == [1, 4, 4]


@pytest.mark.parametrize(
    "given",
    [
        torch.tensor([1.0, 2.0], requires_grad=True) * 1,
        torch.tensor([[1.0], [2.0]]),
        torch.tensor([1.0, 2.0], dtype=torch.bfloat16),
        np.array([1, 2]),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ],
)
def test_priorities_come_in_many_forms(given):
    buffer = prioritized(2)
    given = torch.tensor([1.0, 2.0], device=given) if isinstance(given, str) else given
    buffer.update_priority(buffer[:], given)
    assert priorities(buffer) == [1, 2]


@pytest.mark.parametrize("count", [1, 8, 9, 65, 700])
def test_draws_and_weights_follow_the_papers_formulas_as_alpha_and_beta_change(count):
    buffer = prioritized(count, eps=0.01)
    given = np.random.default_rng(0).uniform(0.1, 3, count)
    buffer.update_priority(np.arange(count), given)
    for alpha, beta in [(0.6, 0.4), (0.9, 1.0), (0.0, 0.5)]:
        buffer.sampler.alpha, buffer.sampler.beta = alpha, beta
        chance = (given + 0.01) ** alpha / ((given + 0.01) ** alpha).sum()
        weight = (count * chance) ** -beta
        batch = buffer.sample(100_000)
        assert np.allclose(
            batch["priority_weight"], (weight / weight.max())[batch["index"].numpy()]
        )
        counts = batch["index"].bincount(minlength=count)
        assert count == 1 or chisquare(counts, chance * 100_000).pvalue > 0.001


def test_the_preset_reads_priorities_from_written_rows_and_from_batches():
    buffer = TensorDictPrioritizedReplayBuffer(
        alpha=1, beta=1, eps=0, storage=LazyTensorStorage(3), priority_key="error", seed=0
    )
    buffer.extend({"error": [1.0, 2.0]})
    buffer.add({"error": 5.0})
    assert priorities(buffer) == [1, 2, 5]
    with pytest.raises(ValueError, match="priority must be"):
        buffer.add({"error": -1.0})
    buffer.update_tensordict_priority(buffer[:].set("error", torch.tensor([3.0, 1.0, 1.0])))
    assert priorities(buffer) == [3, 1, 1]


def test_rows_with_batch_dimensions_take_their_largest_priority():
    buffer = filled(numbered(6).reshape(2, 3), sampler=PrioritizedSampler(alpha=1, beta=1, eps=0))
    buffer.update_priority(buffer[:], torch.tensor([[1.0, 0, 0], [0, 4, 2]]))
    assert set(buffer.sample(100)["priority_weight"].flatten().tolist()) == {1, 0.25}


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: prioritized(3).update_priority([0, 1], [1, 2, 3]), "shape"),
        (lambda: prioritized(3, 9).update_priority([5], [1]), "Slot 5 holds no row"),
        (lambda: prioritized(3).update_priority([0.5], [1]), "integers"),
        (lambda: prioritized(3).update_priority(numbered(1), [1]), "no 'row_id'"),
        (lambda: prioritized(3).update_tensordict_priority(numbered(1)), "no 'td_error'"),
        (lambda: filled(numbered(3)).update_priority([0], [1]), "RandomSampler has no priorities"),
        (lambda: prioritized(3, max_capacity=2), "max_capacity=2"),
        (lambda: prioritized(3, alpha=-1), "alpha"),
        (
            lambda: ReplayBuffer(storage=LazyTensorStorage(1), sampler=prioritized(1).sampler),
            "another",
        ),
    ],
)
def test_misuse_names_its_cause(misuse, message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        misuse()


def test_priorities_that_are_all_zero_are_an_error():
    buffer = prioritized(2)
    buffer.update_priority([0, 1], 0.0)
    with pytest.raises(NothingToSample, match="eps"):
        buffer.sample(1)


def test_stats_show_the_spread_of_priorities():
    buffer = prioritized(3)
    buffer.update_priority([0, 1, 2], [2, 4, 10])
    assert (buffer.stats()["priority_max"], buffer.stats()["priority_spread"]) == (10, 5)


def test_new_rows_get_no_priority_from_those_that_their_write_evicts_in_any_stream():
    storage = LazyTensorStorage(32, ndim=2)
    buffer = filled({"x": torch.zeros(2, 16)}, storage=storage, sampler=PrioritizedSampler())
    buffer.update_priority([0, 16], [500.0, 1000.0])
    buffer.add({"x": torch.ones(2)})
    assert buffer.stats()["priority_max"] == 1
