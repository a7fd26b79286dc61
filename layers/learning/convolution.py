"""Convolution, and its transpose."""

from __future__ import annotations

import enum
import math

import dnnlib
from distmat import DistTensor
from distmat.layout.layout import as_slices
from dnnlib.kernels.window import Window
from layers.dims import per_axis, slid_over, spatial_extents
from layers.initializers import HeNormalInitializer
from layers.layer import Dims
from layers.learning.convolver import Convolver, Source, add_bias, variant
from layers.tensors import TensorLayer, writing_block
from operators.declared.arguments import Ints


class ConvTensorOpsMode(enum.IntEnum):
    """Whether a GPU may use its tensor cores. It changes nothing on a CPU."""

    DEFAULT_TENSOR_OPS = 0
    NO_TENSOR_OPS = 1
    USE_TENSOR_OPS = 2


class _BaseConvolution(TensorLayer):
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
        """Check the window's arguments, and return the input's spatial extents."""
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

    def gemm_variant(self) -> str:
        parts = self.mesh.size({"channel"} & {*self.mesh.dims}) if self.mesh else 1
        (x,), (y,) = self.input_dims, self.output_dims
        sides = (y, x) if isinstance(self, Deconvolution) else (x, y)
        return variant(parts, self.groups, *sides)

    def _connect(self, x: DistTensor, y: DistTensor) -> None:
        self.convolver = Convolver(x, y, self.window, self.groups)

    def _add_gradients(self, x: Source, y: DistTensor, output_grad: DistTensor) -> None:
        """Add the weights' gradients.

        `x` is on the convolution's input side, `y` on its output's.
        """
        with self.kernel.gradient_term() as dw:
            self.convolver.backward_filter(x, y, self.kernel.shape.tensor(dw))
        if self.bias is not None:
            with (
                self.bias.gradient_term() as db,
                writing_block(db, as_slices(output_grad.owned[1:2])) as own,
            ):
                per_channel = own.reshape(1, own.size, *(1,) * len(self.window.size))
                dnnlib.reduce(lambda dy: dy, output_grad.local, out=per_channel)


class Convolution(_BaseConvolution):
    """The cross-correlation of [C, *s] with K filters, in 1 to 3 dimensions.

    The output is [K, ⌊(s + 2·padding − dilation·(k − 1) − 1) / stride⌋ + 1]. The weights are the
    kernel [K, C / groups, *k] and the bias [K], on every rank. `Convolver` says what a
    `parallel_strategy` sends.
    """

    def setup_dims(self) -> Dims:
        extents = self._setup_window()
        return (self.out_channels, *slid_over(self.window, extents))

    def setup_data(self) -> None:
        self._declare(self.out_channels, self.input_dims[0][0])

    def forward(self, x: DistTensor, y: DistTensor) -> None:
        self._connect(x, y)
        self.source = self.convolver.read_x(x)
        self.convolver.forward(self.source, self.kernel.tensor, self.bias and self.bias.tensor, y)

    def backward(self, x: DistTensor, dy: DistTensor, dx: DistTensor) -> None:
        signal = self.convolver.read_y(dy)
        if self.wants_gradient[0]:
            self.convolver.backward_data(signal, self.kernel.tensor, dx)
        self._add_gradients(self.source, signal, dy)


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

    def forward(self, x: DistTensor, y: DistTensor) -> None:
        self._connect(y, x)
        self.x = self.convolver.read_y(x)
        self.convolver.backward_data(self.x, self.kernel.tensor, y)
        if self.bias is not None:
            add_bias(self.bias.tensor, y)

    def backward(self, x: DistTensor, dy: DistTensor, dx: DistTensor) -> None:
        signal = self.convolver.read_x(dy)
        if self.wants_gradient[0]:
            self.convolver.forward(signal, self.kernel.tensor, None, dx)
        self._add_gradients(signal, self.x, dy)
