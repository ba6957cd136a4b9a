"""A buffer's batches in epochs of known length, split among ranks and workers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from rbpipe.arguments import count, flag, optional_count
from rbpipe.passes.epochs import EpochListener, Epochs, LoaderOptions, Steering
from rbpipe.passes.iterable import ReplaySource
from rbpipe.passes.run import BatchIterator
from rbpipe.pipeline.adapters import BatchLoader
from rbpipe.pipeline.transfer import can_pin
from rbpipe.settings import FixedArguments


class ReplayLoader(FixedArguments):
    """Iterates a buffer like a ``DataLoader``. ``len()`` counts batches.

    Example:
        >>> from rbpipe import LazyTensorStorage, ReplayBuffer, ReplayLoader
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(100), batch_size=4)
        >>> slots = buffer.extend({"x": list(range(10))})
        >>> loader = ReplayLoader(buffer, batches_per_epoch=3)
        >>> len(loader), [len(batch) for batch in loader]
        (3, [4, 4, 4])

    Args:
        buffer: A buffer or a ``Mixture``, with its ``batch_size`` set.
        batches_per_epoch: The length of an epoch. Without it, that is one pass of a sampler that
            runs out, and endless for the others. With it, a sampler that runs out goes on in each
            epoch where it stopped.
        num_workers: Processes that gather batches and run the stages.
        pin_memory: Put batches in pinned memory. By default, as the buffer does.
        device: Move batches to this device. By default, as the buffer does.
        shard: Under DDP, the ranks hold the same rows, and each gets a share of them. If false,
            each rank samples its own buffer.
        multiprocessing_context: How to start workers: ``"fork"``, ``"spawn"`` or ``"forkserver"``.
        persistent_workers: Keep the workers between epochs, while their copy of the rows is good.
        rank: This process's place among the data-parallel ranks; by default, its place among all.
            Processes with the same one get the same batches, as tensor parallelism needs.
        world_size: How many data-parallel ranks there are. Give it with ``rank``.
    """

    batch_sampler = None  # Lightning expects one beside `sampler`
    _fixed_arguments = LoaderOptions._fields

    def __init__(
        self,
        buffer: ReplaySource,
        *,
        batches_per_epoch: int | None = None,
        num_workers: int = 0,
        pin_memory: bool | None = None,
        device: str | torch.device | None = None,
        shard: bool = True,
        multiprocessing_context: str | None = None,
        persistent_workers: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        options = LoaderOptions(
            optional_count("batches_per_epoch", batches_per_epoch),
            count("num_workers", num_workers, least=0),
            pin_memory if pin_memory is None else can_pin(pin_memory),
            device,
            shard,
            multiprocessing_context,
            flag("persistent_workers", persistent_workers),
            rank,
            world_size,
        )
        self.sampler = EpochListener()
        self.internals = Epochs(buffer, options, self.sampler)  # for rbpipe's integrations

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("sampler", "batch_sampler") and "internals" in vars(self):
            raise AttributeError(f"A ReplayLoader uses no {name}. Give the buffer a sampler=.")
        super().__setattr__(name, value)

    @property
    def buffer(self) -> ReplaySource:
        """The buffer or mixture that the batches come from."""
        return self.internals.buffer

    @property
    def batch_size(self) -> int:
        """Rows in a batch, which is the buffer's batch size."""
        return self.internals.batch_size

    def __len__(self) -> int:
        return self.internals.length()

    def __iter__(self) -> BatchIterator:
        """A new epoch, which begins when its first batch is asked for."""
        return self.internals.batches()

    def __aiter__(self) -> BatchIterator:
        return self.internals.batches()

    def as_dataloader(self) -> DataLoader[Any]:
        """The same epochs as a ``DataLoader``, which Fabric's ``setup_dataloaders`` insists on."""
        return BatchLoader(self, self.buffer)

    def state_dict(self) -> dict[str, Any]:
        """The position and priorities; and the rows if they are being written, else their hash."""
        return self.internals.state(with_rows=True)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next epoch continue the saved one."""
        self.internals.load_state(state)


def steer(loader: ReplayLoader, steering: Steering) -> Epochs:
    """The one way for a trainer's integration to control a loader, and to see behind it."""
    epochs = loader.internals
    epochs.steering = steering
    return epochs
