"""zarr stores with ``data/<name>`` and ``meta/episode_ends``, as Diffusion Policy writes them."""

import functools
import json
from collections.abc import Generator
from pathlib import Path
from typing import Any

import numpy as np

from rbpipe.datasets.faults import Damaged, reading
from rbpipe.datasets.readers.common import Notes, progress
from rbpipe.datasets.readers.episodes import Episode, Stretch
from rbpipe.datasets.readers.options import Options

_ENDS = "meta/episode_ends"
_BLOSC_SIZE = slice(12, 16)  # where in its header a chunk says how long it is


def is_store(path: Path) -> bool:
    markers = (path / name for name in (".zgroup", "zarr.json"))
    return path.name.lower().endswith(".zarr.zip") or any(map(Path.is_file, markers))


def read(path: Path, options: Options, notes: Notes) -> Generator[Episode, None, None]:
    import zarr

    with reading(path, "the store"):
        kind = zarr.storage.ZipStore if path.is_file() else zarr.storage.LocalStore
        store = _checking(zarr.storage.WrapperStore)(kind(path, read_only=True))
    with store:
        with reading(path, "the store"):
            root: Any = zarr.open_group(store, mode="r")
            has_episodes = _ENDS in root and "data" in root
            members = root["data"].members(max_depth=None) if has_episodes else ()
            found = {name: each for name, each in members if isinstance(each, zarr.Array)}
        if not found:
            raise ValueError(f"{path} needs arrays under data/, and {_ENDS} to divide them.")
        arrays = {name: _Chunks(path, found[name], notes) for name in sorted(found)}
        bounds = _bounds(path, _Chunks(path, root[_ENDS], notes), arrays)
        for number in progress(options.chosen(range(len(bounds) - 1), path), path, " episodes"):
            start, stop = bounds[number : number + 2]
            yield Episode(number, path, {n: Stretch(a, start, stop) for n, a in arrays.items()})


@functools.cache
def _checking(wrapper: Any) -> Any:
    class CheckingStore(wrapper):
        """Blosc does not notice that a chunk is cut off, and reads on into other memory."""

        in_blosc: tuple[str, ...] = ()  # the folders of the arrays that use it

        async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
            chunk = await super().get(key, prototype, byte_range)
            if chunk is not None and key.startswith(self.in_blosc):
                stated = int.from_bytes(chunk[_BLOSC_SIZE].to_bytes(), "little")
                if len(chunk) < max(stated, _BLOSC_SIZE.stop):
                    raise EOFError(f"the chunk {key} is cut off")
            return chunk

    return CheckingStore


def _bounds(path: Path, ends: "_Chunks", arrays: dict[str, "_Chunks"]) -> list[int]:
    with reading(path, _ENDS):
        bounds = [0, *map(int, ends[0 : ends.shape[0]])]
    if (np.diff(bounds) < 0).any():
        raise Damaged(f"{path}: {_ENDS} must rise, since each counts the steps up to that end.")
    for name, array in arrays.items():
        if array.shape[:1] != (bounds[-1],):
            raise Damaged(
                f"{path}: the last episode, {len(bounds) - 2}, ends at step {bounds[-1]}, but "
                f"data/{name} has shape {list(array.shape)}. Download or record the store again."
            )
    return bounds


class _Chunks:
    """Keeps the latest chunks, which the next episode would otherwise decompress again."""

    def __init__(self, path: Path, array: Any, notes: Notes) -> None:
        self._path, self._array, self._notes = path, array, notes
        self.shape, self.dtype = array.shape, np.dtype(array.dtype)
        self._start, self._rows = 0, None

    def __getitem__(self, rows: slice) -> np.ndarray:
        if self._rows is None:
            self._check()
        if self._rows is None or not self._start <= rows.start <= rows.stop <= self._stop:
            step = self._array.chunks[0]
            self._start, self._stop = rows.start - rows.start % step, rows.stop + -rows.stop % step
            self._rows = self._array[self._start : self._stop]
        return self._rows[rows.start - self._start : rows.stop - self._start]

    def _check(self) -> None:
        array, described = self._array, self._array.metadata.to_dict()
        codecs = [described.get(name) for name in ("filters", "compressor", "codecs")]
        if "pickle" in json.dumps(codecs, default=repr).lower():
            raise Damaged(
                f"{self._path}: {array.path!r} is pickled, and loading that can run any code. "
                "Leave it out with fields=."
            )
        outermost = described.get("compressor") or described.get("codecs", [{}])[-1]
        if "blosc" in (outermost.get("id"), outermost.get("name")):
            array.store.in_blosc += (f"{array.path}/",)
        if absent := array.nchunks - array.nchunks_initialized:
            self._notes.add(
                f"{array.path!r} lacks {absent:,} of its {array.nchunks:,} chunks, which read as "
                f"{array.fill_value}. zarr writes none that holds only that value; but if this "
                "store was downloaded, check that all of it arrived."
            )
