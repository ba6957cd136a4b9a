"""The samplers that users choose from, and the class that their own derive from."""

import functools
import warnings
from collections.abc import Collection, Sequence
from typing import Any, ClassVar, Literal

import numpy as np

from rbpipe.arguments import Key, KeyLike, amount, flag, optional_count, optional_key
from rbpipe.sampling.rows import Rows
from rbpipe.settings import Settable, Setting, Use, as_is

HOOKS = ("draw", "added", "removed", "state_dict", "load_state_dict")


def _layout(name: str, value: str) -> str:
    if value not in ("flat", "batch_time"):
        raise ValueError(f"{name} is 'flat' or 'batch_time', not {value!r}.")
    return value


def _fraction(name: str, value: Any) -> float | None:
    return None if value is None else amount(name, value, most=1)


_OF_EPOCHS = {"drop_last": Setting(flag), "shuffle": Setting(flag)}


class Sampler(Settable):
    """Chooses the rows of each batch. Subclass it, or a sampler without epochs, and write ``draw``.

    Example:
        >>> from rbpipe import LazyTensorStorage, ReplayBuffer, Sampler
        >>> class Recent(Sampler):
        ...     def draw(self, rows, count, rng):
        ...         return rows.ids(-1 - rng.integers(min(len(rows), 3), size=count))
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(100), sampler=Recent(), seed=0)
        >>> slots = buffer.extend({"x": list(range(100))})
        >>> buffer.sample(64)["x"].unique().tolist()
        [97, 98, 99]
    """

    # Kept as they are given, since a user's subclass may have its own use for such a name.
    _SETTINGS: ClassVar[dict[str, Setting]] = {
        **dict.fromkeys(("exhausts", "drop_last", "shuffle", "overlap"), Setting(as_is, Use.NONE)),
        **dict.fromkeys(HOOKS, Setting(as_is, Use.BUFFER)),
    }
    exhausts = False
    drop_last = False
    shuffle = True
    overlap = True

    def draw(self, rows: Rows, count: int, rng: np.random.Generator) -> Any:
        """``count`` row ids, or ``(ids, weights)``. For slices, the ids of their first steps.

        ``rng`` is seeded for this batch. Take all random numbers from it, or from ``rows``.
        """
        raise NotImplementedError

    def added(self, rows: Rows, ids: np.ndarray) -> None:
        """These rows have been written since the sampler was last used."""

    def removed(self, rows: Rows, ids: np.ndarray) -> None:
        """These rows, of which ``added`` has told, have gone. This is called first."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint should keep: arrays, tensors, numbers, strings and containers."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take back what ``state_dict`` gave. Write both methods or neither."""
        raise NotImplementedError("This sampler's state is in its buffer's. Load that instead.")

    def __bool__(self) -> bool:
        """True even if a subclass has a ``__len__``, or an empty one would pass for no sampler."""
        return True

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class RandomSampler(Sampler):
    """Uniform over the rows held, with replacement and without end.

    Example:
        >>> from rbpipe import LazyTensorStorage, RandomSampler, ReplayBuffer
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(100), sampler=RandomSampler(), seed=0)
        >>> slots = buffer.extend({"x": [1, 2, 3]})
        >>> buffer.sample(8)["x"].tolist()
        [2, 2, 3, 1, 1, 1, 2, 1]
    """

    def draw(self, rows: Rows, count: int, rng: np.random.Generator) -> Any:
        """The ids of ``count`` rows, each as likely as any other."""
        return rows.random_ids(count)


class SamplerWithoutReplacement(Sampler):
    """Epochs: each row once, and then the pass ends.

    Example:
        >>> from rbpipe import LazyTensorStorage, ReplayBuffer, SamplerWithoutReplacement
        >>> sampler = SamplerWithoutReplacement()
        >>> buffer = ReplayBuffer(
        ...     storage=LazyTensorStorage(100), sampler=sampler, batch_size=2, seed=0
        ... )
        >>> slots = buffer.extend({"x": [1, 2, 3, 4, 5]})
        >>> [batch["x"].tolist() for batch in buffer]
        [[3, 4], [1, 2], [5]]

    Args:
        drop_last: Leave out an epoch's last batch if it is short.
        shuffle: Use a new random order for each epoch. Otherwise, oldest first.
    """

    _SETTINGS: ClassVar = _OF_EPOCHS
    exhausts = True

    def __init__(self, drop_last: bool = False, shuffle: bool = True) -> None:
        self.drop_last, self.shuffle = drop_last, shuffle


