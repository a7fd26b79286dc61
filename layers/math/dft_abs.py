"""The magnitude of the discrete Fourier transform."""

from __future__ import annotations

import numpy as np

import dnnlib
from dnnlib.core.placeholder import Array
from layers.tensors import WholeSampleLayer


class DFTAbs(WholeSampleLayer):
    """y = |F·x| for each channel, unnormalized. A sample with one axis counts as one channel.

    F is symmetric, so dx = Re F·(dy·conj(F·x) / y), with 0 where y is 0.
    """

    def forward(self, x: Array, y: Array) -> None:
        _magnitude(x, y)

    def backward(self, x: Array, dy: Array, dx: Array) -> None:
        _gradient(x, dy, dx)


def _transform(x: Array) -> Array:
    return np.fft.fftn(x, axes=tuple(range(min(2, x.ndim - 1), x.ndim)))


@dnnlib.kernel(writes="y")
def _magnitude(x: Array, y: Array) -> None:
    y[...] = abs(_transform(x))


@dnnlib.kernel(writes="dx")
def _gradient(x: Array, dy: Array, dx: Array) -> None:
    spectrum = _transform(x)
    dx[...] = _transform(dy * spectrum.conj() / np.where(spectrum == 0, 1, abs(spectrum))).real
