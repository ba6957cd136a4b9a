"""What users pass to ``add`` and ``extend``, checked in full and turned into columns."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, is_tensor_collection

from rbpipe.batch import cuts_of
from rbpipe.episodes import EpisodeRule
from rbpipe.sampling.budget import check_rows
from rbpipe.schema import Columns, Leaves, Schema, Shape, is_one_array, is_record
from rbpipe.state.addressing import choose_streams, priorities_for, stream_axes
from rbpipe.state.setup import Setup
from rbpipe.storage.objects import OBJECTS, independent
from rbpipe.values import take_rows

FIRST_STREAM = np.zeros(1, np.int64)


class Write(NamedTuple):
    """Checked rows: ``steps`` for each stream, from its ``sources`` row of the columns on."""

    schema: Schema
    total_streams: int
    columns: Columns
    streams: np.ndarray
    sources: np.ndarray
    steps: int
    priorities: np.ndarray | None
    cuts: np.ndarray | None
    shape: Shape  # of the slots to return


def checked_write(
    setup: Setup,
    known: Schema | None,
    total: int | None,
    data: Any,
    time_dims: int,
    stream: Any,
    mask: Any,
) -> Write | Shape:
    """A write to a buffer of that schema and so many streams. If it has no row, just its shape."""
    flat = setup.storage.ndim == 1
    stream_dims = stream_axes(flat, stream, mask)
    schema, columns, lead = _columns(setup, data, stream_dims, time_dims, known)
    if schema is None:
        return lead
    steps, streams, sources = lead[-1] if time_dims else 1, FIRST_STREAM, FIRST_STREAM
    if not flat:
        total, streams, picked = choose_streams(
            total, stream, mask, lead[0] if stream_dims else None
        )
        sources = picked * steps
    if not len(streams):
        return (0,)
    check_rows(columns, setup.token_budget)
    priorities = None
    if key := setup.priority_field(schema):
        rows = (sources[:, None] + np.arange(steps)).ravel()
        priorities = priorities_for(take_rows(columns[key], rows), (len(rows),), schema.nodes[()])
    if known is None and not time_dims and setup.needs_episodes:
        _refuse_whole_episode(setup.rule_for(schema), schema, columns)
    shape = (len(streams),) * stream_dims + (steps,) * time_dims
    total = 1 if flat or total is None else total
    return Write(schema, total, columns, streams, sources, steps, priorities, cuts_of(data), shape)


def some_rows(columns: Columns, rows: np.ndarray) -> Columns:
    def picked(column: Any) -> Any:
        if isinstance(column, torch.Tensor):
            return take_rows(column, rows)
        return [column[row] for row in rows.tolist()] if isinstance(column, list) else column[rows]

    return {key: picked(column) for key, column in columns.items()}


def _columns(
    setup: Setup, data: Any, stream_dims: int, time_dims: int, schema: Schema | None
) -> tuple[Schema | None, Columns, Shape]:
    """The schema is None if there is no row."""
    if setup.storage.holds_objects:
        data = data if time_dims else [data]
        is_one_row = isinstance(data, Mapping | str | bytes) or is_record(data)
        if is_one_row and not is_tensor_collection(data):
            raise TypeError("extend() on a ListStorage takes a list of rows. For one, use add().")
        objects = [independent(row) for row in data]
        return Schema([], {}) if objects else None, {OBJECTS: objects}, (len(objects),)
    ragged = schema.ragged if schema else setup.storage.ragged
    if ragged and time_dims and not stream_dims and isinstance(data, LazyStackedTensorDict):
        data = list(data.unbind(0))
    if time_dims and isinstance(data, list):
        if not data:
            return None, {}, (0,)
        if _has_fields(data[0], schema):
            if stream_dims:
                raise ValueError("A list of rows is one stream's. Say which, with stream=.")
            schema = schema or Schema.infer(Leaves(data[0], ragged), 0, setup.dtypes)
            return schema, schema.stack(data), (len(data),)
    leaves = Leaves(data, ragged, stream_dims + time_dims)
    lead = leaves.leading(stream_dims + time_dims)
    if 0 in lead:
        return None, {}, lead
    schema = schema or Schema.infer(leaves, len(lead), setup.dtypes)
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
