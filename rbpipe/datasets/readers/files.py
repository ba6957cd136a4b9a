"""hdf5 and npz files: one by itself, or many with an episode in each."""

import contextlib
import os
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from rbpipe.datasets.faults import in_episode
from rbpipe.datasets.readers import d3rlpy, demos, hdf5, imitation, npz, table
from rbpipe.datasets.readers.common import Notes, Run, progress
from rbpipe.datasets.readers.episodes import Episode
from rbpipe.datasets.readers.options import Options

_SUFFIXES = (".hdf5", ".h5", ".npz")
# As in "episode_12", and in ExORL's "<time>_12_<length>".
_NUMBERED = (re.compile(r"\D*(\d{1,18})"), re.compile(r".*_(\d{1,18})_\d+"))


class Layout(NamedTuple):
    """A way to keep several episodes in one file."""

    name: str
    fits: Callable[[Any], bool]
    episodes: Callable[[Path, Any, Options], Mapping[int, Callable[[], Episode]]]


_IN_NPZ = [Layout("imitation", imitation.fits, imitation.episodes)]
_IN_HDF5 = [
    Layout("hdf5 demos", demos.fits, demos.episodes),
    Layout("d3rlpy", d3rlpy.fits, d3rlpy.episodes),
]


def has_suffix(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def among(paths: Iterable[Path]) -> list[Path]:
    """The hdf5 and npz files, but for hidden ones, which macOS and downloads leave behind."""
    return [path for path in paths if has_suffix(path) and not path.name.startswith(".")]


def in_natural_order(paths: Iterable[Path]) -> list[Path]:
    def rank(path: Path) -> list[Any]:
        parts = re.split(r"(\d+)", str(path))
        return [(int(part), part) if at % 2 else part for at, part in enumerate(parts)]

    found = sorted((Path(os.path.abspath(path)) for path in paths), key=rank)
    for before, path in zip([None, *found], found, strict=False):
        if not path.is_file():
            raise FileNotFoundError(f"{path} is no file. Mend the list, or the link of that name.")
        if path == before or not has_suffix(path):
            raise ValueError(f"A list names .hdf5, .h5 and .npz files once each. Take out {path}.")
    return found


class _File(NamedTuple):
    content: Any
    layout: Layout | None
    arrays: Callable[[], Mapping[str, Any]]


@contextlib.contextmanager
def _opened(path: Path, options: Options, notes: Notes) -> Iterator[_File]:
    is_npz = npz.is_archive(path)
    with npz.opened(path) if is_npz else hdf5.opened(path) as content:

        def arrays() -> Mapping[str, Any]:
            if is_npz:
                return npz.plain_arrays(path, content, options.keys, notes)
            return hdf5.arrays_in(path, content)

        layouts = (each for each in (_IN_NPZ if is_npz else _IN_HDF5) if each.fits(content))
        yield _File(content, next(layouts, None), arrays)


def layout_of(path: Path) -> tuple[str, Layout | None]:
    with _opened(path, Options(), Notes()) as file:
        return "npz" if npz.is_archive(path) else "hdf5", file.layout


def read_table(path: Path, options: Options, notes: Notes) -> Generator[Run, None, None]:
    with _opened(path, options, notes) as file:
        yield from table.read_table(path, file.arrays(), options, notes)


def read_layout(path: Path, options: Options, notes: Notes) -> Generator[Episode, None, None]:
    with _opened(path, options, notes) as file:
        episodes = _episodes_in(path, file, options)
        for number in progress(options.chosen(episodes, path), path, " episodes"):
            with in_episode(number):
                episode = episodes[number]()
            yield episode


def _episodes_in(path: Path, file: _File, options: Options) -> Mapping[int, Callable[[], Episode]]:
    if options.split is not None and not (file.layout and file.layout.fits is demos.fits):
        raise TypeError(f"{path} defines no splits. Use episodes=, or split_dataset.")
    if file.layout is None:
        return {0: lambda: Episode(0, path, file.arrays(), is_whole=False)}
    if options.ignore_jumps or options.ignore_terminals:
        raise TypeError(f"{path} says where its episodes end. Leave out the ignore_ options.")
    return file.layout.episodes(path, file.content, options)


def listed(paths: list[Path], options: Options) -> list[Path]:
    return paths


def read(paths: list[Path], options: Options, notes: Notes) -> Generator[Episode, None, None]:
    ids = _ids_of(paths)
    # The layout is taken from a chosen file, since one that is left out may be damaged.
    first = min(ids.keys() & (options.episodes or ()), default=min(ids))
    with in_episode(first):
        has_several = layout_of(ids[first])[1] is not None
    if has_several:
        yield from _from_files_of_several(paths, options, notes)
        return
    for number in progress(options.chosen(ids, paths[0].parent), paths[0].parent, " files"):
        with in_episode(number), _opened(path := ids[number], options, notes) as file:
            if file.layout is not None:
                raise ValueError(f"{path} holds several episodes, unlike {ids[first].name}.")
            yield replace(_episodes_in(path, file, options)[0](), id=number)


def _ids_of(paths: list[Path]) -> dict[int, Path]:
    """The number in each file's name, if all have one of their own; or else their positions."""
    for pattern in _NUMBERED:
        numbered = {int(m[1]): path for path in paths if (m := pattern.fullmatch(path.stem))}
        if len(numbered) == len(paths):
            return numbered
    return dict(enumerate(paths))


def _from_files_of_several(paths: list[Path], options: Options, notes: Notes) -> Iterator[Episode]:
    """As LIBERO has one for each task. Each file's ids go on after those of the one before."""
    ids, first, wanted = [], 0, set(options.episodes or ())
    for path in progress(paths, paths[0].parent, " files"):
        with _opened(path, options, notes) as file:
            for own, episode in _episodes_in(path, file, options).items():
                ids.append(number := first + own)
                if not wanted or number in wanted:
                    with in_episode(number):
                        found = replace(episode(), id=number)
                    yield found
            first += max(_episodes_in(path, file, replace(options, split=None)), default=-1) + 1
    options.chosen(ids, paths[0].parent)  # raises if a wanted episode was in no file
