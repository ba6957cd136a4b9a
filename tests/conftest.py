import gc
import multiprocessing
import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support import eventually, leftovers

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

multiprocessing.get_start_method()  # settles the default, or importing TorchRL would change it

# A fork server's process gets its arguments by pickle and imports rbpipe anew, as a spawned one
# does. It is spared only these imports, which take five to ten seconds.
multiprocessing.set_forkserver_preload(["lightning.pytorch", "numba", "pytest", "tensordict"])


@pytest.fixture(autouse=True, scope="session")
def _keep_to_temporary_folders(tmp_path_factory):
    """No test fills the user's caches, downloads anything or joins the user's Ray cluster."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))  # Ray keeps a file there
        patch.setenv("RAY_ADDRESS", "local")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        # At Ray's default of 15, other busy processes keep a shard from starting for minutes.
        patch.setenv("RAY_worker_niceness", "0")
        patch.setenv("XDG_CACHE_HOME", str(home / "cache"))
        patch.setenv("MINARI_DATASETS_PATH", str(home / "minari"))
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("OMP_NUM_THREADS", "1")
        torch.set_num_threads(1)  # for modules' fixtures
        yield


@pytest.fixture(autouse=True)
def _keep_to_one_thread():
    """Some libraries raise the count, and OpenMP with several then hangs in a forked process."""
    torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="session")
def _hear_ctrl_c():
    """A shell starts a job in the background with SIGINT ignored, and Python leaves it so."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _do_not_wait_for_the_disk(request):
    """Only a power cut could tell. The soak run and new interpreters keep the real ``fsync``."""
    with pytest.MonkeyPatch.context() as patch:
        if not request.node.get_closest_marker("soak"):
            patch.setattr(os, "fsync", _check_descriptor)
        yield


@pytest.fixture(autouse=True, scope="module")
def _leave_nothing_running():
    """A thread or process that outlives its module fails that module, and not a later one."""
    yield
    if leftovers():
        gc.collect()  # a buffer in a cycle stops when it is collected
        eventually(lambda: not leftovers())


def _check_descriptor(descriptor):
    os.fstat(descriptor)


def pytest_collection_finish():
    """Spare each full collection, here and in forked processes, the imports' million objects."""
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
