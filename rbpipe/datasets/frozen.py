"""Rows written once to plain files, then mapped read-only: the form of a dataset cache."""

import contextlib
import json
import math
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, ClassVar, Self

import numpy as np
import xxhash

from rbpipe.arguments import Key, spell
from rbpipe.internals import (
    CLOCK_COLUMNS,
    HEAD,
    SLAB_SHIFT,
    Arena,
    Columns,
    Directory,
    EpisodeRule,
    Field,
    Geometry,
    Kept,
    Leaves,
    Schema,
    Storage,
    Table,
    as_bytes,
    as_extent,
    declared_dtypes,
    describe,
    given_rows,
    lookup,
    map_file,
    record_layout,
    site_name,
    twinned,
    under_next,
)
from rbpipe.settings import Setting, Use
from rbpipe.system import start_writing_back

_BLOCK_BYTES = 2 << 20
_NARROWEST_TWIN = 256  # below this, following a link costs more than reading the copy
_FILES = ("records", "edges", "text", "spill", "spill_links", "meta.json")


class ValueFile:
    """Writes the one slab of a heap that never changes."""

    def __init__(self, file: IO[bytes], digest: Any) -> None:
        self._file, self._digest, self.size = file, digest, 0
        self._latest: dict[str, tuple[Any, int]] = {}

    def put(self, string: bytes, base: int = 0) -> int:
        """Returns its handle."""
        handle, extent = (1 << SLAB_SHIFT) + self.size, as_extent(string, base)
        self._digest.update(extent)
        self.size += self._file.write(extent)
        return handle

    def put_once(self, kind: str, name: Any, string: Callable[[], bytes], base: int = 0) -> int:
        """A value that several in a row have as their base."""
        if kind not in self._latest or self._latest[kind][0] != name:
            self._latest[kind] = name, self.put(string(), base)
        return self._latest[kind][1]


