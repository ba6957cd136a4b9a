import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rbpipe.kernels.heap import Values
from rbpipe.kernels.ring import CLOCK_COLUMNS, HEAD
from rbpipe.storage.arena import Arena, Directory
from rbpipe.storage.columns.heap import Heap
from rbpipe.storage.timeline import Geometry, Timeline


def new_heap():
    """Over a ring that is full, so that it expects no growth."""
    clock = np.zeros((1, CLOCK_COLUMNS), np.int64)
    clock[0, HEAD] = 1
    directory = Directory(Arena(), {})
    return Heap(
        directory, "heap", Timeline(Geometry(1, 1, 1), clock, np.zeros(1, np.uint8))
    ), directory


def size_of(directory):
    return sum(array.nbytes for array in directory.arrays.values())


SIZES = st.lists(st.sampled_from([0, 1, 100, 130, 5000, 70_000]), min_size=1, max_size=6)


@settings(max_examples=60)
@given(steps=st.lists(st.tuples(SIZES, st.integers(0, 2**16), st.booleans()), max_size=25))
def test_values_stay_as_they_were_put_whatever_is_dropped_around_them(steps):
    (heap, _), held, rng = new_heap(), {}, np.random.default_rng(0)
    for sizes, dropped, sweeps in steps:
        strings = [rng.bytes(size) for size in sizes]
        handles = heap.put(Values.of(strings)).tolist()
        assert held.keys().isdisjoint(handles)
        held |= dict(zip(handles, strings, strict=True))
        held = {h: held[h] for n, h in enumerate(held) if not dropped >> n % 16 & 1}
        if sweeps:
            heap.sweep(np.array([0, *held]))
        assert heap.get(np.array(list(held), np.int64)).strings() == list(held.values())


def test_a_value_keeps_its_base_alive():
    heap, _ = new_heap()
    base = heap.put(Values.of([b"base" * 100]))
    value = heap.put(Values.of([b"value"])._replace(bases=base))
    heap.sweep(value)
    heap.put(Values.of([b"x" * 50_000]))
    assert heap.get(heap.get(value).bases).strings() == [b"base" * 100]


def test_small_survivors_strand_no_memory():
    (heap, directory), kept = new_heap(), []
    for _ in range(200):
        kept.append(heap.put(Values.of([b"k" * 10, b"d" * 50_000]))[0])
        heap.sweep(np.array(kept))
    assert size_of(directory) < 300_000


def test_memory_goes_back_when_the_values_shrink():
    heap, directory = new_heap()
    heap.sweep(heap.put(Values.of([b"x" * 100_000] * 50)))
    assert size_of(directory) > 5_000_000
    for _ in range(3):
        heap.sweep(heap.put(Values.of([b"x" * 100] * 50)))
    assert size_of(directory) < 200_000


@pytest.mark.parametrize("handle", [5, 1 << 40 | 1 << 30, 9 << 40, -1])
def test_a_handle_that_leads_nowhere_is_an_error_and_no_crash(handle):
    heap, _ = new_heap()
    heap.put(Values.of([b"value"]))
    with pytest.raises(RuntimeError, match="not where its row says"):
        heap.get(np.array([handle]))
