"""Arrays that show where episodes end, and are kept as fields besides."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rbpipe.datasets.readers.arrays import Table


class _Hint(NamedTuple):
    mark: str
    is_set: Callable[[np.ndarray], np.ndarray] = lambda values: values != 0


# The arrays of dm_env and its heirs, where a row is what a step returned. Of several arrays that
# give the same mark, the first counts.
_OF_TIME_STEPS = {
    "is_last": _Hint("done"),
    "step_type": _Hint("done", lambda values: values == 2),
    "is_first": _Hint("episode_start"),
    "is_terminal": _Hint("terminated"),
    "discount": _Hint("terminated", lambda values: values == 0),
}
_OF_D3RLPY = {"episode_terminals": _Hint("done")}
HINTS = _OF_TIME_STEPS | _OF_D3RLPY


def time_step_arrays(arrays: Mapping[str, Any]) -> list[str]:
    return [name for name in _OF_TIME_STEPS if name in arrays]


def hinted(table: Table, marks: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The marks to add. A file that has any of the usual ones is taken at its word."""
    keys, found = {name: key for key, name in table.names.items()}, {}
    for name, hint in (_OF_D3RLPY if marks else HINTS).items():
        if name in keys and hint.mark not in marks and hint.mark not in found:
            values = table.read(keys[name], slice(0, table.rows))
            if values.size == table.rows and not values.dtype.hasobject:
                found[hint.mark] = hint.is_set(values).reshape(-1, 1)
    return found
