"""hdf5 demos, an episode a file, and the layouts of other libraries."""

import h5py
import numpy as np
import pytest

from rbpipe import load_dataset
from tests.datasets.robots import LENGTHS, all_states, screens, states

pytestmark = pytest.mark.filterwarnings("ignore:.*(The file|Left out)")


def write_hdf5(path, arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def write_demos(path, numbers=(0, 2, 10), more=lambda length: {}, **others):
    arrays = {}
    for number, length in zip(numbers, LENGTHS, strict=False):
        own = {"actions": -states(number, length), "obs/joints": states(number, length)}
        arrays |= {f"data/demo_{number}/{name}": v for name, v in (own | more(length)).items()}
    return write_hdf5(path, arrays | others)


def lengths(dataset):
    return tuple(map(len, dataset.episodes()))


def names(rows):
    return {".".join(np.atleast_1d(key)) for key in rows.keys(True, True)} - {"index", "row_id"}


def test_demos_come_in_natural_order_and_without_rewards_have_no_next_observation(tmp_path):
    def isaac(length):
        return {"states/robot/pose": np.ones((length, 7)), "initial_state/pose": np.ones((1, 7))}

    with pytest.warns(UserWarning, match="one entry a step: 'initial_state/pose'"):
        dataset = load_dataset(write_demos(tmp_path / "demos.hdf5", more=isaac))
    rows = dataset[:]
    assert names(rows) == {
        *("observation.joints", "action", "episode", "next.done", "info.states.robot.pose")
    }
    assert rows["episode"].tolist() == rows["observation", "joints"][:, 0].tolist()
    assert rows["episode"].unique_consecutive().tolist() == [0, 2, 10]
    assert lengths(dataset) == LENGTHS


@pytest.mark.parametrize("stated", [False, True])
def test_a_demo_is_one_episode_however_early_its_dones_are_set(tmp_path, stated):
    def robomimic(length):
        solved = (np.arange(length) >= length - 3).astype(np.uint8)
        return {"rewards": solved, "dones": solved} | (
            {"next_obs/joints": states(7, length)} if stated else {}
        )

    dataset = load_dataset(write_demos(tmp_path / "demos.hdf5", more=robomimic))
    rows = dataset[:20]
    assert lengths(dataset) == LENGTHS
    assert (
        rows["info", "dones"].tolist()
        == rows["next", "reward"][:, 0].tolist()
        == [0] * 17 + [1] * 3
    )
    following = states(7, 20) if stated else states(0, 20)[[*range(1, 20), 19]]
    assert rows["next", "observation", "joints"].tolist() == following.tolist()


def test_a_mask_is_a_split(tmp_path):
    masks = {"mask/train": [b"demo_10", b"demo_0"], "mask/valid": [b"demo_2", b"demo_5"]}
    path = write_demos(tmp_path / "demos.hdf5", **masks)
    assert lengths(load_dataset(path, split="train")) == (20, 30)
    assert lengths(load_dataset(path, split="train", episodes=[10])) == (30,)
    with pytest.raises(ValueError, match=r"no group data/demo_5.*episode 5.*episodes="):
        load_dataset(path, split="valid")
    with pytest.raises(ValueError, match=r"no split 'val'.*'train', 'valid'"):
        load_dataset(path, split="val")


def test_a_folder_of_files_with_demos_numbers_them_through(tmp_path):
    for task in ("b", "a"):
        write_demos(tmp_path / "libero" / f"{task}_demo.hdf5", numbers=(0, 1))
    assert load_dataset(tmp_path / "libero")[:]["episode"].unique().tolist() == [0, 1, 2, 3]
    assert lengths(load_dataset(tmp_path / "libero", episodes=[3, 0])) == (20, 12)
    with pytest.raises(ValueError, match="no episode 4"):
        load_dataset(tmp_path / "libero", episodes=[4])


def test_a_demo_whose_lengths_disagree_is_named(tmp_path):
    path = write_demos(tmp_path / "demos.hdf5", more=lambda length: {"obs/grip": np.ones(20)})
    with pytest.raises(ValueError, match=r"demos\.hdf5: episode 2: .*\[12, 2\].*episodes="):
        load_dataset(path)
    assert len(load_dataset(path, episodes=[0])) == 20
    with h5py.File(path, "a") as file:
        file["data/demo_0"].attrs["num_samples"] = 25
    with pytest.raises(ValueError, match="demo_0 says that it has 25 steps"):
        load_dataset(path, episodes=[0])


@pytest.mark.parametrize("options", [{}, {"episodes": [0], "dtypes": {"nothing": "int8"}}])
def test_a_refused_file_can_be_mended_while_its_error_is_held(tmp_path, options):
    path = write_demos(tmp_path / "demos.hdf5", more=lambda length: {"obs/grip": np.ones(20)})
    with pytest.raises(ValueError) as held:
        load_dataset(path, **options)
    with h5py.File(path, "a"):
        assert held.traceback


@pytest.mark.parametrize("kind", ["link", "storage", "virtual"])
def test_an_hdf5_file_does_not_lead_outside_its_folder(tmp_path, kind):
    outside = write_demos(tmp_path / "outside.hdf5")
    with h5py.File(path := write_demos(tmp_path / "in" / "demos.hdf5"), "a") as file:
        if kind == "link":
            file["data/demo_3"] = h5py.ExternalLink(outside, "data/demo_0")
        elif kind == "storage":
            file.create_dataset("data/demo_0/obs/x", (20,), "u1", external=[(outside, 0, 20)])
        else:
            layout = h5py.VirtualLayout((20, 2), "f4")
            layout[:] = h5py.VirtualSource("../outside.hdf5", "data/demo_0/actions", (20, 2))
            file.create_virtual_dataset("data/demo_0/obs/x", layout)
    with pytest.raises(ValueError, match=r"links are not followed|outside that folder"):
        load_dataset(path)


@pytest.fixture
def aloha(tmp_path):
    for place, number in enumerate((1, 2, 10)):
        own = states(place, LENGTHS[place])
        arrays = {"action": -own, "observations/qpos": own}
        arrays["observations/images/top"] = screens(place, LENGTHS[place])
        write_hdf5(tmp_path / "aloha [sim]" / f"episode_{number}.hdf5", arrays)
    (tmp_path / "aloha [sim]" / "._episode_1.hdf5").write_bytes(b"left by macOS")
    (tmp_path / "aloha [sim]" / "episode_1_video.mp4").touch()
    return tmp_path / "aloha [sim]"


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_folder_a_glob_and_a_list_give_the_same_episodes(aloha, tmp_path):
    as_list = [aloha / f"episode_{number}.hdf5" for number in (10, 1, 2)]
    for source in (aloha, f"{tmp_path}/**/episode_*.hdf5", as_list):
        rows = load_dataset(source)[:]
        assert rows["observation", "qpos"].tolist() == all_states().tolist()
        assert rows["episode"].unique_consecutive().tolist() == [1, 2, 10]
        assert rows["next", "done"].sum() == 3
    assert np.array_equal(rows["observation", "images", "top"][20:32], screens(1, 12))
    assert lengths(load_dataset(aloha, episodes=[10])) == (30,)


def test_a_new_file_is_seen_and_replaces_the_import(aloha, cache_entries):
    load_dataset(aloha)
    (aloha / "episode_11.hdf5").write_bytes((aloha / "episode_2.hdf5").read_bytes())
    assert lengths(load_dataset(aloha)) == (*LENGTHS, 12)
    assert len(cache_entries()) == 1


@pytest.mark.parametrize("number", [1, 10])
def test_a_cut_off_file_is_named_and_can_be_left_out(aloha, cut_off, number):
    cut_off(aloha / f"episode_{number}.hdf5")
    with pytest.raises(ValueError, match=rf"episode_{number}\.hdf5.*episode {number}.*episodes="):
        load_dataset(aloha)
    assert len(load_dataset(aloha, episodes=[2])) == 12


def test_a_list_or_glob_that_names_nothing_is_refused(aloha):
    for source in ([], str(aloha.parent / "*.npz"), [aloha / "typo.npz"]):
        with pytest.raises(FileNotFoundError):
            load_dataset(source)
    with pytest.raises(ValueError, match="once each"):
        load_dataset([aloha / "episode_1.hdf5"] * 2)


def transitions(rows):
    following = rows["next"]
    columns = rows["observation"], rows["action"], following["reward"], following["observation"]
    return [tuple(row) for row in np.column_stack(columns).tolist()]


RAW = {"observation": [0.0, 1.0, 2.0], "action": [0.0, 1.0, 2.0], "reward": [0.0, 10.0, 20.0]}
TIME_STEPS = {
    "exorl": ({"discount": [[1.0], [1.0], [1.0]]}, "truncated"),
    "old dreamer": ({"discount": [1.0, 1.0, 0.0]}, "terminated"),
    "dreamer": (
        {"is_first": [1, 0, 0], "is_last": [0, 0, 1], "is_terminal": [0, 0, 1]},
        "terminated",
    ),
    "v-d4rl": ({"step_type": [0.0, 1.0, 2.0], "discount": [1.0, 1.0, 1.0]}, "truncated"),
}


@pytest.mark.parametrize("layout", TIME_STEPS)
@pytest.mark.parametrize("files", [1, 2])
def test_rows_that_hold_the_previous_action_are_aligned_or_warned_of(tmp_path, layout, files):
    (hints, cause), folder = TIME_STEPS[layout], tmp_path / "episodes"
    folder.mkdir()
    for number in range(files):
        np.savez(folder / f"20220101T000000_{number + 5}_2.npz", **RAW, **hints)
    source = folder if files > 1 else next(folder.iterdir())
    rows = load_dataset(source, alignment="previous_action")[:]
    assert transitions(rows) == [(0, 1, 10, 1), (1, 2, 20, 2)] * files
    assert rows["next", cause].equal(rows["next", "done"])
    assert rows["next", "done"].flatten().tolist() == [False, True] * files
    assert files == 1 or rows["episode"].tolist() == [5, 5, 6, 6]
    with pytest.warns(UserWarning, match="alignment='previous_action'"):
        assert lengths(load_dataset(source)) == (3,) * files


def twice(arrays):
    return {name: values * 2 for name, values in arrays.items()}


@pytest.mark.filterwarnings("ignore:.*alignment=")
def test_joined_time_steps_mark_their_ends(make_table):
    path = make_table(**twice(RAW | TIME_STEPS["v-d4rl"][0]))
    assert lengths(load_dataset(path)) == (3, 3)
    rows = load_dataset(path, alignment="previous_action")[:]
    assert transitions(rows) == [(0, 1, 10, 1), (1, 2, 20, 2)] * 2
    assert rows["next", "truncated"].flatten().tolist() == [False, True] * 2


def test_a_time_limit_divides_joined_time_steps_that_mark_no_ends(make_table):
    path = make_table(**twice(RAW))
    with pytest.warns(UserWarning, match="counts as truncated"):
        rows = load_dataset(path, alignment="previous_action", max_episode_steps=2)[:]
    assert transitions(rows) == [(0, 1, 10, 1), (1, 2, 20, 2)] * 2
    assert rows["next", "truncated"].flatten().tolist() == [False, True] * 2


def test_dreamers_arrays_are_its_observation(tmp_path):
    arrays = RAW | TIME_STEPS["dreamer"][0] | {"image": screens(0, 3)}
    np.savez(
        tmp_path / "20220101T0-a1b2-3.npz",
        **{k: v for k, v in arrays.items() if k != "observation"},
    )
    for source in (tmp_path, next(tmp_path.glob("*.npz"))):
        rows = load_dataset(source, alignment="previous_action", cache_dir=tmp_path / "cache")[:]
        assert np.array_equal(rows["next", "observation", "image"], screens(0, 3)[1:])


@pytest.mark.filterwarnings("ignore:.*No rewards")
def test_ogbench_gives_its_makers_transitions_by_the_option_that_the_warning_names(make_table):
    seen = np.float32([0, 1, 2, 3, 10, 11, 12, 13])
    path = make_table(observations=seen, actions=-seen, terminals=seen % 10 == 3, qpos=2 * seen)
    with pytest.warns(UserWarning, match="alignment='final_observation'"):
        load_dataset(path)
    rows = load_dataset(path, alignment="final_observation")[:]
    assert rows["observation"].tolist() == (-rows["action"]).tolist() == [0, 1, 2, 10, 11, 12]
    assert rows["next", "observation"].tolist() == [1, 2, 3, 11, 12, 13]
    assert rows["next", "truncated"].flatten().tolist() == [False, False, True] * 2
    assert not rows["next", "terminated"].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alignment": "previous"}, "'previous_action' or 'final_observation'"),
        ({"alignment": "previous_action"}, "holds next observations already"),
        ({"alignment": "previous_action", "drop_unobserved": True}, "Leave out drop_unobserved"),
        ({"split": "train"}, "defines no splits"),
    ],
)
def test_an_option_that_does_not_fit_the_file_is_refused(episodes_file, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        load_dataset(episodes_file, **options)


def flags(dataset):
    return [dataset[:]["next", name].flatten().tolist() for name in ("terminated", "truncated")]


def test_d3rlpys_first_layout_ends_at_its_episode_terminals(make_table):
    steps = {"observations": np.arange(4.0), "actions": np.zeros(4), "rewards": np.ones(4)}
    dataset = load_dataset(
        make_table(**steps, terminals=[0, 0, 0, 1], episode_terminals=[0, 1, 0, 1])
    )
    assert flags(dataset) == [[0, 0, 0, 1], [0, 1, 0, 0]]


def test_d3rlpys_second_layout_has_arrays_for_each_episode(tmp_path):
    arrays = {"num_episodes": 11, "version": "2.1", "columns": [b"observations", b"actions"]}
    for n in range(11):
        arrays |= {f"observations_{n}_0": states(n, 2), f"observations_{n}_1": np.ones(2)}
        arrays |= {f"actions_{n}": [0, 1], f"rewards_{n}": [[1], [2]], f"terminated_{n}": n == 10}
    dataset = load_dataset(write_hdf5(tmp_path / "d3rlpy.h5", arrays), episodes=[2, 10])
    assert dataset[:]["observation", "0"].tolist() == [[2, 0], [2, 1], [10, 0], [10, 1]]
    assert flags(dataset) == [[0, 0, 0, 1], [0, 1, 0, 0]]


def test_imitations_episodes_each_have_one_more_observation(tmp_path):
    arrays = {"obs": [0, 1, 2, 10, 11], "acts": [5, 6, 7], "rews": [1.0, 2.0, 3.0], "indices": [2]}
    np.savez_compressed(
        path := tmp_path / "rollouts.npz", **arrays, terminal=[True, False], infos=[{}] * 3
    )
    dataset = load_dataset(path)
    assert transitions(dataset[:]) == [(0, 5, 1, 1), (1, 6, 2, 2), (10, 7, 3, 11)]
    assert flags(dataset) == [[0, 0, 0], [0, 0, 1]]
    np.savez(path, **arrays | {"indices": [1, 2]})
    with pytest.raises(ValueError, match="does not fit"):
        load_dataset(path)


@pytest.mark.parametrize(
    ("limit", "expected"), [(2, [[0, 0, 1], [0, 1, 0]]), (9, [[0, 1, 1], [0, 0, 0]])]
)
def test_imitations_terminal_may_be_a_time_out(tmp_path, limit, expected):
    arrays = {"obs": [0, 1, 2, 10, 11], "acts": [5, 6, 7], "rews": [1.0, 2.0, 3.0], "indices": [2]}
    np.savez(path := tmp_path / "rollouts.npz", **arrays, terminal=[True, True])
    with pytest.warns(UserWarning, match="does not tell termination from time-out"):
        assert not np.any(flags(load_dataset(path)))
    with pytest.warns(UserWarning, match="counts as truncated"):
        assert flags(load_dataset(path, max_episode_steps=limit)) == expected


@pytest.mark.filterwarnings("ignore:.*counts as truncated")
@pytest.mark.parametrize("alignment", ["previous_action", "final_observation"])
@pytest.mark.parametrize("mark", ["is_last", "is_first", None])
def test_a_time_limit_drops_an_aligned_row_only_where_a_reset_may_follow(tmp_path, alignment, mark):
    step = np.arange(12)
    arrays = {"observation": step, "action": step, "reward": step}
    arrays |= {mark: step % 6 == (5 if mark == "is_last" else 0)} if mark else {}
    np.savez(path := tmp_path / "steps.npz", **arrays)
    for source in (path, [path]):
        dataset = load_dataset(source, alignment=alignment, max_episode_steps=2)
        dropped = step % (6 if mark else 3) == (5 if mark else 2)
        assert dataset[:]["observation"].tolist() == step[~dropped].tolist()
        assert dataset[:]["next", "observation"].tolist() == (step[~dropped] + 1).tolist()
        assert lengths(dataset) == ((2, 2, 1) * 2 if mark else (2,) * 4)
        assert flags(dataset)[0] == ([0, 0, 0, 0, 1] * 2 if mark else [0] * 8)


@pytest.mark.parametrize("alignment", ["previous_action", "final_observation"])
@pytest.mark.parametrize("name", ["terminals", "dones", "is_terminal"])
def test_the_sources_own_flags_move_with_the_alignment(tmp_path, alignment, name):
    arrays = {"observation": [0, 1, 2], "action": [0, 1, 2], "reward": [0, 0, 1], name: [0, 0, 1]}
    np.savez(path := tmp_path / "episode_0.npz", **arrays)
    for source, ignored in ((path, True), ([path], True), ([path], False)):
        rows = load_dataset(source, alignment=alignment, ignore_terminals=ignored)[:]
        assert rows["info", name].tolist() == [0, 1]


def test_flags_that_cut_a_file_into_single_steps_bring_a_warning(tmp_path):
    arrays = {"obs": np.arange(6), "action": np.arange(6), "done": np.arange(6) >= 3}
    folder = write_hdf5(tmp_path / "arm" / "episode_0.hdf5", arrays).parent
    with pytest.warns(UserWarning, match="2 rows .* ignore_terminals=True"):
        assert lengths(load_dataset(folder)) == (4, 1, 1)
    assert lengths(load_dataset(folder, ignore_terminals=True)) == (6,)


def test_an_import_that_starts_over_to_widen_a_column_counts_each_row_once(tmp_path):
    paths = [tmp_path / f"episode_{number}.npz" for number in range(2)]
    for path, dtype in zip(paths, (np.float32, np.float64), strict=True):
        np.savez(path, obs=np.arange(3, dtype=dtype), action=np.arange(3), reward=np.ones(3))
    with pytest.warns(UserWarning, match=": 2 rows that neither terminated"):
        assert lengths(load_dataset(paths, drop_unobserved=True)) == (2, 2)


def test_rows_dropped_from_demos_without_rewards_are_counted_in_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="3 rows that neither terminated"):
        dataset = load_dataset(write_demos(tmp_path / "demos.hdf5"), drop_unobserved=True)
    assert len(dataset) == sum(LENGTHS) - 3


def test_an_empty_split_is_called_that(tmp_path):
    path = write_demos(tmp_path / "demos.hdf5", **{"mask/valid": np.array([], "S6")})
    for source in (path, [path]):
        with pytest.raises(ValueError, match=r"split 'valid' of .* is empty"):
            load_dataset(source, split="valid")


def test_a_folder_of_episodes_may_have_a_metadata_file_of_its_own(tmp_path):
    folder = write_hdf5(tmp_path / "arm" / "trial_0.h5", {"obs": [0, 1], "action": [0, 1]}).parent
    (folder / "metadata.json").write_text("{}")
    assert lengths(load_dataset(folder)) == (2,)
