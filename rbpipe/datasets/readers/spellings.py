"""Which of a table's arrays is the observation, which the action, and so on."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

from rbpipe.arguments import Key, listed
from rbpipe.datasets.faults import Damaged
from rbpipe.datasets.readers.common import Notes
from rbpipe.datasets.readers.endings import MARKS
from rbpipe.datasets.readers.hints import HINTS, time_step_arrays
from rbpipe.datasets.readers.options import Options
from rbpipe.internals import BOOKKEEPING, END_FLAGS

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
# Keys that rows and batches use. An array whose own name lies at or under one goes under "info".
_TAKEN: set[Key] = {
    *((name,) for name in (*BOOKKEEPING, *MARKS, "episode", "infos", "observation", "action")),
    *(("next", name) for name in (*END_FLAGS, "reward", "observed")),
}


class Naming(Enum):
    """Where arrays with no role go, unless they stand in for an observation that is missing."""

    TABLE = auto()  # under "info"
    EPISODE = auto()  # likewise, and so do the source's own flags
    OWN = auto()  # where their names say


def assign_arrays(
    path: object,
    arrays: Mapping[str, Any],
    options: Options,
    notes: Notes,
    naming: Naming = Naming.TABLE,
) -> dict[Key, str]:
    """The name of the array behind each field, observations first. All have the same length."""
    may_gather = naming is not Naming.TABLE or bool(time_step_arrays(arrays))
    required = {*options.keys, *["observation"] * (not may_gather)}
    names = _by_role(
        path, arrays, options, required if naming is Naming.OWN else {*required, "action"}
    )
    rows = _common_length(path, arrays, list(arrays if naming is Naming.OWN else names.values()))
    _check_successors(path, arrays, names)
    gathers = not any(key[0] == "observation" for key in names)
    others = arrays.keys() - names.values()
    if naming is not Naming.TABLE:
        flags = {key: name for key, name in names.items() if key[0] in MARKS}
        names |= {("info", name.rpartition("/")[2]): name for name in flags.values()}
    left_out = []
    for name in sorted(others):
        if (arrays[name].shape or ())[:1] == (rows,):
            key = _key_of(name, naming, gathers)
            names[("info", name) if key in names else key] = name
        else:
            left_out.append(repr(name))
    if left_out:
        notes.add(f"Left out, for not having one entry a step: {listed(left_out)}.")
    return names


def _by_role(
    path: object, arrays: Mapping[str, Any], options: Options, required: set[str]
) -> dict[Key, str]:
    if unknown := options.keys.keys() - _SPELLINGS.keys():
        raise ValueError(
            f"keys= maps a role to the name of an array, and {min(unknown, key=str)!r} is no role. "
            f"The roles are: {', '.join(_SPELLINGS)}."
        )
    names: dict[Key, str] = {}
    for role in _SPELLINGS:
        members = _find(arrays, role, options.keys)
        if not members and role in required:
            tried = " or ".join(map(repr, _candidates(role, options.keys)))
            raise ValueError(
                f"{path} has no {role} under {tried}. Its arrays are "
                f"{listed([repr(name) for name in arrays])}. Name the right one with "
                f"keys={{{role!r}: ...}}. It must hold the steps of all episodes, one a row."
            )
        if not (options.ignore_terminals and role in ("terminated", "done")):
            names |= members
    return names


def _key_of(name: str, naming: Naming, gathers: bool) -> Key:
    parts = tuple(name.split("/"))
    is_seen = name not in HINTS and parts[0] not in ("next", "info", "infos")
    if gathers and is_seen and not any(name in _SPELLINGS[mark] for mark in MARKS):
        return ("observation", *parts)
    if naming is Naming.OWN and not {parts[:1], parts[:2]} & _TAKEN:
        return parts
    return ("info", *name.removeprefix("infos/").split("/"))


def names_with_a_role(arrays: Mapping[str, Any], keys: Mapping[str, str]) -> set[str]:
    return {name for role in _SPELLINGS for name in _find(arrays, role, keys).values()}


def end_flag_names(keys: Mapping[str, str]) -> set[str]:
    """The arrays that flag an episode's last row, whether or not they end it."""
    usual = (name for role in END_FLAGS for name in _candidates(role, keys))
    return {*usual, "is_last", "is_terminal", "episode_terminals"}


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


def _common_length(path: object, arrays: Mapping[str, Any], names: list[str]) -> int:
    if not names:
        raise ValueError(f"{path} has no array with a row for each step.")
    shapes = {name: list(arrays[name].shape or ()) for name in names}
    first = names[0]
    for name, shape in shapes.items():
        if not shape or shape[0] != shapes[first][0]:
            raise Damaged(
                f"{path}: {name!r} has shape {shape} and {first!r} has shape {shapes[first]}. "
                "Save every array with one row for each step."
            )
    return shapes[first][0]


def _check_successors(path: object, arrays: Mapping[str, Any], names: dict[Key, str]) -> None:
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
