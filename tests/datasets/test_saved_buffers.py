"""Checkpoints as datasets. Folders that TorchRL itself wrote are tested in tests/interop."""

import json
import resource
import shutil

import pytest
import torch
from tensordict import TensorDict

from rbpipe import LazyTensorStorage, ListStorage, PrioritizedSampler, ReplayBuffer, load_dataset


def rows(values):
    values = torch.as_tensor(values)
    data = {
        "value": values,
        "half": values.bfloat16(),
        "next": {"done": values[..., None] % 4 == 3},
    }
    return TensorDict(data, values.shape)


def runs(buffer):
    return [buffer[slots]["value"].tolist() for slots in buffer.episodes()]


def test_a_wrapped_checkpoint_is_read_oldest_first_and_can_then_be_deleted(tmp_path):
    buffer = ReplayBuffer(storage=LazyTensorStorage(8), sampler=PrioritizedSampler(alpha=1, beta=1))
    for value in range(11):
        buffer.add(rows(value).set("word", f"wört {value}"))
    buffer.dumps(tmp_path / "saved")
    dataset = load_dataset(tmp_path / "saved")
    shutil.rmtree(tmp_path / "saved")
    assert runs(dataset) == [[3], [4, 5, 6, 7], [8, 9, 10]]
    assert list(dataset[:]["word"]) == [f"wört {value}" for value in range(3, 11)]
    assert dataset[:]["half"].dtype == torch.bfloat16


def test_a_checkpoints_streams_stay_apart_and_a_new_save_is_seen(tmp_path):
    buffer = ReplayBuffer(storage=LazyTensorStorage(20, ndim=2))
    buffer.extend(rows([[0, 1], [100, 101]]))
    buffer.dumps(tmp_path / "saved")
    assert runs(load_dataset(tmp_path / "saved")) == [[0, 1], [100, 101]]
    buffer.extend(rows([[2], [102]]))
    buffer.dumps(tmp_path / "saved")
    assert runs(load_dataset(tmp_path / "saved")) == [[0, 1, 2], [100, 101, 102]]


def test_a_checkpoint_of_bare_tensors_gives_bare_tensors(tmp_path):
    buffer = ReplayBuffer(storage=LazyTensorStorage(8))
    buffer.extend(torch.eye(3))
    buffer.dumps(tmp_path / "saved")
    assert torch.equal(load_dataset(tmp_path / "saved")[:], torch.eye(3))


def test_a_return_sums_every_item_of_a_ragged_reward(tmp_path):
    buffer = ReplayBuffer(storage=LazyTensorStorage(2, ragged=["reward"]))
    buffer.extend({"reward": [torch.ones(2), torch.full([3], 3.0)], "episode": torch.arange(2)})
    buffer.dumps(tmp_path / "saved")
    for number, expected in enumerate([2, 9]):
        chosen = load_dataset(tmp_path / "saved", episodes=lambda _, total, x=expected: total == x)
        assert chosen[:]["episode"].tolist() == [number]


def test_a_cut_off_checkpoint_is_refused(tmp_path, cut_off, cache_entries):
    buffer = ReplayBuffer(storage=LazyTensorStorage(1000))
    buffer.extend(rows(range(1000)))
    buffer.dumps(tmp_path / "saved")
    cut_off(max((tmp_path / "saved").rglob("*.*"), key=lambda file: file.stat().st_size))
    with pytest.raises(ValueError, match="saved"):
        load_dataset(tmp_path / "saved")
    assert cache_entries() == []


def test_a_list_storages_checkpoint_with_rows_of_several_shapes_is_refused(tmp_path):
    buffer = ReplayBuffer(storage=ListStorage(4))
    buffer.extend([{"value": torch.ones(2)}, {"value": torch.ones(3)}])
    buffer.dumps(tmp_path / "saved")
    with pytest.raises(ValueError, match=r"saved must be .* rows of one shape"):
        load_dataset(tmp_path / "saved")


def test_a_cache_inside_its_source_is_refused(tmp_path):
    buffer = ReplayBuffer(storage=LazyTensorStorage(8))
    buffer.extend(rows([0]))
    buffer.dumps(tmp_path / "saved")
    with pytest.raises(ValueError, match="another cache_dir"):
        load_dataset(tmp_path / "saved", cache_dir=tmp_path / "saved" / "cache")


@pytest.fixture
def torchrl_folder(tmp_path):
    """Two streams that have wrapped, stored as TorchRL stores them: [time, streams]."""
    folder = tmp_path / "dump"
    rows([[4, 104], [1, 101], [2, 102], [3, 103]]).memmap(folder / "storage")
    (folder / "storage/storage_metadata.json").write_text(
        json.dumps({"is_pytree": False, "len": 8})
    )
    (folder / "writer").mkdir()
    (folder / "writer/metadata.json").write_text(json.dumps({"cursor": 1, "write_count": 5}))
    return folder


def test_a_torchrl_folder_is_read_in_the_order_written(torchrl_folder):
    assert runs(load_dataset(torchrl_folder)) == [[1, 2, 3], [4], [101, 102, 103], [104]]


def test_a_cut_off_torchrl_file_is_named(torchrl_folder, cut_off, cache_entries):
    cut_off(torchrl_folder / "storage/value.memmap")
    with pytest.raises(ValueError, match=r"dump.*value\.memmap has 32 bytes instead of 64"):
        load_dataset(torchrl_folder)
    assert cache_entries() == []


def test_a_small_checkpoint_of_a_large_buffer_needs_no_room_for_its_capacity(tmp_path):
    buffer = ReplayBuffer(storage=LazyTensorStorage(100_000))
    buffer.extend({"observation": torch.zeros(10, 1000)})
    buffer.dumps(tmp_path / "saved")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50 << 20, limits[1]))
    try:
        assert len(load_dataset(tmp_path / "saved")) == 10
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
