"""ONNX's nodes and constants, as plain Python objects."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from layers.graph import after_dependencies
from layers.layer import Dims

OPSET = 20
"""The version of ONNX's operators. It is the first with Gelu."""

_PREDICATES = "And Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Not Or Xor"
_RESULTS = dict.fromkeys(_PREDICATES.split(), "bool")
_RESULTS |= dict.fromkeys(("ArgMax", "ArgMin", "Shape"), "int64")

# ONNX Runtime has no float64 kernels for these.
_ONLY_FLOAT32 = """Acos Acosh Asin Asinh Atan Atanh AveragePool Conv ConvTranspose Cosh Erf GRU Gelu
GlobalAveragePool GridSample InstanceNormalization PRelu Resize Sinh Tan"""


@dataclass(eq=False)
class Value:
    """A tensor of the graph. If its `dims` are known, its shape is (batch, *dims)."""

    name: str
    dtype: np.dtype[Any]
    dims: Dims | None = None
    node: Node | None = None  # that computes it
    array: NDArray[Any] | None = None  # if it is a constant

    def source(self, op: str) -> Value | None:
        """Return the first input of the node that computes it, if that applies this operator."""
        return self.node.inputs[0] if self.node and self.node.op == op else None

    @property
    def unexpanded(self) -> Value:
        """This value before it was broadcast, which is cheaper to read where that will do."""
        source = self.source("Expand")
        return source.unexpanded if source else self


class Node(NamedTuple):
    op: str
    inputs: list[Value | None]
    outputs: list[Value]
    attributes: dict[str, Any]


class Nodes:
    """Makes nodes, and names their values after the `scope`. Numbers become its `dtype`."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.scope, self.dtype = "", dtype
        self._made: dict[Any, Any] = {}  # so that equal nodes and constants are made once

    def op(self, op: str, *inputs: Any, **attributes: Any) -> Value:
        """Apply one of ONNX's operators, and return its first output.

        An input is a Value, what `value` takes, or None for one that is left out.
        """
        return self.op_with_outputs(1, op, *inputs, **attributes)[0]

    def op_with_outputs(self, count: int, op: str, *inputs: Any, **attributes: Any) -> list[Value]:
        """Apply an operator, and return so many of its outputs."""
        values = [None if x is None else self.value(x) for x in inputs]
        while values[-1] is None:  # ONNX Runtime crashes on some that are named ""
            values.pop()
        typical = values[op == "Where"]
        assert typical is not None
        dtype = attributes["to"] if op == "Cast" else np.dtype(_RESULTS.get(op, typical.dtype))
        if dtype == np.float64 and op in _ONLY_FLOAT32.split():
            narrow = [self.cast(x, "float32") if x and x.dtype == dtype else x for x in values]
            outputs = self.op_with_outputs(count, op, *narrow, **attributes)
            return [self.cast(y, dtype) for y in outputs]
        key = op, count, *values, repr(attributes), op.startswith("Random") and len(self._made)
        if key not in self._made:
            dtypes = [dtype, np.dtype("int64")] if op in ("MaxPool", "TopK") else [dtype] * count
            name = f"{self.scope}/{op}_{len(self._made)}"
            node = self._made[key] = Node(op, values, [], attributes)
            for k, own in enumerate(dtypes[:count]):
                node.outputs.append(Value(f"{name}:{k}" if k else name, own, node=node))
        return list(self._made[key].outputs)

    def value(self, x: Any) -> Value:
        """Make a constant of an array, a number or a list. Integers become int64."""
        if isinstance(x, Value):
            return x
        array = np.asarray(x, None if np.size(x) else np.int64)
        return self.constant(array, self.dtype if array.dtype.kind == "f" else array.dtype)

    def constant(self, x: Any, dtype: DTypeLike) -> Value:
        with np.errstate(over="ignore"):
            array = np.asarray(x).astype(dtype)
        if (key := (array.dtype, array.shape, array.tobytes())) not in self._made:
            name = f"{self.scope}/constant_{len(self._made)}"
            self._made[key] = Value(name, array.dtype, array=array)
        made: Value = self._made[key]
        return made

    def cast(self, x: Value, dtype: DTypeLike) -> Value:
        if x.dtype == dtype:
            return x
        source = x.source("Cast")
        if source and source.dtype.kind in "bi" and x.dtype.kind == "f":
            return self.cast(source, dtype)  # a truth or an index, which the model keeps as a float
        y = self.op("Cast", x, to=np.dtype(dtype))
        y.dims = x.dims
        return y


def needed_for(outputs: Iterable[Value]) -> list[Value]:
    """List the values that the outputs are computed from, each after those that it needs."""

    def inputs(value: Value) -> list[Value]:
        return list(filter(None, value.node.inputs)) if value.node else []

    return after_dependencies(outputs, inputs)
