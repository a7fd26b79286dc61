"""Every layer in both layouts on 1 to 6 ranks: its values, its gradients and its stored form."""

import functools
import random
from typing import NamedTuple

import numpy as np
import pytest
from google.protobuf import text_format
from numpy.testing import assert_allclose

import deuteron as lbann
import dnnlib
import layers
from deuteron.engine.gradients import GradientSums
from deuteron.engine.step import Step, StepKind
from deuteron.planning import layouts
from deuteron.runtime.setup import new_network
from distmat import Grid
from layers.graph import after_dependencies
from layers.proto import LAYERS, graph_from_proto
from operators.family import exported
from tests.layers.cases import BATCH, CASES, OPERATORS
from tests.support.calculus import numerical_gradient
from tests.support.grids import on_grid
from tests.support.offset import Offset

LAYOUTS = ["data_parallel", "model_parallel"]
SHAPES = [(1, 1), (2, 1), (1, 3), (2, 2), (5, 1), (3, 2)]
NUMBERS = [pytest.param(k, id=f"{k}-{case.kind.__name__}") for k, case in enumerate(CASES)]


class Problem(NamedTuple):
    batch: dict
    weights: list
    trained: np.ndarray  # the output in training
    predicted: np.ndarray
    loss: float
    gradients: list


def build(case, layout, through_prototext=False):
    """The layer, with weights in front of each input. `layout` may be a strategy or a block."""
    options = {"parallel_strategy" if isinstance(layout, dict) else "data_layout": layout}
    options = (
        layout if isinstance(layout, dict) and {"recompute", "grid_tag"} & {*layout} else options
    )
    dims = [np.shape(x)[1:] if isinstance(x, np.ndarray) else x for x in case.inputs]
    inputs = [lbann.Input(data_field=f"x{k}", dims=d, **options) for k, d in enumerate(dims)]
    make = case.build or (lambda kind, parents, **arguments: kind(parents, **arguments))
    y = lbann.Identity(make(case.kind, [*map(Offset, inputs)], **options, **case.arguments))
    if through_prototext:
        graph = list(lbann.traverse_layer_graph(after_dependencies([y])))
        weights = {w.name: w for layer in graph for w in layer.weights}
        texts = [text_format.MessageToString(layer.to_proto()) for layer in graph]
        messages = [text_format.Parse(text, LAYERS.message()) for text in texts]
        read = graph_from_proto(messages, weights)
        assert [layer.to_proto() for layer in read.values()] == messages
        y = read[y.name]
    return y


def set_up(case, layout, target_dims, through_prototext=False, **settings):
    y = build(case, layout, through_prototext)
    loss = lbann.MeanSquaredError(y, lbann.Input(data_field="target"))
    model = lbann.Model(objective_function=loss)
    model.setup(BATCH, {"target": target_dims}, **settings)
    return model, y


@functools.cache
def problem(number, dtype="float64"):
    """The references are in float64. `dtype` is that of the run that random draws come from."""
    case, rng = CASES[number], np.random.default_rng(number)
    xs = [
        x if isinstance(x, np.ndarray) else rng.uniform(*case.bounds, (BATCH, *x))
        for x in case.inputs
    ]
    batch = {f"x{k}": x for k, x in enumerate(xs)}
    y = build(case, "data_parallel")
    probe = lbann.Model(objective_function=lbann.L2Norm2(y))
    probe.setup(BATCH, dtype=dtype, backend="numpy")
    weights = [rng.uniform(*case.bounds, w.shape) for w in probe.get_weights().values()]
    weights[: len(xs)] = [0 * w for w in weights[: len(xs)]]
    reference = case.reference
    if case.is_random:
        reference = functools.partial(reference, probe.predict(batch, y, training=True))

    def output(weights, function=reference):
        return function(*map(np.add, xs, weights), *weights[len(xs) :]).astype(float)

    batch["target"] = target = rng.uniform(-1, 1, output(weights).shape)

    def loss(weights):
        return ((output(list(weights.values())) - target) ** 2).mean()

    gradients = [0 * w for w in weights]
    if case.has_gradient:
        gradients = list(numerical_gradient(loss, dict(enumerate(weights))).values())
    outputs = output(weights), output(weights, case.otherwise or reference)
    return Problem(batch, weights, *outputs, loss(dict(enumerate(weights))), gradients)


def check(number, layout, grid, tolerance=1e-11, **settings):
    settings = {"dtype": "float64", "backend": "numpy", "grid": grid} | settings
    case = CASES[number]
    expected = problem(number, settings["dtype"]) if case.is_random else problem(number)
    model, y = set_up(case, layout, expected.trained.shape[1:], **settings)
    names = list(model.get_weights())
    model.set_weights(dict(zip(names, expected.weights, strict=True)))
    close = functools.partial(assert_allclose, rtol=tolerance, atol=tolerance, strict=False)

    predicted = model.predict(expected.batch, y)
    assert predicted.shape == expected.predicted.shape
    close(predicted, expected.predicted)
    if case.otherwise:
        model.state.progress.draws = 0  # the reference has a model's first draw
        close(model.predict(expected.batch, y, training=True), expected.trained)
    loss, gradients = model.gradients(expected.batch)
    close(loss, expected.loss)
    for name, gradient in zip(names, expected.gradients, strict=True):
        slack = max(tolerance, 2e-8 * max(1, loss))  # the finite differences' own error
        close(gradients.get(name, 0), gradient, rtol=10 * slack, atol=slack, err_msg=name)


