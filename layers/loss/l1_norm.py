"""The L1 norm."""

from __future__ import annotations

from distmat import copy, entrywise_map, partial_sums
from dnnlib import fn
from layers.layer import Matrices
from layers.loss.loss import Loss


class L1Norm(Loss):
    """y = Σᵢ |xᵢ|, with slope 0 at 0."""

    num_parents = 1

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        copy(partial_sums(fn.abs, *inputs, axis=self.feature_axes), *outputs)

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        entrywise_map(lambda x, dy: dy * fn.sign(x), *inputs, *output_grads, out=input_grads)
