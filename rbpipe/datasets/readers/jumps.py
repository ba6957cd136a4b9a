"""Episode ends that no flag marks, found where the observations do not follow on."""

import numpy as np

from rbpipe.arguments import Key
from rbpipe.datasets.readers.arrays import Table
from rbpipe.datasets.readers.common import Notes

_ROUNDING_STEPS = 4


def find_jumps(table: Table, ended: np.ndarray, notes: Notes) -> np.ndarray:
    """The rows that have not ``ended``, yet whose next observation is not the following row's."""
    jumps = np.zeros(table.rows, bool)
    for span in table.blocks(table.rows - 1):
        for key in table.observations:
            jumps[span] |= _jumps_in(table, key, span)
    jumps &= ~ended
    count, unflagged = np.count_nonzero(jumps), np.count_nonzero(~ended[:-1])
    if 2 * count > unflagged:
        notes.add(
            f"At {count:,} of the {unflagged:,} rows that should lead to another, the next "
            "observation is not the following row's observation. The rows seem to be shuffled or "
            "noisy, so no episode was cut there. If they are shuffled, do not use slices or "
            "views. Pass ignore_jumps=True to skip this check."
        )
        return np.zeros(table.rows, bool)
    return jumps


def _jumps_in(table: Table, key: Key, span: slice) -> np.ndarray:
    stated = table.read(("next", *key), span)
    following = table.read(key, slice(span.start + 1, span.stop + 1))
    stated, following = stated.reshape(len(stated), -1), following.reshape(len(stated), -1)
    jumps: np.ndarray = (stated != following).any(axis=1)
    floats = [values.dtype for values in (stated, following) if values.dtype.kind in "fc"]
    if floats:
        # The two arrays may have been rounded apart, or saved in different types.
        error = _ROUNDING_STEPS * max(float(np.finfo(dtype).eps) for dtype in floats)
        close = np.isclose(stated[jumps], following[jumps], error, error, equal_nan=True)
        jumps[jumps] = ~close.all(axis=1)
    return jumps
