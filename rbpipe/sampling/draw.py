"""The second half of sampling: from a plan to a batch, in the same way for every kind of batch."""

import math
from collections.abc import Callable, Sequence
from operator import call
from typing import Any, NamedTuple

import numpy as np
import torch

from rbpipe.arguments import Key
from rbpipe.batch import INDEX, PADDING, ROW_ID, WEIGHT, RowList, new_strings
from rbpipe.sampling.nesting import Nesting
from rbpipe.sampling.plans import Plan
from rbpipe.sampling.samplers import Slicing
from rbpipe.sampling.slices import SliceMarks
from rbpipe.sampling.taps import Fields, FlatBatch, Shift, Tap, View, is_private, short, tapped
from rbpipe.sampling.trails import Trails
from rbpipe.schema import Shape
from rbpipe.storage.copying import Move
from rbpipe.storage.objects import ObjectTable, independent
from rbpipe.storage.pool import leaf_allocator
from rbpipe.storage.table import Table

_CACHED_LAYOUTS = 8


class Layout(NamedTuple):
    """What is the same for all batches of one shape."""

    lead: Shape
    allocators: list[Callable[[], torch.Tensor]]  # of the stored fields, and then of slots and ids
    nbytes: int
    nestings: dict[tuple[Any, ...] | None, Nesting]


class Gathered(NamedTuple):
    """What is copied under the lock. Making a batch of it needs none."""

    plan: Plan
    layout: Layout
    leaves: list[Any]


