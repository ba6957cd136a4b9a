"""Where each of a batch's fields goes in a TensorDict, worked out once for all such batches."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from rbpipe.arguments import Key
from rbpipe.schema import Schema, Shape


class Nesting(NamedTuple):
    """Nodes go by their numbers. The root is 0."""

    blanks: list[dict[str, Any]]  # one for each node
    leaves: list[tuple[int, str]]  # each field's node and name
    nodes: list[tuple[int, int, str]]  # the others, deepest first, with their parents and names
    sizes: list[torch.Size]
    names: list[tuple[Key, list[str | None]]]  # of batch dimensions


def nesting_of(keys: Iterable[Key], schema: Schema, lead: Shape, by_time: bool) -> Nesting:
    """``by_time`` is whether a second axis of the rows is that of their steps."""
    paths = list(keys)
    parents = {key[:end] for key in schema.fields for end in range(len(key))}
    nodes = dict.fromkeys([(), *(key for key in schema.nodes if key not in parents)])
    nodes |= {path[:end]: None for path in (*paths, *nodes) for end in range(len(path))}
    numbers = {key: number for number, key in enumerate(sorted(nodes, key=len))}
    has_time = any("time" in names for names in schema.names.values())
    leading = [None] if len(lead) == 1 else [None, "time" if by_time and not has_time else None]
    own = {(): (None,) * len(schema.batch_dims(())), **schema.names}
    is_named = schema.names or any(leading)
    return Nesting(
        blanks=[{}] * len(numbers),
        leaves=[(numbers[path[:-1]], path[-1]) for path in paths],
        nodes=[(n, numbers[key[:-1]], key[-1]) for key, n in numbers.items() if key][::-1],
        sizes=[torch.Size(lead + schema.batch_dims(key)) for key in numbers],
        names=[(key, [*leading, *own[key]]) for key in numbers if is_named and key in own],
    )
