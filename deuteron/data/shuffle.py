"""A random order of the samples that is computed, not stored, and the same on any grid."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dnnlib.operations import mix

_ROUNDS = 8
_AHEAD = 8192  # places computed at a time, since NumPy's calls cost more than their work


class Shuffle:
    """The permutation of range(size) that `key` picks."""

    def __init__(self, size: int, key: tuple[int, ...]) -> None:
        self.size, self.key = size, key
        self._first, self._known = 0, np.empty(0, np.int64)

    def samples(self, first: int, stop: int) -> NDArray[Any]:
        """The samples at the places first, …, stop − 1."""
        if not self._first <= first <= stop <= self._first + len(self._known):
            places = np.arange(first, min(max(stop, first + _AHEAD), self.size))
            self._first, self._known = first, permuted(places, self.size, self.key)
        return self._known[first - self._first : stop - self._first]


def permuted(places: NDArray[Any], size: int, key: tuple[int, ...]) -> NDArray[Any]:
    """Where a random permutation of range(size) sends each of `places`.

    A Feistel network permutes the integers of an even number of bits. Applying it again to those
    that land outside range(size), until they are inside, permutes that range.
    """
    half = max(((size - 1).bit_length() + 1) // 2, 2)
    mask, state = (1 << half) - 1, np.zeros(1, np.int64)
    for counter in key:
        state = mix(state, np.array([counter]))
    round_keys = mix(state, np.arange(_ROUNDS))[:, None]
    values, pending = places.astype(np.int64), np.arange(len(places))
    while pending.size:
        left, right = values[pending] >> half, values[pending] & mask
        for round_key in round_keys:
            left, right = right, (left + mix(round_key, right)) & mask
        values[pending] = left << half | right
        pending = pending[values[pending] >= size]
    return values
