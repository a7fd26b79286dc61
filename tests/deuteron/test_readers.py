import os

import numpy as np
import pytest
from numpy.testing import assert_allclose

import deuteron as lbann
from deuteron.data.dataset import Dataset, Sample, SampleDims, construct_python_dataset_reader
from deuteron.data.formats.idx import read_idx
from deuteron.data.reader_pb2 import DataReader, Reader
from tests.support import jobs, mlp
from tests.support.grids import on_grid
from tests.support.idx import write_bars

pytestmark = pytest.mark.usefixtures("reference_backend")


def seen(*readers, fields=("samples",), epochs=1, **options):
    """The samples of each mode and field, in the order that a run reads them."""

    class Watch(lbann.Callback):
        def on_batch_begin(self, run):
            run.keep(run.network.layers)

        def on_batch_end(self, run):
            for layer, (y,) in run.results.outputs.items():
                if isinstance(layer, lbann.Input):
                    rows = y.to_numpy().T.reshape(-1, *layer.output_dims[0])
                    found.setdefault((run.mode, layer.data_field), []).extend(rows)

        on_batch_evaluate_begin, on_batch_evaluate_end = on_batch_begin, on_batch_end

    found, terms = {}, [lbann.L2Norm2(lbann.Input(data_field=field)) for field in fields]
    model = lbann.Model(epochs, objective_function=terms, callbacks=Watch())
    lbann.run(lbann.Trainer(16), model, DataReader(reader=readers), lbann.SGD(), **options)
    return {key: np.array(rows) for key, rows in found.items()}


def python_reader(folder, source, **options):
    functions = "\ndef count(): return 20\ndef dims(): return (2,)\n"
    jobs.write_script(folder, source + functions, "my_reader.py")
    names = {
        "sample_function": "get",
        "num_samples_function": "count",
        "sample_dims_function": "dims",
    }
    python = {"module": "my_reader", "module_dir": str(folder), **names}
    return Reader(
        **{"name": "python", "role": "train", "fraction_of_data_to_use": 1, "python": python}
        | options
    )


def test_a_readers_module_is_loaded_afresh_in_the_work_dir_with_the_environment(tmp_path):
    source = "import os, pathlib\nk = int(pathlib.Path('k').read_text()) + int(os.environ['MORE'])"
    source += "\ndef get(i): return [i, k + {}]"
    (tmp_path / "work").mkdir()
    before = os.getcwd()
    for number in (1, 2):
        (tmp_path / "work/k").write_text(str(10 * number))
        reader = python_reader(tmp_path, source.format(number))
        found = seen(reader, work_dir=tmp_path / "work", environment={"MORE": 100})
        assert found["train", "samples"].tolist() == [[i, 100 + 11 * number] for i in range(20)]
    assert (os.getcwd(), os.environ.get("MORE")) == (before, None)


def test_fractions_divide_the_samples_alike_on_any_grid(tmp_path):
    options = {"shuffle": True, "fraction_of_data_to_use": 0.8, "validation_fraction": 0.25}
    reader = python_reader(tmp_path, "def get(i): return (x for x in (i, 0))", **options)
    alone, spread = (
        on_grid(s, lambda grid: seen(reader, epochs=2, grid=grid))[0] for s in ((1, 1), (3, 1))
    )
    np.testing.assert_equal(alone, spread)
    train, validate = (
        alone[mode, "samples"][:, 0].reshape(2, -1).tolist() for mode in ("train", "validate")
    )
    assert (len(train[0]), len(validate[0]), len({*train[0], *train[1], *validate[0]})) == (
        12,
        4,
        16,
    )
    assert train[0] != train[1]
    assert max(train[0] + validate[0]) > 15


class Squares(Dataset):
    def __len__(self):
        return 5

    def __getitem__(self, index):
        return Sample(np.full((2, 2), index), np.eye(3)[index % 3], np.array([index**2]))

    def get_sample_dims(self):
        return SampleDims([2, 2], 3, 1)


def test_a_dataset_gives_all_its_fields(tmp_path):
    reader = construct_python_dataset_reader(Squares(), tmp_path / "d.pkl", role="test")
    found = seen(reader, fields=("samples", "labels", "responses"), epochs=0)
    assert found["test", "samples"].shape == (5, 2, 2)
    assert found["test", "labels"].argmax(axis=1).tolist() == [0, 1, 2, 0, 1]
    assert found["test", "responses"].ravel().tolist() == [0, 1, 4, 9, 16]


