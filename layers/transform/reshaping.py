"""Layers that give a sample's entries another shape or order."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

import dnnlib
from distmat import STAR, DistMatrix, copy
from distmat.layout.distribution import Pair
from dnnlib.core.placeholder import Array
from dnnlib.kernels.ufuncs import add_rows, take_rows
from layers.activations.identity import Identity
from layers.layer import Dims, Layer, Matrices
from layers.tensors import WholeSampleLayer, samples
from operators.declared.arguments import Ints


class Reshape(Identity):
    """The same entries with other `dims`. The first that is 0 or negative is inferred."""

    can_split_samples = False

    dims: Ints = ()

    def setup_dims(self) -> Dims:
        dims, size = list(self.hinted("dims")), math.prod(self.input_dims[0])
        if unknown := [axis for axis, n in enumerate(dims) if n <= 0]:
            dims[unknown[0]] = size // math.prod(n for n in dims if n > 0)
        if math.prod(dims) != size or len(unknown) > 1:
            raise ValueError(
                f"its input of the dims {list(self.input_dims[0])} has {size} entries, which the "
                f"dims {list(self.hinted('dims'))} do not hold exactly"
            )
        return tuple(dims)


class TensorPermute(WholeSampleLayer):
    """A layer whose output's axis k is axis `axes[k]` of the input, as in `numpy.transpose`."""

    axes: Ints

    def setup_dims(self) -> Dims:
        (dims,) = self.input_dims
        if sorted(self.axes) != list(range(len(dims))):
            raise ValueError(
                f"axes must name each axis of the dims {list(dims)} once, from 0, unlike "
                f"{list(self.axes)}"
            )
        return tuple(dims[axis] for axis in self.axes)

    def forward(self, x: Array, y: Array) -> None:
        dnnlib.copy(self._permuted(x), y)

    def backward(self, x: Array, dy: Array, dx: Array) -> None:
        dnnlib.copy(dy, self._permuted(dx))

    def _permuted(self, x: Array) -> Array:
        return x.transpose(0, *(1 + axis for axis in self.axes))


class Tessellate(Layer):
    """Tiles the input: y[i] = x[i mod the input's dims]. This is how LBANN broadcasts.

    Every rank needs all of x for its samples. The gradient is partial over the ranks that divide y.
    """

    dims: Ints = ()

    def setup_dims(self) -> Dims:
        (tile,), dims = self.input_dims, self.hinted("dims")
        if len(dims) != len(tile):
            raise ValueError(
                f"its dims {list(dims)} must be as many as its input's {list(tile)}; use a Reshape"
            )
        return dims

    def input_dist(self, index: int) -> Pair:
        return STAR, self.dist[1]

    def fp_compute(self, inputs: Matrices, outputs: Matrices) -> None:
        (x,), (y,) = inputs, outputs
        if self._is_broadcast(y):
            dnnlib.copy(*self._tiles(x, y))
        else:
            take_rows(x.local, self._source_rows(y), y.local)

    def bp_compute(self, inputs: Matrices, output_grads: Matrices, input_grads: Matrices) -> None:
        (dy,), term = output_grads, input_grads[0].like()
        if self._is_broadcast(dy):
            total, tiles = self._tiles(term, dy)
            dnnlib.reduce(lambda dy: dy, tiles, out=total)
        else:
            dnnlib.fill(term.local, 0)
            add_rows(dy.local, self._source_rows(dy), term.local)
        term.partial = self.dist[0]
        copy(term, *input_grads)

    def _axes(self) -> list[tuple[int, int]]:
        return list(zip(self.output_dims[0], self.input_dims[0], strict=True))

    def _is_broadcast(self, y: DistMatrix) -> bool:
        return y.col_stride == 1 and all(n % tile == 0 for n, tile in self._axes())

    def _tiles(self, x: DistMatrix, y: DistMatrix) -> Sequence[Array]:
        """View each axis as two: which tile, and where in it."""
        one = [k for _, tile in self._axes() for k in (1, tile)]
        many = [k for n, tile in self._axes() for k in (n // tile, tile)]
        return samples(x, tuple(one)), samples(y, tuple(many))

    def _source_rows(self, y: DistMatrix) -> Array:
        places = np.unravel_index(y.global_rows[:, 0], self.output_dims[0])
        return np.ravel_multi_index(places, self.input_dims[0], mode="wrap")
