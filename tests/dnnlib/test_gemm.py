import itertools

import numpy as np
import pytest
import threadpoolctl
from numpy.testing import assert_allclose, assert_array_equal

import dnnlib


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float64, 1e-12)])
@pytest.mark.parametrize("size", [(1, 1, 1), (5, 1, 3), (1, 7, 3), (130, 70, 90), (512, 33, 20)])
def test_gemm_in_every_orientation(backend, rng, dtype, tolerance, size):
    m, n, k = size
    for orders in itertools.product("FC", repeat=3):
        shapes = (m, k), (k, n), (m, n)
        a, b, c = (
            np.array(rng.normal(size=s), dtype, order=o)
            for s, o in zip(shapes, orders, strict=True)
        )
        expected = 2 * a.astype(float) @ b - 0.5 * c
        dnnlib.gemm(2, a, b, -0.5, c)
        assert_allclose(c, expected, atol=tolerance)


def test_gemm_takes_views_that_no_blas_can(backend, rng):
    a, b, frame = rng.normal(size=(12, 12)), rng.normal(size=(6, 9)), np.zeros((8, 8))
    dnnlib.gemm(1, a[::3, ::2], b[:, ::-3], 0, frame[2:6, 1:4])
    assert_allclose(frame, np.pad(a[::3, ::2] @ b[:, ::-3], [(2, 2), (1, 4)]), atol=1e-12)


@pytest.mark.parametrize("k", [0, 4])
def test_beta_zero_never_reads_the_output(backend, k):
    c = np.full((3, 2), np.nan, np.float32)
    dnnlib.gemm(1, np.ones((3, k), np.float32), np.ones((k, 2), np.float32), 0, c)
    assert_array_equal(c, np.full((3, 2), k))


def test_users_get_their_blas_threads_back(backend):
    def counts():
        return [
            pool["num_threads"]
            for pool in threadpoolctl.threadpool_info()
            if pool["user_api"] == "blas"
        ]

    with threadpoolctl.threadpool_limits(3, "blas"):
        before = counts()
        dnnlib.gemm(1, np.ones((99, 99)), np.ones((99, 99)), 0, np.empty((99, 99)))
        assert counts() == before


def test_gemm_refuses_what_would_corrupt_memory():
    a = np.ones((3, 3))
    with pytest.raises(ValueError, match="cannot multiply"):
        dnnlib.gemm(1, a, a[:2], 0, a.copy())
    with pytest.raises(TypeError, match="one dtype"):
        dnnlib.gemm(1, a, a.astype(np.float32), 0, a.copy())
    with pytest.raises(ValueError, match="overlaps"):
        dnnlib.gemm(1, a, a, 0, a)
