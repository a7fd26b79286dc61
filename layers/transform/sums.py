"""Entry-wise combinations of any number of inputs."""

from __future__ import annotations

import operator

from distmat import copy, entrywise_map
from distmat.maps import add_up, combine
from layers.layer import Dims, Layer, Matrices
from operators.declared.arguments import Floats


class Sum(Layer):
    """y = x₁ + x₂ + …, and every input's gradient is dy."""

    can_split_samples = True

    num_parents = None

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        add_up(inputs, *outputs)

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        for dx in input_grads:
            copy(output_grads[0], dx)


class WeightedSum(Layer):
    """y = c₁·x₁ + c₂·x₂ + …, with one of the `scaling_factors` for each parent."""

    can_split_samples = True

    num_parents = None

    scaling_factors: Floats

    def setup_dims(self) -> Dims:
        if len(self.scaling_factors) != len(self.parents):
            raise ValueError(
                f"it has {len(self.scaling_factors)} scaling_factors for {len(self.parents)} "
                "parents; give one for each"
            )
        return self.common_input_dims()

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        terms = [x.like() for x in inputs]
        for x, factor, term in zip(inputs, self.scaling_factors, terms, strict=True):
            entrywise_map(operator.mul, factor, x, out=term)
        add_up(terms, *outputs)

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        for factor, dx in zip(self.scaling_factors, input_grads, strict=True):
            entrywise_map(operator.mul, factor, *output_grads, out=dx)


class Hadamard(Layer):
    """y = x₁·x₂·…, entry by entry. An input's gradient is dy times all the others."""

    can_split_samples = True

    num_parents = None

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        combine(operator.mul, inputs, *outputs)

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        for k, dx in enumerate(input_grads):
            combine(operator.mul, [*output_grads, *inputs[:k], *inputs[k + 1 :]], dx)
