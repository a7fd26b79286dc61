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


@converter(layers.Cross_Grid_Sum_Slice)
def _sum_slice(graph: Graph, layer: Layer, *inputs: Value) -> list[Value]:
    total, (*outer, width) = graph.op("Sum", *inputs), layer.output_dims[0]
    starts = range(0, width * len(layer.output_dims), width)
    return [graph.slice(total, 1 + len(outer), start, start + width) for start in starts]


@converter(layers.StridedSlice)
def _strided_slice(graph: Graph, layer: layers.StridedSlice, x: Value) -> Value:
    (dims,), parts = layer.input_dims, [part for part in layer.parts if part is not None]
    k = parts.index(...) if ... in parts else len(parts)
    before, after = parts[:k], parts[k + 1 :]
    parts = [*before, *[slice(None)] * (len(dims) - len(before) - len(after)), *after]
    for axis, (part, extent) in enumerate(zip(parts, dims, strict=True), 1):
        kept = range(extent)[part if isinstance(part, slice) else slice(part, part + 1 or None)]
        if kept != range(extent):
            stop = kept.stop if kept.stop >= 0 else -extent - 1  # -1 would be the last entry
            x = graph.op("Slice", x, [kept.start], [stop], [axis], [kept.step])
    return graph.reshape(x, layer.output_dims[0])


@converter(layers.Broadcast)
def _broadcast(graph: Graph, layer: layers.Broadcast, x: Value) -> Value:
    if layer.input_dims == layer.output_dims:
        return x
    has_samples = x.unexpanded.array is None
    source = graph.reshape(x, layer.padded) if has_samples else x.unexpanded
    return graph.expand(source, layer.output_dims[0])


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
