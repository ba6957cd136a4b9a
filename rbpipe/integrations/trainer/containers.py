"""Carrying batches whole through code that would rebuild them as plain dicts and lists."""

import functools
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer
from tensordict import TensorDict
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from rbpipe.internals import RowList, map_tensors


def convert_input(trainer: Trainer, batch: Any) -> Any:
    """The precision plugin's own walk drops a TensorDict's batch size and a list's ``index``."""
    plugin, root = trainer.precision_plugin, trainer.strategy.root_device
    convert = functools.partial(type(plugin).convert_input, plugin)
    if isinstance(batch, TensorDict):
        # A batch that is marked as being on the CPU is spared a slow move to there.
        return map_tensors(batch, convert, root if root.type == "cpu" else None)
    if isinstance(batch, RowList):
        return RowList(convert(list(batch)), convert(batch.info))
    if type(batch) in (tuple, list) and any(map(_is_ours, batch)):
        return type(batch)(convert_input(trainer, item) for item in batch)
    if type(batch) is dict and any(map(_is_ours, batch.values())):
        return {name: convert_input(trainer, item) for name, item in batch.items()}
    return convert(batch)


def _is_ours(value: Any) -> bool:
    return isinstance(value, TensorDict | RowList)


@dataclass
class _Sealed:
    rows: RowList


def pass_lists_through_ddp(trainer: Trainer) -> list[RemovableHandle]:
    """On a GPU, DDP rebuilds each list among its inputs. It leaves unknown objects alone."""
    model = trainer.strategy.model
    if not isinstance(model, DistributedDataParallel):
        return []
    return [model.register_forward_pre_hook(_seal), model.module.register_forward_pre_hook(_unseal)]


def _seal(_: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(_Sealed(each) if isinstance(each, RowList) else each for each in inputs)


def _unseal(_: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(each.rows if isinstance(each, _Sealed) else each for each in inputs)
