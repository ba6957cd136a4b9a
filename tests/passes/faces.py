"""Every way to iterate, every source and every kind of stage, behind one small interface."""

import asyncio
import contextlib
import itertools
from dataclasses import dataclass

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

import rbpipe
from rbpipe import (
    LazyTensorStorage,
    Mixture,
    QueueSampler,
    RateLimiter,
    ReplayBuffer,
    ReplayLoader,
    SamplerWithoutReplacement,
    Stage,
)
from tests.support import numbered

ROWS, BATCH = 12, 2
BATCHES = ROWS // BATCH
END = "end"


def _stateful(source, workers):
    generator = torch.Generator().manual_seed(0)
    return StatefulDataLoader(source, batch_size=None, num_workers=workers, generator=generator)


FACES = {
    "for": lambda source: source,
    "async for": lambda source: source,
    "DataLoader": lambda source: DataLoader(source, batch_size=None),
    "DataLoader workers": lambda source: DataLoader(source, batch_size=None, num_workers=2),
    "DataPipe": lambda source: source.as_datapipe(),
    "node": lambda source: nodes.Loader(source.as_node(), restart_on_stop_iteration=False),
    "StatefulDataLoader": lambda source: _stateful(source, 0),
    "StatefulDataLoader workers": lambda source: _stateful(source, 2),
    "ReplayLoader": ReplayLoader,
    "async ReplayLoader": ReplayLoader,
    "ReplayLoader workers": lambda source: ReplayLoader(source, num_workers=2),
}


def _plain(work):
    return lambda batch: work(batch)


def _async(work):
    async def stage(batch):
        await asyncio.sleep(0)
        return work(batch)

    return stage


STAGES = {
    "none": lambda work: {},
    "prefetch": lambda work: {"prefetch": 3},
    "plain": lambda work: {"transform": _plain(work)},
    "threads": lambda work: {"transform": Stage(_plain(work), 2), "prefetch": 3},
    "async": lambda work: {"transform": _async(work)},
    "awaitable": lambda work: {"transform": _plain(_async(work))},
    "mixed": lambda work: {"transform": [lambda batch: batch, Stage(_async(work), 3), torch.clone]},
}


def _epochs(rows, start=0, **options):
    sampler, storage = SamplerWithoutReplacement(), LazyTensorStorage(ROWS, shared=True)
    buffer = ReplayBuffer(storage=storage, sampler=sampler, **options)
    buffer.extend(numbered(rows, start))
    return buffer


def _buffer(rows, limiter, **options):
    return (buffer := _epochs(rows, limiter=limiter, **options)), buffer


def _queue(rows, limiter, **options):
    storage = LazyTensorStorage(ROWS, shared=True)
    queue = ReplayBuffer(storage=storage, sampler=QueueSampler(), limiter=limiter, **options)
    queue.extend(numbered(rows))
    if rows == ROWS:
        queue.finish()
    return queue, queue


def _mixture(rows, limiter, **options):
    half = ROWS // 2
    if limiter is not None:
        limiter.min_size = half
    last = _epochs(rows - half, half, limiter=limiter)
    return Mixture([_epochs(half), last], [1, 1], **options), last


def on_ray(**options):
    """The first is the shards' creator, and the others join them."""
    settings = {"storage": LazyTensorStorage(ROWS), "sampler": SamplerWithoutReplacement()}
    options = {"batch_size": BATCH, "limiter": RateLimiter(), **options}
    return rbpipe.RayReplayBuffer(2, name="promises", **settings, **options)


def _shards(rows, limiter, **options):
    buffer = on_ray(**options, limiter=(own := RateLimiter(timeout=limiter and limiter.timeout)))
    own.min_size = 2
    own.min_size = limiter.min_size if limiter else 1
    buffer.empty()
    buffer.extend(numbered(rows))
    return buffer, buffer


SOURCES = {"buffer": _buffer, "queue": _queue, "mixture": _mixture, "ray": _shards}


class Reader:
    """One iterator of a face. Dropping it is a ``break``."""

    def __init__(self, face, iterable):
        self._is_async = face.startswith("async")
        self.iterator = aiter(iterable) if self._is_async else iter(iterable)

    async def next(self):
        batch = await anext(self.iterator, END) if self._is_async else next(self.iterator, END)
        return batch if batch is END else batch["x"].tolist()

    async def rows(self, batches):
        """Of so many batches, none of which may be missing."""
        return [x for _ in range(batches) for x in await self.next()]

    def drop(self):
        with contextlib.suppress(AttributeError):  # a DataLoader's workers
            self.iterator._shutdown_workers()
        self.iterator = None


@dataclass
class Case:
    face: str
    source: str
    stages: str

    def __str__(self):
        return f"{self.face}-{self.source}-{self.stages}"

    @property
    def has_stock_workers(self):
        return self.face.endswith("DataLoader workers")

    @property
    def ends(self):
        """A mixture never does. Its first `BATCHES` batches have each row once."""
        return self.source != "mixture"

    def make(self, work=lambda batch: batch, rows=ROWS, limiter=None, seed=0):
        """The source, and the buffer that takes its writes."""
        options = STAGES[self.stages](work)
        return SOURCES[self.source](rows, limiter, batch_size=BATCH, seed=seed, **options)

    def wrap(self, source):
        return FACES[self.face](source)

    def read(self, iterable):
        return Reader(self.face, iterable)


def cases(applies=lambda case: True):
    """Where processes or Ray make it slow, the kinds of stage take turns; the soak run has all."""
    found = []
    for turn, (face, source) in enumerate(itertools.product(FACES, SOURCES)):
        each = [case for stages in STAGES if applies(case := Case(face, source, stages))]
        if not each or (each[0].has_stock_workers and source in ("queue", "ray")):  # refused
            continue
        is_slow = "workers" in face or source == "ray"
        for number, case in enumerate(each):
            marks = [pytest.mark.soak] if is_slow and (number - turn) % len(each) else []
            found.append(pytest.param(case, id=str(case), marks=marks))
    return pytest.mark.parametrize("case", found)
