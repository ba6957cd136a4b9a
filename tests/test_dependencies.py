"""What rbpipe needs of other packages, and what it says when one is missing."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from rbpipe import GymCollector, LazyTensorStorage, ReplayBuffer

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_every_name_imports_without_the_extras_and_ray_is_asked_for_in_its_tested_range():
    program = """
import sys
sys.modules.update(dict.fromkeys(["ray", "minari", "h5py", "pyarrow", "ale_py"]))
from rbpipe import *
print(load_dataset.__name__, GymCollector.__name__, ReplayDataModule.__name__)
try:
    from rbpipe import RayReplayBuffer
except ImportError as error:
    print(error)
"""
    names, message = subprocess.check_output(
        [sys.executable, "-c", program], text=True
    ).splitlines()
    assert names == "load_dataset GymCollector ReplayDataModule"
    (requirement,) = PROJECT["optional-dependencies"]["ray"]
    assert message.endswith(f"pip install '{requirement}'")


def test_nothing_tells_users_to_install_rbpipe_by_name():
    # The name on PyPI is not this project's.
    by_name = re.compile(r"""rbpipe\[|pip\s+install\s+(-\S+\s+)*["']?rbpipe\b""")
    files = [ROOT / "README.md"]
    for folder in ("rbpipe", "configs", "examples", "docs", "benchmarks"):
        files += [f for f in (ROOT / folder).rglob("*") if f.suffix in (".py", ".yaml", ".md")]
    assert [file for file in files if by_name.search(file.read_text(encoding="utf-8"))] == []


class ThreeSteps(gymnasium.Env):
    observation_space = gymnasium.spaces.Discrete(4)
    action_space = gymnasium.spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.time, {}

    def step(self, action):
        self.time += 1
        return self.time, 0.0, self.time == 3, False, {}


@pytest.mark.parametrize("other_mode", [AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED])
def test_a_vector_environment_keeps_its_mode_once_another_is_built(other_mode):
    envs = SyncVectorEnv([ThreeSteps], autoreset_mode=AutoresetMode.SAME_STEP)
    SyncVectorEnv([ThreeSteps], autoreset_mode=other_mode).close()
    buffer = ReplayBuffer(storage=LazyTensorStorage(6))
    GymCollector(envs).collect(buffer, 6, lambda observation: np.zeros(1, np.int64))
    assert buffer[:]["observation"].tolist() == [0, 1, 2, 0, 1, 2]
    assert buffer[:]["next", "observation"].tolist() == [1, 2, 3, 1, 2, 3]
