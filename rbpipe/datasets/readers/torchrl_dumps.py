"""Folders written by TorchRL's ``dumps``. Only their JSON and raw tensor files are opened."""

import json
import math
import re
from collections.abc import Generator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rbpipe.arguments import Key, spell
from rbpipe.datasets.faults import reading
from rbpipe.datasets.readers.common import Fields, Notes, Run, as_column, progress, spans
from rbpipe.datasets.readers.options import Options
from rbpipe.internals import BOOKKEEPING, as_dtype

MARKER = Path("storage", "storage_metadata.json")
_BARE_TENSOR = "_-single-tensor-_"
_ESCAPED_IN_FILE_NAMES = re.compile(r'[\x00-\x20\x7f/<>:"|?*\\%]')


class _Column:
    """A tensor file, mapped as bytes because NumPy lacks some of torch's types."""

    def __init__(self, file: Path, entry: dict[str, Any]) -> None:
        self.shape, self.dtype = tuple(entry["shape"]), as_dtype(entry["dtype"])
        size = math.prod(self.shape) * self.dtype.itemsize
        if file.stat().st_size != size:
            raise ValueError(f"{file.name} has {file.stat().st_size} bytes instead of {size}")
        self.data = np.memmap(file, np.uint8, "r").reshape(*self.shape, self.dtype.itemsize)

    def __getitem__(self, where: tuple[Any, ...]) -> torch.Tensor:
        return torch.from_numpy(np.array(self.data[where])).view(self.dtype).squeeze(-1)


def read(path: Path, options: Options, notes: Notes) -> Generator[Run, None, None]:
    """Rows from oldest to newest, one stream after another."""
    storage = _json(path / MARKER)
    with reading(path, "the storage"):
        if not storage["len"]:
            return
        writer_file = path / "writer" / "metadata.json"
        writer = _json(writer_file) if writer_file.exists() else {}
        if storage["is_pytree"]:
            columns = _pytree_columns(path / "storage", storage["metadata"])
            batch_size = _shared_sizes([column.shape for column in columns.values()])
        else:
            batch_size, columns = _tensordict_columns(path / "storage", ())
    if ("_storage_shape",) in columns:
        raise ValueError(
            f"{path} was saved by one of TorchRL's compacting checkpointers. Load it in TorchRL "
            "and save it with the default one."
        )
    for key in [key for key in columns if key[:1] in [(name,) for name in BOOKKEEPING]]:
        del columns[key]
        notes.add(f"{spell(key)} was left out: batches use that name for their own bookkeeping.")
    for key, column in columns.items():
        if column is None:
            raise ValueError(
                f"{path}: {spell(key)} holds pickled objects or ragged tensors, which are never "
                "loaded. Load the buffer in TorchRL and save it without that field."
            )
    if "rank_key" in writer:
        notes.add("TorchRL ranked these rows by value, so their order is not the order written.")

    streams, periods = _ring(path, batch_size, storage["len"], writer)
    row_bytes = sum(
        column.data.nbytes // (batch_size[0] * math.prod(streams))
        for column in columns.values()
        if isinstance(column, _Column)
    )
    pieces = [span for period in periods for span in spans(*period, row_bytes)]
    blocks = [(span, *stream) for stream in np.ndindex(streams) for span in pieces]
    for block in progress(blocks, path, " blocks"):
        fields = {key: column[block] for key, column in columns.items()}
        place = f"slots {block[0].start} to {block[0].stop - 1}"
        yield Run(fields, place, ends_episode=block[0] is pieces[-1])


def _ring(
    path: Path, batch_size: list[int], rows: int, writer: dict[str, Any]
) -> tuple[tuple[int, ...], list[tuple[int, int]]]:
    """The shape of the streams, and the ranges of slots in use from oldest to newest.

    TorchRL stores ``[time, streams]`` but does not record ``ndim``. It follows from the length,
    which counts rows, and the cursor, which counts steps in time.
    """
    capacity, cursor = batch_size[0], writer.get("cursor", 0)
    may_be_full = not cursor or writer.get("write_count", capacity) >= capacity
    for steps in (capacity, cursor) if may_be_full else (cursor,):
        for ndim in range(1, len(batch_size) + 1):
            streams = tuple(batch_size[1:ndim])
            if steps * math.prod(streams) == rows and 0 <= cursor <= steps:
                return streams, [(cursor, steps), (0, cursor)]
    raise ValueError(
        f"{path}: a length of {rows} and a cursor at {cursor} do not fit a storage of shape "
        f"{batch_size}. Save the buffer again, with a round-robin writer."
    )


def _json(file: Path) -> Any:
    with reading(file, "the file"):
        return json.loads(file.read_bytes())


def _pytree_columns(folder: Path, entries: dict[str, Any]) -> Fields:
    # A name joins its keys with dots, so only the files tell nesting from a dot within a key.
    files = {
        file.relative_to(folder).with_suffix("").parts: file for file in folder.rglob("*.memmap")
    }
    keys = {".".join(key): key for key in files}
    return {
        () if name == _BARE_TENSOR else keys[name]: _Column(files[keys[name]], entry)
        for name, entry in entries.items()
    }


def _shared_sizes(shapes: list[tuple[int, ...]]) -> list[int]:
    axes = list(zip(*shapes, strict=False))
    shared = next((axis for axis, sizes in enumerate(axes) if len(set(sizes)) > 1), len(axes))
    return list(shapes[0][:shared])


def _tensordict_columns(folder: Path, key: Key) -> tuple[list[int], Fields]:
    """A saved TensorDict's batch size and leaves, with None for a leaf that cannot be read."""
    if (folder / "_tensordict").is_dir():  # a tensorclass
        folder = folder / "_tensordict"
    entries, columns = _json(folder / "meta.json"), dict[Key, Any]()
    for name, entry in entries.items():
        if not isinstance(entry, dict):
            continue
        child, stem = (*key, name), _file_stem(name)
        if "dtype" in entry:
            ragged = entry.get("is_nested")
            columns[child] = None if ragged else _Column(folder / f"{stem}.memmap", entry)
        elif entry["type"].startswith("NonTensor"):
            columns[child] = _plain_values(folder / stem, entry["type"], entries["shape"])
        else:
            columns |= _tensordict_columns(folder / stem, child)[1]
    return entries["shape"], columns


def _file_stem(name: str) -> str:
    if name in ("", ".", ".."):
        return "%2E" * len(name) or "%"
    return _ESCAPED_IN_FILE_NAMES.sub(lambda match: f"%{ord(match[0]):02X}", name)


def _plain_values(folder: Path, kind: str, batch_size: list[int]) -> np.ndarray | None:
    """Strings, which TensorDict keeps in its JSON: one for each row, or one for all of them."""
    data = _json(folder / "meta.json").get("data")
    if kind == "NonTensorData":
        return np.full(batch_size, data, dtype=object) if isinstance(data, str) else None
    return as_column(data) if isinstance(data, list) else None
