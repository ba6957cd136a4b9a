"""Nested data to bytes and back, with no pickle.

A blob is a safetensors file of uint8 tensors. ``json`` holds the structure, in which each value
that JSON lacks is an object with one key that names its kind; the others hold arrays' bytes.
"""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase

from rbpipe.batch import Batch, RowList
from rbpipe.checkpoint import upgrade
from rbpipe.rows.convert import as_dtype, dense, dtype_name
from rbpipe.rows.ragged import Ragged, as_jagged
from rbpipe.sampling.plans import KINDS, NAMES

_WORTH_SHARING = 1024
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}


class Later(NamedTuple):
    """A value that is packed only when it is written, so that few are in memory at once."""

    packed: Callable[[], bytes]


class _Packer:
    def __init__(self, lenient: bool) -> None:
        self.blobs: dict[str, np.ndarray] = {}
        self._lenient = lenient
        self._names: dict[tuple[int, int], str] = {}  # of large blobs, by address and size

    def _blob(self, array: np.ndarray) -> str:
        """An array that comes up again is saved once. Fingerprints count it each time."""
        name, raw = str(len(self.blobs)), np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        if len(raw) >= _WORTH_SHARING and not self._lenient:
            name = self._names.setdefault((raw.ctypes.data, len(raw)), name)
        self.blobs[name] = raw
        return name

    def encode(self, value: Any, where: str) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if np.isfinite(value) else {"float": repr(value)}
        if kind is list:
            return [self.encode(item, f"{where}[{i}]") for i, item in enumerate(value)]
        if kind in _SEQUENCES.values():
            items = list(value) if kind is tuple else sorted(value, key=repr)
            return {kind.__name__: self.encode(items, where)}
        if kind in NAMES:
            return {"record": [NAMES[kind], self._pairs(value._asdict(), where)]}
        if kind is dict:
            return {"dict": self._pairs(value, where)}
        if kind is bytes:
            return {"bytes": self._blob(np.frombuffer(value, np.uint8))}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSUmM":
            name = "array" if isinstance(value, np.ndarray) else "scalar"
            return {name: [self._blob(np.asarray(value)), value.dtype.str, list(value.shape)]}
        if (
            isinstance(value, torch.Tensor)
            and value.layout is torch.strided
            and not value.is_nested
        ):
            flat = dense((where,), value).cpu().contiguous().as_strided((value.numel(),), (1,))
            blob = self._blob(flat.view(torch.uint8).numpy())
            return {"tensor": [blob, dtype_name(value.dtype), list(value.shape)]}
        if isinstance(value, torch.Tensor) and value.layout is torch.jagged:
            whole: Any = value.contiguous()
            return {"jagged": self.encode([whole.values(), whole.offsets()], where)}
        if kind is RowList:
            return {"rows": self.encode([list(value), value.info], where)}
        if isinstance(value, NonTensorStack):
            return {"stack": self.encode(list(value.unbind(0)), where)}
        if isinstance(value, NonTensorData):
            return {"data": [self.encode(value.data, where), list(value.batch_size)]}
        if isinstance(value, TensorDictBase):
            name = "batch" if kind is Batch else "tensordict"
            return {name: [self._pairs(value, where), list(value.batch_size), value.names]}
        if self._lenient:
            return kind.__qualname__
        raise TypeError(
            f"{where} is a {kind.__module__}.{kind.__qualname__}, which cannot be saved without "
            "pickle. Store tensors, arrays, TensorDicts, numbers, strings, bytes, or lists, "
            "tuples, sets and dicts of those."
        )

    def _pairs(self, mapping: Any, where: str) -> list[Any]:
        return [
            [self.encode(k, where), self.encode(v, f"{where}[{k!r}]")] for k, v in mapping.items()
        ]


def _pieces(value: Any, name: str, lenient: bool) -> dict[str, np.ndarray]:
    packer = _Packer(lenient)
    structure = json.dumps(packer.encode(value, name), separators=(",", ":")).encode()
    return {"json": np.frombuffer(structure, np.uint8), **packer.blobs}


def pack(value: Any, name: str = "state") -> bytes:
    if isinstance(value, Later):
        return value.packed()
    return safetensors.numpy.save(_pieces(value, name, lenient=False))


def packed_now(value: Any, name: str) -> Later:
    """For a value that may change before it is written."""
    if isinstance(value, Later):
        return value
    content = pack(value, name)
    return Later(lambda: content)


def feed_hash(digest: Any, value: Any) -> None:
    """For fingerprints. Of an object that cannot be saved, only the type counts."""
    for piece in _pieces(value, "", lenient=True).values():
        digest.update(piece.data)


def unpack(blob: bytes) -> Any:
    blobs, offsets = safetensors.numpy.load(blob), dict[bytes, torch.Tensor]()

    def decode(tagged: dict[str, Any]) -> Any:
        ((kind, body),) = tagged.items()
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](body)
        match kind:
            case "float":
                return float(body)
            case "dict":
                return dict(body)
            case "record":
                return KINDS[body[0]](**upgrade.record_fields(body[0], dict(body[1])))
            case "bytes":
                return blobs[body].tobytes()
            case "array" | "scalar":
                array = blobs[body[0]].view(body[1]).reshape(body[2])
                return array if kind == "array" else array[()]
            case "tensor":
                tensor = torch.empty(body[2], dtype=as_dtype(body[1]), device="cpu")
                if tensor.numel():
                    tensor.view(-1).view(torch.uint8).numpy()[:] = blobs[body[0]]
                return tensor
            case "jagged":
                ends = body[1][1:].numpy()
                return as_jagged([Ragged(body[0], ends, ends.shape)], offsets)[0]
            case "rows":
                return RowList(*body)
            case "stack":
                return NonTensorStack(*body)
            case "data":
                return NonTensorData(body[0], batch_size=body[1])
            case "batch" | "tensordict":
                container = Batch if kind == "batch" else TensorDict
                return container(dict(body[0]), body[1], names=body[2] if any(body[2]) else None)
        raise ValueError(f"{kind!r} is not a kind of value that rbpipe saves.")

    return json.loads(blobs["json"].tobytes(), object_hook=decode)
