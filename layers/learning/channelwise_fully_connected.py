"""A fully-connected layer that is applied to each channel by itself."""

from __future__ import annotations

import math
from dataclasses import replace

import dnnlib
from distmat import DistTensor, copy
from distmat.layout import WHOLE, Layout, as_slices
from dnnlib.placeholder import Array
from layers.initializers import HeNormalInitializer
from layers.layer import Dims
from layers.tensors import TensorLayer, block_of, writing_block
from layers.whole_samples import require_dims
from operators.arguments import Ints


class ChannelwiseFullyConnected(TensorLayer):
    """y[c] = W·x[c] + b, with one W and b for all channels: a transformer's linear layer.

    The channels of all local samples are the rows of one Gemm. With `transpose`, the weights are
    stored as Wᵀ.

    Splitting the channels sends nothing. Splitting a further axis divides the rows of W: x is then
    gathered, and its gradient reduce-scattered.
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

    def split_dims(self) -> Dims:
        return self.output_dims[0]

    def forward(self, x: DistTensor, y: DistTensor) -> None:
        self.x, own, rows = x.read_proxy(_whole_channels(x, y)), as_slices(y.owned[2:]), _rows(y)
        dnnlib.gemm(1, _rows(self.x), self._own_rows(own).T, 0, rows)
        if self.offset is not None:
            bias = block_of(self.offset.tensor.reshape(self.output_channel_dims), own)
            dnnlib.entrywise(lambda y, b: y + b, rows, bias.reshape(rows.shape[1]), out=rows)

    def backward(self, x: DistTensor, dy: DistTensor, dx: DistTensor) -> None:
        own, signal = as_slices(dy.owned[2:]), _rows(dy)
        if self.wants_gradient[0]:
            term = x.like(replace(self.x.layout, partial=dy.dims_over(range(2, dy.ndim))))
            dnnlib.gemm(1, signal, self._own_rows(own), 0, _rows(term))
            copy(term, dx)
        with self.linearity.gradient_term() as dw, writing_block(self._by_output(dw), own) as block:
            dnnlib.gemm(1, signal.T, _rows(self.x), 0, _as_matrix(block))
        if self.offset is not None:
            with (
                self.offset.gradient_term() as db,
                writing_block(db.reshape(self.output_channel_dims), own) as block,
            ):
                dnnlib.reduce(lambda dy: dy, signal, out=block.reshape(1, block.size))

    def _by_output(self, stored: Array) -> Array:
        """(*output_channel_dims, inputs)."""
        return (stored.T if self.transpose else stored).reshape(*self.output_channel_dims, -1)

    def _own_rows(self, own: tuple[slice, ...]) -> Array:
        return _as_matrix(block_of(self._by_output(self.linearity.tensor), own))


def _whole_channels(x: DistTensor, y: DistTensor) -> Layout:
    return replace(y.layout, axes=y.layout.axes[:2] + (WHOLE,) * (x.ndim - 2))


def _rows(tensor: DistTensor) -> Array:
    shape = tensor.local.shape
    return tensor.local.reshape(math.prod(shape[:2]), math.prod(shape[2:]))


def _as_matrix(block: Array) -> Array:
    return block.reshape(math.prod(block.shape[:-1]), block.shape[-1])
