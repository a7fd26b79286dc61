"""Converters for losses and metrics, which an anomaly score or a likelihood may need."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import layers
from deuteron.storage.onnx.converters.registry import converter
from deuteron.storage.onnx.graph import Graph
from deuteron.storage.onnx.nodes import Value
from dnnlib import fn
from layers.layer import Dims, Layer
from layers.loss.loss import Loss


@converter(layers.L2Norm2)
def _l2_norm2(graph: Graph, layer: Layer, x: Value) -> Value:
    return graph.total(x, layer.input_dims[0], "ReduceSumSquare")


@converter(layers.L1Norm, layers.MeanAbsoluteError, layers.MeanSquaredError)
def _sum_of_terms(graph: Graph, layer: Loss, *inputs: Value) -> Value:
    return graph.op("ReduceSum", graph.map(layer._term, *map(graph.flatten, inputs)), [1])


@converter(layers.CrossEntropy)
def _cross_entropy(graph: Graph, layer: layers.CrossEntropy, x: Value, t: Value) -> Value:
    if layer.use_labels:
        dims, t = layer.input_dims[0], graph.cast(t, np.int64)
        t = graph.op("Equal", graph.reshape(t, layer.tensor_dims(1)), _numbers(dims, 0))
        t = graph.reshape(graph.cast(t, graph.dtype), dims)
    return _sum_of_terms(graph, layer, x, t)


@converter(layers.SoftmaxCrossEntropy)
def _token_loss(graph: Graph, layer: layers.SoftmaxCrossEntropy, x: Value, t: Value) -> Value:
    t, smoothing = (
        graph.reshape(graph.cast(t, np.int64), layer.tensor_dims(1)),
        layer.label_smoothing,
    )
    counts = graph.map(lambda t: t != layer.ignore_label, t)
    labels = graph.map(
        lambda c, t: fn.where(c, fn.where(t < 0, layer.num_classes, t), 0), counts, t
    )
    logs = graph.op("LogSoftmax", x, axis=-1)
    hits = graph.op("GatherElements", logs, labels, axis=-1)
    if smoothing:
        means = graph.op("ReduceMean", logs, [-1])
        hits = graph.map(lambda hit, mean: (1 - smoothing) * hit + smoothing * mean, hits, means)
    count = graph.op("ReduceSum", graph.cast(counts, np.int64), keepdims=0)
    losses = graph.map(
        lambda counts, hit, size, count: fn.where(counts, -hit * (size / count), 0.0),
        *(counts, hits, graph.batch_size, count),
    )
    return graph.total(losses, layer.tensor_dims(1))


@converter(layers.CategoricalAccuracy, layers.TopKCategoricalAccuracy)
def _accuracy(graph: Graph, layer: layers.CategoricalAccuracy, x: Value, labels: Value) -> Value:
    def beats(x: Any, own: Any, truth: Any, j: Any) -> Any:
        return fn.to_float(~(x <= own) | ((x == own) & (j < truth)))

    dims, axis = layer.input_dims[0], 0 if layer.axis is None else layer._axis
    dims = (math.prod(dims),) if layer.axis is None else dims
    places, x = (*dims[:axis], 1, *dims[axis + 1 :]), graph.reshape(x, dims)
    if layer.index_inputs():
        truth = graph.reshape(graph.cast(labels, np.int64), places)
    else:
        truth = graph.op("ArgMax", graph.reshape(labels, dims), axis=1 + axis)
    own = graph.op("GatherElements", x, truth, axis=1 + axis)
    ahead = graph.op("ReduceSum", graph.map(beats, x, own, truth, _numbers(dims, axis)), [1 + axis])
    hits = graph.map(lambda n: fn.to_float(n < getattr(layer, "k", 1)), ahead)
    return graph.total(hits, places, "ReduceMean")


def _numbers(dims: Dims, axis: int) -> Any:
    """The number of each class, along that axis of a sample."""
    return np.arange(dims[axis]).reshape(-1, *[1] * len(dims[axis + 1 :]))
