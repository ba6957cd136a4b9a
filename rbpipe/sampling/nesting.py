"""From a batch's fields, by key, to a TensorDict."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from rbpipe.arguments import Key, as_key
from rbpipe.batch import new_batch
from rbpipe.sampling.taps import is_private
from rbpipe.schema import Schema, Shape


class Nesting:
    """Where each of some keys goes, worked out once for all batches that have them."""

    def __init__(
        self, keys: Iterable[Any], schema: Schema, lead: Shape, device: torch.device | None
    ) -> None:
        paths: list[Key | None] = [None if is_private(key) else as_key(key) for key in keys]
        parents = {key[:end] for key in schema.fields for end in range(len(key))}
        nodes = dict.fromkeys([(), *(key for key in schema.nodes if key not in parents)])
        nodes |= {path[:end]: None for path in (*paths, *nodes) if path for end in range(len(path))}
        numbers = {key: number for number, key in enumerate(sorted(nodes, key=len))}
        self._sizes = [torch.Size(lead + schema.batch_dims(key)) for key in numbers]
        # What is private to a view goes to one more node, which is in no batch.
        self._leaves = [(numbers[path[:-1]], path[-1]) if path else (-1, "") for path in paths]
        self._nodes = [(n, numbers[key[:-1]], key[-1]) for key, n in numbers.items() if key][::-1]
        self._device = device
        self._blanks: list[dict[str, Any]] = [{}] * (len(numbers) + 1)
        has_time = any("time" in names for names in schema.names.values())
        leading = [None] if len(lead) == 1 else [None, None if has_time else "time"]
        own = {(): (None,) * len(schema.batch_dims(())), **schema.names}
        named = schema.names or len(lead) > 1
        self._names = [(key, [*leading, *own[key]]) for key in numbers if named and key in own]

    def __call__(self, leaves: Sequence[Any] | Iterable[Any]) -> Any:
        sizes, device = self._sizes, self._device
        nodes: list[dict[str, Any]] = list(map(dict.copy, self._blanks))
        for (parent, name), leaf in zip(self._leaves, leaves):  # noqa: B905
            nodes[parent][name] = leaf
        for number, parent, name in self._nodes:
            nodes[parent][name] = new_batch(nodes[number], sizes[number], device)
        batch = new_batch(nodes[0], sizes[0], device)
        for key, names in self._names:
            (batch.get(key) if key else batch).names = names
        return batch
