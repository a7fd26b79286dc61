"""Layers that reduce a sample, some of its axes, or the mini-batch."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, Literal

import numpy as np

import dnnlib
from distmat import DistTensor, copy, entrywise_map, partial_sums, reduce
from distmat.layout.layout import WHOLE
from dnnlib import fn
from dnnlib.core.placeholder import Array
from layers.dims import checked_axis
from layers.layer import Dims, Layer, Matrices
from layers.tensors import TensorLayer, WholeSampleLayer
from operators.declared.arguments import Ints

_SYNONYMS = {"add": "sum", "mul": "product", "maximum": "max", "minimum": "min"}


class Reduction(Layer):
    """The sum or the mean of a sample's entries."""

    can_split_samples = True

    mode: Literal["sum", "mean", "average"] = "sum"

    def setup_dims(self) -> Dims:
        self.share = 1.0 if self.mode == "sum" else 1 / math.prod(self.input_dims[0])
        return (1,)

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        copy(partial_sums(lambda x: self.share * x, *inputs, axis=self.feature_axes), *outputs)

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        entrywise_map(lambda dy: self.share * dy, *output_grads, out=input_grads)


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


class BatchwiseReduceSum(Layer):
    """A layer that gives every sample the sum over the whole mini-batch. It is its own adjoint."""

    mixes_samples = True

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        entrywise_map(lambda total: total, reduce(lambda x: x, *inputs, axis=1), out=outputs)

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        self.fp_compute(output_grads, input_grads)


class ChannelwiseMean(TensorLayer):
    """y[c] = the mean of x[c, …]: global average pooling."""

    def setup_dims(self) -> Dims:
        self.count = math.prod(self.input_dims[0][1:])
        return self.input_dims[0][:1]

    def forward(self, x: DistTensor, y: DistTensor) -> None:
        copy(partial_sums(lambda x: x / self.count, x, axis=range(2, x.ndim)), _broadcasting(y, x))

    def backward(self, x: DistTensor, dy: DistTensor, dx: DistTensor) -> None:
        entrywise_map(lambda dy: dy / self.count, _broadcasting(dy, x), out=dx)


class MultiDimReduction(WholeSampleLayer):
    """The sum, mean, product, max or min over `axes`. Ties share a gradient.

    The axes are removed, or with `keepdims` left with an extent of 1.
    """

    axes: Ints
    mode: Literal["sum", "add", "mean", "product", "mul", "max", "maximum", "min", "minimum"] = (
        "sum"
    )
    keepdims: bool = False

    def setup_dims(self) -> Dims:
        (dims,) = self.input_dims
        reduced = {checked_axis("each of axes", axis, dims) for axis in self.axes}
        self.op: Any = _SYNONYMS.get(self.mode, self.mode)
        self.kept = tuple(1 if axis in reduced else n for axis, n in enumerate(dims))
        self.count = math.prod(dims) // math.prod(self.kept)
        left = tuple(n for axis, n in enumerate(dims) if axis not in reduced)
        return self.kept if self.keepdims else left or (1,)

    def forward(self, x: Array, y: Array) -> None:
        self.y = y.reshape(y.shape[0], *self.kept)
        if self.op == "product":
            _product(x, self.y)
        elif self.op == "mean":
            dnnlib.reduce(lambda x: x / self.count, x, out=self.y)
        else:
            dnnlib.reduce(lambda x: x, x, out=self.y, op=self.op)

    def backward(self, x: Array, dy: Array, dx: Array) -> None:
        dy = dy.reshape(self.y.shape)
        if self.op == "sum":
            dnnlib.copy(dy, dx)
        elif self.op == "mean":
            dnnlib.entrywise(lambda dy: dy / self.count, dy, out=dx)
        elif self.op == "product":
            _product_gradient(x, dy, dx)
        else:
            ties = dnnlib.empty(dy.shape, dy.dtype, "C")
            dnnlib.reduce(lambda x, y: x == y, x, self.y, out=ties)
            dnnlib.entrywise(
                lambda x, y, dy, ties: fn.where(x == y, dy / ties, 0.0), x, self.y, dy, ties, out=dx
            )


def _broadcasting(y: DistTensor, x: DistTensor) -> DistTensor:
    """View y with as many further axes of extent 1 as it takes to broadcast against x."""
    more = x.ndim - y.ndim
    layout = replace(y.layout, axes=y.layout.axes + (WHOLE,) * more)
    return y.with_local(y.local[(..., *(None,) * more)], layout, y.shape + (1,) * more)


def _reduced_axes(y: Array) -> tuple[int, ...]:
    return tuple(axis for axis in range(1, y.ndim) if y.shape[axis] == 1)


@dnnlib.kernel(writes="y")
def _product(x: Array, y: Array) -> None:
    with np.errstate(all="ignore"):
        y[...] = x.prod(_reduced_axes(y), keepdims=True)


@dnnlib.kernel(writes="dx")
def _product_gradient(x: Array, dy: Array, dx: Array) -> None:
    """Compute dy times all the other factors, which is not y / x if x is 0."""
    axes, is_zero = _reduced_axes(dy), x == 0
    factors, other_zeros = np.where(is_zero, 1, x), is_zero.sum(axes, keepdims=True) - is_zero
    with np.errstate(all="ignore"):
        dx[...] = np.where(other_zeros > 0, 0, dy * factors.prod(axes, keepdims=True) / factors)
