"""LeRobot datasets: parquet files for the numbers, and an mp4 file for each camera."""

import functools
import itertools
import re
from collections.abc import Callable, Generator
from pathlib import Path

import numpy as np

from rbpipe.arguments import Key, listed
from rbpipe.datasets.faults import Damaged, in_episode, reading
from rbpipe.datasets.folders import Folder
from rbpipe.datasets.media.video import Video
from rbpipe.datasets.readers.common import Notes, progress
from rbpipe.datasets.readers.episodes import Episode, Lazy, field_names
from rbpipe.datasets.readers.lerobot_meta import INFO, Meta
from rbpipe.datasets.readers.options import Options
from rbpipe.datasets.readers.parquet import Columns

MARKER = INFO
# The columns that every dataset has, and their fields. Batches have an "index" of their own.
_USUAL = {name: name for name in ("timestamp", "frame_index", "episode_index", "task_index")}
_USUAL["index"] = "dataset_index"


def files(folder: Folder, options: Options) -> list[Path]:
    reader = _Reader(folder, options)
    meta, cameras = reader.meta, reader.wanted_cameras()

    def names_for(number: int) -> list[str]:
        entry = meta.episodes[number]
        return [entry.data, *(entry.clips[camera].file for camera in cameras)]

    needed = {name: number for number in reversed(reader.chosen) for name in names_for(number)}
    paths = {name: folder.file(name) for name in needed}
    folder.fetch(needed)
    if absent := {name for name, path in paths.items() if not path.is_file()}:
        name = min(absent, key=lambda name: (needed[name], name))
        whole = [str(n) for n in reader.chosen if absent.isdisjoint(names_for(n))]
        mends = ["Finish the download"]
        if whole:
            mends.append(f"pass the whole ones as episodes=[{listed(whole)}]")
        if name != meta.episodes[needed[name]].data:
            mends.append("leave out its camera with fields=")
        raise FileNotFoundError(
            f"{paths[name]} is missing, and episode {needed[name]} needs it. Of the "
            f"{len(reader.chosen):,} episodes, {len(reader.chosen) - len(whole):,} lack a file. "
            f"{', or '.join(mends)}."
        )
    return [*meta.files, *paths.values()]


def read(folder: Folder, options: Options, notes: Notes) -> Generator[Episode, None, None]:
    reader = _Reader(folder, options)
    for number in progress(reader.chosen, folder.path, " episodes"):
        with in_episode(number):
            reader.rows_of(number)  # raises if its file and the metadata disagree
        yield reader.episode(number)


class _Reader:
    """Many episodes may share a file, so it keeps the latest of each kind."""

    def __init__(self, folder: Folder, options: Options) -> None:
        self._folder, self._options, self.meta = folder, options, Meta(folder)
        ids = list(self.meta.episodes)
        if options.split is not None:
            bounds = str(options.own_split(self.meta.splits, folder.path))
            if not (match := re.fullmatch(r"(\d+):(\d+)", bounds)):
                raise ValueError(f"{folder.path / INFO}: {bounds!r} is no range of episodes.")
            ids = [number for number in ids if int(match[1]) <= number < int(match[2])]
        self.chosen = options.chosen(ids, folder.path)
        self._data = functools.lru_cache(1)(self._open_data)
        self._video = functools.lru_cache(len(self.meta.cameras))(self._open_video)

    def wanted_cameras(self) -> list[str]:
        if not self.chosen:
            return []
        names = field_names(self.episode(self.chosen[0]), self._options, Notes())
        wants = self._options.wants
        wanted = {name for key, name in names.items() if wants(key) or wants(("next", *key))}
        return [camera for camera in self.meta.cameras if camera in wanted]

    def episode(self, number: int) -> Episode:
        meta, entry = self.meta, self.meta.episodes[number]

        def lazy(read: Callable[..., np.ndarray], *arguments: str) -> Lazy:
            return Lazy(entry.length, functools.partial(read, number, *arguments))

        arrays = {
            name: lazy(self._frames if name in meta.cameras else self._column, name)
            for name in meta.types
        }
        extras: dict[Key, Lazy] = {
            (key,): arrays.pop(name) for name, key in _USUAL.items() if name in arrays
        }
        if ("task_index",) in extras and "task" not in arrays:
            extras["task",] = lazy(self._tasks)
        path = self._folder.path / entry.data
        return Episode(number, path, arrays, keeps_names=True, extras=extras)

    def _open_data(self, name: str) -> tuple[Columns, dict[int, range]]:
        """A file, and which of its rows each episode has."""
        columns = Columns(self._folder.file(name))
        if not (self.meta.shares_files and columns.rows):
            return columns, {}
        ids = columns.values("episode_index", 0, columns.rows).ravel()
        bounds = np.flatnonzero(np.diff(ids, prepend=-1, append=-1)).tolist()
        return columns, {int(ids[a]): range(a, b) for a, b in itertools.pairwise(bounds)}

    def rows_of(self, number: int) -> tuple[Columns, int]:
        """The episode's file, and its first row there."""
        entry = self.meta.episodes[number]
        columns, places = self._data(entry.data)
        rows = places.get(number, range(0)) if self.meta.shares_files else range(columns.rows)
        if len(rows) != entry.length:
            raise Damaged(
                f"{columns.path} has {len(rows)} rows of episode {number}, but the metadata says "
                f"{entry.length}."
            )
        return columns, rows.start

    def _column(self, number: int, name: str, rows: slice) -> np.ndarray:
        columns, first = self.rows_of(number)
        return columns.values(name, first + rows.start, first + rows.stop)

    def _tasks(self, number: int, rows: slice) -> np.ndarray:
        ids, places = np.unique(self._column(number, "task_index", rows), return_inverse=True)
        if unknown := set(ids.tolist()) - self.meta.tasks.keys():
            raise Damaged(f"{self._folder.path}/meta has no task {min(unknown)}.")
        return np.array([self.meta.tasks[task] for task in ids.tolist()], object)[places.ravel()]

    def _open_video(self, name: str) -> Video:
        with reading(self._folder.file(name), "the video"):
            return Video(self._folder.path, name)

    def _frames(self, number: int, camera: str, rows: slice) -> np.ndarray:
        entry = self.meta.episodes[number]
        try:
            video, seconds = self._video(entry.clips[camera].file), entry.clips[camera].seconds
            first, stop = 0, len(video.seconds)
            if seconds is not None:
                first, stop = np.searchsorted(
                    video.seconds, np.array(seconds) - 0.5 / self.meta.fps
                )
            if stop - first != entry.length:
                raise Damaged(
                    f"{video.path} has {stop - first} frames of episode {number}, which has "
                    f"{entry.length} rows. If it is cut off, download it again."
                )
        except Damaged as error:
            raise Damaged(f"{error} To do without {camera!r}, name the rest in fields=.") from error
        return video.frames(slice(first + rows.start, first + rows.stop))
