import json
import struct
import sys
import zlib

import numpy as np
import pytest
from tfrecord import TFRecordWriter, example_pb2

from rbpipe import load_dataset
from tests.datasets.robots import LENGTHS, all_states, encoded, screens, states

pytestmark = pytest.mark.filterwarnings("ignore:.*(The file|Left out)")


def tensor(dtype, *shape, kind="tensor", **more):
    return {kind: {"dtype": dtype, "shape": {"dimensions": list(map(str, shape))}, **more}}


def node(**members):
    return {"featuresDict": {"features": members}}


STEP = node(
    observation=node(
        state=tensor("float32", 2),
        image=tensor("uint8", 16, 20, 3, kind="image"),
        depth=tensor("uint16", 16, 20, 1, kind="image"),
        distance=tensor("float32", 16, 20, 1, kind="image"),
        exact=tensor("float64", 2, encoding="zlib"),
        cloud=tensor("float32", -1, 3),
    ),
    action=node(arm=tensor("float32", 2), grip=tensor("int32")),
    language_instruction={"text": {}},
    **{name: tensor("bool") for name in ("is_last", "is_terminal")},
    reward=tensor("float32"),
)


def example(number):
    length, found = LENGTHS[number], example_pb2.Example()
    own, images = states(number, length), screens(number, length, 16, 20)
    last = (np.arange(length) == length - 1) & (number > 0)  # as in Octo's first episode
    depths, distances = images[..., 0] * np.uint16(200), images[..., :1] / np.float32(7)
    lists = {
        "float_list": {"observation/state": own, "action/arm": -own, "reward": 1.0 * last},
        "int64_list": {
            "action/grip": np.arange(length),
            "is_last": 1 * last,
            "is_terminal": last * (number == 1) * 1,
        },
        "bytes_list": {
            "observation/image": list(map(encoded, images)),
            "observation/depth": list(map(encoded, depths)),
            "observation/distance": list(map(encoded, distances.view(np.uint8))),
            "observation/exact": [zlib.compress((row.astype(float) / 3).tobytes()) for row in own],
            "language_instruction": ["schließe".encode()] * length,
        },
    }
    for kind, features in lists.items():
        for name, values in features.items():
            values = values if isinstance(values, list) else values.ravel().tolist()
            getattr(found.features.feature[f"steps/{name}"], kind).value.extend(values)
    found.features.feature["episode_metadata/file_path"].bytes_list.value.append(b"%d" % number)
    return found.SerializeToString()


@pytest.fixture
def folder(tmp_path):
    (version := tmp_path / "arm" / "1.10.0").mkdir(parents=True)
    (tmp_path / "arm" / "1.9.0").mkdir()
    shards = {"train": [[0, 1], [2]], "val": [[1]]}
    splits = [{"name": n, "shardLengths": [str(len(s)) for s in own]} for n, own in shards.items()]
    (version / "dataset_info.json").write_text(json.dumps({"name": "arm", "splits": splits}))
    features = node(
        steps={"sequence": {"feature": STEP}}, episode_metadata=node(file_path={"text": {}})
    )
    (version / "features.json").write_text(json.dumps(features))
    for split, own in shards.items():
        for at, numbers in enumerate(own):
            pieces = [p for r in map(example, numbers) for p in (struct.pack("<Q", len(r)), r)]
            name = f"arm-{split}.tfrecord-{at:05}-of-{len(own):05}"
            (version / name).write_bytes(b"".join(p + TFRecordWriter.masked_crc(p) for p in pieces))
    return version


def test_each_record_is_an_episode_with_the_types_and_shapes_of_its_features(folder):
    with pytest.warns(UserWarning, match="one shape: 'steps/observation/cloud'"):
        dataset = load_dataset(folder.parent)
    rows, seen = dataset[:], dataset[:20]["observation"]
    assert "tensorflow" not in sys.modules
    assert tuple(map(len, dataset.episodes())) == LENGTHS
    assert rows["observation", "state"].tolist() == all_states().tolist()
    assert rows["observation", "exact"].tolist() == (all_states().astype(float) / 3).tolist()
    assert str(rows["action", "grip"].dtype) == "torch.int32"
    assert np.array_equal(seen["image"], images := screens(0, 20, 16, 20))
    assert np.array_equal(seen["depth"], images[..., :1] * np.uint16(200))
    assert np.array_equal(seen["distance"], images[..., :1] / np.float32(7))
    assert rows["next", "observation", "image"][:19].equal(seen["image"][1:])
    assert set(rows["language_instruction"]) == {"schließe"}
    assert rows["episode_metadata", "file_path"] == list(map(str, rows["episode"].tolist()))
    assert rows["next", "terminated"].nonzero()[:, 0].tolist() == [31]


def test_splits_and_episodes_choose_the_records(folder):
    assert len(load_dataset(folder, split="val")) == 12
    rows = load_dataset(folder, episodes=[1, 2], alignment="final_observation")[:]
    assert rows["episode"].tolist() == [1] * 11 + [2] * 29
    assert rows["next", "terminated"].nonzero()[:, 0].tolist() == [10]
    assert len(load_dataset(folder, episodes=lambda length, total: total == 0)) == 20


@pytest.mark.parametrize("damage", ["missing", "cut off", "a flipped bit"])
def test_a_bad_shard_names_the_file_the_episode_and_the_way_round(folder, damage, cut_off):
    shard = folder / "arm-train.tfrecord-00001-of-00002"
    if damage == "a flipped bit":
        (content := bytearray(shard.read_bytes()))[500] ^= 1
        shard.write_bytes(content)
    else:
        shard.unlink() if damage == "missing" else cut_off(shard)
    with pytest.raises(
        (ValueError, FileNotFoundError), match=f"{shard.name}.*episodes? 2.*episodes="
    ):
        load_dataset(folder)
    assert len(load_dataset(folder, episodes=[0, 1])) == 32


def test_a_template_does_not_lead_outside_the_folder(folder):
    splits = [{"name": "train", "shardLengths": ["1"], "filepathTemplate": "../{SPLIT}"}]
    (folder / "dataset_info.json").write_text(json.dumps({"name": "arm", "splits": splits}))
    with pytest.raises(ValueError, match="leads outside"):
        load_dataset(folder)
