"""The second half of sampling: from a plan to a batch, in the same way for every kind of batch."""

import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import call
from typing import Any, NamedTuple

import numpy as np
import torch

from rbpipe.arguments import Key, spell
from rbpipe.batch import BUFFER_ID, INDEX, PADDING, ROW_ID, WEIGHT, RowList, new_batch
from rbpipe.kernels.reading import KEEP_IT, NEVER, ZERO_IT, Move
from rbpipe.rows.schema import Field, Shape
from rbpipe.sampling.plans import Plan
from rbpipe.sampling.samplers import Slicing
from rbpipe.storage.columns.column import Column
from rbpipe.storage.table import BYTES_PER_THREAD, Table
from rbpipe.views.leaf_pool import leaf_allocator
from rbpipe.views.neighbours import Trails, has_zeros
from rbpipe.views.outputs import Nesting, Outputs, RaggedOutputs, nesting_of
from rbpipe.views.slice_marks import SliceMarks
from rbpipe.views.taps import Tap, every_frame, history
from rbpipe.views.view import Tapped, View, finishes

_CACHED_LAYOUTS = 8
_AN_ID = Field((), torch.int64, ())
_address = torch.Tensor.data_ptr


class Layout(NamedTuple):
    """What is the same for all batches of one shape."""

    lead: Shape
    allocators: list[Callable[[], torch.Tensor]]  # of the stored leaves, and then of slots and ids
    row_bytes: int
    decoded: dict[int, Callable[[], torch.Tensor]]  # by leaf, of the tensors that columns fill
    nestings: dict[tuple[bool, bool], Nesting]  # by whether there are weights, and buffer ids


@dataclass(slots=True)
class Gathered:
    """What is copied under the lock."""

    reader: "Reader"
    plan: Plan
    layout: Layout
    leaves: list[Any]  # and last, if there are columns, what each has fetched

    def fetch(self) -> Any:
        """This needs no lock."""
        return self.reader.assemble(self.plan, self.layout, self.leaves)


