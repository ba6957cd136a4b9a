import json
import pickle
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import rbpipe
from rbpipe import ReplayLoader, Select, Window, load_dataset, split_dataset
from rbpipe.datasets.media import decoding
from tests.datasets import robots
from tests.datasets.hub import serving
from tests.datasets.robots import CAMERA, LENGTHS, TASKS, all_frames, all_states, write_lerobot
from tests.support import FRESH_STARTS, plain

TOP, STATE = ("observation", "images", "top"), ("observation", "state")


@pytest.fixture(params=["v2.1", "v3.0"])
def version(request):
    return request.param


@pytest.fixture
def folder(tmp_path, version):
    return write_lerobot(tmp_path / "robot [1]", version)


@pytest.mark.filterwarnings("error::UserWarning")
def test_rows_have_the_sources_numbers_under_nested_keys(folder):
    dataset = load_dataset(folder)
    rows, episode = dataset[:], np.repeat(range(3), LENGTHS)
    assert {".".join(np.atleast_1d(key)) for key in rows.keys(True, True)} == {
        *("observation.state", CAMERA, "action", "episode", "next.done", "index", "row_id"),
        *("timestamp", "frame_index", "episode_index", "task_index", "dataset_index"),
    }
    assert rows[STATE].tolist() == all_states().tolist() == (-rows["action"]).tolist()
    assert rows["episode"].tolist() == episode.tolist()
    assert rows["dataset_index"].tolist() == list(range(62))
    assert rows["task"] == [TASKS[number % 2] for number in episode]
    assert rows["next", "done"][:, 0].nonzero().flatten().tolist() == [19, 31, 61]
    assert tuple(map(len, dataset.episodes())) == LENGTHS


@pytest.mark.parametrize("codec", robots.CODECS)
def test_every_frame_is_that_of_a_sequential_decode_in_any_order(tmp_path, codec):
    folder = write_lerobot(tmp_path / "robot", codec=codec)
    dataset, expected = load_dataset(folder), torch.from_numpy(all_frames(folder))
    assert len(expected.unique(dim=0)) == 62
    assert dataset[:][TOP].equal(expected)
    for slot in np.random.default_rng(0).permutation(62).tolist():
        assert dataset[slot][TOP].equal(expected[slot])
    torch.set_num_threads(3)
    try:
        slots = torch.tensor([61, 3, 3, 40, 2, 19, 20] * 2 + list(range(62)))
        assert dataset[slots][TOP].equal(expected[slots])
    finally:
        torch.set_num_threads(1)


def test_a_frame_is_found_hours_into_its_file(tmp_path):
    folder = write_lerobot(tmp_path / "robot", fps=50, first_stamp=50 * 3600 * 11 + 1)
    assert load_dataset(folder)[:][TOP].tolist() == all_frames(folder).tolist()


def test_video_stays_in_its_source_and_only_what_a_batch_shows_is_decoded(folder, monkeypatch):
    shown, pixels = [], decoding._Decoder.pixels
    monkeypatch.setattr(decoding._Decoder, "pixels", lambda *a: shown.append(1) or pixels(*a))
    offsets = {CAMERA: [-1, 0], "action": range(8)}
    dataset = load_dataset(folder, views=Window(offsets))
    assert dataset.stats()["bytes"] < 20_000
    load_dataset(folder, views=Select(["action"]), batch_size=9).sample()
    assert not shown
    batch = dataset.read([0, 5, 6])
    assert len(shown) == 4
    assert batch[TOP].tolist() == all_frames(folder)[[[0, 0], [4, 5], [5, 6]]].tolist()


def test_chosen_episodes_have_the_windows_that_they_have_in_the_whole(folder):
    views = Window({"action": [-1, 0, 1, 2], CAMERA: [-1, 0]})
    whole, part = (load_dataset(folder, views=views, episodes=ids) for ids in (None, [2]))
    ours, theirs = part.read(torch.arange(30)), whole.read(torch.arange(32, 62))
    assert plain(ours.exclude("index", "row_id")) == plain(theirs.exclude("index", "row_id"))
    assert ours["action_is_pad"][[0, -1]].tolist() == [[1, 0, 0, 0], [0, 0, 1, 1]]


