"""The second half of sampling: gathering a plan's rows into a batch."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rbpipe.arguments import Key, spell
from rbpipe.batch import INDEX, PADDING, ROW_ID, WEIGHT, RowList, new_batch, new_strings
from rbpipe.sampling import windows
from rbpipe.sampling.marks import REWARD, NStepMarks, SliceMarks
from rbpipe.sampling.planner import Plan
from rbpipe.sampling.samplers import Slicing
from rbpipe.sampling.views import FrameStack, NStep, View
from rbpipe.schema import Field, Shape
from rbpipe.storage.objects import ObjectTable, independent
from rbpipe.storage.pool import leaf_allocator
from rbpipe.storage.table import THREADED_BYTES, Table

_CACHED_LAYOUTS = 8


class Gathered(NamedTuple):
    """What is copied under the lock. Making a batch of it needs none."""

    plan: Plan
    layout: Any
    leaves: list[Any]


class _Layout(NamedTuple):
    lead: Shape
    allocators: list[Callable[[], torch.Tensor]]
    nbytes: int
    node_sizes: list[torch.Size]
    one_call: bool  # a single kernel call fills the fields, and two more leaves with slots and ids


class Reader:
    """A schema and its views, compiled once into moves for the gather kernel.

    A *selector* names, for each row of a batch, the cell to copy from: ``(origin, frames back,
    successor)``. The origin is the row itself (0), or so many steps into its n-step sum.
    """

    def __init__(
        self,
        table: Table,
        slices: Slicing | None = None,
        views: Sequence[View] = (),
        decode: bool = True,
        steps: int | None = None,
    ) -> None:
        self._table, self._timeline, self._slices = table, table.timeline, slices
        schema = self._schema = table.schema
        self._nstep = next((view for view in views if isinstance(view, NStep)), None)
        self._steps = steps or (self._nstep.n if self._nstep else 1)
        self._for_steps = functools.lru_cache(_CACHED_LAYOUTS)(
            functools.partial(Reader, table, slices, views, decode)
        )
        depths = self._depths([view for view in views if isinstance(view, FrameStack)])
        self._selectors: dict[tuple[int, int, bool], int] = {(0, 0, False): 0}
        self._shapes: list[Shape] = []
        moves = []
        for leaf, field in enumerate(schema.fields.values()):
            frames = self._frames(field, depths.get(field.key))
            stacked = field.key in depths or (self._nstep and field.key == REWARD)
            self._shapes.append((len(frames), *field.shape) if stacked else field.shape)
            for frame, (selector, key) in enumerate(frames):
                number = self._selectors.setdefault(selector, len(self._selectors))
                spill_at = table.twins.offsets[key] if table.twins and selector[2] else -1
                place = (leaf, frame * field.nbytes, len(frames) * field.nbytes)
                moves.append((number, table.offsets[key], spill_at, field.nbytes, *place))
        self._moves = np.array(moves, np.int64).reshape(-1, 7)
        self._depth = 1 + max(back for _, back, _ in self._selectors)
        self._text = [i for i, field in enumerate(schema.fields.values()) if field.text and decode]
        self._marks: list[NStepMarks | SliceMarks] = []
        if self._nstep is not None:
            self._marks.append(NStepMarks(schema, self._nstep))
        if slices is not None:
            self._marks.append(SliceMarks(schema, slices))
        numbers = {key: number for number, key in enumerate(schema.nodes)}
        self._leaf_places = [(numbers[key[:-1]], key[-1]) for key in schema.fields if key]
        self._node_places = [(n, numbers[key[:-1]], key[-1]) for key, n in numbers.items() if key]
        self._node_places.reverse()
        self._row_dims = schema.nodes.get((), ())
        self._named = bool(schema.names) or bool(slices and slices.output_layout == "batch_time")
        self._layouts: dict[tuple[Shape, bool], _Layout] = {}

    def _depths(self, stacks: list[FrameStack]) -> dict[Key, int]:
        schema, depths = self._schema, dict[Key, int]()
        for stack in stacks:
            field = schema.field(stack.key, "FrameStack")
            twin = schema.fields.get(("next", *field.key))
            if (
                field.key in depths
                or field.key[0] == "next"
                or field.text
                or field.key == REWARD[1:]
            ):
                raise ValueError(
                    f"FrameStack cannot stack {spell(field.key)}. Name each numeric observation "
                    "once; its twin under 'next' is stacked with it."
                )
            if schema.nodes[field.key[:-1]] or (twin and twin.describe() != field.describe()):
                raise ValueError(
                    f"FrameStack needs {spell(field.key)} to have no batch dimensions within a "
                    "row, and the same type and shape as its twin under 'next'."
                )
            depths |= {field.key: stack.n} | ({twin.key: stack.n} if twin else {})
        return depths

    def _frames(self, field: Field, depth: int | None) -> list[tuple[tuple[int, int, bool], Key]]:
        """For each frame of a leaf, its selector and the stored field to copy."""
        key = field.key
        if key[:1] != ("next",):
            return [((0, back, False), key) for back in reversed(range(depth or 1))]
        if self._nstep and key == REWARD:
            return [((step, 0, False), key) for step in range(self._steps)]
        last = self._steps - 1
        earlier = [((last, back, False), key[1:]) for back in reversed(range((depth or 1) - 1))]
        shared = key not in self._table.offsets
        return [*earlier, ((last, 0, shared), key[1:] if shared else key)]

    def _cells(self, plan: Plan) -> np.ndarray:
        timeline, twins = self._timeline, self._table.twins
        cells, trails = np.empty((len(self._selectors), len(plan.ids)), np.int64), {}
        for number, (origin, back, successor) in enumerate(self._selectors):
            if origin not in trails:
                ids = plan.ids
                if origin and plan.steps is not None:
                    ids = ids + np.minimum(plan.steps - 1, origin) * timeline.streams
                trails[origin] = windows.history(timeline, ids, self._depth)
            found = trails[origin][-1 - back]
            cells[number] = twins.successors(found) if twins and successor else found
        return cells

    def check_writable_back(self, batch: Any, keys: list[Key]) -> None:
        """Refuse to store what a view or a slice put into the batch."""
        for marks in self._marks:
            marks.check_writable_back(batch, keys)

    def lead(self, plan: Plan) -> Shape:
        if self._slices and self._slices.output_layout == "batch_time" and plan.steps is not None:
            return len(plan.steps), len(plan.ids) // len(plan.steps)
        return (len(plan.ids),)

    def _layout(self, lead: Shape, pinned: bool) -> _Layout:
        device = self._table.device
        allocators = [
            leaf_allocator(torch.Size(lead + shape), field.dtype, device, pinned and not device)
            for shape, field in zip(self._shapes, self._schema.fields.values(), strict=True)
        ]
        nbytes = math.prod(lead) * int(self._moves[:, 3].sum())
        sizes = [torch.Size(lead + size) for size in self._schema.nodes.values()]
        padded = self._slices is not None and not self._slices.strict_length
        one_call = len(self._selectors) == 1 and not (padded or device or nbytes >= THREADED_BYTES)
        if one_call:
            allocators += [leaf_allocator(torch.Size(lead), torch.int64, None, pinned)] * 2
        return _Layout(lead, allocators, nbytes, sizes, one_call)

    def gather(self, plan: Plan, pinned: bool = False, reuse: bool = True) -> Gathered:
        """Copy the plan's rows. The caller holds the lock, and the rows are held.

        Without ``reuse``, no memory is kept for another batch of this size.
        """
        if plan.horizon is not None and plan.horizon[0] != self._steps:
            return self._for_steps(plan.horizon[0]).gather(plan, pinned, reuse)
        table, lead = self._table, self.lead(plan)
        layout = self._layouts.get((lead, pinned))
        if layout is None:
            layout = self._layout(lead, pinned)
            if reuse:
                if len(self._layouts) >= _CACHED_LAYOUTS:
                    self._layouts.clear()
                self._layouts[lead, pinned] = layout
        leaves: list[Any] = [allocate() for allocate in layout.allocators]
        if layout.one_call:
            table.gather_rows(plan.ids, self._moves, leaves)
        else:
            table.gather(self._cells(plan), self._moves, leaves, layout.nbytes)
        for leaf in self._text:
            assert table.text is not None
            leaves[leaf] = table.text.lookup(leaves[leaf].cpu().numpy()), leaves[leaf].shape
        return Gathered(plan, layout, leaves)

    def info(self, plan: Plan) -> dict[str, Any]:
        """The bookkeeping fields, as tensors of their own."""
        info = {INDEX: self._timeline.slots_of(plan.ids), ROW_ID: plan.ids.copy()}
        if plan.weights is not None:
            info[WEIGHT] = plan.weights.repeat(len(plan.ids) // len(plan.weights))
        if self._slices is not None and plan.steps is not None:
            if not self._slices.strict_length:
                padding = np.arange(len(plan.ids) // len(plan.steps)) >= plan.steps[:, None]
                info[INDEX][padding.ravel()] = info[ROW_ID][padding.ravel()] = PADDING
            lead = self.lead(plan)
            info = {name: values.reshape(lead) for name, values in info.items()}
        upload = self._table.upload
        return {name: upload(values) for name, values in info.items()}

    def assemble(self, gathered: Gathered) -> Any:
        plan, layout, leaves = gathered
        if not self._leaf_places:
            return new_strings(*leaves[0]) if self._text else leaves[0]
        for leaf in self._text:
            leaves[leaf] = new_strings(*leaves[leaf])
        sizes, device = layout.node_sizes, self._table.device
        nodes: list[dict[str, Any]] = [{} for _ in sizes]
        for (parent, name), leaf in zip(self._leaf_places, leaves, strict=False):
            nodes[parent][name] = leaf
        for number, parent, name in self._node_places:
            nodes[parent][name] = new_batch(nodes[number], sizes[number], device)
        if layout.one_call:
            info = {INDEX: leaves[-2], ROW_ID: leaves[-1]}
            if (weights := plan.weights) is not None:
                if self._slices is not None:
                    weights = weights.repeat(len(plan.ids) // len(weights)).reshape(layout.lead)
                info[WEIGHT] = torch.from_numpy(weights.copy())
        else:
            info = self.info(plan)
        if self._row_dims:
            info = {name: _spread(values, sizes[0]) for name, values in info.items()}
        nodes[0].update(info)
        batch = new_batch(nodes[0], sizes[0], device)
        for marks in self._marks:
            marks.apply(batch, plan, self._table.upload)
        if self._named:
            self._name_dimensions(batch, len(layout.lead))
        return batch

    def _name_dimensions(self, batch: Any, lead: int) -> None:
        """Give back the names that the rows' own batch dimensions were written with."""
        names = self._schema.names
        has_time = any("time" in each for each in names.values())
        leading = [None] if lead == 1 else [None, None if has_time else "time"]
        batch.names = [*leading, *names.get((), [None] * len(self._row_dims))]
        for key, each in names.items():
            if key:
                batch.get(key).names = [*leading, *each]


class ObjectReader(Reader):
    def gather(self, plan: Plan, pinned: bool = False, reuse: bool = True) -> Gathered:
        assert isinstance(self._table, ObjectTable)
        return Gathered(plan, None, self._table.rows(plan.ids))

    def assemble(self, gathered: Gathered) -> Any:
        return RowList(map(independent, gathered.leaves), self.info(gathered.plan))


def _spread(values: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    """One value a row, repeated over the batch dimensions that a row has of its own."""
    return values[(..., *[None] * (len(size) - values.ndim))].expand(*size).contiguous()
