"""What users pass to ``add`` and ``extend``, checked in full and turned into columns."""

import math
import struct
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict, is_tensor_collection

from rbpipe.batch import Batch
from rbpipe.rows.convert import NUMPY_DTYPES, integers, on_host
from rbpipe.rows.episodes import EpisodeRule
from rbpipe.rows.schema import Columns, Leaves, Schema, Shape, is_one_array, is_record, some_rows
from rbpipe.sampling.token_budget import check_rows
from rbpipe.storage.columns.objects import OBJECTS, independent
from rbpipe.storage.table import Table, Values
from rbpipe.store.config import Config
from rbpipe.store.indexing import own_row_ids, priorities_for

# From a write, whether it has an axis of time, its `stream`, and whether it must be small: its
# values, the streams, the steps and the shape of the slots. None if it needs the full check.
Packer: TypeAlias = Callable[[Any, int, Any, bool], tuple[Values, np.ndarray, int, Shape] | None]

_FIRST_STREAM, _BYTE = np.zeros(1, np.int64), np.dtype(np.uint8)
_MOST_BYTES_IN_A_BLOCK = 1 << 17  # beyond that, the extra copy costs more than finding addresses
# For each column type, the Python scalar that it takes. `pack` raises on one that is out of range.
_SCALARS: dict[torch.dtype, dict[type, Callable[[Any], Any]]] = {
    torch.float32: {float: struct.Struct("=f").pack},
    torch.float64: {float: struct.Struct("=d").pack},
    torch.int64: {int: struct.Struct("=q").pack},
    torch.bool: {bool: struct.Struct("=?").pack},
}


class Write(NamedTuple):
    """Checked rows: ``steps`` for each of the ``streams`` in turn."""

    schema: Schema
    total_streams: int
    streams: np.ndarray
    steps: int
    shape: Shape  # of the slots to return
    columns: Columns
    priorities: np.ndarray | None = None
    cuts: np.ndarray | None = None  # the rows that must begin an episode
    packed: Values | None = None  # in place of the columns, if the rows had just the stored types

    @classmethod
    def of_packed(
        cls, table: Table, values: Values, streams: np.ndarray, steps: int, shape: Shape
    ) -> "Write":
        return cls(table.schema, table.timeline.streams, streams, steps, shape, {}, packed=values)

    def of_rows(self, rows: np.ndarray) -> "Write":
        priorities, cuts = (
            own if own is None else own[rows] for own in (self.priorities, self.cuts)
        )
        return self._replace(
            columns=some_rows(self.columns, rows), priorities=priorities, cuts=cuts
        )


def checked_write(
    config: Config,
    known: Schema | None,
    total: int | None,
    data: Any,
    time_dims: int,
    stream: Any,
    mask: Any,
) -> Write | Shape:
    """A write to a buffer of that schema and so many streams. If it has no row, just its shape."""
    flat = config.storage.ndim == 1
    if flat and (stream is not None or mask is not None):
        raise ValueError("stream= and mask= need a storage with ndim=2.")
    stream_dims = int(not flat and (stream is None or np.ndim(stream) > 0))
    schema, columns, lead = _columns(config, data, stream_dims, time_dims, known)
    if schema is None:
        return lead
    steps, streams = lead[-1] if time_dims else 1, _FIRST_STREAM
    if flat:
        total = 1
    else:
        total, streams = choose_streams(total, stream, lead[0] if stream_dims else None)
    cuts = data.unmarked_starts if isinstance(data, Batch) else None
    if mask is not None:
        picked = _unmasked(mask, len(streams))
        streams, columns = streams[picked], some_rows(columns, picked)
        cuts = cuts if cuts is None else cuts[picked]
    if not len(streams):
        return (0,)
    if config.token_budget:
        check_rows(columns, config.token_budget)
    priorities = None
    if config.prioritized and (key := config.priority_field(schema)):
        priorities = priorities_for(columns[key], (len(streams) * steps,), schema.nodes[()])
    if known is None and not time_dims and config.needs_episodes:
        _refuse_whole_episode(config.rule_for(schema), schema, columns)
    shape = (len(streams),) * stream_dims + (steps,) * time_dims
    return Write(schema, total, streams, steps, shape, columns, priorities, cuts)


