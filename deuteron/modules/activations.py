"""Activation functions made of entry-wise layers, which fuse into one loop."""

from __future__ import annotations

import math

from deuteron.modules.building import Builder
from layers import Layer

_new = Builder()


def Gelu(x: Layer) -> Layer:
    """x·Φ(x) = x·(1 + erf(x/√2))/2, the exact form. The layer called Gelu is the tanh form."""
    erf = _new.Erf(_new.Scale(x, constant=math.sqrt(0.5)))
    return _new.Multiply(x, _new.Scale(_new.AddConstant(erf, constant=1), constant=0.5))


def Gelu_approx(x: Layer) -> Layer:
    """x·(1 + tanh u)/2, where u = √(2/π)·(x + 0.044715·x³)."""
    return _new.Gelu(x)


def Silu(x: Layer) -> Layer:
    """x·σ(x), also called swish."""
    return _new.Multiply(x, _new.Sigmoid(x))