class PrioritizedSampler(Sampler):
    """Draws a row in proportion to ``(priority + eps) ** alpha``. ``alpha`` and ``beta`` can be set
    at any time; a new ``alpha`` costs one pass over the priorities.

    Example:
        >>> from rbpipe import LazyTensorStorage, PrioritizedSampler, ReplayBuffer
        >>> sampler = PrioritizedSampler(alpha=1.0, beta=1.0)
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(100), sampler=sampler, seed=0)
        >>> buffer.update_priority(buffer.extend({"x": [0, 1]}), [1.0, 4.0])
        >>> batch = buffer.sample(5)
        >>> batch["x"].tolist(), batch["priority_weight"].tolist()
        ([1, 1, 1, 0, 1], [0.25, 0.25, 0.25, 1.0, 0.25])

    Args:
        max_capacity: Optional, since the storage decides. If given, it must cover ``max_size``.
        alpha: How much priorities matter; 0 is uniform.
        beta: How far ``priority_weight`` corrects for that; 1 is fully.
        eps: Keeps a row with priority 0 in play.
    """

    _SETTINGS: ClassVar = {
        "max_capacity": Setting(optional_count, Use.ROWS),
        "alpha": Setting(functools.partial(amount, most=7)),
        "beta": Setting(amount),
    }

    def __init__(
        self,
        max_capacity: int | None = None,
        alpha: float = 0.6,
        beta: float = 0.4,
        eps: float = 1e-8,
    ) -> None:
        self.max_capacity = max_capacity
        self._eps = amount("eps", eps)
        self.exponents: Any = [0.0, 0.0]  # a buffer moves them to where all its processes look
        self.alpha, self.beta = alpha, beta

    def draw(self, rows: Rows, count: int, rng: np.random.Generator) -> Any:
        """The ids of ``count`` rows, drawn by priority, and their weights."""
        return rows.weighted_ids(count, self.beta)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "exponents": list(self.exponents)}  # a copy serves no buffer

    @property
    def eps(self) -> float:
        """What is added to each priority."""
        return self._eps

    @property
    def alpha(self) -> float:
        """How much priorities matter, from 0 to 7. It can be set at any time."""
        return self.exponents[0]

    @alpha.setter
    def alpha(self, value: float) -> None:
        self.exponents[0] = value

    @property
    def beta(self) -> float:
        """How far ``priority_weight`` corrects for the priorities. It can be set at any time."""
        return self.exponents[1]

    @beta.setter
    def beta(self, value: float) -> None:
        self.exponents[1] = value


_SIZES = ("num_slices", "slice_len")


class Slicing(Sampler):
    """The settings of every slice sampler, which ``SliceSampler`` describes."""

    _SETTINGS: ClassVar = {
        **dict.fromkeys(_SIZES, Setting(optional_count)),
        **dict.fromkeys(
            ("traj_key", "end_key", "truncated_key", "init_key"), Setting(optional_key, Use.ROWS)
        ),
        **dict.fromkeys(("strict_length", "cross_episodes"), Setting(flag, Use.ROWS)),
        "output_layout": Setting(_layout, Use.ROWS),
    }
    traj_key: Key | None
    end_key: Key | None
    truncated_key: Key | None
    init_key: Key | None
    cross_episodes = False
    _usual_truncated_key: Key | None = None  # if truncated_key was left to "auto"

    def __init__(
        self,
        *,
        num_slices: int | None = None,
        slice_len: int | None = None,
        traj_key: KeyLike | None = None,
        end_key: KeyLike | None = None,
        strict_length: bool = True,
        truncated_key: KeyLike | None = "auto",
        init_key: KeyLike | None = "is_init",
        output_layout: Literal["flat", "batch_time"] = "flat",
        cross_episodes: bool = False,
    ) -> None:
        if (num_slices is None) == (slice_len is None):
            raise ValueError("Give either num_slices or slice_len; the batch size sets the other.")
        usual = ("next", "truncated") if output_layout == "flat" or not strict_length else None
        is_auto = truncated_key == "auto"
        truncated_key = usual if is_auto else truncated_key
        self.num_slices, self.slice_len = num_slices, slice_len
        keys: Any = traj_key, end_key, truncated_key, init_key
        self.traj_key, self.end_key, self.truncated_key, self.init_key = keys
        self.strict_length, self.output_layout = strict_length, output_layout
        self._usual_truncated_key = usual if is_auto else None
        self.cross_episodes = cross_episodes

    def _set(self, name: str, value: Any) -> None:
        if name in _SIZES and value is not None:
            vars(self).update(dict.fromkeys(_SIZES), **{name: value})  # one replaces the other
        elif name == "cross_episodes" and self._usual_truncated_key:
            key = None if value else self._usual_truncated_key
            vars(self).update(cross_episodes=value, truncated_key=key)
        elif name == "truncated_key":
            vars(self).update(truncated_key=value, _usual_truncated_key=None)
        else:
            super()._set(name, value)

    def draw(self, rows: Rows, count: int, rng: np.random.Generator) -> Any:
        """The ids of the first steps of ``count`` slices."""
        return rows.weighted_ids(count)[0]

    def episode_keys(self, fields: Collection[Key]) -> tuple[Any, Sequence[Any]] | None:
        """To end episodes by exactly these of the first write's fields, override this.

        Returns a trajectory key or None, and a list of end flags.
        """
        return None


