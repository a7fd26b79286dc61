"""Converters for the layers that normalize."""

from __future__ import annotations

import math

import layers
from deuteron.storage.onnx.converters.registry import converter
from deuteron.storage.onnx.graph import Graph
from deuteron.storage.onnx.nodes import Value
from dnnlib import fn


@converter(layers.BatchNormalization)
def _batch_norm(graph: Graph, layer: layers.BatchNormalization, x: Value) -> Value:
    weights = layer.scale, layer.bias, *layer.running
    return graph.op("BatchNormalization", x, *weights, epsilon=float(layer.epsilon))


@converter(layers.EntrywiseBatchNormalization)
def _entrywise_batch_norm(graph: Graph, layer: layers.BatchNormalization, x: Value) -> Value:
    return graph.map(lambda x, mean, v: (x - mean) / fn.sqrt(v + layer.epsilon), x, *layer.running)


@converter(layers.LayerNorm, layers.InstanceNorm)
def _layer_norm(graph: Graph, layer: layers.LayerNorm, x: Value) -> Value:
    (dims,), (scale, bias) = layer.input_dims, layer.affine
    if not (group := dims[layer.first_axis :]):  # each channel has one entry
        return graph.op("Sub", x, x)
    ones = graph.op("Expand", 1.0, group)
    options = {"axis": -len(group), "epsilon": float(layer.epsilon)}
    return graph.op("LayerNormalization", x, scale or ones, bias, **options)


@converter(layers.LocalResponseNormalization)
def _local_response(graph: Graph, layer: layers.LocalResponseNormalization, x: Value) -> Value:
    """Sum by pooling over the channels, since ONNX Runtime's LRN takes only some arguments."""
    (dims,), reach = layer.input_dims, layer.window_width // 2
    squares = graph.reshape(graph.op("Mul", x, x), (1, dims[0], math.prod(dims[1:])))
    window = {"kernel_shape": [2 * reach + 1, 1], "pads": [reach, 0] * 2, "count_include_pad": 1}
    means = graph.reshape(graph.op("AveragePool", squares, **window), dims)
    gain = layer.lrn_alpha * (2 * reach + 1)
    return graph.map(lambda x, m: x * fn.power(layer.lrn_k + gain * m, -layer.lrn_beta), x, means)
