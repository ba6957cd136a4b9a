import pickle
import string
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from gymnasium import spaces

from rbpipe import MinariExperienceReplay, SliceSampler, load_dataset
from tests.datasets.minari_versions import FORCES_JPEG, SPLITS_LONG_EPISODES

pytestmark = pytest.mark.filterwarnings("error:.*tests/data-v0")
only_hdf5 = pytest.mark.parametrize("data_format", ["hdf5"])
only_arrow = pytest.mark.parametrize("data_format", ["arrow", "parquet"])
TEXT = spaces.Text(20, charset=string.ascii_letters)


def leaves(value, key):
    if isinstance(value, tuple):
        value = {str(position): member for position, member in enumerate(value)}
    if not isinstance(value, dict):
        return [(key, value)]
    return [leaf for name, member in value.items() for leaf in leaves(member, (*key, name))]


def assert_equals_minari(buffer, dataset):
    """Compares Python values, so that no cast can hide a difference."""
    assert len(buffer) == dataset.total_steps
    assert len(buffer.episodes()) == dataset.total_episodes
    for number, slots in enumerate(buffer.episodes()):
        episode, rows = dataset[number], buffer[slots]
        expected = dict(leaves(episode.actions, ("action",)))
        for key, values in leaves(episode.observations, ("observation",)):
            expected |= {key: values[:-1], ("next", *key): values[1:]}
        expected |= {
            ("episode",): [number] * len(episode),
            ("next", "reward"): episode.rewards[:, None],
            ("next", "terminated"): episode.terminations[:, None],
            ("next", "truncated"): episode.truncations[:, None],
            ("next", "done"): (episode.terminations | episode.truncations)[:, None],
        }
        for key, values in expected.items():
            assert rows.get(key).tolist() == np.asarray(values).tolist(), key


def open_twice(dataset, cache_entries, **options):
    """The buffer that imported the dataset, and one that found it in the cache."""
    first = MinariExperienceReplay(dataset.id, 4, **options)
    (entry,) = cache_entries()
    built = entry.stat().st_ctime_ns
    second = MinariExperienceReplay(dataset.id, 4, **options)
    assert cache_entries() == [entry] and entry.stat().st_ctime_ns == built
    return first, second


def test_every_babyai_step_has_its_own_mission_and_minaris_values(babyai, cache_entries):
    episodes = [babyai[number] for number in range(len(babyai))]
    missions = [text for episode in episodes for text in episode.observations["mission"][:-1]]
    assert len(set(missions)) > 2
    for buffer in open_twice(babyai, cache_entries):
        assert_equals_minari(buffer, babyai)
        found = [buffer[slot]["observation", "mission"] for slot in range(len(buffer))]
        assert found == missions and {type(text) for text in found} == {str}
        batch = buffer.sample()
        assert list(batch["observation", "mission"]) == [missions[i] for i in batch["index"]]


@pytest.mark.parametrize("encoding", [{}] if FORCES_JPEG else [{}, {"jpeg_encoding": False}])
def test_nested_spaces_and_images_equal_minaris(make_minari, cache_entries, encoding):
    space = spaces.Dict(
        pixels=spaces.Box(0, 255, (32, 32, 3), np.uint8),
        pair=spaces.Tuple([spaces.Discrete(9), spaces.Dict(bits=spaces.MultiBinary(3))]),
        state=spaces.Box(-1, 1, (2, 2), np.float64),
    )
    rng = np.random.default_rng(0)
    episodes = [
        {
            "steps": steps,
            "observations": {
                "pixels": rng.integers(0, 256, (steps + 1, 32, 32, 3), np.uint8),
                "pair": (
                    rng.integers(9, size=steps + 1),
                    {"bits": rng.integers(0, 2, (steps + 1, 3), np.int8)},
                ),
                "state": rng.random((steps + 1, 2, 2)),
            },
            "actions": (rng.random((steps, 2), np.float32), ["say" * n for n in range(steps)]),
        }
        for steps in range(1, 13)  # as text, episode 10 sorts before episode 2
    ]
    dataset = make_minari(
        *episodes,
        observation_space=space,
        action_space=spaces.Tuple([spaces.Box(0, 1, (2,)), TEXT]),
        **encoding,
    )
    for buffer in open_twice(dataset, cache_entries):
        assert_equals_minari(buffer, dataset)
        assert buffer[0]["observation", "pixels"].dtype == torch.uint8


