"""Keeping a sampler that has hooks up to date with its buffer."""

from typing import Any

import numpy as np

from rbpipe.atomic import Change
from rbpipe.sampling.rows import STATE, Rows
from rbpipe.sampling.samplers import Sampler, is_own_code
from rbpipe.storage.arena import Directory
from rbpipe.storage.table import Table
from rbpipe.timeline import HEAD, TAIL


class Briefing:
    """Compares the clock with the one that the sampler last heard of, just before it is used.

    So a write costs nothing, and no write is missed: not one in another process, nor one that was
    interrupted.
    """

    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._listens = is_own_code(sampler, "added") or is_own_code(sampler, "removed")
        self._saves = is_own_code(sampler, "state_dict") and is_own_code(sampler, "load_state_dict")
        self.is_needed = self._listens or self._saves
        self._heard: np.ndarray | None = None  # the clock
        self._loads = 0  # how often the rows had been replaced by then
        self._telling = False
        self._unloaded: dict[str, Any] | None = None

    def catch_up(self, table: Table, rows: Rows, loads: int) -> None:
        self._load_state()
        if self._listens and not self._telling:  # a signal handler may save in the middle of it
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
        added = timeline.ids_between(np.maximum(kept_to, now[:, TAIL]), now[:, HEAD])
        if len(added):
            self._sampler.added(rows, np.sort(added))
        self._heard, self._loads = now, loads

    def _load_state(self) -> None:
        if self._unloaded is not None:
            self._sampler.load_state_dict(self._unloaded)
            self._unloaded = None

    def save(self, table: Table | None) -> dict[str, Any]:
        """Call ``catch_up`` first, if there are rows."""
        self._load_state()
        arrays = table.directory.arrays if table else {}
        own = {name: array.copy() for name, array in arrays.items() if name.startswith(STATE)}
        state = self._sampler.state_dict() if self._saves else None
        kind = type(self._sampler).__name__
        return {"kind": kind, "arrays": own, "state": state, "heard": self._heard}

    def restore(self, change: Change, saved: Any, table: Table | None, loads: int) -> None:
        """A sampler that has saved nothing hears of the load as of any other change."""
        if saved["kind"] != type(self._sampler).__name__:
            return
        if table is not None:
            self._restore_arrays(change, saved["arrays"], table.directory)
        state = saved["state"] if self._saves else None
        if state is not None or saved["arrays"]:
            change.assign(self, _heard=saved["heard"], _loads=loads, _unloaded=state)
            change.afterwards(self._load_state)

    def _restore_arrays(self, change: Change, saved: dict[str, Any], directory: Directory) -> None:
        for name, array in directory.arrays.items():
            if name.startswith(STATE):
                change.put(array, ..., 0)
        for name, values in saved.items():
            array = directory.array(name, values.shape, values.dtype)
            if array.shape != values.shape:
                raise ValueError(
                    f"The sampler's {name} has shape {list(array.shape)}, and the checkpoint's "
                    f"{list(values.shape)}. Load it into a new buffer."
                )
            change.put(array, ..., values)
