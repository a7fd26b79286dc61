import math

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose

import deuteron as lbann
from deuteron import models
from deuteron.engine.network import Network
from deuteron.models.resnet import BasicBlock, BottleneckBlock, ConvBNRelu
from distmat import Grid
from tests.support.grids import on_grid, shape_id

pytestmark = pytest.mark.usefixtures("reference_backend")


def windows(x, size, stride, padding=0, fill=0):
    x = np.pad(x, [(0, 0)] * 2 + [(padding, padding)] * 2, constant_values=fill)
    return sliding_window_view(x, (size, size), (2, 3))[:, :, ::stride, ::stride]


def convolve(x, kernel, stride=1, padding=0):
    return np.einsum("bchwij,kcij->bkhw", windows(x, kernel.shape[-1], stride, padding), kernel)


def relu(x):
    return np.where(x.real > 0, x, 0)


def lenet(w, x):
    for part in ("m_conv1", "m_conv2"):
        x = relu(convolve(x, w[f"{part}_kernel"]) + w[f"{part}_bias"][:, None, None])
        x = windows(x, 2, 2).max((-2, -1))
    x = x.reshape(len(x), -1)
    for part in ("m_fc1", "m_fc2"):
        x = relu(x @ w[f"{part}_matrix"].T + w[f"{part}_bias"])
    return x @ w["m_fc3_matrix"].T + w["m_fc3_bias"]


