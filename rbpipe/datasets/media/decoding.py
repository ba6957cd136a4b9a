"""Decoding some frames of an mp4 file from its packets, without opening it as a container."""

import contextlib
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rbpipe.datasets.faults import Damaged

# A table of packets has three columns: offset in the file, size, and the frame's time stamp.
STAMP = 2
_COLOUR = ("color_range", "colorspace", "color_primaries", "color_trc")
_MOST_IDLE = 32


class Codec(NamedTuple):
    """All that a decoder must know of a video before its first packet."""

    name: str
    extradata: str
    width: int
    height: int
    colour: tuple[int, ...]

    @classmethod
    def of(cls, context: Any) -> "Codec":
        colour = tuple(int(getattr(context, name)) for name in _COLOUR)
        extradata = (context.extradata or b"").hex()
        return cls(context.name, extradata, context.width, context.height, colour)


class _Decoder:
    """It starts no thread, so it works after a fork. A batch's frames are shared out instead."""

    def __init__(self, codec: Codec) -> None:
        import av

        context: Any = av.CodecContext.create(codec.name, "r")
        context.width, context.height, context.thread_count = codec.width, codec.height, 1
        if codec.extradata:
            context.extradata = bytes.fromhex(codec.extradata)
        for name, value in zip(_COLOUR, codec.colour, strict=True):
            setattr(context, name, value)
        self._context, self._reformatter = context, av.video.reformatter.VideoReformatter()
        # Before PyAV 17, a conversion starts no threads and has no such option.
        self._one_thread: Any = (
            {"threads": 1} if int(av.__version__.partition(".")[0]) >= 17 else {}
        )

    def frames(self, path: Path, packets: np.ndarray) -> Generator[Any, None, None]:
        """In the order in which they are shown. The first packet is a key frame's."""
        import av

        self._context.flush_buffers()
        with path.open("rb", buffering=0) as file:
            for offset, size, stamp in packets.tolist():
                file.seek(offset)
                if len(data := file.read(size)) < size:
                    raise EOFError("the file is cut off")
                packet = av.Packet(size)  # its own memory has the padding that FFmpeg reads
                packet.update(data)
                packet.pts = stamp
                yield from self._context.decode(packet)
        yield from self._context.decode(None)

    def pixels(self, frame: Any) -> np.ndarray:
        return self._reformatter.reformat(frame, format="rgb24", **self._one_thread).to_ndarray()


class Decoders:
    """Keeps decoders between uses. Any thread may call it."""

    def __init__(self) -> None:
        self._idle: dict[Codec, list[_Decoder]] = {}

    def decode(
        self, path: Path, codec: Codec, packets: np.ndarray, stamps: Iterable[int]
    ) -> Iterator[np.ndarray]:
        """The pixels of the frames with these rising time stamps."""
        import av

        if len(self._idle) > _MOST_IDLE:
            self._idle = {}
        idle = self._idle.setdefault(codec, [])
        try:
            decoder = idle.pop()
        except IndexError:
            decoder = _Decoder(codec)
        try:
            with contextlib.closing(decoder.frames(path, packets)) as frames:
                for stamp in stamps:
                    frame = next((frame for frame in frames if frame.pts == stamp), None)
                    if frame is None or (frame.width, frame.height) != (codec.width, codec.height):
                        raise EOFError("a frame is missing, or has another size")
                    yield decoder.pixels(frame)
        except (av.FFmpegError, OSError, EOFError) as error:
            raise Damaged(
                f"{path} cannot be decoded ({error}). It is damaged, or has changed since the "
                "dataset was opened. Download it again, or leave it out with episodes= or fields=."
            ) from error
        idle.append(decoder)
