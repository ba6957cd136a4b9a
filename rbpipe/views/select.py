"""Only some of the fields."""

from collections.abc import Sequence
from typing import Any

from rbpipe.views.view import Fields, View


def _each(keys: Any) -> tuple[tuple[str, ...], ...]:
    is_one = isinstance(keys, str | tuple) and all(isinstance(part, str) for part in keys)
    several = [keys] if is_one else keys
    if not keys or not all(isinstance(key, str | tuple | list) for key in several):
        raise ValueError(f"Select needs a list of one or more keys, not {keys!r}.")
    return tuple((key,) if isinstance(key, str) else tuple(key) for key in several)


class Select(View):
    """The batch has these fields, what views add, and the bookkeeping. Nothing else is read.

    Example:
        >>> from rbpipe import LazyTensorStorage, ReplayBuffer, Select
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(100), views=Select(["action"]))
        >>> slot = buffer.add({"action": 1, "pixels": [0, 0, 0]})
        >>> sorted(buffer.sample(4).keys())
        ['action', 'index', 'row_id']

    Args:
        keys: A list of fields or nested nodes, or one of them: a tuple is one nested key.
    """

    precedence = 10  # the views before it can read any field
    needs_episodes = False

    def __init__(self, keys: str | Sequence[str | Sequence[str]]) -> None:
        self.keys = _each(keys)

    def taps(self, fields: Fields) -> dict[Any, None]:
        """None for each stored field that is left out."""
        wanted = {key for node in _each(self.keys) for key in fields.under(node)}
        return {key: None for key in fields if key not in wanted and fields.is_stored(key)}
