"""Every way to change a buffer's rows and priorities. Each checks all of its input first."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import is_tensor_collection

from rbpipe.arguments import Key, KeyLike
from rbpipe.atomic import Change
from rbpipe.batch import Batch, RowList, cuts_of
from rbpipe.episodes import EpisodeRule
from rbpipe.sampling.samplers import PrioritizedSampler
from rbpipe.schema import Columns, Rows, Schema, Shape, is_one_array, is_record, lookup
from rbpipe.state.addressing import (
    check_occupied,
    choose_streams,
    first_steps_if_per_slice,
    integers,
    own_row_ids,
    priorities_for,
    stream_axes,
)
from rbpipe.state.contents import Contents, Parts
from rbpipe.state.limiter import BufferFinished, deadline_after
from rbpipe.storage.counters import ERA, FINISHED, WRITTEN
from rbpipe.storage.objects import OBJECTS, independent
from rbpipe.storage.table import Table
from rbpipe.timeline import Runs

_FIRST = np.zeros(1, np.int64)


class _Write(NamedTuple):
    """Checked rows: ``count`` for each stream, from its ``sources`` row of the columns on."""

    schema: Schema
    total_streams: int
    columns: Columns
    streams: np.ndarray
    sources: np.ndarray
    count: int  # type: ignore[assignment]
    priorities: np.ndarray | None
    cuts: np.ndarray | None


class _LaidOutMeanwhile(Exception):
    """Another writer or a load has replaced the table that a write was checked against."""


class Writer:
    def __init__(self, contents: Contents, dtypes: dict[Key, torch.dtype], priority_key: Key):
        self.contents, self.dtypes, self.priority_key = contents, dtypes, priority_key
        self._prioritized = isinstance(contents.sampler, PrioritizedSampler)
        self._flat = contents.storage.ndim == 1

    def add(self, row: Any, stream: Any, mask: Any) -> Any:
        parts = self.contents.parts
        single = stream is None if self._flat else type(stream) is int
        if single and mask is None and parts is not None:
            table, stream_number = parts.table, stream or 0
            packable = table.pack is not None and not self._priority_field(table.schema)
            if packable and 0 <= stream_number < table.timeline.streams:
                record = table.pack(row)  # type: ignore[misc]
                if record is not None:
                    try:
                        return self._append(1, self._append_record, table, record, stream_number)
                    except _LaidOutMeanwhile:
                        pass
        slots = self._write([row] if self.contents.storage.holds_objects else row, 0, stream, mask)
        return slots if slots.ndim else int(slots)

    def extend(self, rows: Any, stream: Any) -> torch.Tensor:
        return self._write(rows, 1, stream, None)

    def _change(self, prepare: Callable[..., Any], *args: Any) -> Any:
        self.contents.check_not_interrupting()
        return self.contents.change(prepare, *args)

    def _append(self, rows: int, prepare: Callable[..., Any], *args: Any) -> Any:
        """Make an append when the limiter allows it."""
        contents = self.contents
        if contents.limiter is None:
            return self._change(self._try_append, rows, prepare, args)
        return contents.waiters.wait(
            lambda: self._change(self._try_append, rows, prepare, args),
            deadline_after(contents.limiter.timeout),
            "the rate limiter to allow a write; nothing was written",
        )

    def _try_append(self, change: Change, rows: int, prepare: Callable[..., Any], args: Any) -> Any:
        contents = self.contents
        counters, limiter = contents.counters, contents.limiter
        if contents.closed or contents.read_only or counters[FINISHED]:
            contents.check_writable()
            raise BufferFinished("finish() was called, so the buffer takes no more rows.")
        if limiter is not None and not limiter._may_write(counters, contents.held(), rows):
            return None
        contents.before_rows_change(change, rows)
        result = prepare(change, *args)
        change.put(counters, WRITTEN, counters[WRITTEN] + rows)
        return result

    def _append_record(self, change: Change, table: Table, record: bytes, stream: int) -> int:
        parts = self.contents.parts
        if parts is None or parts.table is not table:
            raise _LaidOutMeanwhile
        slot = table.append_record(change, record, stream)
        if parts.planner.tree is not None:
            parts.planner.tree.admit(change, _FIRST + stream if stream else _FIRST)
        return slot

    def _write(self, data: Any, time_dims: int, stream: Any, mask: Any) -> torch.Tensor:
        contents = self.contents
        contents.check_writable()
        stream_dims = stream_axes(self._flat, stream, mask)
        parts = contents.current()
        known = parts and parts.table.schema
        schema, columns, lead = self._columns(data, stream_dims, time_dims, known)
        count = lead[-1] if time_dims else 1
        if schema is None:
            return torch.zeros(lead, dtype=torch.int64)
        total = parts.table.timeline.streams if parts else contents.storage.streams
        total, streams, picked = (
            (1, _FIRST, _FIRST)
            if self._flat
            else choose_streams(total, stream, mask, lead[0] if stream_dims else None)
        )
        if not len(streams):
            return torch.zeros(0, dtype=torch.int64)
        priorities = self._written_priorities(schema, columns, picked, count)
        if known is None and not time_dims and contents.needs_episodes:
            _refuse_whole_episode(contents.rule_for(schema), schema, columns)
        write = _Write(
            schema, total, columns, streams, picked * count, count, priorities, cuts_of(data)
        )
        try:
            slots = self._append(len(streams) * count, self._append_columns, write)
        except _LaidOutMeanwhile:
            return self._write(data, time_dims, stream, mask)
        self._sweep_text()
        return torch.from_numpy(slots.reshape((len(streams),) * stream_dims + (count,) * time_dims))

    def _columns(
        self, data: Any, stream_dims: int, time_dims: int, schema: Schema | None
    ) -> tuple[Schema | None, Columns, Shape]:
        """The write as checked columns. The schema is None if it holds no row."""
        if self.contents.storage.holds_objects:
            is_one_row = isinstance(data, Mapping | str | bytes) or is_record(data)
            if is_one_row and not is_tensor_collection(data):
                raise TypeError(
                    "extend() on a ListStorage takes a list of rows. For one, use add()."
                )
            objects = [independent(row) for row in data]
            return Schema([], {}) if objects else None, {OBJECTS: objects}, (len(objects),)
        if time_dims and isinstance(data, list):
            if not data:
                return None, {}, (0,)
            if _has_fields(data, schema):
                return self._stack(data, stream_dims, schema)
        rows = Rows(data)
        lead = rows.leading(stream_dims + time_dims)
        if 0 in lead:
            return None, {}, lead
        schema = schema or Schema.infer(rows, len(lead), self.dtypes)
        return schema, schema.conform(rows, lead), lead

    def _stack(
        self, data: Sequence[Any], stream_dims: int, schema: Schema | None
    ) -> tuple[Schema, Columns, Shape]:
        if stream_dims:
            raise ValueError("A list of rows is one stream's. Say which, with stream=.")
        schema = schema or Schema.infer(Rows(data[0]), 0, self.dtypes)
        return schema, schema.stack(data), (len(data),)

    def _priority_field(self, schema: Schema) -> Key | None:
        return lookup(self.priority_key, schema.fields) if self._prioritized else None

    def _written_priorities(
        self, schema: Schema, columns: Columns, picked: np.ndarray, count: int
    ) -> np.ndarray | None:
        """The checked priorities that the ``picked`` streams' rows bring along, if they do."""
        if not (key := self._priority_field(schema)):
            return None
        rows = (picked[:, None] * count + np.arange(count)).ravel()
        return priorities_for(columns[key][rows], (len(rows),), schema.nodes[()])

    def _append_columns(self, change: Change, write: _Write) -> np.ndarray:
        contents = self.contents
        schema, total, columns, streams, sources, count, priorities, cuts = write
        parts = contents.parts or contents.draft(change, schema, total)
        table, tree, timeline = parts.table, parts.planner.tree, parts.table.timeline
        if schema is not table.schema and (
            schema.differences(table.schema) or total != timeline.streams
        ):
            raise _LaidOutMeanwhile
        columns = table.encode(columns)
        placement = table.make_room(change, streams, sources, count)
        turns = self._wrap_points(table, columns, write)
        if turns is not None:
            order = (sources[:, None] + (np.arange(count) + turns[:, None]) % count).ravel()
            columns = {key: column[order] for key, column in columns.items()}
            priorities = None if priorities is None else priorities[order]
            cuts = None if cuts is None else cuts[order]
            placement = placement._replace(positions=placement.positions + turns)
            timeline.restart(change, streams, placement.positions)
        table.append(change, columns, placement if cuts is None else placement._replace(cuts=cuts))
        ends = placement.positions + placement.counts
        if tree is not None:
            tree.admit(change, streams)
            if priorities is not None:
                written = Runs((ends - count) * total + streams, np.full(len(streams), count))
                tree.update(change, timeline.ids_of(written), priorities)
        if parts is not contents.parts:
            contents.publish(change, parts)
        slots = timeline.slots_before(streams, ends, count)
        return slots if turns is None else np.sort(slots)

    def _wrap_points(self, table: Table, columns: Columns, write: _Write) -> np.ndarray | None:
        """For a write that fills an empty ring exactly, where each stream's oldest row is."""
        timeline = table.timeline
        if write.count != timeline.length or len(write.streams) != timeline.streams:
            return None
        if len(timeline) or not self.contents.needs_episodes:
            return None
        turns = table.rule.wrap_points(columns, timeline.streams, write.count)
        return turns if turns.any() else None

    def _sweep_text(self, always: bool = False) -> None:
        def sweep() -> None:
            parts = self.contents.parts
            if parts and parts.table.text is not None and (always or parts.table.text.overgrown):
                parts.table.sweep_text()

        parts = self.contents.parts
        if parts is not None and parts.table.text is not None:
            self.contents.hold(sweep)

    def update_rows(self, batch: Any, keys: KeyLike | Sequence[KeyLike]) -> int:
        contents = self.contents
        contents.check_writable()
        if contents.storage.holds_objects:
            raise TypeError("update_rows writes fields, and ListStorage knows no fields.")
        table = self._written().table
        schema = table.schema
        ids = own_row_ids(batch, schema.nodes.get((), ()))
        fields = schema.fields_under(keys, "update_rows")
        table.check_updatable(fields)
        self._written().reader.check_writable_back(batch, fields)
        rows = Rows.pick(batch, fields)
        columns = schema.conform(rows, ids.shape, fields)
        ids = ids.ravel()
        last = len(ids) - 1 - np.unique(ids[::-1], return_index=True)[1]

        def prepare(change: Change) -> int:
            table, planner, _, _ = self._written()
            held = last[table.timeline.holds(ids[last])]
            if len(held):
                contents.before_rows_change(change, None)
                encoded = table.encode({key: column[held] for key, column in columns.items()})
                table.update(change, ids[held], encoded)
                if planner.tree is not None and not columns.keys().isdisjoint(table.rule.keys):
                    planner.tree.edges_changed(change, ids[held])
            return len(held)

        updated = self._change(prepare)
        self._sweep_text()
        return updated

    def _written(self) -> Parts:
        parts = self.contents.current()
        self.contents.check_open()
        if parts is None:
            raise IndexError("The buffer has never held a row, so there is none to update.")
        return parts

    def update_priority(self, target: Any, priority: Any) -> None:
        contents = self.contents
        if not self._prioritized:
            raise TypeError(
                f"{type(contents.sampler).__name__} has no priorities. Use PrioritizedSampler or "
                "PrioritizedSliceSampler."
            )
        parts = contents.parts or self._written()
        row_dims = parts.table.schema.nodes.get((), ())
        by_id = isinstance(target, (Batch, RowList, Mapping))
        rows = own_row_ids(target, row_dims) if by_id else integers(target, "Slots")
        if contents.sampler._slices is not None:
            rows = first_steps_if_per_slice(rows, priority)
        priorities = priorities_for(priority, rows.shape, row_dims)
        self._change(self._set_priorities, rows.ravel(), by_id, priorities)

    def _set_priorities(
        self, change: Change, rows: np.ndarray, by_id: bool, priorities: np.ndarray
    ) -> None:
        table, planner, _, _ = self.contents.parts or self._written()
        ids = rows if by_id else table.timeline.ids_in(rows)
        if not by_id:
            check_occupied(rows, ids)
        assert planner.tree is not None
        self.contents.arena.announce(change)
        planner.tree.update(change, ids, priorities)

    def end_episodes(self, stream: Any) -> None:
        contents = self.contents
        contents.check_writable()
        if self._flat and stream is not None:
            raise ValueError("stream= needs a storage with ndim=2.")

        def prepare(change: Change) -> None:
            if contents.parts is not None:
                timeline = contents.parts.table.timeline
                timeline.end_episodes(change, choose_streams(timeline.streams, stream)[1])

        contents.change(prepare)

    def empty(self) -> None:
        contents = self.contents
        contents.check_writable()

        def prepare(change: Change) -> None:
            if contents.parts is not None:
                table, planner, _, _ = contents.parts
                contents.announce_rows(change)
                change.put(contents.counters, ERA, contents.counters[ERA] + 1)
                table.clear(change)
                if planner.tree is not None:
                    planner.tree.rebuild(change)

        self._change(prepare)
        self._sweep_text(always=True)


def _has_fields(rows: list[Any], schema: Schema | None) -> bool:
    """Whether a list holds rows with named fields, and is not itself one bare array."""
    first = rows[0]
    if isinstance(first, Mapping) or is_tensor_collection(first):
        return True
    return is_record(first) and (not schema.bare if schema else not is_one_array(first))


def _refuse_whole_episode(rule: EpisodeRule, schema: Schema, columns: Columns) -> None:
    """One row whose every field has an axis, and whose flags are set only at the end of that."""
    lengths = {field.shape[:1] for field in schema.fields.values()}
    flags = [columns[key][0] for key in rule.ends]
    if not flags or len(lengths) > 1 or lengths & {(), (0,), (1,)}:
        return
    if any(flag[-1].any() for flag in flags) and not any(flag[:-1].any() for flag in flags):
        raise ValueError(
            f"This looks like a whole episode of {len(flags[0])} steps, and add() would store it "
            "as one row. Write it with extend(). If the axis counts agents, use extend([row])."
        )
