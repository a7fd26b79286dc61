"""float32 functions as branch-free polynomials. Calls into libm would stop vectorization."""

from __future__ import annotations

import math
from typing import Any

from numba import float32, int32

from dnnlib.openmp.scalar import float32_bits, float32_from_bits, fma, inline, select

# ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
_ROUNDER_BITS = 0x4B400000
_SQRT_HALF_BITS = 0x3F3504F3


@inline
def _power_of_two(n: Any) -> Any:
    return float32_from_bits(int32((n + 127) << 23))


@inline
def _split_by_ln2(x: Any) -> tuple[Any, Any]:
    """n and eʳ − 1, where x = n·ln 2 + r and |r| ≤ ln 2 / 2. The series is Taylor's."""
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    n = shifted - float32(_ROUNDER)
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    p = fma(fma(fma(fma(fma(r, 1 / 5040, 1 / 720), r, 1 / 120), r, 1 / 24), r, 1 / 6), r, 1 / 2)
    return int32(float32_bits(shifted) - _ROUNDER_BITS), fma(r * r, p, r)


@inline
def exp(x: Any) -> Any:
    """eˣ = 2ⁿ·eʳ. Scaling in two halves reaches the subnormals and infinity."""
    vanishes = x < float32(-104)
    # Masked logits are common, and computing their underflow is slow on some processors.
    n, q = _split_by_ln2(select(vanishes, float32(0), select(x > float32(89), float32(89), x)))
    half = int32(n >> 1)
    y = (q + float32(1)) * _power_of_two(half) * _power_of_two(int32(n - half))
    return select(vanishes, float32(0), y)


@inline
def log(x: Any) -> Any:
    """ln x = n·ln 2 + ln m, with m in [√½, √2) and ln m = 2·artanh((m − 1)/(m + 1))."""
    subnormal = x < float32(2.0**-126)
    bits = float32_bits(select(subnormal, x * float32(2.0**23), x))
    exponent = int32(int32(bits - _SQRT_HALF_BITS) >> 23)
    f = float32_from_bits(int32(bits - (exponent << 23))) - float32(1)
    n = float32(exponent) - select(subnormal, float32(23), 0)
    s = f / (f + float32(2))
    z = s * s
    tail = z * fma(fma(fma(z, 2 / 9, 2 / 7), z, 2 / 5), z, 2 / 3)
    y = fma(n, _LN2_HIGH, fma(n, _LN2_LOW, fma(s, tail - f, f)))  # 2s = f − s·f
    y = select(x < float32(math.inf), y, x)
    return select(x > float32(0), y, select(x == float32(0), float32(-math.inf), math.nan))
