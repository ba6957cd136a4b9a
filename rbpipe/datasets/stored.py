"""A buffer's rows as they are stored, one field at a time, so that no other is decoded."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rbpipe import ReplayBuffer
from rbpipe.arguments import Key
from rbpipe.datasets.readers.common import spans
from rbpipe.internals import store_of


class StoredRows:
    """``ids`` lists the rows, episode after episode, and ``lengths`` counts them for each."""

    def __init__(self, buffer: Any, wanted_by: str) -> None:
        if not isinstance(buffer, ReplayBuffer) or buffer.storage.holds_objects:
            raise TypeError(
                f"{wanted_by} reads the fields of a dataset, or of a ReplayBuffer on a tensor or "
                "memmap storage. Pass one of those; of a Mixture, one of its buffers."
            )
        self._source, self._store = buffer.internals.source, store_of(buffer)
        self._wanted_by = wanted_by
        with self._store.lock:
            self._list_rows()

    def _list_rows(self) -> None:
        self._store.check_open()
        if not self._store.held():
            raise ValueError(f"{self._wanted_by} was given an empty buffer. Write some rows first.")
        table, self._era = self._store.laid_out().table, self._source.era()
        self.schema, self.rule, timeline = table.schema, table.rule, table.timeline
        self.ids, self.lengths = timeline.held_ids(), table.episode_lengths()
        self.starts = np.cumsum(self.lengths) - self.lengths

    def read(self, key: Key, ids: np.ndarray) -> Any:
        """A tensor, or an array of strings."""
        with self._store.lock:
            return self._read(key, ids)

    def _read(self, key: Key, ids: np.ndarray) -> Any:
        table = self._store.laid_out().table
        if self._source.era() != self._era or not table.timeline.holds_all(ids):
            raise RuntimeError(
                f"Rows were overwritten while {self._wanted_by} read them. Pause the writers."
            )
        return table.read_values(key, ids)

    def blocks(self, key: Key, ids: np.ndarray) -> Iterator[Any]:
        """As ``read``, in pieces that are small enough to hold in memory as float64."""
        field = self.schema.fields[key]
        for span in spans(0, len(ids), 8 * field.nbytes // field.dtype.itemsize):
            yield self.read(key, ids[span])
