"""Public attributes. An assignment to one is checked, and then takes effect or raises."""

import enum
import weakref
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Protocol


class Use(enum.IntEnum):
    """How far a buffer has built on its settings. Each stage fixes more of them."""

    NONE = 0
    BUFFER = 1
    ROWS = 2
    SHARDS = 3
    NEVER = 4


_REASONS = {
    Use.NONE: "it is part of what the class is. Choose another class",
    Use.BUFFER: "a buffer is built on it. Set it before you create the buffer",
    Use.ROWS: "a buffer has laid out its rows by it. Set it before the first write",
    Use.SHARDS: "Ray's shards have copies of it. Set it before you create the buffer",
}


class Setting(NamedTuple):
    check: Callable[[str, Any], Any]  # from the name and a value, the value to keep
    fixed_by: Use = Use.NEVER


class Owner(Protocol):
    @property
    def use(self) -> Use: ...

    def setting_changed(self) -> None: ...


class Settable:
    """An object whose ``_SETTINGS`` are checked, and whose owners hear when one changes."""

    _SETTINGS: ClassVar[Mapping[str, Setting]] = {}
    _owners: tuple[weakref.ref[Owner], ...] = ()

    def __setattr__(self, name: str, value: Any) -> None:
        setting = self._SETTINGS.get(name)
        if setting is None:
            object.__setattr__(self, name, value)
            return
        value = setting.check(name, value)
        changes = hasattr(self, name) and getattr(self, name) != value
        owners = _owners_of(self) if changes else []
        use = max((owner.use for owner in owners), default=Use.NONE)
        if changes and use >= setting.fixed_by and (use or _is_ours(type(self))):
            reason = _REASONS[setting.fixed_by]
            raise AttributeError(f"{type(self).__name__}.{name} cannot change: {reason}.")
        self._set(name, value)
        for owner in owners:
            owner.setting_changed()

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_owners"}


def _owners_of(settable: Settable) -> list[Owner]:
    return [owner for ref in settable._owners if (owner := ref()) is not None]


def own(owner: Owner, *settables: Settable | None) -> None:
    for settable in filter(None, settables):
        settable._owners = tuple(map(weakref.ref, [*_owners_of(settable), owner]))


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
