"""Picks chosen keys out of a vector environment's ``info``, as arrays of a fixed shape and type."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rbpipe.arguments import Key, KeyLike, as_key, listed, spell
from rbpipe.gym.spaces import Fields

InfoKeys = str | Sequence[KeyLike] | Mapping[Any, Any]
Info = Mapping[str, Any]
InfoValues = dict[Key, np.ndarray]  # each has one entry per environment


def info_defaults(info_keys: InfoKeys) -> dict[Key, np.ndarray | None]:
    """Each key's path, with the value for a step that does not report it, if one was given."""
    defaults = {}
    for key in [info_keys] if isinstance(info_keys, str) else info_keys or ():
        path = tuple(key.split(".")) if isinstance(key, str) else as_key(key)
        default = info_keys[key] if isinstance(info_keys, Mapping) else None
        defaults[path] = None if default is None else _numbers(path, default)
    return defaults


def as_dict(info: Info | Sequence[Info]) -> Info:
    """Undoes ``DictInfoToList``, which gives each environment a dict of its own."""
    if not isinstance(info, Sequence):
        return info
    joined: dict[str, Any] = {}
    for name in {name for own in info for name in own}:
        joined[f"_{name}"] = [name in own for own in info]
        if name != "final_obs" and any(isinstance(own.get(name), Mapping) for own in info):
            joined[name] = as_dict([own.get(name, {}) for own in info])
        else:
            joined[name] = np.fromiter((own.get(name) for own in info), dtype=object)
    return joined


class InfoReader:
    """A key with no default takes its shape and type from its first value, and defaults to zero."""

    def __init__(self, defaults: dict[Key, np.ndarray | None], num_envs: int) -> None:
        self.keys = list(defaults)
        self.defaults = {key: value for key, value in defaults.items() if value is not None}
        self._num_envs = num_envs
        self._offered: set[Key] = set()  # noted only while some key has yet to be found

    def read(self, info: Info, envs: np.ndarray, others: InfoValues) -> InfoValues:
        """What these environments report, or else the defaults. The rest keep ``others``."""
        if len(self.defaults) < len(self.keys):
            self._offered.update(paths(info))
        values = {key: column.copy() for key, column in others.items()}
        for key in self.keys:
            if key in values:
                values[key][envs] = self.defaults[key]
            self.take(values, key, info, envs)
        return values

    def take(self, values: InfoValues, key: Key, info: Info, envs: np.ndarray) -> None:
        """Copies into ``values`` what these environments report under the key, if anything."""
        envs, reported = _find(info, key, envs)
        if reported is None:
            return
        self.defaults.setdefault(key, np.zeros(reported.shape[1:], reported.dtype))
        column = values[key] = self._column(values, key)
        fits = reported.shape[1:] == column.shape[1:] and (
            column.dtype.kind == "f" or np.array_equal(reported.astype(column.dtype), reported)
        )
        if not fits:
            raise ValueError(
                f"The info {spell(key)} is stored as {column.dtype} of shape "
                f"{list(column.shape[1:])}, which cannot hold these {reported.dtype} values "
                f"of shape {list(reported.shape[1:])}. Give a default of the right shape "
                f"and type, as in info_keys={{{spell(key)}: 0.0}}."
            )
        column[envs] = reported

    def fields(self, values: InfoValues) -> Fields:
        """Nested as in a row. A key whose shape is not known yet is left out."""
        fields: Fields = {}
        for key in filter(self.defaults.__contains__, self.keys):
            node = fields
            for name in key[:-1]:
                node = node.setdefault(name, {})
            node[key[-1]] = self._column(values, key)
        return fields

    def check_found(self) -> None:
        if missing := [spell(key) for key in self.keys if key not in self.defaults]:
            raise ValueError(
                f"The environment's info has had no {missing[0]} so far, only: "
                f"{listed(sorted(map(spell, self._offered)))}. If it comes later, give its "
                f"value until then, as in info_keys={{{missing[0]}: 0.0}}."
            )

    def _column(self, values: InfoValues, key: Key) -> np.ndarray:
        if key in values:
            return values[key]
        return np.repeat(self.defaults[key][None], self._num_envs, axis=0)


def paths(info: Info) -> Iterator[Key]:
    for name, value in info.items():
        if isinstance(value, Mapping):
            yield from ((name, *path) for path in paths(value))
        elif not (str(name).startswith("_") and name[1:] in info):
            yield (name,)


def _find(info: Info, key: Key, envs: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Which of these environments report the key, and their values if any does."""
    node: Any = info
    for name in key:
        if not isinstance(node, Mapping) or name not in node:
            return envs, None
        # Beside a key, Gymnasium has a mask of the environments that reported it.
        envs = envs & np.asarray(node.get(f"_{name}", True), dtype=bool)
        node = node[name]
    if isinstance(node, Mapping):
        parts = listed([spell((*key, *path)) for path in paths(node)])
        raise ValueError(f"The info {spell(key)} is a dict. In info_keys, name its parts: {parts}.")
    values = np.asarray(node)
    if values.shape[:1] != envs.shape:
        raise ValueError(
            f"The info {spell(key)} has shape {list(values.shape)}, and not one value for each of "
            f"{len(envs)} environment(s). Leave it out of info_keys, or repeat it in a wrapper."
        )
    # Gymnasium keeps lists and NumPy's booleans as objects.
    chosen = values[envs].tolist() if values.dtype == object else values[envs]
    return envs, _numbers(key, chosen) if envs.any() else None


def _numbers(key: Key, values: Any) -> np.ndarray:
    try:
        array = np.array(values)
    except ValueError:  # they differ in shape
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise ValueError(
            f"The info {spell(key)} must be a number, a boolean or an array of one shape. Convert "
            "it in a wrapper, or leave it out of info_keys."
        )
    return array
