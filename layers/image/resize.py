"""Resizing an image."""

from __future__ import annotations

import numpy as np

import dnnlib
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


@dnnlib.kernel(writes="y")
def _resize(x: Array, y: Array) -> None:
    for size in y.shape[:-3:-1]:  # each turn resizes the last axis, and swaps it with the other
        last = x.shape[-1] - 1
        places = ((np.arange(size, like=x) + 0.5) * (last + 1) / size - 0.5).clip(0, last)
        low = places.astype(np.int64)
        beyond = places - low
        x = (x[..., low] * (1 - beyond) + x[..., (low + 1).clip(0, last)] * beyond).swapaxes(-1, -2)
    y[...] = x
