"""What a sampler or a view may know of a buffer."""

import functools
from collections.abc import Callable, Iterable
from operator import getitem
from typing import Any, NoReturn

import numpy as np
import torch

from rbpipe.arguments import KeyLike, as_key, spell
from rbpipe.kernels.ring import FLOOR, ORIGIN, TAIL
from rbpipe.rows.convert import NUMPY_DTYPES, integers, on_host
from rbpipe.rows.ragged import Ragged
from rbpipe.sampling.priorities import Tree
from rbpipe.sampling.randomness import Randomness
from rbpipe.storage.columns.column import as_objects
from rbpipe.storage.columns.objects import OBJECTS
from rbpipe.storage.table import Table
from rbpipe.storage.timeline import Timeline

STATE = "state/"  # begins the names of a sampler's own arrays


def not_held(row: int, given_by: str) -> IndexError:
    return IndexError(
        f"{given_by} gave the row id {row}, which is not held. Ids are not slots or ranks: take "
        "them from rows.ids() or a batch's row_id."
    )


def held_ids(timeline: Timeline, ids: Any, given_by: str, oldest: int = TAIL) -> np.ndarray:
    """The ids as a new flat array, or an error that names who gave one that is not held."""
    ids = integers(ids, f"The row ids from {given_by}").flatten()
    if len(ids) and not timeline.holds_all(ids, oldest):
        raise not_held(ids[~timeline.holds(ids, oldest)][0], given_by)
    return ids


def as_numpy(column: Any) -> np.ndarray:
    if isinstance(column, Ragged):
        return as_objects(np.split(as_numpy(column.items), column.ends)[:-1])
    if isinstance(column, torch.Tensor):
        return (column if column.dtype in NUMPY_DTYPES else column.float()).numpy(force=True)
    return column


def field_of_objects(objects: Iterable[Any], key: KeyLike, wanted_by: str) -> np.ndarray:
    try:
        values = [functools.reduce(getitem, as_key(key), row) for row in objects]
    except (LookupError, TypeError):
        message = f"{wanted_by} names the field {spell(as_key(key))}, which a row lacks."
        raise ValueError(message) from None
    rows = list(map(on_host, values))
    # Stacking would fail on other lengths, and turn numbers among text into text.
    is_alike = len({(row.shape, row.dtype.kind in "biuf") for row in rows}) == 1
    return np.stack(rows) if is_alike else as_objects(rows)


