"""Layer normalization of whole, contiguous slices, with both phases of a pass in one kernel.

Arrays are (outer, inner, length). `mean` and `variance` are float64 of length 1. `scale`, `bias`
and their gradients are (1, 1, length), or None. No output overlaps another array.

If `mean` is None, it is taken to be the constant 0. That is RMS normalization.
"""

from __future__ import annotations

import numpy as np

from dnnlib.core.placeholder import Array
from dnnlib.core.primitive import kernel


@kernel(writes="y mean variance")
def layer_norm_forward_kernel(
    epsilon: float, x: Array, scale: Array, bias: Array, y: Array, mean: Array, variance: Array
) -> None:
    """Compute y = x̂·scale + bias, where x̂ = (x − mean) / √(variance + ε)."""
    with np.errstate(all="ignore"):
        if mean is not None:
            mean[...] = x.mean(axis=-1, dtype=np.float64, keepdims=True)
        deviation = x.astype(np.float64) if mean is None else x - mean
        variance[...] = (deviation**2).mean(axis=-1, keepdims=True)
        result = deviation / np.sqrt(variance + epsilon)
        result = result if scale is None else result * scale
        y[...] = result if bias is None else result + bias


@kernel(writes="dx dscale dbias")
def layer_norm_backward_kernel(
    epsilon: float,
    x: Array,
    dy: Array,
    scale: Array,
    mean: Array,
    variance: Array,
    dx: Array,
    dscale: Array,
    dbias: Array,
) -> None:
    """Compute dx = (h − mean(h) − x̂·mean(h·x̂)) / √(variance + ε), where h = dy·scale."""
    with np.errstate(all="ignore"):
        t = 1 / np.sqrt(variance + epsilon)
        normalized = (x if mean is None else x - mean) * t
        h = dy if scale is None else dy * scale
        if dscale is not None:
            dscale[...] = (dy * normalized).sum(axis=(0, 1))
        if dbias is not None:
            dbias[...] = dy.sum(axis=(0, 1))
        along = (h * normalized).mean(axis=-1, keepdims=True)
        shift = 0 if mean is None else h.mean(axis=-1, keepdims=True)
        dx[...] = t * (h - shift - normalized * along)
