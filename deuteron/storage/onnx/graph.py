"""The ONNX graph that converters add to."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deuteron.storage.onnx.formulas import translate
from deuteron.storage.onnx.nodes import Nodes, Value
from dnnlib.expression import Function
from layers.layer import Dims
from layers.weights import Weights, WeightsProxy


class Graph(Nodes):
    """An ONNX graph in the making. A layer's inputs and outputs have the shape (batch, *dims).

    Wherever a method takes a Value, it also takes a number, an array, or what a layer's
    `declare_weights` has returned.
    """

    def __init__(self, dtype: np.dtype[Any], arrays: Mapping[Weights, NDArray[Any]]) -> None:
        super().__init__(dtype)
        self._weights = {w: Value(w.name, x.dtype, array=x) for w, x in arrays.items()}
        self.batch_size: Value  # an int64 vector of one entry

    def value(self, x: Any) -> Value:
        """Make a constant. Weights have the shape that their layer has declared."""
        if not isinstance(x, WeightsProxy):
            return super().value(x)
        stored, wanted, value = x.weights.shape, x.shape, self._weights[x.weights]
        if stored.transposed != wanted.transposed:  # another layer has shaped them
            matrix = stored.matrix[::-1] if stored.transposed else stored.matrix
            value = value if stored.dims == matrix else self.op("Reshape", value, matrix)
            value, found = self.op("Transpose", value), tuple(matrix[::-1])
        else:
            found = stored.dims
        value = value if found == wanted.dims else self.op("Reshape", value, wanted.dims)
        return self.cast(value, self.dtype)

    def map(self, function: Function, *operands: Any) -> Value:
        """Apply an entry-wise function that is written with `fn`. The operands broadcast."""
        return translate(self, function, list(map(self.value, operands)))

    def reshape(self, x: Value, dims: Sequence[int]) -> Value:
        """Give each sample these dims."""
        if x.dims == tuple(dims):
            return x
        return _having(self.op("Reshape", x, [-1, *dims]), dims)

    def flatten(self, x: Value) -> Value:
        """Make a vector of each sample. Its dims must be known, as those of a layer's input are."""
        assert x.dims is not None
        return self.reshape(x, [math.prod(x.dims)])

    def expand(self, x: Any, dims: Dims) -> Value:
        """Broadcast to the shape (batch, *dims)."""
        return _having(self.op("Expand", x, self.op("Concat", self.batch_size, dims, axis=0)), dims)

    def slice(self, x: Any, axis: int, start: int, stop: int) -> Value:
        """Take a range along an axis of the whole tensor, whose axis 0 counts samples."""
        return self.op("Slice", x, [start], [stop], [axis])

    def total(self, x: Value, dims: Dims, op: str = "ReduceSum") -> Value:
        """Reduce each sample, which has these dims, to one entry."""
        return self.op(op, self.reshape(x, [math.prod(dims)]), [1])


def _having(value: Value, dims: Sequence[int]) -> Value:
    value.dims = tuple(dims)
    return value