class Rows:
    """A read-only face of the buffer, good for the call that it is passed to.

    Rows are named by their ids, in NumPy arrays of any shape. The step after a row has its id plus
    ``streams``.

    Example:
        >>> from rbpipe import LazyTensorStorage, ReplayBuffer, Sampler
        >>> class BestOfTen(Sampler):
        ...     def draw(self, rows, count, rng):
        ...         ids = rows.random_ids(10 * count).reshape(count, 10)
        ...         return ids[range(count), rows.read("score", ids).argmax(1)]
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(100), sampler=BestOfTen(), seed=0)
        >>> slots = buffer.extend({"score": list(range(100))})
        >>> buffer.sample(4)["score"].tolist()
        [73, 82, 98, 94]
    """

    slice_len = 1  # in the batch that is being drawn

    def __init__(
        self,
        table: Table,
        tree: Tree | None,
        randomness: Randomness,
        explain_nothing: Callable[[int], NoReturn],
        skips_rows: bool,
    ) -> None:
        self._table, self._timeline, self._tree = table, table.timeline, tree
        self._randomness, self._explain_nothing, self._skips_rows = (
            randomness,
            explain_nothing,
            skips_rows,
        )

    def __len__(self) -> int:
        return len(self._timeline)

    @property
    def streams(self) -> int:
        """How many streams there are: 1 for a flat storage."""
        return self._timeline.streams

    @property
    def capacity(self) -> int:
        """How many rows can be held, over all streams."""
        return self._timeline.streams * self._timeline.length

    def ids(self, ranks: Any) -> np.ndarray:
        """The held rows by age: 0 is the oldest and -1 the newest.

        With several streams, a row's age is the number of rows after it in its own.
        """
        ranks = integers(ranks, "Ranks")
        if ranks.size and not -(held := len(self)) <= ranks.min() <= ranks.max() < held:
            raise IndexError(f"With {held} rows, ranks go from {-held} to {held - 1}.")
        return self._timeline.by_age(ranks.ravel() % max(len(self), 1)).reshape(ranks.shape)

    def holds(self, ids: Any) -> np.ndarray:
        """For each id, whether its row is held."""
        ids = integers(ids, "Row ids")
        return self._timeline.holds(ids.ravel()).reshape(ids.shape)

    def slots(self, ids: Any) -> np.ndarray:
        """Where the rows are or were, from 0 to ``capacity``."""
        ids = integers(ids, "Row ids")
        return self._timeline.slots_of(ids.ravel()).reshape(ids.shape)

    def read(self, key: KeyLike, ids: Any) -> np.ndarray:
        """A stored field of these rows. Floats that NumPy lacks come as float32.

        A ragged field comes as an array of objects, with an array for each row.
        """
        table, flat = self._table, held_ids(self._timeline, ids, "The caller of rows.read", FLOOR)
        if table.schema.fields:
            values = as_numpy(table.read_values(table.schema.field(key, "rows.read").key, flat))
        else:
            values = field_of_objects(table.read_values(OBJECTS, flat), key, "rows.read")
        return values.reshape((*np.shape(ids), *values.shape[1:]))

    def episode(self, ids: Any) -> tuple[np.ndarray, np.ndarray]:
        """The first and the last held row of each row's episode."""
        bounds = self._bounds(integers(ids, "Row ids"), TAIL, "The caller of rows.episode")
        return bounds[0], bounds[1]

    def episode_count(self) -> int:
        """How many episodes have rows held."""
        return self._table.episodes.counts().item(-1)

    def episodes(self, numbers: Any) -> tuple[np.ndarray, np.ndarray]:
        """The first and the last held row of these episodes: stream by stream, oldest first."""
        numbers = integers(numbers, "Episodes' numbers")
        if (bounds := self._table.episodes.by_number(numbers.flatten())) is None:
            raise IndexError(
                f"The episodes held have numbers from 0 to {self.episode_count() - 1}."
            )
        return bounds[0].reshape(numbers.shape), bounds[1].reshape(numbers.shape)

    def timesteps(self, ids: Any) -> np.ndarray:
        """Each row's number in its episode, from 0, counting the rows that are overwritten."""
        ids = integers(ids, "Row ids")
        return (ids - self._bounds(ids, ORIGIN, "The caller of rows.timesteps")[0]) // self.streams

    def _bounds(self, ids: np.ndarray, oldest: int, given_by: str) -> np.ndarray:
        bounds = self._table.episodes.bounds(ids.flatten(), oldest)
        if bounds is None:
            raise not_held(ids.ravel()[~self._timeline.holds(ids.flatten(), FLOOR)][0], given_by)
        return bounds if ids.ndim == 1 else bounds.reshape(2, *ids.shape)

    def priorities(self, ids: Any) -> np.ndarray:
        """As ``update_priority`` set them. Only a ``PrioritizedSampler``'s buffer has any."""
        if self._tree is None or not self._tree.has_priorities:
            raise TypeError("Only a subclass of PrioritizedSampler has priorities to read.")
        flat = held_ids(self._timeline, ids, "The caller of rows.priorities")
        return self._tree.priorities(flat).reshape(np.shape(ids))

    def random_ids(self, count: int) -> np.ndarray:
        """Held rows, all equally likely, with replacement."""
        if self._tree is not None and not self._tree.has_priorities and self._skips_rows:
            return self.weighted_ids(count)[0]
        ids = np.empty(count, np.int64)
        if not self._timeline.draw_uniform(*self._randomness.throw(), ids):
            self._explain_nothing(self.slice_len)
        return ids

    def weighted_ids(self, count: int, beta: float = 0.0) -> tuple[np.ndarray, np.ndarray]:
        """Rows that can begin a slice, by their priorities if they have any; and their weights."""
        if self._tree is None:
            return self.random_ids(count), np.ones(count, np.float32)
        ids, weights = np.empty(count, np.int64), np.empty(count, np.float32)
        if not self._tree.draw(*self._randomness.throw(), float(beta), ids, weights):
            self._explain_nothing(self.slice_len)
        return ids, weights

    def state(self, name: str, shape: Any = (), dtype: Any = np.int64) -> np.ndarray:
        """An array for the sampler to change in place, at first zeros.

        It is saved with the buffer, and all processes of a shared one have the same.
        """
        shape = tuple(np.atleast_1d(shape).astype(int).tolist())
        array = self._table.directory.array(STATE + name, shape, dtype)
        if array.shape != shape or array.dtype != dtype:
            raise ValueError(
                f"The state {name!r} is {array.dtype}{list(array.shape)}. Always ask for that."
            )
        return array
