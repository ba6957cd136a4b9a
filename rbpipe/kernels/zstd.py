"""Calling zstd for many values at once, so that a batch needs no GIL."""

from typing import NamedTuple

import numpy as np

from rbpipe.kernels.compiling import address_of, call_c, long_kernel, memcpy
from rbpipe.kernels.heap import Values

# zstd would take a dictionary that begins with its magic number for one that it had trained.
LEAD = 8
# A dictionary serves until this many times its size is written with it. That bounds its cost.
_USES = 24
# How a dictionary has served: the bytes and values written, the bytes by which values were larger
# than twice the usual, that usual size, and the samples taken for the next dictionary.
SPENT, COUNT, _EXCESS, _USUAL, _SAMPLES = range(5)


class Packed(NamedTuple):
    """The base of each value is its dictionary's number, or -1 if it is not compressed."""

    values: Values
    dictionaries: Values


@long_kernel
def compress(
    calls: tuple[int, int, int],
    source: int,
    size: int,
    done: int,
    number: int,
    values: Values,
    draft: np.ndarray,
    use: np.ndarray,
) -> int:
    """Go on from value ``done`` until the draft should take over. Returns how many are done."""
    function, context, tables = calls
    samples, budget = (len(draft) - LEAD) // size, _USES * len(draft)
    for i in range(done, len(values.ends)):
        start, value = values.ends[i - 1] if i else 0, source + i * size
        target = address_of(values.data) + start
        length = call_c(function, (context, target, size - 1, value, size, tables))
        values.bases[i] = number
        if length < 0:  # it would not shrink
            length, values.bases[i] = size, -1
            memcpy(target, value, size)
        values.ends[i] = start + length
        use[SPENT] += length
        use[COUNT] += 1
        use[_EXCESS] = max(use[_EXCESS] + length - 2 * use[_USUAL], 0)
        is_outdated = use[SPENT] >= budget or use[_EXCESS] >= len(draft)
        if is_outdated or use[SPENT] * samples >= budget * (use[_SAMPLES] + 1):
            draft[LEAD:-size] = draft[LEAD + size :].copy()
            memcpy(address_of(draft) + len(draft) - size, value, size)
            use[_SAMPLES] += 1
        if is_outdated:
            return -(i + 1)
    return len(values.ends)


@long_kernel
def decompress(
    calls: tuple[int, int, int],
    packed: Packed,
    size: int,
    targets: np.ndarray,
    start: int,
    stop: int,
) -> bool:
    (create, decode, free), (values, dictionaries) = calls, packed
    context, is_whole = call_c(create, ()), True
    for i in range(start, stop if context else start):
        at, number = values.ends[i - 1] if i else 0, values.bases[i]
        source, length = address_of(values.data) + at, values.ends[i] - at
        if number >= 0:
            first = dictionaries.ends[number - 1] if number else 0
            dictionary = address_of(dictionaries.data) + first, dictionaries.ends[number] - first
            length = call_c(decode, (context, targets[i], size, source, length, *dictionary))
        elif length == size:
            memcpy(targets[i], source, size)
        is_whole &= length == size
    call_c(free, (context,))
    return is_whole and context != 0


@long_kernel
def copy_repeats(size: int, sources: np.ndarray, targets: np.ndarray) -> None:
    """Both have addresses. A value that a batch shows several times is decoded only once."""
    for i, source in enumerate(sources):
        if source != targets[i]:
            memcpy(targets[i], source, size)
