import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import deuteron as lbann
from deuteron import modules as m
from deuteron.modules.transformer import encoding as enc
from tests.support.grids import on_grid

pytestmark = pytest.mark.usefixtures("reference_backend")

UNEVEN, EMPTY = (1, 2), (2, 2)  # the shards that three samples have on these grids


def set_up(build, dims, grid=None):
    y = build(*(lbann.Input(data_field=f"x{i}", dims=d) for i, d in enumerate(dims)))
    model = lbann.Model(objective_function=lbann.L2Norm2(y))
    model.setup(3, grid=grid, dtype="float64")
    return model, y


def check(build, reference, dims, shape=UNEVEN, prefix="m_"):
    """Compare `build(*layers)` with `reference(weights, *arrays)`, in outputs and gradients."""
    xs = [np.random.default_rng(i).normal(size=(3, *d)) for i, d in enumerate(dims)]
    batch = {f"x{i}": x for i, x in enumerate(xs)}

    def work(grid):
        (model, y), rng = set_up(build, dims, grid), np.random.default_rng(9)
        w = {name: rng.normal(0, 0.5, g.shape) for name, g in model.gradients(batch)[1].items()}
        model.set_weights(w)
        return w, model.predict(batch, y), model.gradients(batch)[1]

    def expected(w):
        return reference({name.removeprefix(prefix): array for name, array in w.items()}, *xs)

    w, y, gradients = on_grid(shape, work)[-1]
    assert_allclose(y, expected(w), atol=1e-12, rtol=0, strict=True)
    for name in w:  # An imaginary step gives a derivative that is exact to rounding.
        step = np.random.default_rng(5).normal(size=w[name].shape)
        slope = np.sum(expected(w | {name: w[name] + 1e-30j * step}) ** 2).imag / 3e-30
        assert np.sum(gradients[name] * step) == pytest.approx(slope, abs=1e-10), name


def affine(w, part, x):
    return x @ w[f"{part}matrix"].T + w.get(f"{part}bias", 0)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def test_repeated_calls_share_weights_and_keep_the_activations_arguments():
    def build(x):
        leaky = lbann.LeakyRelu(negative_slope=0.3)
        fc = m.FullyConnectedModule(3, True, True, (), leaky, "m", "model_parallel")
        return fc(fc(x))

    def once(w, x):
        y = x @ w["matrix"] + w["bias"]
        return np.where(y.real > 0, y, 0.3 * y)

    check(build, lambda w, x: once(w, once(w, x)), [(3,)], EMPTY)


def test_convolution_modules_pass_their_geometry_on():
    conv = m.Convolution3dModule(4, (1, 2, 3), stride=(1, 1, 2), padding=(1, 0, 0), groups=2)
    deconv = m.Convolution2dModule(3, 2, stride=(2, 3), transpose=True, bias=False, name="d")
    dilated = m.ConvolutionModule(1, 2, 3, dilation=2)
    cases = [(conv, (2, 3, 4, 7), (4, 5, 3, 3)), (deconv, (2, 3, 3), (3, 6, 8))]
    for module, dims, expected in [*cases, (dilated, (1, 9), (2, 5))]:
        model, y = set_up(module, [dims])
        assert model.predict({"x0": np.ones((1, *dims))}, y).shape[1:] == expected
        assert list(model.get_weights()) == [w.name for w in module.weights]
    assert [w.name for w in deconv.weights] == ["d_kernel"]


def test_default_names_count_on_each_rank_and_never_collide():
    def names(grid):
        given = lbann.Weights(name="given")
        fc = m.FullyConnectedModule(2, weights=given, activation=lbann.Relu)
        made = [fc, m.GRU(2), m.ChannelwiseGRU(2, 2, False), m.Convolution2dModule(1, 1)]
        made += [m.Convolution3dModule(1, 1, bias=False), m.ChannelwiseFullyConnectedModule(2)]
        y = fc(fc(lbann.Input(data_field="x")))
        return y.name, y.parents[0].name, " ".join(w.name for x in made for w in x.weights)

    weights = (
        "given fcmodule1_bias gru1_ih_matrix gru1_ih_bias gru1_hh_matrix gru1_hh_bias "
        "gru2_ih_matrix gru2_hh_matrix convmodule1_kernel convmodule1_bias convmodule2_kernel "
        "channelwisefc3_matrix"
    )
    expected = "fcmodule1_instance2_activation", "fcmodule1_instance2_fc", weights
    assert on_grid(UNEVEN, names) == [expected] * 2


def test_default_initializers():
    he, zeros = "HeNormalInitializer()", "ConstantInitializer()"
    for weights, expected in [
        (m.FullyConnectedModule(2).weights + m.Convolution2dModule(2, 3).weights, [he, zeros] * 2),
        (m.LSTMCell(4).weights + m.GRU(4).weights, ["UniformInitializer(min=-0.5, max=0.5)"] * 6),
        (m.MultiheadAttention(4, 2).key_weights, ["GlorotNormalInitializer()", zeros]),
    ]:
        assert [repr(w.initializer) for w in weights] == expected


