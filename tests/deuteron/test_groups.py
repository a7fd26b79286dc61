"""Groups of weights with their own rate and decay, and a schedule from a function."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from safetensors.numpy import load_file

import deuteron as lbann
from deuteron import WeightsGroup
from deuteron.proto import load_prototext, save_prototext
from distmat import Grid
from tests.support import mlp
from tests.support.grids import message_on_all_ranks, on_grid
from tests.support.resumable import Interrupt

pytestmark = pytest.mark.usefixtures("reference_backend")

BATCH = mlp.samples(4)
A, A_BIAS, B, C, C_BIAS = (
    f"{name}_weights" for name in ("a_linearity", "a_bias", "b_linearity", "c_linearity", "c_bias")
)
SETTINGS = {A: (0.01, 0.5), A_BIAS: (0.01, 0), B: (0.1, 0.5), C: (0.1, 0.5), C_BIAS: (0.1, 0)}


def grouped(model, kind=lbann.SGD):
    """The two groups overlap in the first layer's bias."""
    (first,) = (layer for layer in model.layers if layer.name == "a")
    groups = [WeightsGroup("*_bias_*", weight_decay=0), WeightsGroup(first, learn_rate=0.01)]
    return kind(0.1, weight_decay=0.5, groups=groups)


def ready(grid=None, **options):
    model = mlp.classifier(**options)
    model.setup(4, mlp.DIMS, grouped(model), grid, "float64")
    model.train_step(BATCH)  # so that no bias is 0
    return model


def check_step(model, settings, **options):
    before, gradients = model.get_weights(), model.gradients(BATCH)[1]
    model.train_step(BATCH, **options)
    for name, found in model.get_weights().items():
        rate, decay = settings[name]
        expected = before[name] - rate * (gradients[name] + decay * before[name])
        assert_allclose(found, expected, atol=1e-14, err_msg=name)


def times(factor):
    return {name: (factor * rate, decay) for name, (rate, decay) in SETTINGS.items()}


@pytest.mark.parametrize("layout", ["data_parallel", "model_parallel"])
def test_each_setting_is_that_of_the_last_group_that_has_it(layout):
    on_grid((3, 1), lambda grid: check_step(ready(grid, layout=layout), SETTINGS))


def test_a_schedule_and_a_step_s_own_rate_scale_all_groups():
    model = ready(callbacks=lbann.CallbackLambdaLearningRate(lambda step: 1 / (step + 1)))
    check_step(model, times(1 / 2))
    check_step(model, times(3), learn_rate=0.3)
    check_step(model, times(1 / 4))
    only_a = {name: (0.2 * name.startswith("a"), decay) for name, (_, decay) in SETTINGS.items()}
    check_step(model, only_a, only="a", learn_rate=0.2)


def test_edits_take_effect_and_a_rate_records_nothing():
    model = ready()
    recorded = model.session.machinery.updaters
    model.optimizer.learn_rate, model.optimizer.groups[1].learn_rate = 0.2, 0.02
    check_step(model, times(2))
    assert model.session.machinery.updaters is recorded
    model.optimizer.groups.append(WeightsGroup(B, 0.3, 0.25))
    model.optimizer.groups[0].weight_decay = 1
    check_step(model, times(2) | {B: (0.3, 0.25), A_BIAS: (0.02, 1), C_BIAS: (0.2, 1)})
    model.optimizer.groups[0].lr = 1
    with pytest.raises(ValueError, match="WeightsGroup: unknown argument 'lr'"):
        model.train_step(BATCH)


def test_a_group_of_frozen_weights_waits_for_them():
    model = ready()
    (first,) = model.optimizer.groups[1].weights
    first.freeze = True
    assert A not in model.learn_rates
    first.freeze = False
    check_step(model, SETTINGS)


