"""Minari's own download."""

import json
import os

import pytest

from rbpipe import load_dataset
from rbpipe.cli import main
from tests.datasets.hub import serving

pytestmark = pytest.mark.parametrize("data_format", ["hdf5"])


@pytest.fixture
def hub(make_minari, tmp_path, monkeypatch):
    """Serves tests/data-v0, which is not local."""
    make_minari({}, {})
    served = (tmp_path / "minari").rename(tmp_path / "served") / "tests"
    monkeypatch.setenv("MINARI_REMOTE", "hf://someone")
    with serving(served, monkeypatch, tmp_path) as server:
        server.files["namespace_metadata.json"] = b'{"datasets": ["tests/data-v0"]}'
        yield server


def contents(root):
    return [path.name for path in root.iterdir() if path.suffix != ".lock"]


def test_an_id_that_is_not_local_is_downloaded_into_root_once(hub, tmp_path):
    buffer = load_dataset("tests/data-v0", root=tmp_path / "root")
    assert buffer[:]["observation"][:, 0].tolist() == [0, 1, 2, 100, 101, 102]
    assert contents(tmp_path / "root") == ["tests"]
    assert os.environ["MINARI_DATASETS_PATH"] == str(tmp_path / "minari")
    hub.files = {}
    assert len(load_dataset("tests/data-v0", root=tmp_path / "root")) == 6


def test_an_unknown_id_is_named(hub, tmp_path, cache_entries):
    with pytest.raises(FileNotFoundError, match=r"'tests/dota-v0' is not in .*Check the id"):
        load_dataset("tests/dota-v0")
    assert contents(tmp_path / "minari") == cache_entries() == []


def test_a_download_that_fails_midway_leaves_nothing_and_can_be_repeated(hub, tmp_path):
    hub.broken = ("main_data.hdf5",)
    with pytest.raises(FileNotFoundError, match="downloading it failed"):
        load_dataset("tests/data-v0")
    assert contents(tmp_path / "minari") == []
    hub.broken = ()
    (tmp_path / "minari" / ".download-of-a-killed-process").mkdir()
    assert len(load_dataset("tests/data-v0")) == 6
    assert contents(tmp_path / "minari") == ["tests"]


def test_download_can_be_forbidden(hub, tmp_path):
    with pytest.raises(FileNotFoundError, match="download=True"):
        load_dataset("tests/data-v0", download=False)
    assert not (tmp_path / "minari").exists()


def test_escapes_in_what_minari_prints_stay_text_in_inspect(hub, capsys):
    metadata = json.loads(hub.files[name := "data-v0/data/metadata.json"])
    hub.files[name] = json.dumps(metadata | {"combined_datasets": ["\x1b[2J"]}).encode()
    with pytest.raises(SystemExit, match="2"):
        main(["inspect", "tests/data-v0"])
    output = capsys.readouterr()
    assert r" * \x1b[2J" in output.err and "\x1b[2J" not in output.out + output.err
