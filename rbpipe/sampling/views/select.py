"""Only some of the fields."""

from collections.abc import Sequence
from typing import Any

from rbpipe.sampling.view import Fields, View


class Select(View):
    """The batch has these fields, what views add, and the bookkeeping. Nothing else is read.

    Args:
        keys: A list of fields or nested nodes, or one of them: a tuple is one nested key.
    """

    precedence = 1  # the views before it can read any field
    needs_episodes = False

    def __init__(self, keys: str | Sequence[str | Sequence[str]]) -> None:
        self.keys = tuple(keys) if isinstance(keys, list) else (keys,)
        if not self.keys or not all(isinstance(key, str | tuple | list) for key in self.keys):
            raise ValueError(f"Select needs a list of one or more keys, not {keys!r}.")

    def taps(self, fields: Fields) -> dict[Any, None]:
        named = [self.keys] if isinstance(self.keys, str) else self.keys
        wanted = {key for node in named for key in fields.under(node)}
        return {key: None for key in fields if key not in wanted and fields.is_written(key)}
