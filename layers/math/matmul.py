"""The product of two inputs."""

from __future__ import annotations

import math

import dnnlib
from distmat import DistTensor, copy
from distmat.layout.layout import Layout
from dnnlib.core.placeholder import Array
from layers.layer import Dims
from layers.tensors import TensorLayer


class MatMul(TensorLayer):
    """Y = op(A)·op(B) for each sample, where op transposes if asked to.

    The inputs are matrices, or stacks of as many matrices. Nothing is broadcast.

    Y stays put. A rank gathers the rows of op(A) and the columns of op(B) that its block needs, so
    their gradients are partial, and get reduce-scattered. Splitting the stack sends nothing.
    """

    num_parents = 2

    transpose_a: bool = False
    transpose_b: bool = False

    def setup_dims(self) -> Dims:
        a, b = self.input_dims
        if len(a) == len(b) > 1 and a[:-2] == b[:-2]:
            m, k = a[:-3:-1] if self.transpose_a else a[-2:]
            inner, n = b[:-3:-1] if self.transpose_b else b[-2:]
            if k == inner:
                return (*a[:-2], m, n)
        raise ValueError(
            f"it cannot multiply {list(a)}{'ᵀ' * self.transpose_a} by "
            f"{list(b)}{'ᵀ' * self.transpose_b}; they must be [m, k] and [k, n], behind the same "
            "leading dims. `@` also takes vectors, and broadcasts, if the Inputs have dims="
        )

    def split_dims(self) -> Dims:
        return self.output_dims[0]

    def forward(self, a: DistTensor, b: DistTensor, y: DistTensor) -> None:
        self.rows = a.read_proxy(_operand(y, -1, self.transpose_a))
        self.cols = b.read_proxy(_operand(y, -2, self.transpose_b))
        operands = _stack(self.rows, self.transpose_a), _stack(self.cols, self.transpose_b)
        dnnlib.gemm(1, *operands, 0, _stack(y))

    def backward(
        self, a: DistTensor, b: DistTensor, dy: DistTensor, da: DistTensor, db: DistTensor
    ) -> None:
        flip_a, flip_b = self.transpose_a, self.transpose_b
        if self.wants_gradient[0]:
            term = a.like(_operand(dy, -1, flip_a, partial=True))
            dnnlib.gemm(1, _stack(dy), _stack(self.cols, not flip_b), 0, _stack(term, flip_a))
            copy(term, da)
        if self.wants_gradient[1]:
            term = b.like(_operand(dy, -2, flip_b, partial=True))
            dnnlib.gemm(1, _stack(self.rows, not flip_a), _stack(dy), 0, _stack(term, flip_b))
            copy(term, db)


def _operand(y: DistTensor, inner: int, transposed: bool, partial: bool = False) -> Layout:
    """Return an operand that is spread like y, but whole along the axis that is summed over."""
    layout = y.whole_along(y.ndim + inner, partial=partial)
    swapped = {y.ndim - 2: layout.axes[-1], y.ndim - 1: layout.axes[-2]}
    return layout.with_axes(swapped) if transposed else layout


def _stack(tensor: DistTensor, transposed: bool = False) -> Array:
    local = tensor.local
    stack = local.reshape(math.prod(local.shape[:-2]), *local.shape[-2:])
    return stack.transpose(0, 2, 1) if transposed else stack
