"""Mean errors over the entries of a sample."""

from __future__ import annotations

from typing import Any

from distmat import copy, entrywise_map, partial_sums
from dnnlib import fn
from layers.layer import Matrices
from layers.loss.loss import Loss


class MeanSquaredError(Loss):
    """y = Σᵢ (xᵢ − tᵢ)² / n, for samples of n entries."""

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        share = 1 / self._num_entries
        sums = partial_sums(lambda x, t: share * (x - t) ** 2, *inputs, axis=self.feature_axes)
        copy(sums, *outputs)

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        def gradients(x: Any, t: Any, dy: Any) -> Any:
            dx = 2 / self._num_entries * dy * (x - t)
            return dx, -dx

        entrywise_map(gradients, *inputs, *output_grads, out=input_grads)


class MeanAbsoluteError(Loss):
    """y = Σᵢ |xᵢ − tᵢ| / n, with slope 0 where the two are equal."""

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        share = 1 / self._num_entries
        sums = partial_sums(lambda x, t: share * fn.abs(x - t), *inputs, axis=self.feature_axes)
        copy(sums, *outputs)

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        def gradients(x: Any, t: Any, dy: Any) -> Any:
            dx = dy / self._num_entries * fn.sign(x - t)
            return dx, -dx

        entrywise_map(gradients, *inputs, *output_grads, out=input_grads)
