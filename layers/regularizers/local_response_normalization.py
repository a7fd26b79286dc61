"""AlexNet's normalization over neighbouring channels."""

from __future__ import annotations

import dnnlib
from dnnlib import fn
from dnnlib.core.placeholder import Array
from dnnlib.kernels.maps import copied
from layers.layer import Dims
from layers.tensors import WholeSampleLayer


class LocalResponseNormalization(WholeSampleLayer):
    """y = x·s^−β, where s = k + α·Σx² over the channels within ⌊window_width / 2⌋.

    α is not divided by the width. The gradient is dx = dy·s^−β − 2αβ·x·Σ dy·x·s^(−β−1).
    """

    window_width: int
    lrn_alpha: float = 0.0
    lrn_beta: float = 0.0
    lrn_k: float = 0.0

    def setup_dims(self) -> Dims:
        if self.window_width < 1:
            raise ValueError(f"window_width must be at least 1, not {self.window_width}")
        return self.input_dims[0]

    def forward(self, x: Array, y: Array) -> None:
        squares, self.factor = (dnnlib.empty(x.shape, x.dtype, "C") for _ in range(2))
        dnnlib.entrywise(lambda x: x * x, x, out=squares)
        self.s = self._window_sums(squares)
        dnnlib.entrywise(lambda total: self.lrn_k + self.lrn_alpha * total, self.s, out=self.s)
        dnnlib.entrywise(lambda s: fn.power(s, -self.lrn_beta), self.s, out=self.factor)
        dnnlib.entrywise(lambda x, factor: x * factor, x, self.factor, out=y)

    def backward(self, x: Array, dy: Array, dx: Array) -> None:
        terms, gain = dnnlib.empty(x.shape, x.dtype, "C"), 2 * self.lrn_alpha * self.lrn_beta
        dnnlib.entrywise(lambda dy, x, f, s: dy * x * f / s, dy, x, self.factor, self.s, out=terms)
        dnnlib.entrywise(
            lambda dy, x, factor, total: dy * factor - gain * x * total,
            *(dy, x, self.factor, self._window_sums(terms)),
            out=dx,
        )

    def _window_sums(self, terms: Array) -> Array:
        sums = copied(terms, "C")
        for shift in range(1, min(self.window_width // 2 + 1, terms.shape[1])):
            low, high = slice(None, -shift), slice(shift, None)
            for target, source in ((low, high), (high, low)):
                total = sums[:, target]
                dnnlib.entrywise(lambda a, b: a + b, total, terms[:, source], out=total)
        return sums
