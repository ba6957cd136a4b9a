"""One buffer's contents as parts, and back."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from rbpipe.arguments import Key, spell
from rbpipe.checkpoint import chunks
from rbpipe.checkpoint.codec import feed_hash
from rbpipe.checkpoint.folder import CheckpointError, opened
from rbpipe.sampling.samplers import PrioritizedSampler
from rbpipe.sampling.tree import first_invalid
from rbpipe.schema import Rows, Schema, lookup
from rbpipe.state.contents import Contents, Parts
from rbpipe.storage import counters as names
from rbpipe.storage.kinds import LazyMemmapStorage
from rbpipe.storage.objects import OBJECTS
from rbpipe.storage.table import Table
from rbpipe.timeline import CLOSED, FLOOR, HEAD, TAIL

_COUNTERS = {
    "written": names.WRITTEN,
    "sampled": names.SAMPLED,
    "finished": names.FINISHED,
    "drawn": names.DRAWN,
    "live": names.LIVE,
}
_PRIORITIES_PER_PART = 1 << 16
_HASHED_AT_ONCE = 1 << 22


class Snapshots:
    """Saves and restores one ``Contents``. Without its rows, a save keeps their fingerprint."""

    def __init__(self, contents: Contents, dtypes: Mapping[Key, Any]) -> None:
        self._contents, self._dtypes = contents, dtypes
        self._fingerprint = (-1, "")

    def fingerprint(self) -> str:
        """A hash of the rows held and their order."""
        contents = self._contents
        with contents.lock:
            version = contents.counters[names.ROW_VERSION]
            if self._fingerprint[0] != version:
                self._fingerprint = version, _hash(contents.parts.table) if contents.parts else ""
            return self._fingerprint[1]

    def parts(self, prefix: str, rows: bool, priorities: bool = True) -> Iterator[tuple[str, Any]]:
        """The caller holds the lock until it has consumed them all."""
        contents = self._contents
        contents.check_open()
        counters, sampler = contents.counters, contents.sampler
        header: dict[str, Any] = {name: counters[index] for name, index in _COUNTERS.items()}
        header |= {"table": None, "rows": [] if rows else None, "priorities": []}
        fixed = contents.read_only or not (rows or counters[names.LIVE])
        header["fingerprint"] = self.fingerprint() if fixed else None
        if isinstance(sampler, PrioritizedSampler):
            header["exponents"] = [sampler.alpha, sampler.beta]
        if contents.parts is not None:
            table, planner, _, _ = contents.parts
            timeline, meta = table.timeline, table.directory.meta
            header["table"] = {name: meta[name] for name in ("geometry", "schema", "twins")}
            header |= {"ndim": contents.storage.ndim, "clock": timeline.clock.copy()}
            for number, starts, stops in timeline.chunks(chunks.chunk_steps(table)) if rows else ():
                header["rows"].append(name := f"rows-{number}")
                yield prefix + name, chunks.export(table, starts, stops)
            if priorities and planner.prioritized and planner.tree is not None:
                steps = max(_PRIORITIES_PER_PART // timeline.streams, 1)
                for number, starts, stops in timeline.chunks(steps):
                    starts = np.clip(timeline.clock[:, TAIL], starts, stops)
                    if (stops > starts).any():
                        values = planner.tree.priorities(timeline.ids_of_chunk(starts, stops))
                        header["priorities"].append(name := f"priorities-{number}")
                        yield prefix + name, {"starts": starts, "stops": stops, "values": values}
        yield f"{prefix}buffer", header

    @contextlib.contextmanager
    def restoring(self, saved: Mapping[str, Any], prefix: str) -> Iterator[bool]:
        """Read and check everything, and take it on when the block ends without an error.

        Yields whether rows keep their ids and slots, without which a saved position means nothing.
        """
        contents, header = self._contents, saved[f"{prefix}buffer"]
        with contents.lock:
            contents.check_open()
            rebuild = header["rows"] is not None and not contents.read_only
            if not rebuild:
                self._check_same_rows(header)
            parts = self._draft(saved, prefix, header) if rebuild else contents.parts
            try:
                shift = self._fill(parts, saved, prefix, header) if rebuild and parts else None
                priorities = [saved[prefix + name] for name in header["priorities"]]
                if any(first_invalid(part["values"]) >= 0 for part in priorities):
                    raise CheckpointError("The checkpoint holds a priority that is not valid.")
                yield shift is None
            except BaseException:
                if rebuild and parts is not None:
                    contents.arena.discard(parts.table.directory)
                raise
            contents.arena.announce_change(to_rows=rebuild)
            contents.change(self._commit, header, parts if rebuild else None, priorities, shift)

    def _check_same_rows(self, header: Any) -> None:
        contents = self._contents
        table = contents.parts and contents.parts.table
        if header["rows"] is not None and header["fingerprint"] != self.fingerprint():
            raise CheckpointError(
                "This buffer is a read-only dataset, and the checkpoint holds other rows. "
                "Load it into a buffer with LazyTensorStorage or LazyMemmapStorage."
            )
        if header["fingerprint"] is not None:
            if header["fingerprint"] != self.fingerprint():
                raise CheckpointError(
                    "The buffer's rows are not those that this state was saved with, so the run "
                    "cannot continue where it was. Fill it with the same data in the same order, "
                    "or load only the model's weights."
                )
        elif header["table"] is not None and (
            table is None
            or table.timeline.clock.shape != header["clock"].shape
            or (table.timeline.clock[:, HEAD] < header["clock"][:, HEAD]).any()
        ):
            raise CheckpointError(
                "This state is a position in a buffer that was being written, and holds no rows. "
                "Restore those first, with buffer.loads(); under Lightning, ReplayDataModule saves "
                "and restores them for you."
            )

    def _draft(self, saved: Mapping[str, Any], prefix: str, header: Any) -> Parts | None:
        contents, storage = self._contents, self._contents.storage
        current = contents.parts and contents.parts.table
        if header["table"] is None:
            return (
                None
                if current is None
                else contents.draft(current.schema, current.timeline.streams)
            )
        schema, streams = Schema.from_json(header["table"]["schema"]), len(header["clock"])
        own_streams = current.timeline.streams if current else storage.streams
        if header["ndim"] != storage.ndim or own_streams not in (None, streams):
            raise CheckpointError(
                f"The checkpoint has ndim={header['ndim']} and {streams} stream(s), and this "
                f"storage ndim={storage.ndim} and {own_streams or 'unset'}. Create it to match."
            )
        longest = int((header["clock"][:, HEAD] - header["clock"][:, TAIL]).max())
        if longest > storage.max_size // streams:
            raise CheckpointError(
                f"The checkpoint's rows need max_size={longest * streams} or more, and this "
                f"storage has {storage.max_size}."
            )
        if storage.holds_objects:
            return contents.draft(Schema([], {}), streams)
        if not schema.fields:
            if not header["rows"]:
                return None if current is None else contents.draft(current.schema, streams)
            first = Rows(saved[prefix + header["rows"][0]]["objects"][0])
            schema = current.schema if current else Schema.infer(first, 0, self._dtypes)
        faults = current.schema.differences(schema) if current else []
        for key, dtype in self._dtypes.items():
            found = lookup(key, schema.fields)
            if found is None or schema.fields[found].dtype != dtype:
                faults.append(f"dtypes= makes {spell(key)} {dtype}, which it is not there")
        if faults:
            raise CheckpointError(
                f"The checkpoint's rows do not fit this buffer: {'; '.join(faults)}. Load it into "
                "a new buffer."
            )
        return contents.draft(schema, streams)

    def _fill(self, parts: Parts, saved: Mapping[str, Any], prefix: str, header: Any) -> Any:
        """Write the rows anew. With another capacity they move; returns each stream's shift."""
        if header["table"] is None:
            return None
        table, clock = parts.table, header["clock"]
        timeline, moved = table.timeline, header["table"]["geometry"][1] != table.timeline.length
        shift = -clock[:, TAIL] % timeline.length * moved
        if table.twins is not None:
            table.twins.warned = True  # the saved cuts, which explain a mismatch, come too late
        timeline.clock[:, [HEAD, TAIL, FLOOR]] = (clock[:, FLOOR] + shift)[:, None]
        for name in header["rows"]:
            chunk = saved[prefix + name]
            columns, source = table.encode(self._columns(chunk, header["table"], table)), 0
            for stream, start, stop in chunk["runs"].tolist():
                for at in range(start, stop, timeline.length):
                    count, head = min(stop - at, timeline.length), timeline.clock[stream, HEAD]
                    edges = chunk["edges"][source : source + count]
                    table.append(columns, np.array([stream]), np.array([source]), count)
                    cells = timeline.cells_of(timeline.ids_between(stream, head, head + count))
                    timeline.edges[cells] |= edges
                    if head == clock[stream, FLOOR] + shift[stream]:
                        timeline.edges[cells[0]] = edges[0]
                    source += count
        if (timeline.clock[:, HEAD] != clock[:, HEAD] + shift).any():
            raise CheckpointError("The checkpoint's parts do not add up to the rows it lists.")
        timeline.clock[:, TAIL], timeline.clock[:, CLOSED] = (
            clock[:, TAIL] + shift,
            clock[:, CLOSED],
        )
        return shift if moved else None

    def _columns(self, chunk: Any, meta: Any, table: Table) -> Any:
        holds_objects = self._contents.storage.holds_objects
        if "objects" in chunk:
            objects = chunk["objects"]
            return {OBJECTS: objects} if holds_objects else table.schema.stack(objects)
        schema = Schema.from_json(meta["schema"])
        columns = chunks.columns_of(chunk, schema, [tuple(key) for key in meta["twins"]])
        count = len(chunk["edges"])
        return chunks.columns_to_objects(columns, schema, count) if holds_objects else columns

    def _commit(self, header: Any, fresh: Parts | None, priorities: list[Any], shift: Any) -> None:
        contents = self._contents
        counters, sampler = contents.counters, contents.sampler
        if isinstance(sampler, PrioritizedSampler) and "exponents" in header:
            sampler.alpha, sampler.beta = header["exponents"]
        if fresh is not None:
            contents.tickets.clear()
            for counter in (names.ERA, names.LOADS):
                counters[counter] += 1
            contents.publish(fresh)
        if header["rows"] is not None:
            for name, index in _COUNTERS.items():
                counters[index] = header[name]
        elif header["fingerprint"] is not None:
            counters[names.SAMPLED] = header["sampled"]
        if contents.parts is not None and contents.parts.planner.prioritized:
            table, planner, _, _ = contents.parts
            assert planner.tree is not None
            for part in priorities:
                bounds = (
                    part[name] + (0 if shift is None else shift) for name in ("starts", "stops")
                )
                planner.tree.update(table.timeline.ids_of_chunk(*bounds), part["values"])


