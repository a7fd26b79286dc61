"""Softmax and its logarithm."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, Literal

from distmat import DistMatrix
from dnnlib import softmax
from dnnlib.placeholder import Array
from layers.layer import Dims, Layer, Matrices
from layers.whole_samples import WholeSampleLayer, checked_axis, samples


class _SoftmaxBase(Layer):
    """`dnnlib.softmax` has the formulas. A rank with whole samples runs them as one kernel.

    Otherwise a sample is spread over a grid column, which takes a max and a sum forward, and one
    sum backward.
    """

    _algorithm: ClassVar[softmax.Algorithm]

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        (x,), (self.y,) = inputs, outputs
        softmax.forward(
            self._tensor(x), self._tensor(self.y), [1], self._algorithm, across=_across(x)
        )

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        y, dy, dx = map(self._tensor, (self.y, *output_grads, *input_grads))
        softmax.backward(y, dy, dx, [1], self._algorithm, across=_across(self.y))

    def _tensor(self, matrix: DistMatrix) -> Array:
        """The local samples, with the axis of the softmax second."""
        return matrix.local.T


class Softmax(_SoftmaxBase):
    """yᵢ = exp(xᵢ) / Σⱼ exp(xⱼ), over the whole sample or over the channels at each position.

    An entry of -inf gives exactly 0, even if all are -inf.
    """

    _algorithm = "accurate"

    softmax_mode: Literal["instance", "channel"] = "instance"

    def whole_axes(self) -> Sequence[int]:
        return range(len(self.input_dims[0])) if self.softmax_mode == "channel" else ()

    def _tensor(self, matrix: DistMatrix) -> Array:
        return samples(matrix, self.input_dims[0]) if self.whole_axes() else matrix.local.T


class LogSoftmax(_SoftmaxBase):
    """yᵢ = xᵢ − ln Σⱼ exp(xⱼ), over the whole sample."""

    _algorithm = "log"


class ChannelwiseSoftmax(WholeSampleLayer):
    """A softmax for each index of `dim`, over all other dims; with `single_dim_mode`, along it."""

    dim: int = 0
    single_dim_mode: bool = False

    def setup_dims(self) -> Dims:
        (dims,) = self.input_dims
        chosen = checked_axis("dim", self.dim, dims)
        self.axes = [1 + k for k in range(len(dims)) if (k == chosen) == self.single_dim_mode]
        return dims

    def forward(self, x: Array, y: Array) -> None:
        self.y = y
        softmax.forward(x, y, self.axes)

    def backward(self, x: Array, dy: Array, dx: Array) -> None:
        softmax.backward(self.y, dy, dx, self.axes)


def _across(x: DistMatrix) -> softmax.Across | None:
    comm = x.col_comm
    return None if comm.size == 1 else lambda array, op: comm.allreduce(array, op=op)
