"""The samplers that users choose from. Each is a setting of an order and a window."""

import functools
import struct
from typing import Any, Literal

from rbpipe.arguments import KeyLike, amount, as_key, optional_count
from rbpipe.storage.arena import Arena
from rbpipe.storage.counters import ALPHA, BETA

_FLOAT, _BITS = struct.Struct("d"), struct.Struct("q")


@functools.lru_cache(maxsize=16)
def _as_float(bits: int) -> float:
    return float(_FLOAT.unpack(_BITS.pack(bits))[0])


class Sampler:
    exhausts = False
    drop_last = False
    shuffle = True
    overlap = True

    @property
    def _slices(self) -> "SliceSampler | None":
        return None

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

    def __init__(
        self,
        max_capacity: int | None = None,
        alpha: float = 0.6,
        beta: float = 0.4,
        eps: float = 1e-8,
    ) -> None:
        self.max_capacity = optional_count("max_capacity", max_capacity)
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
        self._set(ALPHA, amount("alpha", value, most=7))

    @property
    def beta(self) -> float:
        return _as_float(self._bits[BETA])

    @beta.setter
    def beta(self, value: float) -> None:
        self._set(BETA, amount("beta", value))

    def _set(self, counter: int, value: float) -> None:
        self._bits[counter] = _BITS.unpack(_FLOAT.pack(value))[0]
        if self._arena is not None:
            with self._arena.lock:
                self._arena.announce_change()

    def _attach(self, arena: Arena, fresh: bool) -> None:
        if fresh:
            if self._arena is not None:
                raise ValueError("This sampler serves another buffer. Create one for each.")
            arena.counters[ALPHA], arena.counters[BETA] = self._bits[ALPHA], self._bits[BETA]
        self._arena, self._bits = arena, arena.counters

    def __getstate__(self) -> dict[str, Any]:
        bits = {counter: self._bits[counter] for counter in (ALPHA, BETA)}
        return {**self.__dict__, "_arena": None, "_bits": bits}


class SliceSampler(Sampler):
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
        if output_layout not in ("flat", "batch_time"):
            raise ValueError(f"output_layout is 'flat' or 'batch_time', not {output_layout!r}.")
        if truncated_key == "auto":
            truncated_key = (
                ("next", "truncated") if output_layout == "flat" or not strict_length else None
            )
        self.num_slices = optional_count("num_slices", num_slices)
        self.slice_len = optional_count("slice_len", slice_len)
        self.traj_key, self.end_key, self.truncated_key, self.init_key = (
            None if key is None else as_key(key)
            for key in (traj_key, end_key, truncated_key, init_key)
        )
        self.strict_length, self.output_layout = strict_length, output_layout

    @property
    def _slices(self) -> "SliceSampler":
        return self

    def _window(self, batch_size: int) -> int:
        """The slice length for a batch of that many steps."""
        given = self.slice_len or self.num_slices or 1
        if batch_size % given:
            name = "slice_len" if self.slice_len else "num_slices"
            raise ValueError(
                f"The batch size counts steps, so {name}={given} must divide it, and it is "
                f"{batch_size}. Use {batch_size + -batch_size % given}, for instance."
            )
        return self.slice_len or batch_size // given


class SliceSamplerWithoutReplacement(SliceSampler):
    """Epochs of slices: each window once, and then the pass ends.

    Args:
        drop_last: Leave out an epoch's last batch if it is short.
        shuffle: Use a new random order for each epoch. Otherwise, oldest first.
        overlap: If false, cut episodes into slices end to end, so that each *step* comes once.
            That needs ``strict_length=False``, since an episode's last slice may be short.
        **slices: The arguments of ``SliceSampler``.
    """

    exhausts = True

    def __init__(
        self, *, drop_last: bool = False, shuffle: bool = True, overlap: bool = True, **slices: Any
    ) -> None:
        super().__init__(**slices)
        if not overlap and self.strict_length:
            raise ValueError(
                "overlap=False needs strict_length=False: otherwise the last steps of most "
                "episodes would never be sampled."
            )
        self.drop_last, self.shuffle, self.overlap = drop_last, shuffle, overlap


class PrioritizedSliceSampler(PrioritizedSampler):
    """Slices, each drawn by the priority of its first step.

    Args:
        **slices: The arguments of ``SliceSampler``. The others are ``PrioritizedSampler``'s.
    """

    def __init__(
        self,
        max_capacity: int | None = None,
        alpha: float = 0.6,
        beta: float = 0.4,
        eps: float = 1e-8,
        **slices: Any,
    ) -> None:
        super().__init__(max_capacity, alpha, beta, eps)
        self._settings = SliceSampler(**slices)

    @property
    def _slices(self) -> SliceSampler:
        return self._settings
