"""``fields=``, ``episodes=`` and splits, which copy no rows."""

import numpy as np
import pytest
import torch

import rbpipe
from rbpipe import LazyTensorStorage, ReplayBuffer, load_dataset, split_dataset
from tests.support import plain


def numbers(dataset):
    return dataset[:]["observation"][:, 0].unique_consecutive().int().tolist()


def test_fields_keep_the_end_flags_beside_them(episodes_file):
    dataset = load_dataset(episodes_file, fields=["action", "next.reward"])
    flags = {("next", name) for name in ("done", "terminated", "truncated", "reward")}
    assert set(dataset[:].keys(True, True)) == {"action", "index", "row_id", *flags}
    assert len(dataset.episodes()) == 20


@pytest.mark.parametrize(
    ("episodes", "expected"),
    [
        ([7, 3, 3], [3, 7]),
        (torch.tensor([19]), [19]),
        (range(2), [0, 1]),
        (lambda length, total: length > 10 and total < 6.5, [9, 10]),
        (lambda lengths, returns: returns >= np.quantile(returns, 0.9), [18, 19]),
    ],
)
@pytest.mark.parametrize("fields", [None, ["observation"]])
def test_episodes_are_a_list_or_a_condition(episodes_file, episodes, expected, fields):
    assert numbers(load_dataset(episodes_file, episodes=episodes, fields=fields)) == expected


@pytest.mark.parametrize(
    ("episodes", "message"),
    [
        ([], "is empty"),
        ([20], "no episode 20"),
        ([-1], "at least 0"),
        ([True], "whole number"),
        (5, "a list of the source's episode ids"),
        (lambda length, total: total, "True or False"),
        (lambda length, total: total > 99, "chose none"),
    ],
)
def test_a_choice_that_is_empty_or_malformed_is_refused(episodes_file, episodes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        load_dataset(episodes_file, episodes=episodes)


@pytest.mark.parametrize("data_format", ["hdf5"])
def test_fields_and_episodes_choose_from_a_minari_dataset(make_minari):
    rows = load_dataset(make_minari({}, {}, {}).id, episodes=[2], fields=["observation"])[:]
    assert rows["observation"].flatten().tolist() == [200, 201, 202]
    assert "action" not in rows.keys()  # noqa: SIM118


def test_a_seed_picks_the_split_and_no_split_copies_rows(episodes_file, cache_entries):
    held_out = [numbers(split_dataset(episodes_file, 0.25, split_seed=s)[1]) for s in (0, 1, 1)]
    assert held_out[0] != held_out[1] == held_out[2]
    train, val = split_dataset(episodes_file, 0.5, episodes=range(10, 14))
    assert sorted(numbers(train) + numbers(val)) == [10, 11, 12, 13]
    assert len(cache_entries()) == 1


def test_the_datamodule_passes_split_seed_on(episodes_file):
    held_out = numbers(split_dataset(episodes_file, 0.25, split_seed=1)[1])
    data = rbpipe.ReplayDataModule(
        dataset=episodes_file, val_fraction=0.25, split_seed=1, batch_size=4
    )
    data.setup("fit")
    assert numbers(data.val_buffer) == held_out
    with pytest.raises(ValueError, match="split_seed goes with val_fraction"):
        rbpipe.ReplayDataModule(dataset=episodes_file, split_seed=1, batch_size=4)


def write_wide(path):
    """Observations that are stored once with their twins, and run on from episode to episode."""
    step = np.arange(80)
    seen = np.repeat(step[:, None], 64, axis=1).astype(np.float32)
    flags = {"terminals": step % 20 == 19, "timeouts": step % 20 == 9}
    np.savez(path, obs=seen, next_obs=seen + 1, actions=step, rewards=step / 8, **flags)
    return path


@pytest.mark.parametrize(
    "keywords",
    [
        lambda: {"views": [rbpipe.NStep(3, 0.5), rbpipe.FrameStack("observation", 2)]},
        lambda: {"views": [rbpipe.Window({"action": [-2, 2]}, pad="zero"), rbpipe.ReturnToGo()]},
        lambda: {"sampler": rbpipe.PrioritizedSliceSampler(slice_len=4, cross_episodes=True)},
    ],
)
def test_a_side_of_a_split_behaves_like_a_buffer_of_those_rows(tmp_path, keywords):
    def settings():
        return {"sampler": rbpipe.RandomSampler(), "batch_size": 64, "seed": 0} | keywords()

    side = split_dataset(write_wide(tmp_path / "wide.npz"), 0.5, **settings())[1]
    assert (side[:]["action"].diff() > 1).any()
    copied, loaded = (ReplayBuffer(storage=LazyTensorStorage(40), **settings()) for _ in range(2))
    copied.extend(side[:])
    assert copied[:]["next", "observation"][:, 0].equal(copied[:]["action"] + 1.0)
    loaded.load_state_dict(side.state_dict())
    assert plain(side.sample()) == plain(copied.sample()) == plain(loaded.sample())
