"""Causal attention of a few new tokens to all tokens so far, whose keys and values are kept.

A cache is (samples, key heads, positions, features). New tokens are (samples, tokens, heads,
features), and their `positions` are (samples, tokens), consecutive within each sample. Several
neighbouring heads of q may share a key head.
"""

from __future__ import annotations

import numpy as np

from dnnlib.core.memory import to_host
from dnnlib.core.placeholder import Array
from dnnlib.core.primitive import kernel
from dnnlib.softmax import softmax_forward_kernel


@kernel(writes="keys values")
def extend_cache(k: Array, v: Array, positions: Array, keys: Array, values: Array) -> None:
    """Put the new tokens' keys and values at their positions."""
    samples = np.arange(len(k), like=k)[:, None]
    keys[samples, :, positions], values[samples, :, positions] = k, v


@kernel(writes="y")
def attend_to_cache(
    scale: float, q: Array, positions: Array, keys: Array, values: Array, y: Array
) -> None:
    """Set y = softmax(scale·q·keysᵀ)·values, over the keys up to each query's own position."""
    _, tokens, _, width = q.shape
    for sample, last in enumerate(to_host(positions[:, -1]).tolist()):
        k, v = keys[sample, :, None, : last + 1], values[sample, :, None, : last + 1]
        grouped = q[sample].swapaxes(0, 1).reshape(len(k), -1, tokens, width)
        is_seen = np.arange(last + 1, like=q) <= positions[sample, :, None]
        with np.errstate(all="ignore"):
            p = np.where(is_seen, scale * grouped @ k.swapaxes(2, 3), -np.inf)
            softmax_forward_kernel.definition(1.0, p, 0.0, p, "accurate")
            y[sample] = (p @ v).reshape(-1, tokens, v.shape[3]).swapaxes(0, 1)