def test_files_and_pickles_keep_the_groups(tmp_path):
    (model := ready()).save(tmp_path / "saved")
    save_prototext(tmp_path / "m.prototext", model=model, optimizer=model.optimizer)
    _, read, _, optimizer = load_prototext(tmp_path / "m.prototext")
    read.setup(4, mlp.DIMS, optimizer, dtype="float64")
    read.set_weights(model.get_weights())
    for twin in read, lbann.load(tmp_path / "saved"), pickle.loads(pickle.dumps(model)):
        check_step(twin, SETTINGS)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (lambda: lbann.AdamW(groups=[WeightsGroup("*.bias")]), r"group 1 of AdamW: .*'\*\.bias'"),
        (lambda: lbann.AdamW(groups=[WeightsGroup("bias")]), r"did you mean '\*bias\*'"),
        (lambda: lbann.AdamW(groups=[WeightsGroup([])]), "it names no weights"),
        (lambda: lbann.AdamW(groups=[WeightsGroup(learn_rate=1)]), "needs the argument weights"),
        (lambda: lbann.AdamW(groups=[WeightsGroup("a", lr=1)]), "unknown argument 'lr'"),
        (lambda: lbann.AdamW(groups=[WeightsGroup("a", -1)]), "must be finite and ≥ 0"),
        (lambda: lbann.AdamW(groups=[{"params": "a"}]), "groups must be a list of objects"),
        (lambda: lbann.RMSprop(groups=WeightsGroup("a", 1, 1)), "RMSprop has no weight decay"),
    ],
)
def test_slips_are_refused(optimizer, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mlp.classifier().setup(4, mlp.DIMS, optimizer())


def test_ranks_must_have_the_same_groups():
    def work(comm):
        model, group = mlp.classifier(), WeightsGroup("ab"[comm.rank], weight_decay=0)
        model.setup(4, mlp.DIMS, lbann.AdamW(groups=group), Grid(comm))
        model.train_step(BATCH)

    assert "the optimizer's groups" in message_on_all_ranks(ValueError, work, ranks=2)


class Log(lbann.Callback):
    def setup(self, run):
        self.rates = []

    def on_batch_begin(self, run):
        self.rates.append(run.model.learn_rates[B])


class SlowDown(lbann.Callback):
    def on_epoch_end(self, run):
        run.model.optimizer.groups[1].learn_rate /= 2


def train(folder, by, at=-1):
    saving = lbann.CallbackCheckpoint(checkpoint_dir=folder, checkpoint_steps=1)
    schedule = lbann.CallbackLambdaLearningRate(lambda t: 1 + t, by=by)
    model = mlp.classifier(callbacks=[schedule, log := Log(), SlowDown(), saving, Interrupt(at)])
    lbann.run(lbann.Trainer(4), model, {"train": mlp.samples(7)}, grouped(model, lbann.AdamW))
    return log.rates, model.get_weights()


@pytest.mark.parametrize(
    ("by", "arguments"),
    [("step", [0, 1, 2, 3]), ("epoch", [0, 0, 1, 1]), ("progress", [0, 0.25, 0.5, 0.75])],
)
def test_a_function_sets_the_factor_and_resumes(by, arguments, tmp_path):
    rates, weights = train(tmp_path / "whole", by)
    assert_allclose(rates, 0.1 * (1 + np.array(arguments)))
    with pytest.raises(InterruptedError):
        train(tmp_path / "broken", by, at=3)
    np.testing.assert_equal(train(tmp_path / "broken", by), (rates[3:], weights))


def test_a_loaded_model_predicts_and_needs_its_function_to_train(tmp_path):
    ready(callbacks=lbann.CallbackLambdaLearningRate(lambda step: 1)).save(tmp_path)
    model = lbann.load(tmp_path)
    assert_allclose(
        model.predict(BATCH, "y"), mlp.probabilities(model.get_weights(), BATCH["samples"])
    )
    with pytest.raises(ValueError, match="has no function, since a file cannot hold one"):
        model.train_step(BATCH)
    model.callbacks[0].function = lambda step: step + 1
    check_step(model, times(2))


@pytest.mark.parametrize("factor", [None, -1, np.nan, "1"])
def test_a_senseless_factor_is_refused(factor):
    with pytest.raises(ValueError, match=r"must give a finite factor ≥ 0, .* for the step 0"):
        ready(callbacks=lbann.CallbackLambdaLearningRate(lambda step: factor))


def test_tied_weights_go_by_any_of_their_names(tmp_path):
    w = lbann.WeightsLayer(dims=1, weights=lbann.Weights(name="w"))
    model = lbann.Model(objective_function=w)
    model.data_info["tied"] = {"head.weight": "w"}
    model.setup(1, optimizer=lbann.SGD(1.0, groups=WeightsGroup("head.*", 0.5)))
    model.set_weights({"head.weight": np.array(2.0)})
    model.train_step({})
    model.export_weights(tmp_path / "w.safetensors")
    for found in model.get_weights(), load_file(tmp_path / "w.safetensors"):
        np.testing.assert_equal(found, {"w": [1.5], "head.weight": [1.5]})
        model.set_weights(found)
    with pytest.raises(ValueError, match="have several names"):
        model.set_weights({"w": [1.0], "head.weight": [2.0]})
