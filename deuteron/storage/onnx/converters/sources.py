"""Converters for the layers without parents."""

from __future__ import annotations

import numpy as np

import layers
from deuteron.storage.onnx.converters.registry import converter
from deuteron.storage.onnx.graph import Graph
from deuteron.storage.onnx.nodes import Value
from layers.layer import Layer


@converter(layers.Constant)
def _constant(graph: Graph, layer: layers.Constant) -> Value:
    (dims,) = layer.output_dims
    sample = np.reshape(layer.values, dims) if layer.values else layer.value
    return graph.expand(graph.constant(sample, graph.dtype), dims)


@converter(layers.WeightsLayer)
def _weights(graph: Graph, layer: layers.WeightsLayer) -> Value:
    return graph.expand(layer.source, layer.output_dims[0])


@converter(layers.RowwiseWeightsNorms)
def _row_norms(graph: Graph, layer: layers.RowwiseWeightsNorms) -> Value:
    norms = graph.op("ReduceL2", graph.op("Reshape", layer.matrix, layer.matrix.shape.matrix), [1])
    return graph.expand(graph.op("Reshape", norms, layer.output_dims[0]), layer.output_dims[0])


@converter(layers.MiniBatchIndex)
def _index(graph: Graph, layer: Layer) -> Value:
    return graph.reshape(graph.op("Range", 0, graph.op("Squeeze", graph.batch_size), 1), [1])


@converter(layers.MiniBatchSize)
def _size(graph: Graph, layer: Layer) -> Value:
    return graph.expand(graph.batch_size, (1,))


@converter(layers.Gaussian)
def _gaussian(graph: Graph, layer: layers.Gaussian) -> Value:
    means = graph.expand(float(layer.mean), layer.output_dims[0])
    stdev = layer.stdev if layer.mean or layer.stdev else 1.0
    if layer.training_only:
        return means
    return graph.map(lambda z: layer.mean + stdev * z, graph.op("RandomNormalLike", means))


@converter(layers.Uniform)
def _uniform(graph: Graph, layer: layers.Uniform) -> Value:
    span = layer.max - layer.min if layer.min or layer.max else 1.0
    midpoints = graph.expand(layer.min + span / 2, layer.output_dims[0])
    if layer.training_only:
        return midpoints
    return graph.map(lambda u: layer.min + span * u, graph.op("RandomUniformLike", midpoints))


@converter(layers.Bernoulli)
def _bernoulli(graph: Graph, layer: Layer) -> Value:
    return graph.expand(0.0, layer.output_dims[0])
