"""Random numbers as a hash of a key and a counter. Saved epochs depend on these functions."""

from typing import Any

import numpy as np

from rbpipe.kernels.compiling import inlined, kernel

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = 6
_LEAST_BITS = 8  # on fewer, a Feistel network reaches some orders far more often than others


@inlined
def scramble(word: Any) -> Any:
    """The SplitMix64 finaliser: a bijection of 64-bit words that spreads every bit."""
    word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return word ^ (word >> np.uint64(31))


@inlined
def _random_word(key: int, counter: int) -> Any:
    """Word number ``counter`` of the random sequence named ``key``."""
    return scramble(np.uint64(key) + _GOLDEN * np.uint64(counter + 1))


@inlined
def random_fraction(key: int, counter: int) -> Any:
    return np.int64(_random_word(key, counter) >> np.uint64(11)) * 2.0**-53


@kernel
def derive(key: int, branch: int) -> Any:
    """A non-negative 63-bit key for one branch of another. Unlike a sum, (1, 2) is not (2, 1)."""
    return np.int64(_random_word(scramble(np.uint64(key)), branch) >> np.uint64(1))


@kernel
def permute(key: int, size: int, values: np.ndarray) -> None:
    """Replace each value by its image under the permutation of ``range(size)`` named ``key``.

    A Feistel network permutes the next power of two; an image beyond ``size`` goes through again.
    """
    bits = _LEAST_BITS
    while 1 << bits < size:
        bits += 1
    low_bits = np.uint64(bits // 2)
    low_mask, high_mask = np.uint64((1 << bits // 2) - 1), np.uint64((1 << bits - bits // 2) - 1)
    work, origin, left = values.astype(np.uint64), np.arange(len(values)), len(values)
    while left:
        for step in range(0, _ROUNDS, 2):
            first, second = np.uint64(derive(key, step)), np.uint64(derive(key, step + 1))
            for i in range(left):
                low = work[i] & low_mask
                high = (work[i] >> low_bits) ^ (scramble(low + first) & high_mask)
                work[i] = (high << low_bits) | (low ^ (scramble(high + second) & low_mask))
        outside = 0
        for i in range(left):
            image = np.int64(work[i])
            values[origin[i]] = image
            work[outside], origin[outside] = work[i], origin[i]
            outside += 1 if image >= size else 0
        left = outside
