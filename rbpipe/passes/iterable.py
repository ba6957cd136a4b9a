"""The public face of a buffer, a mixture and a cluster's client: iterating, sampling and saving."""

import functools
import os
import sys
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, overload

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, get_worker_info

from rbpipe.arguments import MOST_IN_A_BATCH, amount, count, flag
from rbpipe.checkpoint import folder
from rbpipe.passes.groups import sample_groups
from rbpipe.passes.outputs import copy_into
from rbpipe.passes.progress import Progress
from rbpipe.passes.run import BatchIterator, Pass
from rbpipe.passes.runner import Runner
from rbpipe.passes.source import Planned
from rbpipe.paths import place
from rbpipe.pipeline.adapters import BatchPipe
from rbpipe.pipeline.stage import Transform
from rbpipe.settings import FixedArguments
from rbpipe.store.limiter import BufferFinished

if TYPE_CHECKING:
    from torchdata.nodes import BaseNode


BUFFER_ARGUMENTS = (
    *("prefetch", "transform", "pin_memory", "device", "seed", "generator", "priority_key"),
    *("views", "dtypes", "text", "limiter", "alpha", "beta", "eps", "retention", "token_budget"),
    "priority_lag",
)
ENDLESS = "This sampler never runs out. For a length, give a ReplayLoader batches_per_epoch."
_IN_THE_ITERATOR = "the state is the iterator's"


def choose_seed(seed: int | None, generator: torch.Generator | None) -> int:
    if seed is not None and generator is not None:
        raise ValueError("Give seed or generator, not both.")
    if seed is not None:
        return count("seed", seed, least=0) % 2**63
    device = "cpu" if generator is None else generator.device
    return int(torch.randint(2**62, (), generator=generator, device=device))


def _next_sample(
    runner: Runner, batch_size: int, timeout: float | None, out: Any = None
) -> tuple[Any, Planned]:
    """From the one endless pass that ``sample()`` runs."""
    running = runner.sampling
    if running is None or running.is_closed or runner.process != os.getpid():
        running = runner.begin_sampling(batch_size)
    taken = running.take(batch_size, timeout, out)
    if runner.sampling_in_worker:
        runner.source.check_worker(split=False)
    if taken is None and running.is_replaced:
        return _next_sample(runner, batch_size, timeout, out)
    if taken is None:
        raise BufferFinished("The buffer is finished or closed, and has no batch left to give.")
    return taken


