"""hdf5 files with a group ``data/demo_N`` for each episode: robomimic, LIBERO and Isaac Lab."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rbpipe.datasets.faults import Damaged, reading
from rbpipe.datasets.readers import hdf5
from rbpipe.datasets.readers.episodes import Episode
from rbpipe.datasets.readers.options import Options

_DEMO = re.compile(r"demo_(\d{1,18})")


def fits(file: Any) -> bool:
    if "observations" in file or "actions" in file:
        return False
    data = hdf5.member(file, "data")
    return hdf5.is_group(data) and any(map(_DEMO.fullmatch, data))


def episodes(path: Path, file: Any, options: Options) -> dict[int, Callable[[], Episode]]:
    data = file["data"]
    names = list(data) if options.split is None else _in_split(path, file, options)
    numbers = sorted((int(match[1]), match[0]) for match in map(_DEMO.fullmatch, names) if match)
    if len(dict(numbers)) < len(set(numbers)):
        raise ValueError(f"{path} has two demos with the same number. Rename one.")
    return {n: functools.partial(_episode, path, data, name, n) for n, name in numbers}


def _in_split(path: Path, file: Any, options: Options) -> list[str]:
    masks = hdf5.member(file, "mask")
    name = options.own_split({name: name for name in masks or ()}, path)
    mask = hdf5.kept_inside(path, hdf5.member(masks, name))
    with reading(path, f"mask/{name}"):
        return [demo.decode() for demo in mask[()]]


def _episode(path: Path, data: Any, name: str, number: int) -> Episode:
    group = hdf5.member(data, name)
    if not hdf5.is_group(group):
        raise Damaged(f"{path} has no group data/{name}.")
    arrays, stated = hdf5.arrays_in(path, group), group.attrs.get("num_samples")
    if "actions" in arrays and stated is not None and arrays["actions"].shape[:1] != (stated,):
        raise Damaged(
            f"{path}: data/{name} says that it has {stated} steps, but its actions have shape "
            f"{list(arrays['actions'].shape)}."
        )
    return Episode(number, path, arrays)
