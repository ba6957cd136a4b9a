import json
import shutil

import numcodecs
import numpy as np
import pytest
import zarr

from rbpipe import load_dataset
from tests.datasets.robots import LENGTHS, all_states, screens

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
IMAGES = screens(0, 62, 16, 16)


def write_zarr(path, version=2, ends=(20, 32, 62)):
    root = zarr.open_group(path, mode="w", zarr_format=version)
    arrays = {"state": all_states() + 1, "action": -all_states(), "img": IMAGES.astype(np.float32)}
    for name, values in arrays.items():
        put(root, f"data/{name}", values, chunks=(7, *values.shape[1:]))
    put(root, "meta/episode_ends", np.array(ends))
    return root


def put(root, name, values, **options):
    root.create_array(name, shape=values.shape, dtype=values.dtype, **options)[...] = values


@pytest.mark.parametrize("version", [2, 3, "zip"])
def test_episode_ends_divide_the_arrays_and_images_become_bytes(tmp_path, version):
    write_zarr(path := tmp_path / "pusht.zarr", 3 if version == 3 else 2)
    dataset = load_dataset(shutil.make_archive(path, "zip", path) if version == "zip" else path)
    rows = dataset[:]
    assert tuple(map(len, dataset.episodes())) == LENGTHS
    assert rows["observation", "state"].tolist() == (all_states() + 1).tolist()
    assert rows["observation", "img"].numpy().tobytes() == IMAGES.tobytes()
    assert list(rows["next"].keys()) == ["done"]
    assert load_dataset(path, episodes=[1])[:]["action"].tolist() == (-all_states([1])).tolist()


@pytest.mark.parametrize(
    ("ends", "message"), [((20, 32, 70), "ends at step 70"), ((32, 20, 62), "rise")]
)
def test_ends_that_do_not_fit_are_refused(tmp_path, ends, message):
    write_zarr(tmp_path / "store", ends=ends)
    with pytest.raises(ValueError, match=message):
        load_dataset(tmp_path / "store")


def test_a_missing_chunk_brings_a_warning(tmp_path):
    write_zarr(path := tmp_path / "store")
    (path / "data/state/3.0").unlink()
    with pytest.warns(UserWarning, match="'data/state' lacks 1 of its 9 chunks"):
        load_dataset(path)


@pytest.mark.parametrize(("version", "chunk"), [(2, "8.0"), (3, "c/8/0")])
def test_a_cut_off_chunk_is_an_error(tmp_path, cut_off, version, chunk):
    write_zarr(path := tmp_path / "store", version)
    cut_off(path / "data/action" / chunk)
    with pytest.raises(ValueError, match=r"store: episode 2: .*'action'.*episodes="):
        load_dataset(path)


@pytest.mark.parametrize(
    "change", [{"filters": [{"id": "pickle"}]}, {"compressor": {"id": "pickle"}}]
)
@pytest.mark.parametrize("dtype", ["<f4", "|O"])
def test_nothing_is_unpickled(tmp_path, monkeypatch, change, dtype):
    write_zarr(path := tmp_path / "store")
    described = path / "data/state/.zarray"
    described.write_text(json.dumps(json.loads(described.read_text()) | change | {"dtype": dtype}))
    monkeypatch.setattr(numcodecs.Pickle, "decode", lambda *_: pytest.fail("unpickled"))
    with pytest.raises(ValueError) as caught:
        load_dataset(path)
    assert "pickle" in str(caught.value).replace(str(path), "")  # the path has the test's name
