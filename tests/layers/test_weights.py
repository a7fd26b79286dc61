import gc
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import deuteron as lbann
from distmat import trace
from dnnlib.core import memory_pool as pool
from tests.support import mlp
from tests.support.calculus import numerical_gradient
from tests.support.grids import on_grid

pytestmark = pytest.mark.usefixtures("reference_backend")


def initial_values(initializer, shape, grid=None, seed=42):
    weights = lbann.Weights(initializer, name="w")
    x = lbann.Input(data_field="samples", dims=shape[1])
    y = lbann.FullyConnected(x, num_neurons=shape[0], weights=weights, data_layout="model_parallel")
    model = lbann.Model(layers=y)
    model.setup(1, grid=grid, dtype="float64", seed=seed)
    return model.get_weights()["w"]


@pytest.mark.parametrize(
    ("initializer", "mean", "variance", "kurtosis"),
    [
        (lbann.UniformInitializer(), 0.5, 1 / 12, 1.8),
        (lbann.UniformInitializer(min=-3, max=1), -1, 16 / 12, 1.8),
        (lbann.NormalInitializer(), 0, 1, 3),
        (lbann.NormalInitializer(mean=2, standard_deviation=3), 2, 9, 3),
        (lbann.GlorotNormalInitializer(), 0, 2 / 500, 3),
        (lbann.GlorotUniformInitializer(), 0, 2 / 500, 1.8),
        (lbann.HeNormalInitializer(), 0, 2 / 100, 3),
        (lbann.HeUniformInitializer(), 0, 2 / 100, 1.8),
        (lbann.LeCunNormalInitializer(), 0, 1 / 100, 3),
        (lbann.LeCunUniformInitializer(), 0, 1 / 100, 1.8),
    ],
    ids=repr,
)
def test_random_initializers(initializer, mean, variance, kurtosis):
    w = initial_values(initializer, (400, 100))
    z = (w - mean) / variance**0.5
    assert_allclose([z.mean(), (z**2).mean(), (z**4).mean() / kurtosis], [0, 1, 1], atol=0.04)
    assert_array_equal(
        on_grid((2, 3), lambda grid: initial_values(initializer, w.shape, grid))[5], w
    )
    assert not np.any(initial_values(initializer, w.shape, seed=1) == w)


def test_fixed_initializers():
    assert_array_equal(initial_values(lbann.ConstantInitializer(), (1, 2)), [[0, 0]])
    assert_array_equal(initial_values(lbann.ConstantInitializer(value=3), (1, 2)), [[3, 3]])
    by_column = lbann.ValueInitializer(values=range(6))
    found = on_grid((2, 2), lambda grid: initial_values(by_column, (2, 3), grid))
    assert_array_equal(found[0], [[0, 2, 4], [1, 3, 5]])
    with pytest.raises(ValueError, match=r'weights "w".*6 values for a 2×2'):
        initial_values(by_column, (2, 2))


def test_weights_shared_across_layouts_and_transposes_add_their_gradients(rng):
    x, w = rng.normal(size=(5, 3)), {"w": rng.normal(size=(3, 3))}

    def objective(w):
        return ((x @ w["w"].T @ w["w"] @ w["w"].T @ w["w"].T) ** 2).sum() / 5

    def work(grid):
        shared, h = lbann.Weights(name="w"), lbann.Input(data_field="samples", dims=3)
        for layout, transpose in (
            ("model", False),
            ("model", True),
            ("data", False),
            ("data", False),
        ):
            options = {"data_layout": f"{layout}_parallel", "transpose": transpose}
            h = lbann.FullyConnected(h, num_neurons=3, weights=shared, **options)
        model = lbann.Model(objective_function=lbann.L2Norm2(h))
        model.setup(5, grid=grid, dtype="float64")
        model.set_weights(w)
        return model.gradients({"samples": x})[1]["w"]

    assert_allclose(on_grid((2, 3), work)[0], numerical_gradient(objective, w)["w"], rtol=1e-6)


def test_reductions_are_posted_during_backprop_and_awaited_before_the_update(monkeypatch):
    monkeypatch.setattr("deuteron.engine.buckets._FULL", 1)  # a bucket for each

    def work(grid):
        model = mlp.classifier()
        model.setup(4, mlp.DIMS, lbann.Adam(), grid)
        (step,) = model.session._steps.values()
        with trace() as traced:
            model.train_step(mlp.samples(4))
        expected = ["reduce_scatter"] * 5 + ["allreduce"] + ["allgather"] * 5  # around the loss
        assert [event.op for event in traced.events] == expected
        return [(call.label, call.kernel.name) for call in step.recording.calls]

    calls = on_grid((2, 1), work)[0]
    last_backprop = max(k for k, (label, _) in enumerate(calls) if label == "a")
    posted, awaited = (calls.index(("c_linearity_weights", k)) for k in ("reduce_scatter", "wait"))
    assert posted < last_backprop < awaited


@pytest.mark.ranks(2)
def test_each_rank_holds_half_and_never_builds_a_whole_matrix(any_grid, monkeypatch):
    monkeypatch.delenv("DEUTERON_BACKEND")

    def train(width):
        x = lbann.Input(data_field="samples", dims=width)
        y = lbann.FullyConnected(x, num_neurons=width, data_layout="model_parallel")
        model = lbann.Model(objective_function=lbann.L2Norm2(y))
        model.setup(4, optimizer=lbann.Adam(), grid=any_grid)
        model.train_step({"samples": np.ones((4, width), np.float32)})
        return tracemalloc.get_traced_memory()[1]

    train(2048)  # compiles the kernels
    gc.collect()
    pool.clear()  # or the first model's memory would serve the second, unseen
    tracemalloc.start()
    peak = train(2048)
    tracemalloc.stop()
    assert peak / (4 * 2048**2) == pytest.approx(4 / 2, rel=0.03)  # w, gradient and two moments


@pytest.mark.parametrize("sharded", [False, True])
def test_weights_shared_by_a_column_parallel_a_row_parallel_and_a_plain_layer(sharded):
    def work(grid):
        shared = lbann.Weights(lbann.HeNormalInitializer(), name="w", sharded=sharded)
        x = lbann.Input(data_field="x", dims=(3, 5))
        for strategy, by_rows in ({"width_groups": 2}, 0), ({"channel_groups": 2}, 1), ({}, 0):
            options = {"parallel_strategy": strategy, "row_parallel": by_rows, "bias": False}
            x = lbann.ChannelwiseFullyConnected(x, output_channel_dims=5, weights=shared, **options)
        model = lbann.Model(objective_function=lbann.L2Norm2(x), micro_batch_size=2)
        model.setup(3, grid=grid, dtype="float64", backend="numpy")
        return model.get_weights(), model.gradients({"x": samples})[1]

    def loss(weights):
        return ((samples @ np.linalg.matrix_power(weights["w"].T, 3)) ** 2).sum() / 3

    samples = np.random.default_rng(0).normal(size=(3, 3, 5))
    weights, gradients = on_grid((2, 2), work)[0]
    assert_allclose(gradients["w"], numerical_gradient(loss, weights)["w"], rtol=1e-5, atol=1e-6)
