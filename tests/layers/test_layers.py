"""What the table of layers does not show: ties, extremes, state, and bad arguments."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import deuteron as lbann
from distmat import DistMatrix, trace
from tests.support.grids import on_grid, shape_id
from tests.support.offset import Offset

LAYOUTS = ["data_parallel", "model_parallel"]


@pytest.mark.parametrize("shape", [(1, 1), (3, 2)], ids=shape_id)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_accuracy_breaks_ties_by_the_lower_index(layout, shape):
    scores = [
        [1, 5, 2, 0],
        [1, 5, 5, 0],
        [1, 5, 5, 0],
        [np.nan, 0, 0, 0],
        [3, 0, 0, 0],
        [-4, -3, -2, -1],
    ]
    labels = [[0, 1, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1]]

    def work(grid):
        inputs = [lbann.Input(data_field=field, dims=4) for field in ("samples", "labels")]
        model = lbann.Model(layers=(layer := lbann.CategoricalAccuracy(inputs, data_layout=layout)))
        model.setup(6, grid=grid)
        return model.predict({"samples": scores, "labels": labels}, layer).ravel().tolist()

    assert on_grid(shape, work)[-1] == [1, 1, 0, 0, 0, 1]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_cross_entropy_behind_a_softmax_takes_extreme_logits(layout):
    logits = np.array([[1e4, -1e4, 0], [-1e4, 1e4, 1e4]])
    batch = {"samples": logits, "labels": np.array([[0, 1, 0], [0, 0, 1]])}

    def work(grid):
        x = Offset(lbann.Input(data_field="samples", dims=3), name="x")
        t, y = lbann.Input(data_field="labels", dims=3), lbann.Softmax(x, data_layout=layout)
        metric = lbann.Metric(lbann.CategoricalAccuracy(y, t))
        model = lbann.Model(
            objective_function=lbann.CrossEntropy(y, t, data_layout=layout), metrics=metric
        )
        model.setup(2, grid=grid)
        loss, gradients = model.gradients(batch)
        assert loss == pytest.approx((2e4 + np.log(2)) / 2, rel=1e-6)
        assert_allclose(gradients["x_offset"], [0.5, -0.25, -0.25], atol=1e-6)
        assert_allclose(model.predict(batch, y), [[1, 0, 0], [0, 0.5, 0.5]])

    on_grid((2, 2), work)


def test_dropout_keeps_its_share_and_backprop_uses_the_same_mask():
    x = Offset(lbann.Input(data_field="samples", dims=20_000), name="x")
    y = lbann.Dropout(x, keep_prob=0.8)
    model = lbann.Model(objective_function=lbann.L2Norm2(y))
    model.setup(1, optimizer=lbann.SGD(), dtype="float64")
    batch = {"samples": np.ones((1, 20_000))}
    loss, gradients = model.gradients(batch)
    kept = gradients["x_offset"] != 0
    assert kept.mean() == pytest.approx(0.8, abs=0.01)
    assert_allclose(gradients["x_offset"][kept], 2 / 0.8**2)
    assert loss == pytest.approx(kept.sum() / 0.8**2)
    assert model.train_step(batch) == loss
    kept_next = model.gradients(batch)[1]["x_offset"] != 0
    assert (kept & kept_next).mean() == pytest.approx(0.64, abs=0.015)
    assert_allclose(model.predict(batch, y), 1)


def test_l2_norm2_takes_the_headers_steps_in_its_order():
    def work(grid):
        layer = lbann.L2Norm2(lbann.Input(data_field="x"), data_layout="model_parallel")
        layer.setup([(5,)], grid, np.dtype("float64"))
        steps = []
        for name in ("empty", "align_with", "resize", "allreduce"):
            method = getattr(layer.workspace, name)
            setattr(
                layer.workspace,
                name,
                lambda *a, m=method, **k: steps.append(m.__name__) or m(*a, **k),
            )
        x = DistMatrix.from_numpy(np.ones((5, 4)), grid, align=(1, 2))
        with trace() as traced:
            layer.fp_compute([x], [y := x.like(shape=(1, 4))])
        assert steps == ["empty", "align_with", "resize", "allreduce", "empty"]
        assert [(event.op, event.comm) for event in traced.events] == [("allreduce", "MC")]
        assert y.to_numpy().tolist() == [[5] * 4]

    on_grid((2, 3), work)


def normalizer(grid, count, **arguments):
    x = Offset(lbann.Input(data_field="x", dims=(2, 3)))
    y = lbann.BatchNormalization(x, name="bn", **arguments)
    model = lbann.Model(objective_function=lbann.L2Norm2(y))
    model.setup(count, optimizer=lbann.SGD(), grid=grid, dtype="float64", backend="numpy")
    return model


@pytest.mark.parametrize(("size", "groups"), [(0, [range(7)]), (2, [[0, 1, 3, 4, 6], [2, 5]])])
def test_batch_norm_pools_groups_of_ranks_and_only_training_moves_its_averages(size, groups, rng):
    x = rng.normal(1e6, 1, (7, 2, 3))
    means = [x[rows].mean(axis=(0, 2)) for rows in groups]
    variances = [x[rows].var(axis=(0, 2), ddof=1) for rows in groups]
    shares = [len(rows) / 7 for rows in groups]

    def work(grid):
        model = normalizer(grid, 7, statistics_group_size=size, decay=0.25, epsilon=0)
        y = model.predict({"x": x}, "bn", training=True)
        for rows, mean, variance in zip(groups, means, variances, strict=True):
            assert_allclose(
                y[rows], (x[rows] - mean[:, None]) / variance[:, None] ** 0.5, atol=1e-8
            )
        model.gradients({"x": x})
        model.train_step({"x": x})
        weights = model.get_weights()
        assert_allclose(weights["bn_running_mean"], 0.75 * np.dot(shares, means))
        assert_allclose(weights["bn_running_variance"], 0.25 + 0.75 * np.dot(shares, variances))

    on_grid((3, 1), work)


def test_batch_norm_of_one_value_leaves_its_averages_alone():
    y = lbann.BatchNormalization(Offset(lbann.Input(data_field="x", dims=2), name="x"), name="bn")
    model = lbann.Model(objective_function=lbann.Reduction(y))
    model.setup(1, optimizer=lbann.SGD(learn_rate=1), backend="numpy")
    model.train_step({"x": [[5, 7]]})
    found = {name: w.tolist() for name, w in model.get_weights().items()}
    assert found["x_offset"] == found["bn_running_mean"] == [0, 0]
    assert found["bn_running_variance"] == found["bn_scale"] == [1, 1]


def test_the_padding_entry_of_an_embedding_stays_zero():
    x = lbann.Input(data_field="x", dims=2)
    y = lbann.Embedding(x, num_embeddings=5, embedding_dim=2, padding_idx=4, name="e")
    model = lbann.Model(objective_function=lbann.Reduction(y))
    model.setup(1, optimizer=lbann.SGD(learn_rate=1), backend="numpy")
    before = model.get_weights()["e_weights"]
    model.train_step({"x": [[4, 1]]})
    assert before.all(axis=1).tolist() == [True] * 4 + [False]
    assert_allclose(before - model.get_weights()["e_weights"], np.eye(5)[:, [1, 1]], atol=1e-6)


def test_sparse_sgd_bypasses_the_optimizer():
    def work(grid):
        x, sparse = lbann.Input(data_field="x", dims=1), {"sparse_sgd": True, "learning_rate": 0.5}
        zeros = lbann.Weights(lbann.ConstantInitializer())
        y = lbann.DistEmbedding(x, num_embeddings=4, embedding_dim=1, weights=zeros, **sparse)
        model = lbann.Model(objective_function=lbann.Reduction(y))
        model.setup(4, optimizer=lbann.Adam(), grid=grid, backend="numpy")
        model.train_step({"x": [3, 0, 3, -1]})
        return next(iter(model.get_weights().values())).ravel().tolist()

    assert on_grid((3, 1), work)[0] == [-0.125, 0, 0, -0.25]


def test_a_crop_out_of_bounds_fails_on_every_rank():
    def work(grid):
        y = lbann.Crop(
            [lbann.Input(data_field=f, dims=n) for f, n in (("x", 4), ("at", 1))], dims=2
        )
        model = lbann.Model(layers=y)
        model.setup(2, grid=grid, backend="numpy")
        x = np.arange(8).reshape(2, 4)
        with pytest.raises(ValueError, match=r"outside \[0, 1\]"):
            model.predict({"x": x, "at": [0.5, 1.5]}, y)
        return model.predict({"x": x, "at": [0, 1]}, y).tolist()

    assert on_grid((3, 1), work) == [[[0, 1], [6, 7]]] * 3


def test_the_product_of_entries_with_zeros_has_its_gradient():
    x = Offset(lbann.Input(data_field="x", dims=(2, 3)), name="x")
    model = lbann.Model(
        objective_function=lbann.Reduction(lbann.MultiDimReduction(x, axes=1, mode="mul"))
    )
    model.setup(1, backend="numpy")
    assert model.gradients({"x": [[[2, 0, 3], [0, 5, 0]]]})[1]["x_offset"].tolist() == [
        [0, 6, 0],
        [0] * 3,
    ]


POOL = {"pool_mode": "max", "pool_dims_i": 2}


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (
            lambda x: lbann.Convolution(x, out_channels=3, kernel_size=1, groups=2),
            "groups must divide",
        ),
        (lambda x: lbann.Convolution(x, out_channels=3, kernel_size=5), "does not fit"),
        (lambda x: lbann.Convolution(x, num_dims=3, out_channels=3, kernel_size=1), "3 spatial"),
        (
            lambda x: lbann.Deconvolution(x, out_channels=1, kernel_size=2, output_padding=1),
            "below the stride",
        ),
        (lambda x: lbann.Pooling(x, **POOL), "pool_strides_i must"),
        (lambda x: lbann.Pooling(x, pool_strides_i=1, pool_pads_i=2, **POOL), "below its window"),
        (lambda x: lbann.Unpooling(x, hint_layer=x), "max Pooling"),
        (lambda x: lbann.Reshape(x, dims=[5, -1]), "24 entries"),
        (lambda x: lbann.Slice(x, slice_points=[0, 3]), "at most 2"),
        (lambda x: lbann.Concatenation(x, lbann.Reshape(x, dims=[2, 4, 3])), "along axis 0 only"),
        (lambda x: lbann.MatMul(x, lbann.Reshape(x, dims=[3, 4, 2])), "same leading dims"),
        (lambda x: lbann.Tessellate(x, dims=[4]), "as many as"),
        (lambda x: lbann.Gather(x, lbann.Constant(num_neurons=2)), "needs an axis"),
        (
            lambda x: lbann.Scatter(x, lbann.Constant(num_neurons=5), axis=0, dims=[2, 3, 4]),
            "one index per",
        ),
        (lambda x: lbann.WeightedSum(x, x, scaling_factors=1), "one for each"),
        (lambda x: lbann.Constant(), "needs num_neurons"),
        (lambda x: lbann.Relu(x, grid_tag=-1), "grid_tag must be"),
    ],
)
def test_bad_arguments_name_the_layer_and_the_cause(make, complaint):
    layer = make(lbann.Input(data_field="x", dims=(2, 3, 4)))
    with pytest.raises((ValueError, NotImplementedError), match=f'"{layer.name}": .*{complaint}'):
        lbann.Model(layers=layer).setup(1, backend="numpy")


def test_numpy_initializer(tmp_path, rng):
    def initialized(array):
        np.save(tmp_path / "w.npy", array)
        weights = lbann.Weights(lbann.NumpyInitializer(file=str(tmp_path / "w.npy")), name="w")
        model = lbann.Model(
            layers=lbann.FullyConnected(
                lbann.Input(data_field="x", dims=3), num_neurons=2, weights=weights
            )
        )
        model.setup(1, dtype="float64", backend="numpy")
        return model.get_weights()["w"]

    matrix = rng.normal(size=(2, 3))
    assert np.array_equal(initialized(matrix), matrix)
    with pytest.raises(ValueError, match=r"shape \(3, 2\); save floats for a 2×3 matrix"):
        initialized(matrix.T)
