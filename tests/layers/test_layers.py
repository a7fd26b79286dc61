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
    labels = [[0, 1, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0], [1, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 1]]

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
