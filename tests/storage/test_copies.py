"""What another process may do with its copy of a buffer that is not shared."""

import copy
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

import rbpipe
from rbpipe import LazyMemmapStorage, LazyTensorStorage
from tests.support import FRESH_STARTS, filled, numbered

METHODS = ["fork", *FRESH_STARTS]
CHANGES = {
    "add": lambda buffer: buffer.add({"x": 9}),
    "update_rows": lambda buffer: buffer.update_rows(buffer[:], "x"),
    "update_priority": lambda buffer: buffer.update_priority([0], [2.0]),
    "load": lambda buffer: buffer.load_state_dict(buffer.state_dict()),
    "empty": lambda buffer: buffer.empty(),
    "finish": lambda buffer: buffer.finish(),
}


def written_row_by_row(kind=LazyTensorStorage):
    buffer = filled(numbered(1), storage=kind(9), sampler=rbpipe.PrioritizedSampler())
    for x in (1, 2, 3):
        buffer.add({"x": x})
    return buffer


def in_child(method, target, *arguments, meanwhile=lambda: None):
    process = multiprocessing.get_context(method).Process(target=target, args=arguments)
    process.start()
    meanwhile()
    process.join()
    assert process.exitcode == 0


def try_each_change(buffer):
    for change in CHANGES.values():
        with pytest.raises(RuntimeError, match=r"only a copy.*shared=True"):
            change(buffer)
    own = copy.deepcopy(buffer)
    own.add({"x": 4})
    assert (len(buffer), own[:]["x"].tolist()) == (4, [0, 1, 2, 3, 4])


@pytest.mark.parametrize("kind", [LazyTensorStorage, LazyMemmapStorage])
@pytest.mark.parametrize("method", METHODS)
def test_a_copy_refuses_what_its_original_would_never_see(method, kind):
    buffer = written_row_by_row(kind)
    in_child(method, try_each_change, buffer)
    assert buffer[:]["x"].tolist() == [0, 1, 2, 3]


def test_so_does_one_that_was_sent_to_a_pool():
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        pool.submit(try_each_change, written_row_by_row()).result()


def try_to_add(buffer):
    with pytest.raises(RuntimeError, match="only a copy"):
        buffer.add({"x": 5})


def write_as_a_rank(buffer, file):
    torch.distributed.init_process_group("gloo", f"file://{file}", world_size=1, rank=0)
    buffer.add({"x": 4})
    assert len(buffer) == 5
    in_child("fork", try_to_add, buffer)


@pytest.mark.parametrize("method", METHODS)
def test_a_rank_takes_its_copy_for_its_own_and_its_actors_do_not(method, tmp_path):
    in_child(method, write_as_a_rank, written_row_by_row(), tmp_path / "group")


def read_before_and_after(buffer, turn, still_reads):
    assert buffer[:]["x"].tolist() == [0, 1, 2, 3]
    turn.wait()
    turn.wait()
    with pytest.raises(RuntimeError, match="stale"):
        buffer.sample(1)
    if still_reads:
        assert len(buffer[:]) == 4
    else:
        with pytest.raises(RuntimeError, match="stale"):
            len(buffer)
    buffer.close()


@pytest.mark.parametrize("change", ["add", "update_rows", "update_priority", "load", "empty"])
@pytest.mark.parametrize("kind", [LazyTensorStorage, LazyMemmapStorage])
@pytest.mark.parametrize("method", METHODS)
def test_a_copy_is_not_read_once_its_original_has_changed(method, kind, change):
    buffer, turn = written_row_by_row(kind), multiprocessing.get_context(method).Barrier(2)

    def meanwhile():
        turn.wait()
        CHANGES[change](buffer)
        turn.wait()

    arguments = buffer, turn, change == "update_priority"
    in_child(method, read_before_and_after, *arguments, meanwhile=meanwhile)


def go_on_alone(buffer, limiter, turn):
    turn.wait()
    own = filled(numbered(2), capacity=9, limiter=limiter)
    limiter.min_size = 2
    assert len(own.sample(1)) == 1
    assert copy.deepcopy(buffer)[:]["x"].tolist() == [0, 1, 2]


def test_a_stale_copy_can_be_made_ones_own_and_leaves_other_buffers_settings_alone():
    limiter, turn = rbpipe.RateLimiter(min_size=1), multiprocessing.get_context("fork").Barrier(2)
    buffer = filled(numbered(3), capacity=9, limiter=limiter)

    def meanwhile():
        buffer.add({"x": 3})
        turn.wait()

    in_child("fork", go_on_alone, buffer, limiter, turn, meanwhile=meanwhile)
