import importlib
import itertools
import sys

import numpy as np
import pytest
import threadpoolctl
from numpy.testing import assert_allclose, assert_array_equal

import dnnlib
from dnnlib.recording.program import Plan, Program
from dnnlib.recording.tape import Recording
from tests.support import jobs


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


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 3e-4), (np.float64, 1e-12)])
@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("name", ["panels", "thin"])
def test_our_own_products_with_every_edge(monkeypatch, rng, dtype, tolerance, threads, name):
    """They are called directly, since only some processors and shapes would take them."""
    panels = importlib.import_module(f"dnnlib.openmp.{name}")
    monkeypatch.setattr("dnnlib.core.threads._count", threads)
    sizes = (6, 6, 1), (64, 12, 16), (203, 7, 67), (70, 1033, 33), (131, 20, 1541)
    for (m, n, k), *orders in itertools.product(sizes, "FC", "FC", "FC"):
        frames = [
            np.full((height + 3, width + 3), np.nan, dtype, order)
            for (height, width), order in zip([(m, k), (k, n), (m, n)], orders, strict=True)
        ]
        a, b, c = (frame[1:-2, 2:-1] for frame in frames)
        a[...], b[...] = rng.normal(size=a.shape), rng.normal(size=b.shape)
        expected = a.astype(float) @ b
        panels.prepare(1, a, b, 0, c)()
        assert_allclose(c, expected, atol=tolerance)
        panels.prepare(-0.5, a, b, 2, c)()
        assert_allclose(c, 1.5 * expected, atol=2 * tolerance)
        assert np.isnan(frames[2]).sum() == frames[2].size - c.size


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 3e-4), (np.float64, 1e-12)])
@pytest.mark.parametrize("threads", [1, 3])
def test_a_few_vectors_with_a_large_matrix(backend, monkeypatch, rng, dtype, tolerance, threads):
    monkeypatch.setattr("dnnlib.core.threads._count", threads)
    sizes = (1, 1024, 64), (3, 67, 771), (7, 773, 71), (517, 1, 130), (130, 2, 517)
    for (m, n, k), *orders, margin in itertools.product(sizes, "FC", "FC", "FC", (0, 1)):
        frames = [
            np.full((height + margin, width + margin), np.nan, dtype, order)
            for (height, width), order in zip([(m, k), (k, n), (m, n)], orders, strict=True)
        ]
        a, b, c = (frame[margin:, margin:] for frame in frames)
        a[...], b[...] = rng.normal(size=a.shape), rng.normal(size=b.shape)
        dnnlib.gemm(-0.5, a, b, 0, c)
        assert_allclose(c, -0.5 * a.astype(float) @ b, atol=tolerance)
        assert np.isnan(frames[2]).sum() == frames[2].size - c.size


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float64, 1e-12)])
@pytest.mark.parametrize("size", [(520, 512, 32), (1001, 301, 7), (70, 4001, 200), (30, 20, 5)])
def test_a_gradient_is_applied_while_it_is_made(backend, rng, dtype, tolerance, size):
    m, n, k = size
    dy, x, w, v = (
        np.array(rng.normal(size=s), dtype, order="F") for s in [(m, k), (n, k), *[(m, n)] * 2]
    )
    velocity = 0.5 * v + dy.astype(float) @ x.T
    expected, rate = w - 0.25 * velocity, np.array(0.0)
    with Recording() as recording:
        dnnlib.gemm(1, dy, x.T, 0, g := dnnlib.empty((m, n), dtype))
        dnnlib.entrywise(
            lambda w, g, v, r: (w - r * (v / 2 + g), v / 2 + g), w, g, v, rate, out=(w, v)
        )
    program, rate[()] = Program(Plan(recording)), 0.25
    program()
    assert [call.kernel.name for call in program.calls] == ["gemm_and_map"]
    assert_allclose(v, velocity, atol=tolerance)
    assert_allclose(w, expected, atol=tolerance)


def test_a_gradient_from_strided_vectors_or_with_a_view_of_itself(rng):
    x, y = rng.random((64, 3), np.float32), rng.random((3, 64), np.float32)
    for a, b, is_viewed in (x[:, :1], y[:1], False), (x[:, 0, None], y[:1], False), (x, y, True):
        w = np.zeros((64, 64), np.float32)
        with Recording() as recording:
            dnnlib.gemm(1, a, b, 0, g := dnnlib.empty(w.shape, w.dtype, "C"))
            dnnlib.entrywise(np.multiply, g, g[5, 5, ...] if is_viewed else 1, out=w)
        Program(Plan(recording))()
        assert_allclose(w, a @ b * ((a @ b)[5, 5] if is_viewed else 1), rtol=1e-5)


def test_a_large_product_keeps_an_infinity_to_its_own_column(backend, rng):
    a, b = (rng.random(shape, np.float32) + 1 for shape in [(1021, 300), (300, 256)])
    b[7, 5], c = np.inf, np.empty((1021, 256), np.float32, "F")
    dnnlib.gemm(1, a, b, 0, c)
    with np.errstate(invalid="ignore"):
        assert_allclose(c, a.astype(float) @ b, rtol=1e-5)


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ({"NUMBA_CPU_NAME": "generic"}, False),
        ({"NUMBA_CPU_FEATURES": "+avx512f,-sse4a"}, False),
        ({"NUMBA_CPU_FEATURES": "-avx512f,+sse4a"}, False),
        ({"NUMBA_CPU_FEATURES": "+avx512f,+sse4a"}, True),
    ],
)
def test_panels_are_chosen_only_where_they_are_faster(setting, expected):
    code = "from dnnlib.openmp import microkernel; print(microkernel.SUITS_THIS_PROCESSOR)"
    assert jobs.call([sys.executable, "-c", code], env=setting).stdout == f"{expected}\n"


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