class FrozenWriter:
    """Streams rows into an empty folder. A clean exit makes it whole.

    Rows are packed into a ring of two blocks, of which one fills while a thread writes the other.
    Wide fields are stored once with their twins under ``"next"``, as with ``share_next``.
    """

    def __init__(self, folder: str | Path, dtypes: Mapping[Any, Any] | None = None) -> None:
        self._folder = Path(folder)
        self._dtypes = declared_dtypes(dtypes)
        self._ring: Table | None = None
        self._rows = self._spilled = 0
        self._records_digest, self._spill_digest = xxhash.xxh3_128(), xxhash.xxh3_128()
        self._writing: Future[None] | None = None
        self._apart: list[tuple[Kept, ValueFile]] = []
        self._fields_apart: dict[Key, Field] = {}

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self._files: dict[str, IO[bytes]] = {
                name: stack.enter_context((self._folder / name).open("xb")) for name in _FILES
            }
            self._thread = stack.enter_context(ThreadPoolExecutor(1, "rbpipe-import"))
            self._resources = stack.pop_all()
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        with self._resources:
            if error is None:
                self._finish()

    def keep_apart(self, kind: str, fields: list[Field]) -> ValueFile:
        """Before the first rows, which must have handles from this file for these fields."""
        self._fields_apart |= {field.key: field for field in fields}
        for key in (key for key in self._dtypes if lookup(key, self._fields_apart)):
            raise ValueError(f"{spell(key)} is kept as {kind} data. Leave it out of dtypes.")
        path = self._folder / (name := f"{site_name(len(self._apart))}/1")
        path.parent.mkdir()
        self._files[name] = self._resources.enter_context(path.open("xb"))
        file = ValueFile(self._files[name], self._spill_digest)
        self._apart.append((Kept(kind, [field.key for field in fields]), file))
        return file

    def append(self, rows: Any, cuts: np.ndarray | None = None) -> None:
        parsed = Leaves(rows)
        (count,) = parsed.leading(1)
        ring = self._ring = self._ring or self._lay_out(Schema.infer(parsed, 1, self._dtypes))
        columns, done = ring.encode(self._schema.conform(parsed, (count,))), 0
        if self._twins and count:
            self._spill(columns, count)
        while done < count:
            step = min(count - done, self._block - self._rows % self._block)
            own = slice(done, done + step)
            part = {key: column[own] for key, column in columns.items()}
            ring.append(part, np.zeros(1, np.int64), step, None if cuts is None else cuts[own])
            done, self._rows = done + step, self._rows + step
            if not self._rows % self._block:
                self._hand_over(ring, self._block)

    def end_episode(self) -> None:
        if self._ring is not None:
            self._ring.timeline.end_episodes()

    def _lay_out(self, schema: Schema) -> Table:
        self._schema = schema
        self._twins = [key for key in _wide_twins(schema) if key not in self._fields_apart]
        offsets, width = record_layout(schema, under_next(self._twins))
        self._block = max(_BLOCK_BYTES // (width + 1), 1)
        stored = Schema([schema.fields[key] for key in offsets], schema.nodes)
        geometry = Geometry(1, 2 * self._block, 2 * self._block)
        rule = EpisodeRule.resolve(schema, None, None)
        return Table(Directory(Arena(), describe(geometry, stored, [], rule)))

    def _spill(self, columns: Columns, count: int) -> None:
        """Write the ``next`` values that the following row does not hold, and the links to them."""
        spills, following = np.arange(count) == count - 1, []
        for key in self._twins:
            current, successor = (as_bytes(columns[k]).numpy() for k in (key, ("next", *key)))
            if current[1:].ctypes.data != successor.ctypes.data:  # else both view one array
                spills[:-1] |= (current[1:] != successor[:-1]).any(axis=1)
            following.append(successor)
        entries = np.concatenate([values[spills] for values in following], axis=1)
        links = (self._spilled + np.cumsum(spills, dtype=np.int64)) * spills
        self._spilled += len(entries)
        for name, values in (("spill", entries), ("spill_links", links)):
            self._files[name].write(values.data)
            self._spill_digest.update(values.data)

    def _hand_over(self, ring: Table, count: int) -> None:
        """Start writing the newest ``count`` rows, once the other block is free again."""
        self._wait()
        start = (self._rows - count) % (2 * self._block)
        self._files["edges"].write(ring.timeline.edges[start : start + count].data)
        self._writing = self._thread.submit(self._write, ring.records[start : start + count])

    def _write(self, records: np.ndarray) -> None:
        file = self._files["records"]
        start = file.tell()
        file.write(records.data)
        self._records_digest.update(records.data)
        start_writing_back(file, start, records.nbytes)  # so that little is left for the sync

    def _wait(self) -> None:
        if self._writing is not None:
            self._writing.result()

    def _finish(self) -> None:
        ring, rows = self._ring, self._rows
        if ring is None or not rows:
            raise ValueError("The dataset has no rows.")
        if rest := rows % self._block:
            self._hand_over(ring, rest)
        self._wait()
        fields = self._schema.fields | self._fields_apart
        schema = Schema(fields.values(), self._schema.nodes, self._schema.names)
        apart = [kept for kept, _ in self._apart]
        meta = describe(Geometry(1, rows, rows), schema, self._twins, ring.rule, apart)
        shapes = meta["files"] = {"records": [rows, ring.width], "edges": [rows]}
        shapes |= {f"{site_name(n)}/1": [file.size] for n, (_, file) in enumerate(self._apart)}
        if ring.text is not None:
            shapes["text"] = [self._files["text"].write(ring.text.used().data)]
        if self._twins:
            width = sum(self._schema.fields[key].nbytes for key in self._twins)
            shapes |= {"spill": [self._spilled, width], "spill_links": [8 * rows]}
        # This spares each reader a pass over the rows.
        meta["digest"] = self._records_digest.hexdigest() + self._spill_digest.hexdigest()
        self._files["meta.json"].write(json.dumps(meta).encode())
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())


def _wide_twins(schema: Schema) -> list[Key]:
    return [key for key in twinned(schema) if schema.fields[key].nbytes >= _NARROWEST_TWIN]


def _resolved(name: str, folder: str | Path) -> Path:
    return Path(folder).resolve()


class FrozenStorage(Storage):
    """The rows that a ``FrozenWriter`` left in ``folder``."""

    _SETTINGS: ClassVar = {"folder": Setting(_resolved, Use.BUFFER)}

    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.meta = json.loads((self.folder / "meta.json").read_bytes())
        super().__init__(self.meta["geometry"][1])


@given_rows.register
def mapped_rows(storage: FrozenStorage, arena: Arena) -> Directory:
    directory = Directory(arena, dict(storage.meta))
    for name, shape in storage.meta["files"].items():
        path = storage.folder / name
        if path.stat().st_size != math.prod(shape):
            raise ValueError(f"{path} has the wrong size. Delete {storage.folder.parent}.")
        # The kernels are compiled for writable arrays. Copy-on-write would be charged against
        # the machine's memory, though, so the bulk stays read-only, with a gather of its own.
        array = map_file(
            path, "c" if name in ("edges", "text", "spill_links") else "r", tuple(shape)
        )
        directory.arrays[name] = array.view(np.int64) if name == "spill_links" else array
    directory.array("clock", (1, CLOCK_COLUMNS), np.int64)[0, HEAD] = storage.max_size
    return directory
