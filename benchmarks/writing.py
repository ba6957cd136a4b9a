"""Writing one row and many, into full buffers, whose memory has all been touched."""

import itertools

import torch
from tensordict import TensorDict

from benchmarks.measure import Job, in_turns
from benchmarks.results import Result, overhead, speedups
from benchmarks.workloads import (
    PIXEL_ROWS,
    ROWS,
    as_cpprb,
    as_numpy,
    full_cpprb,
    full_rbpipe,
    single_rows,
    torchrl_layouts,
    transitions,
)


def run() -> list[Result]:
    rows = transitions()
    return [
        *_add(rows),
        _extend("Extend by 100,000 rows", rows, ROWS),
        _extend("Extend by 1,000 pixel rows", transitions(1000, pixels=True), PIXEL_ROWS),
    ]


def _add(rows: TensorDict) -> list[Result]:
    ours, peer = full_rbpipe(rows), full_cpprb(rows)
    of_tensordicts, of_dicts = torchrl_layouts(rows)
    nested, flat, tensordicts = single_rows(as_numpy), single_rows(as_cpprb), single_rows()
    dicts = single_rows(lambda row: row.flatten_keys("_").to_dict())
    of_tensors = single_rows(lambda row: row.clone().to_dict())
    contenders = {
        "rbpipe": lambda: ours.add(next(nested)),
        "a TensorDict": lambda: ours.add(next(tensordicts)),
        "a dict of tensors": lambda: ours.add(next(of_tensors)),
        "TorchRL": [
            lambda: of_tensordicts.add(next(tensordicts)),
            lambda: of_dicts.add(next(dicts)),
        ],
        "cpprb": lambda: peer.add(**next(flat)),
    }
    times = in_turns(contenders)
    times["a dict of arrays"] = times["rbpipe"]
    return [
        *speedups("Add one row", times, {"TorchRL": 2, "cpprb": 1}),
        *(
            overhead("Add one TensorDict row", times, base, 1.3, "a TensorDict")
            for base in ("a dict of arrays", "a dict of tensors")
        ),
    ]


def _extend(what: str, rows: TensorDict, size: int) -> Result:
    ours = full_rbpipe(rows, size)
    contenders = {"rbpipe": lambda: ours.extend(rows), "a bare copy": _bare_copy(rows, size)}
    return overhead(what, in_turns(contenders), "a bare copy", 1.3)


def _bare_copy(rows: TensorDict, size: int) -> Job:
    """Copies each field to the next place in a ring as large as the buffer's."""
    fields = list(rows.values(include_nested=True, leaves_only=True))
    rings = [torch.cat([field] * (size // len(rows))).split(len(rows)) for field in fields]
    places = itertools.cycle(zip(*rings, strict=True))

    def copy() -> None:
        for place, field in zip(next(places), fields, strict=True):
            place.copy_(field)

    return copy
