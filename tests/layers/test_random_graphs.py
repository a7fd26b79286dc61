"""Random graphs with mixed layouts, shared and sharded weights and fan-out agree across grids."""

import random

import numpy as np
import pytest
from numpy.testing import assert_allclose

import deuteron as lbann
from distmat import STAR, VC, trace
from tests.support.grids import on_grid

IMAGE, SIZE = (2, 2, 3), 12


def random_model(seed, subgrids=0, placed=True):
    """Every layer keeps the size, so that any can follow any."""
    rng, tags = random.Random(seed), random.Random(seed)

    def layout():
        layout = rng.choice(["data_parallel", "model_parallel"])
        tag = tags.choice([None, None, *range(subgrids + 1)]) if subgrids else None
        return {"data_layout": layout if placed else None, "grid_tag": tag}

    def weights():
        sharding = rng.choice([False, True]), rng.choice(list(lbann.ShardingStrategy))
        return lbann.Weights(lbann.NormalInitializer(0, 0.3), None, None, None, *sharding * placed)

    def image(x):
        return lbann.Reshape(x, dims=IMAGE, **layout())

    def swapped_halves(x):
        pieces = lbann.Slice(x, slice_points=[0, 5, SIZE], **layout())
        return lbann.Concatenation(
            [lbann.Identity(pieces, **layout()) for _ in "ab"][::-1], **layout()
        )

    matrices, kernels = [weights(), weights()], [weights(), weights()]
    dense = {"num_neurons": SIZE, "has_bias": True}
    window = {"out_channels": 2, "kernel_size": 3, "padding": 1}
    makers = [
        lambda x, y: lbann.FullyConnected(x, weights=rng.choice(matrices), **dense, **layout()),
        lambda x, y: lbann.FullyConnected(
            x, weights=matrices[0], transpose=True, **dense, **layout()
        ),
        lambda x, y: lbann.Convolution(image(x), weights=rng.choice(kernels), **window),
        lambda x, y: lbann.Deconvolution(image(x), weights=rng.choice(kernels), **window),
        lambda x, y: lbann.BatchNormalization(image(x), weights=[weights(), weights()]),
        lambda x, y: lbann.EntrywiseBatchNormalization(x, epsilon=0.1, **layout()),
        lambda x, y: lbann.EntrywiseScaleBias(x, weights=weights(), **layout()),
        lambda x, y: lbann.LayerNorm(x, scale=True, weights=weights(), **layout()),
        lambda x, y: lbann.Dropout(x, keep_prob=0.8, **layout()),
        lambda x, y: lbann.Multiply(x, lbann.Tanh(y, **layout()), **layout()),
        lambda x, y: lbann.Sum(x, y, x, lbann.Gaussian(hint_layer=x, **layout()), **layout()),
        lambda x, y: lbann.Tessellate(
            lbann.Reduction(x, mode="mean", **layout()), hint_layer=y, **layout()
        ),
        lambda x, y: swapped_halves(x),
    ]
    graph = [lbann.Input(data_field="samples", dims=SIZE, **layout())]
    for _ in range(9):
        layer = rng.choice(makers)(rng.choice(graph[-2:]), rng.choice(graph))
        graph.append(lbann.Reshape(layer, dims=SIZE, **layout()))
    terms = [lbann.L2Norm2(layer, **layout()) for layer in graph[-2:]]
    callbacks = lbann.CallbackClipGradientNorm(global_norm=True, value=5)
    return lbann.Model(
        0, graph, (), [*terms, lbann.L2WeightRegularization(scale=0.1)], (), callbacks
    )


@pytest.mark.parametrize("how", ["layouts", "sub-grids", "pipeline", "auto"])
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.sweep
def test_random_graphs_train_alike_on_any_grid(seed, how):
    samples = np.random.default_rng(seed).normal(size=(5, SIZE))

    def work(grid):
        model = random_model(seed, {"sub-grids": 3, "pipeline": 2}.get(how, 0), how != "auto")
        model.micro_batch_size = 2 if how == "pipeline" else None
        optimizer = [lbann.SGD(0.05, 0.5), lbann.HypergradientAdam(0.01, 1e-4, eps=0.01)][seed % 2]
        model.setup(
            5,
            optimizer=optimizer,
            grid=grid,
            dtype="float64",
            backend="numpy",
            **({"parallel": "auto"} if how == "auto" else {}),
        )
        losses = [model.train_step({"samples": samples}) for _ in range(3)]
        return np.concatenate([losses, *(w.ravel() for w in model.get_weights().values())])

    (expected,) = on_grid((1, 1), work)
    assert expected[0] != expected[2]
    first, *others = on_grid([(2, 2), (3, 1), (2, 3), (1, 2), (3, 2)][seed % 5], work)
    assert_allclose(first, expected, rtol=1e-10, atol=1e-11)
    assert all(np.array_equal(first, other) for other in others)


def test_sharded_weights_are_gathered_for_use_and_their_gradient_is_scattered():
    def work(grid):
        weights = lbann.Weights(lbann.HeNormalInitializer(), sharded=True)
        y = lbann.FullyConnected(
            lbann.Input(data_field="x", dims=8), num_neurons=3, weights=weights
        )
        model = lbann.Model(objective_function=lbann.L2Norm2(y))
        model.setup(4, optimizer=lbann.Adam(), grid=grid, backend="numpy")
        with trace() as traced:
            model.train_step({"x": np.ones((4, 8))})
        (state,) = model.state.weights.values()
        for matrix in state.parts.values():
            assert (matrix.dist, matrix.local.shape) == ((STAR, VC), (3, 2))
        return [event.op for event in traced.events]

    assert on_grid((2, 2), work)[0] == ["allgather", "reduce_scatter", "allreduce"]


@pytest.mark.drill
def test_a_graph_of_ten_thousand_layers_sets_up_without_recursion():
    h = lbann.Input(data_field="samples", dims=2)
    for _ in range(5000):
        h = lbann.Identity(lbann.Negative(h))
    model = lbann.Model(objective_function=lbann.L2Norm2(h))
    model.setup(1, backend="numpy")
    assert model.gradients({"samples": [[3, 4]]})[0] == 25
