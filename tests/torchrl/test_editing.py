"""An edit of the rows held reaches them, or raises."""

import copy
import io

import numpy as np
import pytest
import torch

from rbpipe import torchrl as rl
from tests.support import episodes_of, numbered


def rows_of(count, start=0):
    rows = numbered(count, start).float()
    return rows.set(("next", "reward"), rows["x"][:, None] + 10)


def holding(storage=rl.LazyTensorStorage, kind=rl.TensorDictReplayBuffer, **options):
    buffer = kind(storage=storage(3), **options)
    buffer.extend(rows_of(3))
    return buffer


def in_inference_mode(buffer):
    with torch.inference_mode():
        buffer["x"].mul_(5)


EDITS = {
    "raw item": lambda b: b._storage._storage["x"].__setitem__([0], torch.ones(1)),
    "raw method": lambda b: b.storage._storage["next", "reward"].mul_(5),
    "all rows": lambda b: b[:]["x"].mul_(5),
    "column": lambda b: b["next", "reward"].__iadd__(1),
    "one row": lambda b: b[1]["x"].zero_(),
    "NumPy's row": lambda b: b[np.int64(1)]["x"].zero_(),
    "storage's row": lambda b: b.storage[1]["x"].zero_(),
    "view of a view": lambda b: b[1:]["next", "reward"].squeeze(-1).detach().unbind()[0].zero_(),
    "data": lambda b: b["x"].data.clamp_(max=1),
    "out": lambda b: torch.neg(torch.ones(3), out=b["x"]),
    "inplace": lambda b: torch.nn.functional.relu(b["x"], inplace=True),
    "set_": lambda b: b[:].set_("x", torch.ones(3)),
    "update_": lambda b: b[:2].update_(rows_of(2, 7)),
    "rows of rows": lambda b: b[:].__setitem__(0, rows_of(1, 7)[0]),
    "arithmetic": lambda b: b[:].select("x").mul_(5),
    "field": lambda b: b[:].__setitem__("x", torch.ones(3)),
    "nested field": lambda b: b[:].set(("next", "reward"), torch.ones(3, 1)),
    "node": lambda b: b[:].set("next", rows_of(3)),
    "inference": in_inference_mode,
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_of_what_is_a_view_in_torchrl_is_refused(edit):
    buffer = holding()
    with pytest.raises((RuntimeError, ValueError)) as caught:
        EDITS[edit](buffer)
    assert "would not reach the buffer" in f"{caught.value} {caught.value.__cause__}"
    assert (buffer[:].exclude("index") == rows_of(3)).all()


def test_such_rows_are_read_only_as_arrays_and_in_any_container():
    with pytest.raises(ValueError, match="read-only"):
        holding()["x"].numpy()[0] = 1
    buffer = rl.ReplayBuffer(storage=rl.LazyTensorStorage(3))
    buffer.extend({"pair": (torch.ones(3), torch.ones(3))})
    with pytest.raises(RuntimeError, match="would not reach"):
        buffer[:]["pair"][1].zero_()
    with pytest.raises(TypeError, match="item assignment"):
        buffer._storage._storage["pair"] = None
    for storage in (rl.ListStorage, rl.LazyStackStorage):
        with pytest.raises(RuntimeError, match="would not reach"):
            holding(storage)[0]["x"] = torch.ones(())
    with pytest.raises(RuntimeError, match="would not reach"):
        holding(rl.LazyStackStorage)[:]["x"] = torch.ones(3)


def test_read_only_rows_can_be_computed_with_copied_saved_and_written():
    buffer, layer = holding(), torch.nn.Linear(1, 1)
    rows = buffer[:]
    rows["value"] = torch.vmap(lambda reward: layer(reward))(rows["next", "reward"])
    rows["value"] = rows["value"] * 2
    rows["value"].sum().backward()
    assert layer.weight.grad.item() == 66
    torch.save(rows["x"], saved := io.BytesIO())
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=True)
    own = [rows.clone()["x"], copy.deepcopy(buffer[:])["x"], rows["x"] + 0, rows["x"][[0, 1, 2]]]
    for each in (*own, loaded, buffer[torch.arange(3)]["x"]):
        assert type(each) is torch.Tensor and each.mul_(2).tolist() == [0, 2, 4]
    assert (repr(rows["x"]), f"{rows['x'][1]:.1f}") == ("tensor([0., 1., 2.])", "1.0")
    assert np.asarray(rows["x"]).tolist() == [0, 1, 2]
    assert torch.compile(lambda x: x * 2, backend="aot_eager")(rows["x"]).tolist() == [0, 2, 4]
    buffer.extend(buffer[1:])
    buffer.add(buffer[0])
    assert buffer["x"].tolist() == [1, 2, 1]


