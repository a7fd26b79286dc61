"""Softmax and its logarithm, over whole samples."""

from __future__ import annotations

from distmat import DistMatrix, entrywise_map, reduce
from dnnlib import fn
from layers.layer import Layer, Matrices


class Softmax(Layer):
    """yᵢ = exp(xᵢ − m) / Σⱼ exp(xⱼ − m), where m = max x, and dx = y · (dy − Σⱼ yⱼ·dyⱼ).

    Model-parallel, it takes a max and a sum over each grid column, and one sum backward.
    A sample that is all -inf gives zeros.
    """

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        (x,), (self.y,) = inputs, outputs
        entrywise_map(lambda x, m: fn.exp(x - m), x, _shift(x), out=self.y)
        total = reduce(lambda e: e, self.y, axis=0)
        entrywise_map(lambda e, s: e * fn.where(s == 0, 0.0, 1 / s), self.y, total, out=self.y)

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        (dy,), (dx,) = output_grads, input_grads
        dot = reduce(lambda y, dy: y * dy, self.y, dy, axis=0)
        entrywise_map(lambda y, dy, dot: y * (dy - dot), self.y, dy, dot, out=dx)


class LogSoftmax(Layer):
    """yᵢ = (xᵢ − m) − ln Σⱼ exp(xⱼ − m), and dx = dy − exp(y) · Σⱼ dyⱼ."""

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        (x,), (self.y,) = inputs, outputs
        shift = _shift(x)
        total = reduce(lambda x, m: fn.exp(x - m), x, shift, axis=0)
        entrywise_map(lambda s: fn.where(s == 0, 0.0, fn.log(s)), total, out=total)
        entrywise_map(lambda x, m, log_s: (x - m) - log_s, x, shift, total, out=self.y)

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        (dy,), (dx,) = output_grads, input_grads
        total = reduce(lambda dy: dy, dy, axis=0)
        entrywise_map(lambda y, dy, s: dy - fn.exp(y) * s, self.y, dy, total, out=dx)


def _shift(x: DistMatrix) -> DistMatrix:
    """Each sample's maximum, or 0 where that is -inf, since -inf minus itself is NaN."""
    top = reduce(lambda x: x, x, axis=0, op="max")
    entrywise_map(lambda m: fn.where(m == -fn.inf, 0.0, m), top, out=top)
    return top
