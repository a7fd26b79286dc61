"""Group normalization (Wu and He, 2018)."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import dnnlib
from distmat import DistTensor
from distmat.layout.layout import as_slices
from dnnlib import fn
from dnnlib.core.placeholder import Array
from dnnlib.expression import Function
from layers.layer import Dims
from layers.regularizers.layer_norm import declare_affine
from layers.regularizers.layer_normalization import checked_epsilon
from layers.tensors import TensorLayer, writing_block
from layers.weights import WeightsProxy


class GroupNorm(TensorLayer):
    """A layer that gives each of `num_groups` runs of a sample's channels mean 0 and variance 1.

    It then applies a `scale` and a `bias` for each channel, as PyTorch's does. With t = 1/√(σ² + ε)
    and h = dy·scale, and with means over the group::

        y = (x − μ)·t·scale + bias,    dx = t·(h − mean(h) − (x − μ)·t²·mean(h·(x − μ)))

    Each channel is summed by itself, so the channels may lie last in memory, and the blocks of a
    split sample may cut through groups. Those share two all-reduces forward, and one backward.
    """

    num_groups: int
    epsilon: float = 1e-5
    scale: bool = True
    bias: bool = True

    def setup_dims(self) -> Dims:
        (dims,) = self.input_dims
        checked_epsilon(self.epsilon)
        if self.num_groups < 1 or dims[0] % self.num_groups:
            raise ValueError(
                f"num_groups must divide the {dims[0]} channels, which come first in the dims "
                f"{list(dims)}, but it is {self.num_groups}"
            )
        return dims

    def setup_data(self) -> None:
        self.affine = declare_affine(self, self.input_dims[0][:1], self.scale, self.bias)

    def forward(self, x: DistTensor, y: DistTensor) -> None:
        block, scale, bias = _block(x), self._values(0, x, absent=1), self._values(1, x, absent=0)
        self.mean, self.t, gain = (_per_channel(block) for _ in range(3))
        dnnlib.copy(self._group_means(x, _sums(lambda x: x, block))[0], self.mean)
        (variance,) = self._group_means(x, _sums(lambda x, mu: (x - mu) ** 2, block, self.mean))

        def coefficients(variance: Any, scale: Any) -> Any:
            t = 1 / fn.sqrt(variance + self.epsilon)
            return t, t * scale

        dnnlib.entrywise(coefficients, variance, scale, out=(self.t, gain))
        operands = block, self.mean, gain, bias
        dnnlib.entrywise(lambda x, mu, a, b: (x - mu) * a + b, *operands, out=_block(y))

    def backward(self, x: DistTensor, dy: DistTensor, dx: DistTensor) -> None:
        block, signal, scale = _block(x), _block(dy), self._values(0, x, absent=1)
        total = _sums(lambda dy: dy, signal)
        along = _sums(lambda dy, x, mu: dy * (x - mu), signal, block, self.mean)
        for weights, *factors in zip(self.affine, (along, total), (self.t, 1), strict=True):
            if weights is not None and weights.wants_gradient:
                _add_gradient(weights, x, *factors)
        gain, shift, slope = (_per_channel(block) for _ in range(3))
        dnnlib.entrywise(
            lambda t, scale, total, along: (t * scale, -t * total, -t * t * t * along),
            *(self.t, scale, *self._group_means(x, total, along, weight=scale)),
            out=(gain, shift, slope),
        )
        dnnlib.entrywise(
            lambda dy, x, mu, gain, shift, slope: dy * gain + (x - mu) * slope + shift,
            *(signal, block, self.mean, gain, shift, slope),
            out=_block(dx),
        )

    def _values(self, which: int, x: DistTensor, absent: float) -> Any:
        weights = self.affine[which]
        return absent if weights is None else weights.values.local[_channels(x)]

    def _group_means(self, x: DistTensor, *sums: Array, weight: Any = 1) -> list[Array]:
        """Turn sums over this rank's part of each channel into means over the channel's group."""
        samples, (channels, *_), comm = len(x.owned[0]), x.shape[1:], x.comm_over(range(1, x.ndim))
        everyones = dnnlib.empty((len(sums), samples, channels, 1), np.float64, "C")
        own = [everyones[k, :, _channels(x)] for k in range(len(sums))]
        if len(x.owned[1]) < channels:
            dnnlib.fill(everyones, 0)
        size = math.prod(x.shape[1:]) // self.num_groups
        dnnlib.entrywise(lambda w, *sums: tuple(w * s / size for s in sums), weight, *sums, out=own)
        comm.allreduce(everyones.T)
        groups = everyones.reshape(
            len(sums) * samples * self.num_groups, channels // self.num_groups
        )
        dnnlib.reduce(
            lambda x: x, groups, out=(means := dnnlib.empty((groups.shape[0], 1), np.float64))
        )
        dnnlib.copy(means, groups)
        return own


def _block(x: DistTensor) -> Array:
    """This rank's entries, as (samples, channels, positions)."""
    return x.local.reshape(*x.local.shape[:2], math.prod(x.local.shape[2:]))


def _channels(x: DistTensor) -> slice:
    return as_slices(x.owned)[1]


def _per_channel(block: Array) -> Array:
    return dnnlib.empty((*block.shape[:2], 1), block.dtype, "C")


def _sums(function: Function, *operands: Array) -> Array:
    dnnlib.reduce(function, *operands, out=(sums := _per_channel(operands[0])))
    return sums


def _add_gradient(weights: WeightsProxy, x: DistTensor, sums: Array, factor: Any) -> None:
    with weights.gradient_term() as term, writing_block(term, (_channels(x),)) as own:
        dnnlib.reduce(lambda a, b: a * b, sums, factor, out=own[None])
