"""Whole models as ONNX files: their inputs and outputs, their data's terms, ranks and failures."""

import json
import sys

import numpy as np
import onnx
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

import deuteron as lbann
from deuteron.models import LeNet, ResNet18
from deuteron.storage.onnx import converter, file
from distmat import Grid
from distmat.io.files import OutputError
from operators import Operator, fn
from tests.support import gpt2, llama
from tests.support.data_files import command, flowers, frame, train
from tests.support.gan import DIMS, gan
from tests.support.grids import message_on_all_ranks, on_grid
from tests.support.images import COLOURS, pixels_of, write_colours
from tests.support.offset import Offset
from tests.support.onnx import dtypes, opened, served

pytestmark = pytest.mark.usefixtures("reference_backend")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def field(name="samples", dims=4):
    return lbann.Input(data_field=name, dims=dims)


def dense(x, width=3, **options):
    return lbann.FullyConnected(x, num_neurons=width, has_bias=True, **options)


def set_up(grid=None, **parts):
    (model := lbann.Model(**parts)).setup(4, optimizer=lbann.SGD(learn_rate=0.01), grid=grid)
    return model


def classifier(scores, grid=None):
    y = lbann.Softmax(scores, name="y")
    return set_up(grid, objective_function=lbann.CrossEntropy(y, field("labels", 1)))


def signature(model, path, outputs=None):
    model.export_onnx(path, outputs)
    session = opened(path)
    return dtypes(session.get_inputs()), list(dtypes(session.get_outputs()))


def metadata(path):
    return {entry.key: json.loads(entry.value) for entry in onnx.load(path).metadata_props}


