"""float32 pooling through oneDNN's primitives. Its maximum passes over a NaN."""

from __future__ import annotations

from functools import lru_cache, partial
from typing import Any

import numpy as np

from dnnlib.maps import copy
from dnnlib.onednn.operation import (
    Operation,
    channels_last,
    channels_last_desc,
    supported,
    to_channels_last,
)
from dnnlib.onednn.primitive import (
    DIFF_DST,
    DIFF_SRC,
    DST,
    FORWARD_TRAINING,
    SRC,
    WORKSPACE,
    dims,
    engine,
)
from dnnlib.placeholder import Array
from dnnlib.pooling import Mode
from dnnlib.threads import num_threads
from dnnlib.window import Window

_ALGORITHMS = {"max": 0x1FF, "average": 0x2FF, "average_no_pad": 0x3FF}  # from dnnl_types.h


def forward(x: Array, y: Array, window: Window, mode: Mode) -> Any:
    if (plan := _find(x, y, window, mode)) is None:
        return NotImplemented
    result, chosen = channels_last(y.shape), plan[0].memory_for(WORKSPACE)
    plan[0]({SRC: to_channels_last(x)}, {DST: result, WORKSPACE: chosen})
    copy(result, y)
    return chosen


def backward(dy: Array, chosen: Array, dx: Array, window: Window, mode: Mode) -> Any:
    if (plan := _find(dx, dy, window, mode)) is None:
        return NotImplemented
    result = channels_last(dx.shape)
    plan[1]({DIFF_DST: to_channels_last(dy), WORKSPACE: chosen}, {DIFF_SRC: result})
    return copy(result, dx)


def _find(x: Array, y: Array, window: Window, mode: Mode) -> tuple[Operation, Operation] | None:
    if x.dtype != np.float32 or not (x.size and y.size):
        return None
    return _plan(x.shape, y.shape, window, mode, num_threads())


@lru_cache(maxsize=256)
def _plan(
    x_shape: tuple[int, ...], y_shape: tuple[int, ...], window: Window, mode: Mode, threads: int
) -> tuple[Operation, Operation] | None:
    """Both directions or neither, since only the one can read what the other has chosen."""
    gaps = [d - 1 for d in window.dilation]
    geometry = map(dims, (window.stride, window.size, gaps, window.before, window.after))
    both = _ALGORITHMS[mode], channels_last_desc(x_shape), channels_last_desc(y_shape), *geometry
    there = supported(partial(Operation, "pooling_forward", engine(), FORWARD_TRAINING, *both))
    back = there and supported(partial(Operation, "pooling_backward", engine(), *both, there))
    return (there, back) if there and back else None
