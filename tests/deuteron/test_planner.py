"""Automatic plans: what they choose, that all ranks agree, and that they change no result."""

import copy
import itertools
import json
import pickle
import re
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import deuteron as lbann
from benchmarks import planner, zoo
from deuteron.engine.memory import stored_bytes
from deuteron.explanation import Machine, Plan
from deuteron.planning import elimination
from deuteron.planning.partition import balanced
from distmat import Grid, simulate
from tests.support import gpt2, llama
from tests.support.grids import message_on_all_ranks

pytestmark = pytest.mark.usefixtures("reference_backend")

NODE = replace(Machine.typical(), ranks_per_node=4)
# So that even a tiny model is worth splitting in every way.
SLOW_CORES = Machine(latency=0, bandwidth=1e12, flop_rate=1e3, operation_rate=1e3, ranks_per_node=8)
SLOW_LINKS = Machine(latency=0, bandwidth=1e3, flop_rate=1e5, ranks_per_node=1)


def explained(built, ranks=4, parallel=NODE, **options):
    model, batch = built
    return model.explain(
        len(batch["samples"]), None, lbann.Adam(), ranks, parallel=parallel, **options
    )


def trained(built, steps=2, **options):
    model, batch = built
    size = len(batch["samples"])
    model.setup(size, optimizer=lbann.SGD(0.01, 0.9), dtype="float64", **options)
    short = {name: field[: max(size - 1, 1)] for name, field in batch.items()}
    losses = [model.train_step(x) for x in [batch] * (steps - 1) + [short]]
    return np.concatenate([losses, *(w.ravel() for w in model.get_weights().values())])


@pytest.mark.parametrize("seed", range(20))
def test_elimination_finds_the_least_sum(seed):
    rng = np.random.default_rng(seed)
    sizes = dict(enumerate(rng.integers(1, 4, 7).tolist()))
    scopes = [tuple(rng.permutation(7)[: rng.integers(1, 4)].tolist()) for _ in range(10)]
    tables = [(scope, rng.random([sizes[v] for v in scope])) for scope in scopes]

    def total(values):
        return sum(costs[tuple(values[v] for v in scope)] for scope, costs in tables)

    least = min(map(total, itertools.product(*map(range, sizes.values()))))
    assert total(elimination.cheapest(sizes, tables)) == pytest.approx(least)


def test_a_graph_too_wide_to_be_exact_still_gets_a_good_answer():
    tables = [(pair, 1 - np.eye(4)) for pair in itertools.combinations(range(14), 2)]
    tables += [((v,), np.array([1, 1, 0, 1])) for v in range(14)]
    assert set(elimination.cheapest(dict.fromkeys(range(14), 4), tables).values()) == {2}


@pytest.mark.parametrize("seed", range(5))
def test_no_cut_is_better_balanced(seed):
    costs = np.random.default_rng(seed).random(9)
    cuts = itertools.combinations(range(1, 9), 3)
    least = min(max(map(sum, np.split(costs, cut))) for cut in cuts)
    assert np.bincount(balanced(costs, 4), costs).max() == pytest.approx(least)


def test_wide_layers_are_split_for_a_small_batch_and_narrow_ones_are_not_for_a_large():
    wide, narrow = zoo.perceptron(8, [4096] * 3, None), zoo.perceptron(4096, [64] * 3, None)
    for built, layout in (wide, {"[MC,MR]", "[MR,MC]"}), (narrow, {"[STAR,STAR]"}):
        plan = explained(built).plan
        assert {name for choice in plan.layers for name in choice.weights_layouts} <= layout


def test_a_transformer_with_a_small_batch_gets_megatrons_plan():
    found = explained(zoo.transformer(1, 64, 1024, 2, None), 2)
    megatron = explained(zoo.transformer(1, 64, 1024, 2, "megatron"), 2, None)
    variants = Counter(
        layer.gemm_variant for layer in found.layers if layer.weights and layer.flops
    )
    assert variants == {"column-parallel": 8, "row-parallel": 4}
    assert found.estimate(NODE).seconds <= 1.0001 * megatron.estimate(NODE).seconds


def test_attention_that_is_built_of_reshapes_is_split_too():
    def built():
        x = lbann.Input(data_field="samples", dims=(16, 512))
        y = lbann.modules.MultiheadAttention(512, 4)(x, x, x)
        return zoo.regression(y, zoo.normal(1, 16, 512))

    plan = explained(built(), 2).plan
    assert all("blocks" in x.layout for x in plan.layers if x.type in ("MatMul", "TensorPermute"))
    found, _ = simulate(2, lambda _: trained(built(), parallel=plan))
    assert_allclose(found, trained(built()), rtol=1e-10, atol=1e-12)


def test_slow_links_call_for_a_pipeline():
    plan = explained(zoo.perceptron(32, [64] * 9, None), 2, SLOW_LINKS).plan
    assert (plan.stages, plan.micro_batch_size) == (2, 2)
    assert [x.ranks for x in plan.layers if x.weights_layouts] == [(0, 0)] * 4 + [(1, 1)] * 4


