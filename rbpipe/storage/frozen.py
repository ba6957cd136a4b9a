"""Rows written once to plain files, then mapped read-only: the form of a dataset cache."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, Self

import numpy as np
import xxhash

from rbpipe.episodes import EpisodeRule
from rbpipe.schema import Rows, Schema, declared_dtypes
from rbpipe.storage.arena import Arena, Directory, map_file
from rbpipe.storage.kinds import Storage
from rbpipe.storage.table import Table, describe, record_layout
from rbpipe.timeline import CLOSED, HEAD, Geometry

_STAGING_BYTES = 4 << 20
_STREAM = np.zeros(1, np.int64)


class FrozenWriter:
    """Streams rows into an empty folder, through a small ring. A clean exit makes it whole."""

    def __init__(self, folder: str | Path, dtypes: Mapping[Any, Any] | None = None) -> None:
        self._folder = Path(folder)
        self._dtypes = declared_dtypes(dtypes)
        self._ring: Table | None = None
        self._files: dict[str, IO[bytes]] = {}
        self._digest = xxhash.xxh3_128()

    def __enter__(self) -> Self:
        for name in ("records", "edges", "text", "meta.json"):
            self._files[name] = (self._folder / name).open("xb")
        return self

    def append(self, rows: Any) -> None:
        parsed = Rows(rows)
        (count,) = parsed.leading(1)
        if self._ring is None:
            schema = Schema.infer(parsed, 1, self._dtypes)
            length = max(_STAGING_BYTES // max(record_layout(schema, [])[1], 1), 2)
            rule = EpisodeRule.resolve(schema, None, None)
            meta = describe(Geometry(1, length, length), schema, [], rule)
            self._ring = Table(Directory(Arena(), meta))
        ring, timeline = self._ring, self._ring.timeline
        columns, done = ring.encode(ring.schema.conform(parsed, (count,))), 0
        while done < count:
            cell = int(timeline.clock[0, HEAD]) % timeline.length
            # Never a whole ring, since a row's edge depends on the row before.
            step = min(count - done, timeline.length - max(cell, 1))
            ring.append(columns, _STREAM, _STREAM + done, step)
            self._files["records"].write(records := ring.records[cell : cell + step].data)
            self._digest.update(records)
            self._files["edges"].write(timeline.edges[cell : cell + step].data)
            done += step

    def end_episode(self) -> None:
        if self._ring is not None:
            self._ring.timeline.clock[0, CLOSED] = 1

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        try:
            if error is None:
                self._finish()
        finally:
            for file in self._files.values():
                file.close()

    def _finish(self) -> None:
        ring = self._ring
        if ring is None or not (rows := int(ring.timeline.clock[0, HEAD])):
            raise ValueError("The dataset has no rows.")
        if ring.text is not None:
            self._files["text"].write(ring.text.used().data)
        meta = {**ring.directory.meta, "geometry": [1, rows, rows]}
        meta["digest"] = self._digest.hexdigest()  # spares each reader a pass over the rows
        self._files["meta.json"].write(json.dumps(meta).encode())
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())


class FrozenStorage(Storage):
    """The rows that a ``FrozenWriter`` left in ``folder``."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder).resolve()
        self._meta = json.loads((self.folder / "meta.json").read_bytes())
        super().__init__(self._meta["geometry"][1])

    def _contents(self, arena: Arena) -> Directory:
        directory, rows = Directory(arena, dict(self._meta)), self.max_size
        schema = Schema.from_json(self._meta["schema"])
        shapes = {"records": (rows, record_layout(schema, [])[1]), "edges": (rows,), "text": None}
        for name, shape in shapes.items():
            if shape or any(field.text for field in schema.fields.values()):
                directory.arrays[name] = _map(self.folder / name, shape)
        directory.array("clock", (1, 4), np.int64)[0, HEAD] = rows
        return directory


def _map(path: Path, shape: tuple[int, ...] | None) -> np.ndarray:
    if shape is not None and path.stat().st_size != np.prod(shape):
        raise ValueError(f"{path} has the wrong size. Delete {path.parent} to have it rebuilt.")
    # The kernels are compiled for writable arrays. Copy-on-write would be charged against the
    # machine's memory, though, so the records stay read-only, and get a gather of their own.
    return map_file(path, "r" if path.name == "records" else "c", shape)
