"""Every way to change a buffer's rows and priorities. Each checks all of its input first."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import is_tensor_collection

from rbpipe.arguments import Key, KeyLike
from rbpipe.batch import Batch, RowList
from rbpipe.sampling.samplers import PrioritizedSampler
from rbpipe.schema import Columns, Rows, Schema, Shape, lookup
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
from rbpipe.storage.table import as_bytes
from rbpipe.timeline import CLOSED, HEAD

_FIRST = np.zeros(1, np.int64)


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
                    return self._append(1, self._append_record, record, stream_number)
        slots = self._write([row] if self.contents.storage.holds_objects else row, 0, stream, mask)
        return slots if slots.ndim else int(slots)

    def extend(self, rows: Any, stream: Any) -> torch.Tensor:
        return self._write(rows, 1, stream, None)

    def _append(self, rows: int, action: Callable[..., Any], *args: Any) -> Any:
        """Run an append when the limiter allows it."""
        contents = self.contents
        if contents.limiter is None:
            result = self._try_append(rows, action, args)
        else:
            deadline = deadline_after(contents.limiter.timeout)
            what = "the rate limiter to allow a write; nothing was written"
            result = contents.waiters.wait(
                lambda: self._try_append(rows, action, args), deadline, what
            )
        contents.waiters.wake()
        return result

    def _try_append(self, rows: int, action: Callable[..., Any], args: Any) -> Any:
        contents = self.contents
        with contents.lock:
            counters, limiter = contents.counters, contents.limiter
            if contents.closed or contents.read_only or counters[FINISHED]:
                contents.check_writable()
                raise BufferFinished("finish() was called, so the buffer takes no more rows.")
            if limiter is not None and not limiter._may_write(counters, len(contents), rows):
                return None
            contents.before_rows_change(rows)
            result = contents.change(action, *args)
            counters[WRITTEN] += rows
            return result

    def _append_record(self, record: bytes, stream: int) -> int:
        table, planner, _, _ = self.contents.parts  # type: ignore[misc]
        slot = table.append_record(record, stream)
        if planner.tree is not None:
            planner.tree.admit(_FIRST + stream if stream else _FIRST)
        return slot

    def _write(self, data: Any, time_dims: int, stream: Any, mask: Any) -> torch.Tensor:
        contents = self.contents
        contents.check_writable()
        stream_dims = stream_axes(self._flat, stream, mask)
        with contents.lock:
            parts = contents.parts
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
        write = (schema, total, columns, streams, picked * count, count, priorities)
        slots = self._append(len(streams) * count, self._append_columns, *write)
        if slots is False:
            return self._write(data, time_dims, stream, mask)
        return torch.from_numpy(slots.reshape((len(streams),) * stream_dims + (count,) * time_dims))

    def _columns(
        self, data: Any, stream_dims: int, time_dims: int, schema: Schema | None
    ) -> tuple[Schema | None, Columns, Shape]:
        """The write as checked columns. The schema is None if it holds no row."""
        if self.contents.storage.holds_objects:
            if isinstance(data, str | bytes) or (type(data) is dict and time_dims):
                raise TypeError(
                    "extend() on a ListStorage takes a list of rows. For one, use add()."
                )
            objects = [independent(row) for row in data]
            return Schema([], {}) if objects else None, {OBJECTS: objects}, (len(objects),)
        if time_dims and isinstance(data, list):
            if not data:
                return None, {}, (0,)
            if isinstance(data[0], Mapping) or is_tensor_collection(data[0]):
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

    def _append_columns(
        self,
        schema: Schema,
        total: int,
        columns: Columns,
        streams: np.ndarray,
        sources: np.ndarray,
        count: int,
        priorities: np.ndarray | None,
    ) -> Any:
        contents = self.contents
        if contents.parts is None:
            contents.publish(contents.draft(schema, total))
        assert contents.parts is not None
        table, planner, _, _ = contents.parts
        timeline = table.timeline
        if schema is not table.schema and (
            schema.differences(table.schema) or total != timeline.streams
        ):
            contents.counters[WRITTEN] -= len(streams) * count
            return False  # another writer's first rows came first: check against those
        columns = table.encode(columns)
        turns = self._wrap_points(contents.parts, columns, streams, sources, count)
        if turns is not None:
            order = (sources[:, None] + (np.arange(count) + turns[:, None]) % count).ravel()
            columns = {key: column[order] for key, column in columns.items()}
            priorities = None if priorities is None else priorities[order]
            for stream, turn in zip(streams, turns, strict=True):
                timeline.restart(stream, timeline.clock[stream, HEAD] + turn)
        table.append(columns, streams, sources, count)
        slots = timeline.newest_slots(streams, count)
        if planner.tree is not None:
            planner.tree.admit(streams)
            if priorities is not None:
                planner.tree.update(timeline.ids_in(slots.ravel()), priorities)
        if table.text is not None and table.text.overgrown:
            table.sweep_text()
        return slots if turns is None else np.sort(slots)

    def _wrap_points(
        self, parts: Parts, columns: Columns, streams: np.ndarray, sources: np.ndarray, count: int
    ) -> np.ndarray | None:
        """For a write that fills an empty ring exactly, where each stream's oldest row is."""
        timeline = parts.table.timeline
        if count != timeline.length or len(streams) != timeline.streams or len(timeline):
            return None
        if not self.contents.needs_episodes:
            return None

        def read(key: Key, rows: np.ndarray) -> np.ndarray:
            return as_bytes(columns[key][rows]).cpu().numpy()

        rule, steps = parts.table.rule, np.arange(count)
        turns = np.array([rule.wrap_point(read, source + steps) for source in sources])
        return turns if turns.any() else None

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
        with contents.lock:
            last = last[self._written().table.timeline.holds(ids[last])]
            if len(last):
                contents.before_rows_change(None)
                contents.change(self._update, ids[last], {k: c[last] for k, c in columns.items()})
        return len(last)

    def _update(self, ids: np.ndarray, columns: Columns) -> None:
        table, planner, _, _ = self._written()
        table.update(ids, table.encode(columns))
        if planner.tree is not None and not columns.keys().isdisjoint(table.rule.keys):
            planner.tree.edges_changed(ids)
        if table.text is not None and table.text.overgrown:
            table.sweep_text()

    def _written(self) -> Parts:
        with self.contents.lock:
            self.contents.check_open()
            if self.contents.parts is None:
                raise IndexError("The buffer has never held a row, so there is none to update.")
            return self.contents.parts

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
        with contents.lock:
            table, planner, _, _ = contents.parts or self._written()
            ids = rows.ravel()
            if not by_id:
                slots, ids = ids, table.timeline.ids_in(ids)
                check_occupied(slots, ids)
            assert planner.tree is not None
            contents.arena.announce_change()
            contents.change(planner.tree.update, ids, priorities)

    def end_episodes(self, stream: Any) -> None:
        contents = self.contents
        contents.check_writable()
        if self._flat and stream is not None:
            raise ValueError("stream= needs a storage with ndim=2.")
        with contents.lock:
            if contents.parts is not None:
                timeline = contents.parts.table.timeline
                chosen = (
                    slice(None) if stream is None else choose_streams(timeline.streams, stream)[1]
                )
                timeline.clock[chosen, CLOSED] = 1

    def empty(self) -> None:
        contents = self.contents
        contents.check_writable()
        with contents.lock:
            if contents.parts is not None:
                contents.tickets.clear()
                contents.before_rows_change(None)
                contents.counters[ERA] += 1
                contents.change(self._clear, contents.parts)
        contents.waiters.wake()

    def _clear(self, parts: Parts) -> None:
        parts.table.clear()
        if parts.planner.tree is not None:
            parts.planner.tree.rebuild()
