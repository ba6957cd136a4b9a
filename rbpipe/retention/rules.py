"""Rules that say which rows leave a buffer, and the class that users' own derive from."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np

from rbpipe.arguments import Key, KeyLike, as_key, count, spell
from rbpipe.rows.schema import Schema
from rbpipe.sampling.rows import Rows, as_numpy, field_of_objects
from rbpipe.settings import Settable, Setting, Use, as_is
from rbpipe.storage.columns.objects import OBJECTS


class NewRows:
    """``new[key]`` gives a field as ``rows.read`` does, and ``len(new)`` counts the rows."""

    def __init__(self, schema: Schema, column: Callable[[Key], Any], count: int) -> None:
        self._schema, self._column, self._count = schema, column, count
        self.wanted_by = ""  # for messages

    def for_the(self, wanted_by: str) -> Self:
        self.wanted_by = wanted_by
        return self

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, key: KeyLike) -> np.ndarray:
        if self._schema.fields:
            field = self._schema.field(key, self.wanted_by)
            return as_numpy(self._column(field.key)).copy()
        return field_of_objects(self._column(OBJECTS), key, self.wanted_by)

    def least(self, key: KeyLike) -> np.ndarray:
        """Each row's least value in that field, or NaN if it has none."""
        values = self[key]
        rows = values if values.dtype.hasobject else [values]
        if any(np.asarray(row).dtype.kind not in "biuf" for row in rows):
            raise ValueError(f"{self.wanted_by} needs numbers in {spell(as_key(key))}.")
        if values.dtype.hasobject or not values.size:
            return np.array([np.min(row) if np.size(row) else np.nan for row in values], np.float64)
        return values.reshape(len(values), -1).min(axis=1).astype(np.float64)


HOOKS = ("worth", "uses", "last_version", "handed_out")
USUAL_VERSION_KEY = "policy_version"


class Retention(Settable):
    """Says which rows leave. Subclass it, and write any of the four methods.

    The first three are asked once, as rows are written, and give a number for each row or for all.

    Example:
        >>> from rbpipe import LazyTensorStorage, ReplayBuffer, Retention
        >>> class KeepShortest(Retention):
        ...     keys = ["steps"]
        ...     def worth(self, new, rng):
        ...         return -new["steps"]
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(2), retention=KeepShortest())
        >>> slots = buffer.extend({"steps": [30, 10, 40, 20]})
        >>> sorted(buffer[:]["steps"].tolist())
        [10, 20]
    """

    keys: Any = ()  # the fields that it has judged the rows by, which `update_rows` must not change

    def _setting(self, name: str) -> Setting | None:
        """Rows that are held were judged by its public attributes, so those cannot change."""
        fixed = Setting(as_is, Use.BUFFER if name in HOOKS else Use.ROWS)
        return super()._setting(name) or (None if name[0] == "_" else fixed)

    def worth(self, new: NewRows, rng: np.random.Generator) -> Any:
        """A full buffer keeps the rows of most worth, and of equals the older."""
        raise NotImplementedError

    def uses(self, new: NewRows) -> Any:
        """How often a row may be handed out. With 0 it is not stored."""
        raise NotImplementedError

    def last_version(self, new: NewRows) -> Any:
        """The last ``buffer.version`` at which a row may be handed out."""
        raise NotImplementedError

    def handed_out(self, rows: Rows, ids: np.ndarray) -> Any:
        """These rows are being handed out. Returns the ids of any rows that should now leave."""
        raise NotImplementedError


def has_hook(rule: Retention, hook: str) -> bool:
    return getattr(getattr(rule, hook), "__func__", None) is not getattr(Retention, hook)


def keys_of(rule: Retention) -> list[Key]:
    return [as_key(key) for key in ([rule.keys] if isinstance(rule.keys, str) else rule.keys)]


class _ByKey(Retention):
    _SETTINGS: ClassVar = {"key": Setting(lambda _, key: as_key(key), Use.ROWS)}
    key: Any

    @property
    def keys(self) -> list[Key]:
        """The one field that the rule judges by."""
        return [self.key]


class MaxUses(Retention):
    """A row leaves once it has been handed out ``n`` times, counting repeats within a batch.

    Example:
        >>> from rbpipe import LazyTensorStorage, MaxUses, ReplayBuffer
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(100), retention=MaxUses(2))
        >>> slots = buffer.extend({"x": [1, 2, 3]})
        >>> sorted(buffer.sample(6)["x"].tolist()), len(buffer)
        ([1, 1, 2, 2, 3, 3], 0)
    """

    _SETTINGS: ClassVar = {"n": Setting(count, Use.ROWS)}

    def __init__(self, n: int) -> None:
        self.n = n

    def uses(self, new: NewRows) -> Any:
        """``n`` for every row."""
        return self.n


class MaxStaleness(_ByKey):
    """No row with ``buffer.version - row[key] > n`` is handed out, however early it was planned.

    Example:
        >>> from rbpipe import LazyTensorStorage, MaxStaleness, ReplayBuffer
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(100), retention=MaxStaleness(1))
        >>> slots = buffer.extend({"policy_version": [0, 1, 2, 3]})
        >>> buffer.version = 3
        >>> buffer.sample(100)["policy_version"].unique().tolist()
        [2, 3]

    Args:
        n: The greatest lag.
        key: The field with the version of the policy that made the row. If it has several values,
            as for each token, the oldest counts.
    """

    _SETTINGS: ClassVar = {"n": Setting(lambda name, n: count(name, n, 0, 2**53), Use.ROWS)}

    def __init__(self, n: int, key: KeyLike = USUAL_VERSION_KEY) -> None:
        self.n, self.key = n, key

    def last_version(self, new: NewRows) -> Any:
        """Each row's oldest version, plus ``n``."""
        return new.least(self.key) + self.n


class KeepBest(_ByKey):
    """A full buffer keeps the rows with the highest ``key``, and of equals the older.

    Example:
        >>> from rbpipe import KeepBest, LazyTensorStorage, ReplayBuffer
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(2), retention=KeepBest("score"))
        >>> slots = buffer.extend({"score": [5, 9, 1, 7]})
        >>> sorted(buffer[:]["score"].tolist())
        [7, 9]
    """

    def __init__(self, key: KeyLike) -> None:
        self.key = key

    def worth(self, new: NewRows, rng: np.random.Generator) -> Any:
        """Each row's ``key``."""
        return new[self.key]


class Reservoir(Retention):
    """The rows held are a uniform sample of all that were ever written.

    Example:
        >>> from rbpipe import LazyTensorStorage, ReplayBuffer, Reservoir
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(5), retention=Reservoir(), seed=0)
        >>> for step in range(100):
        ...     slot = buffer.add({"step": step})
        >>> sorted(buffer[:]["step"].tolist())
        [1, 41, 57, 62, 71]
    """

    def worth(self, new: NewRows, rng: np.random.Generator) -> Any:
        """A random number for each row."""
        return rng.random(len(new))
