"""``sample(out=)``: a batch inside the tensors of an earlier one."""

from typing import Any

import torch
from tensordict import is_non_tensor, is_tensor_collection

from rbpipe.arguments import as_key, spell


def copy_into(out: Any, batch: Any) -> Any:
    """Fill ``out`` in place; or, if it does not fit, raise and leave it as it is."""
    tensors: list[tuple[torch.Tensor, torch.Tensor]] = []
    others: list[tuple[Any, str, Any]] = []

    def pair(key: tuple[str, ...], target: Any, source: Any) -> None:
        if is_tensor_collection(source) and is_tensor_collection(target):
            for name, value in source.items():
                if is_non_tensor(value):
                    others.append((target, name, value))
                else:
                    pair((*key, name), target.get(name, None), value)
        elif _kind(target) != _kind(source) or not isinstance(source, torch.Tensor):
            raise ValueError(
                f"out= does not fit: {spell(as_key(key)) if key else 'the batch'} is "
                f"{_kind(source)}, and there {_kind(target)}. Pass an earlier batch of tensors of "
                "the same size; with epochs, use drop_last=True."
            )
        else:
            tensors.append((target, source))

    pair((), out, batch)
    with torch.no_grad():
        for target, source in tensors:
            target.copy_(source)
    for node, name, value in others:
        node.set(name, value)
    return out


def _kind(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{value.dtype}{list(value.shape)}"
    return "absent" if value is None else f"a {type(value).__name__}"
