"""One buffer's contents as parts, and back."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rbpipe.arguments import Key, spell
from rbpipe.atomic import Change, atomically
from rbpipe.checkpoint import chunks, fingerprints, folder
from rbpipe.checkpoint.folder import CheckpointError
from rbpipe.sampling.samplers import PrioritizedSampler
from rbpipe.sampling.tree import first_invalid
from rbpipe.schema import Rows, Schema, lookup
from rbpipe.state.contents import Contents, Parts
from rbpipe.storage import counters as names
from rbpipe.storage.kinds import LazyMemmapStorage
from rbpipe.storage.objects import OBJECTS
from rbpipe.storage.table import Placement, Table
from rbpipe.timeline import CLOSED, CUT, FIRST, FLOOR, HEAD, TAIL, Runs, ranges

_COUNTERS = {
    "written": names.WRITTEN,
    "sampled": names.SAMPLED,
    "finished": names.FINISHED,
    "drawn": names.DRAWN,
    "live": names.LIVE,
}
_RESTORED = (names.ERA, names.LOADS, names.WRITTEN, names.SAMPLED)
_PRIORITIES_PER_PART = 1 << 16


class Restored(NamedTuple):
    """How things will stand once a load is committed."""

    same_places: bool  # whether rows keep their ids and slots, as a saved position needs
    era: tuple[int, int]
    written: int
    sampled: int


class Snapshots:
    """Saves and restores one ``Contents``. Without its rows, a save keeps their fingerprint."""

    def __init__(self, contents: Contents, dtypes: Mapping[Key, Any]) -> None:
        self._contents, self._dtypes = contents, dtypes
        self._fingerprint = (-1, "")

    def fingerprint(self) -> str:
        """A hash of the rows held and their order. The caller holds the lock."""
        parts, version = self._contents.parts, self._contents.counters[names.ROW_VERSION]
        if self._fingerprint[0] != version:
            self._fingerprint = version, fingerprints.of(parts.table) if parts else ""
        return self._fingerprint[1]

    def _is_ours(self, fingerprint: str | None) -> bool:
        parts = self._contents.parts
        if fingerprint == self.fingerprint():
            return True
        return parts is not None and any(
            fingerprint == fingerprints.by_first_rule(parts.table, with_cuts)
            for with_cuts in (True, False)
        )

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
        if contents.nstep is not None:
            header["views"] = contents.view_names
            header["horizon"] = {"n": contents.nstep.n, "gamma": contents.nstep.gamma}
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
                        values = planner.tree.priorities(timeline.ids_between(starts, stops))
                        header["priorities"].append(name := f"priorities-{number}")
                        yield prefix + name, {"starts": starts, "stops": stops, "values": values}
        yield f"{prefix}buffer", header

    def restore(self, change: Change, saved: Mapping[str, Any], prefix: str) -> Restored:
        """Read and check everything, and prepare to take it on. The caller holds the lock."""
        contents, header = self._contents, saved[f"{prefix}buffer"]
        contents.check_open()
        rebuild = header["rows"] is not None and not contents.read_only
        if not rebuild:
            self._check_same_rows(header)
        parts = self._draft(change, saved, prefix, header) if rebuild else contents.parts
        shift = self._fill(parts, saved, prefix, header) if rebuild and parts else None
        contents.arena.announce(change, to_rows=rebuild)
        self._restore_settings(change, header)
        counters = {index: contents.counters[index] for index in _RESTORED}
        if header["rows"] is not None:
            counters |= {index: header[name] for name, index in _COUNTERS.items()}
        elif header["fingerprint"] is not None:
            counters[names.SAMPLED] = header["sampled"]
        if parts is not None:
            priorities = [saved[prefix + name] for name in header["priorities"]]
            self._restore_priorities(change, parts, priorities, shift, fresh=rebuild)
            if rebuild:
                counters[names.ERA] += 1
                counters[names.LOADS] += 1
                contents.publish(change, parts)
        for index, value in counters.items():
            change.put(contents.counters, index, value)
        contents.waiters.wake(change)
        era = counters[names.ERA], counters[names.LOADS]
        return Restored(shift is None, era, counters[names.WRITTEN], counters[names.SAMPLED])

    def _restore_settings(self, change: Change, header: Any) -> None:
        """Those that a run anneals."""
        sampler, nstep = self._contents.sampler, self._contents.nstep
        if isinstance(sampler, PrioritizedSampler) and "exponents" in header:
            exponents = zip((names.ALPHA, names.BETA), header["exponents"], strict=True)
            sampler._put_exponents(change, dict(exponents))
        if nstep is not None and header.get("views") == self._contents.view_names:
            change.assign(nstep, **header["horizon"])

    def _restore_priorities(
        self, change: Change, parts: Parts, priorities: list[Any], shift: Any, fresh: bool
    ) -> None:
        if any(first_invalid(part["values"]) >= 0 for part in priorities):
            raise CheckpointError("The checkpoint holds a priority that is not valid.")
        tree, timeline = parts.planner.tree, parts.table.timeline
        if tree is None:
            return
        if fresh:
            atomically(tree.rebuild)
        for part in priorities if parts.planner.prioritized else ():
            bounds = (part[name] + (0 if shift is None else shift) for name in ("starts", "stops"))
            if fresh:
                atomically(tree.update, timeline.ids_between(*bounds), part["values"])
            else:
                tree.update(change, timeline.ids_between(*bounds), part["values"])

    def _check_same_rows(self, header: Any) -> None:
        contents = self._contents
        table = contents.parts and contents.parts.table
        if header["rows"] is not None and not self._is_ours(header["fingerprint"]):
            raise CheckpointError(
                "This buffer is a read-only dataset, and the checkpoint holds other rows. "
                "Load it into a buffer with LazyTensorStorage or LazyMemmapStorage."
            )
        if header["fingerprint"] is not None:
            if not self._is_ours(header["fingerprint"]):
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

    def _draft(
        self, change: Change, saved: Mapping[str, Any], prefix: str, header: Any
    ) -> Parts | None:
        contents, storage = self._contents, self._contents.storage
        current = contents.parts and contents.parts.table
        if header["table"] is None:
            return (
                None
                if current is None
                else contents.draft(change, current.schema, current.timeline.streams)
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
            return contents.draft(change, Schema([], {}), streams)
        if not schema.fields:
            if not header["rows"]:
                return None if current is None else contents.draft(change, current.schema, streams)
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
        return contents.draft(change, schema, streams)

    def _fill(self, parts: Parts, saved: Mapping[str, Any], prefix: str, header: Any) -> Any:
        """Write the rows anew. With another capacity they move; returns each stream's shift."""
        if header["table"] is None:
            return None
        table, clock = parts.table, header["clock"]
        timeline, moved = table.timeline, header["table"]["geometry"][1] != table.timeline.length
        shift = -clock[:, TAIL] % timeline.length * moved
        if table.twins is not None:
            table.twins.warned = True  # the saved cuts, which explain a mismatch, come too late
        # A reader that knows no keys of its own trusts the saver's, unless flags are per agent.
        single = all(table.schema.fields[key].shape in ((), (1,)) for key in table.rule.ends)
        taken_over = CUT | FIRST * (isinstance(self._contents.storage, _AsSaved) and single)
        floors = np.maximum(clock[:, FLOOR], clock[:, HEAD] - timeline.cells)
        timeline.clock[:, [HEAD, TAIL, FLOOR]] = (floors + shift)[:, None]
        for name in header["rows"]:
            chunk = saved[prefix + name]
            columns = table.encode(self._columns(chunk, header["table"], table))
            _append_chunk(table, chunk, columns, floors, shift, taken_over)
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


