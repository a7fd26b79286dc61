"""Layers that resize and augment images. As in LBANN, they pass no gradient back."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import numpy as np

import dnnlib
from dnnlib import fn
from dnnlib.core.placeholder import Array
from layers.dims import require_dims
from layers.layer import Dims
from layers.tensors import WholeSampleLayer


class BilinearResize(WholeSampleLayer):
    """The last two dims become `height` and `width`. Pixels lie at half-integers."""

    differentiable = False

    height: int
    width: int

    def setup_dims(self) -> Dims:
        (dims,) = self.input_dims
        require_dims("its input", dims, len(dims) > 1, "[..., height, width]")
        return (*dims[:-2], self.height, self.width)

    def forward(self, x: Array, y: Array) -> None:
        _resize(x, y)


class _Augmentation(WholeSampleLayer):
    """A layer that alters a [channels, height, width] image, by amounts that more parents give."""

    differentiable = False

    _amounts: ClassVar[dict[str, int]]  # the further parents, and their sizes

    def setup_dims(self) -> Dims:
        image, *others = self.input_dims
        require_dims("its image", image, len(image) == 3, "[channels, height, width]")
        for (name, size), dims in zip(self._amounts.items(), others, strict=True):
            require_dims(f"its {name}", dims, dims == (size,), f"[{size}]")
        return image


class Rotation(_Augmentation):
    """A layer that turns the image by an angle in degrees about (⌊height / 2⌋, ⌊width / 2⌋).

    Each output pixel is interpolated from the four around its source, and is 0 unless all exist.
    """

    num_parents = 2
    _amounts: ClassVar = {"angle": 1}

    def forward(self, x: Array, degrees: Array, y: Array) -> None:
        dnnlib.fill(none := dnnlib.empty((x.shape[0], 2), x.dtype), 0)
        _warp(x, degrees, none, none, y)


class CompositeImageTransformation(_Augmentation):
    """A Rotation whose source places are then sheared and shifted, each by (columns, rows)."""

    num_parents = 4
    _amounts: ClassVar = {"angle": 1, "shear": 2, "shift": 2}

    def forward(self, x: Array, degrees: Array, shear: Array, shift: Array, y: Array) -> None:
        _warp(x, degrees, shear, shift, y)


class Cutout(_Augmentation):
    """A layer that zeroes a square around a random pixel. The second input gives its side.

    As in LBANN, the square is pushed in at the top and left, and spares the last row and column.
    """

    num_parents = 2
    _amounts: ClassVar = {"side": 1}

    def forward(self, x: Array, side: Array, y: Array) -> None:
        height, width = x.shape[2:]

        def cut(x: Any, side: Any, row: Any, col: Any, *key: Any) -> Any:
            inside: Any = True
            for axis, (index, extent) in enumerate(((row, height), (col, width))):
                centre = fn.floor(fn.uniform(*key, axis) * extent)
                start = fn.maximum(fn.trunc(centre - side / 2), 0)
                stop = fn.minimum(fn.trunc(start + side), extent - 1)
                inside &= (index >= start) & (index < stop)
            return fn.where(fn.isnan(side), side, fn.where(inside, 0.0, x))

        places = np.arange(height)[:, None], np.arange(width)
        dnnlib.entrywise(cut, x, side[..., None, None], *places, *self.random_key, out=y)


@dnnlib.kernel(writes="y")
def _resize(x: Array, y: Array) -> None:
    for size in y.shape[:-3:-1]:  # each turn resizes the last axis, and swaps it with the other
        last = x.shape[-1] - 1
        places = ((np.arange(size, like=x) + 0.5) * (last + 1) / size - 0.5).clip(0, last)
        low = places.astype(np.int64)
        beyond = places - low
        x = (x[..., low] * (1 - beyond) + x[..., (low + 1).clip(0, last)] * beyond).swapaxes(-1, -2)
    y[...] = x


@dnnlib.kernel(writes="y")
def _warp(x: Array, degrees: Array, shear: Array, shift: Array, y: Array) -> None:
    height, width = x.shape[2:]
    angle = degrees[:, :, None].astype(np.float64) * (math.pi / 180)
    down = np.arange(height, like=x)[:, None] - height // 2
    across = np.arange(width, like=x) - width // 2
    with np.errstate(all="ignore"):
        col = down * np.sin(angle) + across * np.cos(angle) + width // 2
        row = down * np.cos(angle) - across * np.sin(angle) + height // 2
        col, row = (
            col + shear[:, :1, None] * row + shift[:, :1, None],
            row + shear[:, 1:, None] * col + shift[:, 1:, None],
        )
    y[...] = np.where(np.isnan(row) | np.isnan(col), np.nan, 0)[:, None]
    sample, i, j = np.nonzero((row >= 0) & (row < height - 1) & (col >= 0) & (col < width - 1))
    row, col = row[sample, i, j], col[sample, i, j]
    top, left = row.astype(np.int64), col.astype(np.int64)
    y[sample, :, i, j] = sum(
        ((1 - abs(row - r)) * (1 - abs(col - c)))[:, None] * x[sample, :, r, c]
        for r in (top, top + 1)
        for c in (left, left + 1)
    )
