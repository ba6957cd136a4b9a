"""The class that views derive from, and the fields that they are shown."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rbpipe import settings
from rbpipe.arguments import MOST_AT_ONCE, Key, as_key, count, spell
from rbpipe.batch import BOOKKEEPING
from rbpipe.rows.schema import Schema, find, lookup, spellings
from rbpipe.settings import Settable, Setting, Use, as_is
from rbpipe.views.taps import Frame, Tap

_NOT_PLAIN = "..."  # stands for a function, say
_BUILT_ON = {
    "precedence": Setting(as_is, Use.BUFFER),
    "needs_episodes": Setting(as_is, Use.BUFFER),
    "finish": Setting(as_is, Use.BUFFER),
    "skip_last": Setting(functools.partial(count, least=0, most=MOST_AT_ONCE), Use.ROWS),
    "end_keys": Setting(as_is, Use.ROWS),
}


class Fields(Mapping[Key, Tap]):
    """The taps of a batch so far: the stored fields, as the earlier views left them.

    It gives keys as tuples, and takes them as names, tuples or dotted paths. A field that a view
    has left out is not listed, but can still be read.

    Example:
        >>> from rbpipe import LazyTensorStorage, ReplayBuffer, View
        >>> class WithoutInfo(View):
        ...     def taps(self, fields):
        ...         return {key: None for key in fields.under("info")}
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(100), views=WithoutInfo())
        >>> slot = buffer.add({"action": 1, "info": {"lives": 3}, "next": {"done": True}})
        >>> "action" in buffer.sample(1), "info" in buffer.sample(1)
        (True, False)
    """

    def __init__(
        self, schema: Schema, taps: Mapping[Key, Tap], left_out: set[Key], wanted_by: str
    ) -> None:
        self._taps, self._left_out, self._wanted_by = dict(taps), set(left_out), wanted_by
        self._written = schema.fields

    def __getitem__(self, key: Any) -> Tap:
        return self._taps[find(as_key(key), self._taps, self._wanted_by)]

    def __contains__(self, key: Any) -> bool:
        return lookup(as_key(key), self._taps) is not None

    def __iter__(self) -> Iterator[Key]:
        return (key for key in self._taps if key not in self._left_out)

    def __len__(self) -> int:
        return len(self._taps) - len(self._left_out)

    def find(self, key: Any) -> Key:
        """The key of a field or of a nested node, as a tuple. An error if there is none."""
        if (path := as_key(key)) in self._taps:
            return path
        nodes = {whole[:end]: None for whole in self._taps for end in range(1, len(whole) + 1)}
        return find(path, nodes, self._wanted_by)

    def is_stored(self, key: Any) -> bool:
        """Whether the rows have this field, as opposed to a view's having added it."""
        return self.find(key) in self._written

    def under(self, key: Any) -> list[Key]:
        """The fields at or below a key. Those left out count only if there are no others."""
        node = self.find(key)
        if node in self._taps:
            return [node]
        found = [whole for whole in self._taps if whole[: len(node)] == node]
        return [whole for whole in found if whole not in self._left_out] or found

    def claim(self, key: Any, advice: str) -> Key:
        """The key for a new field, as a tuple. If it is taken, an error with this advice."""
        paths, taken = spellings(as_key(key)), (*self._taps, *((name,) for name in BOOKKEEPING))
        for path in paths:
            if any(path[: len(other)] == other[: len(path)] for other in taken):
                raise ValueError(
                    f"Batches would get a field {spell(path)}, which the rows have. {advice}"
                )
        return paths[-1]


class View(Settable):
    """Says which rows the fields of a batch read, and may then finish the batch.

    Example:
        >>> from rbpipe import LazyTensorStorage, ReplayBuffer, View
        >>> class PreviousAction(View):
        ...     def taps(self, fields):
        ...         return {"previous_action": fields["action"].shifted(-1, pad="zero")}
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(100), views=PreviousAction())
        >>> slots = buffer.extend({"action": [5, 6, 7, 8], "episode": [0, 0, 1, 1]})
        >>> buffer.read([0, 1, 2, 3])["previous_action"].tolist()
        [0, 5, 0, 7]
    """

    precedence = 0  # views with a lower one are applied first
    needs_episodes = True
    skip_last = 0  # so many rows at each episode's end are never drawn
    end_keys: Sequence[Any] = ()  # flags that end an episode, besides the usual ones

    def _setting(self, name: str) -> Setting | None:
        """Any public attribute may bear on the taps, so they are asked for again after a change."""
        known = _BUILT_ON.get(name) or super()._setting(name)
        return known or (None if name[0] == "_" else Setting(as_is))

    def taps(self, fields: Fields) -> Mapping[Any, Tap | None]:
        """The fields to add or replace, and as None those to leave out."""
        return {}

    def finish(self, batch: Any) -> Any:
        """The batch to hand out in place of this one. Any thread may call this."""
        return batch

    def __repr__(self) -> str:
        given = (f"{name}={value!r}" for name, value in signature(self).items() if name != "kind")
        return f"{type(self).__name__}({', '.join(given)})"


