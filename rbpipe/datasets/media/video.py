"""Frames that stay in their mp4 file, and are found by their numbers.

A *group* is the packets from one key frame on that it takes to show every frame before the next.
In a column, a frame is its time stamp. Its base is its group, and the base of that is the file.
"""

import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rbpipe.datasets.frozen import ValueFile
from rbpipe.datasets.media.decoding import STAMP, Codec, Decoders
from rbpipe.datasets.media.frames import Frame, pixels_at
from rbpipe.internals import Encoded, Heap, Site, Values, as_objects, distinct


class Video:
    """The list of a file's packets. If the file is cut off, the list ends there."""

    def __init__(self, folder: Path, name: str) -> None:
        import av

        self.path, self.name = folder / name, name
        # With the format named, no file can pass for a playlist that leads to others.
        with self.path.open("rb") as file, av.open(file, "r", format="mp4") as container:
            stream: Any = container.streams.video[0]
            self.codec, tick = Codec.of(stream.codec_context), float(stream.time_base)
            whole = itertools.takewhile(
                lambda p: p.size and not p.is_corrupt, container.demux(stream)
            )
            lines = ((p.pos, p.size, p.pts, p.is_keyframe, not p.is_discard) for p in whole)
            table: Any = np.fromiter(lines, np.dtype((np.int64, 5)))
        self._packets, is_key, is_shown = table[:, :3], table[:, 3] > 0, table[:, 4] > 0
        stamps, self._starts = self._packets[:, STAMP], np.flatnonzero(is_key)
        groups = np.searchsorted(stamps[is_key], stamps, side="right") - 1
        is_shown &= groups >= 0
        self._stops = self._starts + 1
        np.maximum.at(self._stops, groups[is_shown], np.flatnonzero(is_shown) + 1)
        order = np.argsort(stamps[is_shown])
        self._stamps, self._groups = stamps[is_shown][order], groups[is_shown][order]
        self.seconds = self._stamps * tick  # when each frame is shown
        self.shape = self.codec.height, self.codec.width, 3

    def frames(self, numbers: slice) -> np.ndarray:
        each = zip(self._groups[numbers].tolist(), self._stamps[numbers].tolist(), strict=True)
        return as_objects([VideoFrame(self, group, stamp) for group, stamp in each])

    def packets(self, group: int) -> np.ndarray:
        return self._packets[self._starts[group] : self._stops[group]]


class VideoFrame(Frame):
    __slots__ = ("group", "shape", "stamp", "video")
    kind = "video"

    def __init__(self, video: Video, group: int, stamp: int) -> None:
        self.video, self.group, self.stamp, self.shape = video, group, stamp, video.shape

    def put(self, file: ValueFile) -> int:
        video = self.video
        described = file.put_once(
            "file", video, lambda: json.dumps([video.name, *video.codec]).encode()
        )
        packets = video.packets(self.group).tobytes
        group = file.put_once("group", (video, self.group), packets, described)
        return file.put(np.int64(self.stamp).tobytes(), group)

    @staticmethod
    def decoded(frames: Sequence["VideoFrame"]) -> Iterator[np.ndarray]:
        decoders = Decoders()
        for (video, group), own in itertools.groupby(frames, lambda f: (f.video, f.group)):
            stamps = [frame.stamp for frame in own]
            yield from decoders.decode(video.path, video.codec, video.packets(group), stamps)


class _Packed(NamedTuple):
    stamps: np.ndarray
    group_of: np.ndarray  # for each frame
    groups: Values
    file_of: np.ndarray  # for each group
    files: Values


class VideoFrames(Encoded):
    can_be_saved = False
    bytes_per_thread = 1 << 16

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._heap = Heap(site.directory, site.name, site.timeline)
        self._folder, self._decoders = Path(site.directory.meta["source"]), Decoders()

    def pack(self, handles: np.ndarray) -> _Packed:
        frames = self._heap.get(handles)
        handles, group_of = distinct(frames.bases)
        groups = self._heap.get(handles)
        handles, file_of = distinct(groups.bases)
        return _Packed(
            frames.data.view(np.int64), group_of, groups, file_of, self._heap.get(handles)
        )

    def unpack(self, packed: _Packed, targets: np.ndarray, start: int, stop: int) -> None:
        order = np.lexsort((packed.stamps, packed.group_of))[start:stop].tolist()
        for group, members in itertools.groupby(order, packed.group_of.item):
            name, *codec, colour = json.loads(packed.files.string(packed.file_of.item(group)))
            packets = np.frombuffer(packed.groups.string(group), np.int64).reshape(-1, 3)
            own = np.array(list(members))
            stamps = packed.stamps[own]
            known = Codec._make([*codec, tuple(colour)])
            images = self._decoders.decode(self._folder / name, known, packets, np.unique(stamps))
            for stamp, image in zip(np.unique(stamps), images, strict=True):
                for target in targets[own[stamps == stamp]]:
                    pixels_at(target, self.field.shape)[:] = image