def test_a_scripts_subclass_may_count_its_instances_itself():
    class Dense(m.FullyConnectedModule):
        global_count = 0

        def __init__(self):
            Dense.global_count += 1
            super().__init__(2, name=f"dense{Dense.global_count}")

    assert [Dense().name, Dense().name] == ["dense1", "dense2"]


@pytest.mark.parametrize(("layout", "bias"), [("data_parallel", True), ("model_parallel", False)])
def test_lstm(layout, bias):
    def build(x1, x2, h, c):
        cell = m.LSTMCell(3, bias, name="m", data_layout=layout)
        h, (_, c) = cell(x2, cell(x1, (h, c))[1])
        assert h.data_layout == layout
        return lbann.Concatenation(h, c)

    def reference(w, x1, x2, h, c):
        for x in (x1, x2):
            g, f, i, o = np.split(affine(w, "", np.hstack([x, h])), 4, axis=1)
            c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
            h = sigmoid(o) * np.tanh(c)
        return np.hstack([h, c])

    check(build, reference, [(2,), (2,), (3,), (3,)], EMPTY)


@pytest.mark.parametrize(
    ("make", "rows"),
    [
        (lambda: m.GRU(3, name="m", data_layout="model_parallel"), ()),
        (lambda: m.GRU(3, bias=False, name="m"), ()),
        (lambda: m.ChannelwiseGRU(4, 3, name="m"), (4,)),
    ],
)
def test_gru(make, rows):
    def build(x1, x2, h):
        cell = make()
        return cell(x2, cell(x1, h)[1])[0]

    def reference(w, x1, x2, h):
        h = h.reshape(-1, *rows, 3)
        for x in (x1, x2):
            a, b = np.split(affine(w, "ih_", x), 3, -1), np.split(affine(w, "hh_", h), 3, -1)
            r, z = sigmoid(a[0] + b[0]), sigmoid(a[1] + b[1])
            h = (1 - z) * np.tanh(a[2] + r * b[2]) + z * h
        return h

    check(build, reference, [(*rows, 2), (*rows, 2), (3 * math.prod(rows),)], EMPTY)


def attend(w, q, k, v, added=0):
    q, k, v = (x.reshape(3, -1, 2, 4) for x in (q, k, v))
    e = np.exp(np.einsum("bshp,bthp->bhst", q, k) / 2 + added)
    y = np.einsum("bhst,bthp->bshp", e / e.sum(-1, keepdims=True), v)
    return affine(w, "output_", y.reshape(3, -1, 8))


@pytest.mark.parametrize("batched", [True, False])
def test_cross_attention_with_a_mask_and_a_bias(batched):
    def build(q, k, v, mask, bias):
        return m.MultiheadAttention(8, 2, batch_heads=batched, bias=bias, name="m")(q, k, v, mask)

    def reference(w, q, k, v, mask, bias):
        q, k, v = affine(w, "query_", q), affine(w, "key_", k), affine(w, "value_", v)
        return attend(w, q, k, v, (mask + bias).reshape(3, -1, 3, 5))

    scores = (2, 3, 5) if batched else (3, 5)
    check(build, reference, [(3, 8), (5, 6), (5, 7), scores, scores], EMPTY)


@pytest.mark.parametrize(("most", "seqlen", "values"), [(5, None, False), (9, 5, True)])
def test_self_attention_with_rotary_embedding(most, seqlen, values):
    def build(x):
        rope = enc.RotaryPositionalEmbedding(4, most, 2, embed_values=values, theta=100)
        attention = m.MultiheadAttention(8, 2, True, positional_encoding=rope, name="m")
        return lbann.Sum([attention(x, x, x, seqlen=seqlen, device="cpu") for _ in range(2)])

    def turn(x):
        a, b = np.split(x.reshape(3, 5, 2, 4), 2, axis=-1)
        phi = np.arange(5)[:, None, None] / np.array([1, 10])
        return np.block([a * np.cos(phi) - b * np.sin(phi), b * np.cos(phi) + a * np.sin(phi)])

    def reference(w, x):
        q, k, v = np.split(affine(w, "qkv_", x), 3, axis=-1)
        return 2 * attend(w, turn(q), turn(k), turn(v) if values else v)

    check(build, reference, [(5, 8)])


def test_added_encodings():
    def build(x):
        waves, learned = enc.PositionalEncoding(3, name="w"), enc.LearnedInputEncoding(3, 6, 0, "m")
        return waves.apply_input(learned.apply_input(waves.apply_input(x, 4), 4), 4)

    waves = [[math.sin(t), math.cos(t), math.sin(t / 10000 ** (2 / 3))] for t in range(4)]
    check(build, lambda w, x: x + 2 * np.array(waves) + w["weights"][:4], [(4, 3)])


