"""TensorBoard's own reader gets the curves back."""

import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import deuteron as lbann
from tests.support import gan, mlp
from tests.support.grids import on_grid
from tests.support.resumable import Interrupt

pytestmark = pytest.mark.usefixtures("reference_backend")

DATA = {"train": mlp.samples(11), "validate": mlp.samples(3, 1), "test": mlp.samples(3, 2)}


def curves(folder):
    """Each tag's steps and values."""
    events = EventAccumulator(str(folder)).Reload()
    points = {
        tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]
    }
    return {tag: np.transpose(found) for tag, found in points.items()}


def train(folder, *callbacks, grid=None):
    board = lbann.CallbackTensorBoard(folder, batch_interval=1)
    model = mlp.classifier(
        callbacks=[board, lbann.CallbackStepLearningRate(step=1, amt=0.5), *callbacks]
    )
    optimizer = lbann.AdamW(0.1, groups=lbann.WeightsGroup("a", 0.01))
    lbann.run(lbann.Trainer(4), model, DATA, optimizer, grid=grid)
    return model


def test_one_rank_writes_the_history_and_the_rates(tmp_path):
    history = on_grid((2, 1), lambda grid: train(tmp_path, grid=grid).history)[0]
    assert len(list(tmp_path.iterdir())) == 1
    found = curves(tmp_path)
    for mode, steps in {"train": [3, 6], "validate": [3, 6], "test": [6]}.items():
        for name in "objective", "accuracy":
            assert_allclose(found[f"{mode}/{name}"], [steps, history[mode][name]], rtol=1e-6)
    steps, losses = found["batch/objective"]
    assert steps.tolist() == [1, 2, 3, 4, 5, 6]
    assert_allclose(losses.reshape(2, 3) @ [4, 4, 3] / 11, history["train"]["objective"], rtol=1e-6)
    assert_allclose(found["learn_rate/optimizer"][1], [0.1] * 3 + [0.05] * 3)
    assert_allclose(found["learn_rate/group1"][1], [0.01] * 3 + [0.005] * 3)


def test_a_resumed_run_has_the_curves_of_an_unbroken_one(tmp_path):
    train(tmp_path / "whole")
    saving = lbann.CallbackCheckpoint(checkpoint_dir=tmp_path / "saved")
    with pytest.raises(InterruptedError):
        train(tmp_path / "broken", saving, Interrupt(5))
    train(tmp_path / "broken", saving)
    np.testing.assert_equal(curves(tmp_path / "broken"), curves(tmp_path / "whole"))


def test_in_train_step_each_objective_has_its_curve(tmp_path):
    model = gan.gan(bound=True, callbacks=lbann.CallbackTensorBoard(tmp_path, batch_interval=4))
    model.setup(2, gan.DIMS, lbann.SGD())
    turns = ["critic", "generator"] * 3
    losses = [model.train_step(gan.batch(2), name, learn_rate=0.25) for name in turns]
    found = curves(tmp_path)
    assert sorted(found) == ["batch/critic", "batch/generator", "learn_rate/optimizer"]
    assert_allclose(found["batch/critic"], [[1, 5], [losses[0], losses[4]]], rtol=1e-6)
    assert_allclose(found["batch/generator"], [[2, 4], [losses[1], losses[3]]], rtol=1e-6)
    assert set(found["learn_rate/optimizer"][1]) == {0.25}


def test_a_bad_folder_is_refused_at_once_and_a_later_failure_costs_no_training(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="file"):
        train(tmp_path / "file" / "runs", Interrupt(0))
    epochs = []

    class Remove(lbann.Callback):
        def on_epoch_end(self, run):
            epochs.append(run.epoch)
            shutil.rmtree(tmp_path / "runs", ignore_errors=True)

    with pytest.raises(OSError, match=r"cannot write .*events\.out"):
        train(tmp_path / "runs", Remove())
    assert epochs == [1, 2]


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    train("~/runs")
    assert "train/objective" in curves(tmp_path / "runs")
