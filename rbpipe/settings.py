"""Public attributes. An assignment to one is checked, and then takes effect or raises."""

import enum
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any, ClassVar, NamedTuple, Protocol


class Use(enum.IntEnum):
    """How far a buffer has built on its settings. Each stage fixes more of them."""

    NONE = 0
    BUFFER = 1
    ROWS = 2
    NEVER = 3


_REASONS = {
    Use.NONE: "it is part of what the class is. Choose another class",
    Use.BUFFER: "a buffer is built on it. Set it before you create the buffer",
    Use.ROWS: "a buffer has laid out its rows by it. Set it before the first write, or on "
    "Ray before you create the buffer",
}


class Setting(NamedTuple):
    check: Callable[[str, Any], Any]  # from the name and a value, the value to keep
    fixed_by: Use = Use.NEVER


def as_is(name: str, value: Any) -> Any:
    return value


class Owner(Protocol):
    identity: int  # owners are asked in this order, which is that of their locks

    @property
    def use(self) -> Use: ...

    def changing(self, target: "Settable", name: str) -> AbstractContextManager[Any]:
        """Surrounds the assignment."""

    def note_changed_views(self) -> None:
        """A load has set a view's settings."""


_declared: weakref.WeakKeyDictionary[type, dict[str, Setting]] = weakref.WeakKeyDictionary()
_owners: dict[int, list[weakref.ref[Owner]]] = {}  # by the id of what they own


class Settable:
    """An object whose ``_SETTINGS`` are checked, and whose owners take part when one changes."""

    _SETTINGS: ClassVar[Mapping[str, Setting]] = {}  # a class's own, on top of its bases'

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        each = [vars(base).get("_SETTINGS", {}) for base in reversed(cls.__mro__)]
        _declared[cls] = {name: setting for own in each for name, setting in own.items()}

    def __setattr__(self, name: str, value: Any) -> None:
        setting = self._setting(name)
        if setting is None:
            object.__setattr__(self, name, value)
            return
        value = setting.check(name, value)
        if not hasattr(self, name) or (
            name in _declared[type(self)] and getattr(self, name) == value
        ):
            self._set(name, value)
            return
        owners = owners_of(self)
        use = max((owner.use for owner in owners), default=Use.NONE)
        if use >= setting.fixed_by and (use or _is_ours(type(self))):
            reason = _REASONS[setting.fixed_by]
            raise AttributeError(f"{type(self).__name__}.{name} cannot change: {reason}.")
        with ExitStack() as ready:
            for owner in sorted(owners, key=lambda owner: owner.identity):
                ready.enter_context(owner.changing(self, name))
            self._set(name, value)

    def _setting(self, name: str) -> Setting | None:
        return _declared[type(self)].get(name)

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def __repr__(self) -> str:
        settings = (f"{name}={value!r}" for name, value in settings_of(self).items())
        return f"{type(self).__name__}({', '.join(settings)})"


def settings_of(settable: Settable) -> dict[str, Any]:
    return {name: getattr(settable, name) for name in _declared[type(settable)]}


def can_anneal(settable: Settable, name: str) -> bool:
    setting = settable._setting(name)  # noqa: SLF001
    return setting is None or setting.fixed_by is Use.NEVER


def owners_of(settable: Settable) -> list[Owner]:
    return [owner for ref in _owners.get(id(settable), ()) if (owner := ref()) is not None]


def own(owner: Owner, *settables: Settable) -> None:
    for settable in settables:
        if id(settable) not in _owners:
            weakref.finalize(settable, _owners.pop, id(settable), None).atexit = False
        _owners[id(settable)] = list(map(weakref.ref, [*owners_of(settable), owner]))


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("rbpipe.")


class FixedArguments:
    """Raises when one of ``_fixed_arguments``, which only the constructor reads, is assigned.

    A user's subclass may keep values of its own under those names.
    """

    _fixed_arguments: tuple[str, ...] = ()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._fixed_arguments and _is_ours(type(self)):
            raise AttributeError(
                f"{name} is fixed. Create another {type(self).__name__} with {name}=."
            )
        super().__setattr__(name, value)


class FixedList(list[Any]):
    """Shows what an object was made of. A change to it would change nothing, and so raises."""

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise TypeError("This list is fixed when its owner is created. Create a new one.")

    append = clear = extend = insert = pop = remove = reverse = sort = _refuse
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return FixedList, (list(self),)