class _OwnIterator(BatchIterator):
    """Its state is that of its own pass, whatever else reads the buffer."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._loaded = runner, list[Progress]()
        begin = functools.partial(_begin, runner, self._loaded)
        after = runner.check_worker if get_worker_info() else None
        super().__init__(begin, runner.settings.device, after=after)
        runner.running.add(self)

    def progress_now(self) -> Progress:
        if (running := self.begun()) is None:
            raise RuntimeError("This iterator was closed before it began, so it has no state.")
        return running.progress

    def state_dict(self) -> dict[str, Any]:
        return self._runner.state("none" if get_worker_info() else "live", self.progress_now())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._pass is not None:
            raise RuntimeError("This iterator has begun. Load the state into a new one.")
        self._runner.restore(folder.from_state(state))
        self._loaded[:] = filter(None, [self._runner.take_resume()])


def _begin(runner: Runner, loaded: list[Progress]) -> Pass:
    return runner.begin_pass(*loaded)


class ReplaySource(FixedArguments, IterableDataset[Any]):
    """The base of ``ReplayBuffer``, ``Mixture`` and ``RayReplayBuffer``."""

    _fixed_arguments: tuple[str, ...] = (*BUFFER_ARGUMENTS, "version")

    def __init__(self, runner: Runner) -> None:
        self.internals = runner  # for rbpipe's loaders and mixtures; it may change in any release
        if type(self).sample is not ReplaySource.sample:
            runner.overriding_class = type(self).__name__

    @property
    def batch_size(self) -> int | None:
        """Rows in a batch, or None if each call of ``sample`` has to say."""
        return self.internals.batch_size

    def __len__(self) -> int:
        """The number of rows held. A ``ReplayLoader``'s or ``DataLoader``'s is that of batches."""
        runner, caller = self.internals, sys._getframe(1)  # noqa: SLF001
        if caller.f_code is not DataLoader.__len__.__code__:
            return len(runner.source)
        if not runner.source.exhausts:
            raise TypeError(ENDLESS)
        return runner.source.length(runner.required_batch_size(), 1)

    def append_transform(self, transform: Transform) -> Self:
        """Add stages after the others, for ``sample()`` and for passes that begin from now on."""
        self.internals.append_transform(transform)
        return self

    def __iter__(self) -> _OwnIterator:
        """A new pass, which begins when its first batch is asked for."""
        return _OwnIterator(self.internals)

    def __aiter__(self) -> _OwnIterator:
        return _OwnIterator(self.internals)

    @torch.compiler.disable
    def sample(
        self,
        batch_size: int | tuple[int, int] | None = None,
        return_info: bool = False,
        timeout: float | None = None,
        *,
        out: Any = None,
    ) -> Any:
        """One batch. A sampler that runs out goes on to its next epoch.

        Args:
            batch_size: In place of the buffer's own; such a batch is not prefetched. With
                ``(groups, size)``, that many batches of that size, along a new first axis.
            return_info: Return ``(batch, info)``, with ``index`` and its kin in a dict.
            timeout: Seconds that the call may take, before a ``TimeoutError``. The next goes on
                with the same batch. With 0 it waits for no rows, and lets the stages finish.
            out: An earlier batch of the same shape, whose tensors are filled and returned.
        """
        runner, timeout = self.internals, timeout and amount("timeout", timeout)
        if batch_size is None:
            batch_size = runner.batch_size or runner.required_batch_size()
        elif isinstance(batch_size, tuple | list):
            take, fills = functools.partial(_next_sample, runner), runner.source.check_stacking()
            batch, info = sample_groups(take, fills, batch_size, timeout, return_info)
            batch = batch if out is None else copy_into(out, batch)
            return (batch, info) if return_info else batch
        elif type(batch_size) is not int or not 0 < batch_size <= MOST_IN_A_BATCH:
            batch_size = count("batch_size", batch_size, most=MOST_IN_A_BATCH)
        batch, planned = _next_sample(runner, batch_size, timeout, out)
        return (batch, planned.info()) if return_info else batch

    def as_datapipe(self) -> IterDataPipe[Any]:
        """The batches as a ``torch.utils.data.IterDataPipe``, already split among any workers."""
        return BatchPipe(self)

    def as_node(self) -> "BaseNode[Any]":
        """The batches as a ``torchdata.nodes`` node. Each ``reset`` begins a pass."""
        from rbpipe.passes.node import BatchNode

        return BatchNode(self, self.internals)

    @overload
    def dumps(self, path: str | Path, *, wait: Literal[True] = True) -> None: ...

    @overload
    def dumps(self, path: str | Path, *, wait: Literal[False]) -> Future[None]: ...

    def dumps(self, path: str | Path, *, wait: bool = True) -> Future[None] | None:
        """Save everything as it is now, atomically. Others can write and sample meanwhile.

        Args:
            path: A folder, or one of fsspec's URLs. Saving there again writes only what changed.
            wait: If false, write in the background, and return a ``concurrent.futures.Future``.
        """
        return self.internals.dump(place("path", path), "all", wait=flag("wait", wait))

    def loads(self, path: str | Path) -> None:
        """Replace everything with a saved state, or fail and change nothing."""
        self.internals.load(path)

    def state_dict(self) -> dict[str, Any]:
        """What ``dumps`` saves, as plain containers and tensors."""
        # torchdata asks both the buffer and its iterator, at every step or checkpoint.
        caller: Any = sys._getframe(1)  # noqa: SLF001
        while caller.f_code.co_name == "state_dict" and caller.f_locals.get("self") is self:
            caller = caller.f_back  # a subclass's override
        if not caller.f_globals.get("__name__", "").startswith("torchdata."):
            return self.internals.state("all")
        if type(self).__iter__ is ReplaySource.__iter__:
            return {_IN_THE_ITERATOR: True}
        return self.internals.state("none" if get_worker_info() else "live")

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what ``state_dict`` gave."""
        if not (isinstance(state, Mapping) and _IN_THE_ITERATOR in state):
            self.internals.restore(folder.from_state(state))

    def stats(self) -> dict[str, float]:
        """The buffer's health. Rates cover the time since an earlier call, a second or more ago."""
        return self.internals.stats()

    def close(self) -> None:
        """End every pass, with its threads and workers, and the async stages' event loop."""
        self.internals.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