class SliceSampler(Slicing):
    """Runs of consecutive steps from one episode, uniform over all such windows.

    The batch size counts steps: it is ``num_slices * slice_len``, and you give one of the two.

    Example:
        >>> from rbpipe import LazyTensorStorage, ReplayBuffer, SliceSampler
        >>> sampler = SliceSampler(slice_len=3, output_layout="batch_time")
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(100), sampler=sampler, seed=0)
        >>> slots = buffer.extend({"x": [0, 1, 2, 3, 10, 11, 12], "episode": [0] * 4 + [1] * 3})
        >>> buffer.sample(9)["x"].tolist()
        [[1, 2, 3], [1, 2, 3], [10, 11, 12]]

    Args:
        num_slices: How many slices a batch has.
        slice_len: How many steps a slice has.
        traj_key: A field whose value changes between episodes. By default ``"episode"`` or
            ``("collector", "traj_ids")``, if the rows have one.
        end_key: A flag set on an episode's last step. By default ``done``, ``terminated`` and
            ``truncated``, under ``"next"`` or else at the top.
        strict_length: Skip episodes shorter than a slice. Otherwise they are padded, and
            ``("collector", "mask")`` is true on real steps.
        truncated_key: A flag to set, with the ``done`` beside it, on each slice's last step; or
            None. ``"auto"`` is ``("next", "truncated")``, or None for unpadded ``"batch_time"``
            and with ``cross_episodes``.
        init_key: A flag to set on each slice's first step, if the rows have it; or None.
        output_layout: ``"flat"``, or ``"batch_time"`` for ``[num_slices, slice_len]``, which marks
            last steps in ``("collector", "slice_end")``.
        cross_episodes: Let slices run along a stream over episode ends. ``init_key`` is then also
            set on each episode's first step, and is added if the rows lack it.
    """


class SliceSamplerWithoutReplacement(SliceSampler):
    """Epochs of slices: each window once, and then the pass ends.

    Example:
        >>> from rbpipe import LazyTensorStorage, ReplayBuffer, SliceSamplerWithoutReplacement
        >>> sampler = SliceSamplerWithoutReplacement(slice_len=2, shuffle=False)
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(100), sampler=sampler, batch_size=2)
        >>> slots = buffer.extend({"x": [0, 1, 2, 10, 11], "episode": [0, 0, 0, 1, 1]})
        >>> [batch["x"].tolist() for batch in buffer]
        [[0, 1], [1, 2], [10, 11]]

    Args:
        drop_last: Leave out an epoch's last batch if it is short.
        shuffle: Use a new random order for each epoch. Otherwise, oldest first.
        overlap: If false, cut episodes into slices end to end, so that each *step* comes once.
            That needs ``strict_length=False``, since an episode's last slice may be short;
            or else ``cross_episodes``, and streams whose length the slices divide.
        **slices: The arguments of ``SliceSampler``.
    """

    _SETTINGS: ClassVar = _OF_EPOCHS | {"overlap": Setting(flag)}
    exhausts = True

    def __init__(
        self, *, drop_last: bool = False, shuffle: bool = True, overlap: bool = True, **slices: Any
    ) -> None:
        super().__init__(**slices)
        self.drop_last, self.shuffle, self.overlap = drop_last, shuffle, overlap
        _check_overlap(self)


