import sys

import h5py
import numpy as np
import pytest
import torch

from rbpipe import NStep, load_dataset
from rbpipe.datasets.readers import common

pytestmark = pytest.mark.filterwarnings("ignore:.*table")
one_format = pytest.mark.parametrize("make_table", ["npz"], indirect=True)

# Episodes of 2, 3 and 2 steps.
OBSERVATIONS = np.float32([10, 11, 20, 21, 22, 30, 31])[:, None]
STEPS = {"observations": OBSERVATIONS, "actions": np.arange(7), "rewards": np.arange(7) / 10}


def marks(*rows):
    return np.isin(np.arange(7), rows)


def marked(buffer, flag):
    values = buffer[:]["next", flag]
    assert values.dtype == torch.bool and values.shape == (len(buffer), 1)
    return values[:, 0].nonzero()[:, 0].tolist()


def notes_of(path, **options):
    with pytest.warns(UserWarning) as caught:
        load_dataset(path, **options)
    return " ".join(str(warning.message) for warning in caught)


@pytest.mark.filterwarnings("error")
def test_a_complete_file_comes_back_exactly_and_without_a_note(make_table):
    position = np.arange(14.0).reshape(7, 2)
    extras = {"infos/qpos": position, "label": np.array([text.encode() for text in "abcdefé"])}
    path = make_table(
        **STEPS | extras | {"rewards": STEPS["rewards"][:, None]},
        next_observations=OBSERVATIONS + 1,
        terminals=marks(1)[:, None].astype(np.float32),
        timeouts=marks(4),
    )
    for _ in range(2):
        buffer = load_dataset(path)
        rows = buffer[:]
        assert rows["observation"].tolist() == OBSERVATIONS.tolist()
        assert rows["next", "observation"].tolist() == (OBSERVATIONS + 1).tolist()
        assert rows["action"].tolist() == list(range(7))
        assert rows["next", "reward"].tolist() == STEPS["rewards"][:, None].tolist()
        assert rows["info", "qpos"].tolist() == position.tolist()
        assert list(rows["info", "label"]) == list("abcdefé")
        assert set(rows["next"].keys()) == {
            "observation",
            "reward",
            "terminated",
            "truncated",
            "done",
        }
        assert [len(slots) for slots in buffer.episodes()] == [2, 3, 2]


@one_format
@pytest.mark.parametrize(
    ("flags", "options", "terminated", "truncated", "done"),
    [
        ({"terminals": marks(1), "timeouts": marks(4)}, {}, [1], [4], [1, 4]),
        ({"terminals": marks(1, 4), "timeouts": marks(4)}, {}, [1, 4], [4], [1, 4]),
        ({"dones": marks(1, 4), "timeouts": marks(4)}, {}, [1], [4], [1, 4]),
        ({"dones": marks(1, 4), "terminals": marks(1)}, {}, [1], [4], [1, 4]),
        ({"timeouts": marks(1, 4)}, {}, [], [1, 4], [1, 4]),
        ({"terminals": marks(1)}, {}, [1], [], [1]),
        ({"terminals": marks(1)}, {"max_episode_steps": 3}, [1], [4], [1, 4]),
        ({"terminals": marks(1, 4)}, {"max_episode_steps": 3}, [1, 4], [], [1, 4]),
        ({"dones": marks(1, 4)}, {}, [], [], [1, 4]),
        ({"dones": marks(1, 4)}, {"keys": {"terminated": "dones"}}, [1, 4], [], [1, 4]),
        ({"dones": marks(1, 4, 6)}, {"max_episode_steps": 3}, [1, 6], [4], [1, 4, 6]),
        ({"episode_starts": marks(0, 2, 5)}, {}, [], [], [1, 4, 6]),
        ({"episode_starts": marks(0, 2, 5)}, {"max_episode_steps": 3}, [1], [4], [1, 4, 6]),
        ({}, {"max_episode_steps": 3}, [], [2, 5], [2, 5]),
        ({}, {}, [], [], []),
    ],
)
def test_flags_say_what_the_file_settles_and_no_more(
    make_table, flags, options, terminated, truncated, done
):
    buffer = load_dataset(make_table(**STEPS, **flags), **options)
    found = [marked(buffer, flag) for flag in ("terminated", "truncated", "done")]
    assert found == [terminated, truncated, done]


