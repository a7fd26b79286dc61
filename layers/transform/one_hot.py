"""Class numbers as one-hot vectors."""

from __future__ import annotations

import math
from typing import Any

from distmat import entrywise_map
from distmat.checks import require_none
from dnnlib import fn
from layers.dims import require_dims
from layers.layer import Dims, Layer, Matrices


class OneHot(Layer):
    """yᵢ = 1 where i = ⌊x⌋, else 0. An index out of range gives zeros."""

    differentiable = False

    size: int | None = None

    def setup_dims(self) -> Dims:
        require_dims("its input", self.input_dims[0], math.prod(self.input_dims[0]) == 1, "[1]")
        return self.hinted("size")

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        entrywise_map(lambda x, i: fn.floor(x) == i, *inputs, outputs[0].global_rows, out=outputs)


class ClassLabels(OneHot):
    """What a model puts between integer labels and a layer that wants them one-hot.

    A label that is no class would count as a loss of 0, so it is refused, in one all-reduce.
    """

    _reader: str  # the label of the layer that it serves

    @classmethod
    def before(cls, layer: Layer, count: int) -> Layer:
        encoder = layer._stand_in(cls, "one_hot")
        encoder.parents, encoder.parent_outputs = layer.parents[1:], layer.parent_outputs[1:]
        vars(encoder).update(size=count, hint_layer=None, parallel_strategy={}, _reader=layer.label)
        return encoder

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        def is_no_class(x: Any) -> Any:
            return ~((x == fn.floor(x)) & (x >= 0) & (x < count))

        count = self.output_dims[0][0]
        complaint = (
            f"{self._reader} gets {count} scores, so each label must be a whole number "
            f"from 0 to {count - 1}, and one of this mini-batch is not. Number the classes from "
            "0, pass them as text, or give the model more outputs"
        )
        require_none(self.grid.comm, [(complaint, is_no_class, inputs[0].local)])
        super().fp_compute(inputs, outputs)
