"""float32 trigonometry as branch-free polynomials, within 4 ulp like those of `vecmath`."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

from numba import float32, float64, int32

from dnnlib.openmp.scalar import exact_fma, float64_bits, fma, inline, polynomial, select
from dnnlib.openmp.vecmath import HALF, ONE, TWO, ZERO

_TWO_OVER_PI = Fraction(0xA2F9836E4E441529FC2757D1F534DDC0DB6295993C439041FE5163AB, 2**224)
_ROUNDER = 1.5 * 2**52

# (sin r − r) / r³ and cos r in r², by Taylor
_SINE = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(1, 5))
_COSINE = tuple((-1) ** k / math.factorial(2 * k) for k in range(6))
# (arctan x − x) / x³ in x² ≤ 1, and (arcsin x − x) / x³ in x² ≤ ¼
_ARCTAN = (
    *(-0.333333105, 0.199988782, -0.142675847, 0.109690011, -0.0845101252),
    *(0.0587499961, -0.0319492854, 0.0113205239, -0.0018827836),
)
_ARCSIN = (0.166667253, 0.0749620646, 0.0453724228, 0.0246093366, 0.0415028855)


def _window(skipped_bits: int) -> tuple[float, float]:
    """2/π without its leading bits, as the sum of two floats."""
    rest = _TWO_OVER_PI % Fraction(1, 2**skipped_bits)
    return float(rest), float(rest - Fraction(float(rest)))


_W0, _W1, _W2, _W3, _W4 = map(_window, range(0, 120, 24))


@inline
def _in_window(a: Any, part: int) -> Any:
    lower = select(a < 2.0**49, _W0[part], select(a < 2.0**73, _W1[part], _W2[part]))
    return select(a < 2.0**97, lower, select(a < 2.0**121, _W3[part], _W4[part]))


@inline
def _quadrant(x: Any) -> tuple[Any, Any, Any]:
    """k mod 4, sin r and cos r, where |x| = k·π/2 + r and |r| ≤ π/4.

    As in Payne and Hanek's reduction, a large x skips the bits of 2/π that add whole turns.
    """
    a = float64(abs(x))
    high, low = _in_window(a, 0), _in_window(a, 1)
    shifted = a * high + _ROUNDER
    r = float32(fma(a, low, exact_fma(a, high, _ROUNDER - shifted)) * (math.pi / 2))
    sine = fma(r * r * r, polynomial(r * r, _SINE), r)
    return int32(float64_bits(shifted)), sine, polynomial(r * r, _COSINE)


@inline
def _turned(k: Any, sine: Any, cosine: Any) -> Any:
    y = select(k & 1 == 1, cosine, sine)
    return select(k & 2 == 2, -y, y)


@inline
def sin(x: Any) -> Any:
    k, sine, cosine = _quadrant(x)
    return math.copysign(ONE, x) * _turned(k, sine, cosine)


@inline
def cos(x: Any) -> Any:
    k, sine, cosine = _quadrant(x)
    return _turned(k + 1, sine, cosine)


@inline
def tan(x: Any) -> Any:
    k, sine, cosine = _quadrant(x)
    return math.copysign(ONE, x) * _turned(k, sine, cosine) / _turned(k + 1, sine, cosine)


@inline
def arctan(x: Any) -> Any:
    """Beyond 1 it is π/2 − arctan(1/x)."""
    far = abs(x) > ONE
    a = select(far, ONE / abs(x), abs(x))
    y = fma(a * a * a, polynomial(a * a, _ARCTAN), a)
    return math.copysign(select(far, float32(math.pi / 2) - y, y), x)


@inline
def _small_arcsin(x: Any) -> tuple[Any, Any]:
    """Whether |x| > ½, and arcsin √((1 − |x|)/2) if so, else arcsin |x|."""
    far = abs(x) > HALF
    z = select(far, HALF * (ONE - abs(x)), x * x)
    a = select(far, math.sqrt(z), abs(x))
    return far, fma(a * z, polynomial(z, _ARCSIN), a)


@inline
def arcsin(x: Any) -> Any:
    far, y = _small_arcsin(x)
    return math.copysign(select(far, fma(y, -2, math.pi / 2), y), x)


@inline
def arccos(x: Any) -> Any:
    far, y = _small_arcsin(x)
    at_an_end = select(x > ZERO, TWO * y, fma(y, -2, math.pi))
    return select(far, at_an_end, float32(math.pi / 2) - math.copysign(y, x))