def test_mnist_files_are_scaled_and_their_labels_one_hot(tmp_path):
    write_bars(tmp_path, zipped=True)
    names = {"data_filename": "t10k-images-idx3-ubyte", "label_filename": "t10k-labels-idx1-ubyte"}
    reader = Reader(
        name="mnist", role="train", data_filedir=str(tmp_path), absolute_sample_count=30, **names
    )
    reader.transforms.add().scale.scale = 0.5
    found = seen(reader, fields=("samples", "labels"))
    images, labels = (read_idx(tmp_path / f"{name}.gz")[:30] for name in names.values())
    assert_allclose(found["train", "samples"], images[:, None] / 2)
    assert_allclose(found["train", "labels"], np.eye(10)[labels])


def test_synthetic_samples_are_normal_and_the_same_in_every_epoch():
    reader = Reader(
        name="synthetic",
        role="train",
        num_samples=40,
        num_labels=4,
        synth_dimensions="5 6",
        percent_of_data_to_use=1,
    )
    found = seen(reader, fields=("samples", "labels"), epochs=2)
    first, second = found["train", "samples"].reshape(2, 40, 5, 6)
    assert np.array_equal(first, second)
    assert (first.mean(), first.std()) == pytest.approx((0, 1), abs=0.1)
    assert (found["train", "labels"].sum(axis=1) == 1).all()
    assert found["train", "labels"].any(axis=0).all()


@pytest.mark.parametrize(
    ("source", "options", "complaint"),
    [
        ("def get(i): return [i]", {}, r"sample 0: its samples must be 2 number\(s\)"),
        ("def gets(i): ...", {}, "unknown function 'get'; did you mean 'gets'"),
        ("get = abs", {"fraction_of_data_to_use": 0}, "set fraction_of_data_to_use"),
        ("get = abs", {"absolute_sample_count": 21}, "21 of its 20 samples"),
        ("get = abs", {"validation_fraction": 1}, "below 1"),
        ("get = abs", {"role": "tarin"}, "did you mean 'train'"),
        ("get = abs", {"name": "imagenet"}, "'imagenet' is not supported"),
        ("get = abs", {"transforms": [{"colorize": {}}]}, "transform colorize is not supported"),
        (
            "import deuteron as d\nd.run(d.Trainer(1), d.Model(), {}, None)",
            {},
            "under `if __name__",
        ),
    ],
)
def test_faulty_readers_are_explained(tmp_path, source, options, complaint):
    with pytest.raises((ValueError, RuntimeError), match=complaint):
        seen(python_reader(tmp_path, source, **options))


def test_a_python_metric_is_averaged_like_any_other(tmp_path):
    jobs.write_script(tmp_path, "def evaluate(path, rank): return len(path) + rank", "my_metric.py")

    def work(grid):
        model = mlp.classifier(epochs=0)
        model.metrics.append(lbann.PythonMetric("mine", "my_metric", str(tmp_path)))
        lbann.run(lbann.Trainer(2), model, {"test": mlp.samples(3)}, None, grid=grid)
        return model.history["test"]["mine"]

    assert on_grid((2, 1), work) == [[len("trainer0/model0")]] * 2


def test_evaluate(rng):
    x = lbann.Reshape(lbann.Input(data_field="samples"), dims=[2, 3])
    pieces = lbann.Slice(x, axis=1, slice_points=[0, 1, 3])
    ends = lbann.Negative(pieces), lbann.Dropout(pieces, keep_prob=0.5, name="dropped")
    inputs = rng.normal(size=(9, 3, 2)).astype(np.float32)
    first, second = lbann.evaluate(list(ends), inputs)
    assert_allclose(np.concatenate([-first, second], axis=2), inputs.reshape(9, 2, 3))
    trained = lbann.evaluate(x, inputs, ["dropped"], training=True)
    assert set((trained / second).ravel()) == {0, 2}


def test_evaluate_uses_trained_weights_and_leaves_the_model_as_it_is(capsys):
    model, data = mlp.classifier(), mlp.samples(6)
    lbann.run(lbann.Trainer(4), model, {"train": data}, lbann.Adam(0.1))
    model.callbacks.append(lbann.CallbackPrintModelDescription())
    assert_allclose(model(data["samples"], outputs="y"), model.predict(data, "y"), rtol=1e-6)
    assert (list(model.history), len(model.callbacks), capsys.readouterr().out) == (
        ["train"],
        1,
        "",
    )
