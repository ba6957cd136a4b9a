"""JPEG and PNG pictures."""

import io
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from rbpipe.datasets.frozen import ValueFile
from rbpipe.datasets.media.frames import Frame, pixels_at
from rbpipe.internals import Encoded, Heap, Site, Values, as_objects

if TYPE_CHECKING:
    from PIL import Image

_FORMATS = ("JPEG", "PNG")  # some of Pillow's other decoders start programs
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_JPEG, _QUALITY = b"\xff\xd8", 90


def _opened(data: bytes) -> "Image.Image":
    from PIL import Image

    return Image.open(io.BytesIO(data), formats=_FORMATS)


def _pixels(data: bytes, shape: tuple[int, ...]) -> np.ndarray:
    """``shape`` is from the picture's own header."""
    from PIL import Image

    mode = _MODES[shape[2]]
    if data.startswith(_JPEG):  # reading that header again would take a third as long as decoding
        image = Image.frombytes(mode, (shape[1], shape[0]), data, "jpeg", mode, "")
    else:
        image = _opened(data).convert(mode)
    return np.frombuffer(image.tobytes(), np.uint8).reshape(shape)


class Picture(Frame):
    __slots__ = ("data", "shape")
    kind = "picture"

    def __init__(self, data: bytes, shape: tuple[int, ...]) -> None:
        self.data, self.shape = data, shape

    @property
    def is_jpeg(self) -> bool:
        return self.data.startswith(_JPEG)

    def put(self, file: ValueFile) -> int:
        return file.put(self.data)

    @staticmethod
    def decoded(frames: Sequence["Picture"]) -> Iterator[np.ndarray]:
        return (_pixels(frame.data, frame.shape) for frame in frames)


def as_pictures(encoded: Sequence[bytes], channels: int | None = None) -> np.ndarray:
    """``Picture``s; or, if they have more than 8 bits, as depth maps do, their values."""
    images = list(map(_opened, encoded))
    if images[0].mode.startswith("I"):
        return np.stack([np.asarray(image, np.uint16) for image in images])[..., None]
    if channels not in _MODES:
        channels = {mode: count for count, mode in _MODES.items()}.get(images[0].mode, 3)
    if len(sizes := {image.size for image in images}) > 1:
        raise ValueError(f"the pictures differ in size: {sorted(sizes)[:2]}")
    shape = images[0].height, images[0].width, channels
    return as_objects([Picture(data, shape) for data in encoded])


def _as_image(pixels: np.ndarray) -> "Image.Image":
    from PIL import Image

    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def resized(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    from PIL import Image

    image = _as_image(pixels).resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(height, width, -1)


def as_jpeg(pixels: np.ndarray) -> Picture:
    if pixels.shape[2] == 4:
        raise ValueError("JPEG cannot hold a picture's fourth channel. Pass images='raw'.")
    _as_image(pixels).save(data := io.BytesIO(), "JPEG", quality=_QUALITY)
    return Picture(data.getvalue(), pixels.shape)


class Pictures(Encoded):
    """Each picture's file, in a heap."""

    can_be_saved = False
    bytes_per_thread = 1 << 18

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._heap = Heap(site.directory, site.name, site.timeline)

    def pack(self, handles: np.ndarray) -> Values:
        return self._heap.get(handles)

    def unpack(self, packed: Values, targets: np.ndarray, start: int, stop: int) -> None:
        shape = self.field.shape
        for number in range(start, stop):
            try:
                pixels_at(targets[number], shape)[:] = _pixels(packed.string(number), shape)
            except (OSError, SyntaxError, ValueError) as error:
                raise ValueError(
                    f"A picture of {'.'.join(self.keys[0])!r} is damaged ({error}). Load the "
                    "dataset with images='jpeg' or 'raw' to learn in which episode."
                ) from error
