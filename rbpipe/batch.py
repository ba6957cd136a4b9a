"""The containers that batches come in."""

import sys
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict
from tensordict._pytree import _register_td_node
from tensordict.utils import LinkedList
from torch.utils.data import default_convert

INDEX, ROW_ID, WEIGHT, BUFFER_ID = "index", "row_id", "priority_weight", "buffer_id"
BOOKKEEPING = (INDEX, ROW_ID, WEIGHT, BUFFER_ID)
PADDING = -1  # the index and row id of a step that only fills up a short slice


class Batch(TensorDict):
    """A TensorDict that came out of a buffer.

    The type tells rbpipe's ``index`` and ``row_id`` from a user's fields of the same name.
    """

    # On what ``dataset[slots]`` returns: the rows that begin an episode, though no flag says so.
    unmarked_starts: Any = None
    is_as_stored = False  # true for what ``buffer[slots]`` returns, which no view has touched

    def __init__(self, *args: Any, **options: Any) -> None:
        # Under a "-true" precision, Lightning rebuilds a mapping from its entries alone.
        if len(args) == 1 and not options and type(args[0]) is OrderedDict and ROW_ID in args[0]:
            options = {"batch_size": args[0][ROW_ID].shape}
        super().__init__(*args, **options)

    def __iter__(self) -> Iterator[Any]:
        # A stock DataLoader iterates any mapping for keys, but a TensorDict yields rows. Its
        # leaves need no conversion, so that one caller is shown none.
        caller = sys._getframe(1).f_code
        if caller is default_convert.__code__:
            return iter(())
        return super().__iter__()


_register_td_node(Batch)  # torch's tree functions go by exact type, and would skip the tensors


class RowList(list[Any]):
    """A batch from a ``ListStorage``: the rows, with ``batch["index"]`` and its kin attached."""

    def __init__(self, rows: Iterable[Any] = (), info: dict[str, torch.Tensor] | None = None):
        super().__init__(rows)
        self.info = info or {}

    def __getitem__(self, item: Any) -> Any:
        if isinstance(item, str):
            if not self.info:
                raise KeyError(
                    f"This batch was rebuilt from its rows alone, and has lost {item!r}. Lightning "
                    "does that under a '-true' precision, unless you use ReplayDataModule."
                )
            return self.info[item]
        return super().__getitem__(item)

    def to(self, device: str | torch.device) -> "RowList":
        """The batch with its tensors on ``device``.

        Lightning calls this if it exists, and otherwise rebuilds a list from its rows alone.
        """
        from lightning.fabric.utilities import move_data_to_device  # slow to import

        rows, info = move_data_to_device((list(self), self.info), device)
        return RowList(rows, info)


def cuts_of(rows: Any) -> Any:
    return rows.unmarked_starts if isinstance(rows, Batch) else None


def with_cuts(rows: Any, cuts: Any) -> Any:
    if isinstance(rows, Batch):
        rows.unmarked_starts = cuts
    return rows


_new_unsafe = Batch._new_unsafe


def new_batch(entries: dict[str, Any], size: Any, device: torch.device | None = None) -> Any:
    """For shapes that are right by construction: checking them costs a whole gather."""
    return _new_unsafe(entries, size, device, nested=False)


class _UnbuiltStrings(NonTensorStack):
    """A list of strings that turns into a true stack when it is used for more than reading them.

    A stack holds an object for each string, and building those costs many times the whole gather.
    """

    def __getattribute__(self, name: str) -> Any:
        if name not in ("tolist", "__class__", "_is_non_tensor"):
            _build(self)
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        _build(self)
        object.__setattr__(self, name, value)

    def tolist(self, *, as_linked_list: bool = False, **options: Any) -> Any:
        strings = object.__getattribute__(self, "__dict__").get("_unbuilt")
        if strings is None:
            return NonTensorStack.tolist(self, as_linked_list=as_linked_list, **options)
        return LinkedList(strings, td=self) if as_linked_list else list(strings)


def _build(stack: _UnbuiltStrings) -> None:
    state = object.__getattribute__(stack, "__dict__")
    if strings := state.get("_unbuilt"):
        state.update(vars(NonTensorStack(*strings)))
        state.pop("_unbuilt", None)
    object.__setattr__(stack, "__class__", NonTensorStack)


def new_strings(nested: list[Any], shape: torch.Size) -> Any:
    """A batch's entry for nested lists of strings."""
    if not shape.numel():
        return NonTensorData("", batch_size=shape)
    if len(shape) > 1:
        return NonTensorStack(*(new_strings(inner, shape[1:]) for inner in nested))
    stack = object.__new__(_UnbuiltStrings)
    object.__setattr__(stack, "_unbuilt", nested)
    return stack


def strings_for(flat: list[Any], leaves: list[torch.Tensor]) -> list[Any]:
    """An entry shaped like each leaf, from all their strings in a row."""
    entries, at = [], 0
    for leaf in leaves:
        own, at = flat[at : at + leaf.numel()], at + leaf.numel()
        if leaf.ndim != 1:
            own = np.array(own, object).reshape(leaf.shape).tolist()
        entries.append(new_strings(own, leaf.shape))
    return entries


def loadable(value: Any) -> Any:
    """What a stage returned, with plain TensorDicts made fit for a stock DataLoader."""
    kind = type(value)
    if kind is TensorDict:
        value = value.copy()
        value.__class__ = Batch
    elif kind in (tuple, list):
        value = kind(loadable(item) for item in value)
    elif kind is dict:
        value = {name: loadable(item) for name, item in value.items()}
    return value