@pytest.mark.parametrize("rows_at_once", [1, 2, 3, 100])
def test_missing_next_observations_never_come_from_another_episode(
    make_table, monkeypatch, rows_at_once
):
    monkeypatch.setattr(common, "RUN_BYTES", 22 * rows_at_once)
    path = make_table(**STEPS, terminals=marks(1), timeouts=marks(4))
    buffer = load_dataset(path)
    assert buffer[:]["observation"].tolist() == OBSERVATIONS.tolist()
    assert buffer[:]["next", "observation"][:, 0].tolist() == [11, 11, 21, 22, 22, 31, 31]
    assert marked(buffer, "observed") == [0, 2, 3, 5]

    buffer = load_dataset(path, drop_unobserved=True)
    assert buffer[:]["observation"][:, 0].tolist() == [10, 11, 20, 21, 30]
    assert buffer[:]["next", "observation"][:, 0].tolist() == [11, 11, 21, 22, 31]
    assert marked(buffer, "terminated") == [1] and marked(buffer, "truncated") == [3, 4]


@one_format
def test_n_step_rows_tell_whether_their_last_observation_is_real(make_table):
    path = make_table(**STEPS, terminals=marks(1), timeouts=marks(4))
    batch = next(iter(load_dataset(path, views=[NStep(2, 0.5)], batch_size=7)))
    assert batch["index"][batch["next", "observed"][:, 0]].tolist() == [2]


@one_format
def test_what_was_derived_is_said_on_import_and_from_the_cache(make_table):
    path = make_table(**STEPS, episode_starts=marks(0, 2, 5), episode_returns=np.zeros(3))
    on_import = notes_of(path)
    assert "no next observations" in on_import
    assert "does not tell termination from time-out" in on_import
    assert "'episode_returns'" in on_import
    assert notes_of(path) == on_import


@one_format
def test_a_file_of_observations_and_actions_gets_nothing_made_up(make_table):
    path = make_table(obs=OBSERVATIONS, actions=np.arange(7))
    assert set(load_dataset(path)[:]["next"].keys()) == {"terminated", "truncated", "done"}
    assert "No rewards" in notes_of(path) and "marks no episode ends" in notes_of(path)


def test_keys_name_unusual_arrays_and_groups(make_table):
    arrays = {"sensors/left": OBSERVATIONS, "sensors/right": -OBSERVATIONS, "u": np.arange(7)}
    path = make_table(**arrays, last=marks(1, 4, 6))
    with pytest.raises(ValueError, match=r"no observation .*'sensors/left'.*keys="):
        load_dataset(path)
    rows = load_dataset(path, keys={"observation": "sensors", "action": "u", "done": "last"})[:]
    assert rows["observation", "left"].tolist() == OBSERVATIONS.tolist()
    assert rows["next", "observation", "right"][0].item() == -11


@one_format
def test_column_major_big_endian_and_text_arrays_keep_their_values(make_table, monkeypatch):
    monkeypatch.setattr(common, "RUN_BYTES", 100)
    grid = np.arange(42, dtype=">f4").reshape(7, 2, 3)
    words = np.array(["go", "stop", "左", "a", "b", "c", ""])
    rows = load_dataset(make_table(obs=np.asfortranarray(grid), actions=words, dones=marks(6)))[:]
    assert rows["observation"].tolist() == grid.tolist()
    assert list(rows["action"]) == words.tolist()


def test_d4rl_metadata_is_not_mistaken_for_steps(tmp_path):
    with h5py.File(path := tmp_path / "table.h5", "w") as file:
        file.update(STEPS | {"metadata/policy/bias": np.zeros(7), "metadata/algorithm": "SAC"})
    assert "info" not in load_dataset(path)[:]


@pytest.mark.parametrize(
    ("arrays", "options", "fault"),
    [
        ({"actions": np.arange(6)}, {}, r"'actions' has shape \[6\]"),
        ({"rewards": np.float32(1)}, {}, r"'rewards' has shape \[\]"),
        ({"terminals": np.arange(7)}, {}, "'terminals' .* one 0 or 1"),
        ({"terminals": np.zeros((7, 0))}, {}, "'terminals' .* one 0 or 1"),
        ({"terminals": np.zeros((7, 2)), "dones": np.zeros((7, 3))}, {}, "numbers of agents"),
        ({"next_obs": np.zeros((7, 2))}, {}, "next observations"),
        ({}, {"drop_unobserved": True}, "would drop every row"),
        ({}, {"keys": {"reward": "r"}}, "no reward under 'r'"),
        ({}, {"dtypes": {"next.reward": "int64"}}, "rows 0 to 6.*reward"),
        ({name: values[:0] for name, values in STEPS.items()}, {}, "holds no steps"),
    ],
)
def test_a_bad_table_is_named_and_leaves_no_cache(
    make_table, cache_entries, arrays, options, fault
):
    with pytest.raises(ValueError, match=rf"table\..*{fault}"):
        load_dataset(make_table(**STEPS | arrays), **options)
    assert cache_entries() == []


@one_format
def test_an_unknown_role_lists_the_known_ones(make_table):
    with pytest.raises(ValueError, match=r"'states' is no role.*observation, action"):
        load_dataset(make_table(**STEPS), keys={"states": "observation"})


