"""``images=`` and ``resize=``: the form in which an import keeps a source's images."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from rbpipe.arguments import Key, count, listed, spell
from rbpipe.datasets.faults import in_episode, reading
from rbpipe.datasets.media.frames import Frame, holds_frames
from rbpipe.datasets.media.pictures import Picture, as_jpeg, resized
from rbpipe.datasets.readers.common import Notes, Run, spans, with_twins
from rbpipe.internals import as_objects

FORMS = ("source", "jpeg", "raw")
_SHORTEST_SIDE = 16  # anything smaller is more likely a grid of symbols
_LONGEST_SIDE = 1 << 13
_WHAT_COUNTS = (
    "An array counts as an image if its rows are uint8, with 1 or 3 channels and sides of at "
    f"least {_SHORTEST_SIDE}."
)


@dataclass(frozen=True)
class Images:
    form: str = "source"
    size: tuple[int, int] | None = None

    @classmethod
    def checked(cls, form: Any, size: Any) -> "Images | None":
        if form not in (None, *FORMS):
            raise ValueError(f"images is one of {', '.join(map(repr, FORMS))}, not {form!r}.")
        if size is None:
            return form and cls(form)
        if form in (None, "source"):
            raise ValueError("resize= decodes each image once. Pass images='jpeg' or 'raw' too.")
        if np.shape(size) != (2,):
            raise ValueError(f"resize is (height, width), not {size!r}.")
        height, width = (count("resize", side, most=_LONGEST_SIDE) for side in size)
        return cls(form, (height, width))

    def applied(self, runs: Iterable[Run], source: object, notes: Notes) -> Iterator[Run]:
        for run in runs:
            run = run.with_fields({key: _channels_last(v) for key, v in run.fields.items()})
            if self.form == "source":
                yield run
                continue
            keys = [key for key, values in run.fields.items() if _image_shape(values)]
            _check_reach(run, keys, source, notes)
            with in_episode(run.episode), reading(source, f"the images of {run.place}"):
                yield from self._in_pieces(run, keys)

    def _in_pieces(self, run: Run, keys: list[Key]) -> Iterator[Run]:
        """A video's episode may be gigabytes once it is decoded."""
        shapes = [_image_shape(run.fields[key]) for key in keys]
        row_bytes = sum(math.prod(self.size or shape[:2]) * shape[2] for shape in shapes)
        streams = []
        for group in with_twins(keys):
            in_time = [
                image for row in zip(*map(run.fields.get, group), strict=True) for image in row
            ]
            streams.append((group, self._converted(in_time)))
        for span in spans(0, run.rows, row_bytes):
            piece = run.piece(span)
            images: dict[Key, Any] = {}
            for group, stream in streams:
                own = list(itertools.islice(stream, piece.rows * len(group)))
                values = np.stack(own) if self.form == "raw" else as_objects(own)
                images |= {key: values[at :: len(group)] for at, key in enumerate(group)}
            yield piece.with_fields(piece.fields | images)

    def _converted(self, images: list[Any]) -> Iterator[Any]:
        """An image that repeats the one before, as a next observation does, is converted once."""
        is_new = [True, *(not _are_equal(*pair) for pair in itertools.pairwise(images))]
        new = list(itertools.compress(images, is_new))
        decoded = new[0].decoded(new) if isinstance(new[0], Frame) else iter(new)
        results = itertools.starmap(self._convert, zip(new, decoded, strict=True))
        for flag in is_new:
            if flag:
                result = next(results)
            yield result

    def _convert(self, image: Any, pixels: np.ndarray) -> Any:
        if self.size not in (None, pixels.shape[:2]):
            pixels = resized(pixels, *self.size)
        elif self.form == "jpeg" and isinstance(image, Picture) and image.is_jpeg:
            return image
        return as_jpeg(pixels) if self.form == "jpeg" else pixels


def _check_reach(run: Run, keys: list[Key], source: object, notes: Notes) -> None:
    if not keys:
        raise ValueError(
            f"{source} has no images among the chosen fields, so images= and resize= have "
            f"nothing to act on. {_WHAT_COUNTS}"
        )
    alike = [key for key, own in run.fields.items() if is_image(own.shape[1:], (1, 3, 4))]
    if skipped := [spell(key) for key, *_ in with_twins(alike) if key not in keys]:
        notes.add(f"images= and resize= did not act on {listed(skipped)}. {_WHAT_COUNTS}")


def _are_equal(first: Any, second: Any) -> bool:
    return first is second if isinstance(first, Frame) else np.array_equal(first, second)


def is_image(shape: tuple[int, ...], channels: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[2] in channels and min(shape[:2]) >= _SHORTEST_SIDE


def _image_shape(values: Any) -> tuple[int, ...]:
    """Empty if they are no images."""
    if holds_frames(values):
        return values.flat[0].shape
    are_pixels = values.dtype == np.uint8 and is_image(values.shape[1:], (1, 3))
    return values.shape[1:] if are_pixels else ()


def _channels_last(values: Any) -> Any:
    """Colour images that are saved as floats from 0 to 255 also become uint8."""
    if isinstance(values, torch.Tensor):
        if values.dtype is not torch.uint8:
            return values
        values = values.numpy()
    is_float = values.dtype.kind == "f"
    if values.ndim != 4 or not (is_float or values.dtype == np.uint8):
        return values
    channels = (3,) if is_float else (1, 3)
    if is_image((moved := np.moveaxis(values, 1, -1)).shape[1:], channels):
        values = moved
    if is_float and is_image(values.shape[1:], channels):
        with np.errstate(invalid="ignore"):
            narrow = values.astype(np.uint8)
        return narrow if np.array_equal(narrow, values) else values
    return values
