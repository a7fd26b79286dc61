"""The vectorized float32 functions against float64, in units in the last place.

The suite takes every 1,021st float32. `python -m tests.dnnlib.test_vecmath` takes them all.
"""

import math
import sys

import numpy as np
import pytest

import dnnlib
from dnnlib import fn

NAMES = "exp expm1 log log1p sinh cosh tanh arcsinh arccosh arctanh erf erfinv"
NAMES = f"{NAMES} sin cos tan arcsin arccos arctan".split()
EDGES = np.float32([0, 1, 0.5, 2, 3, 0.25, 1e-45, 2**-126, 2**24, 3.4028235e38, np.inf, np.nan])
EDGES = np.concatenate([EDGES, -EDGES])


def computed(function, *operands):
    out = np.empty(np.broadcast(*operands).shape, operands[0].dtype)
    dnnlib.entrywise(function, *operands, out=out, backend="openmp")
    return out


def ulps(found, exact):
    """The largest error. NaN, infinity and the sign of zero must match outright."""
    rounded = exact.astype(np.float32)
    assert np.array_equal(np.isnan(found), np.isnan(exact))
    assert np.array_equal(np.signbit(found[exact == 0]), np.signbit(exact[exact == 0]))
    found, exact = (np.clip(x.astype(np.float64), -(2.0**128), 2.0**128) for x in (found, exact))
    spacing = np.spacing(np.minimum(abs(rounded), np.float32(2**127)))
    return np.nanmax(abs(found - exact) / spacing, initial=0)


def worst_error(name, x):
    with np.errstate(all="ignore"):
        wide = x.astype(np.float64)
        # In float64, fn.erf is libm's, and fn.erfinv is checked against it below.
        exact = getattr(np, name)(wide) if hasattr(np, name) else computed(getattr(fn, name), wide)
        return ulps(computed(getattr(fn, name), x), exact)


@pytest.mark.parametrize("name", NAMES)
def test_within_4_ulp(name):
    spread = np.arange(0, 2**32, 1021).astype(np.uint32).view(np.float32)
    near_one = np.float32(1) + np.arange(-4096, 4096, dtype=np.float32) * np.float32(2**-24)
    assert worst_error(name, np.concatenate([spread, EDGES, near_one, -near_one])) <= 4


def test_power_within_4_ulp(rng):
    a = np.exp(rng.uniform(-10, 10, 10**6) * rng.random(10**6) ** 4).astype(np.float32)
    with np.errstate(all="ignore"):
        b = (rng.uniform(-110, 95, a.size) / np.log(a)).astype(np.float32)
        for base, exponent in ((a, b), (-a, b.round()), (EDGES[:, None], EDGES)):
            exact = base.astype(np.float64) ** exponent
            assert ulps(computed(fn.power, base, exponent), exact) <= 4


def test_erfinv_inverts_erf_in_float64(backend):
    x = np.concatenate(
        [np.logspace(-300, -1, 50), np.linspace(0.1, 0.9, 50), 1 - 0.5 ** np.arange(54)[2:]]
    )
    dnnlib.entrywise(fn.erfinv, x, out=(y := np.empty_like(x)))
    np.testing.assert_allclose([math.erf(v) for v in y], x, rtol=1e-15)
    np.testing.assert_allclose([math.erfc(v) for v in y], 1 - x, rtol=2e-14)


if __name__ == "__main__":
    for name in sys.argv[1:] or NAMES:
        batches = (np.arange(k << 20, (k + 1) << 20, dtype=np.uint32) for k in range(2**12))
        print(name, max(worst_error(name, bits.view(np.float32)) for bits in batches), flush=True)
