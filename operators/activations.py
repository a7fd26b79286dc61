"""Activation functions. Relu and its kin are layers, as in LBANN."""

from __future__ import annotations

import math

from dnnlib import fn
from dnnlib.expression import Expr
from operators.operator import Operator

_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR
SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


class Gelu(Operator):
    """GELU in its tanh form: x·(1 + tanh u)/2 = x·σ(2u), where u = √(2/π)·(x + 0.044715·x³)."""

    type = "gaussian error linear unit"

    def forward(self, x: Expr) -> Expr:
        y = x / (1 + fn.exp(x * (-_GELU_LINEAR - _GELU_CUBIC * x * x)))
        return fn.where(x == -fn.inf, 0.0, y)

    def backward(self, x: Expr, dy: Expr) -> Expr:
        e = fn.exp(-abs(x * (_GELU_LINEAR + _GELU_CUBIC * x * x)))
        r = 1 / (1 + e)
        bump = fn.where(e == 0, 0.0, e * r * r * x * (_GELU_LINEAR + 3 * _GELU_CUBIC * x * x))
        return dy * (fn.where(x < 0, e * r, r) + bump)


class GeluErf(Operator):
    """GELU in its exact form, PyTorch's default: x·Φ(x), where Φ(x) = (1 + erf(x/√2))/2."""

    type = "exact gaussian error linear unit"

    def forward(self, x: Expr) -> Expr:
        return fn.where(x == -fn.inf, 0.0, x * _normal_cdf(x))

    def backward(self, x: Expr, dy: Expr) -> Expr:
        density = fn.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
        return dy * (_normal_cdf(x) + fn.where(density == 0, 0.0, x * density))


class Silu(Operator):
    """The sigmoid linear unit x·σ(x), also called swish."""

    type = "sigmoid linear unit"

    def forward(self, x: Expr) -> Expr:
        return _silu_and_slope(x)[0]

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return dy * _silu_and_slope(x)[1]


class Swiglu(Operator):
    """Silu(gate)·up, the middle of a gated MLP (Shazeer, 2020). Backprop needs only its inputs."""

    type = "swish-gated linear unit"

    def forward(self, gate: Expr, up: Expr) -> Expr:
        return _silu_and_slope(gate)[0] * up

    def backward(self, gate: Expr, up: Expr, dy: Expr) -> tuple[Expr, Expr]:
        value, slope = _silu_and_slope(gate)
        return dy * up * slope, dy * value


class Sigmoid(Operator):
    """The logistic σ(x), clipped to a machine epsilon from 0 and 1, with no gradient if clipped."""

    type = "sigmoid"

    def forward(self, x: Expr) -> Expr:
        return fn.clip(fn.sigmoid(x), fn.epsilon(x), 1 - fn.epsilon(x))

    def backward(self, x: Expr, dy: Expr) -> Expr:
        small = fn.sigmoid(-abs(x))
        return fn.where(small <= fn.epsilon(x), 0.0, dy * small * (1 - small))

    def backward_from_output(self, y: Expr, dy: Expr) -> Expr:
        return fn.where(fn.minimum(y, 1 - y) <= fn.epsilon(y), 0.0, dy * y * (1 - y))


class LogSigmoid(Operator):
    type = "log sigmoid"

    def forward(self, x: Expr) -> Expr:
        return -softplus(-x)

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return dy * fn.sigmoid(-x)


class Softplus(Operator):
    type = "softplus"

    def forward(self, x: Expr) -> Expr:
        return softplus(x)

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return dy * fn.sigmoid(x)


class Softsign(Operator):
    type = "softsign"

    def forward(self, x: Expr) -> Expr:
        return fn.where(fn.isinf(x), fn.sign(x), x / (1 + abs(x)))

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return dy / (1 + abs(x)) ** 2


class Selu(Operator):
    type = "SELU"

    def forward(self, x: Expr) -> Expr:
        return SELU_SCALE * fn.where(x > 0, x, SELU_ALPHA * fn.expm1(x))

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return dy * SELU_SCALE * fn.where(x > 0, 1.0, SELU_ALPHA * fn.exp(x))


class Clamp(Operator):
    """Clip x to [min, max]. The gradient is 0 on the bounds and beyond them."""

    type = "clamp"

    min: float = 0.0
    max: float = 1.0

    def check_arguments(self) -> None:
        super().check_arguments()
        if not self.min <= self.max:
            raise ValueError(f"Clamp needs min ≤ max, not {self.min} and {self.max}; swap them")

    def forward(self, x: Expr) -> Expr:
        return fn.clip(x, self.min, self.max)

    def backward(self, x: Expr, dy: Expr) -> Expr:
        return fn.where((x > self.min) & (x < self.max), dy, 0.0)


def _silu_and_slope(x: Expr) -> tuple[Expr, Expr]:
    """Return x·σ(x) and σ(x) + x·σ(x)·σ(−x), from one exponential and one division."""
    e = fn.exp(-abs(x))
    r = 1 / (1 + e)
    sigmoid, small = fn.where(x < 0, e * r, r), fn.where(e == 0, 0.0, x * e * r)
    return fn.where(x < 0, small, x * r), sigmoid + small * r


def _normal_cdf(x: Expr) -> Expr:
    return 0.5 + 0.5 * fn.erf(x * math.sqrt(0.5))


def softplus(x: Expr) -> Expr:
    """Return ln(1 + eˣ), without overflow."""
    return fn.maximum(x, 0.0) + fn.log1p(fn.exp(-abs(x)))
