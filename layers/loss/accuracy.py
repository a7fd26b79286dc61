"""Whether a prediction picks the right class. The lower index wins a tie."""

from __future__ import annotations

from typing import Any

import numpy as np

from distmat import DistMatrix, entrywise_map, reduce
from dnnlib import fn
from layers.layer import Matrices
from layers.loss.loss import ClassLoss
from layers.tensors import global_indices


class _Accuracy(ClassLoss):
    differentiable = False

    def _argmax(self, x: DistMatrix, floor: float) -> DistMatrix:
        """Each sample's first maximum. `_num_entries`, if that is NaN or not above `floor`."""

        def place(entry: Any, top: Any, *index: Any) -> Any:
            return fn.where((entry == top) & (entry > floor), sum(index), self._num_entries)

        top = reduce(lambda x: x, x, axis=self.feature_axes, op="max")
        operands = top, *global_indices(x)[1:]
        return reduce(place, x, *operands, axis=self.feature_axes, op="min", dtype=np.int64)


class CategoricalAccuracy(_Accuracy):
    """1 if the highest score is at the one-hot label, else 0."""

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        scores, labels = inputs
        guess, truth = self._argmax(scores, floor=-fn.inf), self._argmax(labels, floor=0.0)
        entrywise_map(lambda i, j: (i == j) & (i < self._num_entries), guess, truth, out=outputs)


class TopKCategoricalAccuracy(_Accuracy):
    """1 if fewer than k scores beat the one-hot label's, else 0."""

    k: int

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        def own_score(x: Any, truth: Any, *index: Any) -> Any:
            return fn.where(sum(index) == truth, x, 0.0)

        def beats(x: Any, own: Any, truth: Any, *index: Any) -> Any:
            return ~(x <= own) | ((x == own) & (sum(index) < truth))

        scores, labels = inputs
        truth, index = self._argmax(labels, floor=0.0), global_indices(scores)[1:]
        own = reduce(own_score, scores, truth, *index, axis=self.feature_axes)
        ahead = reduce(beats, scores, own, truth, *index, axis=self.feature_axes)
        entrywise_map(
            lambda ahead, own, j: (ahead < self.k) & (j < self._num_entries) & ~fn.isnan(own),
            *(ahead, own, truth),
            out=outputs,
        )
