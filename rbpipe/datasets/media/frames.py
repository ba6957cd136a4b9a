"""What pictures and the frames of videos have in common."""

import ctypes
import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from rbpipe.datasets.frozen import ValueFile


class Frame:
    """An encoded image from a reader. It decodes to uint8 ``[height, width, channels]``."""

    __slots__ = ()
    kind: ClassVar[str]  # of the column that keeps it
    shape: tuple[int, ...]

    def put(self, file: ValueFile) -> int:
        """Store it, and return its handle."""
        raise NotImplementedError

    @staticmethod
    def decoded(frames: Sequence[Any]) -> Iterator[np.ndarray]:
        """The pixels of frames of this kind, which come in the order of their source."""
        raise NotImplementedError


def holds_frames(values: Any) -> bool:
    is_objects = isinstance(values, np.ndarray) and values.dtype.hasobject and values.size > 0
    return is_objects and isinstance(values.flat[0], Frame)


def pixels_at(address: int, shape: tuple[int, ...]) -> np.ndarray:
    """The place in a batch that an image is decoded to."""
    memory = (ctypes.c_uint8 * math.prod(shape)).from_address(int(address))
    return np.frombuffer(memoryview(memory), np.uint8).reshape(shape)
