"""Layers whose output comes from weights alone, and is the same for every sample."""

from __future__ import annotations

import dnnlib
from distmat import entrywise_map, partial_sums
from dnnlib import fn
from layers.layer import Dims, Layer, Matrices
from operators.declared.arguments import Ints


class WeightsLayer(Layer):
    """y = w. The gradient is the sum of dy over the samples."""

    num_parents = 0

    dims: Ints = ()

    def setup_dims(self) -> Dims:
        return self.hinted("dims")

    def setup_data(self) -> None:
        self.source = self.declare_weights("weights", self.output_dims[0])

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        entrywise_map(lambda w: w, self.source.values, out=outputs)

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        self.source.add_gradient(partial_sums(lambda dy: dy, *output_grads, axis=1))


class RowwiseWeightsNorms(Layer):
    """yᵢ = √(Σⱼ Wᵢⱼ²), for weights that an earlier layer has shaped. Pass that as `hint_layer`."""

    num_parents = 0

    def why_dims_wait(self) -> str:
        return f"the {self.label} takes its dims from its weights"

    def setup_dims(self) -> Dims:
        if len(self.weights) != 1 or not self.weights[0].is_declared:
            raise ValueError("it needs one weights object, and a hint_layer that uses them too")
        return self.weights[0].shape.rows

    def setup_data(self) -> None:
        shape = self.weights[0].shape
        self.matrix = self.declare_weights("weights", shape.rows, shape.cols)

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        self.squares = partial_sums(lambda w: w * w, self.matrix.values, axis=1)
        entrywise_map(fn.sqrt, self.squares, out=outputs)

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        dy = partial_sums(lambda dy: dy, *output_grads, axis=1)
        with self.matrix.gradient_term() as dw:
            dnnlib.entrywise(
                lambda w, dy, squares: fn.where(squares > 0, dy * w / fn.sqrt(squares), 0.0),
                *(self.matrix.values.local, dy.local, self.squares.local),
                out=dw,
            )
