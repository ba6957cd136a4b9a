"""The plain data between a position in a pass and a batch. Checkpoints hold these records."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

Kind = TypeVar("Kind", bound=type)
KINDS: dict[str, Any] = {}
NAMES: dict[type, str] = {}


def record(name: str) -> Callable[[Kind], Kind]:
    def register(kind: Kind) -> Kind:
        KINDS[name], NAMES[kind] = kind, name
        return kind

    return register


@record("order")
class Order(NamedTuple):
    """An epoch's anchors, and the sampler's settings when it began."""

    firsts: np.ndarray  # of each run of anchors, the first one's row id
    ends: np.ndarray  # the count of anchors up to the end of each run
    shuffle: bool
    overlap: bool
    shards: np.ndarray | None = None  # on Ray, which holds each run
    cuts: np.ndarray | None = (
        None  # under a token budget, where each batch begins and the last ends
    )

    @classmethod
    def of(cls, anchors: np.ndarray) -> "Order":
        """Just these anchors, as they come."""
        return cls(anchors, np.arange(1, len(anchors) + 1), False, True)

    @property
    def size(self) -> int:
        return int(self.ends.item(-1))


@record("cursor")
class Cursor(NamedTuple):
    """How far one sampler's pass has come."""

    seed: int
    epoch: int
    key: int  # for the epoch's random numbers
    batches: int
    anchors: int
    window: int  # the length of a slice, or 1
    order: Order | None
    dealt: int = 0  # the anchors that other ranks had. The two counts above begin after them


@record("mixed cursor")
class MixedCursor(NamedTuple):
    key: int
    batches: int
    cursors: list[Cursor | None]  # by buffer


@record("request")
class Request(NamedTuple):
    """Which batch to plan: number ``position`` under ``key``; in an epoch, its share of that."""

    key: int
    position: int
    anchors: int
    window: int
    order: Order | None = None
    start: int = 0
    stride: int = 1


@record("plan")
class Plan(NamedTuple):
    """Which rows make a batch."""

    ids: np.ndarray  # every row of the batch, flat; padding repeats a slice's last row
    steps: np.ndarray | None = None  # for each slice, its real steps
    weights: np.ndarray | None = None  # for each anchor, its importance weight
    trail: np.ndarray | None = None  # where views read; see `neighbours.follow`
    paths: tuple[int, ...] | None = None  # what the trail was made for; see `Trails.paths`
    picked: np.ndarray | None = None  # the rows that views have picked, with the batch's own
    derived: list[np.ndarray] | None = (
        None  # the values of unstored taps, which the batch takes over
    )
    buffers: np.ndarray | None = None  # in a mixture, which buffer each row is from

    def of_anchors(self, which: np.ndarray | slice) -> "Plan":
        """Some of them, before they are widened."""
        return Plan(self.ids[which], None, None if self.weights is None else self.weights[which])


class Overwritten(Exception):
    """Every row of a planned batch has gone, so the pass goes on to the next."""


class Lapsed(Exception):
    """A planned batch may no longer be handed out, so it and those after it are planned again."""


class NothingToSample(RuntimeError):
    """The buffer holds no row, or none that its sampler can use.

    Example:
        >>> from rbpipe import LazyTensorStorage, ReplayBuffer
        >>> ReplayBuffer(storage=LazyTensorStorage(100)).sample(4)
        Traceback (most recent call last):
        rbpipe.sampling.plans.NothingToSample: The buffer is empty. ...
    """

    member = 0  # in a Mixture, which buffer that is
    awaited = "rows to sample"  # for the message of a wait that times out


def empty_error() -> NothingToSample:
    return NothingToSample(
        "The buffer is empty. Write rows with add() or extend() first; if another thread or "
        "process writes them, wait with sample(timeout=...) or limiter=RateLimiter(min_size=...)."
    )