class Reader:
    """The taps of a schema and its views, compiled into *moves* for the gather kernel."""

    def __init__(
        self,
        table: Table,
        views: Sequence[View] = (),
        slices: Slicing | None = None,
        decode: bool = True,
        group: int | None = None,
    ) -> None:
        """With ``group``, a batch has a line for each so many rows."""
        self._table, self._schema, self._upload = table, table.schema, table.upload
        self._tapped = tapped = Tapped(table.schema, views)
        needed = max(map(history, tapped.taps.values()), default=0)
        if needed > table.timeline.history and not table.is_frozen:
            raise ValueError(
                "A view now reads further back than the storage keeps rows for. Set that before "
                "the first write."
            )
        fields = tapped.fields("The slice sampler")
        self._marks = SliceMarks(table, fields, slices) if slices else None
        taps = self._marks.taps if self._marks else tapped.taps
        self._outputs = outputs = Outputs(table.schema, taps)
        self.trails = Trails(table, outputs.stored, outputs.derived)
        self._moves = [move for each in enumerate(outputs.stored) for move in self._moves_of(*each)]
        self._kernel = table.kernel_for(self._moves)
        # The leaves that hold a column's handles. Rows that have no fields go by their ids.
        self._decoded: dict[Column, list[int]] = {}
        for leaf, column in enumerate([self._column_of(tap) for tap in outputs.stored]):
            if column is not None and (decode or column is not table.text):
                self._decoded.setdefault(column, []).append(leaf)
        if table.objects is not None:
            self._decoded[table.objects] = [-1]
        self._finishers = [v.finish for v in views if finishes(v)]
        self._group = group
        self._has_lines = bool(group) or (
            slices is not None and slices.output_layout == "batch_time"
        )
        self._ragged = RaggedOutputs(table.schema, taps, self._has_lines)
        self._padded = slices is not None and not slices.strict_length
        self._row_dims = table.schema.batch_dims(())
        is_joinable = not (self._decoded or self._finishers or table.schema.bare)
        self._is_plain = (
            is_joinable and outputs.are_the_leaves and not (slices or self._row_dims or group)
        )
        marks, schema = self._marks and self._marks.form, table.schema
        self.form = is_joinable and (outputs.form, marks, schema.nodes, schema.names, table.device)
        self._alike = weakref.ref(self)  # the latest reader that was found to be like it
        self._layouts: dict[tuple[Shape, bool], Layout] = {}

    def _column_of(self, tap: Tap) -> Column | None:
        keys: list[Any] = [frame.source for frame in every_frame(tap)]
        columns = {self._table.column_of.get(key) for key in keys}
        if len(columns) > 1:
            raise ValueError(
                f"A view mixes {' and '.join(map(spell, dict.fromkeys(keys)))} in one field, and "
                "they are not stored alike. Join them with Tap.combine, or compress neither."
            )
        return columns.pop()

    def _as_stored(self, tap: Tap) -> Field:
        assert isinstance(tap.frames[0].source, tuple)
        return self._table.stored.fields[tap.frames[0].source]

    def _moves_of(self, leaf: int, tap: Tap) -> list[Move]:
        size, moves = self._as_stored(tap).nbytes, []
        for number, own in enumerate(tap.frames):
            for frame in filter(None, (own.otherwise, own)):
                assert isinstance(frame.source, tuple)
                no_row = KEEP_IT if frame.otherwise else ZERO_IT if has_zeros(frame) else NEVER
                origin = self.trails.lines[frame.path], *self._table.place_of(frame.source), no_row
                moves.append(Move(*origin, size, leaf, number * size, len(tap.frames) * size))
        return moves

    def is_like(self, other: "Reader") -> bool:
        """Whether the rows of both can be gathered into one batch."""
        if self._alike() is not other and self.form == other.form:
            self._alike = weakref.ref(other)
        return bool(self.form) and self._alike() is other

    def check_writable_back(self, batch: Any, keys: list[Key], axes: int) -> None:
        """Refuse to store what a view or a slice put into a batch with so many axes of rows."""
        if getattr(batch, "is_as_stored", False):
            return
        self.check_not_marks(keys)
        self._tapped.check_written_back(batch, keys, axes)

    def check_not_marks(self, keys: list[Key]) -> None:
        if self._marks is not None:
            self._marks.check_writable_back(keys)

    def _lead(self, plan: Plan) -> Shape:
        if self._group:
            return len(plan.ids) // self._group, self._group
        if self._has_lines and plan.steps is not None:
            return len(plan.steps), len(plan.ids) // len(plan.steps)
        return (len(plan.ids),)

    def _new_layout(self, lead: Shape, pinned: bool, reuse: bool) -> Layout:
        device, taps = self._table.device, self._outputs.stored

        def allocator(axes: Shape, field: Any) -> Callable[[], torch.Tensor]:
            shape = torch.Size(lead + axes + field.shape)
            return leaf_allocator(shape, field.dtype, device, pinned and not device)

        allocators = [allocator(tap.axes, self._as_stored(tap)) for tap in taps]
        allocators += [allocator((), _AN_ID) for _ in (INDEX, ROW_ID)]
        row_bytes = sum(len(tap.frames) * self._as_stored(tap).nbytes for tap in taps)
        filled = [n for column, own in self._decoded.items() if column.fills_tensors for n in own]
        decoded = {leaf: allocator(taps[leaf].axes, taps[leaf].like) for leaf in filled}
        layout = Layout(lead, allocators, row_bytes, decoded, {})
        if reuse:
            if len(self._layouts) >= _CACHED_LAYOUTS:
                self._layouts.clear()
            self._layouts[lead, pinned] = layout
        return layout

    def gather(
        self,
        plan: Plan,
        pinned: bool = False,
        reuse: bool = True,
        pieces: Iterable[tuple["Reader", Plan]] | None = None,
    ) -> Gathered:
        """Copy the plan's rows. The caller holds the lock, and the rows are held.

        Without ``reuse``, no memory is kept for another batch of this size. The rows may come as
        ``pieces`` from other readers of the same form.
        """
        lead = self._lead(plan) if self._has_lines else (len(plan.ids),)
        layout = self._layouts.get((lead, pinned)) or self._new_layout(lead, pinned, reuse)
        leaves: list[Any] = list(map(call, layout.allocators))
        targets, at = np.fromiter(map(_address, leaves), np.int64, len(leaves)), 0
        for reader, piece in pieces or ((self, plan),):
            at = reader.fill(piece, leaves, targets, layout.row_bytes, at)
        if self._decoded:
            leaves.append([_fetch(column, own, leaves) for column, own in self._decoded.items()])
            for leaf, allocate in layout.decoded.items():
                leaves[leaf] = allocate()
        return Gathered(self, plan, layout, leaves)

    def fill(self, plan: Plan, leaves: list[Any], targets: Any, row_bytes: int, at: int) -> int:
        """Copy into the leaves from row ``at`` on, and return the row after the last."""
        ids, trail = plan.ids, plan.trail if self.trails.is_needed else None
        if self.trails.is_needed and plan.paths != self.trails.paths:
            raise RuntimeError("A view changed while this batch was planned. Sample again.")
        nbytes = len(ids) * row_bytes
        is_alone = nbytes < 2 * BYTES_PER_THREAD or torch.get_num_threads() == 1
        if not (is_alone and self._kernel and self._kernel(ids, trail, targets, 0, len(ids), at)):
            self._table.gather(self._moves, ids, trail, leaves, nbytes, at)
        return at + len(ids)

    def assemble(self, plan: Plan, layout: Layout, leaves: list[Any]) -> Any:
        extras = plan.weights is not None, plan.buffers is not None
        if self._is_plain and extras == (False, False):
            return self._nested(leaves, layout, extras)
        fetched = leaves.pop() if self._decoded else ()
        for (column, own), values in zip(self._decoded.items(), fetched, strict=True):
            for leaf, value in zip(
                own, column.decode(values, [leaves[n] for n in own]), strict=True
            ):
                leaves[leaf] = value
        if not self._schema.fields:
            return RowList(leaves[-1], self.info(plan))
        fields = self._fields(plan, layout.lead, leaves)
        batch = fields[0] if self._schema.bare else self._nested(fields, layout, extras)
        for finish in self._finishers:
            if (batch := finish(batch)) is None:
                raise TypeError(f"{finish.__qualname__} must return the batch.")
        return batch

    def _fields(self, plan: Plan, lead: Shape, fields: list[Any]) -> list[Any]:
        """The taps' values, the bookkeeping, the marks that slices add, and masks of padding."""
        upload, outputs = self._upload, self._outputs
        if not outputs.are_the_leaves:
            for own in plan.derived or ():
                fields.append(upload(own if len(lead) == 1 else own.reshape(lead + own.shape[1:])))
            fields = outputs.fields(fields, lead)
        if plan.weights is not None or plan.buffers is not None or self._padded:
            self._complete_info(fields, plan, lead)
        if self._row_dims:  # one value a row, repeated over the row's own batch dimensions
            for number in range(len(outputs.keys), len(fields)):
                single = fields[number].reshape(lead + (1,) * len(self._row_dims))
                fields[number] = single.expand(lead + self._row_dims).contiguous()
        if self._marks is not None and plan.steps is not None:
            self._marks.apply(fields, plan.steps, lead)
        self._ragged.apply(fields)
        return fields

    def _nested(self, fields: list[Any], layout: Layout, extras: tuple[bool, bool]) -> Any:
        if extras not in layout.nestings:
            keys = [*self._outputs.keys, *((name,) for name in _info_names(extras))]
            keys += self._marks.added if self._marks else []
            keys += self._ragged.added
            layout.nestings[extras] = nesting_of(keys, self._schema, layout.lead, not self._group)
        blanks, places, branches, sizes, names = layout.nestings[extras]
        nodes: list[dict[str, Any]] = list(map(dict.copy, blanks))
        for (parent, name), leaf in zip(places, fields):  # noqa: B905
            nodes[parent][name] = leaf
        device = self._table.device
        for number, parent, name in branches:
            nodes[parent][name] = new_batch(nodes[number], sizes[number], device)
        batch = new_batch(nodes[0], sizes[0], device)
        for key, own_names in names:
            (batch.get(key) if key else batch).names = own_names
        return batch

    def info(self, plan: Plan) -> dict[str, Any]:
        """The bookkeeping fields, as tensors of their own."""
        lead, slots = self._lead(plan), self._table.timeline.slots_of(plan.ids)
        fields = [self._upload(values.reshape(lead)) for values in (slots, plan.ids.copy())]
        self._complete_info(fields, plan, lead)
        names = _info_names((plan.weights is not None, plan.buffers is not None))
        return dict(zip(names, fields, strict=True))

    def _complete_info(self, fields: list[Any], plan: Plan, lead: Shape) -> None:
        """The last two fields are the slots and the ids."""
        upload, steps, weights = self._upload, plan.steps, plan.weights
        if steps is not None and self._padded:
            padding = np.arange(len(plan.ids) // len(steps)) >= steps[:, None]
            for values in fields[-2:]:
                values.masked_fill_(upload(padding.reshape(lead)), PADDING)
        if weights is not None:
            each = weights.copy() if steps is None else weights.repeat(len(plan.ids) // len(steps))
            fields.append(upload(each.reshape(lead) if self._has_lines else each))
        if plan.buffers is not None:
            fields.append(upload(plan.buffers.reshape(lead)))


def _fetch(column: Column, own: list[int], leaves: list[Any]) -> Any:
    handles = [leaves[leaf].numpy(force=True).ravel() for leaf in own]
    return column.fetch(handles[0] if len(handles) == 1 else np.concatenate(handles))


def _info_names(extras: tuple[bool, bool]) -> list[str]:
    return [INDEX, ROW_ID, *itertools.compress((WEIGHT, BUFFER_ID), extras)]
