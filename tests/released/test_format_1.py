"""What commit 4733db0 saved and sampled. Its seeds and checkpoints keep giving these batches."""

import json
from pathlib import Path

import pytest
import ray
import torch

from rbpipe.integrations.ray.runtime import connect
from tests.ranks import on_two_ranks
from tests.released import scenarios
from tests.released.scenarios import ON_RAY, ON_TWO_RANKS, POSITIONS, TORCHDATA, WHOLE

FIXTURES = Path(__file__).with_name("fixtures") / "v1"
RECORDED = json.loads((FIXTURES / "batches.json").read_text())

# A position that is dropped with a warning is a fault here.
pytestmark = pytest.mark.filterwarnings("error:.*(afresh|a new one begins|cannot continue)")


def state(name):
    return torch.load(FIXTURES / f"{name}.pt", weights_only=True)


def loading(name):
    if name in scenarios.IN_FOLDERS:
        return lambda buffer: buffer.loads(FIXTURES / name)
    return lambda buffer: buffer.load_state_dict(state(name))


def ignore(saved):
    pass


@pytest.mark.parametrize("name", WHOLE)
def test_a_seed_gives_the_released_batches(name):
    assert scenarios.run_whole(WHOLE[name], ignore) == RECORDED[name]


@pytest.mark.parametrize("name", WHOLE)
def test_a_released_checkpoint_goes_on_with_the_released_batches(name):
    assert scenarios.resume_whole(WHOLE[name], loading(name)) == RECORDED[name]["after"]


@pytest.mark.parametrize("name", WHOLE)
def test_a_released_checkpoint_that_is_saved_again_goes_on_alike(name):
    with WHOLE[name].empty() as between:
        loading(name)(between)
        saved = between.state_dict()
    resumed = scenarios.resume_whole(WHOLE[name], lambda buffer: buffer.load_state_dict(saved))
    assert resumed == RECORDED[name]["after"]


@pytest.mark.parametrize("name", POSITIONS)
def test_a_loader_gives_the_released_batches_and_resumes_a_released_position(name, tmp_path):
    make, keywords = POSITIONS[name]
    assert scenarios.run_loader(make(tmp_path), keywords, ignore) == RECORDED[name]
    resumed = scenarios.resume_loader(make(tmp_path), keywords, state(name))
    assert resumed == RECORDED[name]["after"]


@pytest.mark.parametrize("name", TORCHDATA)
def test_torchdata_gives_the_released_batches_and_resumes_a_released_state(name):
    assert scenarios.run_torchdata(TORCHDATA[name], ignore) == RECORDED[name]
    assert scenarios.resume_torchdata(TORCHDATA[name], state(name)) == RECORDED[name]["after"]


def run_and_resume_as_rank(rank):
    results = {}
    for name, (make, keywords) in ON_TWO_RANKS.items():
        own = f"{name}-{rank}"
        results[own] = (
            scenarios.run_loader(make(None), keywords, ignore),
            scenarios.resume_loader(make(None), keywords, state(own)),
        )
    return results


def test_two_ranks_get_the_released_batches_and_resume_released_positions():
    for results in on_two_ranks(run_and_resume_as_rank):
        for name, (unbroken, resumed) in results.items():
            assert unbroken == RECORDED[name], name
            assert resumed == RECORDED[name]["after"], name


@pytest.fixture(scope="module")
def cluster():
    yield connect("local")
    ray.shutdown()


# Each starts four shards, so the soak run has all but the richest.
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name == "ray-prioritized" else pytest.mark.soak)
        for name in ON_RAY
    ],
)
def test_shards_give_the_released_batches_and_resume_a_released_checkpoint(name, cluster):
    assert scenarios.run_whole(ON_RAY[name], ignore) == RECORDED[name]
    assert scenarios.resume_whole(ON_RAY[name], loading(name)) == RECORDED[name]["after"]