def finishes(view: View) -> bool:
    return getattr(view.finish, "__func__", None) is not View.finish


def _plain(value: Any) -> Any:
    """The value as a checkpoint can hold and compare it, or else ``_NOT_PLAIN``."""
    if getattr(value, "ndim", None) == 0:  # of NumPy or torch
        value = value.item()
    if type(value) not in (tuple, list, range, dict):
        return value if value is None or type(value) in (bool, int, float, str) else _NOT_PLAIN
    items = list(map(_plain, value.items() if isinstance(value, dict) else value))
    if any(item is _NOT_PLAIN for item in items):
        return _NOT_PLAIN
    return tuple(items) if isinstance(value, range) else type(value)(items)


def _attributes(view: View) -> dict[str, Any]:
    return {name: _plain(value) for name, value in vars(view).items() if name[0] != "_"}


def settings_of(view: View) -> dict[str, Any]:
    """What a checkpoint keeps."""
    own = {name: value for name, value in _attributes(view).items() if value is not _NOT_PLAIN}
    return own | settings.settings_of(view)


def signature(view: View) -> dict[str, Any]:
    """What a saved position depends on. A new setting does not alter it, if its default is None."""
    every = settings.settings_of(view) or _attributes(view)
    given = {name: value for name, value in every.items() if value is not None}
    return {**given, "kind": type(view).__name__}


class Tapped:
    """Every field of a batch, after some views."""

    def __init__(self, schema: Schema, views: Sequence[View]) -> None:
        self._schema = schema
        self._all = {key: Tap((Frame(key),), field) for key, field in schema.fields.items()}
        self._left_out: set[Key] = set()
        # For each view, the stored fields that it gives other values of the same shape; and the
        # fields that it adds, by which its batches can be told.
        self._changes: list[tuple[str, set[Key], list[Key]]] = []
        for view in views:
            self._apply(view)
        self.taps = {key: tap for key, tap in self._all.items() if key not in self._left_out}

    def fields(self, wanted_by: str) -> Fields:
        return Fields(self._schema, self._all, self._left_out, wanted_by)

    def _apply(self, view: View) -> None:
        name, changed, added = type(view).__name__, set[Key](), list[Key]()
        fields, before = self.fields(name), dict(self._all)
        taps = view.taps(fields)
        if not isinstance(taps, Mapping):
            raise TypeError(f"{name}.taps must return a dict of taps, not {taps!r}.")
        for given, tap in taps.items():
            key = lookup(as_key(given), before)
            if tap is None:
                self._left_out.update(fields.under(given))
                continue
            if not isinstance(tap, Tap):
                raise TypeError(f"{name}.taps must give a Tap or None for each key, not {tap!r}.")
            if key is None:
                now = self.fields(name) if added else fields
                now.claim(given, f"Give {name}'s field another name.")
                added.append(key := as_key(given))
            elif key in self._schema.fields and not tap.step_axes and _differ(tap, before[key]):
                changed.add(key)
            self._all[key] = tap
            self._left_out.discard(key)
        self._changes.append((name, changed, added))

    def check_written_back(self, batch: Any, keys: list[Key], axes: int) -> None:
        """Raise if ``update_rows`` would store what a view put under these keys."""
        for key in keys:
            steps, stored = self._all[key].step_axes, self._schema.fields[key].shape
            if steps and getattr(_value(batch, key), "ndim", 0) == axes + steps + len(stored):
                raise ValueError(
                    f"A view has put several steps in {spell(key)}, and a row holds one. Change "
                    "the stored rows instead, which buffer[batch['index']] gives."
                )
        for name, changed, added in self._changes:
            shown = [key for key in added if key in self.taps]
            is_its_batch = not shown or any(_value(batch, key) is not None for key in shown)
            if is_its_batch and (wrong := [key for key in keys if key in changed]):
                raise ValueError(
                    f"{name} has put other values in {spell(wrong[0])}, such as those of later "
                    "rows. Change the stored rows instead, which buffer[batch['index']] gives."
                )


def _differ(tap: Tap, other: Tap) -> bool:
    return tap is not other and not (tap.frames and tap.frames == other.frames)


def _value(batch: Any, key: Key) -> Any:
    for name in key:
        batch = batch.get(name, None) if hasattr(batch, "get") else None
    return batch
