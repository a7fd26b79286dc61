"""Converters for the layers that pool, resize, warp or transform an image."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import layers
from deuteron.storage.onnx.converters.learning import window_attributes
from deuteron.storage.onnx.converters.registry import converter
from deuteron.storage.onnx.graph import Graph
from deuteron.storage.onnx.nodes import Value
from dnnlib import fn
from layers.layer import Layer


@converter(layers.Pooling)
def _pooling(graph: Graph, layer: layers.Pooling, x: Value) -> Value:
    window = window_attributes(layer.window)
    if layer.pool_mode == "max":
        return graph.op("MaxPool", x, **window)
    return graph.op("AveragePool", x, count_include_pad=int(layer.pool_mode == "average"), **window)


@converter(layers.Unpooling)
def _unpooling(graph: Graph, layer: layers.Unpooling, x: Value, original: Value) -> Value:
    """Windows that chose one entry add up there, which those of ONNX's MaxUnpool do not."""
    (dims,), window = layer.output_dims, window_attributes(layer.window)
    _, chosen = graph.op_with_outputs(2, "MaxPool", original, **window)
    flat = (graph.op("Reshape", each, [-1]) for each in (graph.expand(0.0, dims), chosen, x))
    return graph.reshape(graph.op("ScatterElements", *flat, reduction="add"), dims)


@converter(layers.Upsample)
def _upsample(graph: Graph, layer: layers.Upsample, x: Value) -> Value:
    scales = graph.constant([1, 1, *layer.factors], np.float32)
    modes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return graph.op("Resize", x, None, scales, mode="nearest", **modes)


@converter(layers.BilinearResize)
def _resize(graph: Graph, layer: layers.BilinearResize, x: Value) -> Value:
    (before,), (after,) = layer.input_dims, layer.output_dims
    images = graph.reshape(x, (channels := math.prod(before[:-2]), *before[-2:]))
    sizes = graph.op("Concat", graph.batch_size, [channels, *after[-2:]], axis=0)
    return graph.reshape(graph.op("Resize", images, None, None, sizes, mode="linear"), after)


@converter(layers.Rotation, layers.CompositeImageTransformation)
def _warp(graph: Graph, layer: Layer, x: Value, degrees: Value, *amounts: Value) -> Value:
    (_, height, width), graph.dtype = layer.output_dims[0], np.dtype(np.float64)
    down, across = np.arange(height)[:, None] - height // 2, np.arange(width) - width // 2
    angle = graph.map(lambda a: a * (math.pi / 180), graph.reshape(degrees, (1, 1)))
    col = graph.map(lambda a, i, j: i * fn.sin(a) + j * fn.cos(a) + width // 2, angle, down, across)
    row = graph.map(
        lambda a, i, j: i * fn.cos(a) - j * fn.sin(a) + height // 2, angle, down, across
    )
    if amounts:
        col, row = (
            graph.map(
                lambda own, other, shear, shift: own + shear * other + shift,
                *places,
                *(graph.reshape(graph.slice(each, 1, k, k + 1), (1, 1)) for each in amounts),
            )
            for k, places in enumerate([(col, row), (row, col)])
        )
    ends = np.array([width - 1, height - 1])
    places = graph.op("Concat", *(graph.reshape(p, (height, width, 1)) for p in (col, row)), axis=3)
    grid = graph.map(lambda p, end: 2 * p / fn.maximum(end, 1) - 1, places, ends)
    y = graph.op("GridSample", x, graph.cast(grid, x.dtype), align_corners=1)
    is_outside = graph.map(
        lambda r, c: (r < 0) | (r >= height - 1) | (c < 0) | (c >= width - 1), row, col
    )
    zero = graph.constant(0, x.dtype)
    return graph.op("Where", graph.reshape(is_outside, (1, height, width)), zero, y)


@converter(layers.Cutout)
def _cutout(graph: Graph, layer: Layer, x: Value, side: Value) -> Value:
    def is_cut(draw: Any, side: Any, index: Any, extent: Any) -> Any:
        start = fn.maximum(fn.trunc(fn.floor(draw * extent) - side / 2), 0)
        return (index >= start) & (index < fn.minimum(fn.trunc(start + side), extent - 1))

    (_, height, width), side = layer.output_dims[0], graph.reshape(side, (1, 1, 1))
    rows, cols = (
        graph.map(is_cut, graph.op("RandomUniformLike", [0.0]), side, index, index.size)
        for index in (np.arange(height)[:, None], np.arange(width))
    )
    return graph.op("Where", graph.op("And", rows, cols), 0.0, x)


@converter(layers.DFTAbs)
def _dft_abs(graph: Graph, layer: Layer, x: Value) -> Value:
    count = len(layer.input_dims[0])
    spectrum = graph.op("Unsqueeze", x, [-1])  # the last axis has the real and imaginary parts
    for axis in range(min(2, count), 1 + count):
        spectrum = graph.op("DFT", spectrum, None, axis)
    return graph.op("ReduceL2", spectrum, [-1], keepdims=0)
