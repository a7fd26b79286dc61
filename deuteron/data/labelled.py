"""Samples with class labels, kept as they are stored and converted a mini-batch at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from deuteron.engine.feed import read_block


class Labelled(NamedTuple):
    samples: NDArray[Any]
    labels: NDArray[Any]  # integers from 0


@dataclass
class LabelledData:
    train: Labelled
    test: Labelled
    scale: float = 1.0

    @property
    def num_classes(self) -> int:
        return 1 + max(int(part.labels.max()) for part in (self.train, self.test))

    def splits(self) -> dict[str, dict[str, Any]]:
        """The data as `run` takes it: scaled samples and one-hot labels."""
        classes = np.arange(self.num_classes)
        return {
            mode: {
                "samples": Converted(
                    part.samples, lambda x: x * np.float32(self.scale), part.samples.shape[1:]
                ),
                "labels": Converted(
                    part.labels, lambda labels: labels[:, None] == classes, classes.shape
                ),
            }
            for mode, part in (("train", self.train), ("test", self.test))
        }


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
        return self[rows].reshape(-1, *dims)[(slice(None), *block)]
