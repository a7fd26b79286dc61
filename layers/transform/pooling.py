"""Layers that shrink or enlarge a sample's spatial axes."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

import dnnlib
from distmat import DistTensor, copy
from distmat.layout.layout import Blocks, Layout
from distmat.tensor.stencil import Stencil, Tile
from dnnlib.core.placeholder import Array
from dnnlib.kernels import pooling
from dnnlib.kernels.window import Window
from layers.dims import per_axis, require_dims, slid_over, spatial_extents
from layers.layer import Dims
from layers.tensors import TensorLayer, WholeSampleLayer
from operators.declared.arguments import Ints


class _Resampling(TensorLayer):
    num_dims: int | None = None
    has_vectors: bool = False

    def _per_axis(self, name: str, least: int = 1) -> Dims:
        """The list called `name` if `has_vectors`, else the one value `name`_i."""
        values, single = getattr(self, name), getattr(self, f"{name}_i")
        if not values or (single and not self.has_vectors):
            name, values = f"{name}_i", [single]
        return per_axis(name, values, len(self.input_dims[0]) - 1, least)


class Pooling(_Resampling):
    """The maximum or mean of each window, in 1 to 3 dimensions. See `dnnlib.kernels.pooling`.

    An extent s becomes ⌊(s + 2·pad − window) / stride⌋ + 1.
    """

    pool_mode: Literal["max", "average", "average_no_pad"]
    pool_dims: Ints = ()
    pool_pads: Ints = ()
    pool_strides: Ints = ()
    pool_dims_i: int = 0
    pool_pads_i: int = 0
    pool_strides_i: int = 0

    def setup_dims(self) -> Dims:
        extents = spatial_extents(self.input_dims[0], self.num_dims)
        size, stride = self._per_axis("pool_dims"), self._per_axis("pool_strides")
        pads = self._per_axis("pool_pads", least=0)
        if any(map(int.__ge__, pads, size)):
            raise ValueError(f"its padding {list(pads)} must be below its window {list(size)}")
        self.window = Window(size, stride, (1,) * len(size), pads, pads)
        return (self.input_dims[0][0], *slid_over(self.window, extents))

    def forward(self, x: DistTensor, y: DistTensor) -> None:
        def apply(x: Array, y: Array, tile: Tile) -> Array:
            return pooling.forward(x, y, tile.window, self.pool_mode)

        self.stencil = Stencil(x, y, self.window, is_linear=False)
        self.chosen = self.stencil.forward(apply, x, self.stencil.fetch(x), y)

    def backward(self, x: DistTensor, dy: DistTensor, dx: DistTensor) -> None:
        def apply(dy: Array, dx: Array, tile: Tile) -> None:
            pooling.backward(dy, self.chosen[tile.number], dx, tile.window, self.pool_mode)

        self.stencil.backward(apply, dy, dx)


class Unpooling(WholeSampleLayer):
    """A layer that puts each entry where its `hint_layer`, a max Pooling, found the maximum."""

    num_parents = 2  # a pass adds the pooling's input

    num_dims: int | None = None

    def why_dims_wait(self) -> str | None:
        is_linked = len(self.parents) == 1 and isinstance(self.hint_layer, Pooling)
        return None if is_linked else f"the {self.label} needs a parent and a Pooling"

    def setup_dims(self) -> Dims:
        pool = self.hint_layer
        assert isinstance(pool, Pooling)
        found, pooled, self.window = self.input_dims[0], pool.output_dims[0], pool.window
        require_dims("its input", found, found == pooled, f"{list(pooled)} of its hint_layer")
        return pool.input_dims[0]

    def forward(self, x: Array, original: Array, y: Array) -> None:
        maxima = dnnlib.empty(x.shape, x.dtype, "C")
        self.chosen = pooling.choose_maxima(original, maxima, self.window)
        pooling.spread_to_chosen(x, self.chosen, y, self.window)

    def backward(self, x: Array, original: Array, dy: Array, dx: Array, doriginal: Array) -> None:
        pooling.take_chosen(dy, self.chosen, dx, self.window)
        dnnlib.fill(doriginal, 0)


class Upsample(_Resampling):
    """A layer that repeats each entry `scale_factors` times along each spatial axis."""

    upsample_mode: Literal["nearest"] = "nearest"
    scale_factors: Ints = ()
    scale_factors_i: int = 0

    def setup_dims(self) -> Dims:
        extents = spatial_extents(self.input_dims[0], self.num_dims)
        self.factors = self._per_axis("scale_factors")
        return (self.input_dims[0][0], *map(int.__mul__, extents, self.factors))

    def forward(self, x: DistTensor, y: DistTensor) -> None:
        enlarged = y.like(self._enlarged(x.layout))
        dnnlib.copy(*self._repeats(x.local, enlarged.local))
        copy(enlarged, y)

    def backward(self, x: DistTensor, dy: DistTensor, dx: DistTensor) -> None:
        total, repeats = self._repeats(dx.local, dy.read_proxy(self._enlarged(x.layout)).local)
        dnnlib.reduce(lambda dy: dy, repeats, out=total)

    def _enlarged(self, layout: Layout) -> Layout:
        """Return the layout in which each rank keeps its own entries' repeats, in uneven blocks."""
        splits = {
            axis: replace(split, bounds=tuple(factor * bound for bound in split.bounds))
            for axis, factor in enumerate(self.factors, 2)
            if isinstance(split := layout.axes[axis], Blocks)
        }
        return layout.with_axes(splits)

    def _repeats(self, x: Array, y: Array) -> tuple[Array, Array]:
        """View each spatial axis as two: which entry, and which repeat of it."""
        axes = list(zip(x.shape[2:], self.factors, strict=True))
        once, repeated = [k for n, _ in axes for k in (n, 1)], [k for axis in axes for k in axis]
        return x.reshape(*x.shape[:2], *once), y.reshape(*x.shape[:2], *repeated)