def _append_chunk(
    table: Table, chunk: Any, columns: Any, floors: Any, shift: Any, taken_over: int
) -> None:
    """Episode ends follow from the rows by this table's rule, and from some saved edge bits."""
    timeline, (streams, starts, stops) = table.timeline, chunk["runs"].T
    ends = np.cumsum(stops - starts)
    counts = stops - np.maximum(starts, floors[streams])
    streams, sources, counts = (each[counts > 0] for each in (streams, ends - counts, counts))
    heads = timeline.clock[streams, HEAD]
    if (counts > timeline.cells).any() or ends[-1] != len(chunk["edges"]):
        raise CheckpointError("The checkpoint's parts do not add up to the rows it lists.")
    atomically(table.append, columns, Placement(streams, sources, counts, heads))
    firsts = heads * timeline.streams + streams
    cuts = chunk["edges"][ranges(sources, counts)] & np.uint8(taken_over)
    if cuts.any():
        timeline.edges[timeline.cells_of(timeline.ids_of(Runs(firsts, counts)))] |= cuts
    oldest = heads == floors[streams] + shift[streams]
    timeline.edges[timeline.cells_of(firsts[oldest])] = chunk["edges"][sources[oldest]]


class _AsSaved(LazyMemmapStorage):
    """Keeps the episodes of a checkpoint, whichever keys its sampler ended them by."""


def storage_for(path: str | Path) -> LazyMemmapStorage:
    """An empty storage that the checkpoint at ``path`` fits."""
    header = folder.read(path, lambda saved: saved["0/buffer"])
    if header["table"] is None:
        raise CheckpointError(f"{path} holds no rows.")
    streams, length, _ = header["table"]["geometry"]
    twins = [tuple(key) for key in header["table"]["twins"]]
    return _AsSaved(streams * length, ndim=header["ndim"], share_next=twins or False)
