"""The window that a convolution or a pooling slides over the spatial axes of a tensor."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dnnlib.core.memory import empty
from dnnlib.core.placeholder import Array
from dnnlib.kernels.maps import copy


@dataclass(frozen=True)
class Window:
    """The size, stride, dilation and padding of a sliding window, for each spatial axis.

    Tap t of output o reads the input at o·stride + t·dilation − before, and what lies outside the
    input is padding. Tensors are (samples, channels, *spatial axes).
    """

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]

    @property
    def reach(self) -> tuple[int, ...]:
        """The entries that the window spans, from its first tap to its last, along each axis."""
        return tuple(d * (k - 1) + 1 for k, d in zip(self.size, self.dilation, strict=True))

    def output_extents(self, extents: Sequence[int]) -> tuple[int, ...]:
        axes = zip(extents, self.before, self.after, self.reach, self.stride, strict=True)
        return tuple((n + low + high - reach) // step + 1 for n, low, high, reach, step in axes)

    def from_row(self, row: int) -> Window:
        """Return the window for the part of the output that starts at this first spatial index."""
        return replace(self, before=(self.before[0] - row * self.stride[0], *self.before[1:]))

    def taps(
        self, x: Array, y: Array
    ) -> Iterator[tuple[int, tuple[slice, ...], tuple[slice, ...]]]:
        """Each tap's number in C order, and the slices of x and y that it pairs off.

        Taps that see only padding are left out.
        """
        axes = [
            [self._tap(axis, t, x.shape[2 + axis], y.shape[2 + axis]) for t in range(size)]
            for axis, size in enumerate(self.size)
        ]
        whole = (slice(None),) * 2
        for number, pairs in enumerate(itertools.product(*axes)):
            inputs, outputs = zip(*pairs, strict=True)
            if all(part.start < part.stop for part in outputs):
                yield number, whole + inputs, whole + outputs

    def _tap(self, axis: int, tap: int, inputs: int, outputs: int) -> tuple[slice, slice]:
        step, shift = self.stride[axis], tap * self.dilation[axis] - self.before[axis]
        first, stop = max(-(shift // step), 0), min((inputs - 1 - shift) // step + 1, outputs)
        return slice(first * step + shift, (stop - 1) * step + shift + 1, step), slice(first, stop)


def channels_last(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """An uninitialized (samples, channels, ...) tensor, with the channels innermost in memory."""
    tensor = empty((shape[0], *shape[2:], shape[1]), dtype, "C")
    return tensor.transpose(0, len(shape) - 1, *range(1, len(shape) - 1))


def to_channels_last(tensor: Array, dtype: np.dtype[Any]) -> Array:
    copy(tensor, moved := channels_last(tensor.shape, dtype))
    return moved