@pytest.mark.parametrize(
    ("module", "dims"),
    [(LeNet, (1, 28, 28)), pytest.param(ResNet18, (3, 32, 32), marks=pytest.mark.drill)],
)
def test_a_trained_image_classifier_takes_any_batch_size(module, dims, path, rng):
    model = classifier(module(10)(field(dims=dims)))
    batch = {"samples": rng.normal(size=(7, *dims)), "labels": np.arange(7)}
    model.train_step({name: x[:4] for name, x in batch.items()})  # which moves running statistics
    assert signature(model, path) == ({"samples": "float32"}, ["y"])
    expected = model.predict(batch, "y")
    for count in 1, 7:
        found = served(path, {"samples": batch["samples"][:count]})["y"]
        assert_allclose(found, expected[:count], rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("ranks", [1, 2])
def test_gpt2_takes_token_ids_and_stores_its_tied_table_once(ranks, path):
    weights, batch = gpt2.write_gpt2(path.parent), gpt2.text(3)

    def work(grid):
        model = lbann.models.gpt2(path.parent, gpt2.TOKENS, tensor_parallel=ranks)
        model.setup(2, grid=grid, backend="numpy")
        model.export_onnx(path)
        model.export_onnx(path.with_name("loss.onnx"), "loss")

    on_grid((ranks, 1), work)
    session = opened(path)
    assert dtypes(session.get_inputs()) == {"samples": "int64"}
    logits = served(path, batch)["logits"]
    assert_allclose(logits, gpt2.logits(weights, batch["samples"]), atol=2e-5)
    losses = served(path.with_name("loss.onnx"), batch)["loss"]
    assert_allclose(losses.mean(), gpt2.loss(weights, batch), rtol=1e-5)
    sizes = [np.prod(x.dims) for x in onnx.load(path).graph.initializer]
    assert sizes.count(gpt2.VOCABULARY * gpt2.WIDTH) == 1
    for stray in -1, gpt2.VOCABULARY:
        with pytest.raises(InvalidArgument, match="out of data bounds"):
            session.run(None, {"samples": np.full((1, gpt2.TOKENS), stray)})


def test_llama_on_ranks_that_do_not_divide_its_heads(path):
    weights, batch = llama.write_llama(path.parent), gpt2.text(3)

    def work(grid):
        model = lbann.models.llama(path.parent, gpt2.TOKENS, tensor_parallel=2)
        model.setup(2, grid=grid, backend="numpy")
        model.export_onnx(path)

    on_grid((2, 1), work)
    logits = served(path, batch)["logits"]
    assert_allclose(logits, llama.logits(weights, batch["samples"]), atol=2e-5)


def test_any_grid_writes_the_same_file(path, rng):
    batch = {"samples": rng.normal(size=(5, 2, 5, 4))}

    def work(grid):
        split = {"height_groups": grid.size}
        x = field(dims=(2, 5, 4))
        h = lbann.Convolution(x, out_channels=3, kernel_size=3, name="c", parallel_strategy=split)
        h = dense(h, 7, name="h", data_layout="model_parallel")
        model = classifier(dense(h, name="s", weights=lbann.Weights(sharded=True, name="w")), grid)
        model.export_onnx(path.with_name(f"{grid.size}.onnx"))
        return model.predict(batch, "y")

    for shape in (1, 1), (3, 1), (2, 2):
        expected, *_ = on_grid(shape, work)
        assert_allclose(
            served(path.with_name(f"{np.prod(shape)}.onnx"), batch)["y"], expected, 1e-4
        )
    assert len({each.read_bytes() for each in path.parent.iterdir()}) == 1


def test_the_default_outputs_are_what_a_person_would_serve(path):
    def outputs(**parts):
        return signature(set_up(**parts), path)

    only_samples = {"samples": "float32"}
    assert signature(classifier(dense(field())), path) == (only_samples, ["y"])
    assert signature(classifier(dense(field(), name="logits")), path)[1] == ["logits"]
    ends = [lbann.Relu(x := field(), name="a"), dense(x, name="b")]
    assert outputs(layers=ends) == (only_samples, ["a", "b"])

    restored = dense(dense(x := field(), 2), 4, name="restored")
    assert outputs(objective_function=lbann.MeanSquaredError(restored, x))[1] == ["restored"]
    restored = dense(dense(x := field(), 2), 4, name="restored")
    assert outputs(objective_function=((restored - x) ** 2).mean())[1] == ["restored"]
    assert outputs(objective_function=lbann.L2Norm2(dense(field(), name="y")))[1] == ["y"]
    (model := gan()).setup(2, DIMS)
    with pytest.raises(ValueError, match="name some with outputs="):
        model.export_onnx(path)

    h = dense(lbann.Concatenation(field("age", 1), field()))
    price = lbann.L2Norm2(lbann.Subtract(dense(h, 1, name="price"), field("paid", 1)))
    kind = lbann.SoftmaxCrossEntropy(scores := dense(h), field("labels", 1))
    lbann.Softmax(scores, name="kind")
    found = outputs(objective_function=[price, kind])
    assert found == ({"samples": "float32", "age": "float32"}, ["price", "kind"])


def test_outputs_may_be_one_value_and_share_a_name_with_weights(path, rng):
    h = dense(x := field(), name="h", weights=lbann.Weights(name="h"))
    model = set_up(layers=[lbann.Dropout(h, name="d"), lbann.Identity(x, name="same")])
    model.export_onnx(path, ["d", h, "same", "h"])
    found = served(path, batch := {"samples": rng.normal(size=(2, 4))})
    assert list(found) == ["d", "h", "same"]
    for name, y in found.items():
        assert_allclose(y, model.predict(batch, name), rtol=1e-5)


def test_only_fields_of_indices_are_integers(path):
    def embedded(ids):
        return lbann.Reduction(lbann.Embedding(ids, num_embeddings=9, embedding_dim=2))

    pieces = lbann.Slice(field("mixed"), slice_points=[0, 1, 4])
    y = lbann.Sum(
        embedded(lbann.Reshape(lbann.AddConstant(ids := field("ids"), constant=1), dims=[2, 2])),
        lbann.Reduction(lbann.EqualConstant(ids, constant=0)),
        embedded((text := field("text"))[:-1]),
        (text != 0).sum(),
        embedded(lbann.Identity(pieces)),
        lbann.Reduction(lbann.Identity(pieces)),
        embedded(lbann.Floor(field("real"))),
        name="y",
    )
    found, _ = signature(model := set_up(layers=y), path)
    assert found == {"ids": "int64", "text": "int64", "mixed": "float64", "real": "float64"}
    model.data_info["field_dtypes"] = {"ids": "int32", "real": "uint8"}  # as from_torch notes them
    assert signature(model, path.with_name("imported.onnx"))[0] == found | {"real": "uint8"}
    batch = dict.fromkeys(("ids", "text"), np.array([[0, 7, -1, 3]]))
    batch |= dict.fromkeys(("mixed", "real"), np.array([[2, 0.5, 1.25, 3]]))
    assert_allclose(served(path, batch)["y"], model.predict(batch, y), rtol=1e-5)


def test_a_field_that_a_module_took_without_an_axis_has_none(path):
    step, gain = (lbann.Input(data_field=name, dims=1) for name in ("step", "gain"))
    vector = lbann.Embedding(step, num_embeddings=9, embedding_dim=2)
    model = set_up(layers=lbann.Identity(vector * gain, name="y"))
    model.data_info["scalar_fields"] = ["step", "gain"]  # as from_torch notes them
    model.export_onnx(path)
    batch = {"step": np.array([0, 7, 3]), "gain": np.array([0.5, 2, -1])}
    assert_allclose(served(path, batch)["y"], model.predict(batch, "y"), rtol=1e-6)


def test_what_only_training_reads_is_left_out(path):
    y = lbann.TrainingSwitch(Offset(field("teacher")), field(), name="y")
    assert signature(set_up(layers=y), path) == ({"samples": "float32"}, ["y"])


def test_a_generator_takes_a_batch_size_and_draws_anew(path):
    noise = [lbann.Gaussian(mean=1, stdev=2, neuron_dims=50) for _ in range(2)]
    y = lbann.Subtract(noise, name="y")
    ends = [y, lbann.Uniform(min=1, max=3, neuron_dims=50, name="u")]
    assert signature(set_up(layers=ends), path)[0] == {"batch_size": "int64"}
    session = opened(path)
    (y, u), (again, _) = (session.run(None, {"batch_size": np.array(400)}) for _ in range(2))
    assert y.shape == (400, 50)
    assert (y != again).any()
    assert_allclose([y.mean(), y.std(), u.min(), u.max()], [0, 8**0.5, 1, 3], atol=0.15)


def test_a_softmax_of_nothing_but_minus_infinity_is_zero(path):
    set_up(layers=lbann.Softmax(field(dims=2), name="y")).export_onnx(path)
    found = served(path, {"samples": np.array([[-np.inf, -np.inf], [-np.inf, 0]])})
    assert found["y"].tolist() == [[0, 0], [0, 1]]


def test_a_script_s_classes_columns_and_reader_scale_go_along(path):
    x, y = flowers()
    table = frame(x, np.array(["a", "b", "c"])[y])
    data = {"samples": table.drop(columns="species"), "labels": table["species"]}
    model = classifier(dense(field(dims=3)))
    model.epochs = 1
    lbann.run(lbann.Trainer(4), model, {"train": data}, lbann.SGD(learn_rate=0.01))
    model.data_info["reader_scale"] = 0.25
    model.export_onnx(path)
    assert metadata(path) == {"classes": ["a", "b", "c"], "columns": {"samples": [*table][:3]}}
    assert_allclose(served(path, {"samples": x})["y"], model.predict(data, "y"), atol=1e-6)


def trained_on(table, path, *options):
    """Train from the command line and export. Returns what `deuteron predict` writes."""
    table.to_csv(data := path.with_name("data.csv"), index=False)
    saved, predicted = path.with_name("saved"), path.with_name("predicted.csv")
    train(data, "--epochs", 2, "--checkpoint", saved, *options)
    assert command("predict", saved, "--data", data, "-o", predicted) == 0
    lbann.load(saved).export_onnx(path)
    return pd.read_csv(predicted, skip_blank_lines=False)


@pytest.mark.parametrize("missing", ["fill", "drop"])
def test_a_table_with_text_and_gaps_gives_what_predict_does(missing, path, rng):
    x, y = flowers()
    table = frame(x, np.array(["a", "b", "c"])[y])
    table.insert(1, "soil", rng.choice(["clay", "sand", "Löss"], len(x)))
    table.loc[3, "soil"], table.loc[5, "width"] = "", np.nan
    predicted = trained_on(table, path, "--missing", missing, "--label", "species")
    about = metadata(path)
    assert about["categories"] == {"soil": ["Löss", "clay", "sand"]}
    batch = {"samples": table[about["columns"]["samples"]].values, "soil": table["soil"].to_numpy()}
    found = served(path, batch)["probabilities"]
    assert_allclose(found.max(axis=1), predicted["probability"], rtol=1e-5)
    is_whole = predicted["probability"].notna()
    assert is_whole.sum() == len(x) - 2 * (missing == "drop")
    names = np.array(about["classes"])[found.argmax(axis=1)]
    assert_array_equal(names[is_whole], predicted["species"][is_whole])
    unseen = served(path, {"samples": x[:2], "soil": np.array(["clay", "peat"])})["probabilities"]
    assert np.isnan(unseen).all(axis=1).tolist() == [False, True]


@pytest.mark.parametrize(("offset", "dtype"), [(100, "float32"), (1.7e9, "float64")])
def test_a_regression_keeps_its_own_units(offset, dtype, path):
    x, _ = flowers()
    predicted = trained_on(frame(x + offset, 30 * x[:, 0] + offset), path)
    session = opened(path)
    assert dtypes(session.get_inputs() + session.get_outputs()) == {
        "samples": dtype,
        "output": dtype,
    }
    found = served(path, {"samples": x + offset})["output"]
    assert_allclose(found[:, 0], predicted["species"], rtol=0, atol=2e-3)


def test_images_from_the_command_line_are_scaled(path, rng):
    images = rng.integers(0, 256, (40, 6, 6), np.uint8)
    np.savez(data := path.with_name("data.npz"), x=images, y=np.arange(40) % 2)
    train(data, "--model", "lenet", "--epochs", 1, "--checkpoint", saved := path.with_name("saved"))
    (model := lbann.load(saved)).export_onnx(path)
    batch = {"samples": images[:, None]}
    expected = model.predict(batch, "probabilities")
    assert_allclose(served(path, batch)["probabilities"], expected, rtol=1e-5)


@pytest.mark.parametrize("dims", [(3, 8, 8), 192])
def test_a_model_of_image_files_takes_their_pixels(dims, path):
    files = write_colours(path.with_name("colours"), count=2)
    model = classifier(dense(field(dims=dims)))
    model.epochs, about = 1, {"mean": [0.5, 0.4, 0.1], "std": [0.2, 0.3, 0.9]}
    data = lbann.ImageFolder(path.with_name("colours"), **about)
    lbann.run(lbann.Trainer(4), model, data, lbann.SGD(learn_rate=0.001))
    model.export_onnx(path)
    assert metadata(path) == {"classes": list(COLOURS), "images": {"dims": [3, 8, 8], **about}}
    found = served(path, {"samples": pixels_of(files).reshape(6, *np.atleast_1d(dims))})["y"]
    assert_allclose(found, model.predict({"samples": files}, "y"), atol=1e-6)


class Louder(lbann.Relu):
    def fp_compute(self, inputs, outputs):
        lbann.Identity._pass_on(self, *inputs, *outputs)


class Noisy(Operator):
    def forward(self, x):
        return x + fn.uniform(fn.to_int(x))


def test_one_error_on_all_ranks_lists_the_layers_that_cannot_be_exported(path):
    def work(comm):
        h = Offset(Offset(field(), name="first"), name="second")
        h = lbann.OperatorLayer(Louder(h, name="louder"), ops=[Noisy()], name="noisy")
        set_up(Grid(comm), layers=h).export_onnx(path)

    assert message_on_all_ranks(NotImplementedError, work).splitlines()[1:-1] == [
        "  Offset 'first', 'second': it has no converter",
        "  Louder 'louder': it has no converter, and overrides Relu.fp_compute",
        "  OperatorLayer 'noisy': ONNX has no counterpart of fn.uniform and fn.normal",
    ]
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize(
    ("convert", "kind", "message"),
    [
        (lambda graph, layer, x: None, TypeError, 'layer "own": its converter must return 1 Value'),
        (lambda graph, layer, x: graph.reshape(x, [2, 2]), ValueError, r"dims \[2, 2\], not \[4\]"),
        (lambda graph, layer, x: graph.op("Rectify", x), ValueError, "(?s)Rectify.*own/"),
        (lambda graph, layer, x: graph.op("Concat", x, x, axis=1), ValueError, "own/Concat"),
    ],
)
def test_a_faulty_converter_writes_nothing(convert, kind, message, path):
    converter(own := type("Own", (Offset,), {}))(convert)
    with pytest.raises(kind, match=message):
        set_up(layers=own(field(), name="own")).export_onnx(path)
    assert not path.exists()


def test_slips_are_named(path, monkeypatch):
    model = set_up(layers=dense(lbann.Input(data_field="x", dims=2, name="x"), name="scores"))
    for outputs, message in ("score", "scores"), ([], "is empty"), ("x", "would be named 'x'"):
        with pytest.raises(ValueError, match=message):
            model.export_onnx(path, outputs)
    with pytest.raises(ValueError, match=r"end its name in \.onnx"):
        model.export_onnx(path.with_suffix(".pt"))
    with pytest.raises(RuntimeError, match="not set up"):
        lbann.Model(layers=field()).export_onnx(path)
    with pytest.raises(TypeError, match=r"as in @converter\(Mine\)"):
        converter(lambda graph, layer, x: x)
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.delitem(sys.modules, file.__name__)
    with pytest.raises(ModuleNotFoundError, match="pip install onnx"):
        model.export_onnx(path)


def test_ranks_must_name_the_same_outputs(path):
    def work(comm):
        classifier(dense(field(), name="s"), Grid(comm)).export_onnx(path, "sy"[comm.rank % 2])

    assert "the outputs to export" in message_on_all_ranks(ValueError, work)


def test_a_large_model_has_a_second_file_and_a_failed_write_harms_neither(path, monkeypatch, rng):
    def wide(grid=None):
        return set_up(grid, layers=dense(dense(field(), 300), name="y"))

    def disk_is_full(*_):
        raise OSError(28, "No space left on device")

    def contents():
        return {each.name: each.read_bytes() for each in path.parent.iterdir()}

    def overwrite(comm):
        other = wide(Grid(comm))
        other.set_weights({name: 0 * w for name, w in other.get_weights().items()})
        other.export_onnx(path)

    monkeypatch.setattr(file, "MOST_BYTES", 5000)
    (model := wide()).export_onnx(path)
    assert set(before := contents()) == {"model.onnx", "model.onnx.data"}
    assert len(before["model.onnx"]) < 2000
    batch = {"samples": rng.normal(size=(3, 4))}
    assert_allclose(served(path, batch)["y"], model.predict(batch, "y"), atol=1e-5)
    monkeypatch.setattr(type(path), "write_bytes", disk_is_full)
    assert "No space left" in message_on_all_ranks(OutputError, overwrite)
    assert contents() == before
