"""The layers that normalize within a sample."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from distmat import DistTensor
from distmat.layout.layout import as_slices
from dnnlib.core.placeholder import Array
from layers.dims import checked_axis
from layers.initializers import ConstantInitializer
from layers.layer import Dims, Layer, Matrices
from layers.regularizers.layer_normalization import LayerNormalization
from layers.tensors import as_tensors, block_of, writing_block
from layers.weights import WeightsProxy


def declare_affine(layer: Layer, dims: Dims, scale: bool, bias: bool) -> list[WeightsProxy | None]:
    """Declare a norm's scale, of ones at first, and its bias, or None for one that it lacks."""
    ones = ConstantInitializer(value=1)
    return [
        layer.declare_weights("scale_weights", dims, initializer=ones) if scale else None,
        layer.declare_weights("bias_weights", dims) if bias else None,
    ]


class _Normalization(Layer):
    """A layer that normalizes each of a sample's `num_groups` runs of entries by itself."""

    can_split_samples = True

    epsilon: float = 1e-5

    def _setup_groups(self, start_dim: int, centered: bool = True) -> Dims:
        (dims,) = self.input_dims
        self.norm = LayerNormalization(epsilon=self.epsilon, centered=centered)
        self.first_axis, self.num_groups = start_dim, math.prod(dims[:start_dim])
        self.affine: list[WeightsProxy | None] = [None, None]
        return dims

    def _declare_affine(self, scale: bool, bias: bool) -> None:
        self.affine = declare_affine(self, self.input_dims[0][self.first_axis :], scale, bias)

    def whole_axes(self) -> Sequence[int]:
        return range(len(self.input_dims[0])) if self.num_groups > 1 else ()

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        x, y = as_tensors(self, *inputs, *outputs)
        self.statistics = self.norm.new_statistics(x, self.first_axis if self._is_shaped() else 0)
        self.norm.forward(x, self.statistics, y, *(self._values(w, x) for w in self.affine))

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        x, dy, dx = as_tensors(self, *inputs, *output_grads, *input_grads)
        with contextlib.ExitStack() as stack:
            terms = [
                stack.enter_context(self._term(w, x)) if w and w.wants_gradient else None
                for w in self.affine
            ]
            self.norm.backward(x, dy, self.statistics, dx, self._values(self.affine[0], x), *terms)

    def _is_shaped(self) -> bool:
        return bool(self.mesh or self.whole_axes())

    def _values(self, weights: WeightsProxy | None, x: DistTensor) -> DistTensor | None:
        if weights is None:
            return None
        return self._per_entry(block_of(*self._placed(weights.values.local, x)), x)

    @contextlib.contextmanager
    def _term(self, weights: WeightsProxy, x: DistTensor) -> Iterator[DistTensor]:
        with weights.gradient_term() as term, writing_block(*self._placed(term, x)) as block:
            yield self._per_entry(block, x)

    def _placed(self, column: Array, x: DistTensor) -> tuple[Array, tuple[slice, ...]]:
        """The local weights in a group's shape, and where x's block lies in them."""
        if not self._is_shaped():
            return column[:, 0], ()
        first = 1 + self.first_axis
        return column.reshape(x.shape[first:]), as_slices(x.owned[first:])

    def _per_entry(self, block: Array, x: DistTensor) -> DistTensor:
        layout = replace(x.layout, axes=x.layout.axes[-block.ndim :])
        return x.with_local(block, layout, x.shape[-block.ndim :])


class LayerNorm(_Normalization):
    """A layer that gives each sample mean 0 and variance 1 over dims[start_dim:].

    As in LBANN it has no weights unless `scale` or `bias` is set. Model-parallel, each pass takes
    one collective over a grid column. A `start_dim` past 0 needs whole samples, and gets them.
    """

    scale: bool = False
    bias: bool = False
    start_dim: int = 0

    def setup_dims(self) -> Dims:
        return self._setup_groups(checked_axis("start_dim", self.start_dim, self.input_dims[0]))

    def setup_data(self) -> None:
        self._declare_affine(self.scale, self.bias)


class RMSNorm(_Normalization):
    """y = scale·x / √(mean(x²) + ε) over dims[start_dim:], which is by default the last axis.

    It is a `LayerNorm` that subtracts no mean (Zhang and Sennrich, 2019), in the same layouts.
    """

    epsilon: float = 1e-6
    scale: bool = True
    start_dim: int = -1

    def setup_dims(self) -> Dims:
        start_dim = checked_axis("start_dim", self.start_dim, self.input_dims[0])
        return self._setup_groups(start_dim, centered=False)

    def setup_data(self) -> None:
        self._declare_affine(self.scale, bias=False)


class InstanceNorm(_Normalization):
    """A layer that gives each channel of each sample mean 0 and variance 1. It has no weights."""

    def setup_dims(self) -> Dims:
        return self._setup_groups(1)
