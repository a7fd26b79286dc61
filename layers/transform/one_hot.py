"""Class numbers as one-hot vectors."""

from __future__ import annotations

import math

from distmat import entrywise_map
from dnnlib import fn
from layers.layer import Dims, Layer, Matrices
from layers.whole_samples import require_dims


class OneHot(Layer):
    """yᵢ = 1 where i = ⌊x⌋, else 0. An index out of range gives zeros."""

    differentiable = False

    size: int | None = None

    def setup_dims(self) -> Dims:
        require_dims("its input", self.input_dims[0], math.prod(self.input_dims[0]) == 1, "[1]")
        return self.hinted("size")

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        entrywise_map(lambda x, i: fn.floor(x) == i, *inputs, outputs[0].global_rows, out=outputs)
