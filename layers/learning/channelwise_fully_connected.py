"""A fully-connected layer that is applied to each channel by itself."""

from __future__ import annotations

import math

import dnnlib
from dnnlib.placeholder import Array
from layers.initializers import HeNormalInitializer
from layers.layer import Dims
from layers.whole_samples import WholeSampleLayer, require_dims
from operators.arguments import Ints


class ChannelwiseFullyConnected(WholeSampleLayer):
    """y[c] = W·x[c] + b, with one W and b for all channels: a transformer's linear layer.

    The channels of all local samples are the rows of one Gemm. With `transpose`, the weights are
    stored as Wᵀ.
    """

    output_channel_dims: Ints
    bias: bool = True
    transpose: bool = False

    def setup_dims(self) -> Dims:
        (dims,) = self.input_dims
        require_dims("its input", dims, len(dims) > 1, "[channels, ...]")
        return (dims[0], *self.output_channel_dims)

    def setup_data(self) -> None:
        fans = math.prod(self.input_dims[0][1:]), math.prod(self.output_channel_dims)
        rows, cols = fans if self.transpose else fans[::-1]
        self.linearity = self.declare_weights(
            "linearity_weights", (rows,), (cols,), initializer=HeNormalInitializer(), fans=fans
        )
        self.offset = self.declare_weights("bias_weights", fans[1:]) if self.bias else None

    def forward(self, x: Array, y: Array) -> None:
        dnnlib.gemm(1, _rows(x), self._as_w(self.linearity.tensor).T, 0, y := _rows(y))
        if self.offset is not None:
            dnnlib.entrywise(lambda y, b: y + b, y, self.offset.tensor, out=y)

    def backward(self, x: Array, dy: Array, dx: Array) -> None:
        dnnlib.gemm(1, dy := _rows(dy), self._as_w(self.linearity.tensor), 0, _rows(dx))
        with self.linearity.gradient_term() as dw:
            dnnlib.gemm(1, dy.T, _rows(x), 0, self._as_w(dw))
        if self.offset is not None:
            with self.offset.gradient_term() as db:
                dnnlib.reduce(lambda dy: dy, dy, out=db.T)

    def _as_w(self, stored: Array) -> Array:
        return stored.T if self.transpose else stored


def _rows(tensor: Array) -> Array:
    return tensor.reshape(math.prod(tensor.shape[:2]), math.prod(tensor.shape[2:]))
