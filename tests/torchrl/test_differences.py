"""Where rbpipe.torchrl differs from TorchRL, or does more. None of this needs TorchRL."""

import copy
import multiprocessing

import pytest
import torch

import rbpipe
from rbpipe import torchrl as rl
from tests.support import episodes_of, numbered, transitions


def test_slices_never_cross_the_write_head_and_a_failed_write_changes_nothing():
    sampler = rl.PrioritizedSliceSampler(8, 1, 1, slice_len=3)
    buffer = rl.TensorDictReplayBuffer(storage=rl.LazyTensorStorage(8), sampler=sampler)
    rows = episodes_of(11).set("td_error", torch.ones(11))
    for piece in rows.split(6):
        buffer.extend(piece)
    for bad in (
        rows.clone().update({"x": torch.ones(11, 2), "new": rows["x"]}),
        rows.clone().set("td_error", -torch.ones(11)),
    ):
        with pytest.raises(ValueError, match=r"'x'|negative"):
            buffer.extend(bad)
    assert buffer.write_count == 11 and "new" not in buffer[:]
    assert buffer.sample(300)["x"].view(-1, 3).diff().eq(1).all()


@pytest.mark.parametrize("ndim", [1, 2])
def test_slices_of_a_wrapped_ring_come_from_every_episode_that_is_long_enough(ndim):
    storage = rl.LazyTensorStorage(12 * ndim, ndim=ndim)
    buffer = rl.ReplayBuffer(storage=storage, sampler=rl.SliceSampler(slice_len=3))
    for start in range(0, 21, 7):
        rows = [transitions(7, start + 100 * stream) for stream in range(ndim)]
        buffer.extend(torch.stack(rows) if ndim == 2 else rows[0])
        held = set(buffer["x"].flatten().tolist())
        expected = {x for x in held if x % 5 < 3 and x + 2 in held}
        assert set(buffer.sample(1500)["x"][::3].tolist()) == expected


def test_a_few_long_episodes_are_found_among_many_short_ones():
    buffer = rl.ReplayBuffer(
        storage=rl.LazyTensorStorage(999), sampler=rl.SliceSampler(slice_len=3)
    )
    buffer.extend(episodes_of(*[1] * 500))
    with pytest.raises(rbpipe.NothingToSample):
        buffer.sample(6)
    buffer.extend(episodes_of(3))
    assert buffer.sample(6)["x"].tolist() == [0, 1, 2] * 2


def test_a_field_that_some_writes_lack_is_zeros_there():
    buffer = rl.TensorDictReplayBuffer(storage=rl.LazyTensorStorage(4))
    buffer.extend(numbered(2, 1))
    buffer.extend(numbered(2, 3).set(("policy", "value"), torch.ones(2, 2)))
    buffer.add(buffer[3].exclude("x"))
    buffer.add(numbered(1, 9)[0])
    assert buffer["x"].tolist() == [0, 9, 3, 4]
    assert buffer["policy", "value"].sum(1).tolist() == [2, 0, 2, 2]


def write_pairs(buffer):
    buffer.extend((torch.ones(2, 3), {"a": torch.zeros(2, 3)}))


@pytest.mark.parametrize("prefetch", [None, 2])
def test_another_process_can_make_the_first_write_and_its_kind_of_row_is_kept(prefetch, tmp_path):
    def make():
        storage = rl.LazyTensorStorage(7, ndim=2)
        return rl.ReplayBuffer(storage=storage, batch_size=4, prefetch=prefetch)

    buffer, loaded = make().share(), make()
    child = multiprocessing.get_context("fork").Process(target=write_pairs, args=(buffer,))
    child.start()
    child.join()
    buffer.dumps(tmp_path)
    loaded.loads(tmp_path)
    for each in (buffer, loaded, copy.deepcopy(loaded)):
        first, second = each.sample()
        assert (first.tolist(), type(second), each.write_count) == ([1] * 4, dict, 3)
        assert each.storage.shape == (3, 2)
        each.shutdown()


def test_sharing_and_another_sampler_keep_the_rows():
    buffer = rl.TensorDictReplayBuffer(storage=rl.CompressedListStorage(9), batch_size=3)
    buffer.extend(numbered(3).set("pixels", torch.ones(3, 64)))
    buffer.share()
    assert isinstance(buffer.set_sampler(rl.SamplerWithoutReplacement()), rl.RandomSampler)
    assert [sorted(batch["x"].tolist()) for batch in buffer] == [[0, 1, 2]]
    with pytest.raises(ValueError, match="end_key"):
        buffer.set_sampler(rl.SliceSampler(slice_len=3))
    assert sorted(buffer.sample()["x"].tolist()) == [0, 1, 2]


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: rl.SliceSampler(slice_len=2, span=True), "span"),
        (lambda: rl.SliceSampler(slice_len=2, fragmented=True), "fragmented"),
        (lambda: rl.SliceSampler(slice_len=2, ends=torch.zeros(3)), "ends"),
        (lambda: rl.ReplayBuffer(checkpointer=object()), "checkpointer"),
        (lambda: rl.ReplayBuffer(service_backend="ray"), "service_backend"),
        (lambda: rl.ReplayBuffer(dim_extend=1), "dim_extend"),
        (lambda: rl.ReplayBuffer(shared=True), "shared"),
        (lambda: rl.LazyTensorStorage(8, ndim=3), "ndim"),
        (lambda: rl.CompressedListStorage(8, compression_fn=abs), "compression_fn"),
        (lambda: rl.RoundRobinWriter(track_generations=True), "track_generations"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(make, name):
    with pytest.raises(NotImplementedError, match=f"cannot honour {name}="):
        make()


def test_parts_of_other_libraries_and_foreign_checkpoints_are_refused_with_the_mend(tmp_path):
    with pytest.raises(TypeError, match=r"Import LazyTensorStorage from rbpipe\.torchrl"):
        rl.ReplayBuffer(storage=rbpipe.LazyTensorStorage(3))
    with pytest.raises(rbpipe.CheckpointError, match="load_dataset"):
        rl.ReplayBuffer().loads(tmp_path)
    with pytest.raises(ImportError, match="StoreStorage"):
        from rbpipe.torchrl import StoreStorage  # noqa: F401
