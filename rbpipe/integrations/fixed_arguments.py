"""Refusing assignments that would look like a change of a setting, and change nothing."""

from typing import Any


class FixedArguments:
    """Raises when one of ``_fixed_arguments``, which only the constructor reads, is assigned.

    The rule is not inherited: a subclass may keep values of its own under those names.
    """

    _fixed_arguments: tuple[str, ...] = ()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(type(self)).get("_fixed_arguments", ()):
            raise AttributeError(
                f"{name} is fixed. Create another {type(self).__name__} with {name}=."
            )
        super().__setattr__(name, value)
