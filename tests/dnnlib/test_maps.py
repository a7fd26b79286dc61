import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dnnlib
from dnnlib import fn

VIEWS = {
    "column-major": lambda a: np.asfortranarray(a[:37, :21]),
    "row-major": lambda a: np.ascontiguousarray(a[:37, :21]),
    "leading dimension": lambda a: a[2:39, 1:22],
    "strided": lambda a: a[:111:3, 41::-2],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_entrywise_follows_strides_and_stays_inside(backend, rng, view, dtype):
    x, y = (VIEWS[view](np.asfortranarray(rng.normal(size=(120, 50)), dtype)) for _ in range(2))
    frame = np.full((41, 25), 7, dtype, order="F")
    dnnlib.entrywise(lambda x, y: fn.where(x > y, x, 2 * y + 1), x, y, out=frame[2:-2, 2:-2])
    expected = np.pad(np.where(x > y, x, 2 * y + 1), 2, constant_values=7)
    assert_array_equal(frame, expected)


def test_operands_broadcast_and_outputs_may_be_operands(backend, rng):
    x, row, col = rng.normal(size=(5, 4)), rng.normal(size=(1, 4)), rng.normal(size=(5, 1))
    scalar, y, expected = np.array(3.0), np.empty((5, 4)), (x * row + col, 3 * x)
    dnnlib.entrywise(lambda x, r, c, s: (x * r + c, s * x), x, row, col, scalar, out=(x, y))
    assert_allclose((x, y), expected, rtol=1e-15)


def test_threads_cover_every_entry_once(backend):
    x = np.arange(300_007, dtype=np.float32)
    dnnlib.entrywise(lambda x: x + 1, x, out=x)
    assert_array_equal(x, np.arange(1, 300_008))


@pytest.mark.parametrize("op", ["sum", "max", "min"])
@pytest.mark.parametrize("axis", [0, 1, (0, 1)])
def test_reduce_matches_numpy(backend, rng, op, axis):
    x = np.asfortranarray(rng.normal(size=(301, 203)))
    expected = getattr(np, op)(x * x - x, axis=axis, keepdims=True)
    out = np.full_like(expected, np.nan)
    dnnlib.reduce(lambda x: x * x - x, x, out=out, op=op)
    assert_allclose(out, expected, rtol=1e-12)


@pytest.mark.parametrize(("op", "neutral"), [("sum", 0), ("max", -np.inf), ("min", np.inf)])
def test_reducing_nothing_gives_the_neutral_element_and_nan_wins(backend, op, neutral):
    out = np.empty((1, 2))
    dnnlib.reduce(lambda x: x, np.empty((0, 2)), out=out, op=op)
    assert_array_equal(out, [[neutral] * 2])
    x = np.ones((100, 2), order="F")
    x[57, 0] = np.nan
    dnnlib.reduce(lambda x: x, x, out=out, op=op)
    assert np.isnan(out).tolist() == [[True, False]]


def splitmix(state, counter):
    z = (state + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


@pytest.mark.parametrize(("dtype", "bits"), [(np.float32, 24), (np.float64, 53)])
def test_random_numbers_are_splitmix64_on_every_backend(backend, dtype, bits):
    assert splitmix(0, 0) == 0xE220A8397B1DCDAF  # the generator's well-known first output
    out = np.empty(50, dtype)
    dnnlib.entrywise(lambda i: fn.uniform(42, i), np.arange(50), out=out)
    assert out.tolist() == [
        (splitmix(splitmix(0, 42), i) >> 64 - bits) / 2**bits for i in range(50)
    ]


def test_normal_numbers_have_the_right_moments(backend):
    z = np.empty(200_000)
    dnnlib.entrywise(lambda i: fn.normal(1, i), np.arange(len(z)), out=z)
    moments = [z.mean(), (z**2).mean(), (z**4).mean() / 3, (z[1:] * z[:-1]).mean()]
    assert_allclose(moments, [0, 1, 1, 0], atol=0.02)
