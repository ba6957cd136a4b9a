"""From a batch's taps to the leaves that must be gathered, and from those to its fields."""

import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from rbpipe.arguments import Key, spell
from rbpipe.rows.ragged import JAGGED, PADDED, as_jagged, pad_key
from rbpipe.rows.schema import Schema, Shape
from rbpipe.views.neighbours import name_of
from rbpipe.views.taps import Computed, Tap


class _Call(NamedTuple):
    tap: Tap
    inputs: list[int]  # as places among the values
    key: Key  # of the field that it is for


class Outputs:
    """A batch's *values* are its stored leaves, the slots and ids, the derived ones, and then the
    results of the taps that combine others."""

    def __init__(self, schema: Schema, taps: Mapping[Key, Tap]) -> None:
        self.stored: list[Tap] = []
        self.derived: list[Tap] = []
        self._calls: list[_Call] = []
        for tap in taps.values():
            self._list_leaves(tap)
        self._stored_places = iter(range(len(self.stored)))
        self._derived_places = iter(range(len(self.stored) + 2, self._leaves))
        places = {key: self._place(tap, key) for key, tap in taps.items()}
        self.keys, ids = list(places), (len(self.stored), len(self.stored) + 1)
        self._pick = operator.itemgetter(*places.values(), *ids)
        # Those under a node with batch dimensions of its own, such as agents.
        self._misfits = [
            (number, tap.step_axes, dims)
            for number, (key, tap) in enumerate(taps.items())
            if (dims := _node_dims(schema, key, tap)) and not _fits(tap, dims)
        ]
        self.are_the_leaves = not (self.derived or self._calls or self._misfits)
        self.form = [(key, _form(tap)) for key, tap in taps.items()]

    @property
    def _leaves(self) -> int:
        return len(self.stored) + 2 + len(self.derived)

    def _list_leaves(self, tap: Tap) -> None:
        for each in tap.inputs:
            self._list_leaves(each)
        if tap.frames:
            (self.stored if _is_stored(tap) else self.derived).append(tap)

    def _place(self, tap: Tap, key: Key) -> int:
        if tap.frames:
            return next(self._stored_places if _is_stored(tap) else self._derived_places)
        self._calls.append(_Call(tap, [self._place(each, key) for each in tap.inputs], key))
        return self._leaves + len(self._calls) - 1

    def fields(self, values: list[Any], lead: Shape) -> list[Any]:
        """From the leaves, the values of ``keys``; and then the slots and ids."""
        for tap, places, key in self._calls:
            inputs, outer = [values[place] for place in places], lead + tap.axes
            if len(outer) > 1:
                inputs = [each.flatten(0, len(outer) - 1) for each in inputs]
            assert tap.function is not None
            result = tap.function(*inputs)
            _check_result(result, math.prod(outer), tap, key)
            values.append(result if len(outer) == 1 else result.unflatten(0, outer))
        fields = list(self._pick(values))
        for number, axes, dims in self._misfits:
            fields[number] = _under_node(fields[number], len(lead), axes, dims, self.keys[number])
        return fields


def _is_stored(leaf: Tap) -> bool:
    return isinstance(leaf.frames[0].source, tuple)


def _node_dims(schema: Schema, key: Key, tap: Tap) -> Shape:
    """A stack keeps the order that it has in the node that it is read from."""
    source = tap.like.key if tap.like is not None and tap.step_axes else ()
    return schema.batch_dims(key[:-1]) or schema.batch_dims(source[:-1])


def _fits(tap: Tap, dims: Shape) -> bool:
    return not tap.step_axes and tap.shape is not None and tap.shape[: len(dims)] == dims


def _form(tap: Tap) -> Any:
    """Equal for taps of two buffers whose values can be finished as one batch."""
    source = tap.frames[0].source if tap.frames else None
    maker = getattr(source, "function", None)
    return (
        tap.axes,
        tap.like and tap.like.describe(),
        type(source),
        (getattr(maker, "__func__", maker), source.name) if type(source) is Computed else maker,
        tap.function,
        list(map(_form, tap.inputs)),
    )


def _check_result(result: Any, rows: int, tap: Tap, key: Key) -> None:
    if isinstance(result, torch.Tensor):
        if tap.like is None and result.ndim and result.shape[0] == rows:
            return
        if tap.like and result.dtype is tap.like.dtype and result.shape == (rows, *tap.like.shape):
            return
        result = f"{result.dtype}{list(result.shape)}"
    each = "one value" if tap.like is None else tap.like.describe()
    raise ValueError(
        f"For {spell(key)}, {name_of(tap.function)} must return a tensor with {each} for each of "
        f"{rows} rows, not {result!r}."
    )


