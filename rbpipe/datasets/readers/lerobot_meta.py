"""What a LeRobot dataset's ``meta`` folder says: its features, tasks and where each episode is."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rbpipe.datasets.faults import reading
from rbpipe.datasets.folders import Folder, filled_in

INFO = "meta/info.json"
_VERSIONS = ("v2.0", "v2.1", "v3.0")
_EPISODES = "meta/episodes/chunk-{:03}/file-{:03}.parquet"


class Clip(NamedTuple):
    file: str
    seconds: tuple[float, float] | None  # where it starts and stops, if it is not the whole file


class Entry(NamedTuple):
    length: int
    data: str
    clips: dict[str, Clip]  # by camera


class Meta:
    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self.files: list[Path] = []
        path = self._file(INFO)
        with reading(path, "the description"):
            info = self._info = json.loads(path.read_bytes())
            version = info.get("codebase_version")
        if version not in _VERSIONS:
            raise ValueError(
                f"{path} is of version {version!r}, and rbpipe reads {', '.join(_VERSIONS)}. "
                "Convert it with lerobot, or name another revision, as in 'owner/name@v3.0'."
            )
        with reading(path, "the description"):
            self.fps = float(info["fps"])
            self.types = {name: feature["dtype"] for name, feature in info["features"].items()}
            self.splits = dict(info.get("splits") or {})
        self.cameras = [name for name, kind in self.types.items() if kind == "video"]
        self.shares_files = version == "v3.0"
        self.tasks = self._tasks()
        self.episodes = dict(sorted(self._listed_v3() if self.shares_files else self._listed_v2()))

    def _file(self, name: str) -> Path:
        self._folder.fetch([name])
        if not (path := self._folder.file(name)).is_file():
            raise FileNotFoundError(
                f"{path} is missing. Download all of the dataset's meta folder."
            )
        self.files.append(path)
        return path

    def _tasks(self) -> dict[int, str]:
        path = self._file("meta/tasks.parquet" if self.shares_files else "meta/tasks.jsonl")
        with reading(path, "the tasks"):
            lines = _table(path) if self.shares_files else _lines(path)
            # In a parquet file the text may be the index of a pandas table, which has no name.
            name = "task" if not lines or "task" in lines[0] else "__index_level_0__"
            return {line["task_index"]: str(line[name]) for line in lines}

    def _listed_v2(self) -> Iterator[tuple[int, Entry]]:
        path, info = self._file("meta/episodes.jsonl"), self._info
        with reading(path, "the episodes"):
            for line in _lines(path):
                number = int(line["episode_index"])
                known = {"episode_index": number, "episode_chunk": number // info["chunks_size"]}
                clips = {
                    camera: Clip(filled_in(info["video_path"], video_key=camera, **known), None)
                    for camera in self.cameras
                }
                yield (
                    number,
                    Entry(int(line["length"]), filled_in(info["data_path"], **known), clips),
                )

    def _listed_v3(self) -> Iterator[tuple[int, Entry]]:
        from pyarrow import parquet

        found, info = 0, self._info
        for number in itertools.count():
            with reading(self.files[0], "the description"):
                if found >= info["total_episodes"]:
                    return
                name = _EPISODES.format(*divmod(number, info["chunks_size"]))
            path = self._file(name)
            with reading(path, "the episodes"), parquet.ParquetFile(path) as file:
                columns = [
                    c for c in file.schema_arrow.names if not c.startswith(("stats", "task"))
                ]
                for line in file.read(columns).to_pylist():
                    found += 1
                    yield int(line["episode_index"]), self._entry_v3(line)

    def _entry_v3(self, line: dict[str, Any]) -> Entry:
        def file(template: str, prefix: str, **known: str) -> str:
            numbers = {
                name: int(line[f"{prefix}/{name}"]) for name in ("chunk_index", "file_index")
            }
            return filled_in(self._info[template], **numbers, **known)

        clips = {}
        for camera in self.cameras:
            start, stop = (
                float(line[f"videos/{camera}/{end}_timestamp"]) for end in ("from", "to")
            )
            clips[camera] = Clip(
                file("video_path", f"videos/{camera}", video_key=camera), (start, stop)
            )
        return Entry(int(line["length"]), file("data_path", "data"), clips)


def _table(path: Path) -> list[Any]:
    from pyarrow import parquet

    return parquet.read_table(path).to_pylist()


def _lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
