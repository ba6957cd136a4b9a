"""Turning what users write into tensors, without changing a value."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import is_non_tensor

from rbpipe.arguments import Key, spell
from rbpipe.cuda import upload

_NUMPY_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 "
    "float16 float32 float64 complex64 complex128"
)
NUMPY_DTYPES = {getattr(torch, name): np.dtype(name) for name in _NUMPY_NAMES.split()}
_TORCH_DTYPES = {numpy: dtype for dtype, numpy in NUMPY_DTYPES.items()}
_address = torch.Tensor.data_ptr
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_MOST_AXES = 32
_NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def as_dtype(dtype: Any) -> torch.dtype:
    """A torch dtype from itself, its name or a NumPy type."""
    if isinstance(dtype, torch.dtype):
        return dtype
    name = dtype.removeprefix("torch.") if isinstance(dtype, str) else np.dtype(dtype).name
    found = getattr(torch, name, None)
    if not isinstance(found, torch.dtype):
        raise TypeError(f"{dtype!r} is not a dtype. Use one such as torch.float32 or 'uint8'.")
    return found


def dense(key: Key, tensor: torch.Tensor) -> torch.Tensor:
    """The same values in a plain tensor that owns its bytes, as the kernels need them."""
    if type(tensor) is not torch.Tensor:
        tensor = _unwrapped(key, tensor)
    if tensor.is_nested or tensor.layout is not torch.strided or tensor.is_quantized:
        raise _unsupported(key, "a nested, sparse or quantized tensor")
    try:
        has_memory = tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize
    except RuntimeError:
        raise _unsupported(key, "a tensor inside a torch.func transform") from None
    if not has_memory and tensor.numel() and not tensor.is_meta:
        # Autograd gives one of these for a gradient that is 0 everywhere.
        if not tensor._is_zerotensor():  # noqa: SLF001
            raise _unsupported(key, "a tensor whose memory has been freed")
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    if tensor.requires_grad or tensor.is_neg() or (tensor.dtype.is_complex and tensor.is_conj()):
        return tensor.detach().resolve_conj().resolve_neg()
    return tensor


def _unwrapped(key: Key, tensor: Any) -> torch.Tensor:
    kind = type(tensor)
    if kind.__name__ == "AsyncCollectiveTensor":
        return tensor.wait()
    if kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and not tensor.is_nested:
        return tensor.as_subclass(torch.Tensor)
    mends = {"DTensor": "its full_tensor() or to_local()", "MaskedTensor": "its to_tensor(0)"}
    raise TypeError(
        f"{spell(key)} is a {kind.__name__}, which does not hold its values as plain memory. "
        f"Write {mends.get(kind.__name__, 'a plain tensor')}, or use ListStorage."
    )


def addresses(tensors: Sequence[torch.Tensor]) -> np.ndarray:
    """Where contiguous tensors begin, for a kernel. The caller keeps them alive."""
    found = list(map(_address, tensors))
    if not all(found) and any(t.numel() and not at for t, at in zip(tensors, found, strict=True)):
        raise TypeError("A tensor has no memory. Use the buffer outside of tracing or fake modes.")
    return np.fromiter(found, np.int64, len(found))


def as_bytes(column: torch.Tensor) -> torch.Tensor:
    flat = column.reshape(-1)
    flat = flat.as_strided(flat.shape, (1,)) if flat.numel() < 2 else flat
    return flat.view(torch.uint8).reshape(len(column), column.nbytes // max(len(column), 1))


def take_rows(column: torch.Tensor, rows: np.ndarray) -> torch.Tensor:
    """As signed numbers, since accelerators may not index the wide unsigned ones."""
    signed = column.view(_SIGNED.get(column.dtype, column.dtype))
    return signed.index_select(0, upload(torch.from_numpy(rows), column.device)).view(column.dtype)


def on_host(values: Any) -> np.ndarray:
    if not isinstance(values, torch.Tensor):
        return np.asarray(values)
    if type(values) is not torch.Tensor or not values.data_ptr():
        values = dense(("The argument",), values)
    if values.dtype is torch.bfloat16:
        values = values.float()
    return values.numpy(force=values.requires_grad or not values.is_cpu)


def integers(values: Any, what: str) -> np.ndarray:
    array = on_host(values)
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{what} must be integers, not {array.dtype}.")
    return array.astype(np.int64, copy=False)


def as_array(key: Key, value: Any) -> tuple[Any, torch.dtype | None]:
    """A leaf as a tensor and the dtype that a new column would get; or as text, and None."""
    if isinstance(value, torch.Tensor):
        return dense(key, value), value.dtype
    if type(value) is np.ndarray and value.dtype in _TORCH_DTYPES:
        return _from_numpy(value), _TORCH_DTYPES[value.dtype]
    if is_non_tensor(value):
        value = value.tolist()
    from_python = not isinstance(value, np.ndarray | np.generic)
    if from_python or value.dtype.kind in "OUTS":
        items: Any = np.asarray(value, dtype=object) if not _holds_arrays(key, value) else None
        for kind in (str, bytes) if items is not None and items.size else ():
            if all(isinstance(item, kind) for item in items.flat):
                return items, None
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise _unsupported(key, f"a {type(value).__name__} that is no array ({error})") from None
    if array.dtype.name not in _NUMPY_NAMES.split():
        raise _unsupported(key, f"a {type(value).__name__} of NumPy type {array.dtype}")
    tensor = _from_numpy(array)
    if not from_python or _holds_arrays(key, value):
        return tensor, tensor.dtype
    if array.dtype.kind == "f" and not np.all((items == array) | (array != array)):
        raise ValueError(
            f"{spell(key)} mixes integers and other numbers that no one type holds exactly. "
            "Pass an array of the type you mean."
        )
    # Python's floats get torch's usual width; the cast still refuses one that overflows it.
    return tensor, _NARROWER.get(tensor.dtype, tensor.dtype)


def _holds_arrays(key: Key, value: Any) -> bool:
    for _ in range(_MOST_AXES + 1):
        if not (isinstance(value, list | tuple) and value):
            return False
        value = value[0]
        if isinstance(value, np.ndarray | np.number | torch.Tensor):
            return True
    raise ValueError(f"{spell(key)} has lists nested over {_MOST_AXES} deep. Does one hold itself?")


def _from_numpy(array: np.ndarray) -> torch.Tensor:
    # By its size and kind, since torch takes neither another byte order nor an alias.
    array = np.asarray(array, dtype=f"{array.dtype.kind}{array.itemsize}", order="C")
    if array.flags.writeable and min(array.strides, default=0) >= 0:
        return torch.from_numpy(array)
    if array.nbytes < 1 << 20 or min(array.strides) < 0:
        return torch.from_numpy(array.copy())
    with warnings.catch_warnings():  # it is only read, and too large to copy for a warning's sake
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array)


def _unsupported(key: Key, what: str) -> TypeError:
    return TypeError(
        f"{spell(key)} is {what}. Columns hold numbers, booleans, strings and bytes of one shape: "
        "convert it, name it in the storage's ragged=, or use ListStorage for Python objects."
    )


def cast(key: Key, tensor: torch.Tensor, dtype: torch.dtype, declared: bool) -> torch.Tensor:
    """``tensor`` as ``dtype``, or an error if that would change a value by more than is allowed.

    Floats may be rounded from 64 to 32 bits, or to a type that the user ``declared``.
    """
    if tensor.dtype is dtype:
        return tensor
    if tensor.is_complex() and not dtype.is_complex:
        raise ValueError(f"{spell(key)} is complex, but its column is {dtype_name(dtype)}.")
    if tensor.is_mps:  # which has no float64 to compare in
        tensor = tensor.cpu()
    result = tensor.to(dtype)
    rounds = (tensor.is_floating_point() or tensor.is_complex()) and (
        dtype in _NARROWER.values() or (declared and dtype.is_floating_point)
    )
    wide = torch.complex128 if dtype.is_complex else torch.float64
    if rounds:
        changed = torch.isfinite(tensor.to(wide)) & ~torch.isfinite(result.to(wide))
    else:
        # The way back can undo a wrap-around (-1 to 255 to -1), so sizes are compared as well.
        before, after = tensor.to(wide), result.to(wide)
        back = (result.real if dtype.is_complex else result).to(tensor.dtype)
        changed = ((back != tensor) | (before != after)) & ~(before.isnan() & after.isnan())
    if changed.any():
        first = int(changed.flatten().nonzero()[0])
        raise ValueError(
            f"{spell(key)} holds {tensor.flatten()[first].item()!r}, which its {dtype_name(dtype)} "
            "column cannot hold. A column gets its type from the first write, unless you set it: "
            f"pass dtypes={{{spell(key) if key else '()'}: ...}} to the buffer, with a wider type."
        )
    return result
