"""The variance and the covariance of a sample's entries."""

from __future__ import annotations

import math
from typing import Any

from distmat import copy, entrywise_map, partial_sums, reduce
from layers.layer import Dims, Layer, Matrices


class Covariance(Layer):
    """y = Σᵢ (aᵢ − ā)·(bᵢ − b̄) / (n − 1), or over n if `biased`.

    The deviations add up to 0, so the gradient for a is just dy·(b − b̄) over the same divisor.
    """

    can_split_samples = True

    num_parents = 2

    biased: bool = False

    def setup_dims(self) -> Dims:
        self.count = math.prod(self.common_input_dims())
        if self.count == 1 and not self.biased:
            raise ValueError("one entry has no unbiased variance; pass biased=True")
        self.share = 1 / (self.count if self.biased else self.count - 1)
        return (1,)

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        def term(a: Any, b: Any, mean_a: Any, mean_b: Any) -> Any:
            return self.share * (a - mean_a) * (b - mean_b)

        self.means = [reduce(lambda x: x / self.count, x, axis=self.feature_axes) for x in inputs]
        operands = inputs[0], inputs[-1], self.means[0], self.means[-1]
        copy(partial_sums(term, *operands, axis=self.feature_axes), *outputs)

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        gain = self.share * 2 / len(inputs)  # a variance's one input is both a and b
        for other, mean, dx in zip(inputs[::-1], self.means[::-1], input_grads, strict=True):
            entrywise_map(lambda x, m, dy: gain * dy * (x - m), other, mean, *output_grads, out=dx)


class Variance(Covariance):
    """y = Σᵢ (xᵢ − x̄)² / (n − 1), or over n if `biased`."""

    num_parents = 1
