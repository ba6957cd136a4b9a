"""RLDS datasets as TensorFlow Datasets saves them: a ``tf.Example`` for each episode."""

import itertools
import json
import os
import re
import struct
from collections.abc import Generator
from pathlib import Path
from typing import IO, NamedTuple

from rbpipe.datasets.faults import Damaged, in_episode, reading
from rbpipe.datasets.folders import Folder, filled_in
from rbpipe.datasets.readers.common import Notes, progress
from rbpipe.datasets.readers.episodes import Episode
from rbpipe.datasets.readers.options import Options
from rbpipe.datasets.readers.rlds_features import Features

_INFO, _FEATURES = "dataset_info.json", "features.json"
_USUAL_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_LENGTH = struct.Struct("<Q")


class _Shard(NamedTuple):
    path: Path
    first: int  # the id of its first episode
    chosen: list[int]


def newest_version(path: Path) -> Path | None:
    """The folder that has the files: ``path`` itself, or one such as ``path/1.0.0``."""
    versions = [v for v in path.glob("*.*.*") if re.fullmatch(r"\d+\.\d+\.\d+", v.name)]
    versions.sort(key=lambda version: list(map(int, version.name.split("."))), reverse=True)
    whole = (v for v in (path, *versions) if (v / _INFO).is_file() and (v / _FEATURES).is_file())
    return next((version.resolve() for version in whole), None)


def _shards(folder: Folder, options: Options) -> list[_Shard]:
    """Those with a chosen episode. An episode's id is its position in the split."""
    with reading(folder.path / _INFO, "the description"):
        info = json.loads(folder.file(_INFO).read_bytes())
        splits = {split["name"]: split for split in info["splits"]}
    if (kind := info.get("fileFormat", "tfrecord")) != "tfrecord":
        raise ValueError(f"{folder.path} is saved as {kind}. Only tfrecord files can be read.")
    if options.split is None and (len(splits) == 1 or "train" in splits):
        split = splits.get("train") or next(iter(splits.values()))
    else:
        split = options.own_split(splits, folder.path)
    with reading(folder.path / _INFO, "the shards"):
        counts = list(map(int, split["shardLengths"]))
        known = {"DATASET": info["name"], "SPLIT": split["name"], "FILEFORMAT": kind}
        template, total = split.get("filepathTemplate", _USUAL_TEMPLATE), f"{len(counts):05}"
        names = [
            filled_in(
                template, **known, SHARD_INDEX=at, NUM_SHARDS=total, SHARD_X_OF_Y=f"{at}-of-{total}"
            )
            for at in (f"{number:05}" for number in range(len(counts)))
        ]
    wanted, shards = set(options.chosen(range(sum(counts)), folder.path)), []
    firsts = itertools.accumulate(counts, initial=0)
    for name, first, count in zip(names, firsts, counts, strict=False):
        if chosen := [number for number in range(first, first + count) if number in wanted]:
            shards.append(_Shard(folder.file(name), first, chosen))
            if not shards[-1].path.is_file():
                raise FileNotFoundError(
                    f"{shards[-1].path} is missing, and has episodes {first} to {first + count - 1}"
                    ". Finish the download, or list others in episodes=."
                )
    return shards


def files(folder: Folder, options: Options) -> list[Path]:
    shards = [shard.path for shard in _shards(folder, options)]
    return [folder.file(_INFO), folder.file(_FEATURES), *shards]


def read(folder: Folder, options: Options, notes: Notes) -> Generator[Episode, None, None]:
    from tfrecord import example_pb2

    features = Features(folder.file(_FEATURES), notes)
    for shard in progress(_shards(folder, options), folder.path, " shards"):
        with shard.path.open("rb") as file:
            at = shard.first
            for number in shard.chosen:
                with in_episode(number), reading(shard.path, f"episode {number}"):
                    example = example_pb2.Example()
                    example.ParseFromString(_record(file, number - at))
                    arrays, extras = features.of(example.features.feature)
                at = number + 1
                yield Episode(number, shard.path, arrays, keeps_names=True, extras=extras)


def _record(file: IO[bytes], skip: int) -> bytes:
    """The package's own reader can neither skip a record nor test its checksum."""
    from tfrecord import TFRecordWriter

    def checked(size: int) -> bytes:
        if size + 4 > os.fstat(file.fileno()).st_size - file.tell():
            raise EOFError("the file is cut off")
        if TFRecordWriter.masked_crc(data := file.read(size)) != file.read(4):
            raise Damaged(f"{file.name} fails its checksum. Download it again.")
        return data

    for _ in range(skip):
        file.seek(_LENGTH.unpack(checked(_LENGTH.size))[0] + 4, os.SEEK_CUR)
    return checked(_LENGTH.unpack(checked(_LENGTH.size))[0])