def resnet(w, x, strides):
    """In training, with three blocks. `strides` has a 1 for each convolution that downsamples."""

    def unit(name, x, stride=1):
        kernel = w[f"m_{name}_conv_kernel"]
        x = convolve(x, kernel, stride, kernel.shape[-1] // 2).transpose(0, 2, 3, 1)
        x = x - x.mean((0, 1, 2))
        variance = np.sum(x * x, (0, 1, 2)) / (x[..., 0].size - 1)
        x = x / np.sqrt(variance + 1e-5) * w[f"m_{name}_bn_scale"] + w[f"m_{name}_bn_bias"]
        return x.transpose(0, 3, 1, 2)

    x = windows(relu(unit("conv1", x, 2)), 3, 2, 1, -np.inf).max((-2, -1))
    for name, stride in [("layer0_block0", 1), ("layer1_block0", 2), ("layer1_block1", 1)]:
        y = x
        for letter, strided in zip("abc", strides, strict=False):
            y = unit(f"{name}_branch2{letter}", y if letter == "a" else relu(y), stride**strided)
        x = relu(y + (x if x.shape == y.shape else unit(f"{name}_branch1", x, stride)))
    return x.mean((2, 3)) @ w["m_fc_matrix"].T


def check(make, reference, dims, shape):
    """The loss in training and its gradient, for three samples and random weights."""
    batch = {"x": np.random.default_rng(0).normal(size=(3, *dims))}

    def work(grid):
        y, rng = make()(lbann.Input(data_field="x", dims=dims)), np.random.default_rng(1)
        model = lbann.Model(objective_function=lbann.L2Norm2(y))
        model.setup(3, grid=grid, dtype="float64")
        w = {name: a for name, a in model.get_weights().items() if "running" not in name}
        w = {name: a + rng.normal(0, 0.3 if a.ndim == 1 else 0, a.shape) for name, a in w.items()}
        model.set_weights(w)
        return w, *model.gradients(batch)

    w, loss, gradients = on_grid(shape, work)[-1]
    assert gradients.keys() == w.keys()
    # An imaginary step gives a derivative that is exact to rounding.
    rng = np.random.default_rng(2)
    step = {name: rng.normal(size=a.shape) for name, a in w.items()}
    y = reference({name: w[name] + 1e-30j * step[name] for name in w}, batch["x"])
    expected = np.sum(y * y) / 3
    slope = sum(np.sum(gradients[name] * step[name]) for name in w)
    assert_allclose([loss, slope], [expected.real, expected.imag * 1e30], rtol=1e-10)


def test_lenet():
    check(lambda: models.LeNet(10, name="m"), lenet, (1, 20, 17), (1, 2))


@pytest.mark.parametrize("shape", [(1, 2), (2, 2)], ids=shape_id)  # uneven shards, an empty one
@pytest.mark.parametrize(("block", "strides"), [(BasicBlock, (1, 0)), (BottleneckBlock, (0, 1, 0))])
def test_resnets_do_not_depend_on_the_grid(block, strides, shape):
    def make():
        return models.ResNet(block, 4, (1, 2), (2, 3), name="m", width=1.5)

    check(make, lambda w, x: resnet(w, x, strides), (2, 19, 14), shape)


def shapes_only(module, dims):
    """The graph with all its dims, but no memory for its weights."""
    y = module(lbann.Input(data_field="x", dims=dims))
    graph = lbann.traverse_layer_graph(y)
    return Network(graph, {"loss": lbann.ObjectiveFunction()}, [], {}, Grid(), np.dtype("float32"))


@pytest.mark.parametrize(
    ("kind", "published"),  # torchvision's counts, which include a bias for each class
    [
        (models.ResNet18, 11_689_512),
        (models.ResNet34, 21_797_672),
        (models.ResNet50, 25_557_032),
        (models.ResNet101, 44_549_160),
        (models.ResNet152, 60_192_808),
        (models.WideResNet50_2, 68_883_240),
    ],
)
def test_resnets_have_their_published_sizes(kind, published):
    network = shapes_only(kind(1000, name="m"), (3, 224, 224))
    trained = [w for w in network.weights if "running" not in w.name]
    assert sum(math.prod(w.shape.dims) for w in trained) == published - 1000
    assert network.find("m_avgpool_instance1").input_dims[0][1:] == (7, 7)


def test_alexnet_has_its_published_layers():
    network = shapes_only(models.AlexNet(1000, name="m"), (3, 227, 227))
    assert sum(math.prod(w.shape.dims) for w in network.weights) == 62_378_344
    letters = {"Convolution": "C", "Relu": "r", "LocalResponseNormalization": "n"}
    letters |= {"Pooling": "p", "FullyConnected": "F", "Dropout": "d"}
    found = "".join(letters[type(layer).__name__] for layer in network.layers[1:])
    assert found == "CrnpCrnpCrCrCrpFrdFrdF"
    pools = [network.find(f"m_pool{n}_instance1").output_dims[0] for n in (1, 2, 5)]
    assert pools == [(96, 27, 27), (256, 13, 13), (256, 6, 6)]


@pytest.mark.parametrize("zero", [True, False])
def test_a_block_with_a_zeroed_residual_starts_as_its_shortcut(zero, rng):
    y = BottleneckBlock(8, 2, False, zero)(lbann.Input(data_field="x", dims=(8, 3, 3)))
    model, x = lbann.Model(layers=y), rng.normal(size=(2, 8, 3, 3))
    model.setup(2, dtype="float64")
    assert np.array_equal(model.predict({"x": x}, y), relu(x)) == zero


def test_scripts_find_the_weights_to_regularize_before_setup():
    def names(grid):
        y = models.ResNet18(10, width=2.0)(lbann.Input(data_field="x"))
        kinds = lbann.Convolution, lbann.FullyConnected
        return [
            w.name for x in lbann.traverse_layer_graph(y) if type(x) in kinds for w in x.weights
        ]

    for found in on_grid((1, 2), names):
        assert len(found) == 22  # 18 layers and 4 shortcuts
        assert found[0] == "resnet18_module1_conv1_conv_kernel"
        assert found[-1] == "resnet18_module1_fc_matrix"


@pytest.mark.parametrize(("given", "used"), [(0, -1), (1, 1), (2, 2)])
def test_the_group_size_reaches_every_batch_norm(given, used):
    y = models.WideResNet50_2(2, bn_statistics_group_size=given)(lbann.Input(data_field="x"))
    norms = [x for x in lbann.traverse_layer_graph(y) if type(x) is lbann.BatchNormalization]
    assert [x.statistics_group_size for x in norms] == [used] * 53


def test_a_model_can_be_applied_twice_with_one_set_of_weights():
    unit = ConvBNRelu(2, 3, 1, 1, name="m")
    network = shapes_only(lambda x: unit(unit(x)), (2, 4, 4))
    trained = [w.name for w in network.weights if "running" not in w.name]
    assert trained == ["m_conv_kernel", "m_bn_scale", "m_bn_bias"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: models.ResNet(BasicBlock, 2, (1, 1), (4,)), "2 layer_sizes and 1 layer_channels"),
        (lambda: models.ResNet(BasicBlock, 2, (-1,), (4,)), "layer_sizes must be at least 0"),
        (lambda: models.ResNet18(2, width=0.01), "width=0.01 leaves none of 64 channels"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
