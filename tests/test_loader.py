import itertools
import multiprocessing
import os
import random
import signal

import lightning
import numpy as np
import pytest
import torch

from rbpipe import CheckpointError, LazyTensorStorage, ReplayLoader, SamplerWithoutReplacement
from rbpipe.loader import steer
from rbpipe.passes.epochs import Steering
from tests.ranks import on_two_ranks
from tests.support import epochs_of, eventually, filled, flat, leftovers, numbered, plain, values


def test_len_counts_batches():
    assert len(ReplayLoader(epochs_of(103, 10))) == 11
    assert len(ReplayLoader(epochs_of(103, 10, sampler=SamplerWithoutReplacement(True)))) == 10
    loader = ReplayLoader(filled(numbered(5), batch_size=2), batches_per_epoch=7)
    assert len(loader) == len(list(loader)) == 7
    with pytest.raises(TypeError, match="batches_per_epoch"):
        len(ReplayLoader(loader.buffer))


@pytest.mark.parametrize(
    ("prefetch", "workers", "method"),
    [(3, 0, None), (0, 1, "fork"), (None, 3, "fork"), (2, 1, "spawn")],
)
def test_batches_are_the_same_at_any_prefetch_depth_and_worker_count(prefetch, workers, method):
    expected, buffer = epochs_of(23, 4), epochs_of(23, 4, prefetch=prefetch)
    loader = ReplayLoader(buffer, num_workers=workers, multiprocessing_context=method)
    for _ in range(1 if method == "spawn" else 2):
        assert list(map(plain, loader)) == list(map(plain, expected))


def test_new_loaders_on_one_buffer_do_not_repeat_an_order():
    buffer = epochs_of(23, 4)
    assert flat(ReplayLoader(buffer)) != flat(ReplayLoader(buffer))


def test_epochs_of_a_set_length_go_on_where_the_last_stopped():
    loader = ReplayLoader(epochs_of(12, 2, prefetch=2), batches_per_epoch=4)
    rows = [x for _ in range(3) for x in flat(loader)]
    assert sorted(rows[:12]) == sorted(rows[12:]) == list(range(12))


def test_workers_say_when_their_copy_is_stale_and_get_a_new_one_each_epoch():
    buffer = epochs_of(20, 2, capacity=99)
    loader = ReplayLoader(buffer, num_workers=1)
    with pytest.raises(RuntimeError, match=r"stale.*shared=True"):
        for _ in loader:
            buffer.add({"x": 20})
    assert sorted(flat(loader)) == list(range(20)) + [20] * (len(buffer) - 20)


def test_workers_on_a_shared_buffer_written_by_the_training_thread_change_no_batch():
    def run(workers):
        buffer = filled(
            numbered(6), storage=LazyTensorStorage(6, shared=True), batch_size=3, prefetch=3
        )
        for step, batch in enumerate(
            ReplayLoader(buffer, batches_per_epoch=40, num_workers=workers)
        ):
            buffer.extend(numbered(4, start=6 + 4 * step))
            yield batch

    assert values(run(2)) == values(run(0))