class Draw:
    """The taps of a schema and its views, compiled into *moves* for the gather kernel."""

    def __init__(
        self,
        table: Table,
        views: Sequence[View] = (),
        slices: Slicing | None = None,
        decode: bool = True,
    ) -> None:
        self._table, self._schema, self._views = table, table.schema, views
        taps = tapped(table.schema, views)
        history = max((tap.history for tap in taps.values()), default=0)
        if history > table.timeline.history and not table.is_frozen:
            raise ValueError(
                "A view now reads further back than the storage keeps rows for. Set that before "
                "the first write."
            )
        self.trails = Trails(table.timeline, taps.values())
        self._stored = {key: (tap, tap.field) for key, tap in taps.items() if tap.field}
        self._derived = [
            (key if is_private(key) else short(key), tap)
            for key, tap in taps.items()
            if not tap.field
        ]
        self._keys = (
            *(key if is_private(key) else short(key) for key in self._stored),
            INDEX,
            ROW_ID,
        )
        moves = [
            m for n, (tap, _) in enumerate(self._stored.values()) for m in self._moves_of(n, tap)
        ]
        self._moves = np.array(moves, np.int64).reshape(-1, len(Move._fields))
        texts = [leaf for leaf, (_, field) in enumerate(self._stored.values()) if field.text]
        self._text, self._decoded = table.text, texts if decode else []
        self._finishers = [view.finish for view in views if type(view).finish is not View.finish]
        fields = Fields(table.schema, taps, "The slice sampler")
        self._marks = SliceMarks(table.schema, fields, slices) if slices else None
        self._by_time = slices is not None and slices.output_layout == "batch_time"
        self._padded = slices is not None and not slices.strict_length
        self._row_dims = table.schema.batch_dims(())
        extras = self._derived, self._finishers, self._marks, self._row_dims, self._decoded
        self.is_plain = not any(extras) and not table.schema.bare
        self.upload = table.upload
        outputs = [
            (k, t.axes, t.field and t.field.describe())
            for k, t in taps.items()
            if not is_private(k)
        ]
        joinable = not (self._decoded or table.schema.bare)
        form = outputs, table.schema.nodes, table.schema.names, table.device
        self.form = repr(form) if joinable else None  # as text, which is quicker to compare
        self._layouts: dict[tuple[Shape, bool], Layout] = {}

    def _moves_of(self, leaf: int, tap: Tap) -> list[Move]:
        assert tap.field is not None
        size, moves = tap.field.nbytes, []
        for number, (source, path) in enumerate(tap.frames):
            assert isinstance(source, tuple)
            zeros = any(isinstance(hop, Shift) and hop.zero for hop in path)
            origin = self.trails.lines[path], *self._table.place_of(source), zeros
            moves.append(Move(*origin, size, leaf, number * size, len(tap.frames) * size))
        return moves

    def is_like(self, other: "Draw") -> bool:
        """Whether both give tensors alone, of the same keys and types."""
        return self.form is not None and self.form == other.form

    def check_writable_back(self, batch: Any, keys: list[Key]) -> None:
        """Refuse to store what a view or a slice put into the batch."""
        if self._marks is not None:
            self._marks.check_writable_back(keys)
        for view in self._views:
            view.check_written_back(batch, keys)

    def layout(self, lead: Shape, pinned: bool = False, reuse: bool = True) -> Layout:
        """Without ``reuse``, no memory is kept for another batch of this size."""
        device = self._table.device
        kinds = [(tap.axes + field.shape, field.dtype) for tap, field in self._stored.values()]
        allocators = [
            leaf_allocator(torch.Size(lead + shape), dtype, device, pinned and not device)
            for shape, dtype in (*kinds, *[((), torch.int64)] * 2)
        ]
        row_bytes = sum(math.prod(shape) * dtype.itemsize for shape, dtype in kinds)
        layout = Layout(lead, allocators, math.prod(lead) * row_bytes, {})
        if reuse:
            if len(self._layouts) >= _CACHED_LAYOUTS:
                self._layouts.clear()
            self._layouts[lead, pinned] = layout
        return layout

    def lead(self, plan: Plan) -> Shape:
        if self._by_time and plan.steps is not None:
            return len(plan.steps), len(plan.ids) // len(plan.steps)
        return (len(plan.ids),)

    def gather(self, plan: Plan, pinned: bool = False, reuse: bool = True) -> Gathered:
        """Copy the plan's rows. The caller holds the lock, and the rows are held."""
        lead = self.lead(plan) if self._by_time else (len(plan.ids),)
        layout = self._layouts.get((lead, pinned)) or self.layout(lead, pinned, reuse)
        leaves: list[Any] = list(map(call, layout.allocators))
        trail = plan.trail if self.trails.is_needed else None
        self._table.gather(plan.ids, trail, self._moves, leaves, layout.nbytes)
        for leaf in self._decoded:
            assert self._text is not None
            leaves[leaf] = self._text.lookup(leaves[leaf].cpu().numpy()), leaves[leaf].shape
        return Gathered(plan, layout, leaves)

    def info(self, plan: Plan) -> dict[str, Any]:
        """The bookkeeping fields, as tensors of their own."""
        lead, upload = self.lead(plan), self.upload
        slots, ids = self._table.timeline.slots_of(plan.ids), plan.ids.copy()
        info = {INDEX: upload(slots.reshape(lead)), ROW_ID: upload(ids.reshape(lead))}
        self._complete_info(info, plan, lead)
        return info

    def _complete_info(self, batch: FlatBatch, plan: Plan, lead: Shape) -> None:
        upload, steps, weights = self.upload, plan.steps, plan.weights
        if weights is not None:
            each = weights.copy() if steps is None else weights.repeat(len(plan.ids) // len(steps))
            batch[WEIGHT] = upload(each.reshape(lead) if self._by_time else each)
        if steps is not None and self._padded:
            padding = np.arange(len(plan.ids) // len(steps)) >= steps[:, None]
            for name in (INDEX, ROW_ID):
                batch[name].masked_fill_(upload(padding.reshape(lead)), PADDING)

    def fields(self, gathered: Gathered) -> FlatBatch:
        """The finished batch, by key."""
        plan, layout, leaves = gathered
        lead, upload = layout.lead, self.upload
        for leaf in self._decoded:
            leaves[leaf] = new_strings(*leaves[leaf])
        batch = dict(zip(self._keys, leaves))  # noqa: B905
        if plan.weights is not None or self._padded:
            self._complete_info(batch, plan, lead)
        for key, tap in self._derived:
            values = self.trails.values(plan, tap.frames)
            own = values.shape[1 + (len(tap.frames) > 1) :]
            batch[key] = upload(values.reshape(lead + tap.axes + own))
        for finish in self._finishers:
            finish(batch)
        if self._marks is not None and plan.steps is not None:
            self._marks.apply(batch, plan.steps, lead, upload)
        if self._row_dims:  # one value a row, repeated over the row's own batch dimensions
            for name in {INDEX, ROW_ID, WEIGHT} & batch.keys():
                single = batch[name].reshape(lead + (1,) * len(self._row_dims))
                batch[name] = single.expand(lead + self._row_dims).contiguous()
        return batch

    def assemble(self, gathered: Gathered) -> Any:
        plan, layout, leaves = gathered
        if self.is_plain and plan.weights is None:
            return (layout.nestings.get(None) or self._nesting(layout, None))(leaves)
        batch = self.fields(gathered)
        if self._schema.bare:
            return batch[()]
        return self._nested(batch, layout)

    def nest(self, batch: FlatBatch, lead: Shape) -> Any:
        return self._nested(batch, self._layouts.get((lead, False)) or self.layout(lead))

    def _nested(self, batch: FlatBatch, layout: Layout) -> Any:
        keys = tuple(batch)
        return (layout.nestings.get(keys) or self._nesting(layout, keys))(batch.values())

    def _nesting(self, layout: Layout, keys: tuple[Any, ...] | None) -> Nesting:
        nesting = Nesting(keys or self._keys, self._schema, layout.lead, self._table.device)
        layout.nestings[keys] = nesting
        return nesting


class ObjectDraw(Draw):
    """A ``ListStorage``'s batch is a list of copies of its rows."""

    def gather(self, plan: Plan, pinned: bool = False, reuse: bool = True) -> Gathered:
        assert isinstance(self._table, ObjectTable)
        return Gathered(plan, Layout((), [], 0, {}), self._table.rows(plan.ids))

    def assemble(self, gathered: Gathered) -> Any:
        return RowList(map(independent, gathered.leaves), self.info(gathered.plan))