def test_dropout_is_a_probability_of_dropping_and_each_call_has_its_own():
    def build(x):
        waves, attention = enc.PositionalEncoding(4, 0.25), m.MultiheadAttention(4, 2, dropout=0.4)
        return attention(waves.apply_input(x, 3), x, waves.apply_input(x, 3))

    model, _ = set_up(build, [(3, 4)])
    found = [(x.keep_prob, x.parents[0]) for x in model.layers if type(x) is lbann.Dropout]
    expected = [(0.75, lbann.Add), (0.75, lbann.Add), (0.6, lbann.ChannelwiseSoftmax)]
    assert [(keep, type(parent)) for keep, parent in found] == expected


def wrapped(x, padding):
    return np.pad(x, [(0, 0)] * 2 + [(padding, padding)] * (x.ndim - 2), "wrap")


def erf(x):
    """To first order in the imaginary part."""
    y = np.vectorize(math.erf)(x.real)
    return y + (x - x.real) * np.exp(-(x.real**2)) * 2 / math.sqrt(math.pi)


def tanh_gelu(x):
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


@pytest.mark.parametrize(
    ("build", "reference", "dims"),
    [
        (m.Gelu, lambda x: x * (1 + erf(x / math.sqrt(2))) / 2, (2, 5)),
        (m.Gelu_approx, tanh_gelu, (2, 5)),
        (m.Silu, lambda x: x * sigmoid(x), (2, 5)),
        (lambda x: m.Permute(x, (2, 3, 4)), lambda x: x.transpose(0, 3, 2, 1), (2, 3, 4)),
        (lambda x: m.Permute(x, [2, 3], [-1, 0]), lambda x: x.reshape(3, 2, 3).mT, (6,)),
        (lambda x: m.Cumsum(x, (3, 4)), lambda x: x.cumsum(1), (3, 4)),
        (lambda x: m.Cumsum(x, (3, 4), axis=-1), lambda x: x.cumsum(2), (3, 4)),
        (lambda x: m.PeriodicPadding2D(x, 3, 4, 0), lambda x: x, (2, 3, 4)),
        (lambda x: m.PeriodicPadding2D(x, 3, 4, 3), lambda x: wrapped(x, 3), (2, 3, 4)),
        (lambda x: m.PeriodicPadding3D(x, 2, 3, 4), lambda x: wrapped(x, 1), (2, 2, 3, 4)),
    ],
)
def test_functions(build, reference, dims):
    def scaled(x):  # weights in front, so that gradients pass through the function
        return build(lbann.Multiply(x, lbann.WeightsLayer(dims=dims, name="m")))

    check(scaled, lambda w, x: reference(x * w["weights"].reshape(dims)), [dims])


def test_permute_names_its_layer_and_returns_its_dims():
    y, dims = m.Permute(lbann.Input(data_field="x"), (2, 3, 4), (1, 2, 0), "p", return_dims=True)
    assert (y.name, dims) == ("p", (3, 4, 2))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: m.Module()(x), "Module must define forward"),
        (lambda x: m.GRU(2, name="a b"), "without white space"),
        (lambda x: m.GRU(0, name="m"), 'GRU "m": size must be at least 1'),
        (lambda x: m.GRU(2, False, [lbann.Weights()] * 4), r"uses 2 \(ih_matrix, hh_matrix\)"),
        (lambda x: m.LSTMCell(2)(x, x), "a pair of layers"),
        (lambda x: m.FullyConnectedModule(2, weights=[x]), "must be Weights"),
        (lambda x: m.FullyConnectedModule(2, activation=m.Gelu), "a layer class such as Relu"),
        (lambda x: m.Convolution2dModule(2, 3, padding=(1, 1, 1)), "padding has 3 values"),
        (lambda x: m.MultiheadAttention(8, 2, subgraph_branches=3), "cannot share"),
        (lambda x: m.MultiheadAttention(8, 3), "multiple of num_heads"),
        (lambda x: m.MultiheadAttention(8, 2, dropout=1), "less than 1"),
        (lambda x: m.MultiheadAttention(8, 2, bias=True), "bias is added to the attention scores"),
        (lambda x: m.MultiheadAttention(8, 2)(x, x, x, np.zeros((2, 2))), "one layer or None"),
        (lambda x: m.MultiheadAttention(8, 2, True)(x, x, lbann.Relu(x)), "self_attention=False"),
        (lambda x: enc.RotaryPositionalEmbedding(3, 4, 2), "must be even"),
        (lambda x: enc.RotaryPositionalEmbedding(2, 4, 2).apply_layer(x, x, x, 5), "longer than"),
        (lambda x: enc.LearnedInputEncoding(2, 4).apply_input(x, 5), "longer than"),
        (lambda x: m.Permute(x, (2, 3), (0, 0)), "each of the axes"),
        (lambda x: m.Cumsum(x, (2, 3), axis=2), "axis must lie between -2 and 1"),
        (lambda x: m.Cumsum(x, (2, 3, 4)), "needs a matrix"),
        (lambda x: m.PeriodicPadding2D(x, 2, 5, padding=3), "at most 2"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        mistake(lbann.Input(data_field="x"))
