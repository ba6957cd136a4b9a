import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import zarr
from PIL import Image

from rbpipe import LazyTensorStorage, ReplayBuffer, load_dataset
from rbpipe.cli import main

# It clears the screen, sets the title, begins two lines of its own and turns the text round.
ESCAPES = "\x1b[2J\x9b2J\x1b]0;owned\x07\rfake\nfake\u202e"
SPELLED = r"\x1b[2J\x9b2J\x1b]0;owned\x07\rfake\nfake\u202e"


@pytest.fixture
def inspect(capsys):
    def inspect(*arguments):
        main(["inspect", *map(str, arguments)])
        return capsys.readouterr().out

    return inspect


def test_json_has_fields_lengths_and_returns(inspect, episodes_file):
    report = json.loads(inspect(episodes_file, "--json"))
    assert (report["format"], report["episodes"], report["rows"]) == ("npz", 20, 230)
    lengths = np.arange(2, 22)
    assert report["lengths"] == {"mean": 11.5, "std": lengths.std(), "min": 2, "max": 21}
    assert report["returns"] == {"mean": 5.75, "std": lengths.std() / 2, "min": 1, "max": 10.5}
    observation = {"key": ["observation"], "dtype": "float32", "shape": [2], "bytes": 1840}
    assert observation in report["fields"]
    assert report["bytes"] == 230 * (8 + 8 + 8 + 4 + 3) and report["notes"] == []


def test_returns_count_every_step_of_a_file_without_next_observations(inspect, tmp_path):
    starts = np.array([1, 0, 0, 1, 0, 0, 0, 1], bool)
    arrays = {"obs": np.zeros((8, 4)), "u": np.zeros(8), "rewards": np.ones(8)}
    np.savez(tmp_path / "expert.npz", **arrays, episode_starts=starts)
    for _ in range(2):
        text = inspect(tmp_path / "expert.npz", "--key", "action=u")
        assert "3 episodes, 8 rows" in text and "mean return 2.67 " in text
        assert "Note: The file has no next observations" in text


@pytest.mark.parametrize(
    ("flags", "successors", "episodes", "rows"),
    [
        ([], True, 3, 6),
        (["--ignore-jumps"], True, 2, 6),
        (["--ignore-terminals"], True, 2, 6),
        (["--ignore-jumps", "--ignore-terminals"], True, 1, 6),
        (["--max-episode-steps=2"], True, 4, 6),
        (["--drop-unobserved"], False, 2, 5),
    ],
)
def test_flags_change_the_import(inspect, tmp_path, flags, successors, episodes, rows):
    observations = np.array([0, 1, 2, 50, 51, 52])
    arrays = {"obs": observations, "actions": observations, "terminals": observations == 0}
    if successors:
        arrays["next_obs"] = observations + 1
    np.savez(tmp_path / "steps.npz", **arrays)
    inspect(tmp_path / "steps.npz")  # the cache must tell this import from the next
    report = json.loads(inspect(tmp_path / "steps.npz", "--json", *flags))
    assert (report["episodes"], report["rows"]) == (episodes, rows)


def test_a_reward_with_a_dotted_name_gives_returns(inspect, tmp_path):
    buffer = ReplayBuffer(storage=LazyTensorStorage(4))
    buffer.extend({"next.reward": np.float32([1, 2, 4]), "episode": np.array([0, 0, 1])})
    buffer.dumps(tmp_path / "saved")
    assert "mean return 3.50 (std 0.5, min 3, max 4)" in inspect(tmp_path / "saved")


@pytest.mark.parametrize("data_format", ["hdf5"])
def test_a_minari_id_is_reported_with_its_returns_and_text_fields(inspect, babyai):
    report = json.loads(inspect(babyai.id, "--json"))
    assert report["returns"]["mean"] == pytest.approx(np.mean([sum(e.rewards) for e in babyai]))
    types = {tuple(field["key"]): field["dtype"] for field in report["fields"]}
    assert types["observation", "mission"] == "str"


def test_rows_without_rewards_have_no_returns(inspect, tmp_path):
    buffer = ReplayBuffer(storage=LazyTensorStorage(4))
    buffer.extend({"x": np.zeros(3)})
    buffer.dumps(tmp_path / "saved")
    assert json.loads(inspect(tmp_path / "saved", "--json"))["returns"] is None
    assert "mean return" not in inspect(tmp_path / "saved", "--plot", tmp_path / "plot.png")


