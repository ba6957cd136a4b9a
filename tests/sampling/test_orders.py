from collections import Counter

import numpy as np
import pytest
import torch
from scipy.stats import chisquare

from rbpipe import LazyTensorStorage, ReplayBuffer
from rbpipe.kernels.random import permute
from tests.support import epochs_of, flat, numbered


def test_uniform_draws_weigh_streams_by_their_rows():
    buffer = ReplayBuffer(storage=LazyTensorStorage(90, ndim=2, streams=3), seed=0)
    buffer.extend(numbered(47), stream=0)
    buffer.extend(numbered(5, start=47), stream=2)
    counts = torch.cat([buffer.sample(100)["x"] for _ in range(500)]).bincount()
    assert not counts[:17].any()
    assert chisquare(counts[17:]).pvalue > 0.01


def shuffled(key, size):
    order = np.arange(size)
    permute(key, size, order)
    return order


@pytest.mark.parametrize("size", [1, 2, 3, 255, 256, 257, 513, 1025, 2**16 + 1, 2**17 + 1])
def test_a_permutation_has_each_value_once(size):
    assert np.array_equal(np.sort(shuffled(size, size)), np.arange(size))


def test_all_orders_of_a_few_rows_are_equally_likely():
    counts = Counter(tuple(shuffled(key, 4)) for key in range(12_000))
    assert len(counts) == 24
    assert chisquare(list(counts.values())).pvalue > 0.01


@pytest.mark.parametrize("size", [257, 1025])
def test_just_above_a_power_of_two_places_and_neighbours_are_uniform(size):
    orders = np.stack([shuffled(key, size) for key in range(6000)])
    assert chisquare(np.bincount(orders[:, -1], minlength=size)).pvalue > 0.001
    assert chisquare(np.bincount((orders[:, 1] - orders[:, 0]) % size)[1:]).pvalue > 0.001


def test_the_next_seed_is_not_the_next_epoch():
    first = epochs_of(50, 50, seed=0)
    orders = [flat(first), flat(first), flat(epochs_of(50, 50, seed=1))]
    assert len(set(map(tuple, orders))) == 3
