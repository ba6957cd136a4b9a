"""Values, windows and padding beside lerobot's own, on a dataset that lerobot wrote."""

import numpy as np
import pytest
import torch

from rbpipe import Window, field_stats, load_dataset
from tests.datasets.robots import CAMERA, LENGTHS, TASKS, decoded_in_order, screens, states

pytestmark = pytest.mark.interop
FPS, WRIST = 10, "observation.images.wrist"
OFFSETS = {
    "observation.state": [-1, 0],
    "action": list(range(-1, 15)),
    CAMERA: [-2, 0],
    WRIST: [0, 1],
}


def frames_at(path, timestamps, tolerance_s, backend=None):
    """lerobot's video readers need libraries that do not load beside this torch."""
    frames = decoded_in_order(path)[[round(stamp * FPS) for stamp in timestamps]]
    return torch.from_numpy(frames).movedim(-1, 1) / 255


@pytest.fixture(scope="module")
def lerobot(tmp_path_factory):
    from lerobot.datasets import lerobot_dataset

    vector = {"dtype": "float32", "shape": (2,), "names": None}
    image = {"shape": (64, 80, 3), "names": ["height", "width", "channels"]}
    features = {"observation.state": vector, "action": vector}
    features |= {CAMERA: {"dtype": "video", **image}, WRIST: {"dtype": "image", **image}}
    root = tmp_path_factory.mktemp("lerobot") / "data"
    writer = lerobot_dataset.LeRobotDataset.create("local/data", FPS, features, root)
    for number, length in enumerate(LENGTHS):
        for state, screen in zip(states(number, length), screens(number, length), strict=True):
            step = {"observation.state": state, "action": -state, CAMERA: screen, WRIST: ~screen}
            writer.add_frame(step | {"task": TASKS[number % 2]})
        writer.save_episode(parallel_encoding=False)
    writer.finalize()
    stamps = {key: [offset / FPS for offset in own] for key, own in OFFSETS.items()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lerobot_dataset, "decode_video_frames", frames_at)
        yield lerobot_dataset.LeRobotDataset("local/data", root=root, delta_timestamps=stamps)


def test_every_row_has_lerobots_values_windows_and_padding(lerobot):
    ours = load_dataset(lerobot.root, views=Window(OFFSETS)).read(range(sum(LENGTHS)))
    assert len(lerobot) == len(ours)
    for number, row in enumerate(ours):
        for name, theirs in lerobot[number].items():
            value = row[tuple(name.split(".")) if name != "index" else "dataset_index"]
            if name in (CAMERA, WRIST):
                value = value.movedim(-1, 1) / 255
            assert value == theirs if name == "task" else value.equal(theirs), (number, name)


def test_statistics_agree_with_lerobots(lerobot):
    stats = field_stats(load_dataset(lerobot.root), ["action"])
    for name in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(stats["action", name], lerobot.meta.stats["action"][name], 1e-4)
