"""Layers that pick or set entries at places which an input gives. The places get no gradient."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import dnnlib
from distmat import STAR
from distmat.layout.distribution import Pair
from dnnlib import fn
from dnnlib.core.placeholder import Array
from dnnlib.kernels.lookup import as_column, gather, scatter
from layers.dims import checked_axis, require_dims
from layers.indices import narrowed, refuse_strangers, refuse_strays
from layers.layer import Dims, Layer, Matrices
from layers.tensors import WholeSampleLayer
from operators.declared.arguments import Ints


class _Indexed(WholeSampleLayer):
    num_parents = 2

    axis: int | None = None

    def _with_extent(self, extent: int) -> Dims:
        """The values' dims, with this extent along the indexed axis."""
        values, indices = self.input_dims
        fits = math.prod(indices[1:]) == 1
        require_dims("its indices", indices, fits, "[count]")
        if self.axis is None and len(values) > 1:
            raise ValueError(f"it needs an axis, since its values have the dims {list(values)}")
        self.indexed = k = checked_axis("axis", self.axis or 0, values)
        return (*values[:k], extent, *values[k + 1 :])

    def _operands(self, source: Array, indices: Array, target: Array) -> tuple[Array, Array, Array]:
        """View the operands as lookups take them: axes before the indexed one are more samples."""
        count, axis = indices.shape[0], 1 + self.indexed
        outer, inner = math.prod(source.shape[1:axis]), math.prod(source.shape[axis + 1 :])
        repeated = dnnlib.empty((count, outer, indices.shape[1]), indices.dtype, "C")
        dnnlib.copy(indices.reshape(count, 1, indices.shape[1]), repeated)
        source, target = (x.reshape(count * outer, x.shape[axis], inner) for x in (source, target))
        return source, repeated.reshape(count * outer, indices.shape[1]), target


class Gather(_Indexed):
    """y[i] = x[indices[i]] along `axis`. A negative index is padding, and gives 0."""

    def setup_dims(self) -> Dims:
        return self._with_extent(self.input_dims[1][0])

    def index_inputs(self) -> dict[int, int]:
        return {1: self.input_dims[0][self.indexed]}

    def forward(self, x: Array, indices: Array, y: Array) -> None:
        refuse_strays(self, indices, x.shape[1 + self.indexed])
        gather(*self._operands(x, indices, y))

    def backward(self, x: Array, indices: Array, dy: Array, dx: Array, dindices: Array) -> None:
        scatter(*self._operands(dy, indices, dx))
        dnnlib.fill(dindices, 0)


class Scatter(_Indexed):
    """y[indices[i]] += x[i] along `axis`, in zeros of `dims`. A negative index is padding."""

    dims: Ints = ()

    def setup_dims(self) -> Dims:
        (values, indices), dims = self.input_dims, self.hinted("dims")
        if (
            self._with_extent(indices[0]) != values
            or len(dims) != len(values)
            or self._with_extent(dims[self.indexed]) != dims
        ):
            raise ValueError(
                f"it cannot scatter values of {list(values)} by {indices[0]} indices into "
                f"{list(dims)}; give one index per value along the axis, and keep the other dims"
            )
        return dims

    def index_inputs(self) -> dict[int, int]:
        return {1: self.output_dims[0][self.indexed]}

    def forward(self, x: Array, indices: Array, y: Array) -> None:
        refuse_strays(self, indices, y.shape[1 + self.indexed])
        scatter(*self._operands(x, indices, y))

    def backward(self, x: Array, indices: Array, dy: Array, dx: Array, dindices: Array) -> None:
        gather(*self._operands(dy, indices, dx))
        dnnlib.fill(dindices, 0)


class Crop(WholeSampleLayer):
    """A block of `dims`. The second input has its place along each axis, from 0 to 1.

    With r indices to spare along an axis, the block starts at min(⌊place·(r + 1)⌋, r).
    """

    num_parents = 2

    dims: Ints = ()

    def setup_dims(self) -> Dims:
        (whole, places), dims = self.input_dims, self.hinted("dims")
        if len(dims) != len(whole) or any(map(int.__gt__, dims, whole)):
            raise ValueError(f"its dims {list(dims)} must fit within its input's {list(whole)}")
        require_dims("its second input", places, places == (len(whole),), f"[{len(whole)}]")
        return dims

    def forward(self, x: Array, places: Array, y: Array) -> None:
        complaint = "a place is outside [0, 1]; clamp its second input"
        self.refuse(complaint, lambda p: ~((p >= 0) & (p <= 1)), places)
        (whole, _), (dims,) = self.input_dims, self.output_dims
        spare, steps = np.subtract(whole, dims), np.cumprod((1, *whole[:0:-1]))[::-1].copy()

        def start(place: Any, spare: Any, step: Any) -> Any:
            return fn.minimum(fn.to_int(place * (spare + 1)), spare) * step

        corner = dnnlib.empty((x.shape[0], 1), np.int64)
        dnnlib.reduce(start, places, spare, steps, out=corner)
        block = np.ravel_multi_index(tuple(np.indices(dims)), whole).ravel()
        self.indices = dnnlib.empty((x.shape[0], block.size), np.int64, "C")
        dnnlib.entrywise(np.add, corner, block, out=self.indices)
        gather(as_column(x), self.indices, as_column(y))

    def backward(self, x: Array, places: Array, dy: Array, dx: Array, dplaces: Array) -> None:
        scatter(as_column(dy), self.indices, as_column(dx))
        dnnlib.fill(dplaces, 0)


class OneHot(Layer):
    """yᵢ = 1 where i = x, else 0. A negative x is padding, and gives zeros."""

    differentiable = False

    size: int | None = None

    def setup_dims(self) -> Dims:
        require_dims("its input", self.input_dims[0], math.prod(self.input_dims[0]) == 1, "[1]")
        return self.hinted("size")

    def index_inputs(self) -> dict[int, int]:
        return {0: math.prod(self.output_dims[0])}

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        (x,), (y,) = inputs, outputs
        self._check(x.local, y.height)
        dnnlib.entrywise(np.equal, narrowed(x.local, self.dtype), y.global_rows, out=y.local)

    def input_dist(self, index: int) -> Pair:
        return STAR, self.dist[1]

    def _check(self, x: Array, count: int) -> None:
        refuse_strays(self, x, count)


class ClassLabels(OneHot):
    """What a model puts between integer labels and a layer that wants them one-hot.

    A label that is no class would count as a loss of 0, so it is refused.
    """

    _reader: str  # the label of the layer that it serves

    @classmethod
    def before(cls, layer: Layer, count: int) -> Layer:
        encoder = layer.stand_in(cls, "one_hot")
        encoder.parents, encoder.parent_outputs = layer.parents[1:], layer.parent_outputs[1:]
        vars(encoder).update(size=count, hint_layer=None, parallel_strategy={}, _reader=layer.label)
        return encoder

    @property
    def label(self) -> str:
        return self._reader

    def _check(self, x: Array, count: int) -> None:
        refuse_strangers(self, x, count)
