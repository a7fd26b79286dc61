"""Converters for softmax and attention."""

from __future__ import annotations

import math

import numpy as np

import layers
from deuteron.storage.onnx.converters.registry import converter
from deuteron.storage.onnx.graph import Graph
from deuteron.storage.onnx.nodes import Value
from dnnlib import fn


@converter(layers.Softmax, layers.LogSoftmax, layers.ChannelwiseSoftmax)
def _softmax(graph: Graph, layer: layers.Softmax, x: Value) -> Value:
    (dims,), op = layer.input_dims, "LogSoftmax" if layer._algorithm == "log" else "Softmax"
    spanned = list(layer._axes(1 + len(dims)))
    others = [axis for axis in range(1 + len(dims)) if axis not in spanned]
    may_be_masked = not layer.parents[0].weights
    if len(spanned) == 1:
        return _along(graph, op, x, spanned[0], may_be_masked)
    order = others + spanned
    moved = [dims[axis - 1] for axis in order[1:]]
    rows = graph.op("Transpose", x, perm=order) if order != sorted(order) else x
    rows = graph.op("Reshape", rows, [-1, math.prod(dims[axis - 1] for axis in spanned)])
    y = graph.reshape(_along(graph, op, rows, 1, may_be_masked), moved)
    return (
        graph.op("Transpose", y, perm=np.argsort(order).tolist()) if order != sorted(order) else y
    )


def _along(graph: Graph, op: str, x: Value, axis: int, may_be_masked: bool) -> Value:
    """Take a softmax. Entries that are all -inf have the probability 0, where ONNX's gives NaN."""
    y = graph.op(op, x, axis=axis)
    if not may_be_masked:
        return y
    never, top = 0.0 if op == "Softmax" else -fn.inf, graph.op("ReduceMax", x, [axis])
    return graph.map(lambda y, top: fn.where(top == -fn.inf, never, y), y, top)


@converter(layers.Attention)
def _attention(
    graph: Graph, layer: layers.Attention, q: Value, k: Value, v: Value, mask: Value | None = None
) -> Value:
    (queries, _, width), (keys, *_) = layer.input_dims[:2]
    scale = 1 / math.sqrt(width) if layer.scale is None else layer.scale
    q, v = (graph.op("Transpose", x, perm=[0, 2, 1, 3]) for x in (q, v))
    scores = graph.op("MatMul", q, graph.op("Transpose", k, perm=[0, 2, 3, 1]))
    scores = graph.op("Mul", scores, float(scale))
    if layer.causal:
        future = graph.op("Trilu", graph.op("Expand", -math.inf, [queries, keys]), 1)
        scores = graph.op("Add", scores, future)
    if mask is not None:
        mask = graph.reshape(mask, (1, math.prod(layer.input_dims[3]) // keys, keys))
        scores = graph.map(lambda s, m: s + fn.where(m > 0, 0.0, -fn.inf), scores, mask)
    y = graph.op("MatMul", _along(graph, "Softmax", scores, 3, mask is not None), v)
    return graph.op("Transpose", y, perm=[0, 2, 1, 3])
