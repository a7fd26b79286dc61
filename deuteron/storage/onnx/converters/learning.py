"""Converters for products: dense layers, convolutions and the GRU."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import layers
from deuteron.storage.onnx.converters.registry import converter
from deuteron.storage.onnx.graph import Graph
from deuteron.storage.onnx.nodes import Value
from dnnlib.kernels.window import Window


@converter(layers.FullyConnected)
def _fully_connected(graph: Graph, layer: layers.FullyConnected, x: Value) -> Value:
    y = graph.op("Gemm", graph.flatten(x), layer.linearity, layer.bias, transB=1 - layer.transpose)
    dims = layer.output_dims[0]
    return y if len(dims) == 1 else graph.reshape(y, dims)


@converter(layers.ChannelwiseFullyConnected)
def _channelwise(graph: Graph, layer: layers.ChannelwiseFullyConnected, x: Value) -> Value:
    rows = graph.op("Reshape", x, [-1, math.prod(layer.input_dims[0][1:])])
    y = graph.op("Gemm", rows, layer.linearity, layer.offset, transB=1 - layer.transpose)
    return graph.reshape(y, layer.output_dims[0])


@converter(layers.MatMul)
def _matmul(graph: Graph, layer: layers.MatMul, a: Value, b: Value) -> Value:
    def transposed(x: Value) -> Value:
        last = len(layer.output_dims[0]) if x.array is None else x.array.ndim - 1
        return graph.op("Transpose", x, perm=[*range(last - 1), last, last - 1])

    matrix = b.unexpanded.array
    if matrix is not None and matrix.shape == layer.input_dims[1][-2:]:
        b = b.unexpanded  # one matrix of weights serves all samples
    a, b = transposed(a) if layer.transpose_a else a, transposed(b) if layer.transpose_b else b
    return graph.op("MatMul", a, b)


def window_attributes(window: Window) -> dict[str, Any]:
    return {
        "kernel_shape": window.size,
        "strides": window.stride,
        "dilations": window.dilation,
        "pads": window.before + window.after,
    }


@converter(layers.Convolution)
def _convolution(graph: Graph, layer: layers.Convolution, x: Value) -> Value:
    window = window_attributes(layer.window)
    return graph.op("Conv", x, layer.kernel, layer.bias, group=layer.groups, **window)


@converter(layers.Deconvolution)
def _deconvolution(graph: Graph, layer: layers.Deconvolution, x: Value) -> Value:
    window, extra = window_attributes(layer.window), layer.output_padding or (0,)
    window["output_padding"] = tuple(extra) * (len(layer.window.size) // len(extra))
    return graph.op("ConvTranspose", x, layer.kernel, layer.bias, group=layer.groups, **window)


@converter(layers.ChannelwiseScaleBias, layers.EntrywiseScaleBias)
def _scale_bias(graph: Graph, layer: layers.ChannelwiseScaleBias, x: Value) -> Value:
    (dims,) = layer.input_dims
    if isinstance(layer, layers.ChannelwiseScaleBias):
        dims = (dims[0], *[1] * len(dims[1:]))
    scale, bias = (
        graph.op("Reshape", graph.slice(layer.affine, 1, k, k + 1), dims) for k in (0, 1)
    )
    return graph.map(lambda x, a, b: x * a + b, x, scale, bias)


@converter(layers.GRU)
def _gru(graph: Graph, layer: layers.GRU, sequence: Value, first: Value) -> Value:
    size, time_first = layer.hidden_size, [1, 0, 2]
    # ONNX has the update gate before the reset gate, and a first axis for the direction.
    order = np.arange(3 * size).reshape(1, 3, size)[:, [1, 0, 2]].reshape(1, -1)
    x = graph.op("Transpose", sequence, perm=time_first)
    states = graph.op("Transpose", graph.reshape(first, (layer.num_layers, size)), perm=time_first)
    for k, (from_x, from_h) in enumerate(layer.cells):
        w, w_bias, r, r_bias = (graph.op("Gather", each, order) for each in (*from_x, *from_h))
        bias, h = graph.op("Concat", w_bias, r_bias, axis=1), graph.slice(states, 0, k, k + 1)
        y = graph.op("GRU", x, w, r, bias, None, h, hidden_size=size, linear_before_reset=1)
        x = graph.op("Squeeze", y, [1])
    return graph.op("Transpose", x, perm=time_first)