def test_a_worker_that_dies_is_an_error_and_not_a_hang():
    buffer = epochs_of(9, 1, transform=lambda batch: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(RuntimeError, match=r"worker \d+ died"):
        list(ReplayLoader(buffer, num_workers=2))
    assert not leftovers()


def test_workers_do_not_share_torchs_global_random_numbers():
    buffer = epochs_of(8, 1, transform=lambda batch: torch.rand(()).item())
    loader = ReplayLoader(buffer, num_workers=2)
    assert len({*loader, *loader}) == 16


SIZES = [(101, 10), (9, 2), (8, 2), (21, 10), (5, 1), (1, 4)]


def epochs_by_size(rank):
    found = {}
    for rows, batch_size in SIZES:
        loader = ReplayLoader(epochs_of(rows, batch_size, seed=rank, prefetch=2 * rank))
        found[rows, batch_size] = len(loader), values(loader), values(loader)
    return found


def test_ranks_get_equally_many_batches_and_every_row_once_though_seeded_differently():
    ranks = on_two_ranks(epochs_by_size)
    for (rows, batch_size), steps in zip(SIZES, [6, 3, 2, 2, 3, 1], strict=True):
        for epoch in (1, 2):
            batches = [batch for rank in ranks for batch in rank[rows, batch_size][epoch]]
            assert {len(rank[rows, batch_size][epoch]) for rank in ranks} == {steps}
            assert all(0 < len(batch) <= batch_size for batch in batches)
            seen = list(itertools.chain(*batches))
            assert (set(seen), len(seen)) == (set(range(rows)), max(rows, 2 * steps))
        assert ranks[0][rows, batch_size][0] == steps
    assert ranks[0][101, 10][1] != ranks[0][101, 10][2]


def other_uses(rank):
    errors = []
    for rows in (numbered(8 + rank), numbered(8, start=rank)):
        with pytest.raises(RuntimeError, match="shard=False") as caught:
            next(iter(ReplayLoader(filled(rows, batch_size=2))))
        errors.append(str(caught.value))
    own = flat(ReplayLoader(epochs_of(30, 4), shard=False))
    endless = flat(ReplayLoader(filled(numbered(999), batch_size=9), batches_per_epoch=2))
    return errors, own, endless


def test_ranks_that_disagree_fail_together_and_ranks_never_draw_alike():
    first, second = on_two_ranks(other_uses)
    assert first[0] == second[0]
    assert "rows (8 and 9)" in first[0][0]
    assert "contents" in first[0][1]
    assert sorted(first[1]) == sorted(second[1]) == list(range(30))
    assert first[1] != second[1]
    assert first[2] != second[2]


@pytest.mark.parametrize(
    "name",
    [
        *("batches_per_epoch", "num_workers", "pin_memory", "device", "shard", "sampler"),
        *("buffer", "batch_size"),
    ],
)
def test_a_setting_that_cannot_change_cannot_be_assigned(name):
    with pytest.raises(AttributeError, match=name):
        setattr(ReplayLoader(epochs_of(4, 2)), name, 1)


def test_an_epoch_saved_with_another_batch_size_begins_anew():
    saved, loader = ReplayLoader(epochs_of(12, 2)), ReplayLoader(epochs_of(12, 4))
    next(iter(saved))
    with pytest.warns(UserWarning, match="batch size"):
        loader.load_state_dict(saved.state_dict())
    assert list(map(len, loader)) == [4, 4, 4]


def test_a_steered_loader_calls_back_and_can_repeat_its_first_epoch():
    loader, calls = ReplayLoader(epochs_of(4, 2)), []
    steer(loader, Steering(True, lambda: calls.append("epoch"), lambda: calls.append("batch")))
    assert values(loader) == values(loader)
    assert calls == ["epoch", "batch", "batch"] * 2


@pytest.mark.parametrize("prefetch", [0, 2])
def test_a_save_with_a_bookmark_continues_from_the_bookmark(prefetch):
    loader, resumed = (ReplayLoader(epochs_of(12, 2, prefetch=prefetch)) for _ in range(2))
    epochs, batches = steer(loader, Steering()), iter(loader)
    next(batches)
    bookmark, rest = epochs.bookmark(), values(batches)
    resumed.load_state_dict(epochs.state(bookmark))
    assert (values(resumed), len(rest)) == (rest, 5)


def with_pid(batch):
    return batch.set("pid", torch.full_like(batch["x"], os.getpid()))


@pytest.mark.parametrize("shared", [False, True])
def test_persistent_workers_stay_while_their_copy_is_good_and_change_no_batch(shared):
    def make():
        return epochs_of(8, 2, storage=LazyTensorStorage(20, shared=shared), transform=with_pid)

    def next_pid(steps=None):
        batches, plainly = (list(itertools.islice(each, steps)) for each in (loader, twin))
        assert values(batches) == values(plainly)
        return flat(batches, "pid")[0]

    loader, twin = ReplayLoader(make(), num_workers=1, persistent_workers=True), make()
    first = next_pid()
    assert next_pid(1) == next_pid() == first
    for buffer in (loader.buffer, twin):
        buffer.extend(numbered(2, 8))
    assert (next_pid() == first) == shared
    for buffer in (loader.buffer, twin):
        buffer.append_transform(lambda batch: batch.set("x", -batch["x"]))
    assert next_pid() != first
    assert len(multiprocessing.active_children()) == 1
    loader.buffer.close()
    eventually(lambda: not leftovers())


def test_persistent_workers_need_workers_and_end_with_their_loader():
    with pytest.raises(ValueError, match="num_workers"):
        ReplayLoader(epochs_of(4, 2), persistent_workers=True)
    loader = ReplayLoader(buffer := epochs_of(4, 2), num_workers=2, persistent_workers=True)
    list(loader)
    del loader
    eventually(lambda: not leftovers())
    assert len(buffer) == 4


def test_global_random_numbers_in_a_worker_depend_on_the_batch_alone():
    def noise(batch):
        return torch.rand(()).item(), np.random.rand(), random.random()

    one, three = (
        list(ReplayLoader(epochs_of(9, 1, transform=noise), num_workers=n)) for n in (1, 3)
    )
    assert one == three and len({value for each in one for value in each}) == 27


def test_after_a_workers_death_the_other_batches_come_from_new_ones():
    def fatal(batch):
        return os.kill(os.getpid(), signal.SIGKILL) if batch["x"] == 2 else batch

    buffer = epochs_of(9, 1, sampler=SamplerWithoutReplacement(shuffle=False), transform=fatal)
    with buffer:
        batches = iter(ReplayLoader(buffer, num_workers=1, persistent_workers=True))
        assert flat(itertools.islice(batches, 2)) == [0, 1]
        with pytest.raises(RuntimeError, match="died"):
            next(batches)
        assert flat(batches) == list(range(3, 9))


def test_fabric_saves_the_rows_of_a_buffer_that_is_being_written(tmp_path):
    fabric = lightning.Fabric(devices=1, accelerator="cpu")
    loader, resumed = (
        ReplayLoader(filled(numbered(10), 99, batch_size=4), batches_per_epoch=5) for _ in "ab"
    )
    for _ in fabric.setup_dataloaders(loader.as_dataloader()):
        loader.buffer.extend(numbered(2, len(loader.buffer)))
    fabric.save(tmp_path / "run.ckpt", {"loader": loader})
    fabric.load(tmp_path / "run.ckpt", {"loader": resumed})
    assert len(resumed.buffer) == 20 and values(resumed) == values(loader)


def test_a_ranks_own_rows_never_reach_another_through_the_loaders_state():
    first, second = (
        ReplayLoader(
            filled(numbered(4, 10 * n), 9, batch_size=2), shard=False, rank=n, world_size=2
        )
        for n in range(2)
    )
    next(iter(first))
    first.buffer.add({"x": 4})
    with pytest.raises(CheckpointError, match="holds no rows"):
        second.load_state_dict(first.state_dict())


def test_a_look_at_the_buffer_does_not_take_a_loaders_saved_epoch():
    loader, resumed = (ReplayLoader(epochs_of(12, 2)) for _ in "ab")
    next(batches := iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert len(list(resumed.buffer)) == 6
    assert values(resumed) == values(batches)


def test_a_state_from_after_the_loop_begins_the_next_epoch():
    loader, resumed = (ReplayLoader(epochs_of(12, 2)) for _ in "ab")
    list(loader)
    resumed.load_state_dict(loader.state_dict())
    assert values(resumed) == values(loader) != []


def test_two_loaders_of_a_live_buffer_each_resume_their_own_epoch():
    buffers = [epochs_of(12, 2, capacity=20) for _ in "ab"]
    loaders, resumed = ([ReplayLoader(buffer) for _ in "ab"] for buffer in buffers)
    running = [iter(loader) for loader in loaders]
    for batches in (*running, running[0]):
        next(batches)
    buffers[0].add({"x": 12})
    for loader, other in zip(loaders, resumed, strict=True):
        other.load_state_dict(loader.state_dict())
    assert list(map(values, resumed)) == list(map(values, running))


def test_a_loader_that_has_not_begun_saves_no_other_readers_pass():
    loader, resumed = (ReplayLoader(epochs_of(12, 2)) for _ in "ab")
    next(iter(loader.buffer))
    resumed.load_state_dict(loader.state_dict())
    assert values(resumed) == values(loader)
