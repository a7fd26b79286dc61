"""Converters for the layers that move entries to fixed places."""

from __future__ import annotations

import itertools

import numpy as np

import layers
from deuteron.storage.onnx.converters.registry import converter
from deuteron.storage.onnx.graph import Graph
from deuteron.storage.onnx.nodes import Value
from layers.layer import Layer


@converter(layers.Reshape)
def _reshape(graph: Graph, layer: Layer, x: Value) -> Value:
    return graph.reshape(x, layer.output_dims[0])


@converter(layers.TensorPermute)
def _permute(graph: Graph, layer: layers.TensorPermute, x: Value) -> Value:
    return graph.op("Transpose", x, perm=[0, *(1 + axis for axis in layer.axes)])


@converter(layers.Slice)
def _slice(graph: Graph, layer: layers.Slice, x: Value) -> list[Value]:
    return [graph.slice(x, 1 + layer.cut_axis, *ends) for ends in itertools.pairwise(layer.points)]


@converter(layers.Concatenation)
def _concatenation(graph: Graph, layer: layers.Concatenation, *inputs: Value) -> Value:
    return graph.op("Concat", *inputs, axis=1 + layer.cut_axis)


@converter(layers.Tessellate)
def _tessellate(graph: Graph, layer: Layer, x: Value) -> Value:
    (tile,), (dims,) = layer.input_dims, layer.output_dims
    for axis, (have, want) in enumerate(zip(tile, dims, strict=True), 1):
        if have not in (1, want):
            x = graph.op("Gather", x, np.arange(want) % have, axis=axis)
    return x if tile == dims else graph.expand(x, dims)
