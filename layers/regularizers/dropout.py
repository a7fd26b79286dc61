"""Dropout."""

from __future__ import annotations

from typing import Any

from distmat import DistMatrix, copy, entrywise_map
from dnnlib import fn
from layers.layer import Dims, Layer, Matrices


class Dropout(Layer):
    """In training, keeps each entry with probability `keep_prob`, and divides it by that.

    Whether an entry is kept depends only on the seed, the layer, the step and its global index.
    So every grid drops the same entries, and backprop draws the mask again instead of storing it.
    A negative `keep_prob` switches the layer off, as in LBANN.
    """

    keep_prob: float = 0.5

    def setup_dims(self) -> Dims:
        if not self.keep_prob <= 1:
            raise ValueError(f"keep_prob is a probability of at most 1, not {self.keep_prob}")
        return self.common_input_dims()

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        self._drop(*inputs, *outputs)

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        self._drop(*output_grads, *input_grads)

    def _drop(self, source: DistMatrix, target: DistMatrix) -> None:
        if not self.step.training or not 0 <= self.keep_prob < 1:
            copy(source, target)
            return
        scale = 1 / self.keep_prob if self.keep_prob else 0.0

        def masked(x: Any, *counters: Any) -> Any:
            return fn.where(fn.uniform(*counters) < self.keep_prob, scale * x, 0.0)

        counters = *self.random_key, source.global_cols, source.global_rows
        entrywise_map(masked, source, *counters, out=target)
