"""Whether a prediction picks the right class."""

from __future__ import annotations

import numpy as np

from distmat import DistMatrix, entrywise_map, reduce
from dnnlib import fn
from layers.layer import Matrices
from layers.loss.loss import Loss


class CategoricalAccuracy(Loss):
    """1 if the highest score is at the one-hot label, else 0. The lower index wins a tie."""

    differentiable = False

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        scores, labels = inputs
        guess, truth = _argmax(scores, floor=-fn.inf), _argmax(labels, floor=0.0)
        entrywise_map(lambda i, j: (i == j) & (i < scores.height), guess, truth, out=outputs)


class TopKCategoricalAccuracy(Loss):
    """1 if fewer than k scores beat the one-hot label's, else 0. The lower index wins a tie."""

    differentiable = False

    k: int

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        scores, labels = inputs
        truth, rows = _argmax(labels, floor=0.0), scores.global_rows
        own = reduce(lambda x, i, j: fn.where(i == j, x, 0.0), scores, rows, truth, axis=0)
        ahead = reduce(
            lambda x, own, i, j: ~(x <= own) | ((x == own) & (i < j)),
            *(scores, own, rows, truth),
            axis=0,
        )
        entrywise_map(
            lambda ahead, own, j: (ahead < self.k) & (j < scores.height) & ~fn.isnan(own),
            *(ahead, own, truth),
            out=outputs,
        )


def _argmax(x: DistMatrix, floor: float) -> DistMatrix:
    """The first row of each column's maximum. The height, if that is NaN or not above `floor`."""
    top = reduce(lambda x: x, x, axis=0, op="max")
    return reduce(
        lambda entry, top, row: fn.where((entry == top) & (entry > floor), row, x.height),
        *(x, top, x.global_rows),
        axis=0,
        op="min",
        dtype=np.int64,
    )
