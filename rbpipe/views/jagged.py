"""Ragged fields without their padding."""

from collections.abc import Sequence
from typing import Any

from rbpipe.views.taps import Tap
from rbpipe.views.view import Fields, View


class Jagged(View):
    """These ragged fields come as torch's jagged nested tensors, with no padding and no mask.

    Example:
        >>> from rbpipe import Jagged, LazyTensorStorage, ReplayBuffer
        >>> storage = LazyTensorStorage(100, ragged=["tokens"])
        >>> buffer = ReplayBuffer(storage=storage, views=Jagged("tokens"))
        >>> slots = buffer.extend([{"tokens": [1, 2, 3]}, {"tokens": [4]}])
        >>> tokens = buffer.read([0, 1])["tokens"]
        >>> tokens.values().tolist(), tokens.offsets().tolist()
        ([1, 2, 3, 4], [0, 3, 4])

    Args:
        keys: A list of fields or nested nodes, or one name.
    """

    precedence = 30  # after the views that add fields
    needs_episodes = False

    def __init__(self, keys: str | Sequence[str | Sequence[str]]) -> None:
        self.keys = [keys] if isinstance(keys, str) else list(keys)

    def taps(self, fields: Fields) -> dict[Any, Tap]:
        """The named fields as jagged tensors."""
        return {key: fields[key].jagged() for node in self.keys for key in fields.under(node)}
