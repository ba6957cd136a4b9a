"""`load_dataset` on folders that TorchRL itself wrote."""

import fractions
import pickle

import pytest
import torch
from tensordict import NonTensorStack, TensorDict, tensorclass

from rbpipe import load_dataset

pytestmark = pytest.mark.interop


@pytest.fixture
def data():
    import torchrl.data

    return torchrl.data


@pytest.fixture
def reread(tmp_path):
    """Loads a buffer's dump, in which each pickle is replaced by one that leaves a trace."""

    class Witness:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    def reread(buffer):
        buffer.dumps(tmp_path / "dump")
        for file in (tmp_path / "dump").rglob("*.pkl"):
            file.write_bytes(pickle.dumps(Witness()))
        return load_dataset(tmp_path / "dump", cache_dir=tmp_path / "cache")

    yield reread
    assert not (tmp_path / "unpickled").exists()


def rows(values):
    fields = {
        "value": values,
        "half": values.bfloat16(),
        "a/b é%": {"x y": values[..., None] * 0.5},
    }
    return TensorDict(fields, values.shape)


def runs(buffer):
    return [buffer[slots]["value"].tolist() for slots in buffer.episodes()]


@pytest.mark.parametrize("storage", ["LazyTensorStorage", "LazyMemmapStorage"])
@pytest.mark.parametrize("written", [1, 5, 10, 13, 20, 25])
def test_rows_come_in_the_order_written(data, reread, storage, written):
    theirs = data.ReplayBuffer(storage=getattr(data, storage)(10))
    for value in torch.arange(written):
        theirs.add(rows(value))
    expected, ours = rows(torch.arange(written)[-10:]), reread(theirs)[:]
    for key, values in expected.items(True, True):
        assert ours[key].dtype == values.dtype and torch.equal(ours[key], values)


@pytest.mark.parametrize("written", [1, 5, 10, 15])
def test_streams_come_one_after_another(data, reread, written):
    theirs = data.ReplayBuffer(storage=data.LazyTensorStorage(20, ndim=2))
    values = torch.arange(written) + torch.tensor([[0], [100]])
    for step in values.split(1, dim=1):
        theirs.extend(rows(step))
    assert runs(reread(theirs)) == values[:, -10:].tolist()


@pytest.mark.parametrize("written", [5, 10, 15])
def test_rows_that_are_whole_trajectories_are_not_taken_for_streams(data, reread, written):
    theirs = data.ReplayBuffer(storage=data.LazyTensorStorage(10))
    values = torch.arange(2 * written).reshape(written, 2)
    for row in values:
        theirs.add(rows(row))
    assert reread(theirs)[:]["value"].tolist() == values[-10:].tolist()


def test_a_rollout_keeps_every_value_and_loses_only_the_index(data, reread):
    from torchrl.envs import GymEnv

    env = GymEnv("CartPole-v1")
    env.set_seed(0)
    rollout = env.rollout(200, break_when_any_done=False)
    theirs = data.TensorDictPrioritizedReplayBuffer(
        alpha=0.6, beta=0.4, storage=data.LazyTensorStorage(500)
    )
    theirs.extend(rollout.clone())
    with pytest.warns(UserWarning, match="'index' was left out"):
        ours = reread(theirs)
    assert (ours[:].exclude("index", "row_id") == rollout).all()
    assert len(ours.episodes()) == 1 + rollout["next", "done"][:-1].sum() > 2


def test_text_stays_with_its_row(data, reread):
    theirs = data.ReplayBuffer(storage=data.LazyTensorStorage(10, ndim=2))
    written = rows(torch.arange(6).reshape(2, 3))
    written["mission"] = [["a", "b", "門"], ["x", "y", "z"]]
    theirs.extend(written)
    assert list(reread(theirs)[:]["mission"]) == list("ab門xyz")


def test_a_storage_made_from_existing_rows_is_read_whole(data, reread):
    theirs = data.ReplayBuffer(storage=data.TensorStorage(rows(torch.arange(3)).set("task", "go")))
    ours = reread(theirs)
    assert runs(ours) == [[0, 1, 2]] and list(ours[:]["task"]) == ["go"] * 3


def test_bare_tensors_come_back_bare(data, reread):
    theirs = data.ReplayBuffer(storage=data.LazyTensorStorage(10))
    theirs.extend(torch.eye(3))
    assert torch.equal(reread(theirs)[:], torch.eye(3))


def test_plain_dicts_keep_their_nesting_and_their_dotted_names(data, reread):
    theirs = data.ReplayBuffer(storage=data.LazyTensorStorage(10))
    theirs.extend({"value": torch.arange(3), "a.b": {"c": torch.eye(3)}})
    ours = reread(theirs)
    assert runs(ours) == [[0, 1, 2]] and torch.equal(ours[:]["a.b", "c"], torch.eye(3))


def test_a_tensorclass_gives_its_fields(data, reread):
    @tensorclass
    class Step:
        value: torch.Tensor

    theirs = data.ReplayBuffer(storage=data.LazyTensorStorage(10))
    theirs.extend(Step(value=torch.arange(3), batch_size=[3]))
    assert runs(reread(theirs)) == [[0, 1, 2]]


def test_pickled_objects_are_refused(data, reread):
    theirs = data.ReplayBuffer(storage=data.LazyTensorStorage(4))
    objects = NonTensorStack(fractions.Fraction(1), fractions.Fraction(2))
    theirs.extend(rows(torch.arange(2)).set("share", objects))
    with pytest.raises(ValueError, match="'share' holds pickled objects"):
        reread(theirs)


@pytest.mark.parametrize("checkpointer", ["FlatStorageCheckpointer", "NestedStorageCheckpointer"])
def test_compacted_folders_are_refused(data, reread, checkpointer):
    from torchrl.envs import GymEnv

    theirs = data.ReplayBuffer(
        storage=data.LazyTensorStorage(100), checkpointer=getattr(data, checkpointer)()
    )
    theirs.extend(GymEnv("CartPole-v1").rollout(80, break_when_any_done=False))
    with pytest.raises(ValueError, match="save it with the default one"):
        reread(theirs)