def test_a_split_is_a_range_of_episodes(folder):
    assert load_dataset(folder, split="val")[:][STATE].tolist() == all_states([2]).tolist()


def test_an_epoch_leaves_out_the_rows_that_a_window_skips(folder):
    dataset = load_dataset(folder, views=Window({"action": [0]}, skip_last=7), batch_size=8)
    assert sum(map(len, dataset)) == sum(length - 7 for length in LENGTHS)


@pytest.mark.parametrize("context", ["fork", *FRESH_STARTS])
def test_workers_and_a_resume_give_the_same_frames(tmp_path, context):
    folder = write_lerobot(tmp_path / "robot")

    def training_side(place):
        return split_dataset(place, 0.3, batch_size=8, prefetch=2, seed=0)[0]

    expected = [batch[TOP] for batch in ReplayLoader(training_side(folder))]
    first = training_side(folder)
    next(iter(ReplayLoader(first)))
    first.dumps(tmp_path / "saved")
    assert pickle.loads(pickle.dumps(first))[:][TOP].equal(first[:][TOP])
    resumed = training_side(shutil.move(folder, tmp_path / "moved"))
    resumed.loads(tmp_path / "saved")
    loader = ReplayLoader(resumed, num_workers=1, multiprocessing_context=context)
    assert torch.cat([batch[TOP] for batch in loader]).equal(torch.cat(expected[1:]))


def outcomes(number, length):
    near_the_end = np.arange(length) >= length - 2
    rewards = np.full(length, [3, 1, -2][number], np.float32)
    return {"next.reward": rewards, "next.done": near_the_end, "next.success": near_the_end}


@pytest.mark.filterwarnings("ignore:.*The file")
def test_with_rewards_rows_are_transitions_and_the_sources_flags_end_nothing_early(tmp_path):
    folder = write_lerobot(tmp_path / "robot", more=outcomes)
    dataset = load_dataset(folder)
    rows, following = dataset[:], np.minimum(np.arange(62) + 1, np.repeat([19, 31, 61], LENGTHS))
    assert tuple(map(len, dataset.episodes())) == LENGTHS
    assert rows["next", *TOP].equal(rows[TOP][following])
    assert rows["next", "reward"].shape == (62, 1)
    assert rows["info", "done"].sum() == rows["next", "success"].sum() == 6
    assert rows["next", "observed"].equal(~rows["next", "done"])
    best = load_dataset(folder, episodes=lambda length, total: total > 0, fields=["action"])
    assert best[:]["action"].tolist() == (-all_states([0, 1])).tolist()


def test_pictures_in_the_parquet_files_come_back_exactly(tmp_path, version):
    rows = load_dataset(write_lerobot(tmp_path / "robot", version, camera="image"))[:]
    expected = np.concatenate([robots.screens(*each) for each in enumerate(LENGTHS)])
    assert np.array_equal(rows[TOP], expected)


def test_names_that_would_nest_in_a_leaf_or_clash_with_a_batchs_keep_their_values(tmp_path):
    def more(number, length):
        grid = pa.array(np.ones((length, 2, 3), np.int16).tolist())
        names = ["action.gripper", "observation.state.left", "row_id", "episode"]
        return {name: np.arange(length) + n for n, name in enumerate(names)} | {"grid": grid}

    row = load_dataset(write_lerobot(tmp_path / "robot", camera=None, more=more))[0]
    keys = [
        "action.gripper",
        ("observation", "state.left"),
        ("info", "row_id"),
        ("info", "episode"),
    ]
    assert [row[key] for key in keys] == [0, 1, 2, 3]
    assert row["grid"].shape == (2, 3)


def test_a_partial_download_names_the_file_the_episode_and_the_way_round(folder, version):
    (gone := robots.videos_of(folder)[-1]).unlink()
    with pytest.raises(FileNotFoundError, match=r"episode 2 .*episodes=\[0, 1\].*fields=") as error:
        load_dataset(folder)
    assert str(gone) in str(error.value)
    assert len(load_dataset(folder, episodes=[0, 1])) == 32
    assert len(load_dataset(folder, fields=["action", "observation.state"])) == 62