def test_next_text_stays_within_its_episode(make_minari, cache_entries):
    episodes = [{"steps": 2, "observations": list(texts)} for texts in ("abc", "xyz")]
    for buffer in open_twice(make_minari(*episodes, observation_space=TEXT), cache_entries):
        assert list(buffer[:]["observation"]) == list("abxy")
        assert list(buffer[:]["next", "observation"]) == list("bcyz")


@only_hdf5  # Arrow cannot store infos of two lengths
def test_infos_are_split_or_per_step_by_their_length(make_minari, cache_entries):
    dataset = make_minari({"infos": {"state": [1, 2, 3, 4], "cost": [7, 8, 9]}})
    for buffer in open_twice(dataset, cache_entries):
        rows = buffer[:]
        assert rows["info", "state"].tolist() == [1, 2, 3]
        assert rows["next", "info", "state"].tolist() == [2, 3, 4]
        assert rows["info", "cost"].tolist() == [7, 8, 9]
        assert list(rows["next", "info"].keys()) == ["state"]


def test_nested_and_text_infos_read_alike_in_every_format(make_minari, cache_entries):
    grid = np.arange(8).reshape(4, 2)
    infos = {
        "room": ["a", "b", "ü", "門"],
        "arm": {"grid": grid, "tip": {"x": [0.1, 0.2, 0.3, 0.4]}},
    }
    for buffer in open_twice(make_minari({"infos": infos}), cache_entries):
        current, following = buffer[:]["info"], buffer[:]["next", "info"]
        assert list(current["room"]) == ["a", "b", "ü"]
        assert list(following["room"]) == ["b", "ü", "門"]
        assert following["arm", "grid"].tolist() == grid[1:].tolist()
        assert current["arm", "tip", "x"].tolist() == [0.1, 0.2, 0.3]


def test_an_info_that_some_episodes_lack_is_left_out_with_a_note(make_minari):
    always, sometimes = {"always": [1, 2, 3, 4]}, {"sometimes": [5, 6, 7, 8]}
    dataset = make_minari({"infos": always | sometimes}, {"infos": always})
    for _ in range(2):
        with pytest.warns(UserWarning, match="'sometimes'.* is absent in episode 1"):
            buffer = load_dataset(dataset.id)
        assert list(buffer[:]["info"].keys()) == ["always"]
        assert_equals_minari(buffer, dataset)


@only_hdf5
def test_an_info_without_an_entry_for_each_step_is_left_out_with_a_note(make_minari):
    dataset = make_minari({"infos": {"level": 3}})
    with pytest.warns(UserWarning, match="'level'.* was left out"):
        assert "info" not in load_dataset(dataset.id)[:]


@only_hdf5
def test_an_end_flag_within_an_episode_is_kept_with_a_note(make_minari):
    dataset = make_minari({"terminations": np.array([True, False, True])})
    with pytest.warns(UserWarning, match="go on after an end flag"):
        assert [len(slots) for slots in load_dataset(dataset.id).episodes()] == [1, 2]


def test_an_episode_short_of_an_observation_is_named(make_minari, cache_entries):
    dataset = make_minari({}, {"observations": np.zeros((3, 1), np.float32)}, {})
    with pytest.raises(ValueError, match=r"data-v0.*episode 1 "):
        load_dataset(dataset.id)
    assert cache_entries() == []


