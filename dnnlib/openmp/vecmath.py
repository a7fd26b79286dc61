"""float32 exponentials, logarithms and their kin, as branch-free polynomials.

Calls into libm would stop vectorization. Each function here is within 4 ulp over all of float32.
Fitted coefficients minimize the largest error on the interval that their comment names.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numba import float32, float64, int32

from dnnlib.openmp.scalar import float32_bits, float32_from_bits, fma, inline, polynomial, select

ZERO, HALF, ONE, TWO, INF = map(float32, (0, 0.5, 1, 2, math.inf))

# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_ROUNDER_BITS = 0x4B400000
_SQRT_HALF_BITS = 0x3F3504F3

# (eʳ − 1 − r) / r² for |r| ≤ ln 2 / 2
_EXPM1 = (0.5, 0.16666545, 0.0416662917, 0.00836636499, 0.00139460329)
# 2·artanh(s) / s in s², by Taylor
_ARTANH = tuple(2 / k for k in range(1, 15, 2))
_ARTANH_TAIL = _ARTANH[1:5]
# erf(x) / x − 1 in x² ≤ 1, and ln erfc(x) in x − 1 ≤ 3
_ERF_NEAR = (
    *(0.128379166, -0.37612626, 0.112836003, -0.0268544443),
    *(0.00518953521, -0.000802084105, 7.8891193e-05),
)
_ERF_FAR = (
    *(-1.84960556, -2.63896561, -0.843135357, -0.0414245799),
    *(0.00974940229, -0.00171366229, 0.000154241716),
)
# erfinv(x) / x, with w = −ln(1 − x²): in w − 2.5 for w ≤ 5, and in √w − 3 beyond
_ERFINV_NEAR = (
    *(1.50140941, 0.24664028, -0.00417738687, -0.0012527419, 0.000218344445),
    *(-4.96334769e-06, -3.46270485e-06, 4.66170661e-07, 2.32326443e-08, -8.79105677e-09),
)
_ERFINV_FAR = (
    *(2.83297682, 1.00167406, 0.00943893567, -0.00762166921, 0.00573946349),
    *(-0.00367565476, 0.00134913449, 0.000102701837, -0.000200127441),
)


@inline
def _power_of_two(n: Any) -> Any:
    return float32_from_bits(int32((n + 127) << 23))


@inline
def _split_by_ln2(x: Any) -> tuple[Any, Any]:
    """n and eʳ − 1, where x = n·ln 2 + r and |r| ≤ ln 2 / 2."""
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    n = shifted - float32(_ROUNDER)
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    return int32(float32_bits(shifted) - _ROUNDER_BITS), fma(r * r, polynomial(r, _EXPM1), r)


@inline
def _at_most(x: Any, limit: float) -> Any:
    """NaN stays NaN."""
    return select(x > float32(limit), float32(limit), x)


@inline
def exp(x: Any) -> Any:
    """eˣ = 2ⁿ·eʳ. Scaling in two halves reaches the subnormals and infinity."""
    vanishes = x < float32(-104)
    # Masked logits are common, and computing their underflow is slow on some processors.
    n, q = _split_by_ln2(select(vanishes, ZERO, _at_most(x, 89)))
    half = int32(n >> 1)
    y = (q + ONE) * _power_of_two(half) * _power_of_two(int32(n - half))
    return select(vanishes, ZERO, y)


@inline
def exp_below_one(x: Any) -> Any:
    """eˣ for x ≤ 0, in fewer steps. From x = −87.7 down it gives 0."""
    n, q = _split_by_ln2(select(x < float32(-88), float32(-88), x))
    scale = _power_of_two(n)  # whose bits are those of 0 for n = −127
    return fma(q, scale, scale)


@inline
def expm1(x: Any) -> Any:
    """eˣ − 1 = 2ⁿ·(eʳ − 1) + (2ⁿ − 1), in halves so that 2ⁿ does not overflow first."""
    n, q = _split_by_ln2(-_at_most(-_at_most(x, 89), 20))
    scale = _power_of_two(int32(n - 1))
    return select(abs(x) < float32(2.0**-30), x, TWO * fma(scale, q, scale - HALF))


@inline
def _split_exponent(x: Any) -> tuple[Any, Any]:
    """n and m − 1, where a positive x is 2ⁿ·m with m in [√½, √2)."""
    subnormal = x < float32(2.0**-126)
    bits = float32_bits(select(subnormal, x * float32(2.0**23), x))
    exponent = int32(int32(bits - _SQRT_HALF_BITS) >> 23)
    f = float32_from_bits(int32(bits - (exponent << 23))) - ONE
    return float32(exponent) - select(subnormal, float32(23), 0), f


@inline
def _with_ends(x: Any, logarithm: Any) -> Any:
    below = select(x == ZERO, -INF, math.nan)
    return select(x > ZERO, select(x < INF, logarithm, x), below)


@inline
def log(x: Any) -> Any:
    """ln x = n·ln 2 + ln m, and ln m = 2·artanh((m − 1)/(m + 1))."""
    n, f = _split_exponent(x)
    s = f / (f + TWO)
    tail = s * s * polynomial(s * s, _ARTANH_TAIL)
    return _with_ends(x, fma(n, _LN2_HIGH, fma(n, _LN2_LOW, fma(s, tail - f, f))))  # 2s = f − s·f


@inline
def log1p(x: Any) -> Any:
    """ln u, plus what rounding u = 1 + x has lost."""
    u = ONE + x
    lost = select((u > ZERO) & (u < float32(2.0**24)), (x - (u - ONE)) / u, 0)
    return select(u == ONE, x, log(u) + lost)


@inline
def power(a: Any, b: Any) -> Any:
    """±exp(b·ln|a|). An error in the exponent is magnified, so that is a float64."""
    n, f = _split_exponent(abs(a))
    s = float64(f) / (f + 2.0)
    exponent = b * _with_ends(abs(a), fma(s, polynomial(s * s, _ARTANH), n * math.log(2)))
    high = float32(exponent)
    y = exp(high) * (ONE + select(abs(high) < float32(128), float32(exponent - high), 0))
    y = select((b == ZERO) | (a == ONE) | ((a == -ONE) & (abs(b) == INF)), ONE, y)
    whole, odd = np.trunc(b) == b, np.trunc(b * HALF) != b * HALF
    y = select(whole & odd, math.copysign(y, a), y)
    return select((a < ZERO) & (a > -INF) & ~whole, float32(math.nan), y)


@inline
def tanh(x: Any) -> Any:
    """(e²ˣ − 1) / (e²ˣ + 1)."""
    n, q = _split_by_ln2(_at_most(TWO * abs(x), 20))
    e = fma(_power_of_two(n), q, _power_of_two(n) - ONE)
    return math.copysign(e / (e + TWO), x)


@inline
def sinh(x: Any) -> Any:
    """Far out it is eˣ/2, taken as two factors because eˣ overflows first."""
    far = abs(x) > float32(20)
    e = expm1(select(far, HALF, ONE) * abs(x))
    return math.copysign(select(far, HALF * (e + ONE) * (e + ONE), HALF * (e + e / (e + ONE))), x)


@inline
def cosh(x: Any) -> Any:
    far = abs(x) > float32(20)
    e = exp(select(far, HALF, ONE) * abs(x))
    return select(far, HALF * e * e, HALF * e + HALF / e)


@inline
def _log_of_sum(a: Any, near: Any) -> Any:
    """ln(1 + near), or ln 2a where a² would overflow."""
    far = a > float32(2.0**30)
    return log1p(select(far, a, near)) + select(far, float32(math.log(2)), 0)


@inline
def arcsinh(x: Any) -> Any:
    a = abs(x)
    return math.copysign(_log_of_sum(a, a + a * a / (ONE + math.sqrt(fma(a, a, 1)))), x)


@inline
def arccosh(x: Any) -> Any:
    t = select(x >= ONE, x - ONE, math.nan)
    return _log_of_sum(x, t + math.sqrt(fma(t, t, t + t)))


@inline
def arctanh(x: Any) -> Any:
    a = select(abs(x) <= ONE, abs(x), math.nan)
    return math.copysign(HALF * log1p(TWO * a / (ONE - a)), x)


@inline
def erf(x: Any) -> Any:
    a = _at_most(abs(x), 4)
    near = fma(a, polynomial(a * a, _ERF_NEAR), a)
    far = ONE - exp_below_one(polynomial(a - ONE, _ERF_FAR))
    return math.copysign(select(a < ONE, near, far), x)


@inline
def erfinv(x: Any) -> Any:
    """The change of variable is from Giles, "Approximating the erfinv function" (2011)."""
    w = -log((ONE - x) * (ONE + x))
    near = polynomial(w - float32(2.5), _ERFINV_NEAR)
    far = polynomial(math.sqrt(w) - float32(3), _ERFINV_FAR)
    return x * select(w < float32(5), near, select(w == INF, w, far))
