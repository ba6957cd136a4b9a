import minari
import numpy as np
import pytest
import torch

from rbpipe import GymCollector, LazyTensorStorage, ReplayBuffer, export_minari, load_dataset
from tests.datasets.minari_versions import FORCES_JPEG
from tests.datasets.robots import TASKS, all_frames, write_lerobot
from tests.support import filled, plain, transitions


@pytest.mark.filterwarnings("error::UserWarning:rbpipe")
def test_minari_reads_back_the_episodes_of_a_wrapped_ring(data_format):
    buffer = ReplayBuffer(storage=LazyTensorStorage(100, ndim=2))
    collector = GymCollector("CartPole-v1", num_envs=2, seed=0)
    collector.collect(buffer, 300, lambda observation: np.zeros(2, np.int64))
    collector.close()
    export_minari(buffer, "mine/cartpole-v0", env="CartPole-v1", data_format=data_format)
    dataset = minari.load_dataset("mine/cartpole-v0")
    assert dataset.total_steps == 100
    for episode, slots in zip(dataset, buffer.episodes(), strict=True):
        rows = buffer[slots]
        assert episode.observations[:-1].tolist() == rows["observation"].tolist()
        assert episode.observations[1:].tolist() == rows["next", "observation"].tolist()
        assert episode.actions.tolist() == rows["action"].tolist()
        for name, key in [
            ("rewards", "reward"),
            ("terminations", "terminated"),
            ("truncations", "truncated"),
        ]:
            assert getattr(episode, name).tolist() == rows["next", key][:, 0].tolist()


@pytest.mark.parametrize("data_format", ["hdf5"])
def test_a_minari_dataset_comes_back_equal(babyai, tmp_path):
    rows = load_dataset(babyai.id)
    folder = export_minari(rows, "baby/again-v0")
    assert plain(load_dataset(folder)[:]) == plain(rows[:])


@pytest.mark.skipif(not FORCES_JPEG, reason="needs Minari 0.5.3")
def test_bytes_that_minari_would_change_are_refused_and_wider_numbers_are_kept():
    rows = {"observation": torch.arange(12, dtype=torch.uint8).view(3, 4), "action": torch.ones(3)}
    with pytest.raises(ValueError, match=r"would change 'observation'.*minari 0\.5\.4"):
        export_minari(filled(rows, 3), "ram-v0")
    export_minari(filled(rows | {"observation": rows["observation"].short()}, 3), "ram-v0")
    assert (
        minari.load_dataset("ram-v0")[0].observations[:-1].tolist() == rows["observation"].tolist()
    )


@pytest.mark.skipif(FORCES_JPEG, reason="needs Minari 0.5.4")
def test_images_and_text_are_kept_without_loss(tmp_path):
    folder = write_lerobot(tmp_path / "robot")
    with pytest.warns(UserWarning) as caught:
        export_minari(load_dataset(folder), "robot-v0")
    notes = " ".join(str(warning.message) for warning in caught)
    assert "no rewards" in notes and "repeats its last" in notes
    episode = minari.load_dataset("robot-v0")[1]
    assert np.array_equal(episode.observations["images"]["top"][:-1], all_frames(folder)[20:32])
    assert episode.truncations.tolist() == [False] * 11 + [True]
    assert set(episode.infos["task"]) == {TASKS[1].encode()}


def test_a_next_action_is_kept_as_an_info():
    step = torch.arange(3.0)
    outcome = {"observation": step + 1, "action": step + 5, "reward": step}
    export_minari(filled({"observation": step, "action": step, "next": outcome}), "sarsa-v0")
    assert minari.load_dataset("sarsa-v0")[0].infos["next"]["action"].tolist() == [5, 6, 7]


def test_a_ragged_field_is_refused_by_name():
    buffer = ReplayBuffer(storage=LazyTensorStorage(2, ragged=["observation"]))
    buffer.extend({"observation": [torch.ones(2), torch.ones(3)], "action": torch.ones(2)})
    with pytest.raises(TypeError, match="ragged rows, as in 'observation'"):
        export_minari(buffer, "tokens-v0")


def test_a_refused_export_leaves_nothing_and_replaces_nothing(tmp_path):
    rows, root = transitions(10).set("action", torch.zeros(10)), tmp_path / "root"
    export_minari(filled(rows), "mine/steps-v0", root=root)
    before = sorted(root.rglob("*"))
    with pytest.raises(FileExistsError):
        export_minari(filled(rows), "mine/steps-v0", root=root)
    with pytest.raises(ValueError, match="looks like"):
        export_minari(filled(rows), "../steps-v0", root=root)
    with pytest.raises(ValueError, match="needs 'action'"):
        export_minari(filled(transitions(10)), "mine/steps-v1", root=root)
    rows["observation"][7] = 99
    with pytest.raises(ValueError, match="not always the following row's"):
        export_minari(filled(rows), "mine/steps-v1", root=root)
    assert sorted(root.rglob("*")) == before


@pytest.mark.filterwarnings("ignore:.*The file")
def test_a_last_observation_that_the_source_lacks_is_warned_of(tmp_path):
    steps = np.arange(4.0)
    np.savez(path := tmp_path / "steps.npz", obs=steps, acts=steps, rews=steps, dones=steps % 2)
    with pytest.warns(UserWarning, match="repeats its last"):
        export_minari(load_dataset(path), "steps-v0")


@pytest.mark.parametrize("data_format", ["arrow", "parquet"])
def test_infos_that_arrow_cannot_hold_are_named(tmp_path, data_format):
    dataset = load_dataset(write_lerobot(tmp_path / "robot", camera=None))
    with pytest.raises(ValueError, match=r"unlike .*'task'.* Leave out data_format"):
        export_minari(dataset, "robot-v0", data_format=data_format)
