"""Matrix products, whose parameters become the weights of their layers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from deuteron import api as lbann
from deuteron.pytorch.converters.registry import converts
from deuteron.pytorch.operations import Operation
from deuteron.pytorch.parameters import Parameter, StoredTwoWays
from deuteron.pytorch.tensors import Tensor, entrywise
from layers.graph import after_dependencies


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return a @ b + bias for matrices or stacks of them. A parameter becomes a layer's weights."""
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape, (inner, width) = (*stack, a.shape[-2], b.shape[-1]), b.shape[-2:]
    if (
        math.prod(b.compact().shape[:-2]) == 1
        and stack[-a.ndim + 2 or len(stack) :] == a.shape[:-2]
    ):
        b = b.compact().expanded((*[1] * (b.ndim - 2), inner, width)).reshaped((inner, width))
        if a.size // inner == math.prod(shape[:-1]):
            if y := _dense(a, b, bias):
                return y.reshaped(shape)
            a, stack = a.reshaped((a.size // inner, inner)), ()
    parents, flips = [], []
    for x in (a, b):
        x = x.expanded((*stack, *x.shape[-2:]))
        flips.append(x.swapped(-1, -2).is_contiguous and not x.is_contiguous)
        x = x.swapped(-1, -2) if flips[-1] else x
        parents.append(x.layer(math.prod(stack), *x.shape[-2:]))
    y = Tensor.of(lbann.MatMul(parents, transpose_a=flips[0], transpose_b=flips[1]), shape)
    return y if bias is None else entrywise(lambda y, b: y + b, y, bias)


def _dense(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor | None:
    """Make a fully-connected layer, if the matrix is a parameter or its transpose."""
    parameter, (inner, width) = matrix.source, matrix.shape
    if not isinstance(parameter, Parameter) or parameter.is_flat:
        return None
    is_linears = matrix.swapped(0, 1).is_contiguous and parameter.shape == (width, inner)
    if not is_linears and not (matrix.is_contiguous and parameter.shape == matrix.shape):
        return None
    rows = x.size // inner
    parent = x.layer(rows, inner) if rows > 1 else x.layer()
    is_table = parameter.storage == "table"
    weights = parameter.weights("table" if is_table else "matrix")
    # The first layer that uses weights gives them their shape, so a tied Embedding must come first.
    if is_table and not any(weights in y.weights for y in after_dependencies([parent])):
        raise StoredTwoWays(parameter.name)
    offsets = bias and bias.weights((width,))
    options: Any = {
        "weights": [weights, offsets] if offsets else weights,
        "transpose": is_linears == is_table,
    }
    y: Any
    if rows > 1:
        y = lbann.ChannelwiseFullyConnected(
            parent, output_channel_dims=width, bias=bool(offsets), **options
        )
    else:
        y = lbann.FullyConnected(parent, num_neurons=width, has_bias=bool(offsets), **options)
    result = Tensor.of(y, (*x.shape[:-1], width))
    return result if offsets or bias is None else entrywise(lambda y, b: y + b, result, bias)


def times_matrix(matrix: Any, x: Tensor, axis: int) -> Tensor:
    """Apply a constant matrix along an axis."""
    before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    if after == 1:
        y = product(x.reshaped((before, x.shape[axis])), Tensor.constant(matrix.T))
    else:
        y = product(Tensor.constant(matrix), x.reshaped((before, x.shape[axis], after)))
    return y.reshaped((*x.shape[:axis], len(matrix), *x.shape[axis + 1 :]))


def as_matrix(x: Tensor, axis: int) -> Tensor:
    return x if x.ndim > 1 else x.reshaped((1, x.size) if axis == -1 else (x.size, 1))


@converts("linear")
def _linear(call: Operation, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return product(as_matrix(x, -1), as_matrix(weight, -1).swapped(0, 1), bias)


@converts("addmm baddbmm")
def _addmm(
    call: Operation, c: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1
) -> Any:
    if alpha == beta == 1:
        return product(a, b, c)
    y = entrywise(lambda y: alpha * y, product(a, b))
    return entrywise(lambda y, c: y + beta * c, y, c) if beta else y


@converts("bilinear")
def _bilinear(call: Operation, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    rows, columns = a.reshaped((*a.shape, 1)), b.reshaped((*b.shape[:-1], 1, b.shape[-1]))
    pairs = entrywise(lambda a, b: a * b, rows, columns)
    matrix = weight.reshaped((weight.shape[0], weight.size // weight.shape[0]))
    return _linear(call, pairs.reshaped((*a.shape[:-1], matrix.shape[1])), matrix, bias)
