"""float32 convolution through oneDNN's primitives."""

from __future__ import annotations

import math
from functools import lru_cache, partial
from typing import Any

import numpy as np

from dnnlib.core.dtypes import ONEDNN_TYPES
from dnnlib.core.placeholder import Array
from dnnlib.core.threads import num_threads
from dnnlib.kernels.maps import copy
from dnnlib.kernels.window import Window, channels_last, to_channels_last
from dnnlib.onednn import library, primitive
from dnnlib.onednn.operation import Operation, supported
from dnnlib.onednn.primitive import FORWARD_TRAINING, Arg, channels_last_desc, dims, engine

_DIRECT = 1  # dnnl_convolution_direct
_FEW_OUTPUTS, _LARGE_FILTERS = 16, 2**16  # positions in a sample, and entries


def forward(x: Array, w: Array, bias: Array | None, y: Array, window: Window) -> Any:
    if (plan := _find("forward", x, w, y, window, bias is not None)) is None:
        return NotImplemented
    convolve, reorder = plan
    reorder({Arg.SRC: w}, {Arg.DST: (blocked := convolve.memory_for(Arg.WEIGHTS))})
    inputs = {Arg.SRC: to_channels_last(x, x.dtype), Arg.WEIGHTS: blocked}
    inputs |= {} if bias is None else {Arg.BIAS: bias}
    convolve(inputs, {Arg.DST: (result := channels_last(y.shape, x.dtype))})
    return copy(result, y)


def backward_data(dy: Array, w: Array, dx: Array, window: Window) -> Any:
    if (plan := _find("backward_data", dx, w, dy, window)) is None:
        return NotImplemented
    convolve, reorder = plan
    reorder({Arg.SRC: w}, {Arg.DST: (blocked := convolve.memory_for(Arg.WEIGHTS))})
    inputs = {Arg.DIFF_DST: to_channels_last(dy, dx.dtype), Arg.WEIGHTS: blocked}
    convolve(inputs, {Arg.DIFF_SRC: (result := channels_last(dx.shape, dx.dtype))})
    return copy(result, dx)


def backward_filter(x: Array, dy: Array, dw: Array, window: Window) -> Any:
    if (plan := _find("backward_weights", x, dw, dy, window)) is None:
        return NotImplemented
    convolve, reorder = plan
    inputs = {Arg.SRC: to_channels_last(x, x.dtype), Arg.DIFF_DST: to_channels_last(dy, x.dtype)}
    convolve(inputs, {Arg.DIFF_WEIGHTS: (blocked := convolve.memory_for(Arg.DIFF_WEIGHTS))})
    return reorder({Arg.SRC: blocked}, {Arg.DST: dw})


def _find(
    direction: str, x: Array, w: Array, y: Array, window: Window, has_bias: bool = False
) -> tuple[Operation, Operation] | None:
    if x.dtype not in ONEDNN_TYPES or not (x.size and y.size and w.flags.c_contiguous):
        return None
    if library.has_openmp_below():
        from dnnlib.openmp.convolution import tile_for  # needs Numba, which this backend does not

        if tile_for(*((y, w, x) if direction == "backward_data" else (x, w, y)), window):
            return None
    return _plan(x.dtype, direction, x.shape, w.shape, y.shape, window, has_bias, num_threads())


@lru_cache(maxsize=1024)
def _plan(
    dtype: np.dtype[Any],
    direction: str,
    x_shape: tuple[int, ...],
    w_shape: tuple[int, ...],
    y_shape: tuple[int, ...],
    window: Window,
    has_bias: bool,
    threads: int,
) -> tuple[Operation, Operation] | None:
    """The convolution, and the reorder between its filters' format and ours."""
    flops = 2 * math.prod(y_shape) * math.prod(w_shape[1:])
    if (groups := x_shape[1] // w_shape[1]) > 1:
        w_shape = (groups, w_shape[0] // groups, *w_shape[1:])
    x, y = channels_last_desc(x_shape, dtype), channels_last_desc(y_shape, dtype)
    w = primitive.open_desc(w_shape, dtype)
    bias = primitive.memory_desc(y_shape[1:2], dtype) if has_bias else None
    gaps = [d - 1 for d in window.dilation]
    geometry = list(map(dims, (window.stride, gaps, window.before, window.after)))
    make = partial(Operation, f"convolution_{direction}", engine())
    makers = {
        "forward": partial(make, FORWARD_TRAINING, _DIRECT, x, w, bias, y, *geometry),
        "backward_data": partial(make, _DIRECT, x, w, y, *geometry, None),
        "backward_weights": partial(make, _DIRECT, x, w, None, y, *geometry, None),
    }
    if (convolve := supported(makers[direction])) is None:
        return None
    # oneDNN's own im2col goes through all the filters for each sample. Ours takes many at once.
    is_thin = math.prod(y_shape[2:]) < _FEW_OUTPUTS and math.prod(w_shape) >= _LARGE_FILTERS
    if is_thin and ":gemm:" in f":{primitive.implementation(convolve.description)}":
        return None
    convolve.flops, ours = flops, primitive.memory_desc(w_shape, dtype)
    if direction == "backward_weights":
        source, target = convolve.format(Arg.DIFF_WEIGHTS), ours._as_parameter_
    else:
        source, target = ours._as_parameter_, convolve.format(Arg.WEIGHTS)
    return convolve, Operation("reorder", source, engine(), target, engine())