class PrioritizedSliceSampler(PrioritizedSampler, Slicing):
    """Slices, each drawn by the priority of its first step, or by those of all its steps.

    Example:
        >>> from rbpipe import LazyTensorStorage, PrioritizedSliceSampler, ReplayBuffer
        >>> sampler = PrioritizedSliceSampler(alpha=1.0, slice_len=2, output_layout="batch_time")
        >>> buffer = ReplayBuffer(storage=LazyTensorStorage(100), sampler=sampler, seed=0)
        >>> slots = buffer.extend({"x": [0, 1, 2, 3], "episode": [0, 0, 0, 0]})
        >>> buffer.update_priority(slots, [0.001, 1000.0, 0.001, 0.001])
        >>> buffer.sample(6)["x"].tolist()
        [[1, 2], [1, 2], [1, 2]]

    Args:
        max_fraction: If given, a slice's priority is this much of its steps' maximum, and the rest
            of their mean. R2D2 uses 0.9.
        **slices: The arguments of ``SliceSampler``. The others are ``PrioritizedSampler``'s.
    """

    _SETTINGS: ClassVar = {"max_fraction": Setting(_fraction, Use.ROWS)}
    max_fraction: float | None = None

    def __init__(
        self,
        max_capacity: int | None = None,
        alpha: float = 0.6,
        beta: float = 0.4,
        eps: float = 1e-8,
        *,
        max_fraction: float | None = None,
        **slices: Any,
    ) -> None:
        PrioritizedSampler.__init__(self, max_capacity, alpha, beta, eps)
        Slicing.__init__(self, **slices)
        self.max_fraction = max_fraction


def slicing(sampler: Sampler) -> Slicing | None:
    return sampler if isinstance(sampler, Slicing) else None


def slice_length(slices: Slicing, batch_size: int) -> int:
    given = slices.slice_len or slices.num_slices
    if given is None:
        raise ValueError("Set the sampler's num_slices or slice_len; both are None.")
    if batch_size % given:
        name = "slice_len" if slices.slice_len else "num_slices"
        raise ValueError(
            f"The batch size counts steps, so {name}={given} must divide it, and it is "
            f"{batch_size}. Use {batch_size + -batch_size % given}, for instance."
        )
    return slices.slice_len or batch_size // given


def weighs_every_step(sampler: Sampler) -> bool:
    return isinstance(sampler, PrioritizedSliceSampler) and sampler.max_fraction is not None


def is_own_code(sampler: Sampler, method: str) -> bool:
    """Whether a user has written this method."""
    return not getattr(getattr(sampler, method), "__module__", "").startswith(f"{__package__}.")


def signature(sampler: Sampler) -> dict[str, Any]:
    """What a saved position depends on."""
    slices = slicing(sampler)
    return {
        **{
            name: getattr(sampler, name) for name in ("exhausts", "drop_last", "shuffle", "overlap")
        },
        "prioritized": isinstance(sampler, PrioritizedSampler),
        "slices": slices
        and {
            "count": slices.num_slices,
            "length": slices.slice_len,
            "strict": slices.strict_length,
            **({"crossing": True} if slices.cross_episodes else {}),
        },
        "draw": type(sampler).__name__ if is_own_code(sampler, "draw") else None,
    }


def _check_overlap(sampler: Sampler) -> None:
    slices = slicing(sampler)
    if slices and slices.strict_length and not (slices.overlap or slices.cross_episodes):
        raise ValueError(
            "overlap=False needs strict_length=False: otherwise the last steps of most episodes "
            "would never be sampled."
        )


def check(sampler: Sampler, draws: bool = True) -> None:
    """Raise if its settings do not go together, or if it has a method that would not be called."""
    name = type(sampler).__name__
    for base, attribute in ((PrioritizedSampler, "exponents"), (Slicing, "output_layout")):
        if isinstance(sampler, base) and not hasattr(sampler, attribute):
            raise TypeError(f"{name}.__init__ must call super().__init__(), with its settings.")
    _check_overlap(sampler)
    if callable(getattr(sampler, "sample", None)):
        raise TypeError(
            f"{name}.sample would never be called. To choose rows yourself, override "
            "draw(rows, count, rng)."
        )
    if sampler.exhausts and is_own_code(sampler, "draw"):
        raise TypeError(
            f"{name}.draw would never be called, since an epoch's order is fixed when it begins. "
            "Subclass Sampler or SliceSampler, and give the loader batches_per_epoch."
        )
    if draws and not sampler.exhausts and getattr(sampler.draw, "__func__", None) is Sampler.draw:
        raise TypeError(f"{name} needs a method draw(rows, count, rng).")
    if is_own_code(sampler, "state_dict") != is_own_code(sampler, "load_state_dict"):
        message = f"{name} needs both state_dict and load_state_dict, or its state is not saved."
        warnings.warn(message, stacklevel=2)
