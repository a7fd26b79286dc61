"""Rectified linear units."""

from __future__ import annotations

from distmat import entrywise_map
from dnnlib import fn
from layers.layer import Layer, Matrices


class Relu(Layer):
    """y = max(x, 0), with slope 0 at 0. Backprop reads y, so y may take x's memory."""

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        (self.y,) = outputs
        entrywise_map(lambda x: fn.maximum(x, 0.0), *inputs, out=self.y)

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        entrywise_map(
            lambda y, dy: fn.where(y > 0, dy, 0.0), self.y, *output_grads, out=input_grads
        )
