"""``read``, ``sample((groups, size))`` and ``sample(out=)``."""

import pytest
import torch

import rbpipe
from rbpipe import ListStorage, Mixture, NStep, PrioritizedSampler, SliceSampler
from tests.support import epochs_of, filled, numbered, plain, transitions


def test_read_gives_rows_by_id_with_the_views_and_without_the_stages():
    buffer = filled(transitions(8), 9, views=NStep(3, 0.5), transform=lambda b: b.exclude("x"))
    buffer.extend(transitions(4, 8))
    batch = buffer.read([[11, 5], [3, 3]])
    assert batch["x"].tolist() == batch["row_id"].tolist() == [[11, 5], [3, 3]]
    assert batch["next", "reward"].flatten().tolist() == [12, 6 + 7 / 2 + 8 / 4, 6.5, 6.5]
    with pytest.raises(IndexError, match="row id 2, which is not held"):
        buffer.read([2])


def test_read_marks_no_slices_and_gives_a_list_storages_rows():
    batch = filled(transitions(5), sampler=SliceSampler(slice_len=2)).read([1, 2])
    assert not batch["next", "done"].any()
    listed = filled(["a", "b"], storage=ListStorage(2))
    assert listed.read([1, 0]) == ["b", "a"]


BUFFERS = {
    "prefetched": lambda: filled(numbered(99), batch_size=4, prefetch=2),
    "prioritized": lambda: filled(numbered(99), sampler=PrioritizedSampler()),
    "slices": lambda: filled(transitions(20), sampler=SliceSampler(num_slices=2)),
    "text": lambda: filled({"word": list("abcdef")}, 6),
    "staged": lambda: filled(numbered(99), transform=lambda b: b.set("x", b["x"] - b["x"].min())),
    "mixture": lambda: Mixture([epochs_of(7, 1), filled(numbered(9))], [1, 3], 4, seed=0),
}


@pytest.mark.parametrize("name", BUFFERS)
def test_groups_are_the_batches_of_as_many_calls(name):
    (groups, info), single = BUFFERS[name]().sample((3, 4), return_info=True), BUFFERS[name]()
    assert groups.shape == (3, 4)
    assert list(map(plain, groups)) == [plain(single.sample(4)) for _ in range(3)]
    assert plain(info) == plain(groups.select(*info))


def test_groups_run_on_into_the_next_epoch_and_miss_no_row():
    rows = epochs_of(10, 4).sample((5, 4))["x"].flatten()
    assert sorted(rows[:10].tolist()) == sorted(rows[10:].tolist()) == list(range(10))


def test_groups_of_a_set_number_of_slices_leave_out_a_short_batch():
    sampler = rbpipe.SliceSamplerWithoutReplacement(num_slices=2, output_layout="batch_time")
    assert filled(transitions(5), sampler=sampler).sample((3, 6)).shape == (3, 2, 3)


def test_groups_can_be_written_back_through_a_mixture():
    buffers = [filled(numbered(1, start), sampler=PrioritizedSampler()) for start in (1, 2)]
    mixture = Mixture(buffers, [1, 1], 4)
    groups = mixture.sample((3, 4))
    mixture.update_priority(groups, groups["x"] * 3.0)
    mixture.update_rows(groups.set("x", -groups["x"]), "x")
    assert [(b.stats()["priority_max"], b[0]["x"]) for b in buffers] == [(3, -1), (6, -2)]


@pytest.mark.parametrize("size", [4, (2, 4)])
@pytest.mark.parametrize("name", BUFFERS)
def test_out_is_filled_in_place_with_the_batch_that_comes_next(name, size):
    buffer, twin = BUFFERS[name](), BUFFERS[name]()
    out, _ = buffer.sample(size), twin.sample(size)
    address = out["row_id"].data_ptr()
    assert buffer.sample(size, out=out) is out
    assert out["row_id"].data_ptr() == address
    assert plain(out) == plain(twin.sample(size))


@pytest.mark.parametrize("prefetch", [0, 2])
def test_an_out_that_does_not_fit_is_left_alone_and_loses_no_batch(prefetch):
    buffer = epochs_of(6, 4, prefetch=prefetch)
    out = buffer.sample()
    before = plain(out)
    with pytest.raises(ValueError, match=r"'x' is torch.int64\[2\].*drop_last"):
        buffer.sample(out=out)
    assert plain(out) == before
    assert sorted(before["x"] + buffer.sample()["x"].tolist()) == list(range(6))


def test_out_takes_bare_tensors():
    out = torch.zeros(3, 2)
    assert filled(torch.ones(4, 2)).sample(3, out=out).eq(1).all() and out.eq(1).all()


@pytest.mark.parametrize("size", [(1, 2, 3), (0, 4), (2, -1)])
def test_a_bad_shape_is_refused(size):
    with pytest.raises(ValueError, match=r"groups|batch_size"):
        filled(numbered(9)).sample(size)


def test_epochs_with_no_full_batch_for_a_group_are_an_error():
    sampler = rbpipe.SliceSamplerWithoutReplacement(num_slices=4)
    with pytest.raises(rbpipe.NothingToSample, match="no full batch"):
        filled(transitions(6, episode=6), sampler=sampler).sample((2, 16))
