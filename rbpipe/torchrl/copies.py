"""Where TorchRL gives a view of the storage, the layer gives a copy that refuses to be edited."""

# ruff: noqa: SLF001  # see docs/architecture.md

import functools
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict, is_non_tensor, is_tensor_collection
from torch.utils import _pytree

from rbpipe.torchrl.containers import entries_of

_is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]
_BASE = vars(torch._C.TensorBase)["_base"].__get__
_REFUSAL = (
    "This is a copy of stored rows, so the edit would not reach the buffer. To change the rows, "
    "assign buffer[key] = values or buffer[index] = rows. To edit a copy, clone() it first."
)


class ReadOnly(torch.Tensor):
    """So are its views. Whatever is computed from it is a plain tensor."""

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func == _BASE:  # torch.compile follows it to its end
                return func(*args, **kwargs or {})
            if func.__name__ in ("__reduce_ex__", "__deepcopy__", "__repr__", "__format__"):
                return func(args[0].as_subclass(torch.Tensor), *args[1:], **kwargs or {})
            guarded = [each for each in _pytree.tree_leaves((args, kwargs)) if type(each) is cls]
            versions = [each._version for each in guarded]
            result = func(*args, **kwargs or {})
            if versions != [each._version for each in guarded]:
                raise RuntimeError(_REFUSAL)

            def kept(value: Any) -> Any:
                is_view = torch.is_tensor(value) and any(
                    _is_alias_of(value, each) for each in guarded
                )
                return read_only(value) if is_view or isinstance(value, np.ndarray) else value

            return tuple(map(kept, result)) if type(result) is tuple else kept(result)


class _FixedEntries(dict[str, Any]):
    """A TensorDict's entries. It can gain fields, and those from the storage stay."""

    def __setitem__(self, name: str, value: Any) -> None:
        before = self.get(name, value)
        is_node = type(before) is TensorDict and isinstance(entries_of(before), _FixedEntries)
        if value is not before and name != "index" and (is_node or type(before) is ReadOnly):
            raise RuntimeError(_REFUSAL)
        super().__setitem__(name, value)

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def read_only(rows: Any, is_whole: bool = False) -> Any:
    """With ``is_whole``, they are what in TorchRL can be the very object that the storage holds."""
    if type(rows) is torch.Tensor and not rows.is_nested:
        if rows.is_inference():  # such a tensor keeps no count of its edits
            with torch.inference_mode(False):
                rows = rows.clone()
        return rows.as_subclass(ReadOnly)
    if type(rows) is TensorDict:
        entries = {name: read_only(value, is_whole) for name, value in entries_of(rows).items()}
        rows._tensordict = _FixedEntries(entries) if is_whole else entries
    elif type(rows) is LazyStackedTensorDict:
        read_only(rows.tensordicts, is_whole)
    elif is_tensor_collection(rows):
        return rows if is_non_tensor(rows) else rows.apply(read_only, filter_empty=False)
    elif type(rows) in (dict, list, tuple) or hasattr(rows, "_fields"):
        each = functools.partial(read_only, is_whole=is_whole)
        return _pytree.tree_map(each, rows, is_leaf=is_tensor_collection)
    elif isinstance(rows, np.ndarray):
        rows.flags.writeable = False
    return rows
