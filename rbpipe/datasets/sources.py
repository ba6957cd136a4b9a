"""From what the user names to the reader for it."""

import contextlib
import functools
import glob
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from rbpipe.datasets import hub, mirrors
from rbpipe.datasets.folders import Folder
from rbpipe.datasets.images import Images
from rbpipe.datasets.minari_ids import is_minari_id, locate
from rbpipe.datasets.readers import buffers, files, lerobot, minari, rlds, torchrl_dumps, zarr
from rbpipe.datasets.readers.common import Notes, Run
from rbpipe.datasets.readers.episodes import episode_runs
from rbpipe.datasets.readers.options import Options
from rbpipe.internals import MANIFEST
from rbpipe.paths import is_url, local_path

SourceName: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_KINDS = (
    "a Minari id such as 'D4RL/door/human-v2' or a LeRobot id such as 'lerobot/pusht'; a Minari, "
    "LeRobot, RLDS or zarr folder; an .hdf5, .h5 or .npz file, or a folder, glob or list of them; "
    "or a folder written by the dumps() of rbpipe or TorchRL"
)
_FOR_STEPS = {"keys", "alignment", "max_episode_steps", "drop_unobserved"}
_FOR_ENDS = {"ignore_jumps", "ignore_terminals"}


class Format(NamedTuple):
    name: str
    read: Callable[[Any, Options, Notes], Generator[Any, None, None]]  # of `Run`s or `Episode`s
    takes: set[str]  # of the options that not every format has
    by_episodes: bool = False
    files: Callable[[Any, Options], list[Path]] | None = None  # if it does not need them all

    def check(self, options: Options, source: object) -> None:
        refused = sorted(options.given().keys() & {*_FOR_STEPS, *_FOR_ENDS, "split"} - self.takes)
        if refused == ["split"]:
            raise TypeError(f"{source} defines no splits. Use episodes=, or split_dataset.")
        if refused and self.by_episodes:
            raise TypeError(f"{source} says where its episodes end. Leave out {refused[0]}.")
        if refused:
            raise TypeError(
                f"{', '.join(refused)} can be set for hdf5 and npz files only, and for robot "
                f"datasets. {source} is neither, so leave that out."
            )


_MINARI = Format("minari", minari.read, set())
_LEROBOT = Format("lerobot", lerobot.read, _FOR_STEPS | {"split"}, True, lerobot.files)
_RLDS = Format("rlds", rlds.read, _FOR_STEPS | {"split"}, True, rlds.files)
_ZARR = Format("zarr", zarr.read, _FOR_STEPS, True)
_FILES = Format("episode files", files.read, _FOR_STEPS | _FOR_ENDS | {"split"}, True, files.listed)


def _format_of_file(path: Path) -> Format:
    name, layout = files.layout_of(path)
    if layout is None:
        return Format(name, files.read_table, _FOR_STEPS | _FOR_ENDS)
    return Format(layout.name, files.read_layout, _FOR_STEPS | {"split"}, True)


class Source:
    """``place`` is what the reader takes. A file's format is found only if it is needed."""

    def __init__(
        self, home: Path, path: Path, place: Any, kind: Format | None, name: str = ""
    ) -> None:
        self.home = home  # the folder that stays if the source is deleted
        self.path, self._place, self._kind = path, place, kind
        self.name = name  # tells it from other sources in the same folder

    @functools.cached_property
    def format(self) -> Format:
        return self._kind or _format_of_file(self.path)

    def files(self, options: Options) -> list[Path] | None:
        """The files that an import depends on, fetched if need be. None means all."""
        if self._kind is None or self._kind.files is None:
            return None
        self._kind.check(options, self.path)
        return self._kind.files(self._place, options)

    def read(
        self, options: Options, images: Images | None, notes: Notes
    ) -> Generator[Run, None, None]:
        kind = self.format
        kind.check(options, self.path)
        if kind is _MINARI and images == Images():
            raise ValueError("Minari decodes its own images. Pass images='jpeg' or 'raw'.")
        # An error's traceback would otherwise keep the file open, and hdf5 lets nobody mend it.
        with contextlib.closing(kind.read(self._place, options, notes)) as reader:
            runs: Iterator[Any] = reader
            if kind.by_episodes:
                runs, images = episode_runs(runs, options, notes), images or Images()
            elif options.fields is not None:
                runs = (run.with_fields(options.picked(run.fields, self.path)) for run in runs)
            yield from runs if images is None else images.applied(runs, self.path, notes)


