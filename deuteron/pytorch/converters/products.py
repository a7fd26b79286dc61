"""Products and lookups, and attention, whether it is one operation or written out."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

import layers
from deuteron.pytorch.converters.entrywise import where
from deuteron.pytorch.converters.indexing import looked_up
from deuteron.pytorch.converters.registry import converts
from deuteron.pytorch.operations import Operation
from deuteron.pytorch.parameters import Parameter, StoredTwoWays
from deuteron.pytorch.sizes import Unsupported
from deuteron.pytorch.tensors import Tensor, entrywise
from layers.graph import after_dependencies

_HIDDEN = -1e9  # a score this low has no weight beside an ordinary one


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
    y = Tensor.of(layers.MatMul(parents, transpose_a=flips[0], transpose_b=flips[1]), shape)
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
    options = {
        "weights": [weights, offsets] if offsets else weights,
        "transpose": is_linears == is_table,
    }
    if rows > 1:
        y = layers.ChannelwiseFullyConnected(
            parent, output_channel_dims=width, bias=bool(offsets), **options
        )
    else:
        y = layers.FullyConnected(parent, num_neurons=width, has_bias=bool(offsets), **options)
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


def _as_matrix(x: Tensor, axis: int) -> Tensor:
    return x if x.ndim > 1 else x.reshaped((1, x.size) if axis == -1 else (x.size, 1))


@converts("linear")
def _linear(call: Operation, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return product(_as_matrix(x, -1), _as_matrix(weight, -1).swapped(0, 1), bias)


@converts("matmul mm bmm mv dot")
def _matmul(call: Operation, a: Tensor, b: Tensor) -> Tensor:
    a.within_sample(-1)
    return _written_attention(a, b) or product(_as_matrix(a, -1), _as_matrix(b, 0))


@converts("addmm baddbmm")
def _addmm(
    call: Operation, c: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1
) -> Any:
    if alpha == beta == 1:
        return product(a, b, c)
    y = entrywise(lambda y: alpha * y, product(a, b))
    return entrywise(lambda y, c: y + beta * c, y, c) if beta else y


@converts("embedding")
def _embedding(
    call: Operation, table: Tensor, index: Tensor, padding: int, by_count: bool, sparse: bool
) -> Any:
    if by_count:
        raise Unsupported("scale_grad_by_freq is not supported")
    parameter, (count, width) = table.source, table.shape
    is_own = isinstance(parameter, Parameter) and parameter.shape == table.shape
    if is_own and table.is_contiguous and not parameter.is_flat:
        sizes = {"num_embeddings": count, "embedding_dim": width, "check_indices": True}
        y = Tensor.of(
            layers.Embedding(index.layer(), weights=parameter.weights("table"), **sizes), call.shape
        )
    else:
        y = looked_up(table, index)
    if padding < 0:
        return y
    # Embedding's own `padding_idx` would zero the row, and a pretrained one need not be zero.
    index = index.reshaped((*index.shape, 1))
    return entrywise(lambda i, y: where(i == padding, layers.StopGradient(y), y), index, y)


@converts("scaled_dot_product_attention")
def _attention_call(
    call: Operation, *args: Any, scale: Any = None, enable_gqa: bool = False
) -> Any:
    q, k, v, mask, p, causal = args
    if p and call.in_evaluation_too:
        raise Unsupported("pass dropout_p=0 outside training, where PyTorch would go on dropping")
    if mask is not None and mask.dtype == torch.bool:
        mask = _additive(mask, hides=False)
    return _attention(q, k, v, mask, 1 - p, causal, scale)


def _additive(mask: Tensor, hides: bool) -> Tensor:
    if mask.array is not None:
        return Tensor.constant(np.where(mask.array.astype(bool) == hides, -math.inf, 0))
    return entrywise(lambda m: where(m, *(-math.inf, 0)[:: 1 if hides else -1]), mask)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, keep: float, causal: bool, scale: Any
) -> Tensor:
    """Attend with (..., tokens, features). All axes ahead of those are heads to the layer."""
    for x in (q, k, v):
        x.within_sample(-1, -2)
    q, k, v = (x.reshaped((1,) * (3 - x.ndim) + x.shape) for x in (q, k, v))
    ahead = np.broadcast_shapes(*(x.shape[:-3] for x in (q, k, v)))
    key_heads = max(k.shape[-3], v.shape[-3])
    heads, queries, keys = max(q.shape[-3], key_heads), q.shape[-2], k.shape[-2]
    parents = []
    for x, count in ((q, heads), (k, key_heads), (v, key_heads)):
        x = x.expanded((*ahead, count, *x.shape[-2:]))
        by_token = x.permuted([-2, *range(x.ndim - 2), -1])
        parents.append(by_token.layer(x.shape[-2], math.prod(ahead) * count, x.shape[-1]))
    if mask is not None and mask.array is not None:
        is_seen = np.broadcast_to(mask.array == 0, (*mask.shape[:-2], queries, keys))
        is_causal = (is_seen == np.tri(queries, keys)).all() and (mask.array <= _HIDDEN)[
            mask.array != 0
        ].all()
        mask, causal = None if is_causal or is_seen.all() else mask, causal or bool(is_causal)
    if mask is None and causal and queries != keys:
        mask = Tensor.constant(0)  # with which the layer aligns the first query and key
    if mask is not None:
        mask = mask.expanded((*ahead, heads, queries, keys)).compact()
        if math.prod(mask.shape[:-2]) > 1:
            mask = mask.expanded((*ahead, heads, *mask.shape[-2:]))
        parents.append(mask.layer(math.prod(mask.shape[:-2]), *mask.shape[-2:]))
    layer = layers.Attention(
        parents, causal=causal, scale=scale, keep_prob=keep, additive=mask is not None
    )
    y = Tensor.of(layer, (queries, *ahead, heads, v.shape[-1]))
    return y.permuted([*range(1, y.ndim - 1), 0, -1])


def _written_attention(weights: Tensor, v: Tensor) -> Tensor | None:
    """Recognise dropout(softmax(scale·q·kᵀ + masks))·v, whose scores then need not be stored."""
    keep, scale, masks = 1.0, 1.0, list[Tensor]()
    name, args, _ = weights.origin
    if name == "dropout":
        keep, (name, args, _) = 1 - args[1], args[0].origin
    if name != "softmax" or args[1] not in (-1, weights.ndim - 1) or min(weights.ndim, v.ndim) < 2:
        return None
    scores = args[0]
    while scores.shape == weights.shape:
        name, args, options = scores.origin
        if name in ("matmul", "bmm") and min(x.ndim for x in args) > 1:
            q, keys = args
            if not q.shape[:-2] == keys.shape[:-2] == v.shape[:-2] or not keep or v.shape[-2] == 1:
                return None
            if any(x.batch and x.batch.axis >= x.ndim - 2 for x in (q, keys, v)):
                return None
            mask = _total(masks)
            return _attention(q, keys.swapped(-1, -2), v, mask, keep, False, scale)
        if options or len(args) < 2:
            return None
        scores, other = args[:2]
        number = getattr(other, "number", other)
        if name in ("mul", "div") and isinstance(number, int | float) and number > 0:
            scale *= number if name == "mul" else 1 / number
        elif name == "add" and isinstance(other, Tensor):
            masks.append(other if scale == 1 else entrywise(lambda m, s=scale: m * s, other))
        elif name == "masked_fill" and _hides(other, getattr(args[2], "number", args[2]), scale):
            masks.append(_additive(other, hides=True))
        else:
            return None
    return None


def _hides(mask: Tensor, value: Any, scale: float) -> bool:
    """Whether filling in this value is masking. A finite one is not, if it may fill a whole row."""
    if value is None or value == -math.inf:
        return value is not None
    return mask.array is not None and value * scale <= _HIDDEN and not mask.array.all(-1).any()


def _total(masks: list[Tensor]) -> Tensor | None:
    if len(masks) < 2:
        return masks[0] if masks else None
    return entrywise(lambda *terms: sum(terms[1:], terms[0]), *masks)