@pytest.mark.parametrize("options", [{}, {"movflags": "faststart"}])
@pytest.mark.parametrize("images", ["source", "raw"])
def test_a_cut_off_video_is_refused_when_it_is_opened(folder, options, images, cache_entries):
    robots.write_video(video := robots.videos_of(folder)[-1], robots.screens(2, 30), 10, **options)
    video.write_bytes(video.read_bytes()[:-300])
    with pytest.raises(ValueError, match=rf"{video.name}.*fields=.*episode 2.*episodes="):
        load_dataset(folder, images=images)
    assert cache_entries() == []


def test_a_video_that_is_cut_off_later_is_an_error_that_names_it(folder, cut_off):
    dataset = load_dataset(folder)
    cut_off(video := robots.videos_of(folder)[-1])
    with pytest.raises(ValueError, match=f"{video.name} cannot be decoded"):
        dataset[:]


def test_lengths_that_disagree_are_refused(folder):
    robots.write_video(video := robots.videos_of(folder)[-1], robots.screens(2, 29), 10)
    with pytest.raises(ValueError, match=f"{video.name} has 29 frames of episode 2, which has 30"):
        load_dataset(folder)
    pq.write_table(pq.read_table(data := max((folder / "data").rglob("*.parquet")))[1:], data)
    with pytest.raises(ValueError, match=f"{data.name} has 29 rows of episode 2.*episodes="):
        load_dataset(folder, fields=["action"])


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"codebase_version": "v4.0"}, {}, r"info\.json is of version 'v4\.0'.*v2\.1, v3\.0"),
        ({"video_path": "../outside.mp4"}, {}, "leads outside"),
        ({"data_path": "{outside}"}, {}, "cannot read the episodes"),
        ({"data_path": "/outside.parquet"}, {}, "leads outside"),
        ({"features": None}, {}, r"info\.json: cannot read"),
        ({}, {"episodes": [1, 7]}, "no episode 7.*0, 1, 2"),
        ({}, {"episodes": [2], "split": "train"}, "split 'train' .* no episode 2"),
        ({}, {"split": "test"}, "no split 'test'.*'train', 'val'"),
        ({}, {"fields": ["observation.sate"]}, "does not have.*'observation.state'"),
        ({}, {"dtypes": {CAMERA: "float32"}}, "kept as video"),
        ({}, {"ignore_jumps": True}, "Leave out ignore_jumps"),
    ],
)
def test_bad_metadata_and_options_are_refused(tmp_path, changes, options, message):
    robots.edit_info(folder := write_lerobot(tmp_path / "robot"), **changes)
    shutil.copy(robots.videos_of(folder)[0], tmp_path / "outside.mp4")
    with pytest.raises((ValueError, TypeError), match=message):
        load_dataset(folder, **options)


def test_a_link_does_not_lead_outside_the_folder(folder, tmp_path):
    (folder / "videos").symlink_to((folder / "videos").rename(tmp_path / "elsewhere"))
    with pytest.raises(ValueError, match="leads outside"):
        load_dataset(folder)


def test_a_dataset_with_video_mixes_with_live_rows(folder):
    dataset = load_dataset(folder, fields=[CAMERA, "action"])
    live = rbpipe.ReplayBuffer(storage=rbpipe.LazyTensorStorage(62, compress=["observation"]))
    live.extend(dataset[:])
    batch = rbpipe.Mixture([dataset, live], [1, 1], 16).sample()
    assert batch[TOP].tolist() == all_frames(folder)[batch["index"]].tolist()


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving(folder, monkeypatch, tmp_path) as server:
        yield server


def fetched(hub, folder):
    return sum(name.startswith(folder) for name in hub.asked)


def test_an_id_fetches_only_the_files_that_the_episodes_and_fields_need(hub, folder):
    load_dataset("someone/tests", episodes=[2], fields=["action"])
    assert (fetched(hub, "data"), fetched(hub, "videos")) == (1, 0)
    rows = load_dataset("hf://datasets/someone/tests@main", episodes=lambda steps, _: steps > 25)[:]
    assert fetched(hub, "videos") == 1
    assert rows[TOP].tolist() == all_frames(folder)[32:].tolist()
    hub.asked.clear()
    assert len(load_dataset("someone/tests", episodes=[2], download=False)) == 30
    with pytest.raises(FileNotFoundError, match="episode 0 needs it"):
        load_dataset("someone/tests", download=False)
    assert not hub.asked


