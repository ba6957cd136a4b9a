"""An assignment or an override acts as it does in TorchRL, or raises."""

import abc
import itertools
import sys
from typing import Any, Self

from rbpipe import Sampler
from rbpipe.torchrl.likeness import absent, is_ours, their_attributes, their_class
from rbpipe.torchrl.options import HONOURED_VALUES

# These act on whichever class has them.
_HONOURED = {
    *("_batch_size", "_collate_fn", "priority_key"),
    *("alpha", "beta", "_beta", "reduction", "max_priority_within_buffer", "ran_out"),
    *("num_slices", "slice_len", "traj_key", "end_key", "consumer_version", "max_staleness"),
    *("num_groups", "samples_per_group", "her_ratio", "reward_fn", "goal_key", "reward_key"),
}
# What TorchRL calls by itself. Where it is installed, all its other names count too.
_HOOKS = {
    *("add", "extend", "sample", "update_priority", "mark_update", "set_rng"),
    *("state_dict", "load_state_dict", "dumps", "loads"),
    *("_add", "_extend", "_sample", "get", "set", "__getitem__", "__setitem__"),
}
_THEIR_BUFFERS = "torchrl.data.replay_buffers.replay_buffers"


def _caller() -> str:
    """The module whose code has set off the calling hook."""
    return sys._getframe(2).f_globals.get("__name__", "")  # noqa: SLF001


class Guarded:
    """Names that mean nothing to TorchRL or the layer stay free for a program's own use."""

    _assigned: frozenset[str] = frozenset()  # by the program

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for base in itertools.takewhile(lambda base: not is_ours(base), cls.__mro__):
            for name in vars(base):
                if cls._is_torchrls(name) and not cls._honours(name):
                    raise TypeError(
                        f"rbpipe.torchrl would never use {base.__name__}.{name}. Override the "
                        "buffer's public methods, or write a sampler or a rule (docs/extending.md)."
                    )

    @classmethod
    def _honours(cls, name: str) -> bool:
        return name in _HONOURED or (issubclass(cls, Sampler) and name.endswith("state_dict"))

    @classmethod
    def _is_torchrls(cls, name: str) -> bool:
        return (
            name in _HOOKS or name in HONOURED_VALUES or name in their_attributes(their_class(cls))
        )

    def __setattr__(self, name: str, value: Any) -> None:
        caller, kind = _caller(), type(self)
        if caller.startswith("rbpipe.") or name in self._assigned:
            return super().__setattr__(name, value)
        if caller.startswith(_THEIR_BUFFERS) and isinstance(self, Lendable):
            return setattr(self.lent(), name, value)
        is_private = name.startswith("_") and is_ours(kind)
        is_taken = is_private or name in vars(self) or self._is_torchrls(name)
        if is_taken and not (self._honours(name) and hasattr(self, name)):
            raise AttributeError(
                f"Assigning {kind.__name__}.{name} would not act as it does in TorchRL. Pass the "
                "value when you create it, or see docs/migrating.md for what can be assigned."
            )
        super().__setattr__(name, value)
        self._assigned |= {name}


class Lendable(abc.ABC, Guarded):
    """A sampler or a writer, which TorchRL's own buffers and datasets take too.

    Python changes an object's class only to one on the same first base, which for theirs is ABC.
    """

    _in_use = False  # by one of the layer's buffers

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        part = super().__new__(cls)
        part._given = arguments, keywords
        return part

    def __getattr__(self, name: str) -> Any:
        if _caller().startswith(_THEIR_BUFFERS):
            return getattr(self.lent(), name)
        raise absent(type(self), name)

    def claim(self) -> None:
        self._in_use = True

    def lent(self) -> Self:
        """It turns into TorchRL's class, so that the program's references to it go on acting."""
        if self._in_use or not is_ours(type(self)):
            raise TypeError(
                f"One of TorchRL's own buffers cannot take this {type(self).__name__}, which is a "
                "subclass or serves one of rbpipe.torchrl's. Create one from torchrl.data for it."
            )
        twin = their_class(type(self))(*self._given[0], **self._given[1])
        for name in self._assigned:
            setattr(twin, name, getattr(self, name))
        self.__dict__ = vars(twin)
        self.__class__ = type(twin)
        return self
