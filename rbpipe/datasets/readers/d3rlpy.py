"""d3rlpy's hdf5 files of version 2, which have arrays ``<name>_<episode>``."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rbpipe.datasets.faults import Damaged, reading
from rbpipe.datasets.readers import hdf5
from rbpipe.datasets.readers.episodes import Episode
from rbpipe.datasets.readers.options import Options

# The second number is that of a member, if observations are tuples.
_ARRAY = re.compile(r"(?P<name>\D+)_(?P<episode>\d{1,18})(_(?P<member>\d+))?")


def fits(file: Any) -> bool:
    return "num_episodes" in file and "actions_0" in file


def episodes(path: Path, file: Any, options: Options) -> dict[int, Callable[[], Episode]]:
    found: dict[int, dict[str, str]] = defaultdict(dict)
    for match in filter(None, map(_ARRAY.fullmatch, file)):
        name = "/".join(filter(None, match.group("name", "member")))
        found[int(match["episode"])][name] = match[0]
    with reading(path, "num_episodes"):
        stated = int(_array(path, file, "num_episodes")[()])
    if stated != len(found):
        raise Damaged(f"{path} holds {len(found)} episodes, but says {stated}. Save it again.")
    return {n: functools.partial(_episode, path, file, found[n], n) for n in sorted(found)}


def _array(path: Path, file: Any, name: str) -> Any:
    return hdf5.kept_inside(path, hdf5.member(file, name))


def _episode(path: Path, file: Any, names: dict[str, str], number: int) -> Episode:
    arrays = {name: _array(path, file, stored) for name, stored in names.items()}
    with reading(path, f"terminated_{number}"):
        terminated = bool(arrays.pop("terminated")[()])
    return Episode(number, path, arrays, terminated=terminated)