def test_every_layer_is_in_the_table():
    assert set(exported(lbann.Layer, vars(layers))) <= {case.kind for case in CASES}


@pytest.mark.parametrize("number", NUMBERS)
@pytest.mark.sweep(every=7)
def test_layer(number, monkeypatch):
    check(number, "data_parallel", Grid(), through_prototext=True)
    for shape in SHAPES:
        # Recording takes most of the time, so it is done on one grid, and the others run eagerly.
        monkeypatch.setenv("DEUTERON_EAGER", "0" if shape == (2, 2) else "1")
        on_grid(shape, lambda grid: [check(number, layout, grid) for layout in LAYOUTS])


def check_two_in_flight(number, layout, grid):
    """A second, shorter batch goes forward too, before either goes backward."""
    expected = problem(number)
    settings = {"dtype": "float64", "backend": "numpy", "grid": grid}
    model, _ = set_up(CASES[number], layout, expected.trained.shape[1:], **settings)
    model.set_weights(dict(zip(model.get_weights(), expected.weights, strict=True)))
    shorter = {field: array[:0:-1] for field, array in expected.batch.items()}
    batches, machinery = [expected.batch, shorter], model.session.machinery
    alone = [model.gradients(batch)[1] for batch in batches]  # `check` has vouched for these
    for order in (0, 1), (1, 0):
        sweeps = []
        for batch in batches:
            step = Step(machinery, StepKind("gradients", len(batch["target"])))
            step.load(batch, 0)
            step._begin()
            step._sweeps[0].forward()
            sweeps += step._sweeps
        for k in order:
            sums = GradientSums(sweeps[k].layers, machinery.network.weights, None)
            sweeps[k].seed(machinery.term_scales)
            sweeps[k].backward_stage(0, sums.after)
            sweeps[k].take_gradients(sums.complete(), lazily=False)
            found = {w.name: w.gathered(g) for w, g in sweeps[k].gradients.items()}
            assert found.keys() == alone[k].keys()
            for name, gradient in found.items():
                assert_allclose(gradient, alone[k][name], rtol=1e-12, atol=1e-14, err_msg=name)


@pytest.mark.parametrize("number", NUMBERS)
@pytest.mark.sweep(every=7)
def test_layer_with_two_batches_in_flight(number, monkeypatch, reference_backend):
    monkeypatch.setenv("DEUTERON_EAGER", "1")
    splits = [{"channel_groups": 2}] * CASES[number].kind.can_split_samples
    on_grid((2, 1), lambda grid: [check_two_in_flight(number, x, grid) for x in LAYOUTS + splits])


@pytest.mark.parametrize("number", NUMBERS[: 3 - len(OPERATORS)])
def test_a_layer_tells_its_placement_without_being_changed(number, reference_backend):
    def layers_of(layout, grid):
        y = build(CASES[number], layout)
        model = lbann.Model(layers=y)
        return new_network(model, {}, "float64", dnnlib.get_backend(), grid).layers

    def work(grid):
        for options in {"data_layout": "model_parallel"}, {"parallel_strategy": SPLITS[0]}:
            pairs = zip(
                layers_of("data_parallel", alone), layers_of(*options.values(), grid), strict=True
            )
            for asked, built in pairs:
                before = asked.placement(), [w.dist for w in asked.weights]
                found = asked.placement(grid, **{name: getattr(built, name) for name in options})
                assert found.inputs == list(map(built.input_form, range(len(built.parents))))
                assert found.outputs == list(map(built.output_form, range(len(built.output_dims))))
                assert found.weights == [proxy.dist for proxy in built.proxies]
                assert (asked.placement(), [w.dist for w in asked.weights]) == before

    alone = Grid()
    on_grid((2, 2), lambda grid: grid.rank or work(grid))


@pytest.mark.parametrize("number", NUMBERS[: 3 - len(OPERATORS)])
def test_layer_when_backprop_computes_it_again(number):
    check(number, {"recompute": 0}, Grid())


@pytest.mark.parametrize("number", NUMBERS[: 3 - len(OPERATORS)])
@pytest.mark.sweep(every=7)
def test_layer_on_a_sub_grid_and_wherever_a_plan_may_put_it(number, monkeypatch):
    def at_random(sizes, tables):
        return {variable: rng.randrange(size) for variable, size in sizes.items()}

    def work(grid):
        check(number, {"grid_tag": 2}, grid)
        check(number, None, grid, optimizer=lbann.SGD(), parallel="auto")

    rng = random.Random(number)
    monkeypatch.setattr(layouts, "cheapest", at_random)
    on_grid((2, 2), work)


# The operators' own tests run each of them in float32 on every backend.
@pytest.mark.parametrize("number", NUMBERS[: -len(OPERATORS)])
@pytest.mark.sweep(every=7)
def test_layer_in_float32_on_the_best_backend(number):
    check(number, "data_parallel", Grid(), tolerance=2e-5, dtype="float32", backend=None)


SPLITS = [{"height_groups": 2, "channel_groups": 2}, {"width_groups": 3}]
SPLITTING = [  # the operators' layers are all one class
    number
    for number in NUMBERS[: 3 - len(OPERATORS)]
    if CASES[number.values[0]].kind.can_split_samples
]


@pytest.mark.parametrize("number", SPLITTING)
@pytest.mark.sweep(every=7)
def test_layer_with_split_samples(number, monkeypatch):
    on_grid((2, 2), lambda grid: check(number, SPLITS[0], grid))
    monkeypatch.setenv("DEUTERON_EAGER", "1")
    on_grid((3, 2), lambda grid: check(number, SPLITS[1], grid))
