"""Converters for operators, activations and sums."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import layers
import operators
from deuteron.storage.onnx.converters.registry import converter
from deuteron.storage.onnx.graph import Graph
from deuteron.storage.onnx.nodes import Value
from dnnlib import fn
from dnnlib.expression import Function, trace
from layers.layer import Layer
from operators import Operator


def _silu(graph: Graph, operator: Operator, x: Value) -> Value:
    return graph.op("Mul", x, graph.op("Sigmoid", x))


# Operators that ONNX has, which a runtime computes in one pass, or within the node before.
_NATIVE: dict[Any, Any] = {
    operators.Gelu.forward: lambda graph, op, x: graph.op("Gelu", x, approximate="tanh"),
    operators.GeluErf.forward: lambda graph, op, x: graph.op("Gelu", x),
    operators.Silu.forward: _silu,
    operators.Swiglu.forward: lambda graph, op, x, up: graph.op("Mul", _silu(graph, op, x), up),
    operators.Sigmoid.forward: lambda graph, op, x: graph.op(
        "Clip", graph.op("Sigmoid", x), epsilon := np.finfo(x.dtype).eps, 1 - epsilon
    ),
    operators.Clamp.forward: lambda graph, op, x: graph.op("Clip", x, float(op.min), float(op.max)),
    operators.Softplus.forward: lambda graph, op, x: graph.op("Softplus", x),
    operators.Selu.forward: lambda graph, op, x: graph.op("Selu", x),
}


@converter(layers.OperatorLayer)
def _operator(graph: Graph, layer: layers.OperatorLayer, *inputs: Value) -> Value:
    operator = layer.operator
    if type(operator).fp_compute is not Operator.fp_compute:
        raise NotImplementedError(f"{type(operator).__name__} overrides fp_compute")
    if graph.dtype == np.float32 and (native := _NATIVE.get(type(operator).forward)):
        y: Value = native(graph, operator, *inputs)
        return y
    return _entrywise(graph, layer, operator.forward, inputs)


def _entrywise(graph: Graph, layer: Layer, function: Function, inputs: Sequence[Value]) -> Value:
    """Apply a function. It broadcasts by itself, as long as it reads one whole input."""
    _, used = trace(function, inputs)
    y = graph.map(function, *(x.unexpanded for x in inputs))
    is_whole = any(isinstance(x, Value) and x is x.unexpanded for x in used)
    return y if is_whole else graph.expand(y, layer.output_dims[0])


@converter(layers.Identity, layers.Dropout, layers.SeluDropout, layers.TrainingSwitch)
def _identity(graph: Graph, layer: Layer, x: Value) -> Value:
    return x


@converter(layers.IdentityZero)
def _identity_zero(graph: Graph, layer: Layer, x: Value) -> Value:
    return graph.expand(0.0, layer.output_dims[0]) if layer.freeze else x


@converter(layers.Relu)
def _relu(graph: Graph, layer: Layer, x: Value) -> Value:
    return graph.op("Relu", x)


@converter(layers.LeakyRelu)
def _leaky_relu(graph: Graph, layer: layers.LeakyRelu, x: Value) -> Value:
    if graph.dtype == np.float32:
        return graph.op("LeakyRelu", x, alpha=float(layer.negative_slope))
    return graph.map(lambda x: fn.where(x > 0, x, layer.negative_slope * x), x)


@converter(layers.Elu)
def _elu(graph: Graph, layer: layers.Elu, x: Value) -> Value:
    if graph.dtype == np.float32:
        return graph.op("Elu", x, alpha=float(layer.alpha))
    return graph.map(lambda x: fn.where(x > 0, x, layer.alpha * fn.expm1(x)), x)


@converter(layers.Sum)
def _sum(graph: Graph, layer: Layer, *inputs: Value) -> Value:
    return _entrywise(graph, layer, lambda first, *rest: sum(rest, first), inputs)


@converter(layers.WeightedSum)
def _weighted_sum(graph: Graph, layer: layers.WeightedSum, *inputs: Value) -> Value:
    def total(*entries: Any) -> Any:
        first, *rest = (c * x for c, x in zip(layer.scaling_factors, entries, strict=True))
        return sum(rest, first)

    return _entrywise(graph, layer, total, inputs)


@converter(layers.Hadamard)
def _hadamard(graph: Graph, layer: Layer, *inputs: Value) -> Value:
    return _entrywise(graph, layer, lambda first, *rest: math.prod(rest, start=first), inputs)
