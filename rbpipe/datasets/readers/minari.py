"""Minari datasets, read through Minari itself so that every value is the one it returns."""

import json
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rbpipe.arguments import Key, spell
from rbpipe.datasets.faults import reading
from rbpipe.datasets.readers.common import (
    Fields,
    Notes,
    Run,
    all_set,
    as_column,
    flatten,
    outcome,
    progress,
)
from rbpipe.datasets.readers.options import Options

_LONGEST_ARROW_EPISODE = 32_767


def read(path: Path, options: Options, notes: Notes) -> Generator[Run, None, None]:
    """``path`` is the folder that holds ``metadata.json``."""
    dataset = _open(path)
    numbers = range(dataset.total_episodes)
    episodes, descriptions = _episodes(dataset), iter(dataset.storage.get_episode_metadata(numbers))
    total_steps = 0
    for number in progress(numbers, path.parent, " episodes"):
        place = f"episode {number}"
        with reading(path, place):
            episode, stated_steps = next(episodes), next(descriptions).get("total_steps")
            steps = len(episode.rewards)
        if stated_steps not in (None, steps):
            raise ValueError(f"{path}: {place} {_length_fault(dataset, steps, stated_steps)}")
        total_steps += steps
        if steps:
            fields = _transitions(episode, steps, f"{path}: {place}")
            fields |= _infos(episode, steps, notes)
            if all_set(fields["next", "done"])[:-1].any():
                notes.add("Some episodes go on after an end flag, and count as several episodes.")
            yield Run(fields, place, ends_episode=True)
    if total_steps != dataset.total_steps:
        raise ValueError(
            f"{path}: episodes 0 to {len(numbers) - 1} hold {total_steps} steps, but metadata.json "
            f"says {dataset.total_steps}. Download or record the dataset again."
        )


def _open(path: Path) -> Any:
    import minari

    with reading(path, "metadata.json"):  # Minari's error would not name the file
        json.loads((path / "metadata.json").read_bytes())
    with reading(path, "the dataset"):
        return minari.MinariDataset(path)


def _episodes(dataset: Any) -> Iterator[Any]:
    if dataset.storage.FORMAT == "hdf5":
        yield from dataset.iterate_episodes()
        return
    # Given several episodes, Arrow merges their schemas: it fails where a dtype varies, and fills
    # in values where an info is absent.
    for number in range(dataset.total_episodes):
        yield from dataset.iterate_episodes([number])


def _length_fault(dataset: Any, steps: int, stated_steps: int) -> str:
    fault = f"gave {steps} steps, but its metadata says {stated_steps}."
    if dataset.storage.FORMAT != "hdf5" and stated_steps > _LONGEST_ARROW_EPISODE:
        return (
            f"{fault} Minari's arrow reader splits episodes of more than {_LONGEST_ARROW_EPISODE} "
            "steps and loses their ends. Install minari 0.6, or use data_format='hdf5'."
        )
    return f"{fault} Download or record the dataset again."


def _transitions(episode: Any, steps: int, where: str) -> Fields:
    def column(key: Key, values: Any, length: int) -> np.ndarray:
        array = as_column(values)
        if array is None:
            raise ValueError(
                f"{where}: {spell(key)} holds neither text nor numbers of one shape. "
                "Record it in a Box, Discrete, MultiDiscrete, MultiBinary or Text space."
            )
        if array.shape[:1] != (length,):
            raise ValueError(
                f"{where} has {steps} rewards and so needs {length} entries of {spell(key)}, but "
                f"their shape is {list(array.shape)}. Download or record the dataset again."
            )
        return array

    fields: Fields = {("episode",): np.full(steps, episode.id, np.int64)}
    for key, values in flatten(episode.observations, ("observation",)).items():
        fields |= _current_and_next(key, column(key, values, steps + 1))
    for key, values in flatten(episode.actions, ("action",)).items():
        fields[key] = column(key, values, steps)
    reward = column(("reward",), episode.rewards, steps).reshape(steps, -1)
    # An episode whose rewards happen to be whole numbers is stored with an integer type.
    fields["next", "reward"] = reward if reward.dtype.kind == "f" else _as_float(reward, where)
    terminated = (
        column(("terminated",), episode.terminations, steps).reshape(steps, -1).astype(bool)
    )
    truncated = column(("truncated",), episode.truncations, steps).reshape(steps, -1).astype(bool)
    return fields | outcome(terminated, truncated, terminated | truncated)


def _as_float(reward: np.ndarray, where: str) -> np.ndarray:
    result = reward.astype(np.float64)
    if result.tolist() != reward.tolist():
        raise ValueError(f"{where} has an integer reward beyond 2**53. Scale the rewards down.")
    return result


def _current_and_next(key: Key, values: np.ndarray) -> Fields:
    return {key: values[:-1], ("next", *key): values[1:]}


def _infos(episode: Any, steps: int, notes: Notes) -> Fields:
    fields: Fields = {}
    for key, values in _info_leaves(episode.infos or {}, ("info",)).items():
        array = as_column(values) if isinstance(values, np.ndarray) else None
        if array is not None and array.shape[:1] == (steps + 1,):
            fields |= _current_and_next(key, array)
        elif array is not None and array.shape[:1] == (steps,):
            fields[key] = array
        else:
            notes.add(f"{spell(key)} was left out: it does not hold numbers or text for each step.")
    return fields


def _info_leaves(infos: Any, key: Key) -> Fields:
    """Arrow gives a nested info as an array with a dict for each step, where hdf5 gives a dict."""
    leaves: Fields = {}
    for leaf, values in flatten(infos, key).items():
        if np.ndim(values) == 1 and len(values) and all(isinstance(row, dict) for row in values):
            members = {name: _stack([row[name] for row in values]) for name in values[0]}
            leaves |= _info_leaves(members, leaf)
        else:
            leaves[leaf] = values
    return leaves


def _stack(entries: list[Any]) -> np.ndarray | None:
    return np.array(entries) if len({np.shape(entry) for entry in entries}) == 1 else None