def with_local_copies(name: SourceName, cache: Path, download: bool) -> Any:
    """Paths in place of URLs."""
    if isinstance(name, list | tuple):
        return [with_local_copies(each, cache, download) for each in name]
    is_mirrored = is_url(name) and not hub.is_id(str(name), None)
    return mirrors.local_copy(name, cache, download) if is_mirrored else name


def find_source(
    name: SourceName, root: str | os.PathLike[str] | None, download: bool, options: Options
) -> Source:
    """A string in the form of an id is one, unless there is such a path and no ``root``."""
    if isinstance(name, str) and (root is not None or not os.path.exists(name)):
        if is_minari_id(name):
            _MINARI.check(options, name)  # before a download, not after it
            return _at(locate(name, root, download))
        if hub.is_id(name, root):
            _LEROBOT.check(options, name)
            folder = hub.HubFolder(name, root, download, lerobot.MARKER)
            return Source(folder.cache, folder.path, folder, _LEROBOT)
    if root is not None:
        raise TypeError(f"root= says where Minari ids and LeRobot ids are kept. {name} is neither.")
    if isinstance(name, list | tuple):
        return _of_files([local_path("source", each) for each in name], None)
    path = local_path("source", name)  # type: ignore[arg-type]
    if not path.exists() and glob.has_magic(str(path)):
        pattern = os.path.abspath(path)
        return _of_files(files.among(map(Path, glob.iglob(pattern, recursive=True))), pattern)
    return _at(path)


def _at(path: Path) -> Source:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist. A dataset is {_KINDS}.")
    is_table, path = path.is_file() and files.has_suffix(path), path.resolve()
    home = path.parent
    if is_table:
        return Source(home, path, path, None)
    if (path / MANIFEST).is_file():
        return Source(home, path, path, Format("rbpipe", buffers.read, set()))
    if (path / torchrl_dumps.MARKER).is_file():
        return Source(home, path, path, Format("torchrl", torchrl_dumps.read, set()))
    if (path / lerobot.MARKER).is_file():
        return Source(home, path, Folder(path), _LEROBOT)
    for folder in (path / "data", path):
        if _is_minari(folder):
            return Source(home, folder.resolve(), folder.resolve(), _MINARI)
    if zarr.is_store(path):
        return Source(home, path, path, _ZARR)
    if version := rlds.newest_version(path):
        return Source(home, version, Folder(version), _RLDS)
    if path.is_dir() and (found := files.among(path.iterdir())):
        return _of_files(found, str(path), home)
    raise ValueError(f"{path} is not a dataset that rbpipe can read. A dataset is {_KINDS}.")


def _is_minari(folder: Path) -> bool:
    """A folder with an episode a file may have a ``metadata.json`` too."""
    if not (folder / "metadata.json").is_file():
        return False
    has_own_data = (folder / "main_data.hdf5").exists() or (folder / "0").is_dir()
    return has_own_data or not files.among(folder.iterdir())


def _of_files(paths: list[Path], pattern: str | None, home: Path | None = None) -> Source:
    if not paths:
        raise FileNotFoundError(f"{pattern or 'The list'} has no .hdf5, .h5 or .npz file.")
    paths = files.in_natural_order(paths)
    folder = Path(os.path.commonpath([path.parent for path in paths]))
    return Source(home or folder, folder, paths, _FILES, pattern or "\n".join(map(str, paths)))
