"""Convolution, pooling and resampling."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from deuteron import api as lbann
from deuteron.pytorch.converters.entrywise import where
from deuteron.pytorch.converters.indexing import moved, numbered, taken
from deuteron.pytorch.converters.lookups import scattered
from deuteron.pytorch.converters.products import product, times_matrix
from deuteron.pytorch.converters.reductions import first_extreme, reduced
from deuteron.pytorch.converters.registry import converts
from deuteron.pytorch.converters.views import joined, sliced
from deuteron.pytorch.operations import Operation
from deuteron.pytorch.tensors import Tensor, entrywise, known_dims
from layers import Layer
from layers.dims import per_axis

_BACK = slice(None, None, -1)


def _named(*stems: str) -> str:
    return " ".join(f"{stem}{count}d" for stem in stems for count in (1, 2, 3))


def _spatial_axes(call: Operation) -> int:
    return int(re.findall(r"(\d)d", call.name)[0])


def image_by_image(make: Callable[[Layer], Layer], x: Tensor, count: int) -> Tensor:
    """Apply a layer for [channels, `count` spatial axes] to each image of a sample."""
    x.within_sample(*range(-1 - count, 0))
    ahead, dims = x.shape[: -1 - count], x.shape[-1 - count :]
    images, results = x.reshaped((math.prod(ahead), *dims)), []
    for k in range(images.shape[0]):
        layer = make(sliced(images, 0, slice(k, k + 1)).layer(*dims))
        results.append(Tensor.of(layer, (1, *known_dims(layer))))
    return joined(results, 0).reshaped((*ahead, *results[0].shape[1:]))


def _padded(x: Tensor, before: Sequence[int], after: Sequence[int], fill: float = 0.0) -> Tensor:
    for axis, low, high in zip(range(x.ndim - len(before), x.ndim), before, after, strict=True):
        indices = np.pad(np.arange(x.shape[axis]), (low, max(high, 0)), constant_values=-1)
        x = taken(x, axis, indices, fill)
    return x


def _spread(call: Operation, x: Tensor, *window: Sequence[int]) -> Tensor:
    """Put x's entries a stride apart, among as many zeros as a transposed convolution reads."""
    axes = x.within_sample(*range(-len(window[0]), 0))
    for axis, size, stride, padding, dilation in zip(axes, *window, strict=True):
        reach = (size - 1) * dilation
        index, offset = np.divmod(np.arange(call.shape[axis] + reach) - reach + padding, stride)
        is_entry = (offset == 0) & (index >= 0) & (index < x.shape[axis])
        x = taken(x, axis, np.where(is_entry, index, -1))
    return x


def _unfolded(x: Tensor, size: Any, stride: Any, dilation: Any, extents: Sequence[int]) -> Tensor:
    """Return (all axes ahead, the places in a window, the windows), for x that is padded."""
    parts, first = [], x.ndim - len(size)
    for offsets in itertools.product(*map(range, size)):
        part = x
        for k, n in enumerate(extents):
            start = offsets[k] * dilation[k]
            part = sliced(part, first + k, slice(start, start + (n - 1) * stride[k] + 1, stride[k]))
        parts.append(part.reshaped((math.prod(x.shape[:first]), 1, math.prod(extents))))
    return joined(parts, 1)


