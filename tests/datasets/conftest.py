import os
import string
import warnings

import gymnasium
import h5py
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer
from minigrid.utils.baby_ai_bot import BabyAIBot

from tests.datasets.minari_versions import FORCES_JPEG


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


@pytest.fixture
def cache_entries(tmp_path):
    """Lists everything in the default cache but its empty lock files."""
    folder = tmp_path / "cache" / "rbpipe"
    return lambda: sorted(path for path in folder.glob("*") if path.suffix != ".lock")


@pytest.fixture(params=["hdf5", "arrow", "parquet"])
def data_format(request):
    return request.param


@pytest.fixture
def make_minari(data_format):
    """Creates a dataset from episodes, each given as its differences from a plain one."""

    def episode(number, steps=3, **changes):
        plain = {
            "observations": np.arange(steps + 1, dtype=np.float32)[:, None] + 100 * number,
            "actions": np.arange(steps) % 2,
            "rewards": np.arange(steps) + 0.1,
            "terminations": np.arange(steps) == steps - 1,
            "truncations": np.zeros(steps, bool),
        }
        return EpisodeBuffer(id=number, **plain | changes)

    def make(*episodes, dataset_id="tests/data-v0", **options):
        spaces = {
            "observation_space": gymnasium.spaces.Box(-np.inf, np.inf, (1,)),
            "action_space": gymnasium.spaces.Discrete(2),
        }
        buffers = [episode(number, **changes) for number, changes in enumerate(episodes)]
        with warnings.catch_warnings(action="ignore"):  # Minari asks for an author and the like
            return minari.create_dataset_from_buffers(
                dataset_id, buffers, data_format=data_format, **spaces | options
            )

    return make


@pytest.fixture
def babyai(data_format):
    """Six episodes: the bot solves the odd ones, and the even ones time out without a reward."""
    if FORCES_JPEG and data_format == "hdf5":
        pytest.skip("Minari 0.5.3 records the grid as a JPEG, and does not decode it again")
    env = gymnasium.make("BabyAI-GoToLocal-v0")
    if data_format != "hdf5":  # there, Minari cannot finish a recording whose reward types vary
        env = gymnasium.wrappers.TransformReward(env, float)
    mission = gymnasium.spaces.Text(256, charset=string.ascii_lowercase + " ,")
    space = gymnasium.spaces.Dict(env.observation_space.spaces | {"mission": mission})
    with warnings.catch_warnings(action="ignore"):
        recorder = minari.DataCollector(env, observation_space=space, data_format=data_format)
        for seed in range(6):
            recorder.reset(seed=seed)
            bot, done = BabyAIBot(env), False
            while not done:
                action = int(bot.replan()) if seed % 2 else 5
                done = any(recorder.step(action)[2:4])
        dataset = recorder.create_dataset("baby/goto-v0")
    recorder.close()
    return dataset


@pytest.fixture(params=["npz", "compressed npz", "hdf5"])
def make_table(request, tmp_path):
    """Saves named arrays as a file."""

    def make(**arrays):
        if request.param == "hdf5":
            with h5py.File(path := tmp_path / "table.hdf5", "w") as file:
                file.update(arrays)
        else:
            save = np.savez if request.param == "npz" else np.savez_compressed
            save(path := tmp_path / "table.npz", **arrays)
        return path

    return make


@pytest.fixture
def episodes_file(tmp_path):
    """Twenty episodes of 2 to 21 steps. An observation is (episode, step); every reward is 0.5."""
    observations = np.array([(n, t) for n in range(20) for t in range(n + 2)], np.float32)
    episode, step = observations.T
    last = step == episode + 1
    np.savez(
        path := tmp_path / "episodes.npz",
        observations=observations,
        next_observations=observations + np.float32([0, 1]),
        actions=step.astype(np.int64) % 2,
        rewards=np.full(len(step), 0.5, np.float32),
        terminals=last & (episode % 2 == 0),
        timeouts=last & (episode % 2 == 1),
    )
    return path


@pytest.fixture
def cut_off():
    return lambda path: os.truncate(path, path.stat().st_size // 2)
