"""Converters for the layers that normalize."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import layers
from deuteron.storage.onnx.converters.registry import converter
from deuteron.storage.onnx.graph import Graph
from deuteron.storage.onnx.nodes import Value
from dnnlib import fn


@converter(layers.BatchNormalization)
def _batch_norm(graph: Graph, layer: layers.BatchNormalization, x: Value) -> Value:
    channels = layer.input_dims[0][:1]
    affine = [layer.scale, layer.bias] if layer.affine else [np.ones(channels), np.zeros(channels)]
    statistics = layer.running or _batch_statistics(graph, layer, x)
    return graph.op("BatchNormalization", x, *affine, *statistics, epsilon=float(layer.epsilon))


def _batch_statistics(graph: Graph, layer: layers.BatchNormalization, x: Value) -> list[Value]:
    if layer.group_size > 0:
        raise NotImplementedError("its statistics depend on how the ranks divide the mini-batch")
    (dims,) = layer.input_dims
    axes = [0, *range(2, 1 + len(dims))]
    mean = graph.op("ReduceMean", x, axes)
    squares = graph.op("ReduceSumSquare", graph.op("Sub", x, mean), axes, keepdims=0)
    count = graph.op("Mul", graph.batch_size, math.prod(dims[1:]))
    variance = graph.map(lambda s, n: fn.where(n > 1, s / (n - layer.lost), 1.0), squares, count)
    return [graph.op("Reshape", mean, [-1]), variance]


@converter(layers.EntrywiseBatchNormalization)
def _entrywise_batch_norm(graph: Graph, layer: layers.BatchNormalization, x: Value) -> Value:
    return graph.map(lambda x, mean, v: (x - mean) / fn.sqrt(v + layer.epsilon), x, *layer.running)


@converter(layers.LayerNorm, layers.InstanceNorm)
def _layer_norm(graph: Graph, layer: layers.LayerNorm, x: Value) -> Value:
    if not (group := layer.input_dims[0][layer.first_axis :]):  # each channel has one entry
        return graph.op("Sub", x, x)
    return _normalized(graph, x, layer, group, *layer.affine)


@converter(layers.RMSNorm)
def _rms_norm(graph: Graph, layer: layers.RMSNorm, x: Value) -> Value:
    """These are the nodes that ONNX Runtime fuses into one."""
    axes, (scale, _) = range(layer.first_axis - len(layer.input_dims[0]), 0), layer.affine
    mean = graph.op("ReduceMean", graph.op("Pow", x, 2.0), list(axes))
    y = graph.map(lambda x, mean: x / fn.sqrt(mean + layer.epsilon), x, mean)
    return graph.op("Mul", y, scale) if scale else y


@converter(layers.GroupNorm)
def _group_norm(graph: Graph, layer: layers.GroupNorm, x: Value) -> Value:
    (dims,), size = layer.input_dims, math.prod(layer.input_dims[0]) // layer.num_groups
    y = graph.reshape(
        _normalized(graph, graph.reshape(x, (layer.num_groups, size)), layer, [size]), dims
    )
    for op, weights in zip(("Mul", "Add"), layer.affine, strict=True):
        if weights:
            y = graph.op(op, y, graph.op("Reshape", weights, [-1, *[1] * len(dims[1:])]))
    return y


def _normalized(
    graph: Graph, x: Value, layer: Any, group: Sequence[int], scale: Any = None, bias: Any = None
) -> Value:
    """Normalize over the last axes, whose extents are `group`."""
    scale = scale or graph.op("Expand", 1.0, group)
    options = {"axis": -len(group), "epsilon": float(layer.epsilon)}
    return graph.op("LayerNormalization", x, scale, bias, **options)


@converter(layers.LocalResponseNormalization)
def _local_response(graph: Graph, layer: layers.LocalResponseNormalization, x: Value) -> Value:
    """Sum by pooling over the channels, since ONNX Runtime's LRN takes only some arguments."""
    (dims,), reach = layer.input_dims, layer.window_width // 2
    squares = graph.reshape(graph.op("Mul", x, x), (1, dims[0], math.prod(dims[1:])))
    window = {"kernel_shape": [2 * reach + 1, 1], "pads": [reach, 0] * 2, "count_include_pad": 1}
    means = graph.reshape(graph.op("AveragePool", squares, **window), dims)
    gain = layer.lrn_alpha * (2 * reach + 1)
    return graph.map(lambda x, m: x * fn.power(layer.lrn_k + gain * m, -layer.lrn_beta), x, means)