@converts(_named("conv"))
def _conv(call: Operation, x: Tensor, kernel: Tensor, bias: Any, *rest: Any) -> Tensor:
    stride, padding, dilation, groups = rest
    if padding == "same":
        spread = per_axis("dilation", dilation, kernel.ndim - 2)
        total = [(n - 1) * step for n, step in zip(kernel.shape[2:], spread, strict=True)]
        padding, extra = [n // 2 for n in total], [n % 2 for n in total]
        x.within_sample(*range(1 - kernel.ndim, 0))
        x = _padded(x, [0] * len(extra), extra)
    padding = [0] if padding == "valid" else padding
    return _convolution(call, x, kernel, bias, stride, padding, dilation, False, [0], groups)


@converts(_named("conv_transpose"))
def _deconv(call: Operation, x: Tensor, kernel: Tensor, bias: Any, *rest: Any) -> Tensor:
    stride, padding, extra, groups, dilation = rest
    return _convolution(call, x, kernel, bias, stride, padding, dilation, True, extra, groups)


@converts("convolution")
def _convolution(call: Operation, x: Tensor, kernel: Tensor, bias: Any, *rest: Any) -> Tensor:
    stride, padding, dilation, is_transposed, extra, groups = rest
    count = kernel.ndim - 2
    stride, padding, dilation = (per_axis("", v, count, 0) for v in (stride, padding, dilation))
    channels, weights = call.shape[-1 - count], kernel.weights(kernel.shape)
    offsets = weights and bias and bias.weights((channels,))
    if weights:
        kind: Any = lbann.Deconvolution if is_transposed else lbann.Convolution
        options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        options |= {
            "out_channels": channels,
            "kernel_size": kernel.shape[2:],
            "has_bias": bool(offsets),
        }
        options |= {"weights": [weights, offsets] if offsets else weights}
        options |= {"output_padding": extra} if is_transposed else {}
        y = image_by_image(lambda image: kind(image, **options), x, count)
    elif is_transposed:  # the convolution of x with zeros between its entries, by the mirror image
        x = _spread(call, x, kernel.shape[2:], stride, padding, dilation)
        inputs, places = kernel.shape[0] // groups, math.prod(kernel.shape[2:])
        mirrored = sliced(kernel.reshaped((groups, inputs, channels // groups, places)), 3, _BACK)
        kernel = mirrored.swapped(1, 2).reshaped((channels, inputs, *kernel.shape[2:]))
        return _convolution(call, x, kernel, bias, [1], [0], dilation, False, [0], groups)
    else:  # a kernel that is computed, or constant, multiplies the unfolded input
        x.within_sample(*range(-1 - count, 0))
        extents = call.shape[-count:]
        columns = _unfolded(
            _padded(x, padding, padding), kernel.shape[2:], stride, dilation, extents
        )
        filters = kernel.reshaped((groups, channels // groups, kernel.size // channels))
        shape = math.prod(x.shape[: -1 - count]), groups, filters.shape[2], math.prod(extents)
        y = product(filters, columns.reshaped(shape)).reshaped(call.shape)
    if bias is None or offsets:
        return y
    return entrywise(lambda y, b: y + b, y, bias.reshaped((channels, *[1] * count)))


def _pooled(x: Tensor, mode: Any, size: Any, stride: Any, padding: Any = 0) -> Layer:
    """Pool with all axes ahead of the spatial ones as channels."""
    extents = x.shape[-len(size) :]
    window = {"pool_dims": size, "pool_strides": stride, "pool_pads": padding, "has_vectors": True}
    return lbann.Pooling(x.layer(x.size // math.prod(extents), *extents), pool_mode=mode, **window)


def _window(call: Operation, x: Tensor, size: Any, stride: Any, *rest: Any) -> list[Any]:
    x.within_sample(*range(-(count := _spatial_axes(call)), 0))
    return [per_axis("", values, count, 0) for values in (size, stride or size, *rest)]


def _beyond(call: Operation, x: Tensor, size: Any, stride: Any, padding: Any, dilation: Any) -> Any:
    """Tell for each axis how far the last window reaches past the input."""
    outputs, inputs = (np.array(shape[-len(size) :]) for shape in (call.shape, x.shape))
    return (outputs - 1) * stride + np.subtract(size, 1) * dilation + 1 - padding - inputs


@converts("max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices")
def _max_pool_with_places(call: Operation, x: Tensor, *rest: Any) -> tuple[Layer, Layer]:
    size, stride, padding, dilation = window = _window(call, x, *rest[:4])
    beyond, count = _beyond(call, x, *window), len(size)

    def windows(x: Tensor) -> Layer:
        x = _padded(x, padding, beyond, -math.inf)
        x = _unfolded(x, size, stride, dilation, call.shape[-count:])
        return x.layer(*x.shape)

    is_first = first_extreme(windows(x), "max")[1] == np.arange(math.prod(size))[:, None]
    places = windows(Tensor.constant(numbered(x.shape[-count:])))
    return _max_pool(call, x, *rest), reduced(where(is_first, places, 0), "sum")


@converts("max_unpool2d max_unpool3d")
def _unpool(call: Operation, x: Tensor, places: Tensor, extents: Any, *rest: Any) -> Any:
    x.within_sample(*range(-len(extents), 0))
    planes = math.prod(x.shape[: -len(extents)])
    x, places = (y.reshaped((planes, y.size // planes)) for y in (x, places))
    return scattered(Tensor.constant(0).expanded((planes, math.prod(extents))), 1, places, x)


@converts(_named("max_pool"))
def _max_pool(call: Operation, x: Tensor, *rest: Any) -> Layer:
    size, stride, padding, dilation = window = _window(call, x, *rest[:4])
    beyond = _beyond(call, x, *window)
    if max(dilation) == 1 and (beyond <= padding).all():
        return _pooled(x, "max", size, stride, padding)
    x = _padded(x, padding, beyond, -math.inf)
    if max(dilation) == 1:
        return _pooled(x, "max", size, stride)
    windows = _unfolded(x, size, stride, dilation, call.shape[-len(size) :])
    return first_extreme(windows.layer(*windows.shape), "max")[0]


@converts(_named("avg_pool"))
def _average_pool(call: Operation, x: Tensor, *rest: Any) -> Any:
    size, stride, padding = _window(call, x, *rest[:3])
    is_ceiling, counts_padding, divisor = (*rest[3:], None)[:3]
    beyond = _beyond(call, x, size, stride, padding, 1)
    if divisor:
        y = _pooled(_padded(x, padding, beyond), "average", size, stride)
        return y * (math.prod(size) / divisor)
    if (beyond <= padding).all():
        return _pooled(x, "average" if counts_padding else "average_no_pad", size, stride, padding)
    return _resampled(call, x, (size, 1), (stride, 1), (padding, 0), is_ceiling, counts_padding)


@converts(_named("adaptive_avg_pool", "adaptive_max_pool"))
def _adaptive_pool(call: Operation, x: Tensor, extents: Any) -> Any:
    count, is_max = _spatial_axes(call), "max" in call.name
    axes, extents = x.within_sample(*range(-count, 0)), call.shape[-count:]
    inputs = x.shape[-count:]
    if inputs == extents:
        return x
    if not is_max and math.prod(extents) == 1:
        return lbann.ChannelwiseMean(x.layer(math.prod(x.shape[:-count]), *inputs))
    if not is_max and any(map(int.__mod__, inputs, extents)):
        return _resampled(call, x, (extents, 2))
    size = []
    for axis, n, m in zip(axes, inputs, extents, strict=True):
        # Each window gets entries of its own, and a shorter one repeats its last.
        starts, stops = np.arange(m) * n // m, -(np.arange(1, m + 1) * n // -m)
        size.append(int((stops - starts).max()))
        x = taken(
            x, axis, np.minimum(starts[:, None] + range(size[-1]), stops[:, None] - 1).ravel()
        )
    return _pooled(x, "max" if is_max else "average", size, size)


def _resampled(call: Operation, x: Tensor, *args: Any) -> Tensor:
    """Apply an operation that is linear along each spatial axis, by its matrix for each.

    PyTorch gives those, from an identity matrix. An argument that has a value for each axis comes
    as a pair, with the value that leaves an axis of extent 2 as it is.
    """
    count = _spatial_axes(call)
    for k, axis in enumerate(x.within_sample(*range(-count, 0))):

        def alone(values: Any, idle: Any, k: int = k) -> Any:
            return values and [n if j == k else idle for j, n in enumerate(values)]

        n = x.shape[axis]
        basis = torch.eye(n, dtype=torch.float64).reshape(n, 1, *alone([n] * count, 1))
        basis = basis.expand(n, 1, *alone([n] * count, 2)).contiguous()
        matrix = call.run(basis, *(alone(*a) if isinstance(a, tuple) else a for a in args))
        x = times_matrix(matrix[:, 0, *alone([slice(None)] * count, 0)].T.numpy(), x, axis)
    return x


@converts(
    "upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d "
    "upsample_bilinear2d_aa upsample_bicubic2d_aa"
)
def _interpolate(call: Operation, x: Tensor, *rest: Any) -> Tensor:
    extents, *others = rest
    return _resampled(
        call, x, (extents, 2), *((a, 1) if isinstance(a, list) else a for a in others)
    )


@converts(_named("upsample_nearest", "upsample_nearest_exact"))
def _nearest(call: Operation, x: Tensor, extents: Any, scales: Any = None, *rest: Any) -> Any:
    count = _spatial_axes(call)
    x.within_sample(*range(-count, 0))
    inputs = x.shape[-count:]
    factors = [m / n for n, m in zip(inputs, call.shape[-count:], strict=True)]
    if any(factor % 1 for factor in factors) or (scales and scales != factors):
        return moved(call, x)
    parent = x.layer(math.prod(x.shape[:-count]), *inputs)
    return lbann.Upsample(parent, scale_factors=map(int, factors), has_vectors=True)


@converts("col2im")
def _fold(call: Operation, x: Tensor, extents: Any, *window: Any) -> Layer:
    """Add each entry where unfolding would have taken it from."""
    x.within_sample(-1, -2)
    size = math.prod(call.shape)
    numbers = torch.arange(1, size + 1, dtype=torch.float64).reshape(call.shape)
    places = torch.ops.aten.im2col(numbers, *window).ravel().numpy() - 1
    return lbann.Scatter(x.layer(x.size), Tensor.constant(places).layer(), dims=size)
