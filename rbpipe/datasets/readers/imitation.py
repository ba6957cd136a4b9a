"""The npz files of the imitation library, whose episodes each have one more observation."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from rbpipe.datasets.faults import Damaged, reading
from rbpipe.datasets.readers import npz
from rbpipe.datasets.readers.common import Notes
from rbpipe.datasets.readers.episodes import Episode, Stretch
from rbpipe.datasets.readers.options import Options


def fits(archive: npz.Archive) -> bool:
    arrays = archive.arrays
    has_all = {"obs", "acts", "indices"} <= arrays.keys()
    return has_all and arrays["obs"].shape[:1] > arrays["acts"].shape[:1]


def episodes(
    path: Path, archive: npz.Archive, options: Options
) -> dict[int, Callable[[], Episode]]:
    arrays = npz.plain_arrays(path, archive, {}, Notes())  # its infos are always pickled
    with reading(path, "where its episodes end"):
        indices, steps = arrays["indices"], arrays["acts"].shape[0]
        bounds = np.concatenate([[0], indices[0 : indices.shape[0]], [steps]]).astype(np.int64)
        count = len(bounds) - 1
        is_over = arrays["terminal"][0:count].tolist() if "terminal" in arrays else [True] * count
    lengths = {arrays["obs"].shape[0] - count, arrays.get("rews", arrays["acts"]).shape[0]}
    if lengths != {steps} or (np.diff(bounds) < 0).any():
        raise Damaged(
            f"{path}: 'indices' divides {steps} actions into {count} episodes, which does not fit "
            "the numbers of observations and rewards. Save the file again."
        )

    def episode(number: int) -> Episode:
        start, stop = bounds[number : number + 2].tolist()
        with reading(path, f"the observations of episode {number}"):
            seen = arrays["obs"][start + number : stop + number + 1]
        own: dict[str, Any] = {"obs": seen[:-1], "next_obs": seen[1:]}
        own |= {name: Stretch(arrays[name], start, stop) for name in {"acts", "rews"} & {*arrays}}
        # Its "terminal" is set at a time-out too, and unset only in a fragment of an episode.
        return Episode(number, path, own, is_fragment=not is_over[number])

    return {number: functools.partial(episode, number) for number in range(count)}