@pytest.mark.parametrize("machine", [SLOW_CORES, SLOW_LINKS], ids=["cores", "links"])
@pytest.mark.parametrize("ranks", [2, 3, 4])
@pytest.mark.parametrize("name", ["convnet", "transformer", "gpt2", "llama"])
@pytest.mark.sweep(every=5)
def test_a_plan_gives_one_ranks_results(tmp_path, name, ranks, machine):
    {"gpt2": gpt2.write_gpt2, "llama": llama.write_llama}.get(name, id)(tmp_path)

    def built():
        if name == "convnet":
            return zoo.convnet(3, (3, 9, 8), (4, 6), (7, 2), None, norm=True)
        if name == "transformer":
            return zoo.transformer(5, 5, 128, 2, None)
        return getattr(lbann.models, name)(tmp_path, gpt2.TOKENS), gpt2.text(5)

    def work(comm):
        found = trained(both := built(), parallel=machine if comm.size > 1 else None)
        text = lbann.models.generate(both[0], [1, 2], 3) if name in ("gpt2", "llama") else []
        return np.concatenate([found, text]), both[0].plan

    (expected, _), results = simulate(1, work)[0], simulate(ranks, work)
    for found, plan in results:
        assert_allclose(found, expected, rtol=1e-10, atol=1e-10)
        assert plan == results[0][1]
    assert any(x.options != type(x.options)() for x in plan.layers)


def test_what_is_placed_by_hand_is_kept():
    model, _ = built = zoo.perceptron(8, [4096] * 4, None)
    first, second, _ = (x for x in model.layers if isinstance(x, lbann.FullyConnected))
    first.data_layout, second.recompute = "data_parallel", 0
    plan = explained(built, (2, 2)).plan
    by_name = {choice.name: choice for choice in plan.layers}
    assert (
        by_name[first.name].weights_layouts
        == ["[STAR,STAR]"]
        != by_name[second.name].weights_layouts
    )
    assert (plan.grid, by_name[second.name].is_recomputed) == ((2, 2), True)
    staged = explained(zoo.perceptron(8, [4096] * 5, "stages")).plan
    assert [x.ranks for x in staged.layers if x.weights_layouts] == [(0, 1)] * 2 + [(2, 3)] * 2


@pytest.mark.parametrize("group", [0, 1])
def test_batch_norm_keeps_its_statistics_under_a_plan_and_a_larger_batch(group):
    def built(size):
        h = lbann.Input(data_field="samples", dims=64)
        for _ in range(4):
            h = lbann.FullyConnected(h, num_neurons=64)
            h = lbann.BatchNormalization(h, statistics_group_size=group)
        return zoo.regression(h, zoo.normal(size, 64))

    plan = explained(built(4), 2, SLOW_LINKS).plan
    assert plan.stages == 2 - group
    found, expected = (
        simulate(2, lambda _, p=p: trained(built(12), parallel=p)) for p in (plan, None)
    )
    assert_allclose(found[0], expected[0], rtol=1e-10, atol=1e-12)


def test_a_users_own_layer_is_neither_moved_nor_given_micro_batches():
    class Own(lbann.Identity): ...

    h = lbann.Input(data_field="samples", dims=64)
    for _ in range(4):
        h = Own(lbann.FullyConnected(h, num_neurons=64))
    for machine in SLOW_CORES, SLOW_LINKS:
        plan = explained(zoo.regression(h, zoo.normal(3, 64)), 2, machine).plan
        assert plan.micro_batch_size in (None, 3)
        assert {x.layout for x in plan.layers if x.type == "Own"} == {"[STAR,VC]"}


@pytest.mark.parametrize(
    "build",
    [
        lambda: zoo.perceptron(512, [512] * 13, None),
        lambda: zoo.transformer(8, 64, 64, 4, None),
        lambda: zoo.convnet(8, (3, 64, 64), (8, 32, 128), (2,), None, norm=True),
    ],
)
@pytest.mark.sweep
def test_a_plan_keeps_within_a_limit_that_data_parallelism_exceeds(monkeypatch, build):

    def peak(**options):
        def work(comm):
            model, batch = built[comm.rank]
            model.setup(len(batch["samples"]), optimizer=lbann.Adam(), **options)
            loss = model.train_step(batch)
            comm.barrier()
            held = model.session.machinery.arena.nbytes + stored_bytes(model.session)
            return loss, held

        built = build(), build()
        losses, held = zip(*simulate(2, work), strict=True)
        return losses[0], sum(held)

    loss, need = peak()
    monkeypatch.setenv("DEUTERON_MEMORY_LIMIT", str(limit := int(0.8 * need)))
    with pytest.raises(MemoryError):
        peak()
    found, held = peak(parallel="auto")
    assert held <= limit
    assert found == pytest.approx(loss, rel=1e-4)


