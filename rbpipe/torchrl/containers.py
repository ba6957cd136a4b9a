"""Tuples, dicts, tensors and tensorclasses as named fields, and back.

Each node gets a mark: a field with no elements, whose name says which container the node was. Being
a field, it reaches every process that shares the rows, and their checkpoints.
"""

import functools
import sys
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import (
    LazyStackedTensorDict,
    TensorDict,
    TensorDictBase,
    is_leaf_nontensor,
    is_non_tensor,
    is_tensorclass,
)
from torch.utils import _pytree

BOOKKEEPING = ("index", "row_id", "priority_weight", "buffer_id")  # what rbpipe adds to batches
KIND = "<kind> "
_OWN = "<own> "  # the prefix of a user's field that is named like bookkeeping, such as index
_SEQUENCES = {"tuple": tuple, "list": list}
_classes: dict[str, Any] = {}
_CPU = torch.device("cpu")


def to_fields(data: Any, lead: torch.Size) -> Any:
    """A TensorDict that needs no mark is returned as it is."""
    if isinstance(data, TensorDictBase):
        return _tensordict_fields(data, lead)
    kind = type(data)
    name = f"{kind.__module__}:{kind.__qualname__}".replace(".", "/")
    if is_tensorclass(data) or hasattr(data, "_fields"):
        _classes[name] = kind
    if is_tensorclass(data):
        fields = TensorDict(dict(data.items()), data.shape, names=data.names)
        mark = torch.empty(*data.shape, 0, dtype=torch.bool)
        return to_fields(fields, lead).set(KIND + name, mark)
    mark = torch.empty(*lead, 0, dtype=torch.bool)
    if not isinstance(data, Mapping | tuple | list):
        return {"value": data, KIND + "leaf": mark}
    if isinstance(data, Mapping):
        name, items = "dict", data
        if others := [key for key in data if not isinstance(key, str)]:
            raise TypeError(f"A row's keys must be strings, not {others}. Or use a ListStorage.")
    else:
        name = name if hasattr(data, "_fields") else "list" if isinstance(data, list) else "tuple"
        items = {str(place): item for place, item in enumerate(data)}
    return {
        _OWN * (key in BOOKKEEPING) + key: to_fields(item, lead) if _is_node(item) else item
        for key, item in items.items()
    } | {KIND + name: mark}


def _tensordict_fields(data: Any, lead: torch.Size, is_root: bool = True) -> Any:
    if isinstance(data, LazyStackedTensorDict):
        _check_alike(data.tensordicts)
    fields = data
    for name, value in data.items():
        field, is_taken = value, is_root and name in BOOKKEEPING
        if not (isinstance(value, torch.Tensor) or is_non_tensor(value)):
            is_class = is_tensorclass(value)
            field = to_fields(value, lead) if is_class else _tensordict_fields(value, lead, False)
        if is_taken or field is not value:
            fields = fields.exclude(name).set(_OWN * is_taken + name, field)
    return fields


def _check_alike(members: list[Any]) -> None:
    """A lazy stack lists only the keys that all its members have."""
    fields = [
        {(key, leaf.shape) for key, leaf in each.items(True, True, is_leaf=is_leaf_nontensor)}
        for each in members
    ]
    if unlike := {key for key, _ in set.union(*fields) - set.intersection(*fields)}:
        raise ValueError(
            f"The stacked rows or agents do not all have {unlike} in one shape. Give each a node "
            "of its own, pad the field, or use a LazyStackStorage."
        )


def _is_node(value: Any) -> bool:
    return isinstance(value, Mapping | tuple | list) or is_tensorclass(value)


def without_bookkeeping(rows: Any) -> Any:
    """So that a batch can be written again."""
    names = rows.keys() if isinstance(rows, TensorDictBase) else ()
    return rows.exclude(*BOOKKEEPING) if "index" in names or "priority_weight" in names else rows


def leading_shape(data: Any, axes: int) -> torch.Size:
    while not hasattr(data, "shape") and isinstance(data, Mapping | tuple | list) and data:
        data = next(iter(data.values() if isinstance(data, Mapping) else data))
    return torch.Size(getattr(data, "shape", ())[:axes])


def device_of(fields: Any) -> torch.device:
    leaves = (leaf for leaf in _pytree.tree_leaves(fields) if torch.is_tensor(leaf))
    return next((leaf.device for leaf in leaves if not leaf.is_cpu), _CPU)


def marks_of(node: TensorDictBase) -> list[str]:
    return [name for name in node.keys() if name.startswith(KIND)]  # noqa: SIM118


def is_marked(batch: TensorDictBase) -> bool:
    names = (key if isinstance(key, str) else key[-1] for key in batch.keys(True))
    return any(name.startswith((KIND, _OWN)) for name in names)


def from_fields(node: Any) -> Any:
    if not isinstance(node, TensorDict):
        return node
    mark = "".join(marks_of(node))
    items = {key.removeprefix(_OWN): from_fields(own) for key, own in node.items() if key != mark}
    name = mark.removeprefix(KIND)
    if name in ("leaf", "dict"):
        return items if name == "dict" else items["value"]
    kind: Any = name and (_SEQUENCES.get(name) or _class_called(name))
    if not kind or is_tensorclass(kind):
        node = node.empty().update(items)
        return kind.from_tensordict(node) if kind else node
    values = [items[str(place)] for place in range(len(items))]
    return kind(values) if name in _SEQUENCES else kind(*values)


def _class_called(name: str) -> Any:
    """Nothing is imported, since the name may come from a checkpoint."""
    module, _, inner = name.replace("/", ".").partition(":")
    found = _classes.get(name) or functools.reduce(
        lambda owner, part: getattr(owner, part, None), inner.split("."), sys.modules.get(module)
    )
    if not (isinstance(found, type) and (is_tensorclass(found) or issubclass(found, tuple))):
        raise TypeError(f"The rows were written as {module}.{inner}. Import that class first.")
    return found


def entries_of(node: TensorDict) -> dict[str, Any]:
    return node.__dict__["_tensordict"]


def as_plain(batch: Any) -> dict[str, Any]:
    """Turn a batch into a TensorDict with a device, and return its entries, to change in place.

    tensordict's public ways to do that cost more than the whole gather.
    """
    state = batch.__dict__
    object.__setattr__(batch, "__class__", TensorDict)
    state["_device"] = state["_device"] or _CPU
    for entry in (entries := entries_of(batch)).values():
        if type(entry) is not torch.Tensor and isinstance(entry, TensorDict):
            as_plain(entry)
    return entries


def stacked(rows: list[Any]) -> Any:
    if isinstance(rows[0], TensorDictBase) or is_tensorclass(rows[0]):
        return TensorDict.maybe_dense_stack(rows)
    return _pytree.tree_map(lambda *leaves: torch.stack(list(map(torch.as_tensor, leaves))), *rows)


def spread(value: torch.Tensor, batch: Any) -> torch.Tensor:
    """Repeated along the batch's further axes."""
    if value.shape[: batch.ndim] == batch.shape:
        return value
    return value.reshape(-1, *[1] * (batch.ndim - 1)).expand(batch.shape).clone()
