"""Several objectives, and steps that train only some weights."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import deuteron as lbann
from deuteron.engine.recorded import RecordedStep
from deuteron.proto import load_prototext, save_prototext
from distmat import Grid, simulate, trace, world
from distmat.comm import window
from tests.support.gan import CRITIC, DIMS, GENERATOR, alternate, batch, gan
from tests.support.grids import message_on_all_ranks, on_grid
from tests.support.resumable import Interrupt

pytestmark = pytest.mark.usefixtures("reference_backend")

BATCHES = [batch(count, seed) for seed, count in enumerate((5, 5, 1, 5))]


def ready(grid=None, optimizer=None, **options):
    model = gan(**options)
    model.setup(5, DIMS, optimizer or lbann.AdamW(0.05, weight_decay=0.1), grid, "float64")
    return model


def state_of(model, prefix):
    """The values, moments and count of updates of the weights whose names start so."""
    return {
        weights.name: (own.steps, {part: m.to_numpy() for part, m in own.parts.items()})
        for weights, own in model.state.weights.items()
        if weights.name.startswith(prefix)
    }


def assert_same_weights(found, expected, atol=0.0):
    assert found.keys() == expected.keys()
    for name in found:
        assert_allclose(found[name], expected[name], rtol=0, atol=atol, err_msg=name)


VARIANTS = {
    "normalized": lambda: {"normalized": True},
    "model-parallel": lambda: {"layout": "model_parallel"},
    "clipped": lambda: {"callbacks": lbann.CallbackClipGradientNorm(value=0.1, global_norm=True)},
    "micro-batches": lambda: {"micro_batch_size": 2},
    "large": lambda: {"width": 22_000},  # so that matrices have buckets of their own
}


def check_alternation(grid, variant):
    model = ready(grid, **VARIANTS[variant]())
    losses = alternate(model, BATCHES)
    for name, only, own, other in ("critic", CRITIC, "d", "g"), ("generator", GENERATOR, "g", "d"):
        still, moving = state_of(model, other), state_of(model, own)
        losses.append(model.train_step(BATCHES[0], name, only))
        np.testing.assert_equal(state_of(model, other), still)
        for key, (_, parts) in state_of(model, own).items():
            assert not np.array_equal(parts["values"], moving[key][1]["values"]), key
    assert (state_of(model, "d1")["d1.bias"][0], state_of(model, "g1")["g1.bias"][0]) == (5, 3)
    return losses, model.get_weights()


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("shape", "nodes"), [((1, 3), 1), ((2, 2), 2), ((2, 1), 2)], ids=str)
@pytest.mark.sweep(every=4)
def test_other_weights_stay_exactly_as_they_are_on_any_grid(shape, nodes, variant, monkeypatch):
    monkeypatch.setattr(window, "node_name", lambda comm: f"node {comm.rank % nodes}")
    (expected,) = on_grid((1, 1), lambda grid: check_alternation(grid, variant))
    for losses, weights in on_grid(shape, lambda grid: check_alternation(grid, variant)):
        assert_allclose(losses, expected[0], rtol=1e-6)
        assert_same_weights(weights, expected[1], atol=1e-6)


@pytest.mark.ranks(2)
def test_the_same_on_real_ranks():
    found = check_alternation(Grid(world()), "clipped")
    expected = check_alternation(Grid(world().subset([world().rank])), "clipped")
    assert_same_weights(found[1], expected[1], atol=1e-9)


def test_a_step_follows_its_own_objective_s_gradient(backend):
    model = ready(optimizer=lbann.SGD(0.5))
    before, h = model.get_weights(), 1e-6

    def loss(shift):
        model.set_weights({"g2.bias": before["g2.bias"] + shift})
        return model.gradients(BATCHES[0], "generator")[0]

    slopes = np.array([(loss(h * e) - loss(-h * e)) / (2 * h) for e in np.eye(5)])
    expected = loss(0)
    assert list(model.gradients(BATCHES[0], "generator", "g2.bias")[1]) == ["g2.bias"]
    assert model.train_step(BATCHES[0], "generator", "g2.bias", learn_rate=0.25) == expected
    assert_same_weights(
        model.get_weights(), before | {"g2.bias": before["g2.bias"] - 0.25 * slopes}, atol=1e-9
    )
    assert set(model.learn_rates.values()) == {0.5}


def two_heads(objective, **options):
    x = lbann.Input(data_field="samples", dims=3)
    trunk = lbann.FullyConnected(x, num_neurons=2, name="trunk")
    a = lbann.L2Norm2(lbann.FullyConnected(trunk, num_neurons=2, name="a"))
    b = lbann.L2Norm2(lbann.FullyConnected(lbann.StopGradient(trunk), num_neurons=2, name="b"))
    model = lbann.Model(objective_function=objective(a, b), **options)
    model.setup(2, optimizer=lbann.AdamW(0.1))
    return model


def changed_by(model, *arguments, **options):
    before = model.get_weights()
    model.train_step({"samples": np.ones((2, 3))}, *arguments, **options)
    after = model.get_weights()
    return {name.partition("_")[0] for name in after if (after[name] != before[name]).any()}


def test_weights_that_the_objective_does_not_reach_do_not_decay():
    model = two_heads(lambda a, b: {"a": [a, lbann.L2WeightRegularization()], "b": b})
    assert [changed_by(model, name) for name in "ab"] == [{"trunk", "a"}, {"b"}]
    assert changed_by(two_heads(lambda a, b: b)) == {"b"}
    assert changed_by(two_heads(lambda a, b: [b, lbann.L2WeightRegularization()])) == {
        *("trunk", "a", "b")
    }


def test_only_takes_layers_and_their_names_and_overrides_the_objective_s_own():
    model = two_heads(lambda a, b: lbann.ObjectiveFunction([a, b], only=a.parents))
    assert changed_by(model) == {"a"}
    assert changed_by(model, only=["trunk", "b_*"]) == {"trunk", "b"}
    model.objective_function.only.append("b")
    assert changed_by(model) == {"a", "b"}


def test_a_layer_that_updates_itself_is_held_too():
    ids = lbann.Input(data_field="ids", dims=1)
    options = {"num_embeddings": 3, "embedding_dim": 2, "sparse_sgd": True, "learning_rate": 0.1}
    table = lbann.DistEmbedding(ids, name="table", **options)
    loss = lbann.L2Norm2(lbann.FullyConnected(table, num_neurons=2, name="head"))
    (model := lbann.Model(objective_function=loss)).setup(1, optimizer=lbann.SGD(0.1))
    for only in "head", "table":
        before = model.get_weights()
        model.train_step({"ids": [[1]]}, only=only)
        moved = [name for name, w in model.get_weights().items() if (w != before[name]).any()]
        assert [name.partition("_")[0] for name in moved] == [only]


def test_switching_records_nothing_again(monkeypatch):
    model = ready()
    alternate(model, BATCHES[:2])
    own = [weights for weights in model.weights if weights.name.startswith("g")]
    monkeypatch.setattr(RecordedStep, "__init__", None)
    for rate in 0.1, 0.2:
        model.objective_function["generator"].terms[0].scale = rate
        alternate(model, BATCHES[:2])
        model.train_step(BATCHES[0], "generator", own, learn_rate=rate)


def test_other_weights_cost_no_product_and_no_message():
    def work(comm):
        model = ready(Grid(comm))
        model.train_step(BATCHES[0], "generator", GENERATOR)
        with trace() as traced:
            model.train_step(BATCHES[0], "generator", GENERATOR)
        assert traced.events == model.explain(objective="generator", only=GENERATOR).events
        return sum(e.bytes_received for e in traced.events if e.op == "allgather")

    assert sum(simulate(2, work)) == 8 * (6 * 3 + 6 + 5 * 6 + 5)
    model = ready()
    flops = [
        sum(row.flops for row in model.explain(objective="generator", only=only).layers)
        for only in (None, GENERATOR)
    ]
    assert flops[0] - flops[1] == 2 * 5 * (6 * 5 + 6)  # the critic's two gradients


def reloaded(model, folder):
    model.save(folder)
    return lbann.load(folder)


@pytest.mark.parametrize(
    "carry", [reloaded, lambda m, _: pickle.loads(pickle.dumps(m)), lambda m, _: copy.deepcopy(m)]
)
def test_a_copy_goes_on_alike(carry, tmp_path):
    model = ready(bound=True, normalized=True)
    alternate(model, BATCHES[:3])
    twin = carry(model, tmp_path)
    for name in "generator", "critic":
        assert twin.train_step(BATCHES[0], name) == model.train_step(BATCHES[0], name)
    np.testing.assert_equal(state_of(twin, ""), state_of(model, ""))


def test_prototext_keeps_the_objectives(tmp_path):
    model = two_heads(lambda a, b: {"z": lbann.ObjectiveFunction(a, only=a.parents), "y": b})
    save_prototext(tmp_path / "m.prototext", model=model)
    (read := load_prototext(tmp_path / "m.prototext").model).setup(2, optimizer=lbann.AdamW(0.1))
    assert [changed_by(read, name) for name in read.objective_function] == [{"a"}, {"b"}]


def run(model, data, grid=None):
    lbann.run(lbann.Trainer(4), model, data, lbann.AdamW(0.05), grid=grid, dtype="float64")
    return model


def test_run_takes_the_objectives_in_turn_and_reports_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dumps = lbann.CallbackDumpOutputs(layers="score", format="npy"), lbann.CallbackDumpGradients()
    data = {"train": batch(4), "validate": batch(6, 1)}
    model = run(gan(bound=True, normalized=True, epochs=1, callbacks=dumps), data)
    (own := gan(bound=True, normalized=True)).setup(4, DIMS, lbann.AdamW(0.05), dtype="float64")
    scores, losses = own.predict(data["train"], "score", training=True), {}
    for name in "critic", "generator":
        gradient = own.gradients(data["train"], name)[1][
            key := f"{name[0].replace('c', 'd')}2.weight"
        ]
        (file,) = tmp_path.glob(f"*step0-{key}-Gradient.txt")
        assert_allclose(np.loadtxt(file, ndmin=2), gradient, atol=1e-12)
        losses[name] = own.train_step(data["train"], name)
    assert_same_weights(model.get_weights(), own.get_weights(), atol=1e-6)
    (file,) = tmp_path.rglob("sgd.training*.npy")
    assert_allclose(np.sort(np.load(file), axis=0), np.sort(scores, axis=0))
    expected = {"objective": sum(losses.values()), **losses, "score": scores.mean()}
    assert {k: v for k, (v,) in model.history["train"].items()} == pytest.approx(expected)
    tested = {name: value for name, (value,) in model.history["validate"].items()}
    assert tested["objective"] == pytest.approx(tested["critic"] + tested["generator"])
    assert model.state.progress.steps == 1


def test_a_run_resumes_on_another_grid(tmp_path):
    def train(grid, folder, at=-1):
        saving = lbann.CallbackCheckpoint(checkpoint_dir=tmp_path / folder, checkpoint_steps=1)
        stopping = lbann.CallbackEarlyStopping(patience=5, monitor="generator")
        model = gan(bound=True, epochs=2, callbacks=[saving, stopping, Interrupt(at)])
        return run(model, {"train": batch(9), "validate": batch(3, 1)}, grid).get_weights()

    with pytest.raises(InterruptedError):
        train(None, "broken", at=4)
    found = on_grid((1, 2), lambda grid: train(grid, "broken"))[0]
    assert_same_weights(found, train(None, "whole"), atol=1e-10)


def test_run_refuses_to_guess_which_weights_an_objective_trains():
    model = gan(epochs=1)
    with pytest.raises(ValueError, match='"critic" and "generator" would both train the weights'):
        run(model, {"train": batch(4)})
    assert model.state.progress.steps == 0
    model.epochs = 0
    assert {"critic", "generator"} < set(run(model, {"test": batch(4)}).history["test"])


def test_a_nan_is_blamed_within_the_step_s_objective():
    model = ready()
    before = model.get_weights()
    with pytest.raises(FloatingPointError, match="the field 'noise'"):
        model.train_step({"noise": np.full((2, 3), np.nan)}, "generator", GENERATOR)
    assert_same_weights(model.get_weights(), before)
    model.train_step(BATCHES[0], "critic", CRITIC)
    assert_array_equal(model.get_weights()["g1.weight"], before["g1.weight"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, r"has the objectives \['critic', 'generator'\]; name one"),
        ({"objective": "critik"}, "did you mean 'critic'"),
        ({"objective": "critic", "only": []}, "only: it names no weights"),
        ({"objective": "critic", "only": "d"}, r"only: 'd' matches no .* mean 'd\*'"),
        ({"objective": "critic", "only": "score"}, "A layer stands for its own weights"),
        ({"objective": "critic", "only": [np.ones(2)]}, "only: it takes Weights objects"),
        ({"objective": "critic", "only": lbann.Weights(name="w")}, '"w" is not part of this model'),
        ({"objective": "critic", "learn_rate": -1}, "learn_rate must be finite and ≥ 0"),
    ],
)
def test_slips_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ready().train_step(BATCHES[0], **arguments)


def test_only_must_name_weights_that_can_learn():
    model = two_heads(lambda a, b: {"a": a, "b": b})
    with pytest.raises(ValueError, match='"b" depends on none of the weights that only names'):
        changed_by(model, "b", only="trunk")
    next(layer for layer in model.layers if layer.name == "b").freeze = True
    with pytest.raises(ValueError, match="only names no weights but frozen ones"):
        changed_by(model, "b", only="b")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda rank: {"objective": "generator" if rank else "critic"}, "differ in the objective"),
        (lambda rank: {"objective": "critic", "only": f"d{1 + rank}*"}, "differ in the objective"),
        (lambda rank: {"objective": "critic", "learn_rate": rank}, "differ in the learning rate"),
        (lambda rank: {"objective": "critic" if rank else "x"}, "unknown objective 'x'"),
    ],
)
def test_ranks_must_agree(arguments, message):
    def work(comm):
        ready(Grid(comm)).train_step(BATCHES[0], **arguments(comm.rank))

    assert message in message_on_all_ranks(ValueError, work, ranks=2)


def test_clipping_may_name_weights_that_a_step_leaves_alone():
    clipping = lbann.CallbackClipGradientNorm(weights="d1.weight", value=1e-3, global_norm=True)
    clipped, plain = ready(callbacks=clipping), ready()
    for model in clipped, plain:
        model.train_step(BATCHES[0], "generator", GENERATOR)
    assert_same_weights(clipped.get_weights(), plain.get_weights())


def test_a_step_without_any_objective_warns():
    y = lbann.FullyConnected(lbann.Input(data_field="samples", dims=2), num_neurons=1)
    (model := lbann.Model(layers=y)).setup(1, optimizer=lbann.AdamW())
    with pytest.warns(UserWarning, match="no objective_function, so it learns nothing") as told:
        model.train_step({"samples": np.ones((1, 2))})
    assert told[0].filename == __file__
