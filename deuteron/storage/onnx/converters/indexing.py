"""Converters for the layers that take indices. One that is too large fails in the runtime."""

from __future__ import annotations

import math

import numpy as np

import layers
from deuteron.storage.onnx.converters.registry import converter
from deuteron.storage.onnx.graph import Graph
from deuteron.storage.onnx.nodes import Value
from dnnlib import fn
from layers.layer import Dims, Layer


@converter(layers.Embedding, layers.DistEmbedding)
def _embedding(graph: Graph, layer: layers.Embedding, x: Value) -> Value:
    ids, count = graph.cast(x, np.int64), layer.num_embeddings
    if getattr(layer, "check_indices", False):
        # ONNX would count a negative index from the end, so it becomes one that is too large.
        return graph.op("Gather", layer.table, graph.map(lambda i: fn.where(i < 0, count, i), ids))
    padding = getattr(layer, "padding_idx", None) or 0
    is_padding = graph.map(lambda i: (i < 0) | (i == padding) if padding >= count else i < 0, ids)
    vectors = graph.op("Gather", layer.table, graph.op("Where", is_padding, 0, ids))
    return graph.op("Where", graph.op("Unsqueeze", is_padding, [-1]), 0.0, vectors)


@converter(layers.PositionEmbedding)
def _position_embedding(graph: Graph, layer: layers.PositionEmbedding, x: Value) -> Value:
    return graph.op("Add", x, graph.slice(layer.table, 0, 0, layer.input_dims[0][0]))


@converter(layers.OneHot)
def _one_hot(graph: Graph, layer: Layer, x: Value) -> Value:
    (dims,), index = layer.output_dims, graph.cast(x, np.int64)
    places = graph.op("Range", 0, math.prod(dims), 1)
    return graph.reshape(graph.op("Equal", graph.reshape(index, [1]), places), dims)


@converter(layers.Gather)
def _gather(graph: Graph, layer: layers.Gather, x: Value, indices: Value) -> Value:
    axis = 1 + layer.indexed
    padded = graph.op("Pad", x, [1, 0], None, [axis])
    places = _places(graph, indices, layer.indexed, layer.output_dims[0])
    return graph.op("GatherElements", padded, places, axis=axis)


@converter(layers.Scatter)
def _scatter(graph: Graph, layer: layers.Scatter, x: Value, indices: Value) -> Value:
    (dims,), k = layer.output_dims, layer.indexed
    zeros = graph.expand(0.0, (*dims[:k], 1 + dims[k], *dims[k + 1 :]))
    places = _places(graph, indices, k, layer.input_dims[0])
    sums = graph.op("ScatterElements", zeros, places, x, axis=1 + k, reduction="add")
    return graph.slice(sums, 1 + k, 1, 1 + dims[k])


def _places(graph: Graph, indices: Value, axis: int, dims: Dims) -> Value:
    """Give each entry of these dims its index, counted from 1, since place 0 is for padding."""
    places = graph.map(lambda i: fn.maximum(fn.to_int(i), -1) + 1, indices)
    along = [extent if k == axis else 1 for k, extent in enumerate(dims)]
    return graph.expand(graph.reshape(places, along), dims)


@converter(layers.Crop)
def _crop(graph: Graph, layer: Layer, x: Value, places: Value) -> Value:
    (whole, _), (dims,) = layer.input_dims, layer.output_dims
    for axis, (extent, kept) in enumerate(zip(whole, dims, strict=True)):
        if spare := extent - kept:
            indices = graph.map(
                lambda place, spare, k: fn.minimum(fn.to_int(place * (spare + 1)), spare) + k,
                *(graph.slice(places, 1, axis, axis + 1), spare, np.arange(kept)),
            )
            along = graph.reshape(indices, [kept if k == axis else 1 for k in range(len(dims))])
            indices = graph.expand(along, (*dims[: axis + 1], *whole[axis + 1 :]))
            x = graph.op("GatherElements", x, indices, axis=1 + axis)
    return x
