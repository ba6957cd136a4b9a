"""Picks chosen keys out of a vector environment's ``info``, as arrays of a fixed shape and type."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rbpipe.arguments import Key, KeyLike, as_key, listed, spell
from rbpipe.integrations.spaces import Fields

InfoKeys = str | Sequence[KeyLike] | Mapping[Any, Any]
Info = Mapping[str, Any]
InfoValues = dict[Key, np.ndarray]  # each has one entry per environment
InfoLayout = dict[Key, tuple[tuple[int, ...], str]]  # shapes and types


def info_defaults(info_keys: InfoKeys) -> dict[Key, np.ndarray | None]:
    """Each key's path, with the value for a step that does not report it, if one was given."""
    if isinstance(info_keys, Mapping):
        given = list(info_keys.items())
    else:
        given = [
            (key, None) for key in ([info_keys] if isinstance(info_keys, str) else info_keys or ())
        ]
    defaults = {}
    for key, default in given:
        path = tuple(key.split(".")) if isinstance(key, str) else as_key(key)
        defaults[path] = None if default is None else _numbers(path, default)
    return defaults


class _Reported(NamedTuple):
    by: np.ndarray  # a mask of environments
    values: np.ndarray  # one for each of those


class InfoReader:
    """A key with no default takes its shape and type from its first value, and defaults to zero."""

    def __init__(self, info_keys: InfoKeys, num_envs: int, is_wrapped: bool) -> None:
        self._is_wrapped = is_wrapped
        self._defaults = info_defaults(info_keys)
        self._without_default = {key for key, value in self._defaults.items() if value is None}
        self._everyone = np.ones(num_envs, dtype=bool)
        self._keys_of_resets: set[Key] = set()
        self._offered: set[Key] = set()  # noted only while some key has yet to be found

    @property
    def has_keys(self) -> bool:
        return bool(self._defaults)

    def layout(self) -> InfoLayout:
        """Of the keys that have a default or have been found."""
        known = ((key, default) for key, default in self._defaults.items() if default is not None)
        return {key: (default.shape, default.dtype.str) for key, default in known}

    def assume(self, layout: InfoLayout) -> None:
        """Takes on what an earlier reader found, whose first values may not come again."""
        for key in self._without_default & layout.keys():
            self._defaults[key] = np.zeros(*layout[key])

    def read_first(self, info: Info) -> InfoValues:
        """The info of the reset that begins it all."""
        self._keys_of_resets = set(_paths(info)) & self._defaults.keys()
        return self.read(info)

    def read(self, info: Info, envs: np.ndarray | None = None) -> InfoValues:
        """The values of these environments, or of all. The others get the defaults."""
        if any(default is None for default in self._defaults.values()):
            self._offered.update(_paths(info))
        values: InfoValues = {}
        for key in self._defaults:
            self._take(values, key, info, self._everyone if envs is None else envs)
        return values

    def read_same_step(self, info: Info, ended: np.ndarray) -> tuple[InfoValues, InfoValues]:
        """Of a step in which the ``ended`` were also reset: its own values, and those after it."""
        if "final_info" not in info:
            raise ValueError(
                "This environment resets in the step that ends an episode and gives no "
                "final_info, so info_keys cannot be read for that step. Build it with "
                "AutoresetMode.NEXT_STEP."
            )
        own, after = self.read(info, ~ended), self.read(info, ~ended)
        for key in self._defaults:
            # A vector wrapper reports on the step that ended in the same place as the reset does.
            is_of_reset = key in self._keys_of_resets or not self._is_wrapped
            self._take(after if is_of_reset else own, key, info, ended)
            self._take(own, key, info["final_info"], ended)
        return own, after

    def choose(self, envs: np.ndarray, theirs: InfoValues, others: InfoValues) -> InfoValues:
        """``theirs`` for these environments, and ``others`` for the rest."""
        chosen = {}
        for key in self._known_keys():
            chosen[key] = self._column(others, key).copy()
            chosen[key][envs] = self._column(theirs, key)[envs]
        return chosen

    def fields(self, values: InfoValues) -> Fields:
        """Nested as in a row. A key whose shape is not known yet is left out."""
        fields: Fields = {}
        for key in self._known_keys():
            node = fields
            for name in key[:-1]:
                node = node.setdefault(name, {})
            node[key[-1]] = self._column(values, key)
        return fields

    def check_found(self) -> None:
        for key, default in self._defaults.items():
            if default is None:
                raise ValueError(
                    f"The environment's info has had no {spell(key)} so far, only: "
                    f"{listed(sorted(map(spell, self._offered)))}. If it comes later, give its "
                    f"value until then, as in info_keys={{{spell(key)}: 0.0}}."
                )

    def _known_keys(self) -> list[Key]:
        return [key for key, default in self._defaults.items() if default is not None]

    def _column(self, values: InfoValues, key: Key) -> np.ndarray:
        if key in values:
            return values[key]
        default = self._defaults[key]
        assert default is not None
        return np.repeat(default[None], len(self._everyone), axis=0)

    def _take(self, values: InfoValues, key: Key, info: Info, envs: np.ndarray) -> None:
        """Copies into ``values`` what these environments report under the key."""
        reported = _find(info, key, envs)
        if reported is None:
            return
        if self._defaults[key] is None:
            self._defaults[key] = np.zeros(reported.values.shape[1:], reported.values.dtype)
        column = values[key] = self._column(values, key)
        fits = reported.values.shape[1:] == column.shape[1:] and (
            column.dtype.kind == "f"
            or np.array_equal(reported.values.astype(column.dtype), reported.values)
        )
        if not fits:
            raise ValueError(
                f"The info {spell(key)} is stored as {column.dtype} of shape "
                f"{list(column.shape[1:])}, which cannot hold these {reported.values.dtype} values "
                f"of shape {list(reported.values.shape[1:])}. Give a default of the right shape "
                f"and type, as in info_keys={{{spell(key)}: 0.0}}."
            )
        column[reported.by] = reported.values


def _find(info: Info, key: Key, envs: np.ndarray) -> _Reported | None:
    node: Any = info
    for name in key:
        if not isinstance(node, Mapping) or name not in node:
            return None
        # Beside a key, Gymnasium has a mask of the environments that reported it.
        envs = envs & np.asarray(node.get(f"_{name}", True), dtype=bool)
        node = node[name]
    if isinstance(node, Mapping):
        parts = listed([spell((*key, *path)) for path in _paths(node)])
        raise ValueError(f"The info {spell(key)} is a dict. In info_keys, name its parts: {parts}.")
    values = np.asarray(node)
    if values.shape[:1] != envs.shape:
        raise ValueError(
            f"The info {spell(key)} has shape {list(values.shape)}, and not one value for each of "
            f"{len(envs)} environment(s). Leave it out of info_keys, or repeat it in a wrapper."
        )
    if not envs.any():
        return None
    # Gymnasium keeps lists and NumPy's booleans as objects.
    chosen = values[envs].tolist() if values.dtype == object else values[envs]
    return _Reported(envs, _numbers(key, chosen))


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


def _paths(info: Info) -> Iterator[Key]:
    for name, value in info.items():
        if isinstance(value, Mapping):
            yield from ((name, *path) for path in _paths(value))
        elif not (str(name).startswith("_") and name[1:] in info):
            yield (name,)
