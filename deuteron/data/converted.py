"""Fields that are kept as they are stored, and converted a mini-batch at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deuteron.engine.feed import read_block


class Converted:
    """An array whose rows pass through `convert` when they are read.

    If that keeps their size, it must work entry by entry.
    """

    dtype = np.dtype(np.float64)

    def __init__(
        self, array: Any, convert: Callable[[Any], NDArray[Any]], dims: tuple[int, ...]
    ) -> None:
        self._array, self._convert, self.shape = array, convert, (len(array), *dims)
        self.release = getattr(array, "release", lambda: None)

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, rows: Any) -> NDArray[Any]:
        return self._convert(np.asarray(self._array[rows])).reshape(-1, *self.shape[1:])

    def read_block(
        self, rows: Any, dims: tuple[int, ...], block: tuple[slice, ...]
    ) -> NDArray[Any]:
        if math.prod(self._array.shape) == math.prod(self.shape):
            return self._convert(read_block(self._array, rows, dims, block))
        return self[rows].reshape(-1, *dims)[:, *block]


def one_hot(labels: NDArray[Any], count: int) -> Converted:
    return Converted(labels, lambda rows: rows[:, None] == np.arange(count), (count,))
