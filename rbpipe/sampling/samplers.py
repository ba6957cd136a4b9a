"""The samplers that users choose from. Each is a setting of an order and a window."""

import functools
import struct
from typing import Any, ClassVar, Literal

from rbpipe.arguments import Key, KeyLike, amount, flag, optional_count, optional_key
from rbpipe.atomic import Change, atomically
from rbpipe.settings import Settable, Setting, Use
from rbpipe.storage.arena import Arena
from rbpipe.storage.counters import ALPHA, BETA

_FLOAT, _BITS = struct.Struct("d"), struct.Struct("q")


@functools.lru_cache(maxsize=16)
def _as_float(bits: int) -> float:
    return float(_FLOAT.unpack(_BITS.pack(bits))[0])


def _layout(name: str, value: str) -> str:
    if value not in ("flat", "batch_time"):
        raise ValueError(f"{name} is 'flat' or 'batch_time', not {value!r}.")
    return value


_OF_EPOCHS = dict.fromkeys(("drop_last", "shuffle"), Setting(flag))


class Sampler(Settable):
    _SETTINGS: ClassVar[dict[str, Setting]] = dict.fromkeys(
        ("exhausts", "drop_last", "shuffle", "overlap"), Setting(flag, Use.NONE)
    )
    exhausts = False
    drop_last = False
    shuffle = True
    overlap = True

    @property
    def _slices(self) -> "Slicing | None":
        return None

    def _check(self) -> None:
        """Raise if the settings do not go together."""
        if callable(getattr(self, "sample", None)):
            raise TypeError(
                f"{type(self).__name__}.sample would never be called. To choose rows yourself, "
                "subclass rbpipe.Sampler and override draw(rows, count, rng)."
            )

    def _signature(self) -> list[Any]:
        """What a saved position depends on."""
        slices = self._slices and [self._slices.num_slices, self._slices.slice_len]
        strict = self._slices and self._slices.strict_length
        order = [self.exhausts, self.drop_last, self.shuffle, self.overlap]
        return [*order, isinstance(self, PrioritizedSampler), slices, strict]

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"


class RandomSampler(Sampler):
    """Uniform over the rows held, with replacement and without end."""


class SamplerWithoutReplacement(Sampler):
    """Epochs: each row once, and then the pass ends.

    Args:
        drop_last: Leave out an epoch's last batch if it is short.
        shuffle: Use a new random order for each epoch. Otherwise, oldest first.
    """

    _SETTINGS: ClassVar = Sampler._SETTINGS | _OF_EPOCHS
    exhausts = True

    def __init__(self, drop_last: bool = False, shuffle: bool = True) -> None:
        self.drop_last, self.shuffle = drop_last, shuffle


class PrioritizedSampler(Sampler):
    """Draws a row in proportion to ``(priority + eps) ** alpha``. ``alpha`` and ``beta`` can be set
    at any time; a new ``alpha`` costs one pass over the priorities.

    Args:
        max_capacity: Optional, since the storage decides. If given, it must cover ``max_size``.
        alpha: How much priorities matter; 0 is uniform.
        beta: How far ``priority_weight`` corrects for that; 1 is fully.
        eps: Keeps a row with priority 0 in play.
    """

    _SETTINGS: ClassVar = Sampler._SETTINGS | {"max_capacity": Setting(optional_count, Use.ROWS)}

    def __init__(
        self,
        max_capacity: int | None = None,
        alpha: float = 0.6,
        beta: float = 0.4,
        eps: float = 1e-8,
    ) -> None:
        self.max_capacity = max_capacity
        self._eps = amount("eps", eps)
        # The exponents live among the buffer's counters, so that all its processes agree on them.
        self._arena: Arena | None = None
        self._bits: Any = {}
        self.alpha, self.beta = alpha, beta

    @property
    def eps(self) -> float:
        return self._eps

    @property
    def alpha(self) -> float:
        return _as_float(self._bits[ALPHA])

    @alpha.setter
    def alpha(self, value: float) -> None:
        self._set_exponents({ALPHA: amount("alpha", value, most=7)})

    @property
    def beta(self) -> float:
        return _as_float(self._bits[BETA])

    @beta.setter
    def beta(self, value: float) -> None:
        self._set_exponents({BETA: amount("beta", value)})

    def _set_exponents(self, values: dict[int, float]) -> None:
        def prepare(change: Change) -> None:
            if self._arena is not None:
                self._arena.announce(change)
            self._put_exponents(change, values)

        if self._arena is None:
            atomically(prepare)
        else:
            self._arena.lock.hold(atomically, prepare)

    def _put_exponents(self, change: Change, values: dict[int, float]) -> None:
        for counter, value in values.items():
            change.put(self._bits, counter, _BITS.unpack(_FLOAT.pack(value))[0])

    def _attach(self, arena: Arena, fresh: bool) -> None:
        if fresh:
            if self._arena is not None:
                raise ValueError("This sampler serves another buffer. Create one for each.")
            arena.counters[ALPHA], arena.counters[BETA] = self._bits[ALPHA], self._bits[BETA]
        self._arena, self._bits = arena, arena.counters

    def __getstate__(self) -> dict[str, Any]:
        bits = {counter: self._bits[counter] for counter in (ALPHA, BETA)}
        return {**super().__getstate__(), "_arena": None, "_bits": bits}


