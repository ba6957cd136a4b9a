"""The arrays in an RLDS episode, whose types and shapes are in ``features.json``."""

import functools
import json
import math
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rbpipe.arguments import Key, listed
from rbpipe.datasets.faults import reading
from rbpipe.datasets.media.pictures import Picture, as_pictures
from rbpipe.datasets.readers.common import Notes, as_column
from rbpipe.datasets.readers.episodes import Lazy
from rbpipe.internals import as_objects

_STEPS = "steps/"


class _Feature(NamedTuple):
    dtype: str
    shape: tuple[int, ...] = ()
    encoding: str = "none"  # or "bytes", "zlib" or "image": a string for each step

    @property
    def entries(self) -> int:
        """How many entries of an example's list belong to one step."""
        return math.prod(self.shape) if self.encoding == "none" else 1

    def values(self, entries: Any, rows: slice) -> np.ndarray:
        own = entries[rows.start * self.entries : rows.stop * self.entries]
        if self.encoding == "image":
            return self._images(own)
        if self.dtype == "string":
            strings = as_objects(own).reshape(-1, *self.shape)
            return strings if (text := as_column(strings)) is None else text
        if self.encoding == "none":
            wide = np.float32 if "float" in self.dtype else np.int64
            return np.array(own, wide).astype(self.dtype).reshape(-1, *self.shape)
        size = math.prod(self.shape) * np.dtype(self.dtype).itemsize
        if self.encoding == "zlib":
            own = [zlib.decompressobj().decompress(string, size + 1) for string in own]
        return np.frombuffer(b"".join(own), self.dtype).reshape(len(own), *self.shape)

    def _images(self, encoded: list[bytes]) -> np.ndarray:
        if self.dtype != "float32":
            return as_pictures(encoded, self.shape[-1])
        # Each float is saved as the four channels of a pixel.
        return np.stack(list(Picture.decoded(list(as_pictures(encoded, 4))))).view(np.float32)


def _leaves(node: Mapping[str, Any], name: str) -> Iterator[tuple[str, _Feature | None]]:
    """None for a feature that has no one shape, or is of another kind."""
    if "featuresDict" in node:
        for own, member in sorted(node["featuresDict"].get("features", {}).items()):
            yield from _leaves(member, f"{name}/{own}" if name else own)
    elif "sequence" in node and name == "steps":
        yield from _leaves(node["sequence"]["feature"], name)
    elif "text" in node or "classLabel" in node:
        yield name, _Feature("string" if "text" in node else "int64")
    elif tensor := node.get("tensor") or node.get("image"):
        shape = tuple(map(int, tensor.get("shape", {}).get("dimensions", ())))
        encoding = "image" if "image" in node else tensor.get("encoding", "none").lower()
        is_fixed = min(shape, default=1) > 0 or encoding == "image"
        yield name, _Feature(tensor["dtype"], shape, encoding) if is_fixed else None
    else:
        yield name, None


def _entries(example: Mapping[str, Any], name: str) -> Any:
    if name not in example:  # a protobuf map would make up an empty feature
        raise KeyError(name)
    kind = example[name].WhichOneof("kind")
    return getattr(example[name], kind).value if kind else []


class Features:
    def __init__(self, path: Path, notes: Notes) -> None:
        with reading(path, "the features"):
            leaves = dict(_leaves(json.loads(path.read_bytes()), ""))
        self._features = {name: feature for name, feature in leaves.items() if feature}
        if not any(name.startswith(_STEPS) for name in self._features):
            raise ValueError(f"{path} describes no 'steps', so this is not an RLDS dataset.")
        if left_out := [repr(name) for name in leaves if name not in self._features]:
            notes.add(f"Left out, for not being arrays of one shape: {listed(left_out)}.")

    def of(self, example: Mapping[str, Any]) -> tuple[dict[str, Lazy], dict[Key, Lazy]]:
        """The steps' arrays, and what the episode says once, repeated for each step."""
        arrays, once = {}, {}
        for name, feature in self._features.items():
            entries = _entries(example, name)
            rows, rest = divmod(len(entries), feature.entries)
            if rest:
                raise ValueError(f"{name!r} has {len(entries)} values for {list(feature.shape)}")
            array = Lazy(rows, functools.partial(feature.values, entries))
            if name.startswith(_STEPS):
                arrays[name.removeprefix(_STEPS)] = array
            else:
                once[tuple(name.split("/"))] = array[0:1]
        steps = next(iter(arrays.values())).shape[0]
        return arrays, {key: _repeated(value, steps) for key, value in once.items()}


def _repeated(value: np.ndarray, steps: int) -> Lazy:
    return Lazy(steps, lambda rows: value.repeat(rows.stop - rows.start, axis=0))
