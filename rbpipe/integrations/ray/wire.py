"""Tensors as NumPy arrays, which Ray sends as plain bytes, and back."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase, is_non_tensor

from rbpipe.arguments import Key
from rbpipe.internals import NUMPY_DTYPES, Schema, nested, new_batch, new_strings

BARE = "row"  # where a row that is a bare tensor travels, beside its bookkeeping
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def to_array(leaf: Any) -> np.ndarray:
    """Strings become objects, and a type that NumPy lacks becomes integers of the same bits."""
    if isinstance(leaf, np.ndarray):
        return leaf
    if is_non_tensor(leaf):
        return np.array(leaf.tolist(), object).reshape(leaf.shape)
    if leaf.dtype not in NUMPY_DTYPES:
        leaf = leaf.view(_SAME_WIDTH[leaf.dtype.itemsize])
    return leaf.numpy(force=True)


def _to_tensor(array: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor if tensor.dtype is dtype else tensor.view(dtype)


def to_rows(schema: Schema, columns: Mapping[Key, np.ndarray]) -> Any:
    """Columns as the nested fields that a buffer takes. Ray's arrays are read-only."""
    leaves = {}
    for key, array in columns.items():
        field = schema.fields[key]
        leaves[key] = array if field.text else _to_tensor(array.copy(), field.dtype)
    return nested(leaves)


class Form(NamedTuple):
    """What a batch is besides its arrays. The first axis is left open."""

    nodes: list[tuple[int, str, tuple[int, ...]]]  # parent, name, size; the root comes first
    leaves: list[tuple[int, str, torch.dtype | None]]  # parent, name, type; None for strings
    names: dict[int, list[str | None]]  # of the batch dimensions, for the nodes that have any

    def build(self, arrays: list[np.ndarray]) -> Any:
        """A batch that takes the arrays over."""
        entries: list[dict[str, Any]] = [{} for _ in self.nodes]
        for (parent, name, dtype), array in zip(self.leaves, arrays, strict=True):
            entries[parent][name] = (
                new_strings(array.tolist(), torch.Size(array.shape))
                if dtype is None
                else _to_tensor(array, dtype)
            )
        built: dict[int, Any] = {}
        for number, (parent, name, size) in reversed(list(enumerate(self.nodes))):
            node = new_batch(entries[number], torch.Size((len(arrays[0]), *size)))
            if number:
                entries[parent][name] = node
            built[number] = node
        for number, names in self.names.items():
            built[number].names = names
        return node


def take_apart(batch: TensorDictBase) -> tuple[Form, list[np.ndarray]]:
    form, arrays = Form([], [], {}), []

    def walk(node: TensorDictBase, parent: int, name: str) -> None:
        number = len(form.nodes)
        form.nodes.append((parent, name, tuple(node.batch_size[1:])))
        if any(node.names):
            form.names[number] = list(node.names)
        for key, value in node.items():
            if isinstance(value, torch.Tensor) or is_non_tensor(value):
                form.leaves.append((number, key, value.dtype if torch.is_tensor(value) else None))
                arrays.append(to_array(value))
            else:
                walk(value, number, key)

    walk(batch, 0, "")
    return form, arrays
