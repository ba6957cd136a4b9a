"""What the layer keeps beside the rows is a part of their atomic checkpoint."""

import contextlib
import os
import pathlib

import pytest
import torch

import rbpipe
from rbpipe import torchrl as rl
from tests.support import numbered


def make():
    storage = rl.LazyTensorStorage(7, ndim=2)
    return rl.TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, storage=storage)


def refill(buffer, start, priority):
    buffer.empty()
    buffer.update_priority(buffer.extend(numbered(4, start).view(2, 2)), priority)


def held(folder):
    """The first row, the count of writes, and a new row's priority as a multiple of the others."""
    (buffer := make()).loads(folder)
    first, count = buffer["x"].min().item(), buffer.write_count
    buffer.update_priority(torch.cartesian_prod(*[torch.arange(2)] * 2), 1.0)
    buffer.add(numbered(2))
    return first, count, round(1 / buffer.sample(500)["priority_weight"].min().item())


def test_a_save_that_is_cut_short_at_any_file_leaves_the_old_or_the_new_state(
    tmp_path, monkeypatch
):
    class Cut(BaseException):
        pass

    def counted(call):
        def cut(*arguments, **options):
            nonlocal calls_left
            calls_left -= 1
            if calls_left < 0:
                raise Cut
            return call(*arguments, **options)

        return cut

    found = set()
    for calls in range(100):
        refill(buffer := make(), 0, 2.0)
        buffer.dumps(folder := tmp_path / str(calls))
        refill(buffer, 10, 4.0)
        calls_left = calls
        with monkeypatch.context() as patch, contextlib.suppress(Cut):
            patch.setattr(os, "replace", counted(os.replace))
            patch.setattr(pathlib.Path, "write_bytes", counted(pathlib.Path.write_bytes))
            buffer.dumps(folder)
        found.add(held(folder))
        if calls_left >= 0:
            break
    assert found == {(0, 2, 2), (10, 2, 4)}


def test_a_file_left_beside_a_checkpoint_has_no_say_and_goes_at_the_next_save(tmp_path):
    refill(buffer := make(), 0, 2.0)
    buffer.dumps(tmp_path)
    (tmp_path / "torchrl.pt").write_bytes(b"")
    assert held(tmp_path) == (0, 2, 2)
    buffer.dumps(tmp_path)
    assert not (tmp_path / "torchrl.pt").exists()


def test_a_save_goes_to_a_url_and_its_rows_load_as_a_dataset(tmp_path):
    refill(buffer := make(), 10, 4.0)
    buffer.dumps(url := f"memory://{tmp_path.name}")
    assert held(url) == (10, 2, 4)
    buffer.dumps(tmp_path)
    with rbpipe.load_dataset(tmp_path) as dataset:
        assert dataset[:]["x"].tolist() == [10, 11, 12, 13]


def test_a_folder_of_rbpipes_own_classes_is_refused_and_changes_nothing(tmp_path):
    native = rbpipe.ReplayBuffer(storage=rbpipe.LazyTensorStorage(8, ndim=2))
    native.extend(numbered(2).view(2, 1))
    native.dumps(tmp_path)
    refill(buffer := make(), 10, 1.0)
    with pytest.raises(rbpipe.CheckpointError, match="load_dataset"):
        buffer.loads(tmp_path)
    assert buffer["x"].tolist() == [[10, 11], [12, 13]]


def test_a_transforms_state_is_saved(tmp_path):
    envs = pytest.importorskip("torchrl.envs", reason="No TorchRL fits this tensordict and torch.")

    def shifted(loc):
        norm = envs.ObservationNorm(torch.tensor(loc), torch.tensor(1.0), in_keys=["x"])
        return rl.ReplayBuffer(storage=rl.LazyTensorStorage(3), transform=norm)

    saved, loaded = shifted(5.0), shifted(0.0)
    saved.extend(numbered(2))
    saved.dumps(tmp_path)
    loaded.loads(tmp_path)
    assert loaded["x"].tolist() == [5, 6]