def _hash(table: Table) -> str:
    """Users' checkpoints hold this value, so how it is computed is part of the format."""
    timeline, meta = table.timeline, table.directory.meta
    layout = {key: field.describe() for key, field in sorted(table.schema.fields.items())}
    digest = xxhash.xxh3_128()
    feed_hash(digest, [layout, timeline.length, timeline.clock[:, [HEAD, TAIL]]])
    if "digest" in meta:
        digest.update(meta["digest"].encode())
        digest.update(timeline.edges.data)
        return digest.hexdigest()
    steps = max(_HASHED_AT_ONCE // (timeline.streams * (table.width + 256)), 1)
    for _, starts, stops in timeline.chunks(steps):
        for value in chunks.export(table, starts, stops).values():
            feed_hash(digest, value)
    return digest.hexdigest()


def storage_for(path: str | Path) -> LazyMemmapStorage:
    """An empty storage that the checkpoint at ``path`` fits."""
    with opened(path) as saved:
        header = saved["0/buffer"]
        if header["table"] is None:
            raise CheckpointError(f"{path} holds no rows.")
    streams, length, _ = header["table"]["geometry"]
    twins = [tuple(key) for key in header["table"]["twins"]]
    return LazyMemmapStorage(streams * length, ndim=header["ndim"], share_next=twins or False)