_SIZES = ("num_slices", "slice_len")


class Slicing(Sampler):
    """The settings of every slice sampler, which ``SliceSampler`` describes."""

    _SETTINGS: ClassVar = {
        **Sampler._SETTINGS,
        **dict.fromkeys(_SIZES, Setting(optional_count)),
        **dict.fromkeys(
            ("traj_key", "end_key", "truncated_key", "init_key"), Setting(optional_key, Use.ROWS)
        ),
        "strict_length": Setting(flag, Use.ROWS),
        "output_layout": Setting(_layout, Use.ROWS),
    }
    traj_key: Key | None
    end_key: Key | None
    truncated_key: Key | None
    init_key: Key | None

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
    ) -> None:
        if (num_slices is None) == (slice_len is None):
            raise ValueError("Give either num_slices or slice_len; the batch size sets the other.")
        if truncated_key == "auto":
            truncated_key = (
                ("next", "truncated") if output_layout == "flat" or not strict_length else None
            )
        self.num_slices, self.slice_len = num_slices, slice_len
        keys: Any = traj_key, end_key, truncated_key, init_key
        self.traj_key, self.end_key, self.truncated_key, self.init_key = keys
        self.strict_length, self.output_layout = strict_length, output_layout

    def _set(self, name: str, value: Any) -> None:
        if name in _SIZES and value is not None:
            vars(self).update(dict.fromkeys(_SIZES), **{name: value})  # one replaces the other
        else:
            super()._set(name, value)

    @property
    def _slices(self) -> "Slicing":
        return self

    def _window(self, batch_size: int) -> int:
        """The slice length for a batch of that many steps."""
        given = self.slice_len or self.num_slices
        if given is None:
            raise ValueError("Set the sampler's num_slices or slice_len; both are None.")
        if batch_size % given:
            name = "slice_len" if self.slice_len else "num_slices"
            raise ValueError(
                f"The batch size counts steps, so {name}={given} must divide it, and it is "
                f"{batch_size}. Use {batch_size + -batch_size % given}, for instance."
            )
        return self.slice_len or batch_size // given


class SliceSampler(Slicing):
    """Runs of consecutive steps from one episode, uniform over all such windows.

    The batch size counts steps: it is ``num_slices * slice_len``, and you give one of the two.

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
            None. ``"auto"`` is ``("next", "truncated")``, or None for unpadded ``"batch_time"``.
        init_key: A flag to set on each slice's first step, if the rows have it; or None.
        output_layout: ``"flat"``, or ``"batch_time"`` for ``[num_slices, slice_len]``, which marks
            last steps in ``("collector", "slice_end")``.
    """


class SliceSamplerWithoutReplacement(SliceSampler):
    """Epochs of slices: each window once, and then the pass ends.

    Args:
        drop_last: Leave out an epoch's last batch if it is short.
        shuffle: Use a new random order for each epoch. Otherwise, oldest first.
        overlap: If false, cut episodes into slices end to end, so that each *step* comes once.
            That needs ``strict_length=False``, since an episode's last slice may be short.
        **slices: The arguments of ``SliceSampler``.
    """

    _SETTINGS: ClassVar = Slicing._SETTINGS | _OF_EPOCHS | {"overlap": Setting(flag, Use.SHARDS)}
    exhausts = True

    def __init__(
        self, *, drop_last: bool = False, shuffle: bool = True, overlap: bool = True, **slices: Any
    ) -> None:
        super().__init__(**slices)
        self.drop_last, self.shuffle, self.overlap = drop_last, shuffle, overlap
        self._check()

    def _check(self) -> None:
        super()._check()
        if not self.overlap and self.strict_length:
            raise ValueError(
                "overlap=False needs strict_length=False: otherwise the last steps of most "
                "episodes would never be sampled."
            )


class PrioritizedSliceSampler(PrioritizedSampler, Slicing):
    """Slices, each drawn by the priority of its first step.

    Args:
        **slices: The arguments of ``SliceSampler``. The others are ``PrioritizedSampler``'s.
    """

    _SETTINGS: ClassVar = PrioritizedSampler._SETTINGS | Slicing._SETTINGS

    def __init__(
        self,
        max_capacity: int | None = None,
        alpha: float = 0.6,
        beta: float = 0.4,
        eps: float = 1e-8,
        **slices: Any,
    ) -> None:
        PrioritizedSampler.__init__(self, max_capacity, alpha, beta, eps)
        Slicing.__init__(self, **slices)
