"""Samples with their labels, as the command line has read them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from deuteron.data.columns import Columns
from deuteron.data.converted import Converted, one_hot
from deuteron.data.scaling import UNSCALED, Scaling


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
        return {"labels": one_hot(labels, len(self.info.classes))}
