"""Keeping a sampler that has hooks up to date with its buffer."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rbpipe.kernels.ring import HEAD, TAIL
from rbpipe.sampling.rows import STATE, Rows
from rbpipe.sampling.samplers import Sampler, is_own_code
from rbpipe.storage.table import Table


class Hooks:
    """Compares the clock with the one that the sampler last heard of, just before it is used.

    So a write costs nothing, and none is missed, even one in another process.
    """

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._listens = is_own_code(sampler, "added") or is_own_code(sampler, "removed")
        self._saves = is_own_code(sampler, "state_dict") and is_own_code(sampler, "load_state_dict")
        self.is_needed = self._listens or self._saves
        self._heard: np.ndarray | None = None  # the clock
        self._loads = 0  # how often the rows had been replaced by then
        self._telling = False

    def catch_up(self, table: Table, rows: Rows, loads: int) -> None:
        if self._listens and not self._telling:  # a hook may ask for the state
            try:
                self._telling = True
                self._tell(table, rows, loads)
            finally:
                self._telling = False

    def _tell(self, table: Table, rows: Rows, loads: int) -> None:
        timeline, now = table.timeline, table.timeline.clock.copy()
        heard = np.zeros_like(now) if self._heard is None else self._heard
        kept_from, kept_to = np.clip(now[:, TAIL], heard[:, TAIL], heard[:, HEAD]), heard[:, HEAD]
        if loads != self._loads:
            kept_from, kept_to = heard[:, HEAD], now[:, TAIL]
        if len(removed := timeline.ids_between(heard[:, TAIL], kept_from)):
            self._sampler.removed(rows, np.sort(removed))
        # A load does not bring back the clock of a slot that holds no row.
        added = timeline.ids_between(np.clip(kept_to, now[:, TAIL], now[:, HEAD]), now[:, HEAD])
        if len(added):
            self._sampler.added(rows, np.sort(added))
        self._heard, self._loads = now, loads

    def save(self, table: Table | None) -> dict[str, Any]:
        """Call ``catch_up`` first, if there are rows."""
        arrays = table.directory.arrays if table else {}
        own = {name: array.copy() for name, array in arrays.items() if name.startswith(STATE)}
        state = self._sampler.state_dict() if self._saves else None
        kind = type(self._sampler).__name__
        return {"kind": kind, "arrays": own, "state": state, "heard": self._heard}

    def restorer(self, saved: Any, table: Table | None) -> Callable[[int], None]:
        """Check a saved state. The call that takes it on gets the count of loads.

        A sampler that has saved nothing hears of the load as of any other change.
        """
        if saved["kind"] != type(self._sampler).__name__:
            return lambda loads: None
        for name, values in saved["arrays"].items():
            shape = table.directory.array(name, values.shape, values.dtype).shape if table else None
            if shape is not None and shape != values.shape:
                raise ValueError(
                    f"The sampler's {name} has shape {list(shape)}, and the checkpoint's "
                    f"{list(values.shape)}. Load it into a new buffer."
                )

        def restore(loads: int) -> None:
            for name, array in table.directory.arrays.items() if table else ():
                if name.startswith(STATE):
                    array[...] = saved["arrays"].get(name, 0)
            state = saved["state"] if self._saves else None
            if state is not None or saved["arrays"]:
                self._heard, self._loads = saved["heard"], loads
            if state is not None:
                self._sampler.load_state_dict(state)

        return restore