def test_a_cut_off_table_is_named(make_table, cut_off, cache_entries):
    cut_off(path := make_table(**STEPS))
    with pytest.raises(ValueError, match=r"table\..*cut off"):
        load_dataset(path)
    assert cache_entries() == []


@one_format
def test_a_flipped_byte_deep_in_an_archive_is_found(make_table, cache_entries):
    path = make_table(obs=np.zeros((5000, 8)), actions=np.zeros(5000), dones=np.ones(5000))
    data = bytearray(path.read_bytes())
    data[100_000] ^= 1
    path.write_bytes(data)
    with pytest.raises(ValueError, match=r"table\.npz.*'obs'.*CRC"):
        load_dataset(path)
    assert cache_entries() == []


@one_format
@pytest.mark.parametrize(
    ("landmark", "offset", "bit"),
    [
        pytest.param(b"\x93NUMPY", 8, 1 << 2, id="the header's length"),
        pytest.param(b"(5000, 3)", 7, 1, id="a row's shape"),
        pytest.param(b"(5000, 5)", 1, 1, id="the length of an unused array"),
        pytest.param(b"extra.npy", 8, 1, id="an array's suffix"),
        pytest.param(b"actions.npy", -13, 1, id="the length of a comment"),
    ],
)
def test_a_flipped_bit_in_an_archives_headers_is_found(make_table, landmark, offset, bit):
    wide = {"extra": np.ones((5000, 5)), "last": np.ones((5000, 7))}
    path = make_table(obs=np.ones((5000, 3)), actions=np.ones(5000), **wide)
    data = bytearray(path.read_bytes())
    data[data.rindex(landmark) + offset] ^= bit
    path.write_bytes(data)
    with pytest.raises(ValueError, match=r"table\.npz: cannot read .* damaged"):
        load_dataset(path)


@pytest.fixture
def pickles(tmp_path):
    """An array of objects. The test fails if one is unpickled."""

    class Witness:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    yield np.array([Witness()] * 7)
    assert not (tmp_path / "unpickled").exists()


@one_format
def test_an_unused_pickled_array_is_left_out_unopened(make_table, pickles):
    path = make_table(**STEPS, infos=pickles, height=np.arange(7))
    assert "pickled Python objects, which can run any code when loaded: 'infos'" in notes_of(path)
    rows = load_dataset(path)[:]
    assert list(rows["info"].keys()) == ["height"]
    assert rows["observation"].tolist() == OBSERVATIONS.tolist()


@one_format
@pytest.mark.parametrize(
    ("name", "keys"), [("terminals", {}), ("next_obs/x", {}), ("u", {"action": "u"})]
)
def test_a_needed_pickled_array_is_refused_unopened(make_table, pickles, cache_entries, name, keys):
    with pytest.raises(ValueError, match=rf"table\.npz: '{name}' holds pickled"):
        load_dataset(make_table(**STEPS, **{name: pickles}), keys=keys)
    assert cache_entries() == []


@pytest.mark.parametrize("make_table", ["hdf5"], indirect=True)
def test_missing_h5py_is_named_and_not_taken_for_damage(make_table, monkeypatch):
    path = make_table(**STEPS)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match="h5py"):
        load_dataset(path)


def numbered(pattern, values):
    return {pattern.format(number): values for number in range(200)}


def test_a_file_of_many_arrays_with_no_role_is_refused_in_a_few_lines(make_table):
    path = make_table(**numbered("runs/take_{}/actions", np.zeros(3)))
    with pytest.raises(ValueError, match=r"'runs/take_0/actions', .* and 19\d more\.") as caught:
        load_dataset(path)
    assert len(str(caught.value).removeprefix(str(path))) < 500


@one_format
def test_many_arrays_that_are_left_out_or_do_not_match_take_a_few_lines(make_table):
    path = make_table(**STEPS, **numbered("weights/{}", np.zeros(3)), **{"a" * 5000: 0})
    assert "aaa... and 200 more" in notes_of(path)
    assert "a" * 300 not in notes_of(path)

    groups = numbered("obs/{}", np.zeros(7)) | numbered("next_obs/{}", np.zeros((7, 2)))
    with pytest.raises(ValueError, match=r"'observation/0' is \[7\] and then \[7, 2\].* 194 more"):
        load_dataset(make_table(actions=np.zeros(7), **groups))


def test_a_file_that_claims_trillions_of_rows_is_refused(tmp_path):
    with h5py.File(path := tmp_path / "huge.h5", "w") as file:
        for name in ("observations", "actions", "terminals"):
            file.create_dataset(name, (10**13,), "f4", chunks=(1000,))
    with pytest.raises(ValueError, match="at most 4,294,967,296"):
        load_dataset(path)
