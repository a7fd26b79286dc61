"""Rotary positions (Su et al., "RoFormer", 2021), as a layer and as a function of local arrays."""

from __future__ import annotations

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

import dnnlib
from distmat import DistTensor
from distmat.layout.blocking import axis_names
from dnnlib import fn
from dnnlib.core.placeholder import Array
from layers.dims import require_dims
from layers.layer import Dims
from layers.strategy import within_sample
from layers.tensors import TensorLayer
from operators.declared.arguments import Floats


class Rotary(TensorLayer):
    """A layer that turns pair k of the features of token t by the angle t·frequencies[k].

    x is [tokens, heads, d], or [tokens, key heads, group, d] as `Attention` takes it too. The
    product of a query and a key that were both turned then depends on their distance alone.

    The `frequencies` are by default base^(−2k/d), for all d/2 pairs. If there are n of them, the
    first 2n features are turned and the rest pass through. Pair k is the features k and n + k, as
    in transformers' Llama, or 2k and 2k + 1 if they are `interleaved`.

    `channel_groups` split the tokens, and any other groups the heads. Nothing is sent.
    """

    base: float = 10000.0
    frequencies: Floats = ()
    interleaved: bool = False

    def setup_dims(self) -> Dims:
        (dims,) = self.input_dims
        require_dims("its input", dims, len(dims) in (3, 4), "[tokens, heads, features]")
        if 2 * len(self.frequencies) > dims[-1] or not all(map(math.isfinite, self.frequencies)):
            raise ValueError(
                f"it needs a finite frequency for each pair to turn, and {dims[-1]} features have "
                f"{dims[-1] // 2} pairs; it got {len(self.frequencies)}: {list(self.frequencies)}"
            )
        given = np.array(self.frequencies, np.float64)
        self.inverse_frequencies = given if given.size else default_frequencies(self.base, dims[-1])
        return dims

    def setup_data(self) -> None:
        if self.mesh:
            by_heads = tuple(dim for dim in within_sample(self.mesh) if dim != "channel")
            self.mesh = self.mesh.merged(by_heads, heads_axis(self.input_dims[0]))

    def forward(self, x: DistTensor, y: DistTensor) -> None:
        self._turn(x, y, self.inverse_frequencies)

    def backward(self, x: DistTensor, dy: DistTensor, dx: DistTensor) -> None:
        self._turn(dy, dx, -self.inverse_frequencies)  # a rotation's transpose turns back

    def _turn(self, x: DistTensor, y: DistTensor, frequencies: NDArray[np.float64]) -> None:
        cos, sin = _tables(x.owned[1], tuple(frequencies), x.dtype)
        _turn_pairs(x.local, cos, sin, y.local, self.interleaved)


def heads_axis(dims: Dims) -> str:
    """The name of the axis after the tokens, which is that of the mesh dimension that splits it."""
    return axis_names(1 + len(dims))[2]


def default_frequencies(base: float, features: int) -> NDArray[np.float64]:
    """Return base^(−2k/features) for each pair k, in radians per token."""
    if not 0 < base < math.inf:
        raise ValueError(f"base must be a finite number above 0, such as 10000, not {base}")
    if features % 2:
        raise ValueError(
            f"{features} features make no whole pairs; use an even number, or pass frequencies "
            "for just the pairs to turn"
        )
    return float(base) ** (-np.arange(0, features, 2, dtype=np.float64) / features)


def rotate(
    x: Array, positions: Array, frequencies: Array, out: Array, interleaved: bool = False
) -> None:
    """Compute what `Rotary` does, for tokens at any `positions` of (samples or 1, tokens).

    x and `out` are local arrays of (samples, tokens, ..., d) that do not overlap.

    >>> x, y = np.array([[[1.0, 0.0]]]), np.empty((1, 1, 2))
    >>> rotate(x, np.array([[3]]), np.array([np.pi / 6]), y)
    >>> y.round(6)
    array([[[0., 1.]]])
    """
    cos, sin = (dnnlib.empty((*positions.shape, len(frequencies)), x.dtype, "C") for _ in range(2))
    dnnlib.entrywise(
        lambda t, f: (fn.cos(t * f), fn.sin(t * f)),
        *(positions[..., None], frequencies),
        out=(cos, sin),
    )
    _turn_pairs(x, cos, sin, out, interleaved)


@lru_cache(maxsize=16)  # all blocks of a model share them
def _tables(tokens: range, frequencies: Floats, dtype: np.dtype[np.floating]) -> tuple[Array, ...]:
    angles = np.outer(tokens, frequencies)[None]
    return np.cos(angles).astype(dtype), np.sin(angles).astype(dtype)


def _turn_pairs(x: Array, cos: Array, sin: Array, y: Array, interleaved: bool) -> None:
    """Turn each pair by the angles of these tables, which are (samples or 1, tokens, pairs)."""
    n, for_all_heads = cos.shape[-1], (slice(None), slice(None), *[None] * (x.ndim - 3))
    first = slice(0, 2 * n, 2) if interleaved else slice(0, n)
    second = slice(1, 2 * n, 2) if interleaved else slice(n, 2 * n)
    dnnlib.entrywise(
        lambda a, b, cos, sin: (a * cos - b * sin, b * cos + a * sin),
        *(x[..., first], x[..., second], cos[for_all_heads], sin[for_all_heads]),
        out=(y[..., first], y[..., second]),
    )
    if 2 * n < x.shape[-1]:
        dnnlib.copy(x[..., 2 * n :], y[..., 2 * n :])
