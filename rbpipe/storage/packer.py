"""A small write that needs no conversion goes straight to a block of bytes."""

import math
import struct
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
import torch
from tensordict import TensorDict

from rbpipe.arguments import Key
from rbpipe.schema import Schema, Shape
from rbpipe.values import NUMPY_DTYPES

# From a write and its number of leading axes, to each field's values in turn and those axes' sizes.
Packer: TypeAlias = Callable[[Any, int], tuple[bytes, Shape] | None]

_MOST_BYTES = 1 << 17  # beyond that, the extra copy costs more than the full check
# For each column type, the Python scalar that it takes. `pack` raises on one that is out of range.
_SCALARS = {
    torch.float32: (float, struct.Struct("=f").pack),
    torch.float64: (float, struct.Struct("=d").pack),
    torch.int64: (int, struct.Struct("=q").pack),
    torch.bool: (bool, struct.Struct("=?").pack),
}


def compile_packer(schema: Schema, order: Iterable[Key]) -> Packer | None:
    """The function gives None for a write that needs the full check."""
    fields = [schema.fields[key] for key in order]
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
            *(_SCALARS.get(field.dtype, (None, None)) if not field.shape else (None, None)),
        )
        for field in fields
    ]
    ndarray, tensor, generic = np.ndarray, torch.Tensor, np.generic
    most_rows = _MOST_BYTES // max(sum(field.nbytes for field in fields), 1)

    def pack(row: Any, axes: int) -> tuple[bytes, Shape] | None:
        if type(row) is TensorDict:
            row = dict(row.items())
        if type(row) is not dict or len(row) != children[0]:
            return None
        nodes, parts = [row], []
        lead: Shape = ()
        try:
            for parent, name, size in branches:
                node = nodes[parent][name]
                if type(node) is TensorDict:
                    node = dict(node.items())
                if type(node) is not dict or len(node) != size:
                    return None
                nodes.append(node)
            for parent, name, dtype, shape, scalar, pack_scalar in leaves:
                value = nodes[parent][name]
                kind = type(value)
                if kind is not ndarray:
                    if kind is scalar and not axes:
                        parts.append(pack_scalar(value))
                        continue
                    if kind is tensor and value.data_ptr():
                        value = value.numpy()
                    elif not isinstance(value, generic):
                        return None
                if axes and not lead:
                    lead = value.shape[:axes]
                    if len(lead) < axes or not 0 < math.prod(lead) <= most_rows:
                        return None
                is_alike = value.dtype is dtype or value.dtype == dtype
                if value.shape != lead + shape or not is_alike:
                    return None
                parts.append(value.tobytes())
        except (KeyError, TypeError, RuntimeError, OverflowError, struct.error):
            return None
        return b"".join(parts), lead

    return pack
