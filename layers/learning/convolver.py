"""A convolution between two distributed tensors, and its two adjoints.

Space is the business of a `Stencil`. Where channels are split, the larger tensor stays put::

    y does:  all-gather x's channels, and apply this rank's filters     w[own, :]
    x does:  apply all filters to this rank's channels, reduce-scatter  w[:, own]

A convolution in groups needs neither if each rank has whole groups, and else takes the first.
The gradient for the data takes the adjoint steps: each all-gather becomes a reduce-scatter.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import dnnlib
from distmat import DistTensor, copy
from distmat.layout.layout import as_slices
from distmat.tensor.stencil import Stencil, Tile
from dnnlib.core.placeholder import Array
from dnnlib.kernels import convolution
from dnnlib.kernels.window import Window
from layers.tensors import block_of, writing_block


def variant(parts: int, groups: int, x: Sequence[int], y: Sequence[int]) -> str:
    """Choose which of two tensors of these shapes stays put, if channels are in that many parts."""
    if parts > 1 and groups == 1 and math.prod(x) > math.prod(y):
        return "stationary x"
    return "stationary y" if groups % parts else "local"


class Source(NamedTuple):
    """An x as the local convolutions read it."""

    tensor: DistTensor
    edges: Callable[[], list[Array]]


class Convolver:
    """A convolution between tensors like `x` and `y`. The filters `w` are whole on every rank."""

    def __init__(self, x: DistTensor, y: DistTensor, window: Window, groups: int) -> None:
        choice = variant(x.comm_over([1]).size, groups, x.shape, y.shape)
        self._x_stays, self._gathers_x = choice == "stationary x", choice == "stationary y"
        self._x = x.whole_along(1) if self._gathers_x else x.layout
        self._y = y.whole_along(1) if self._x_stays else y.layout
        self._stencil = Stencil(x.like(self._x), y.like(self._y), window, is_linear=True)
        own_filters, own_channels = as_slices((y.owned[1], x.owned[1]))
        self._own = (slice(None), own_channels) if self._x_stays else (own_filters,)
        self._runs = _runs(x.shape[1], y, groups) if self._gathers_x else [(slice(None),) * 2]

    def read_x(self, x: DistTensor) -> Source:
        """Bring x into the form that the local convolutions read, and start its halo exchanges."""
        x = x.read_proxy(self._x)
        return Source(x, self._stencil.fetch(x))

    def read_y(self, y: DistTensor) -> DistTensor:
        return y.read_proxy(self._y)

    def forward(self, x: Source, w: Array, bias: Array | None, y: DistTensor) -> None:
        def apply(x: Array, y: Array, tile: Tile) -> None:
            for channels, filters in self._runs:
                offsets = own_bias[filters] if own_bias is not None and not tile.number else None
                convolution.forward(x[:, channels], w[filters], offsets, y[:, filters], tile.window)

        sums, w = y.like(self._y) if self._x_stays else y, block_of(w, self._own)
        fuses = bias is not None and self._stencil.covers_y and not self._x_stays
        own_bias = block_of(bias, self._own) if fuses else None
        self._stencil.forward(apply, *x, sums)
        if self._x_stays:
            copy(sums.with_local(sums.local, y.whole_along(1, partial=True)), y)
        if bias is not None and not fuses:
            add_bias(bias, y)

    def backward_data(self, dy: DistTensor, w: Array, dx: DistTensor) -> None:
        """Write the gradient for x, from a `dy` that `read_y` has given."""

        def apply(dy: Array, dx: Array, tile: Tile) -> None:
            if sum(dx[:, channels].size for channels, _ in self._runs) < dx.size:
                dnnlib.fill(dx, 0)
            for channels, filters in self._runs:
                convolution.backward_data(dy[:, filters], w[filters], dx[:, channels], tile.window)

        sums, w = dx.like(self._x) if self._gathers_x else dx, block_of(w, self._own)
        self._stencil.backward(apply, dy, sums)
        if self._gathers_x:
            copy(sums.with_local(sums.local, dx.whole_along(1, partial=True)), dx)

    def backward_filter(self, x: Source, dy: DistTensor, dw: Array) -> None:
        """This rank's term of the gradient."""
        with writing_block(dw, self._own) as total:
            tiles = list(self._stencil.tiles(*x))
            if not tiles:
                dnnlib.fill(total, 0)
            for count, (inputs, tile) in enumerate(tiles):
                term = dnnlib.empty(total.shape, total.dtype, "C") if count else total
                signal = dy.local[tile.outputs]
                for channels, filters in self._runs:
                    convolution.backward_filter(
                        inputs[:, channels], signal[:, filters], term[filters], tile.window
                    )
                if count:
                    dnnlib.entrywise(lambda a, b: a + b, total, term, out=total)


def add_bias(bias: Array, y: DistTensor) -> None:
    own = bias[as_slices(y.owned[1:2])]
    dnnlib.entrywise(
        lambda y, b: y + b, y.local, own.reshape(own.size, *(1,) * (y.ndim - 2)), out=y.local
    )


def _runs(num_channels: int, y: DistTensor, groups: int) -> list[tuple[slice, slice]]:
    """This rank's filters as the end of a group, whole groups, and the start of one.

    Each run is a convolution by itself, of these channels of x into these of the rank's y.
    """
    own, size, width = y.owned[1], y.shape[1] // groups, num_channels // groups
    first = min(-(-own.start // size) * size, own.stop)
    last = max(own.stop // size * size, own.start)
    return [
        (
            slice(start // size * width, -(-stop // size) * width),
            slice(start - own.start, stop - own.start),
        )
        for start, stop in itertools.pairwise(sorted({own.start, first, last, own.stop}))
    ]
