"""The buffers' pieces as one batch."""

import operator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase

from rbpipe.arguments import as_key, spell
from rbpipe.batch import BUFFER_ID, ROW_ID, WEIGHT, loadable
from rbpipe.iteration.tickets import Immediate

_FLOATS = {torch.float32, torch.float64}


def _is_leaf(kind: type) -> bool:
    return issubclass(kind, torch.Tensor) or getattr(kind, "_is_non_tensor", False)


def join(batches: list[Any]) -> Any:
    """The fields that all batches have, one batch after the other."""
    if not all(isinstance(batch, TensorDictBase) for batch in batches):
        raise TypeError("A Mixture needs buffers whose rows have named fields.")
    if any(WEIGHT in batch.keys() for batch in batches):  # noqa: SIM118
        for batch in batches:
            batch.setdefault(WEIGHT, torch.ones_like(batch[ROW_ID], dtype=torch.float32))
    each = [set(batch.keys(True, True, is_leaf=_is_leaf)) for batch in batches]
    keys = [k for k in batches[0].keys(True, True, is_leaf=_is_leaf) if all(k in s for s in each)]
    batches = [batch.select(*keys) for batch in batches]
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
    return loadable(torch.cat(batches))


def concatenated(each: list[dict[Any, torch.Tensor]]) -> dict[Any, torch.Tensor]:
    """The fields that all have. Rows that have no weight get 1."""
    if any(WEIGHT in fields for fields in each):
        for fields in each:
            if WEIGHT not in fields:
                fields[WEIGHT] = torch.ones_like(fields[ROW_ID], dtype=torch.float32)
    keys = list(filter(set(each[0]).intersection(*each[1:]).__contains__, each[0]))
    values = zip(*map(operator.itemgetter(*keys), each), strict=True)
    return dict(zip(keys, map(torch.cat, values), strict=True))


def join_alike(members: list[int], pieces: list[Immediate]) -> Any:
    """``join`` for pieces whose draws are alike, without a TensorDict for each."""
    each = [piece.draw.fields(piece.gathered) for piece in pieces]
    batch = concatenated(each)
    ids, draw = batch[ROW_ID], pieces[0].draw
    owners = np.array(members).repeat([fields[ROW_ID].numel() for fields in each])
    batch[BUFFER_ID] = draw.upload(owners.reshape(ids.shape))
    return draw.nest(batch, tuple(ids.shape[: len(pieces[0].gathered.layout.lead)]))
