"""Winograd's convolution, against the plain definition in float64."""

import sys

import numpy as np
import pytest

import deuteron as lbann
import dnnlib
from distmat import simulate
from dnnlib.kernels import convolution
from dnnlib.kernels.window import Window
from dnnlib.recording.tape import Recording
from tests.support import jobs, windows

# Samples, channels, filters, extents, and the padding before and after.
CASES = {
    "many tiles": (5, 16, 32, (13, 10), (1, 1), (1, 1)),
    "few tiles, in chunks": (3, 80, 144, (8, 7), (1, 1), (1, 1)),
    "no padding": (7, 32, 16, (22, 9), (0, 0), (0, 0)),
    "uneven padding": (6, 48, 48, (9, 11), (3, 0), (0, 2)),
    "tiles of 2": (40, 64, 64, (2, 2), (1, 1), (1, 1)),
    "wide": (16, 1024, 64, (4, 4), (1, 1), (1, 1)),
    "volumes": (1, 16, 32, (11, 12, 15), (1, 1, 1), (1, 1, 1)),
    "deep volumes": (2, 256, 32, (8, 8, 8), (1, 0, 1), (1, 2, 1)),
}


def passes(x, w, bias, dy, window):
    y, dx, dw = (np.full(a.shape, np.nan, a.dtype) for a in (dy, x, w))
    convolution.forward(x, w, bias, y, window)
    convolution.backward_data(dy, w, dx, window)
    convolution.backward_filter(x, dy, dw, window)
    return y, dx, dw


def problem(n, c, k, extents, before, after):
    rng, ones = np.random.default_rng(0), (1,) * len(extents)
    window = Window((3,) * len(extents), ones, ones, before, after)
    shapes = (n, c, *extents), (k, c, *window.size), (k,), (n, k, *window.output_extents(extents))
    x, *rest = (rng.standard_normal(shape, np.float32) for shape in shapes)
    return np.maximum(x, 0), *rest, window


def winograd_calls(given):
    with Recording() as recording:
        passes(*given)
    return sum(call.kernel.name.startswith("winograd") for call in recording.calls)


def check(case):
    x, w, bias, _dy, window = given = problem(*CASES[case])
    assert winograd_calls(given) == 3
    with dnnlib.using("numpy"):
        expected = passes(*(a.astype(float) for a in given[:4]), window)
    slid = windows.convolve(x, w, 1, window.before, 1, window.after)
    np.testing.assert_allclose((expected[0].T - bias[:, None]).T, slid, atol=1e-9)
    for found, exact in zip(passes(*given), expected, strict=True):
        assert np.abs(found - exact).max() < 1e-5 * np.abs(exact).max()


@pytest.mark.parametrize("threads", [3, 1])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.sweep(every=12)
def test_all_three_passes_are_within_the_bound(case, threads, monkeypatch):
    monkeypatch.setattr("dnnlib.core.threads._count", threads)
    monkeypatch.setattr("dnnlib.openmp.convolution._LONGEST_SUM", 1)
    check(case)


@pytest.mark.drill
@pytest.mark.parametrize("register", [16, 64])
def test_the_vectors_of_other_processors(register, tmp_path):
    """LLVM splits or widens vectors that this processor lacks, so their geometry runs anywhere."""
    code = f"import dnnlib.openmp.vectors as v; v.REGISTER = {register}\n"
    code += "from tests.dnnlib.test_winograd import check\n"
    code += "for case in 'many tiles', 'few tiles, in chunks', 'wide': check(case)"
    environment = {"DEUTERON_CACHE_DIR": str(tmp_path)}
    done = jobs.call([sys.executable, "-c", code], environment, cwd=jobs.ROOT)
    assert done.returncode == 0, done.stderr


def test_a_setting_the_plain_backend_and_float64_keep_the_direct_way(monkeypatch):
    given = problem(*CASES["many tiles"])
    assert winograd_calls([*(a.astype(float) for a in given[:4]), given[4]]) == 0
    with dnnlib.using("numpy"):
        assert winograd_calls(given) == 0
    monkeypatch.setenv("DEUTERON_WINOGRAD", "0")
    assert winograd_calls(given) == 0


def network(strategy):
    h = lbann.Input(data_field="x", dims=(16, 23, 16), parallel_strategy=strategy)
    for _ in range(2):
        h = lbann.Convolution(
            h, out_channels=32, kernel_size=3, padding=1, parallel_strategy=strategy
        )
    return lbann.Model(objective_function=lbann.L2Norm2(h, parallel_strategy=strategy))


def test_a_split_sample_gives_the_gradients_of_a_whole_one(rng):
    batch = {"x": rng.standard_normal((3, 16, 23, 16), np.float32)}

    def gradients(comm, **options):
        (model := network({"height_groups": comm.size})).setup(3, **options)
        draw = np.random.default_rng(1).standard_normal
        model.set_weights({k: draw(w.shape, np.float32) for k, w in model.get_weights().items()})
        found = model.gradients(batch)[1].values()
        *_, step = model.session._steps.values()
        return list(found), {call.kernel.name for call in step.plan.calls}

    ((expected, _),) = simulate(1, lambda comm: gradients(comm, dtype="f8", backend="numpy"))
    for found, kernels in simulate(2, gradients):
        assert {"winograd", "winograd_filter"} <= kernels
        for ours, exact in zip(found, expected, strict=True):
            assert np.abs(ours - exact).max() < 1e-5 * np.abs(exact).max()


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_an_entry_that_is_not_finite_reaches_the_guard(fault):
    (model := network({})).setup(3, optimizer=lbann.SGD(0.1))
    x = np.ones((3, 16, 23, 16), np.float32)
    x[2, 5, 22, 0] = fault
    with pytest.raises(FloatingPointError, match="the field 'x'"):
        model.train_step({"x": x})
