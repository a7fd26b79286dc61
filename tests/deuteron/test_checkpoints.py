import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal

import deuteron as lbann
from tests.support import mlp
from tests.support.grids import on_grid

pytestmark = pytest.mark.usefixtures("reference_backend")
DATA = {"train": mlp.samples(11), "validate": mlp.samples(3, seed=1)}


class Interrupt(lbann.Callback):
    at: int = -1

    def on_batch_begin(self, run):
        if run.step == self.at:
            raise InterruptedError


def train(folder, grid=None, layout="model_parallel", at=-1, **periods):
    callbacks = [
        lbann.CallbackCheckpoint(checkpoint_dir=str(folder), **periods),
        lbann.CallbackStepLearningRate(step=1, amt=0.5),
        Interrupt(at),
    ]
    model = mlp.classifier(layout, keep_prob=0.8, epochs=3, callbacks=callbacks)
    lbann.run(lbann.Trainer(4), model, DATA, lbann.Adam(0.05), grid=grid, dtype="float64")
    return model.history, model.get_weights()


@pytest.mark.parametrize(
    "periods",
    [{"checkpoint_steps": 2}, {"checkpoint_epochs": 1}, {"checkpoint_secs": 1e-9}],
    ids=str,
)
def test_a_resumed_run_ends_like_an_unbroken_one(tmp_path, periods, capsys):
    def work(grid):
        with pytest.raises(InterruptedError):
            train(tmp_path, grid, at=5, **periods)
        return train(tmp_path, grid), train(tmp_path / "none", grid)

    resumed, unbroken = on_grid((2, 2), work)[0]
    assert_equal(resumed, unbroken)
    assert "Resuming from" in capsys.readouterr().out
    history, weights = on_grid((1, 3), lambda grid: train(tmp_path, grid, "data_parallel"))[0]
    assert_allclose(history["train"]["objective"], unbroken[0]["train"]["objective"], rtol=1e-10)
    assert_allclose(
        *(np.concatenate([w.ravel() for w in ws.values()]) for ws in (weights, unbroken[1]))
    )


def test_a_damaged_checkpoint_and_another_model_are_refused(tmp_path):
    train(tmp_path, checkpoint_epochs=3)
    other = lbann.Model(1, objective_function=lbann.L2Norm2(lbann.Input(data_field="samples")))
    other.callbacks = [lbann.CallbackCheckpoint(restart_dir=str(tmp_path))]
    with pytest.raises(
        ValueError, match=r"another model: number 1 of its layers is .'FullyConnected"
    ):
        lbann.run(lbann.Trainer(4), other, DATA, lbann.SGD())
    shard = tmp_path / "trainer0/step-9/shard-0.safetensors"
    whole = shard.read_bytes()
    for damaged in (whole[:-1] + bytes([whole[-1] ^ 1]), whole[:-9], b""):
        shard.write_bytes(damaged)
        with pytest.raises(ValueError, match=r"cannot resume from .*step-9"):
            train(tmp_path)