def _under_node(leaf: Any, lead: int, axes: int, dims: Shape, key: Key) -> torch.Tensor:
    """``[*lead, *axes, *dims, ...]`` as ``[*lead, *dims, *axes, ...]``, repeated if need be."""
    outer = lead + axes
    if isinstance(leaf, torch.Tensor) and leaf.ndim == outer:
        leaf = leaf.reshape(leaf.shape + (1,) * len(dims))
    own = leaf.shape[outer : outer + len(dims)]
    fits = len(own) == len(dims) and all(n in (1, dim) for n, dim in zip(own, dims, strict=True))
    if not (fits and isinstance(leaf, torch.Tensor)):
        raise ValueError(
            f"A view puts {spell(key)} in a node with the batch dimensions {list(dims)}, so it "
            "must be numbers whose shape begins with those. Give it another key."
        )
    leaf = leaf.expand(*leaf.shape[:outer], *dims, *leaf.shape[outer + len(dims) :])
    return leaf.movedim(
        tuple(range(outer, outer + len(dims))), tuple(range(lead, lead + len(dims)))
    ).contiguous()


class Nesting(NamedTuple):
    """Nodes go by their numbers. The root is 0."""

    blanks: list[dict[str, Any]]  # one for each node
    leaves: list[tuple[int, str]]  # each field's node and name
    nodes: list[tuple[int, int, str]]  # the others, deepest first, with their parents and names
    sizes: list[torch.Size]
    names: list[tuple[Key, list[str | None]]]  # of batch dimensions


def nesting_of(keys: Iterable[Key], schema: Schema, lead: Shape, by_time: bool) -> Nesting:
    """``by_time`` is whether a second axis of the rows is that of their steps."""
    paths = list(keys)
    parents = {key[:end] for key in schema.fields for end in range(len(key))}
    nodes = dict.fromkeys([(), *(key for key in schema.nodes if key not in parents)])
    nodes |= {path[:end]: None for path in (*paths, *nodes) for end in range(len(path))}
    numbers = {key: number for number, key in enumerate(sorted(nodes, key=len))}
    has_time = any("time" in names for names in schema.names.values())
    leading = [None] if len(lead) == 1 else [None, "time" if by_time and not has_time else None]
    own = {(): (None,) * len(schema.batch_dims(())), **schema.names}
    is_named = schema.names or any(leading)
    return Nesting(
        blanks=[{}] * len(numbers),
        leaves=[(numbers[path[:-1]], path[-1]) for path in paths],
        nodes=[(n, numbers[key[:-1]], key[-1]) for key, n in numbers.items() if key][::-1],
        sizes=[torch.Size(lead + schema.batch_dims(key)) for key in numbers],
        names=[(key, [*leading, *own[key]]) for key in numbers if is_named and key in own],
    )


class RaggedOutputs:
    def __init__(self, schema: Schema, taps: Mapping[Key, Tap], has_lines: bool) -> None:
        keys, forms = list(taps), [tap.like.ragged if tap.like else "" for tap in taps.values()]
        self._padded = [number for number, form in enumerate(forms) if form == PADDED]
        self._jagged = [number for number, form in enumerate(forms) if form == JAGGED]
        self.added = [pad_key(keys[number]) for number in self._padded]
        for key in (keys[number] for number in self._padded + self._jagged):
            if schema.batch_dims(key[:-1]) or pad_key(key) in taps:
                raise ValueError(
                    f"{spell(key)} is ragged, so its node can have neither batch dimensions of its "
                    f"own nor a field {pad_key(key)[-1]!r}."
                )
        if self._jagged and has_lines:
            raise ValueError(
                "A jagged tensor has one axis of rows, and a batch of groups or of slices by time "
                "has two. Leave out Jagged, and use the mask."
            )

    def apply(self, fields: list[Any]) -> None:
        for number in self._padded:
            fields[number], is_pad = fields[number].padded()
            fields.append(is_pad)
        if self._jagged:
            tensors = as_jagged([fields[number] for number in self._jagged], {})
            for number, tensor in zip(self._jagged, tensors, strict=True):
                fields[number] = tensor
