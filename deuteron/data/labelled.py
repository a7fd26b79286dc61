"""Samples with their labels, kept as they are stored and converted a mini-batch at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from deuteron.data.columns import Columns
from deuteron.data.scaling import UNSCALED, Scaling
from deuteron.engine.feed import read_block


class Labelled(NamedTuple):
    samples: Any  # a NumPy or Dask array
    labels: NDArray[Any]  # class numbers from 0, or a regression's (n, k) responses


@dataclass(frozen=True)
class DataInfo:
    """What a checkpoint keeps of the data, so that predictions are in the data's own terms."""

    columns: Columns
    scaling: Scaling = UNSCALED
    classes: list[str] | None = None  # None for a regression
    target_scaling: Scaling = UNSCALED


@dataclass
class LabelledData:
    train: Labelled
    test: Labelled | None
    info: DataInfo
    origin: str  # of the labels, in words

    def splits(self, dtype: DTypeLike = "float32") -> dict[str, dict[str, Any]]:
        """The data as `run` takes it: scaled "samples", and one-hot "labels" or "responses"."""
        parts = {"train": self.train, "test": self.test}
        return {
            mode: {"samples": self._scaled(part.samples, dtype), **self._targets(part.labels)}
            for mode, part in parts.items()
            if part is not None
        }

    def _scaled(self, samples: Any, dtype: DTypeLike) -> Any:
        if isinstance(samples, np.ndarray) and samples.ndim > 2:  # bytes are far smaller
            return Converted(samples, self.info.scaling, samples.shape[1:])
        return self.info.scaling(samples).astype(dtype)

    def _targets(self, labels: NDArray[Any]) -> dict[str, Any]:
        if self.info.classes is None:
            return {"responses": self.info.target_scaling(labels)}
        classes = np.arange(len(self.info.classes))
        return {"labels": Converted(labels, lambda t: t[:, None] == classes, classes.shape)}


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
