import json

import numpy as np
import pytest
from PIL import Image

from rbpipe import load_dataset
from rbpipe.cli import main
from rbpipe.datasets.readers import common
from tests.datasets.robots import all_frames, screens, write_lerobot

pytestmark = pytest.mark.filterwarnings("ignore:.*(The file|No rewards)")
TOP = ("observation", "images", "top")


def smaller(frames):
    return np.stack(
        [Image.fromarray(f).resize((24, 32), Image.Resampling.BILINEAR) for f in frames]
    )


def rewards(number, length):
    return {"next.reward": np.ones(length)}


@pytest.mark.parametrize("run_bytes", [20_000, 1 << 23])
@pytest.mark.parametrize("resize", [None, (32, 24)])
def test_images_are_decoded_once_and_need_their_source_no_more(
    tmp_path, monkeypatch, run_bytes, resize
):
    monkeypatch.setattr(common, "RUN_BYTES", run_bytes)
    folder = write_lerobot(tmp_path / "robot", more=rewards)
    expected = smaller(all_frames(folder)) if resize else all_frames(folder)
    raw, jpeg = (load_dataset(folder, images=form, resize=resize) for form in ("raw", "jpeg"))
    (folder / "videos").rename(tmp_path / "gone")
    assert np.array_equal(raw[:][TOP], expected)
    assert np.abs(jpeg[:][TOP].numpy() - expected.astype(float)).mean() < 2
    for dataset in (raw, jpeg):
        assert list(map(len, dataset.episodes())) == [20, 12, 30]
        assert dataset[:19]["next", *TOP].equal(dataset[1:20][TOP])
    assert jpeg.stats()["bytes"] < raw.stats()["bytes"]
    if run_bytes > expected.nbytes:
        assert raw.stats()["bytes"] < 1.1 * expected.nbytes


@pytest.mark.parametrize("channels", [1, 3])
def test_a_tables_images_keep_their_axes_unless_images_is_given(make_table, channels):
    frames = screens(0, 6)[..., :channels]
    path = make_table(
        obs=np.moveaxis(frames, 3, 1), actions=np.zeros(6), dones=np.arange(6) % 3 == 2
    )
    assert load_dataset(path)[0]["observation"].shape == (channels, 64, 80)
    assert np.array_equal(load_dataset(path, images="raw")[:]["observation"], frames)
    rows = load_dataset(path, images="jpeg", resize=[32, 24])[:]
    assert rows["next", "observation"].shape == (6, 32, 24, channels)


def test_videos_of_several_sizes_need_resize(tmp_path):
    def frames(number, length):
        return screens(number, length, 64 + 16 * number)

    folder = write_lerobot(tmp_path / "robot", "v2.1", frames=frames)
    with pytest.raises(ValueError, match=r"video\[80, 80, 3\] in episode 1 .*resize="):
        load_dataset(folder)
    assert load_dataset(folder, images="raw", resize=(16, 16))[:][TOP].shape == (62, 16, 16, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"images": "png"}, "one of 'source', 'jpeg', 'raw'"),
        ({"resize": (8, 8)}, "images='jpeg' or 'raw' too"),
        ({"images": "raw", "resize": 224}, r"\(height, width\)"),
        ({"images": "raw", "resize": (10**6, 8)}, "at most"),
        ({"images": "raw"}, "no images among the chosen fields"),
        ({"images": "raw", "resize": (8, 8)}, "no images among the chosen fields"),
    ],
)
def test_an_option_that_cannot_take_effect_is_refused(episodes_file, options, message):
    with pytest.raises(ValueError, match=message):
        load_dataset(episodes_file, **options)


def test_inspect_finds_the_format_and_plots_frames(tmp_path, capsys):
    folder, plot = write_lerobot(tmp_path / "robot $x$"), tmp_path / "plot.png"
    heights = []
    for options in (["--fields", "action"], ["--images", "jpeg", "--resize", "32", "32"]):
        main(["inspect", str(folder), "--episodes", "0", "2", "--json", f"--plot={plot}", *options])
        report = json.loads(capsys.readouterr().out)
        assert (report["format"], report["episodes"], report["rows"]) == ("lerobot", 2, 50)
        with Image.open(plot) as picture:
            heights.append(picture.height)
    assert heights[1] > heights[0]
    assert [f["shape"] for f in report["fields"] if f["key"] == list(TOP)] == [[32, 32, 3]]


@pytest.mark.filterwarnings("ignore:.*(The file|No rewards|Without next)")
def test_images_that_resize_cannot_act_on_are_named(tmp_path):
    seen = screens(0, 4)
    arrays = {"obs/top": seen, "obs/wrist": seen / 255, "obs/mask": seen[..., [0, 1, 2, 0]]}
    np.savez(path := tmp_path / "arm.npz", **arrays, action=np.arange(4))
    with pytest.warns(UserWarning, match="did not act on .*'wrist'.*'mask'"):
        rows = load_dataset(path, images="raw", resize=(16, 16))[:]["observation"]
    assert [rows[name].shape[1] for name in ("top", "wrist", "mask")] == [16, 64, 64]
