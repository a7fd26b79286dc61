"""Rectified linear units, and their relatives with a slope below 0."""

from __future__ import annotations

from typing import Any

from distmat import entrywise_map
from dnnlib import fn
from layers.layer import Layer, Matrices


class Relu(Layer):
    """y = max(x, 0), with slope 0 at 0. Backprop reads y, so y may take x's memory."""

    can_split_samples = True

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        (self.y,) = outputs
        entrywise_map(lambda x: fn.maximum(x, 0.0), *inputs, out=self.y)

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        entrywise_map(
            lambda y, dy: fn.where(y > 0, dy, 0.0), self.y, *output_grads, out=input_grads
        )


class LeakyRelu(Layer):
    """y = x where x > 0, else `negative_slope`·x."""

    can_split_samples = True

    negative_slope: float = 0.01

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        entrywise_map(lambda x: self._sloped(x, x), *inputs, out=outputs)

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        entrywise_map(self._sloped, *inputs, *output_grads, out=input_grads)

    def _sloped(self, x: Any, value: Any) -> Any:
        return fn.where(x > 0, value, self.negative_slope * value)


class Elu(Layer):
    """y = x where x > 0, else α·(eˣ − 1)."""

    can_split_samples = True

    alpha: float = 1.0

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        entrywise_map(lambda x: fn.where(x > 0, x, self.alpha * fn.expm1(x)), *inputs, out=outputs)

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        entrywise_map(
            lambda x, dy: fn.where(x > 0, dy, self.alpha * fn.exp(x) * dy),
            *(*inputs, *output_grads),
            out=input_grads,
        )