@pytest.mark.parametrize("rewards", [[1.0, np.nan], [np.inf, np.inf], [0.3, 0.1 + 0.2]])
def test_odd_returns_still_give_json_and_a_plot(inspect, tmp_path, rewards):
    source = tmp_path / r"costs $\nocommand$.npz"
    np.savez(source, obs=[0, 1], actions=[0, 1], rewards=rewards, dones=[1, 1])
    output = inspect(source, "--json", "--plot", tmp_path / "new folder" / "plot.png")
    assert json.loads(output, parse_constant=pytest.fail)["episodes"] == 2
    with Image.open(tmp_path / "new folder" / "plot.png") as picture:
        assert picture.format == "PNG"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["typo.npz"], "typo.npz does not exist"),
        (["no/such-v0", "--no-download"], "no Minari dataset 'no/such-v0'"),
        (["episodes.npz", "--plot", "plot.xyz"], "'xyz' is not supported"),
        (["episodes.npz", "--plot", "memory://plots/a.png"], "--plot must be a local path"),
        (["episodes.npz", "--key", "action"], "observation=states"),
        (["episodes.npz", "--key", "action=u", "--key", "action=actions"], "Keep one"),
        (["no/such-v0", "--no-download", "--ignore-jumps"], "hdf5 and npz files only"),
        (["episodes.npz", "--max-episode-steps", "0"], "at least 1"),
    ],
)
def test_bad_input_is_a_short_message(episodes_file, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(episodes_file.parent)
    with pytest.raises(SystemExit, match="2"):
        main(["inspect", *arguments])
    output = capsys.readouterr()
    assert message in output.err and not output.out


def test_advice_that_names_keywords_comes_with_their_flags(inspect, tmp_path, capsys):
    np.savez(path := tmp_path / "steps.npz", obs=range(6), actions=range(6), rewards=np.ones(6))
    with pytest.raises(SystemExit):
        inspect(path, "--drop-unobserved")
    flags = "keys= is --key ROLE=ARRAY, max_episode_steps= is --max-episode-steps N"
    assert capsys.readouterr().err.endswith(f"\nFor this command, {flags}.\n")
    assert (
        "alignment= is --alignment NAME" in inspect(path, "--max-episode-steps=3").split("\n")[-2]
    )


def is_text(output):
    return all(line.isprintable() and not line.startswith("fake") for line in output.split("\n"))


@pytest.fixture
def with_escapes(tmp_path):
    """They are in the file's name, in a camera's, and in that of an array which is left out."""
    path, steps = tmp_path / f"steps{ESCAPES}.npz", np.zeros(4)
    odd = {f"größe{ESCAPES}": np.zeros((4, 16, 16, 3), np.uint8), f"short{ESCAPES}": steps[:3]}
    np.savez(path, observations=steps, actions=steps, **odd)
    return path


def test_escapes_in_a_file_stay_text_in_the_report(inspect, with_escapes):
    text = inspect(with_escapes)
    assert is_text(text)
    assert all(f"{name}{SPELLED}" in text for name in ("steps", "info.größe", "short"))
    report = inspect(with_escapes, "--json")
    assert is_text(report)
    assert ["info", f"größe{ESCAPES}"] in [field["key"] for field in json.loads(report)["fields"]]


def test_escapes_in_a_file_stay_text_in_the_plot(inspect, with_escapes, tmp_path):
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        inspect(with_escapes, "--plot", tmp_path / "plot.svg")
    titles = list(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
    assert f"info.größe{SPELLED}" in titles
    assert f"{tmp_path}/steps{SPELLED}.npz" in titles


def test_escapes_in_a_file_stay_text_in_errors(inspect, tmp_path, capsys):
    (folder := tmp_path / "episodes").mkdir()
    (folder / f"{ESCAPES}.npz").write_text("damaged")
    with pytest.raises(SystemExit, match="2"):
        inspect(folder)
    error = capsys.readouterr().err
    assert is_text(error) and SPELLED in error


def test_escapes_in_a_file_stay_text_in_the_traceback_of_an_unforeseen_error(
    inspect, episodes_file, monkeypatch, capsys
):
    def fail(*_, **__):
        raise RuntimeError("\x1b[2J")

    monkeypatch.setattr("matplotlib.figure.Figure.savefig", fail)
    with pytest.raises(SystemExit, match="1"):
        inspect(episodes_file, "--plot", episodes_file.with_suffix(".png"))
    error = capsys.readouterr().err
    assert error.startswith("Traceback") and error.endswith("RuntimeError: \\x1b[2J\n")


def test_escapes_in_a_file_stay_text_in_a_librarys_warnings(tmp_path, monkeypatch):
    monkeypatch.setenv("TQDM_DISABLE", "1")  # a bar returns the cursor
    store = zarr.open_group(path := tmp_path / "steps.zarr", mode="w")
    for name, values in {
        "data/obs": [0, 1],
        "data/action": [0, 1],
        "meta/episode_ends": [2],
    }.items():
        store.create_array(name, shape=(len(values),), dtype="int64")[:] = values
    (path / "data" / ESCAPES).touch()  # zarr warns of what it does not know
    command = [Path(sys.executable).with_name("rbpipe"), "inspect", path]
    warned = subprocess.run(command, capture_output=True, check=True).stderr.decode()
    assert is_text(warned) and SPELLED in warned


def test_escapes_in_a_file_stay_text_in_the_warnings_of_load_dataset(with_escapes):
    with pytest.warns(UserWarning) as caught:
        load_dataset(with_escapes)
    assert all(str(warning.message).isprintable() for warning in caught)
    assert any(f"short{SPELLED}" in str(warning.message) for warning in caught)
