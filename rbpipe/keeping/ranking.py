"""The least few of some slots, in time that grows with the logarithm of their number."""

import heapq

import numpy as np

from rbpipe.native import inlined, kernel
from rbpipe.storage.arena import Directory

NO_BOUND = np.iinfo(np.int64).max


@inlined
def _lesser(keys: np.ndarray, ties: np.ndarray, left: int, right: int) -> int:
    if not (left and right):
        return left or right
    a, b = left - 1, right - 1
    return left if keys[a] < keys[b] or (keys[a] == keys[b] and ties[a] <= ties[b]) else right


@kernel
def _rank(
    nodes: np.ndarray, keys: np.ndarray, ties: np.ndarray, is_in: np.ndarray, slots: np.ndarray
) -> None:
    for slot in slots:
        node = len(keys) + slot
        nodes[node] = slot + 1 if is_in[slot] else 0
        while node > 1:
            node >>= 1
            nodes[node] = _lesser(keys, ties, nodes[2 * node], nodes[2 * node + 1])


@kernel
def _least(
    nodes: np.ndarray, keys: np.ndarray, ties: np.ndarray, bound: int, slots: np.ndarray
) -> int:
    if not nodes[1]:
        return 0
    found, first = 0, nodes[1] - 1
    branches = [(keys[first], ties[first], np.int64(1))]
    while found < len(slots) and len(branches):
        key, _, node = heapq.heappop(branches)
        if key >= bound and bound != NO_BOUND:
            break
        winner = nodes[node]
        while node < len(keys):
            node = 2 * node if nodes[2 * node] == winner else 2 * node + 1
            other = nodes[node ^ 1] - 1
            if other >= 0:
                heapq.heappush(branches, (keys[other], ties[other], node ^ 1))
        slots[found] = winner - 1
        found += 1
    return found


class Ranking:
    """A tournament among the slots that ``is_in`` marks, by ``keys`` and then by ``ties``.

    Each node has its winner's slot plus one, or 0 for none.
    """

    def __init__(
        self, directory: Directory, name: str, keys: np.ndarray, ties: np.ndarray, is_in: np.ndarray
    ) -> None:
        self._state = directory.array(name, (2 * len(keys),), np.int64), keys, ties
        self._is_in = is_in

    def review(self, slots: np.ndarray) -> None:
        """After these slots' keys or marks have changed."""
        _rank(*self._state, self._is_in, slots)

    @property
    def winner(self) -> int:
        """The least slot, or -1."""
        return self._state[0].item(1) - 1

    def least(self, count: int, below: int = NO_BOUND) -> np.ndarray:
        """Up to so many slots, in order."""
        slots = np.empty(count, np.int64)
        return slots[: _least(*self._state, below, slots)]
