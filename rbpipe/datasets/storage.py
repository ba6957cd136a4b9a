"""An import, or some of its episodes, as a storage."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import xxhash

from rbpipe.datasets.cache import Entry
from rbpipe.datasets.frozen import FrozenStorage, mapped_rows
from rbpipe.datasets.media.pictures import Picture, Pictures
from rbpipe.datasets.media.video import VideoFrame, VideoFrames
from rbpipe.internals import CUT, HEAD, Arena, Directory, Geometry, Move, Table, storages


class DatasetStorage(FrozenStorage):
    """The rows in ``folder``, whose videos are in ``source``; or only those at these ``places``.

    ``entry`` keeps the folder in the cache, since splits and other processes open it again.
    """

    def __init__(
        self,
        folder: Path,
        source: Path,
        places: np.ndarray | None = None,
        entry: Entry | None = None,
    ) -> None:
        super().__init__(folder)
        self._source, self._places, self._entry = source, places, entry
        self.meta |= {"source": str(source), "folder": str(folder)}
        if places is not None:
            self.max_size = len(places)

    def part(self, slots: np.ndarray) -> "DatasetStorage":
        """The rows in these slots, which are whole episodes. None is copied."""
        places = slots if self._places is None else self._places[slots]
        return DatasetStorage(self.folder, self._source, places, self._entry)

    def rows_in(self, arena: Arena) -> Directory:
        directory, places = mapped_rows(self, arena), self._places
        if places is not None:
            directory.meta["geometry"] = list(Geometry(1, len(places), len(places)))
            directory.meta["digest"] += xxhash.xxh3_128_hexdigest(places.data)
            directory.arrays["clock"][0, HEAD] = len(places)
            directory.arrays["edges"] = _edges_at(directory.arrays["edges"], places)
            directory.arrays["places"] = np.append(places, -1)  # so that -1, no row, maps to -1
        return directory


def _edges_at(edges: np.ndarray, places: np.ndarray) -> np.ndarray:
    own = edges[places]
    own[np.diff(places, prepend=-2) != 1] |= CUT
    return own


class DatasetTable(Table):
    kinds: ClassVar = Table.kinds | {Picture.kind: Pictures, VideoFrame.kind: VideoFrames}


class PartTable(DatasetTable):
    """Some episodes of an import. ``places`` maps its row ids to the records of the whole."""

    def __init__(self, directory: Directory) -> None:
        super().__init__(directory)
        self._places = directory.arrays["places"]

    def places_of(self, ids: np.ndarray) -> np.ndarray:
        return self._places[ids]

    def successors(self, ids: np.ndarray) -> np.ndarray:
        assert self.twins is not None
        places = self.places_of(ids)
        return np.where(links := self.twins.links[places], -links, places + 1)

    def kernel_for(self, moves: Sequence[Move]) -> Any:
        kernel, places = super().kernel_for(moves), self._places
        assert kernel is not None

        def through_places(ids: np.ndarray, trail: np.ndarray | None, *job: Any) -> Any:
            return kernel(ids, places.take(ids[None] if trail is None else trail), *job)

        return through_places

    def mark_all_edges(self) -> None:
        whole = self._opened(Path(self.directory.meta["folder"]))
        self.timeline.edges[:] = _edges_at(whole.timeline.edges, self._places[:-1])

    def _opened(self, folder: Path) -> Table:
        """The import in ``folder``, with its episodes divided by this table's rule."""
        directory = DatasetStorage(folder, Path(self.directory.meta["source"])).rows_in(Arena())
        stored, directory.meta["rule"] = directory.meta["rule"], self.rule.to_json()
        table = DatasetTable(directory)
        if stored != directory.meta["rule"]:
            table.mark_all_edges()
        return table


@storages.given_rows.register
def _rows_of(storage: DatasetStorage, arena: Arena) -> Directory:
    return storage.rows_in(arena)


@storages.open_table.register
def _table_of(storage: DatasetStorage, directory: Directory) -> Table:
    return (PartTable if "places" in directory.arrays else DatasetTable)(directory)
