"""Layers as arrays, against NumPy and finite differences."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose

import deuteron as lbann
from tests.support.calculus import numerical_gradient
from tests.support.grids import on_grid
from tests.support.offset import Offset

A, B, BATCH = (2, 3, 4), (3, 1), 3
ROW = np.array([1.0, -2.0, 0.5, 3.0])
ANY_DIMS = [
    "a + b",
    "b - a / (b + 3)",
    "(2 - a) * 3 - 1 + 0.5 * -b",
    "1 / (a + 3) + a / 7 + 2**b",
    "a**2 + a**3 - abs(a) ** 0.5 + (a + 3) ** -1.7 + (a + 3) ** b + a**0 + (a + 3) ** -2",
    "a % 0.3 + a % -(b + 2) + 7 % (b + 3) + a * (a // 0.4) + ROW // (b - 2) + a % ROW",
    "ROW * a + [[1], [2], [3]] - np.float32(2) * a",
    "a * (a > b) + (a <= 0) + (0.2 < b) * b + (a >= ROW) + (a < a)",
    "a * ((a > 0) == (b > 0)) + ((a > 0) != 1) * 2",
    "a * ((a > 0) & ~(b > 0) | (a < -0.5) ^ (b < 0))",
    "a[1] + a[-1, :, ::-1] + a[0, 1:2, None, 3]",
    "a[..., 1::2][:, ::-2] * b[0, 0]",
    "a.reshape(6, -1).transpose(1, 0).reshape((4, 2, 3)).transpose((2, 0, -2))",
    "a - a.mean(axis=-1, keepdims=True) + a.sum(0) + a.max((0, 2), keepdims=True) - a.min(1)[0]",
    "a * a.sum() + a.mean() - b.max() + np.min(+b) + b.sum(()) + np.mean(a.flatten(), axis=0)",
    "a @ a.transpose(0, 2, 1)",
]
KNOWN_DIMS = [
    "a.T @ ROW[:2]",
    "b.T @ a",
    "a[..., [1, 3]] * a.max(keepdims=True) * a.ndim",
    "b[:, 0] @ a + ROW @ a[0, 0]",
    "np.ones((5, 1, 2, 3)) @ a",
    "a[:, [2, 0, 0, -1]] + a[:1, :1, np.array([3, 2, 1, 0])]",
]
PLACES = [
    ((1, 1), {}),
    ((2, 2), {"data_layout": "model_parallel"}),
    ((4, 1), {"parallel_strategy": {"height_groups": 4}}),
]


@pytest.mark.parametrize("text", ANY_DIMS + KNOWN_DIMS)
@pytest.mark.parametrize(("shape", "options"), PLACES, ids=["alone", "cyclic", "blocks"])
@pytest.mark.sweep(every=2)
def test_values_and_gradients_are_numpys(text, shape, options, reference_backend):
    rng = np.random.default_rng(0)
    batch = {"a": rng.uniform(-1, 1, (BATCH, *A)), "b": rng.uniform(-1, 1, (BATCH, *B))}

    def formula(a, b):
        return eval(text, {"np": np, "ROW": ROW, "a": a, "b": b})

    def expected(offsets):
        pairs = zip(batch["a"] + offsets["a"], batch["b"] + offsets["b"], strict=True)
        return np.array([formula(a, b) for a, b in pairs])

    def on_each(grid):
        for is_known in (True, False)[: 1 + (text in ANY_DIMS)]:
            a, b = (
                Offset(
                    lbann.Input(data_field=name, dims=dims[name] if is_known else None),
                    weights=lbann.Weights(name=name),
                    **options,
                )
                for name in dims
            )
            y = formula(a, b)
            assert not is_known or y.shape == values.shape[1:]
            model = lbann.Model(objective_function=lbann.L2Norm2(y), layers=[a, b])
            model.setup(BATCH, dims, grid=grid, dtype="float64")
            assert_allclose(model.predict(batch, y), values, atol=1e-13)
            for name, found in model.gradients(batch)[1].items():
                assert_allclose(found, gradients[name], atol=1e-6)

    dims = {"a": A, "b": B}
    values = expected(zeros := {name: np.zeros(dims[name]) for name in dims})
    gradients = numerical_gradient(lambda at: (expected(at) ** 2).sum() / BATCH, zeros)
    on_grid(shape, on_each)


def sample(*dims):
    return lbann.Input(data_field="samples", dims=dims or None)


@pytest.mark.parametrize(
    ("text", "error", "words"),
    [
        ("x + x.T", ValueError, r"\(2, 3\) of Input.*\(3, 2\).*do not broadcast"),
        ("x < np.ones(2)", ValueError, "do not broadcast"),
        ("x @ x", ValueError, "inner extents"),
        ("x @ 2", ValueError, "cannot multiply"),
        ("x[2]", IndexError, "out of bounds"),
        ("x[:, :, 0]", IndexError, "too many"),
        ("x[:, [3]]", IndexError, "out of bounds"),
        ("x[1:1]", ValueError, "at least 1"),
        ("x[0.5]", TypeError, "an index is made of"),
        ("x[0, [1]]", TypeError, "an index is made of"),
        ("x[x]", TypeError, "Gather"),
        ("x.reshape(4, 2)", ValueError, "6 entries"),
        ("x.reshape(0, 2)", ValueError, "write -1"),
        ("x.transpose(0, 2, 1)", ValueError, "each axis"),
        ("x.sum(2)", ValueError, "between -2 and 1"),
        ("x * lbann.Weights()", TypeError, "WeightsLayer"),
        ("x + 'a'", TypeError, "real numbers"),
        ("max(x, 0)", TypeError, "no values yet"),
        ("0 < x < 1", TypeError, "no values yet"),
        ("np.where(x > 0, x, 0)", TypeError, "numpy.where does not take layers"),
        ("list(x)", TypeError, "not iterable"),
    ],
)
def test_a_mistake_raises_at_once_and_leaves_the_graph_usable(text, error, words):
    x = sample(2, 3)
    with pytest.raises(error, match=words):
        eval(text, {"np": np, "lbann": lbann, "x": x})
    lbann.Model(layers=x).setup(1, backend="numpy")


def test_without_dims_a_mistake_raises_at_setup():
    y = (x := sample()) + x[:2]
    with pytest.raises(ValueError, match="pass dims= to the Input of the field 'samples'"):
        y.shape  # noqa: B018
    with pytest.raises(ValueError, match="do not broadcast"):
        lbann.Model(layers=y).setup(1, {"samples": 3})


def test_shapes_follow_hints_pieces_labels_and_edits():
    x = sample(2, 6, 6)
    pool = lbann.Pooling(x, pool_mode="max", pool_dims_i=2, pool_strides_i=2)
    assert (pool.shape, lbann.Unpooling(pool, hint_layer=pool).shape) == ((2, 3, 3), (2, 6, 6))
    pieces = lbann.Slice(x, axis=1, slice_points=[0, 1, 6])
    assert [lbann.Identity(pieces).shape for _ in range(2)] == [(2, 1, 6), (2, 5, 6)]
    with pytest.raises(TypeError, match="put an Identity"):
        pieces * 2
    y = (dense := lbann.FullyConnected(x, num_neurons=4)) * 2
    labels = lbann.Input(data_field="labels", dims=1)
    assert lbann.CrossEntropy(lbann.Softmax(y), labels).shape == (1,)
    dense.num_neurons = 5
    assert y.shape == (5,)


def test_python_still_tells_layers_apart():
    a, b = sample(2), sample(3)
    count = lbann.Layer.global_count
    assert [bool(a == a), bool(a == b), bool(a != b), a in [b, None, 1]] == [1, 0, 1, 0]
    assert [b, a].index(a) == 1
    assert (lbann.Layer.global_count, a.children) == (count, [])


def test_an_argument_and_a_method_share_a_name(reference_backend):
    dense = lbann.ChannelwiseFullyConnected(sample(2, 3), output_channel_dims=4)
    assert not dense.transpose
    assert dense.transpose(1, 0).shape == (4, 2)
    dense.transpose = True
    assert repr(dense.transpose) == "True"
    assert pickle.loads(pickle.dumps(dense)).argument_values()["transpose"] is True
    clamp = lbann.Clamp(sample(3), min=-1, max=2)
    assert (copy.copy(clamp.max), clamp.min + 1) == (2.0, 0.0)
    assert lbann.evaluate(clamp.max(), [[0, 5, 1]]).tolist() == [[2]]

    class Own(lbann.Identity):
        mean: float

        def setup_dims(self):
            self.shape = self.input_dims[0]
            return self.shape

    assert Own.arguments["mean"].required
    assert Own(sample(3), mean=1).shape == (3,)


def test_arithmetic_fuses_and_keeps_its_operands_layout():
    x = lbann.Input(data_field="samples", data_layout="model_parallel")
    y = (2 * x + 1) ** 2 / 3 - x
    plan = lbann.Model(objective_function=lbann.L2Norm2(y)).explain(4, {"samples": 8}, grid=(2, 2))
    assert y.data_layout == "model_parallel"
    forward = [f for row in plan.layers for f in row.fusions if f.startswith("forward")]
    assert [fusion.count(" + ") for fusion in forward] == [4]


def test_known_shapes_keep_no_graph_alive():
    y = sample(2) * 2
    assert y.shape == (2,)
    gone = weakref.ref(y)
    del y
    gc.collect()
    assert gone() is None


def test_the_summary_has_shapes_weights_and_layouts(capsys, reference_backend):
    def on_each(grid):
        shared = lbann.Weights(name="w")
        x = lbann.FullyConnected(sample(3), num_neurons=3, weights=shared, name="first")
        y = lbann.FullyConnected(x, num_neurons=3, weights=shared, data_layout="model_parallel")
        model = lbann.Model(layers=lbann.BatchNormalization(y))
        model.setup(2, grid=grid)
        model.summary()

    on_grid((2, 1), on_each)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert rows.count(["first", "FullyConnected", "3", "[STAR,VC]"]) == 1
    assert ["w", "weights", "3×3", "[STAR,STAR]", "9"] in rows
    assert ["w", "shared", "3×3", "[STAR,STAR]"] in rows
    assert ["FullyConnected", "3", "[MC,MR]"] in [row[1:] for row in rows]
    assert " ".join(rows[-1]) == "21 entries of weights, of which 15 are trained"
