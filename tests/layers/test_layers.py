"""Every layer, in both layouts, against NumPy and finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import deuteron as lbann
from distmat import DistMatrix, Grid, entrywise_map, partial_sums, trace
from examples.custom_layer import ParametricRelu
from operators import Operator, fn
from tests.support.calculus import numerical_gradient
from tests.support.grids import on_grid, shape_id

LAYOUTS = ["data_parallel", "model_parallel"]
DIMS, BATCH = (2, 3), 5


class Damped(Operator):
    rate: float = 1.0

    def forward(self, a, b):
        return a * fn.exp(-self.rate * b)

    def backward(self, a, b, dy):
        da = dy * fn.exp(-self.rate * b)
        return da, -self.rate * a * da


def flat(x):
    return x.reshape(len(x), -1)


def total(x):
    return flat(x).sum(axis=1, keepdims=True)


def softmax(x):
    return np.exp(x) / total(np.exp(x))[..., None]


def normalized(x, axes, epsilon=1e-5):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


CASES = {
    "FullyConnected": (lbann.FullyConnected, {"num_neurons": 7}, 1, lambda x, w: flat(x) @ w.T),
    "FullyConnected, narrow and transposed": (
        lbann.FullyConnected,
        {"num_neurons": 1, "has_bias": True, "transpose": True},
        1,
        lambda x, w, b: flat(x) @ w + b,
    ),
    "Relu": (lbann.Relu, {}, 1, lambda x: np.maximum(x, 0)),
    "Softmax": (lbann.Softmax, {}, 1, softmax),
    "LogSoftmax": (lbann.LogSoftmax, {}, 1, lambda x: np.log(softmax(x))),
    "CrossEntropy": (lbann.CrossEntropy, {}, 2, lambda x, t: -total(t * np.log(x))),
    "MeanSquaredError": (lbann.MeanSquaredError, {}, 2, lambda x, t: total((x - t) ** 2) / 6),
    "L2Norm2": (lbann.L2Norm2, {}, 1, lambda x: total(x**2)),
    "Sum": (lbann.Sum, {}, 8, lambda *xs: sum(xs)),
    "OperatorLayer": (
        lbann.OperatorLayer,
        {"ops": [Damped(rate=2)]},
        2,
        lambda a, b: a * np.exp(-2 * b),
    ),
    "Softmax, by channel": (
        lbann.Softmax,
        {"softmax_mode": "channel"},
        1,
        lambda x: np.exp(x) / np.exp(x).sum(axis=1, keepdims=True),
    ),
    "LayerNorm": (lbann.LayerNorm, {"epsilon": 0.5}, 1, lambda x: normalized(x, (1, 2), 0.5)),
    "LayerNorm, affine": (
        lbann.LayerNorm,
        {"scale": True, "bias": True},
        1,
        lambda x, w, b: normalized(x, (1, 2)) * w + b,
    ),
    "LayerNorm, last axis": (
        lbann.LayerNorm,
        {"scale": True, "start_dim": -1},
        1,
        lambda x, w: normalized(x, 2) * w,
    ),
    "Scale": (lbann.Scale, {"constant": 3}, 1, lambda x: 3 * x),
    "Select": (
        lbann.Select,
        {"epsilon": 0.5, "if_true": 2},
        2,
        lambda p, x: np.where(abs(p) < 0.5, 2, x),
    ),
    "Damped, as a layer": (lbann.OperatorLayer.of(Damped), {}, 2, lambda a, b: a * np.exp(-b)),
    "ParametricRelu": (ParametricRelu, {}, 1, lambda x, a: np.where(x > 0, x, a * x)),
}


class Offset(lbann.Layer):
    """Adds weights to its input, so that their gradient shows the error signal."""

    def setup_data(self):
        self.offset = self.declare_weights("offset", self.input_dims[0])

    def fp_compute(self, inputs, outputs):
        entrywise_map(lambda x, b: x + b, *inputs, self.offset.values, out=outputs)

    def bp_compute(self, inputs, output_grads, input_grads):
        self.offset.add_gradient(partial_sums(lambda dy: dy, *output_grads, axis=1))


def check(case, layout, grid, backend=None):
    kind, arguments, count, reference = CASES[case]
    rng = np.random.default_rng(0)
    low = 0.5 if kind is lbann.CrossEntropy else -1
    batch = {f"x{k}": rng.uniform(low, 1, (BATCH, *DIMS)) for k in range(count)}
    parents = [Offset(lbann.Input(data_field=field, dims=DIMS)) for field in batch]
    layer = kind(parents, data_layout=layout, **arguments)
    model = lbann.Model(objective_function=lbann.L2Norm2(layer))
    model.setup(BATCH, grid=grid, dtype="float64", backend=backend)
    weights = {name: rng.uniform(-0.3, 0.3, w.shape) for name, w in model.get_weights().items()}
    model.set_weights(weights)

    def output(weights):
        values = list(weights.values())
        return reference(
            *(x + b for x, b in zip(batch.values(), values, strict=False)), *values[count:]
        )

    assert_allclose(model.predict(batch, layer), output(weights), rtol=1e-12)
    loss, gradients = model.gradients(batch)
    assert loss == pytest.approx((output(weights) ** 2).sum() / BATCH, rel=1e-12)
    expected = numerical_gradient(lambda w: (output(w) ** 2).sum() / BATCH, weights)
    for name in weights:
        assert_allclose(gradients[name], expected[name], rtol=1e-6, atol=1e-7, err_msg=name)


@pytest.mark.parametrize("shape", [(2, 1), (1, 3), (2, 3), (4, 2)], ids=shape_id)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", CASES)
def test_layer_on_simulated_grids(case, layout, shape):
    on_grid(shape, lambda grid: check(case, layout, grid, "numpy"))


@pytest.mark.parametrize("case", CASES)
def test_layer_on_the_best_backend(case):
    check(case, "data_parallel", Grid())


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