def test_if_nothing_fits_the_error_says_what_would(monkeypatch):
    def work(comm):
        trained(zoo.perceptron(64, [512] * 3, None), parallel="auto")

    monkeypatch.setenv("DEUTERON_MEMORY_LIMIT", "1MiB")
    message = message_on_all_ranks(MemoryError, work, 2)
    need = re.search(r"needs ([\d.]+) MiB.* it takes \d+ such nodes", message)[1]
    monkeypatch.setenv("DEUTERON_MEMORY_LIMIT", f"{float(need) + 0.1}MiB")
    simulate(2, work)


def test_a_saved_plan_gives_the_same_bits_and_is_refused_where_it_does_not_fit(tmp_path):
    def built(width=64):
        return zoo.perceptron(32, [64, width, 64, 64], None)

    def first(comm):
        found = trained(both := built(), parallel=SLOW_LINKS)
        both[0].plan.save(tmp_path / "plan.json")
        return found, both[0].plan

    (expected, plan), _ = simulate(2, first)
    file = tmp_path / "plan.json"
    told = built()[0].explain(32, None, lbann.SGD(0.01, 0.9), 2, "float64", parallel=SLOW_LINKS)
    assert Plan.load(file) == plan == told.plan
    assert_array_equal(simulate(2, lambda _: trained(built(), parallel=file))[0], expected)
    for words, ranks, work in [
        ("is for 2 rank", 3, lambda _: trained(built(), parallel=file)),
        ("another model", 2, lambda _: trained(built(65), parallel=plan)),
        (
            "leave the grid out",
            2,
            lambda _: trained(built(), parallel=plan, grid=Grid(height=3 - plan.grid[0])),
        ),
        ('must be "auto"', 2, lambda _: trained(built(), parallel="Auto")),
        ("argument parallel", 2, lambda c: trained(built(), parallel=["auto", None][c.rank])),
    ]:
        assert words in message_on_all_ranks(ValueError, work, ranks)
    file.write_text(json.dumps(json.loads(file.read_text()) | {"stages": 0}))
    with pytest.raises(ValueError, match="it is not what"):
        Plan.load(file)


def test_a_planned_model_is_copied_saved_and_edited_like_any_other(tmp_path):
    def work(comm):
        model, batch = built = zoo.perceptron(32, [64] * 5, None)
        trained(built, parallel=SLOW_LINKS if comm.size > 1 else None)
        model.save(folder := tmp_path / str(comm.size))
        twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), lbann.load(folder)]
        assert twins[0].plan == twins[1].plan == model.plan
        assert (twins[2].micro_batch_size, twins[2].plan.stages) == (None, 1)
        losses = [each.train_step(batch) for each in (model, *twins) for _ in range(2)]
        model.optimizer, model.layers[1].freeze = lbann.Adam(), True
        return [*losses, model.train_step(batch), model.train_step(batch)]

    assert_allclose(simulate(2, work)[1], simulate(1, work)[0], rtol=1e-10)


def test_the_plan_of_a_placement_by_hand_places_another_model_but_overrules_none():
    plan = simulate(2, lambda _: placed("stages").plan)[0]
    grids = simulate(2, lambda _: placed(None, plan).session.network.grids)[0]
    assert {grid.ranks for grid in grids} >= {(0,), (1,)}
    message = message_on_all_ranks(ValueError, lambda _: placed("model", plan), 2)
    assert "data_layout='model_parallel', which the plan was not made for" in message


def test_a_machine_with_larger_nodes_does_not_lift_the_limit(monkeypatch):
    monkeypatch.setenv("DEUTERON_MEMORY_LIMIT", "150KiB")
    plan, _ = simulate(2, lambda _: placed(None, SLOW_CORES, 256).plan)
    assert plan.memory <= 150 * 1024


def placed(way, parallel=None, size=32):
    model, _ = zoo.perceptron(size, [32] * 5, way)
    model.setup(size, optimizer=lbann.SGD(), parallel=parallel)
    return model


def test_a_model_without_a_plan_prints_its_own_placement():
    def work(comm):
        trained(built := zoo.perceptron(32, [64] * 3, "stages"))
        built[0].layers[1].name = "<b>first"
        return built[0].plan

    plan, _ = simulate(2, work)
    assert re.search(
        r"<b>first +FullyConnected +0 +\[STAR,VC\] +\[STAR,STAR\] +[\d.]+ µs", str(plan)
    )
    assert "&lt;b&gt;first" in plan._repr_html_()


@pytest.mark.drill
def test_seven_billion_weights_are_planned_for_512_ranks(tmp_path):
    planner.seven_billion(tmp_path)
    machine = replace(Machine.typical("gpu"), ranks_per_node=8, memory=320 * 2**30)
    found = lbann.models.llama(tmp_path, 2048).explain(
        64, None, lbann.AdamW(), 512, parallel=machine
    )
    assert 8 * found.memory.total < 1.3 * found.plan.memory < 1.3 * machine.memory
    megatron = lbann.models.llama(tmp_path, 2048, 8).explain(64, None, lbann.AdamW(), 512)
    assert 6 * 6.6e9 * 64 * 2048 / 512 / machine.flop_rate < found.plan.seconds
    assert found.plan.seconds <= megatron.estimate(machine).seconds
