"""The processes of a distributed run, and which of them get the same batches."""

from typing import Any, NamedTuple

import torch.distributed as distributed

from rbpipe.arguments import count


class Share(NamedTuple):
    """A place among the data-parallel ranks. Processes that have the same one are *peers*."""

    rank: int
    world_size: int

    @property
    def has_peers(self) -> bool:
        return self.world_size < rank_and_world().world_size

    def from_first_peer(self, value: Any) -> Any:
        """Every process calls this."""
        return next(own for rank, own in from_all_ranks((self.rank, value)) if rank == self.rank)


def given_share(rank: int | None, world_size: int | None) -> Share | None:
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None:
        raise ValueError("Give rank and world_size together, or leave both out.")
    size = count("world_size", world_size)
    return Share(count("rank", rank, 0, size - 1), size)


def rank_and_world() -> Share:
    if distributed.is_available() and distributed.is_initialized():
        return Share(distributed.get_rank(), distributed.get_world_size())
    return Share(0, 1)


def from_all_ranks(value: Any) -> list[Any]:
    values = [value] * rank_and_world()[1]
    if len(values) > 1:
        distributed.all_gather_object(values, value)
    return values
