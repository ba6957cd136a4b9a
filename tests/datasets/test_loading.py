import numpy as np
import pytest
import torch
from tensordict import TensorDict

from rbpipe import (
    LazyTensorStorage,
    ListStorage,
    Mixture,
    PrioritizedSampler,
    PrioritizedSliceSampler,
    ReplayBuffer,
    ReplayDataModule,
    ReplayLoader,
    SliceSampler,
    load_dataset,
)
from rbpipe.datasets import observation_stats, split_dataset
from rbpipe.datasets.readers import common

ROWS = 230


def episode_numbers(buffer):
    """Checks on the way that each episode is whole."""
    numbers = []
    for slots in buffer.episodes():
        number = int(buffer[slots[:1]]["observation"][0, 0])
        assert buffer[slots]["observation"].tolist() == [[number, t] for t in range(number + 2)]
        numbers.append(number)
    return numbers


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_dataset_goes_by_epochs(episodes_file, num_workers):
    loader = ReplayLoader(load_dataset(episodes_file, batch_size=64), num_workers=num_workers)
    assert sorted(torch.cat([batch["index"] for batch in loader]).tolist()) == list(range(ROWS))


def test_a_mistaken_option_is_refused_before_the_import(episodes_file, cache_entries):
    for option in ("batchsize", "storage"):
        with pytest.raises(TypeError, match=f"takes no {option}.*batch_size"):
            load_dataset(episodes_file, **{option: 1})
    with pytest.raises(TypeError, match="root= says where Minari ids"):
        load_dataset(episodes_file, root="elsewhere")
    with pytest.raises(TypeError, match="keys can be set for hdf5 and npz files only"):
        load_dataset("some/data-v0", keys={"action": "u"}, download=False)
    assert cache_entries() == []


@pytest.mark.parametrize(
    "name", ["download", "drop_unobserved", "ignore_jumps", "ignore_terminals"]
)
def test_a_switch_given_as_text_is_refused(episodes_file, name):
    with pytest.raises(TypeError, match=f"{name} must be True or False, not the text 'false'"):
        load_dataset(episodes_file, **{name: "false"})


def test_what_is_no_dataset_is_refused_with_the_kinds_that_are(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"typo\.npz does not exist.*Minari id"):
        load_dataset(tmp_path / "typo.npz")
    with pytest.raises(ValueError, match=r"not a dataset.*\.npz"):
        load_dataset(tmp_path)


def test_a_split_is_by_whole_episodes_and_always_the_same(episodes_file, tmp_path):
    train, val = split_dataset(episodes_file, 0.25, seed=1)
    assert episode_numbers(val) == [0, 7, 9, 11, 14]
    assert sorted(episode_numbers(train) + episode_numbers(val)) == list(range(20))
    _, again = split_dataset(episodes_file, 0.25, seed=2, cache_dir=tmp_path / "other rank")
    assert episode_numbers(again) == episode_numbers(val)


@pytest.mark.parametrize("options", [{}, {"episodes": lambda length, _: length > 5}])
def test_the_run_that_fills_the_cache_gets_the_batches_of_later_runs(episodes_file, options):
    def run():
        torch.manual_seed(0)
        sides = split_dataset(episodes_file, 0.25, batch_size=8, **options)
        return [side.sample()["row_id"].tolist() for side in sides], torch.rand(1).item()

    assert run() == run()


@pytest.mark.parametrize(("fraction", "sizes"), [(0.001, [19, 1]), (0.999, [1, 19])])
def test_each_side_of_a_split_gets_an_episode(episodes_file, fraction, sizes):
    assert [len(part.episodes()) for part in split_dataset(episodes_file, fraction)] == sizes


@pytest.mark.parametrize("fraction", [0, 1, -0.1, 20, float("nan")])
def test_a_fraction_outside_its_range_is_refused(episodes_file, fraction):
    with pytest.raises(ValueError, match="val_fraction"):
        split_dataset(episodes_file, fraction)


def test_one_episode_cannot_be_split(tmp_path):
    np.savez(tmp_path / "one.npz", obs=np.zeros(3), actions=np.zeros(3))
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="holds one episode"):
        split_dataset(tmp_path / "one.npz", 0.5)


def test_the_sides_of_a_split_keep_their_own_priorities(episodes_file):
    sampler = PrioritizedSampler(alpha=1.0, beta=1.0)
    train, val = split_dataset(episodes_file, 0.5, sampler=sampler, batch_size=50, seed=0)
    train.update_priority(torch.tensor([3]), torch.tensor([1e12]))
    assert set(train.sample()["index"].tolist()) == {3}
    assert len(set(val.sample()["index"].tolist())) > 20


