"""Convolution, and its transpose."""

from __future__ import annotations

import enum
import math

import dnnlib
from dnnlib import convolution
from dnnlib.placeholder import Array
from dnnlib.window import Window
from layers.initializers import HeNormalInitializer
from layers.layer import Dims
from layers.whole_samples import WholeSampleLayer
from layers.windows import per_axis, slid_over, spatial_extents
from operators.arguments import Ints


class ConvTensorOpsMode(enum.IntEnum):
    """Whether a GPU may use its tensor cores. It changes nothing on a CPU."""

    DEFAULT_TENSOR_OPS = 0
    NO_TENSOR_OPS = 1
    USE_TENSOR_OPS = 2


class _BaseConvolution(WholeSampleLayer):
    num_dims: int | None = None
    out_channels: int
    kernel_size: Ints
    stride: Ints = (1,)
    padding: Ints = (0,)
    dilation: Ints = (1,)
    groups: int = 1
    has_bias: bool = True
    conv_tensor_op_mode: ConvTensorOpsMode = ConvTensorOpsMode.DEFAULT_TENSOR_OPS

    def _setup_window(self) -> Dims:
        """Returns the input's spatial extents."""
        (dims,) = self.input_dims
        count = len(extents := spatial_extents(dims, self.num_dims))
        size, stride, dilation = (
            per_axis(name, getattr(self, name), count)
            for name in ("kernel_size", "stride", "dilation")
        )
        padding = per_axis("padding", self.padding or (0,), count, least=0)
        self.window = Window(size, stride, dilation, padding, padding)
        if self.groups < 1 or dims[0] % self.groups or self.out_channels % self.groups:
            raise ValueError(
                f"groups must divide both its {dims[0]} input channels and its "
                f"{self.out_channels} output channels, which {self.groups} does not"
            )
        return extents

    def _declare(self, filters: int, channels: int) -> None:
        dims = (filters, channels // self.groups, *self.window.size)
        fans = math.prod(dims) // self.out_channels, math.prod(dims) // self.input_dims[0][0]
        self.kernel = self.declare_weights(
            "kernel", dims, initializer=HeNormalInitializer(), fans=fans
        )
        self.bias = self.declare_weights("bias", (self.out_channels,)) if self.has_bias else None

    def _add_gradients(self, x: Array, y: Array, output_grad: Array) -> None:
        """`x` is on the convolution's input side, and `y` on its output side."""
        with self.kernel.gradient_term() as dw:
            convolution.backward_filter(x, y, self.kernel.shape.tensor(dw), self.window)
        if self.bias is not None:
            with self.bias.gradient_term() as db:
                per_channel = db.reshape(1, -1, *(1,) * len(self.window.size))
                dnnlib.reduce(lambda dy: dy, output_grad, out=per_channel)


class Convolution(_BaseConvolution):
    """Cross-correlation of [C, *s] with K filters, in 1 to 3 dimensions. See `dnnlib.convolution`.

    The output is [K, ⌊(s + 2·padding − dilation·(k − 1) − 1) / stride⌋ + 1]. The weights are the
    kernel [K, C / groups, *k] and the bias [K], on every rank.
    """

    def setup_dims(self) -> Dims:
        extents = self._setup_window()
        return (self.out_channels, *slid_over(self.window, extents))

    def setup_data(self) -> None:
        self._declare(self.out_channels, self.input_dims[0][0])

    def forward(self, x: Array, y: Array) -> None:
        convolution.forward(x, self.kernel.tensor, self.bias and self.bias.tensor, y, self.window)

    def backward(self, x: Array, dy: Array, dx: Array) -> None:
        if self.wants_gradient[0]:
            convolution.backward_data(dy, self.kernel.tensor, dx, self.window)
        self._add_gradients(x, dy, dy)


class Deconvolution(_BaseConvolution):
    """The adjoint of a convolution, so the two swap their forward and backward passes.

    The output is [K, (s − 1)·stride + dilation·(k − 1) + 1 − 2·padding + output_padding]. The
    weights are the kernel [C, K / groups, *k] and the bias [K].
    """

    output_padding: Ints = (0,)

    def setup_dims(self) -> Dims:
        extents, window = self._setup_window(), self.window
        extra = per_axis("output_padding", self.output_padding or (0,), len(extents), least=0)
        if any(map(int.__ge__, extra, window.stride)):
            raise ValueError(
                f"output_padding must be below the stride {list(window.stride)}, not {list(extra)}"
            )
        axes = zip(extents, window.stride, window.reach, window.before, extra, strict=True)
        return (self.out_channels, *((s - 1) * step + k - 2 * p + e for s, step, k, p, e in axes))

    def setup_data(self) -> None:
        self._declare(self.input_dims[0][0], self.out_channels)

    def forward(self, x: Array, y: Array) -> None:
        convolution.backward_data(x, self.kernel.tensor, y, self.window)
        if self.bias is not None:
            per_channel = self.bias.tensor.reshape(-1, *(1,) * len(self.window.size))
            dnnlib.entrywise(lambda y, b: y + b, y, per_channel, out=y)

    def backward(self, x: Array, dy: Array, dx: Array) -> None:
        if self.wants_gradient[0]:
            convolution.forward(dy, self.kernel.tensor, None, dx, self.window)
        self._add_gradients(dy, x, dy)
