"""Which of a table's arrays is the observation, which the action, and so on."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from rbpipe.arguments import Key, listed
from rbpipe.datasets.readers.common import Notes
from rbpipe.episodes import END_FLAGS

_SPELLINGS = {
    "observation": ("observations", "observation", "obs"),
    "action": ("actions", "action", "acts"),
    "next_observation": ("next_observations", "next_observation", "next_obs"),
    "reward": ("rewards", "reward", "rews"),
    "terminated": ("terminals", "terminal", "terminations", "terminated"),
    "truncated": ("timeouts", "timeout", "truncations", "truncated"),
    "done": ("dones", "done"),
    "episode_start": ("episode_starts", "episode_start"),
}
_NESTED = {"next_observation": ("next", "observation"), "reward": ("next", "reward")}
_MAY_BE_GROUPS = ("observation", "action", "next_observation")


def assign_arrays(
    path: Path,
    arrays: Mapping[str, Any],
    keys: Mapping[str, str],
    ignored: Collection[str],
    notes: Notes,
) -> dict[Key, str]:
    """The name of the array behind each field, observations first. All have the same length.

    The arrays of ``ignored`` roles go under ``info``, like those that have no role.
    """
    for role in keys:
        if role not in _SPELLINGS:
            raise ValueError(
                f"keys= maps a role to the name of an array, and {role!r} is no role. "
                f"The roles are: {', '.join(_SPELLINGS)}."
            )
    names: dict[Key, str] = {}
    for role in _SPELLINGS:
        members = _find(arrays, role, keys)
        if not members and (role in keys or role in ("observation", "action")):
            tried = " or ".join(map(repr, _candidates(role, keys)))
            raise ValueError(
                f"{path} has no {role} under {tried}. Its arrays are "
                f"{listed([repr(name) for name in arrays])}. Name the right one with "
                f"keys={{{role!r}: ...}}. It must hold the steps of all episodes, one a row."
            )
        if role not in ignored:
            names |= members
    rows = _common_length(path, arrays, list(names.values()))
    _check_successors(path, arrays, names)
    if ("next", "reward") not in names:
        notes.add("No rewards were found, so rows have none. keys={'reward': ...} can name them.")

    left_out = []
    for name in sorted(arrays.keys() - names.values()):
        if (arrays[name].shape or ())[:1] == (rows,):
            key = ("info", *name.removeprefix("infos/").split("/"))
            names[("info", name) if key in names else key] = name
        else:
            left_out.append(repr(name))
    if left_out:
        notes.add(f"Left out, for not having one entry a step: {listed(left_out)}.")
    return names


def names_with_a_role(arrays: Mapping[str, Any], keys: Mapping[str, str]) -> set[str]:
    return {name for role in _SPELLINGS for name in _find(arrays, role, keys).values()}


def _candidates(role: str, keys: Mapping[str, str]) -> list[str]:
    if role in keys:
        return [keys[role]]
    # Beside flags under "next", those at the top describe the step before.
    under_next = (f"next.{role}", f"next/{role}") if role in END_FLAGS else ()
    return [name for name in (*under_next, *_SPELLINGS[role]) if name not in keys.values()]


def _find(arrays: Mapping[str, Any], role: str, keys: Mapping[str, str]) -> dict[Key, str]:
    for name in _candidates(role, keys):
        if members := _members(arrays, role, name):
            return members
    return {}


def _members(arrays: Mapping[str, Any], role: str, name: str) -> dict[Key, str]:
    """The array called ``name``, or else the arrays in the group of that name."""
    key = _NESTED.get(role, (role,))
    if name in arrays:
        return {key: name}
    return {
        (*key, *member.removeprefix(f"{name}/").split("/")): member
        for member in arrays
        if role in _MAY_BE_GROUPS and member.startswith(f"{name}/")
    }


def _common_length(path: Path, arrays: Mapping[str, Any], names: list[str]) -> int:
    shapes = {name: list(arrays[name].shape or ()) for name in names}
    first = names[0]
    for name, shape in shapes.items():
        if not shape or shape[0] != shapes[first][0]:
            raise ValueError(
                f"{path}: {name!r} has shape {shape} and {first!r} has shape {shapes[first]}. "
                "Save every array with one row for each step."
            )
    return shapes[first][0]


def _check_successors(path: Path, arrays: Mapping[str, Any], names: dict[Key, str]) -> None:
    def shapes(*prefix: str) -> dict[str, list[int]]:
        return {
            "/".join(key[len(prefix) - 1 :]): list(arrays[name].shape)
            for key, name in names.items()
            if key[: len(prefix)] == prefix
        }

    current, following = shapes("observation"), shapes("next", "observation")
    if following and following != current:
        differences = [
            f"{name!r} is {current.get(name, 'absent')} and then {following.get(name, 'absent')}"
            for name in current | following
            if current.get(name) != following.get(name)
        ]
        raise ValueError(
            f"{path}: the observations and the next observations differ in shape: "
            f"{listed(differences)}. Name arrays that match with keys=."
        )
