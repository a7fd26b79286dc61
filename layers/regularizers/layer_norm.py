"""The layers that normalize within a sample."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from distmat import STAR, DistMatrix
from layers.initializers import ConstantInitializer
from layers.layer import Dims, Layer, Matrices
from layers.regularizers.layer_normalization import LayerNormalization
from layers.weights import WeightsProxy
from layers.whole_samples import checked_axis


class _Normalization(Layer):
    """Normalizes each of a sample's `num_groups` runs of entries by itself."""

    epsilon: float = 1e-5

    def _setup_groups(self, start_dim: int) -> Dims:
        (dims,) = self.input_dims
        self.norm = LayerNormalization(epsilon=self.epsilon)
        self.num_groups = math.prod(dims[:start_dim])
        self.affine: list[WeightsProxy | None] = [None, None]
        return dims

    def whole_axes(self) -> Sequence[int]:
        return range(len(self.input_dims[0])) if self.num_groups > 1 else ()

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        (x,), (y,) = inputs, outputs
        self.statistics = x.like((STAR, self.dist[1]), (2 * self.num_groups, x.width), np.float64)
        self.norm.forward(x, self.statistics, y, *map(_values, self.affine))

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        (x,), (dy,), (dx,) = inputs, output_grads, input_grads
        terms = [w.values.like() if w and w.wants_gradient else None for w in self.affine]
        self.norm.backward(x, dy, self.statistics, dx, _values(self.affine[0]), *terms)
        for weights, term in zip(self.affine, terms, strict=True):
            if weights is not None and term is not None:
                term.partial = self.dist[1]
                weights.add_gradient(term)


class LayerNorm(_Normalization):
    """Gives each sample mean 0 and variance 1 over dims[start_dim:], by `LayerNormalization`.

    As in LBANN it has no weights unless `scale` or `bias` is set. Model-parallel, each pass takes
    one collective over a grid column. A `start_dim` past 0 needs whole samples, and gets them.
    """

    scale: bool = False
    bias: bool = False
    start_dim: int = 0

    def setup_dims(self) -> Dims:
        return self._setup_groups(checked_axis("start_dim", self.start_dim, self.input_dims[0]))

    def setup_data(self) -> None:
        dims, ones = self.input_dims[0][self.start_dim :], ConstantInitializer(value=1)
        self.affine = [
            self.declare_weights("scale_weights", dims, initializer=ones) if self.scale else None,
            self.declare_weights("bias_weights", dims) if self.bias else None,
        ]


class InstanceNorm(_Normalization):
    """Gives each channel of each sample mean 0 and variance 1. It has no weights."""

    def setup_dims(self) -> Dims:
        return self._setup_groups(1)


def _values(weights: WeightsProxy | None) -> DistMatrix | None:
    return None if weights is None else weights.values