def fields_to_update(
    config: Config, schema: Schema, batch: Any, keys: Any, check: Callable[..., None]
) -> tuple[np.ndarray, Columns]:
    """The rows and values of ``update_rows``. ``check`` refuses what a view has made."""
    if config.storage.holds_objects:
        raise TypeError("update_rows writes fields, and ListStorage knows no fields.")
    ids = own_row_ids(batch, schema.batch_dims(()))
    fields = schema.fields_under(keys, "update_rows")
    check(batch, fields, ids.ndim)
    columns = schema.conform(Leaves.pick(batch, fields, schema.ragged, ids.ndim), ids.shape, fields)
    check_rows(columns, config.token_budget)
    return ids.ravel(), columns


def choose_streams(
    total: int | None, stream: Any, given: int | None = None
) -> tuple[int, np.ndarray]:
    """The number of streams, and those that a call with ``given`` parts means."""
    if total is None:
        if stream is not None or given is None:
            raise ValueError(
                "The first write names a stream, so it does not show how many there are. Say so: "
                "LazyTensorStorage(max_size, ndim=2, streams=...)."
            )
        total = given
    streams = np.arange(total) if stream is None else integers(stream, "Streams").flatten()
    if stream is not None:
        if len(outside := streams[(streams < 0) | (streams >= total)]):
            raise IndexError(f"There is no stream {outside[0]}: the storage has 0 to {total - 1}.")
        if len(streams) > 1 and len(np.unique(streams)) < len(streams):
            raise ValueError(f"stream={streams.tolist()} names a stream twice.")
    if given is not None and given != len(streams):
        raise ValueError(
            f"The write has {given} streams along its first axis, where {len(streams)} are "
            "expected. To write only some, name them with stream=."
        )
    return total, streams


def _unmasked(mask: Any, streams: int) -> np.ndarray:
    flags = on_host(mask)
    if flags.dtype != bool or flags.size != streams:
        raise ValueError(
            f"mask needs {streams} booleans, one a stream, and is {flags.dtype} of shape "
            f"{list(flags.shape)}."
        )
    return np.flatnonzero(flags)


def _columns(
    config: Config, data: Any, stream_dims: int, time_dims: int, schema: Schema | None
) -> tuple[Schema | None, Columns, Shape]:
    """The schema is None if there is no row."""
    if config.storage.holds_objects:
        data = data if time_dims else [data]
        is_one_row = isinstance(data, Mapping | str | bytes) or is_record(data)
        if is_one_row and not is_tensor_collection(data):
            raise TypeError("extend() on a ListStorage takes a list of rows. For one, use add().")
        objects = [independent(row) for row in data]
        return Schema([], {}) if objects else None, {OBJECTS: objects}, (len(objects),)
    ragged = schema.ragged if schema else config.storage.ragged
    if ragged and time_dims and not stream_dims and isinstance(data, LazyStackedTensorDict):
        data = list(data.unbind(0))
    if time_dims and isinstance(data, list):
        if not data:
            return None, {}, (0,)
        if _has_fields(data[0], schema):
            if stream_dims:
                raise ValueError("A list of rows is one stream's. Say which, with stream=.")
            schema = schema or Schema.infer(Leaves(data[0], ragged), 0, config.dtypes)
            return schema, schema.stack(data), (len(data),)
    leaves = Leaves(data, ragged, stream_dims + time_dims)
    lead = leaves.leading(stream_dims + time_dims)
    if 0 in lead:
        return None, {}, lead
    schema = schema or Schema.infer(leaves, len(lead), config.dtypes)
    return schema, schema.conform(leaves, lead), lead


def _has_fields(row: Any, schema: Schema | None) -> bool:
    """Whether an item of a list is a row with named fields, and not part of one bare array."""
    if isinstance(row, Mapping) or is_tensor_collection(row):
        return True
    return is_record(row) and (not schema.bare if schema else not is_one_array(row))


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