@pytest.mark.parametrize("kind", [SliceSampler, PrioritizedSliceSampler])
def test_a_split_keeps_whole_the_episodes_that_the_samplers_end_key_marks(tmp_path, kind):
    step = np.arange(12)
    flags = {"terminals": step % 3 == 2, "timeouts": step < 0, "game_over": step % 6 == 5}
    np.savez(
        path := tmp_path / "games.npz",
        obs=step,
        next_obs=step + 1,
        actions=step,
        rewards=step,
        **flags,
    )

    def episodes(**keys):
        parts = split_dataset(path, 0.5, sampler=kind(slice_len=2, **keys))
        return sorted(part[slots]["action"].tolist() for part in parts for slots in part.episodes())

    assert episodes() == step.reshape(4, 3).tolist()
    assert episodes(end_key=("info", "game_over")) == step.reshape(2, 6).tolist()


def test_the_datamodule_splits_a_dataset(episodes_file, tmp_path):
    options = {"cache_dir": str(tmp_path / "chosen")}
    data = ReplayDataModule(
        dataset=str(episodes_file), dataset_options=options, val_fraction=0.25, batch_size=500
    )
    data.setup("fit")
    (train,), (val,) = data.train_dataloader(), data.val_dataloader()
    assert len(train) + len(val) == ROWS
    assert len(set(val["observation"][:, 0].tolist())) == 5
    assert (tmp_path / "chosen").is_dir()


@pytest.mark.parametrize("run_bytes", [100, 1 << 20])
def test_statistics_keep_their_digits_far_from_zero(monkeypatch, run_bytes):
    monkeypatch.setattr(common, "RUN_BYTES", run_bytes)
    values = np.random.default_rng(0).normal(1e9, [1.0, 0.01, 0.0], (500, 3))
    buffer = ReplayBuffer(storage=LazyTensorStorage(400))
    buffer.extend({"observation": values})
    mean, std = observation_stats(buffer)
    np.testing.assert_allclose(mean, values[100:].mean(axis=0), rtol=1e-14)
    np.testing.assert_allclose(std, (values[100:] - 1e9).std(axis=0), rtol=1e-4)


def test_statistics_of_nested_fields_skip_text_and_empty_slots():
    buffer = ReplayBuffer(storage=LazyTensorStorage(100, ndim=2))
    pixels = torch.tensor([[0, 250], [250, 0]], dtype=torch.uint8)
    buffer.extend({"observation": {"pixels": pixels, "mission": [["a", "b"], ["c", "d"]]}})
    mean, std = observation_stats(buffer)
    assert isinstance(mean, TensorDict) and list(mean.keys()) == ["pixels"]
    assert mean["pixels"].dtype == torch.float32
    assert (mean["pixels"], std["pixels"]) == (125, 125)
    assert observation_stats(buffer, ("observation", "pixels")) == (125, 125)
    with pytest.raises(ValueError, match=r"no numbers under 'state'.*'pixels'"):
        observation_stats(buffer, "state")


def test_statistics_of_a_missing_key_name_a_few_of_many_fields():
    buffer = ReplayBuffer(storage=LazyTensorStorage(4))
    buffer.extend({f"sensor_{number:03}": np.zeros(2) for number in range(200)})
    with pytest.raises(ValueError, match=r"'sensor_016' and 183 more\.$"):
        observation_stats(buffer)


def test_statistics_refuse_what_has_no_fields_of_its_own(episodes_file):
    objects = ReplayBuffer(storage=ListStorage(4))
    objects.add({"observation": torch.ones(2)})
    for buffer in (objects, Mixture([load_dataset(episodes_file)], [1], 4)):
        with pytest.raises(TypeError, match="a ReplayBuffer on a tensor or memmap storage"):
            observation_stats(buffer)


def test_an_empty_buffer_has_no_statistics():
    with pytest.raises(ValueError, match="empty"):
        observation_stats(ReplayBuffer(storage=LazyTensorStorage(4)))


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("cache_dir", "episodes.npz"),
        ("XDG_CACHE_HOME", "episodes.npz"),
        ("root", "some/data-v0"),
        ("MINARI_DATASETS_PATH", "some/data-v0"),
    ],
)
def test_a_url_is_refused_and_makes_no_local_folder(episodes_file, monkeypatch, name, source):
    monkeypatch.chdir(episodes_file.parent)
    arguments = {"source": source, "download": False}
    if name.isupper():
        monkeypatch.setenv(name, "memory://bucket/run")
    else:
        arguments[name] = "memory://bucket/run"
    with pytest.raises(ValueError, match=f"{name} must be a local path"):
        load_dataset(**arguments)
    assert list(episodes_file.parent.iterdir()) == [episodes_file]
