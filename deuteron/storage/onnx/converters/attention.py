"""Converters for softmax, attention and rotary positions."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import layers
from deuteron.storage.onnx.converters.registry import converter
from deuteron.storage.onnx.graph import Graph
from deuteron.storage.onnx.nodes import Value
from dnnlib import fn

_BY_HEAD = [0, 2, 1, 3]  # from (samples, tokens, heads, features), and back


@converter(layers.Softmax, layers.LogSoftmax, layers.ChannelwiseSoftmax)
def _softmax(graph: Graph, layer: layers.Softmax, x: Value) -> Value:
    def along(x: Value, axis: int) -> Value:
        is_log = layer._algorithm == "log"
        y = graph.op("LogSoftmax" if is_log else "Softmax", x, axis=axis)
        is_finite = bool(layer.parents[0].weights)  # no mask has been added
        return y if is_finite else _unless_hidden(graph, y, x, axis, -fn.inf if is_log else 0.0)

    def permuted(x: Value, order: list[int]) -> Value:
        return x if order == sorted(order) else graph.op("Transpose", x, perm=order)

    shape = (-1, *layer.input_dims[0])
    if len(spanned := list(layer._axes(len(shape)))) == 1:
        return along(x, spanned[0])
    order = [axis for axis in range(len(shape)) if axis not in spanned] + spanned
    rows = graph.op("Reshape", permuted(x, order), [-1, math.prod(shape[k] for k in spanned)])
    y = graph.reshape(along(rows, 1), [shape[axis] for axis in order[1:]])
    return permuted(y, np.argsort(order).tolist())


def _unless_hidden(graph: Graph, y: Value, scores: Any, axis: int, otherwise: float) -> Value:
    """Mend the result of a softmax. For scores that are all -inf, ONNX's gives NaN."""
    top = graph.op("ReduceMax", scores, [axis])
    return graph.map(lambda y, top: fn.where(top == -fn.inf, otherwise, y), y, top)


@converter(layers.Attention)
def _attention(
    graph: Graph, layer: layers.Attention, q: Value, k: Value, v: Value, mask: Value | None = None
) -> Value:
    (queries, *_, width), (keys, key_heads, _) = layer.input_dims[:2]
    heads, scale = layer.heads, 1 / math.sqrt(width) if layer.scale is None else layer.scale

    def product(a: Value, b: Value, inner: int, outer: int) -> Value:
        """The heads of a group are more rows for their key head, which is thus not repeated."""
        if heads == key_heads:
            return graph.op("MatMul", a, b)
        rows = graph.reshape(a, (key_heads, heads // key_heads * queries, inner))
        return graph.reshape(graph.op("MatMul", rows, b), (heads, queries, outer))

    q = graph.op("Transpose", graph.reshape(q, (queries, heads, width)), perm=_BY_HEAD)
    scores = product(q, graph.op("Transpose", k, perm=[0, 2, 3, 1]), width, keys)
    scores, bias = graph.op("Mul", scores, float(scale)), _bias(graph, layer, mask)
    weights = graph.op("Softmax", graph.op("Add", scores, bias) if bias else scores, axis=-1)
    (dims,), v = layer.output_dims, graph.op("Transpose", v, perm=_BY_HEAD)
    y = product(weights, v, keys, dims[-1])
    if mask:  # a query may see nothing
        y = _unless_hidden(graph, y, bias, -1, 0.0)
    y = graph.op("Transpose", y, perm=_BY_HEAD)
    return y if len(dims) == 3 else graph.reshape(y, dims)


def _bias(graph: Graph, layer: layers.Attention, mask: Value | None) -> Value | None:
    """Return what is added to the scores. It is -inf where a key is hidden."""
    if mask:
        mask = graph.reshape(mask, (1, 1, *layer.input_dims[3])[-3:])
        mask = mask if layer.additive else graph.map(lambda m: fn.where(m > 0, 0.0, -fn.inf), mask)
    if not layer.causal:
        return mask
    hidden = graph.op("Expand", -math.inf, [dims[0] for dims in layer.input_dims[:2]])
    future = graph.op("Trilu", hidden, 1)
    return graph.op("Add", mask, future) if mask else future


@converter(layers.Rotary)
def _rotary(graph: Graph, layer: layers.Rotary, x: Value) -> Value:
    """y = x·cos + (each feature's partner)·(±sin), with tables that all blocks share."""
    (tokens, *heads, width), count = layer.input_dims[0], len(layer.inverse_frequencies)
    turned = np.arange(2 * count)
    first, second = turned.reshape(-1, 2).T if layer.interleaved else turned.reshape(2, -1)
    partners, frequencies = np.arange(width), np.zeros(width)
    partners[first], partners[second] = second, first
    frequencies[first], frequencies[second] = -layer.inverse_frequencies, layer.inverse_frequencies
    angles = np.outer(range(tokens), frequencies).reshape(tokens, *[1] * len(heads), width)
    return graph.map(
        lambda x, partner, cos, sin: x * cos + partner * sin,
        *(x, graph.op("Gather", x, partners, axis=-1), np.cos(angles), np.sin(angles)),
    )