def in_order_of_time(write: Write, table: Table) -> tuple[Write, np.ndarray | None]:
    """A write that fills an empty table may be the image of a ring that has wrapped round.

    Then it comes back oldest first, with each stream's oldest slot, so that rows keep theirs.
    """
    timeline, steps = table.timeline, write.steps
    if steps != timeline.length or len(write.streams) != timeline.streams or len(timeline):
        return write, None
    turns = table.rule.wrap_points(write.columns, timeline.streams, steps)
    if not turns.any():
        return write, None
    firsts = np.arange(timeline.streams)[:, None] * steps
    return write.of_rows((firsts + (np.arange(steps) + turns[:, None]) % steps).ravel()), turns


def _in_place(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(np.require(array, requirements=["C", "W"]))


def compile_packer(config: Config, table: Table) -> Packer | None:
    """A write of just the stored types needs no more than a look at each field."""
    schema, flat = table.schema, config.storage.ndim == 1
    fields = [schema.fields[key] for key in table.offsets]
    if (
        table.twins
        or table.columns
        or table.device
        or config.policy.applies
        or config.priority_field(schema)
    ):
        return None
    if schema.bare or any(field.dtype not in NUMPY_DTYPES for field in fields):
        return None
    numbers = {key: number for number, key in enumerate(schema.nodes)}
    children = [0] * len(numbers)
    for key in (*schema.nodes, *schema.fields):
        if key:
            children[numbers[key[:-1]]] += 1
    branches = [(numbers[key[:-1]], key[-1], children[n]) for key, n in numbers.items() if key]
    leaves: list[tuple[Any, ...]] = [
        (
            numbers[field.key[:-1]],
            field.key[-1],
            NUMPY_DTYPES[field.dtype],
            field.shape,
            {}
            if field.shape
            else _SCALARS.get(field.dtype, {}) | {NUMPY_DTYPES[field.dtype].type: memoryview},
        )
        for field in fields
    ]
    ndarray, tensor = np.ndarray, torch.Tensor
    most_rows = _MOST_BYTES_IN_A_BLOCK // max(table.width, 1)
    every_stream, length = np.arange(table.timeline.streams), table.timeline.length

    def pack(row: Any, time_dims: int, stream: Any, if_small: bool) -> Any:
        streams, stream_dims = every_stream, not flat and stream is None
        if stream is not None:
            if flat or type(stream) is not int or not 0 <= stream < len(streams):
                return None
            streams = streams[stream : stream + 1]
        if type(row) is TensorDict:
            row = dict(row._tensordict)  # noqa: SLF001  # a fifth of the time of items()
        if type(row) is not dict or len(row) != children[0] or (if_small and not most_rows):
            return None
        nodes, parts, axes = [row], [], stream_dims + time_dims
        lead: Any = None if axes else ()
        keep: Any = ndarray.tobytes
        try:
            for parent, name, size in branches:
                node = nodes[parent][name]
                if type(node) is TensorDict:
                    node = dict(node._tensordict)  # noqa: SLF001
                if type(node) is not dict or len(node) != size:
                    return None
                nodes.append(node)
            for parent, name, dtype, shape, scalars in leaves:
                value = nodes[parent][name]
                if type(value) is not ndarray:
                    kind = type(value)
                    if kind in scalars and not axes:
                        parts.append(scalars[kind](value))
                        continue
                    if kind is not tensor or not value.data_ptr():
                        return None
                    value = value.numpy()
                if lead is None:
                    lead = value.shape[:axes]
                    keep = keep if math.prod(lead) <= most_rows else _in_place
                    if len(lead) < axes or 0 in lead or (if_small and keep is _in_place):
                        return None
                if value.shape != (lead + shape if axes else shape) or (
                    value.dtype is not dtype and value.dtype != dtype
                ):
                    return None
                parts.append(keep(value))
        except (KeyError, TypeError, RuntimeError, OverflowError, struct.error):
            return None
        steps = lead[-1] if time_dims else 1
        if (stream_dims and lead[0] != len(streams)) or steps == length:  # see `in_order_of_time`
            return None
        values = parts if keep is _in_place else np.frombuffer(b"".join(parts), _BYTE)
        return values, streams, steps, lead

    return pack
