"""float32 pooling through oneDNN's primitives.

Its maximum starts from the lowest finite number, and takes only what is greater. So it passes over
a NaN, and finds nothing in a window of -inf. One more pass looks for such entries, and only if it
finds one is the work done again, by the definition.
"""

from __future__ import annotations

import math
from functools import lru_cache, partial
from typing import Any

import numpy as np

from dnnlib.core.backend import using
from dnnlib.core.dtypes import ONEDNN_TYPES
from dnnlib.core.memory import empty
from dnnlib.core.placeholder import Array
from dnnlib.core.primitive import kernel
from dnnlib.core.threads import num_threads
from dnnlib.kernels.maps import copy, reduce
from dnnlib.kernels.pooling import Mode, choose_maxima, spread_to_chosen
from dnnlib.kernels.window import Window, channels_last, to_channels_last
from dnnlib.onednn.operation import Operation, supported
from dnnlib.onednn.primitive import FORWARD_TRAINING, Arg, channels_last_desc, dims, engine

_ALGORITHMS = {"max": 0x1FF, "average": 0x2FF, "average_no_pad": 0x3FF}  # from dnnl_types.h
_LOWEST = np.finfo(np.float32).min


def forward(x: Array, y: Array, window: Window, mode: Mode) -> Any:
    if (plan := _find(x, y, window, mode)) is None:
        return NotImplemented
    x, result = to_channels_last(x, x.dtype), channels_last(y.shape, x.dtype)
    workspace, minima, taps = plan[0].memory_for(Arg.WORKSPACE), None, None
    plan[0]({Arg.SRC: x}, {Arg.DST: result, Arg.WORKSPACE: workspace})
    if mode == "max":
        rows = x.transpose(0, *range(2, x.ndim), 1).reshape(_row_count(x), -1)
        minima = empty((rows.shape[0], 1), x.dtype)
        taps = empty(y.shape, np.min_scalar_type(-math.prod(window.size)), "C")
        reduce(lambda x: x, rows, out=minima, op="min")
        _mend_maxima(minima, x, result, taps, window)
    copy(result, y)
    return workspace, minima, taps


def backward(dy: Array, chosen: Any, dx: Array, window: Window, mode: Mode) -> Any:
    if (plan := _find(dx, dy, window, mode)) is None:
        return NotImplemented
    workspace, minima, taps = chosen
    dy, result = to_channels_last(dy, dx.dtype), channels_last(dx.shape, dx.dtype)
    plan[1]({Arg.DIFF_DST: dy, Arg.WORKSPACE: workspace}, {Arg.DIFF_SRC: result})
    if mode == "max":
        _mend_gradient(minima, dy, taps, result, window)
    return copy(result, dx)


def _row_count(x: Array) -> int:
    """The rows to search x in. Few long rows reduce fastest, but each thread needs some."""
    return int(x.shape[0] * (1 if x.shape[0] >= 16 else x.shape[2]))


@kernel(writes="y taps")
def _mend_maxima(minima: Array, x: Array, y: Array, taps: Array, window: Window) -> None:
    if not minima.min() > _LOWEST:
        with using("numpy"):
            taps[...] = choose_maxima(x, y, window)


@kernel(writes="dx")
def _mend_gradient(minima: Array, dy: Array, taps: Array, dx: Array, window: Window) -> None:
    if not minima.min() > _LOWEST:
        with using("numpy"):
            spread_to_chosen(dy, taps, dx, window)


def _find(x: Array, y: Array, window: Window, mode: Mode) -> tuple[Operation, Operation] | None:
    if x.dtype not in ONEDNN_TYPES or not (x.size and y.size):
        return None
    return _plan(x.dtype, x.shape, y.shape, window, mode, num_threads())


@lru_cache(maxsize=256)
def _plan(
    dtype: np.dtype[Any],
    x_shape: tuple[int, ...],
    y_shape: tuple[int, ...],
    window: Window,
    mode: Mode,
    threads: int,
) -> tuple[Operation, Operation] | None:
    """Make both directions or neither, since only oneDNN can read what its forward pass chose."""
    gaps = [d - 1 for d in window.dilation]
    geometry = map(dims, (window.stride, window.size, gaps, window.before, window.after))
    x, y = channels_last_desc(x_shape, dtype), channels_last_desc(y_shape, dtype)
    both = _ALGORITHMS[mode], x, y, *geometry
    there = supported(partial(Operation, "pooling_forward", engine(), FORWARD_TRAINING, *both))
    back = there and supported(partial(Operation, "pooling_backward", engine(), *both, there))
    return (there, back) if there and back else None
