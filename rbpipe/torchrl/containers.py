"""Tuples, dicts, tensors and tensorclasses as named fields, and back.

Each node gets a mark: a field with no elements, whose name says which container the node was. Being
a field, it reaches every process that shares the rows, and their checkpoints.
"""

import functools
import sys
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase, is_tensorclass
from torch.utils import _pytree

from rbpipe.batch import BOOKKEEPING, RowList

KIND = "<kind> "
_OWN = "<own> "  # the prefix of a user's field that is named like bookkeeping, such as index
_PLAIN = {"dict": dict, "tuple": tuple, "list": list}
_classes: dict[str, Any] = {}
_CPU = torch.device("cpu")


def to_fields(data: Any, lead: torch.Size) -> Any:
    if isinstance(data, TensorDictBase):
        taken = [name for name in BOOKKEEPING if name in data.keys()]  # noqa: SIM118
        data = data.copy() if taken else data
        for name in taken:
            data.rename_key_(name, _OWN + name)
        return data
    kind, mark = type(data), torch.empty(*lead, 0, dtype=torch.bool)
    name = f"{kind.__module__}:{kind.__qualname__}".replace(".", "/")
    if is_tensorclass(data) or hasattr(data, "_fields"):
        _classes[name] = kind
    if is_tensorclass(data):
        return to_fields(data.to_tensordict(retain_none=False), lead).set(KIND + name, mark)
    if not isinstance(data, Mapping | tuple | list):
        return {"value": data, KIND + "leaf": mark}
    if not hasattr(data, "_fields"):
        name = (
            "dict" if isinstance(data, Mapping) else "list" if isinstance(data, list) else "tuple"
        )
    items = data.items() if isinstance(data, Mapping) else enumerate(data)
    return {
        _OWN * (key in BOOKKEEPING) + str(key): to_fields(item, lead) if _is_node(item) else item
        for key, item in items
    } | {KIND + name: mark}


def _is_node(value: Any) -> bool:
    return isinstance(value, Mapping | tuple | list) or is_tensorclass(value)


def without_bookkeeping(rows: Any) -> Any:
    """So that a batch can be written again."""
    names = rows.keys()
    return rows.exclude(*BOOKKEEPING) if "index" in names or "priority_weight" in names else rows


def leading_shape(data: Any, axes: int) -> torch.Size:
    while not hasattr(data, "shape") and isinstance(data, Mapping | tuple | list) and data:
        data = next(iter(data.values() if isinstance(data, Mapping) else data))
    return torch.Size(getattr(data, "shape", ())[:axes])


def device_of(fields: Any) -> torch.device:
    leaves = (leaf for leaf in _pytree.tree_leaves(fields) if torch.is_tensor(leaf))
    return next((leaf.device for leaf in leaves if not leaf.is_cpu), _CPU)


def first(batch: Any, share: float) -> Any:
    """The leading ``share`` of the rows of one of rbpipe's batches."""
    count = round(share * len(batch))
    if isinstance(batch, RowList):
        return RowList(batch[:count], {key: own[:count] for key, own in batch.info.items()})
    return batch if share == 1 else batch[:count]


def is_marked(batch: TensorDictBase) -> bool:
    return any(name.startswith((KIND, _OWN)) for name in batch.keys())  # noqa: SIM118


def from_fields(node: Any) -> Any:
    if not isinstance(node, TensorDict):
        return node
    names = list(node.keys())
    for name in names:
        if name.startswith(_OWN):
            node.rename_key_(name, name.removeprefix(_OWN))
    mark = next((name for name in names if name.startswith(KIND)), None)
    if mark is None:
        return node
    del node[mark]
    name = mark.removeprefix(KIND)
    kind: Any = _PLAIN.get(name) or (None if name == "leaf" else _class_called(name))
    if kind is not None and is_tensorclass(kind):
        return kind.from_tensordict(node)
    items = {key: from_fields(value) for key, value in node.items()}
    if kind in (None, dict):
        return items if kind else items["value"]
    values = [items[str(place)] for place in range(len(items))]
    return kind(values) if name in _PLAIN else kind(*values)


def _class_called(name: str) -> Any:
    """Nothing is imported, since the name may come from a checkpoint."""
    module, _, inner = name.replace("/", ".").partition(":")
    found = _classes.get(name) or functools.reduce(
        lambda owner, part: getattr(owner, part, None), inner.split("."), sys.modules.get(module)
    )
    if not (isinstance(found, type) and (is_tensorclass(found) or issubclass(found, tuple))):
        raise TypeError(f"The rows were written as {module}.{inner}. Import that class first.")
    return found


def as_plain(batch: Any) -> dict[str, Any]:
    """Turn a batch into a TensorDict with a device, and return its entries, to change in place.

    tensordict's public ways to do that cost more than the whole gather.
    """
    state = batch.__dict__
    object.__setattr__(batch, "__class__", TensorDict)
    state["_device"] = state["_device"] or _CPU
    for entry in (entries := state["_tensordict"]).values():
        if type(entry) is not torch.Tensor and isinstance(entry, TensorDict):
            as_plain(entry)
    return entries


def stacked(rows: list[Any]) -> Any:
    if isinstance(rows[0], TensorDictBase) or is_tensorclass(rows[0]):
        return TensorDict.maybe_dense_stack(rows)
    return _pytree.tree_map(lambda *leaves: torch.stack(list(map(torch.as_tensor, leaves))), *rows)
