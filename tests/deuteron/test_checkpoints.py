"""Saving, resuming and loading. What can go wrong is in `test_checkpoint_faults.py`."""

import os
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from safetensors.numpy import load_file

import deuteron as lbann
from deuteron.storage import shards
from distmat import entrywise_map
from tests.support import mlp
from tests.support.grids import on_grid
from tests.support.resumable import DATA, Interrupt, network, train

pytestmark = pytest.mark.usefixtures("reference_backend")
FIXTURE = Path(__file__).parent / "checkpoint-version-1"


def assert_close(found, expected):
    for mode, curves in expected[0].items():
        for name, curve in curves.items():
            assert_allclose(found[0][mode][name], curve, rtol=1e-9)
    for name, array in expected[1].items():
        assert_allclose(found[1][name], array, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize(
    "periods",
    [{"checkpoint_steps": 2}, {"checkpoint_epochs": 1}, {"checkpoint_secs": 1e-9}, {}],
    ids=str,
)
@pytest.mark.sweep
def test_a_resumed_run_is_bit_identical_to_an_unbroken_one(tmp_path, periods, capsys):
    def work(grid):
        with pytest.raises(InterruptedError):
            train(tmp_path, grid, at=5, **periods)
        return train(tmp_path, grid), train(tmp_path / "none", grid)

    resumed, unbroken = on_grid((2, 2), work)[0]
    assert_equal(resumed, unbroken)
    assert capsys.readouterr().out.count("Resuming from") == 1


@pytest.mark.parametrize(
    ("before", "after", "layout"),
    [
        ((2, 2), (3, 1), "model_parallel"),
        ((2, 1), (3, 2), "model_parallel"),
        ((6, 1), (1, 2), "data_parallel"),
        ((1, 1), (1, 6), "data_parallel"),
    ],
)
@pytest.mark.sweep
def test_a_run_resumes_mid_epoch_on_another_grid_and_layout(tmp_path, before, after, layout):
    with pytest.raises(InterruptedError):
        on_grid(before, lambda grid: train(tmp_path, grid, at=5, checkpoint_steps=1))
    resumed = on_grid(after, lambda grid: train(tmp_path, grid, layout))[0]
    assert_close(resumed, train(tmp_path / "none"))


@pytest.mark.ranks(2, 3)
def test_real_ranks_resume_bit_identically(grid, shared_tmp_path):
    with pytest.raises(InterruptedError):
        train(shared_tmp_path, grid, at=4, checkpoint_steps=1)
    assert_equal(train(shared_tmp_path, grid), train(shared_tmp_path / "none", grid))


def test_a_loaded_model_takes_the_same_next_steps_on_any_grid(tmp_path):
    def save(grid):
        model = network("model_parallel")
        model.setup(4, mlp.DIMS, lbann.Adam(0.05), grid, "float64", seed=7)
        model.epoch_size = 8
        model.train_step(mlp.samples(4))
        model.save(tmp_path)
        return steps(model)

    def steps(model):
        return [model.train_step(mlp.samples(4, seed)) for seed in range(3)]

    expected = on_grid((2, 2), save)[0]
    assert on_grid((2, 2), lambda grid: steps(lbann.load(tmp_path, grid)))[0] == expected
    assert_allclose(on_grid((3, 1), lambda grid: steps(lbann.load(tmp_path, grid)))[0], expected)


def test_a_loaded_model_finishes_its_run_with_its_schedule(tmp_path):
    with pytest.raises(InterruptedError):
        train(tmp_path, at=5, checkpoint_steps=1)
    model = lbann.load(tmp_path)
    assert not any(isinstance(c, lbann.CallbackCheckpoint | Interrupt) for c in model.callbacks)
    model.epochs = 2
    lbann.run(lbann.Trainer(4), model, DATA, None)
    assert_equal((model.history, model.get_weights()), train(tmp_path / "none"))


def test_a_version_1_checkpoint_resumes_and_loads(tmp_path):
    """It was written by `train(..., at=5, checkpoint_steps=5)` on a 2×2 grid."""
    assert_close(train(tmp_path, restart_dir=str(FIXTURE)), train(tmp_path / "none"))
    model = lbann.load(FIXTURE)
    assert (model.state.progress.steps, model.state.progress.epoch.samples_done) == (5, 8)


@pytest.mark.parametrize("layout", ["model_parallel", "data_parallel"])
def test_each_entry_is_written_once_and_read_only_where_it_is_needed(tmp_path, layout, monkeypatch):
    def save(grid):
        y = lbann.FullyConnected(lbann.Input(data_field="x"), num_neurons=8, data_layout=layout)
        model = lbann.Model(objective_function=lbann.L2Norm2(y))
        model.setup(2, {"x": 6}, lbann.Adam(), grid)
        model.save(tmp_path)

    on_grid((2, 2), save)
    files = [load_file(file) for file in tmp_path.glob("*/*.safetensors")]
    assert len(files) >= 3
    assert sum(tensor.size for file in files for tensor in file.values()) == 3 * 8 * 6
    opened, safe_open = [], shards.safe_open
    monkeypatch.setattr(shards, "safe_open", lambda *a: opened.append(a) or safe_open(*a))
    on_grid((2, 2), lambda grid: lbann.load(tmp_path, grid))
    assert len(opened) == 2 * 4  # to check, and to read


def test_only_the_last_checkpoints_stay_and_other_files_are_left_alone(tmp_path):
    (foreign := tmp_path / "trainer0" / "checkpoint-500").mkdir(parents=True)
    train(tmp_path, checkpoint_steps=1)
    names = ["checkpoint-500", "checkpoint.000008", "checkpoint.000009"]
    assert sorted(os.listdir(foreign.parent)) == names
    files = list((foreign.parent / names[-1]).iterdir())
    assert len({file.stat().st_mode for file in files}) == 1
    assert lbann.load(foreign.parent / names[-1]).state.progress.steps == 9
    train(tmp_path / "all", checkpoint_steps=1, keep=0)
    assert len(os.listdir(tmp_path / "all" / "trainer0")) == 9


def test_a_finished_run_does_not_train_again(tmp_path):
    assert_equal(train(tmp_path)[1], train(tmp_path, at=9)[1])


def test_a_users_layer_is_found_by_name_and_a_missing_one_is_named(tmp_path):
    class Amplifier(lbann.Layer):
        gain: float = 1.0

        def fp_compute(self, inputs, outputs):
            entrywise_map(lambda x: self.gain * x, *inputs, out=outputs)

    model = lbann.Model(layers=Amplifier(lbann.Input(data_field="x"), gain=3, name="y"))
    model.setup(2, {"x": 2})
    model.save(tmp_path)
    assert lbann.load(tmp_path).predict({"x": np.ones((1, 2))}, "y").tolist() == [[3, 3]]
    Amplifier.__name__ = "Forgotten"
    with pytest.raises(ValueError, match=r"Amplifier.*import the module"):
        lbann.load(tmp_path)


def test_a_model_without_a_stored_form_still_resumes(tmp_path):
    class Mapped(lbann.Layer):
        differentiable = False
        function: object = None

        def fp_compute(self, inputs, outputs):
            entrywise_map(self.function, *inputs, out=outputs)

    def build(**options):
        x = Mapped(lbann.Input(data_field="samples"), function=lambda x: 2 * x)
        loss = lbann.L2Norm2(lbann.FullyConnected(x, num_neurons=2, name="y"))
        return lbann.Model(1, objective_function=loss, **options)

    lbann.run(lbann.Trainer(4), model := build(), DATA, lbann.Adam())
    with pytest.warns(UserWarning, match="not the graph"):
        model.save(tmp_path)
    with pytest.raises(ValueError, match=r"function cannot be stored.*restart_dir"):
        lbann.load(tmp_path)
    again = build(callbacks=lbann.CallbackCheckpoint(restart_dir=str(tmp_path)))
    lbann.run(lbann.Trainer(4), again, DATA, lbann.SGD(100))
    assert_equal(again.get_weights(), model.get_weights())


def test_edits_after_setup_are_saved_and_loading_reads_no_other_file(tmp_path):
    np.save(tmp_path / "w.npy", np.eye(2))
    weights = lbann.Weights(lbann.NumpyInitializer(str(tmp_path / "w.npy")))
    y = lbann.FullyConnected(lbann.Input(data_field="x"), num_neurons=2, weights=weights)
    scaled = lbann.Scale(y, constant=2, name="y")
    model = lbann.Model(layers=scaled, metrics=lbann.PythonMetric(module="elsewhere"))
    model.setup(1, {"x": 2})
    scaled.constant = 5
    model.save(tmp_path)
    (tmp_path / "w.npy").unlink()
    loaded = lbann.load(tmp_path)
    assert loaded.predict({"x": [[1, 2]]}, "y").tolist() == [[5, 10]]
    assert not loaded.metrics


def test_exported_weights_are_one_plain_file(tmp_path):
    def work(grid):
        model = network("model_parallel")
        model.setup(4, mlp.DIMS, grid=grid)
        model.export_weights(tmp_path / "weights.safetensors")
        return model.get_weights()

    expected = on_grid((3, 2), work)[0]
    assert_equal(load_file(tmp_path / "weights.safetensors"), expected)
    assert os.listdir(tmp_path) == ["weights.safetensors"]


@pytest.mark.parametrize("at", [2, 6, 8, 14])
@pytest.mark.sweep
def test_a_script_with_several_runs_resumes_the_right_one(tmp_path, at):
    def script(folder, at=-1):
        saving = lbann.CallbackCheckpoint(folder, checkpoint_steps=1)
        model = mlp.classifier(epochs=2, callbacks=[saving, Interrupt(at)])
        for optimizer in lbann.SGD(0.1, 0.9), lbann.Adam(0.05), lbann.Adam(0.01):
            lbann.run(lbann.Trainer(4), model, DATA | {"test": DATA["validate"]}, optimizer)
        return model.history["train"], model.history["validate"], model.get_weights()

    with pytest.raises(InterruptedError):
        script(tmp_path, at)
    unbroken = script(tmp_path / "none")
    assert_equal(script(tmp_path), unbroken)
    assert_equal(script(tmp_path), unbroken)


def test_save_and_a_callback_share_a_folder(tmp_path):
    history, weights = train(tmp_path, keep=0)
    (other := mlp.classifier()).setup(4, mlp.DIMS)
    for _ in range(2):
        other.save(tmp_path)
    assert_equal(lbann.load(tmp_path).get_weights(), other.get_weights())
    assert_equal(train(tmp_path / "trainer0", at=0), (history, weights))
    for _ in range(2):
        other.save(tmp_path / "trainer0")
    assert len(os.listdir(tmp_path / "trainer0")) == 3 + 1


def test_state_that_an_init_keeps_is_not_lost_in_silence(tmp_path):
    class Times(lbann.Identity):
        def __init__(self, *parents, factor=1.0, **options):
            super().__init__(*parents, **options)

    model = lbann.Model(layers=Times(lbann.Input(data_field="x"), factor=5))
    model.setup(1, {"x": 2})
    with pytest.warns(UserWarning, match="its __init__ takes factor"):
        model.save(tmp_path)


def test_named_branches_cannot_change_places(tmp_path):
    def script(names):
        x = lbann.Input(data_field="samples")
        terms = [lbann.L2Norm2(lbann.FullyConnected(x, num_neurons=2, name=name)) for name in names]
        model = lbann.Model(
            1, objective_function=terms, callbacks=lbann.CallbackCheckpoint(tmp_path)
        )
        model.data_info = {"fill": np.nan}
        lbann.run(lbann.Trainer(4), model, DATA, lbann.Adam())

    script("ab")
    script("ab")
    with pytest.raises(ValueError, match='"b" has another place'):
        script("ba")


def test_new_layers_get_other_names_than_those_of_a_loaded_model():
    def work(grid):
        names = {layer.name for layer in lbann.load(FIXTURE).layers}
        return names & {lbann.Input(data_field="x").name for _ in range(99)}

    assert on_grid((1, 1), work) == [set()]
