"""The layer's samplers and writers in TorchRL's own datasets, on files that are made here."""

import copy
import json

import pytest
import torch
from tensordict import TensorDict

from rbpipe import torchrl as rl

theirs = pytest.importorskip("torchrl.data", reason="No TorchRL fits this tensordict and torch.")
datasets = pytest.importorskip("torchrl.data.datasets")
pytestmark = pytest.mark.filterwarnings("ignore")


def episodes():
    """Three of four steps."""
    step = torch.arange(12)
    outcome = {"done": (step % 4 == 3)[:, None], "reward": step[:, None].float()}
    rows = {"x": step, "query": step // 4, "policy_version": step // 4, "next": outcome}
    return TensorDict(rows, [12])


@pytest.fixture(params=["D4RLExperienceReplay", "MinariExperienceReplay"])
def dataset(request, tmp_path):
    episodes().memmap(tmp_path / "local")
    spaces = dict.fromkeys(("observation_space", "action_space"))
    (tmp_path / "local" / "env_metadata.json").write_text(json.dumps(spaces))
    kind = getattr(datasets, request.param)
    options = {"direct_download": True} if "D4RL" in request.param else {}
    return lambda **more: kind("local", 4, root=tmp_path, download=False, **options, **more)


@pytest.mark.parametrize("prefetch", [None, 2])
@pytest.mark.parametrize("drop_last", [False, True])
def test_an_offline_program_gets_each_row_once_an_epoch(dataset, prefetch, drop_last):
    data = dataset(sampler=rl.SamplerWithoutReplacement(drop_last=drop_last), prefetch=prefetch)
    for _ in range(2):
        assert sorted(torch.cat(list(data))["x"].tolist()) == list(range(12))
    data.shutdown()


def test_a_samplers_arguments_and_settings_act_before_and_after_the_dataset_takes_it(dataset):
    sampler = copy.deepcopy(rl.StalenessAwareSampler(0))
    sampler.consumer_version = 1
    sampler.increment_consumer_version()
    data = dataset(sampler=sampler)
    assert data.sample(200)["query"].unique().tolist() == [2]
    sampler.max_staleness = 1
    assert data.sample(200)["query"].unique().tolist() == [1, 2]


@pytest.mark.parametrize(
    "make",
    [
        lambda: rl.SliceSampler(slice_len=4),
        lambda: rl.SliceSampler(num_slices=1, replacement=False),
        lambda: rl.SliceSamplerWithoutReplacement(slice_len=4, end_key=("next", "done")),
        lambda: rl.PromptGroupSampler(num_groups=1),
    ],
)
@pytest.mark.parametrize("is_set_later", [False, True])
def test_slices_and_groups_of_a_dataset_are_whole(dataset, make, is_set_later):
    data = dataset(sampler=rl.RandomSampler() if is_set_later else make())
    if is_set_later:
        data.set_sampler(make())
    drawn = {tuple(sorted(data.sample()["x"].tolist())) for _ in range(60)}
    assert drawn == {(0, 1, 2, 3), (4, 5, 6, 7), (8, 9, 10, 11)}


@pytest.mark.interop  # TorchRL's compiled tree
def test_a_dataset_is_drawn_by_priority(dataset):
    sampler = rl.PrioritizedSampler(12, 1, 0.5)
    sampler._beta = 1.0
    data = dataset(sampler=sampler)
    data.update_priority(torch.arange(12), 1 + 3.0 * (torch.arange(12) == 5))
    batch = data.sample(500)
    assert batch["priority_weight"].allclose(torch.where(batch["x"] == 5, 0.25, 1.0))


def test_torchrls_buffer_takes_a_writer():
    writer = rl.TensorDictMaxValueWriter(rank_key="x")
    buffer = theirs.TensorDictReplayBuffer(storage=theirs.LazyTensorStorage(2), writer=writer)
    buffer.extend(episodes())
    assert sorted(buffer["x"].tolist()) == [10, 11]


def test_a_sampler_that_would_lose_its_buffer_or_its_own_code_is_refused(dataset):
    class Newest(rl.RandomSampler):
        def draw(self, rows, count, rng):
            return rows.ids([-1] * count)

    buffer = rl.ReplayBuffer(storage=rl.LazyTensorStorage(12))
    for sampler in (Newest(), buffer.sampler):
        with pytest.raises(TypeError, match=r"Create one from torchrl\.data"):
            dataset(sampler=sampler)
    buffer.extend(episodes()[:1])
    assert buffer.sample(2)["x"].tolist() == [0, 0]
    with pytest.raises(TypeError, match="give each buffer one"):
        buffer.set_sampler(dataset(sampler=rl.RandomSampler()).sampler)
