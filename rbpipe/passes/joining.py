"""Pieces from several buffers or shards as one batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase, is_non_tensor

from rbpipe.arguments import as_key, spell
from rbpipe.batch import BUFFER_ID, ROW_ID, WEIGHT, RowList, new_batch, new_strings
from rbpipe.cuda import upload
from rbpipe.pipeline.transfer import map_tensors
from rbpipe.rows.convert import take_rows
from rbpipe.rows.ragged import padded_alike
from rbpipe.sampling.plans import Plan
from rbpipe.views.reader import Gathered, Reader

_FLOATS = {torch.float32, torch.float64}


def _is_leaf(kind: type) -> bool:
    return issubclass(kind, torch.Tensor) or getattr(kind, "_is_non_tensor", False)


def common_fields(batches: list[Any]) -> Any:
    """The fields that all batches have, one batch after the other."""
    if not all(isinstance(batch, TensorDictBase) for batch in batches):
        raise TypeError("A Mixture needs buffers whose rows have named fields.")
    if any(WEIGHT in batch.keys() for batch in batches):  # noqa: SIM118
        for batch in batches:
            batch.setdefault(WEIGHT, torch.ones_like(batch[ROW_ID], dtype=torch.float32))
    each = [set(batch.keys(True, True, is_leaf=_is_leaf)) for batch in batches]
    keys = [k for k in batches[0].keys(True, True, is_leaf=_is_leaf) if all(k in s for s in each)]
    batches = [batch.select(*keys) for batch in batches]
    devices = (batch[ROW_ID].device for batch in batches)
    if device := next((each for each in devices if each.type != "cpu"), None):
        batches = [
            map_tensors(batch, lambda leaf: upload(leaf, device), device) for batch in batches
        ]
    padded_alike(batches)
    for key in keys:
        leaves = [batch.get(key) for batch in batches]
        kinds = {(getattr(leaf, "dtype", None) or "str", *leaf.shape[1:]) for leaf in leaves}
        if len({kind[1:] for kind in kinds}) == 1 and {k[0] for k in kinds} == _FLOATS:
            for batch, leaf in zip(batches, leaves, strict=True):
                batch.set(key, leaf.float())
        elif len(kinds) > 1:
            raise ValueError(
                f"The buffers disagree on {spell(as_key(key))}: {sorted(map(str, kinds))}. Make "
                "them agree with dtypes=, or with a transform on one of the buffers."
            )
    return concatenated(batches)


def concatenated(parts: Sequence[Any], order: np.ndarray | None = None) -> Any:
    """Like batches one after the other, and then in this order. ``torch.cat`` is far slower."""
    first = parts[0]
    if isinstance(first, torch.Tensor):
        whole = torch.cat(list(parts))
        return whole if order is None else take_rows(whole, order)
    if isinstance(first, RowList):
        rows = [row for part in parts for row in part]
        rows = rows if order is None else [rows[at] for at in order.tolist()]
        return RowList(rows, concatenated([part.info for part in parts], order))
    if isinstance(first, dict):
        return {name: concatenated([part[name] for part in parts], order) for name in first}
    size = torch.Size((sum(part.shape[0] for part in parts), *first.shape[1:]))
    if is_non_tensor(first):
        values = [value for part in parts for value in part.tolist()]
        return new_strings(values if order is None else [values[n] for n in order.tolist()], size)
    entries = concatenated([dict(part.items()) for part in parts], order)
    batch = new_batch(entries, size, first.device)
    if first._has_names():  # noqa: SLF001
        batch.names = first.names
    return batch


def _weights(plan: Plan) -> np.ndarray:
    anchors = len(plan.ids if plan.steps is None else plan.steps)
    return np.ones(anchors, np.float32) if plan.weights is None else plan.weights


def gather_as_one(members: list[int], pieces: list[tuple[Reader, Plan]], pinned: bool) -> Gathered:
    """Pieces whose readers have one form, straight into one batch. The caller holds every lock."""
    plans = [plan for _, plan in pieces]
    ids, steps, weights, *_ = zip(*plans, strict=True)
    derived = plans[0].derived and zip(*(plan.derived for plan in plans), strict=True)
    whole = Plan(
        np.concatenate(ids),
        None if steps[0] is None else np.concatenate(steps),
        None if all(each is None for each in weights) else np.concatenate([*map(_weights, plans)]),
        derived=list(map(np.concatenate, derived)) if derived else None,
        buffers=np.array(members).repeat(list(map(len, ids))),
    )
    return pieces[0][0].gather(whole, pinned, pieces=pieces)


def joined_info(members: list[int], infos: list[dict[str, torch.Tensor]]) -> dict[str, Any]:
    """Of each member's own bookkeeping."""
    each = [
        new_batch(info | {BUFFER_ID: torch.full_like(info[ROW_ID], member)}, info[ROW_ID].shape)
        for member, info in zip(members, infos, strict=True)
    ]
    return dict(common_fields(each))
