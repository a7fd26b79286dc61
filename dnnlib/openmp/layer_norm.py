"""The layer normalization of one slice, and its gradient. `kernels.layer_norm` has the formulas."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numba import float64

from dnnlib.core.backend import Task
from dnnlib.core.memory import empty
from dnnlib.core.placeholder import Array
from dnnlib.core.threads import num_threads
from dnnlib.openmp import slices
from dnnlib.openmp.scalar import SHORT_SUM, accumulate, fma, inline, like


def prepare_forward(
    epsilon: float, x: Array, scale: Array, bias: Array, y: Array, mean: Array, variance: Array
) -> Task | None:
    return slices.task("layer_norm.forward", [x, scale, bias, y, mean, variance], [epsilon])


def prepare_backward(
    epsilon: float, x: Array, dscale: Array, dbias: Array, **others: Array
) -> Task | None:
    """Prepare the gradient. Each thread sums its terms of dscale and dbias in a row of its own."""
    shape = num_threads(), x.shape[-1]
    shares = [None if total is None else empty(shape, x.dtype, "C") for total in (dscale, dbias)]
    arrays = [x, *(others[name] for name in ("dy", "scale", "mean", "variance", "dx"))]
    if (work := slices.task("layer_norm.backward", arrays, [epsilon], shares)) is None:
        return None
    sums = [(s, t[0, 0]) for s, t in zip(shares, (dscale, dbias), strict=True) if s is not None]

    def run() -> None:
        for share, _ in sums:
            share.fill(0)
        work()
        with np.errstate(all="ignore"):
            for share, total in sums:
                np.add.reduce(share, axis=0, out=total)

    return run


@inline
def _coefficients(model: Any, mean: Any, variance: Any, epsilon: float) -> tuple[Any, Any, Any]:
    """Split x̂ into (x − high)·t + low, since one float32 would round a large mean too much."""
    t = 1 / math.sqrt(variance[0] + epsilon)
    if mean is None:
        return like(model, 0), like(model, t), like(model, 0)
    high = like(model, mean[0])
    return high, like(model, t), like(model, (high - mean[0]) * t)


@inline
def _moments(n: int, x: Any, origin: Any, y: Any) -> tuple[float, float]:
    """The means of x − origin and of its square, summed in the type of `origin`."""
    first = second = 0.0
    for start in range(0, n, SHORT_SUM):
        plain = squares = like(origin, 0)
        for k in range(start, min(n, start + SHORT_SUM)):
            y[k] = x[k]  # so that both stream from memory at once, and the next pass from cache
            d = x[k] - origin
            plain, squares = accumulate(plain, d), accumulate(squares, d * d)
        first, second = first + plain, second + squares
    return first / n, second / n


@inline
def forward(
    n: int, x: Any, scale: Any, bias: Any, y: Any, mean: Any, variance: Any, epsilon: float
) -> None:
    # Moments about an entry cancel only as far as that entry is an outlier. Then they are taken
    # again in float64, as they are if the squares overflow or vanish.
    if mean is None:
        variance[0] = _moments(n, x, like(x[0], 0), y)[1]
        if not 1e-30 < variance[0] < math.inf:
            variance[0] = _moments(n, x, 0.0, y)[1]
    else:
        offset, square = _moments(n, x, x[0], y)
        if not max(offset * offset / 6, 1e-30) < square - offset * offset < math.inf:
            offset, square = _moments(n, x, float64(x[0]), y)
        mean[0], variance[0] = x[0] + offset, abs(square - offset * offset)
    high, t, low = _coefficients(x[0], mean, variance, epsilon)
    for k in range(n):
        result = fma(y[k] - high, t, low)
        if scale is not None:
            result *= scale[k]
        if bias is not None:
            result += bias[k]
        y[k] = result


@inline
def _scaled(dy: Any, scale: Any, k: int) -> Any:
    if scale is None:
        return dy[k]
    return dy[k] * scale[k]


@inline
def backward(
    n: int,
    x: Any,
    dy: Any,
    scale: Any,
    mean: Any,
    variance: Any,
    dx: Any,
    dscale: Any,
    dbias: Any,
    epsilon: float,
) -> None:
    high, t, low = _coefficients(x[0], mean, variance, epsilon)
    total = along = 0.0
    for start in range(0, n, SHORT_SUM):
        plain = weighted = like(t, 0)
        for k in range(start, min(n, start + SHORT_SUM)):
            normalized, signal = fma(x[k] - high, t, low), dy[k]
            dx[k] = h = _scaled(dy, scale, k)
            plain, weighted = accumulate(plain, h), accumulate(weighted, h * normalized)
            if dscale is not None:
                dscale[k] = fma(signal, normalized, dscale[k])
            if dbias is not None:
                dbias[k] += signal
        total, along = total + plain, along + weighted
    if mean is None:
        total = 0.0
    slope, shift = like(t, -along / n * t * t), like(t, -(total + along * low) / n * t)
    for k in range(n):
        dx[k] = fma(dx[k], t, fma(x[k] - high, slope, shift))
