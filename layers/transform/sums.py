"""Entry-wise combinations of any number of inputs."""

from __future__ import annotations

from distmat import copy
from distmat.maps import add_up
from layers.layer import Layer, Matrices


class Sum(Layer):
    """y = x₁ + x₂ + …, and every input's gradient is dy."""

    num_parents = None

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        add_up(inputs, *outputs)

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        for dx in input_grads:
            copy(output_grads[0], dx)