@pytest.mark.parametrize("kind", [rl.ReplayBuffer, rl.TensorDictReplayBuffer])
@pytest.mark.parametrize("storage", [rl.ListStorage, rl.LazyStackStorage, rl.LazyTensorStorage])
def test_rows_are_replaced_by_assignment(kind, storage, tmp_path):
    buffer = holding(storage, kind, prefetch=2, batch_size=50)
    buffer.add(rows_of(1, 3)[0])
    buffer[0] = row = rows_of(1, 7)[0]
    row["x"].zero_()
    assert buffer["x"].tolist() == [7, 1, 2]
    buffer[torch.tensor([2, 1])] = rows_of(2, 8)
    buffer.storage[-1] = buffer.storage[0]
    buffer.dumps(tmp_path)
    (loaded := kind(storage=storage(3))).loads(tmp_path)
    assert loaded["next", "reward"].flatten().tolist() == [17, 19, 17]
    assert buffer.sample()["x"].unique().tolist() == [7, 9]
    with pytest.raises(IndexError, match="Slot 3"):
        buffer[3] = row
    with pytest.raises((ValueError, RuntimeError), match="2"):
        buffer[:] = rows_of(2)
    assert buffer["x"].tolist() == [7, 9, 7] and buffer.write_count == 4
    buffer.shutdown()


@pytest.mark.parametrize("ndim", [1, 2])
def test_a_new_key_is_assigned_to_the_rows_held(ndim):
    storage, sampler = rl.LazyTensorStorage(8, ndim=ndim), rl.SamplerWithoutReplacement()
    buffer = rl.TensorDictReplayBuffer(storage=storage, sampler=sampler, batch_size=1)
    buffer.extend(numbered(4).view(2, 2))
    first = buffer.sample()["x"].flatten().tolist()
    buffer["advantage"] = buffer["x"] * 2.0
    buffer[1] = {"late": torch.ones(2)}
    assert buffer["advantage"].tolist() == [[0, 2], [4, 6]]
    assert buffer["late"].tolist() == [[0, 0], [1, 1]]
    rest = torch.cat(list(buffer))
    assert sorted(first + rest["x"].flatten().tolist()) == [0, 1, 2, 3]
    assert rest["advantage"].equal(rest["x"] * 2.0)


def test_an_assigned_end_flag_ends_slices():
    sampler = rl.SliceSampler(slice_len=2, end_key=("next", "done"))
    buffer = rl.TensorDictReplayBuffer(storage=rl.LazyTensorStorage(4), sampler=sampler)
    buffer.extend(episodes_of(4))
    buffer[1] = buffer[1].clone().set(("next", "done"), buffer[3]["next", "done"])
    assert buffer.sample(200)["x"][::2].unique().tolist() == [0, 2]


def test_one_column_is_read_and_written_without_the_others():
    buffer = rl.ReplayBuffer(storage=rl.LazyTensorStorage(1000))
    buffer.extend(numbered(1003).set("pixels", torch.zeros(1003, 1000)))
    expected = buffer[:]["x"].clone()

    def largest_tensor(call):
        with torch.profiler.profile(profile_memory=True) as profile:
            call()
        return max(event.cpu_memory_usage for event in profile.events())

    assert largest_tensor(lambda: buffer.set_("x", buffer["x"] + 1)) < 100_000
    assert buffer["x"].equal(expected + 1)