@pytest.mark.parametrize("first", [np.array([0, 2**40 + 1, -3]), np.float32([0.1, 0.2, 0.3])])
def test_rewards_share_one_float_column_that_loses_nothing(make_minari, cache_entries, first):
    dataset = make_minari({"rewards": first}, {"rewards": np.array([0.1, 1e-300, 0.9])})
    for buffer in open_twice(dataset, cache_entries):
        assert buffer[:]["next", "reward"].dtype == torch.float64
        assert_equals_minari(buffer, dataset)


@only_hdf5  # Arrow enforces the space's type
def test_observations_widen_to_hold_every_episode(make_minari):
    types = [np.int32, np.float32, np.int32, np.float64]
    dataset = make_minari(*({"observations": np.full((4, 1), 1.1).astype(t)} for t in types))
    assert_equals_minari(load_dataset(dataset.id), dataset)


@only_hdf5
@pytest.mark.parametrize(
    "episodes",
    [
        [{}, {"rewards": np.array([0, 0, 2**53 + 1])}],
        [{}, {"observations": np.full((4, 1), 2**53 + 1)}],
        [{}, {"observations": np.zeros((4, 2), np.float32)}],
    ],
)
def test_an_episode_that_no_common_column_can_hold_is_named(make_minari, episodes, cache_entries):
    with pytest.raises(ValueError, match=r"data-v0.*episode 1\b"):
        load_dataset(make_minari(*episodes).id)
    assert cache_entries() == []


@only_hdf5
def test_dtypes_narrow_a_column_on_request(make_minari):
    dataset = make_minari({"rewards": np.array([1, 2, 3])}, {})
    narrow = load_dataset(dataset.id, dtypes={"next.reward": "float32"})
    assert narrow[:]["next", "reward"].dtype == torch.float32
    assert load_dataset(dataset.id)[:]["next", "reward"].dtype == torch.float64


@only_hdf5
def test_slices_stay_within_episodes_that_end_without_a_flag(make_minari):
    dataset = make_minari(*[{"terminations": np.zeros(3, bool)}] * 3)
    buffer = load_dataset(dataset.id, sampler=SliceSampler(slice_len=3), batch_size=90)
    assert not buffer[:]["next", "done"].any()
    slices = buffer.sample()["observation"].reshape(-1, 3).tolist()
    assert {tuple(steps) for steps in slices} == {(0, 1, 2), (100, 101, 102), (200, 201, 202)}


@only_hdf5
def test_a_dataset_is_found_by_folder_or_under_another_root(make_minari, tmp_path):
    make_minari({}, {})
    root = (tmp_path / "minari").rename(tmp_path / "other root")
    folder = root / "tests/data-v0"
    assert len(MinariExperienceReplay("tests/data-v0", 2, root=root)) == 6
    assert len(load_dataset(folder)) == len(load_dataset(str(folder / "data"))) == 6


@only_hdf5
def test_minari_experience_replay_pickles_and_samples_without_end(make_minari):
    buffer = MinariExperienceReplay(make_minari({}, {}).id, batch_size=4, seed=0)
    copy = pickle.loads(pickle.dumps(buffer))
    assert type(copy) is MinariExperienceReplay
    for _, ours, theirs in zip(range(5), buffer, copy, strict=False):
        assert len(ours) == 4 and (ours == theirs).all()


def test_the_import_holds_a_few_episodes_at_most(make_minari):
    episode = {"steps": 15, "observations": np.ones((16, 4096), np.float32)}
    space = spaces.Box(0, 1, (4096,))
    load_dataset(make_minari(episode, observation_space=space, dataset_id="warm-up-v0").id)
    dataset = make_minari(*[episode] * 64, observation_space=space)
    tracemalloc.start()
    try:
        buffer = load_dataset(dataset.id)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(buffer) == 64 * 15
    assert peak < 16 * episode["observations"].nbytes


def test_a_cut_off_file_is_named(make_minari, data_format, cut_off, cache_entries):
    folder = make_minari({}, {}, {}).storage.data_path
    hdf5 = data_format == "hdf5"
    cut_off(folder / ("main_data.hdf5" if hdf5 else f"2/part-0.{data_format}"))
    with pytest.raises(ValueError, match=f"data-v0.*episode {0 if hdf5 else 2}.*cut off"):
        load_dataset(folder)
    assert cache_entries() == []


