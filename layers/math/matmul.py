"""The product of two inputs."""

from __future__ import annotations

import math

import dnnlib
from dnnlib.placeholder import Array
from layers.layer import Dims
from layers.whole_samples import WholeSampleLayer


class MatMul(WholeSampleLayer):
    """Y = op(A)·op(B) for each sample, where op transposes if asked to.

    The inputs are matrices, or stacks of as many matrices. Nothing is broadcast.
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
            "leading dims"
        )

    def forward(self, a: Array, b: Array, y: Array) -> None:
        dnnlib.gemm(1, _stack(a, self.transpose_a), _stack(b, self.transpose_b), 0, _stack(y))

    def backward(self, a: Array, b: Array, dy: Array, da: Array, db: Array) -> None:
        dnnlib.gemm(1, _stack(dy), _stack(b, not self.transpose_b), 0, _stack(da, self.transpose_a))
        dnnlib.gemm(1, _stack(a, not self.transpose_a), _stack(dy), 0, _stack(db, self.transpose_b))


def _stack(tensor: Array, transposed: bool = False) -> Array:
    stack = tensor.reshape(math.prod(tensor.shape[:-2]), *tensor.shape[-2:])
    return stack.transpose(0, 2, 1) if transposed else stack