def test_a_failed_fetch_names_the_file_and_can_be_repeated(hub, tmp_path):
    hub.broken = (".mp4",)
    with pytest.raises(FileNotFoundError, match=r"Could not get videos/.*episodes= or fields="):
        load_dataset("someone/tests", root=tmp_path / "root")
    hub.broken = ()
    assert len(load_dataset("someone/tests", root=tmp_path / "root")) == 62
    assert list((tmp_path / "root").rglob("*.mp4"))


def test_files_whose_names_share_digits_with_the_needed_ones_are_not_fetched(tmp_path, monkeypatch):
    folder = write_lerobot(tmp_path / "robot", "v2.1", lengths=[2] * 23, camera=None)
    with serving(folder, monkeypatch, tmp_path) as hub:
        rows = load_dataset("someone/tests", episodes=[1, 2, 11, 12, 20, 22])[:]
    assert rows["episode"].unique().tolist() == [1, 2, 11, 12, 20, 22]
    assert fetched(hub, "data") == 6


@pytest.mark.parametrize("version", ["v3.0"])
def test_an_id_of_another_kind_of_dataset_is_refused(hub):
    del hub.files["meta/info.json"]
    with pytest.raises(FileNotFoundError, match="only LeRobot's are read by id"):
        load_dataset("someone/tests")


@pytest.mark.parametrize("version", ["v3.0"])
def test_a_file_with_an_escape_in_its_name_is_not_fetched(hub):
    hub.files["meta/info.json"] = hub.files["meta/info.json"].replace(b'"data/', b'"\\u001b[2J/')
    with pytest.raises(ValueError, match=r"names the file '\\x1b"):
        load_dataset("someone/tests")


@pytest.mark.parametrize("version", ["v3.0"])
@pytest.mark.parametrize("path", ["data/typo", "elsewhere/typo.hdf5"])
def test_a_mistyped_path_asks_no_server(hub, tmp_path, path):
    (tmp_path / "data").mkdir()
    with pytest.raises(FileNotFoundError, match="does not exist"):
        load_dataset(path)
    assert not hub.asked


@pytest.mark.filterwarnings("ignore:.*The file")
@pytest.mark.parametrize(
    ("keys", "moved"),
    [
        ({"observation": "observation.state"}, "observation.images.top"),
        ({"observation": "observation.images"}, "observation.state"),
        ({"action": "observation.state"}, "action"),
        ({"done": "next.success"}, "next.done"),
        ({"reward": "next.success"}, "next.reward"),
    ],
)
def test_an_array_whose_role_goes_to_another_is_kept_under_info(tmp_path, keys, moved):
    def outcomes(number, length):
        step = np.arange(length)
        return {"next.reward": 1.0 * step, "next.done": step > 5, "next.success": step > 9}

    folder, key = write_lerobot(tmp_path / "robot", more=outcomes), tuple(moved.split("."))
    usual = load_dataset(folder)[:]
    expected = usual["info", "done"] if moved == "next.done" else usual[key]
    assert load_dataset(folder, keys=keys)[:]["info", *key].flatten().equal(expected.flatten())
    with pytest.raises(ValueError, match="name of an array"):
        load_dataset(folder, keys=dict.fromkeys(keys))


def test_a_feature_that_the_files_lack_is_named_and_can_be_left_out(tmp_path):
    folder = write_lerobot(tmp_path / "robot", camera=None)
    features = json.loads((folder / "meta/info.json").read_text())["features"]
    robots.edit_info(folder, features=features | {"effort": {"dtype": "float32", "shape": [2]}})
    with pytest.raises(ValueError, match=r"file-000.parquet.*'effort'.*fields=.*episode 0"):
        load_dataset(folder)
    assert len(load_dataset(folder, fields=["observation", "action"])) == sum(LENGTHS)