@pytest.mark.parametrize(
    ("claim", "fault"),
    [
        ({"total_steps": 7}, "hold 6 steps, but metadata.json says 7"),
        ({"total_episodes": 3}, "episode 2"),
    ],
)
def test_totals_that_disagree_with_the_metadata_are_refused(
    make_minari, claim, fault, cache_entries
):
    dataset = make_minari({}, {})
    dataset.storage.update_metadata(claim)
    with pytest.raises(ValueError, match=f"data-v0.*{fault}"):
        load_dataset(dataset.id)
    assert cache_entries() == []


def test_an_episode_length_that_disagrees_with_the_metadata_is_refused(make_minari):
    dataset = make_minari({}, {})
    dataset.storage.update_episode_metadata([{"total_steps": 5}], [1])
    with pytest.raises(ValueError, match="episode 1 gave 3 steps, but its metadata says 5"):
        load_dataset(dataset.id)


@only_arrow
@pytest.mark.skipif(SPLITS_LONG_EPISODES, reason="needs Minari 0.6")
def test_a_long_episode_is_read_whole(make_minari):
    dataset = make_minari({}, {"steps": 33_000}, {})
    buffer = load_dataset(dataset.id)
    assert list(map(len, buffer.episodes())) == [3, 33_000, 3]
    assert_equals_minari(buffer, dataset)


@only_arrow
@pytest.mark.skipif(not SPLITS_LONG_EPISODES, reason="Minari 0.6 splits none")
def test_an_episode_that_minari_splits_is_refused(make_minari, cache_entries):
    dataset = make_minari({}, {"steps": 33_000}, {})
    with pytest.raises(ValueError, match=r"data-v0.*episode 1 .*splits episodes.*hdf5"):
        load_dataset(dataset.id)
    assert cache_entries() == []


@only_hdf5
def test_damaged_metadata_is_named(make_minari):
    file = make_minari({}).storage.data_path / "metadata.json"
    file.write_text(file.read_text()[:50])
    with pytest.raises(ValueError, match=r"data-v0.*metadata\.json"):
        load_dataset("tests/data-v0")


def test_appended_episodes_rebuild_the_cache(make_minari, cache_entries):
    dataset = make_minari({})
    assert len(load_dataset(dataset.id)) == 3
    dataset.storage.update_from_storage(make_minari({"steps": 5}, dataset_id="more-v0").storage)
    assert len(load_dataset(dataset.id)) == 8
    assert len(cache_entries()) == 1


@pytest.mark.parametrize(
    ("data_format", "module"), [("hdf5", "minari"), ("hdf5", "h5py"), ("arrow", "pyarrow")]
)
def test_a_missing_package_is_named_and_not_taken_for_damage(
    make_minari, data_format, monkeypatch, module
):
    dataset = make_minari({})
    monkeypatch.delitem(sys.modules, f"minari.dataset._storages.{data_format}_storage")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=module):
        load_dataset(dataset.id)


@only_hdf5
def test_opening_the_cache_loads_no_optional_package(make_minari):
    load_dataset(make_minari({}).id)
    program = (
        "import sys, rbpipe; print(len(rbpipe.load_dataset('tests/data-v0')), "
        "*{'minari', 'h5py', 'pyarrow', 'PIL', 'lightning'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["3"]


@pytest.mark.filterwarnings("error:.*go on after an end flag")
@only_hdf5
def test_a_flag_may_have_an_element_for_each_agent(make_minari):
    terminations = np.array([[False, False], [True, False], [True, True]])
    rows = load_dataset(make_minari({"terminations": terminations}).id)[:]
    assert rows["next", "terminated"].tolist() == terminations.tolist()
    assert rows["next", "done"].all(dim=1).tolist() == [False, False, True]
