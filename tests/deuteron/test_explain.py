import gc
import html.parser
import json
import math
import tracemalloc
import types

import numpy as np
import pytest

import deuteron as lbann
import dnnlib
from deuteron.cli import main
from deuteron.explanation import Machine
from deuteron.models import gpt2
from distmat import Grid, simulate, trace
from distmat.layout.mesh import divisors
from tests.support import gpt2 as tiny
from tests.support import jobs, mlp

ADAM = lbann.Adam()


def perceptron(layout, width=96):
    h = lbann.Input(data_field="samples")
    for k, neurons in enumerate((2 * width + 1, width, 3)):
        same = {"data_layout": layout}
        h = lbann.FullyConnected(h, num_neurons=neurons, has_bias=True, name=f"fc{k}", **same)
        h = lbann.Dropout(lbann.Relu(h, name=f"relu{k}", **same), keep_prob=0.9, **same)
    loss = lbann.CrossEntropy(lbann.Softmax(h), lbann.Input(data_field="labels"))
    clip = lbann.CallbackClipGradientNorm(global_norm=True, value=1.0)
    model = lbann.Model(objective_function=loss, callbacks=clip)
    return model, {"samples": np.ones((width + 1, width)), "labels": np.ones((width + 1, 3)) / 3}


def split_cnn(ranks, side=26):
    split = {"parallel_strategy": {"height_groups": divisors(ranks)[-1 if ranks < 4 else 1]}}
    split["parallel_strategy"]["width_groups"] = 2 if ranks == 4 else 1
    h = lbann.Input(data_field="samples", **split)
    for k in range(2):
        h = lbann.Convolution(h, out_channels=8, kernel_size=3, padding=1, name=f"conv{k}", **split)
        h = lbann.Relu(lbann.BatchNormalization(h, **split), **split)
        h = lbann.Pooling(h, pool_mode="max", pool_dims_i=3, pool_strides_i=2, **split)
    model = lbann.Model(objective_function=lbann.L2Norm2(lbann.FullyConnected(h, num_neurons=2)))
    return model, {"samples": np.ones((5, 3, side, side - 1))}


def transformer(ranks, folder):
    parallel = {4: 2, 6: 3}.get(ranks, ranks)
    options = {"recompute": ranks == 3, "micro_batch_size": 32 if ranks == 2 else None}
    return gpt2(folder, tiny.TOKENS, parallel, **options), tiny.text(61)


MODELS = {
    "data-parallel": lambda ranks, folder: perceptron("data_parallel"),
    "model-parallel": lambda ranks, folder: perceptron("model_parallel"),
    "split-cnn": lambda ranks, folder: split_cnn(ranks),
    "transformer": transformer,
}


def settings(batch):
    return len(batch["samples"]), {field: x.shape[1:] for field, x in batch.items()}, ADAM


def array_bytes(root):
    """Of all NumPy memory that `root` keeps alive, without going through modules and classes."""
    seen, pending, total = {}, [root], 0
    while pending:
        if id(x := pending.pop()) in seen or isinstance(x, types.ModuleType | type):
            continue
        seen[id(x)] = x
        if isinstance(x, np.ndarray):
            total += x.nbytes * x.flags.owndata
            pending.append(x.base)
        elif isinstance(x, types.FunctionType):
            pending += [x.__closure__, x.__defaults__]
        else:
            pending += gc.get_referents(x)
    return total


@pytest.mark.parametrize("ranks", range(1, 7))
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sweep(every=7)
def test_the_plan_is_what_a_real_step_sends(name, ranks, tmp_path):
    tiny.write_gpt2(tmp_path)
    height = divisors(ranks)[-1 if ranks < 4 else 1]

    def real(comm):
        model, batch = MODELS[name](ranks, tmp_path)
        model.setup(*settings(batch), Grid(comm, height), backend="numpy")
        with trace() as seen:
            model.train_step(batch)
        return seen.events

    def planned(_):  # a rank of its own, so that the layers get the same automatic names
        model, batch = MODELS[name](ranks, tmp_path)
        grid = height, ranks // height
        return [
            model.explain(*settings(batch), grid, backend="numpy", rank=k) for k in range(ranks)
        ]

    for events, plan in zip(simulate(ranks, real), simulate(1, planned)[0], strict=True):
        assert plan.events == events
        assert bool(events) == (ranks > 1)
        listed = [event for layer in plan.layers for event in layer.events]
        assert sorted(listed, key=str) == sorted(events, key=str)
        assert plan.bytes_received == sum(event.bytes_received for event in events)


@pytest.mark.parametrize("ranks", range(1, 7))
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.sweep(every=7)
def test_the_planned_memory_is_what_the_ranks_allocate(name, ranks, tmp_path, monkeypatch):
    monkeypatch.setenv("DEUTERON_SHARED_MEMORY", "0")  # a plan does not know the nodes
    tiny.write_gpt2(tmp_path)

    def real(comm):
        model, batch = MODELS[name](ranks, tmp_path)
        plan = model.explain(*settings(batch), Grid.tall(comm), backend="numpy")
        model.setup(*settings(batch), Grid.tall(comm), backend="numpy")
        model.train_step(batch)
        return plan.memory.total, model

    results = simulate(ranks, real)
    allocated = array_bytes(results)
    assert sum(planned for planned, _ in results) == pytest.approx(allocated, rel=0.1)


def test_a_model_of_terabytes_is_explained_without_allocating():
    x = lbann.Input(data_field="samples")
    y = lbann.FullyConnected(x, num_neurons=2**20, data_layout="model_parallel", name="fc")
    model = lbann.Model(objective_function=lbann.L2Norm2(y, data_layout="model_parallel"))
    tracemalloc.start()
    try:
        plan = model.explain(64, {"samples": 2**20}, ADAM, grid=(4, 2), backend="numpy")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert plan.memory[:2] == (4 * 2**40 // 8, 2 * 4 * 2**40 // 8)
    assert plan.flops == 2 * (2 * 2**40 * 64 // 8)  # y and dW; a first layer needs no dx
    assert peak < 2**25
    assert not model.is_set_up


def test_a_layer_tells_its_layouts_routes_gemm_and_fusions():
    model, batch = perceptron("model_parallel")
    layers = {x.name: x for x in model.explain(*settings(batch), (64, 64), rank=77).layers}
    first = layers["fc0"]
    assert (first.input_layouts, first.output_layouts) == (["[STAR,VC]"], ["[MC,MR]"])
    assert first.gemm_variant == f"stationary W{first.weights[0].layout}"
    forward = [t for t in first.transfers if t.phase == "forward"]
    assert forward[0].source == "[STAR,VC]"
    assert forward[-1].target == "[MC,MR]"
    assert {(t.move, t.event.op, t.event.size) for t in forward} >= {
        ("all-gather", "allgather", 64),
        ("reduce-scatter", "reduce_scatter", 64),
    }
    assert first.fusions[0].startswith("forward: fc0 + relu0 + ")
    assert layers["relu0"].transfers == layers["relu0"].weights == []


def test_a_filter_is_listed_though_it_sends_nothing():
    x = lbann.Input(data_field="samples")
    y = lbann.FullyConnected(x, num_neurons=4, data_layout="model_parallel", name="fc")
    tiles = lbann.Tessellate(lbann.WeightsLayer(dims=[2]), dims=[4], data_layout="model_parallel")
    y = lbann.Add(y, tiles, data_layout="model_parallel")
    plan = lbann.Model(objective_function=lbann.L2Norm2(y)).explain(4, {"samples": 4}, ADAM, (2, 2))
    moves = [t for layer in plan.layers for t in layer.transfers if t.move]
    assert all((t.event is None) == (t.move == "filter") for t in moves)
    assert {t.move for t in moves} >= {"filter", "all-gather", "reduce-scatter"}


@pytest.mark.parametrize("backend", dnnlib.available_backends())
def test_flops_are_the_textbooks_on_every_backend(backend, tmp_path):
    model, batch = split_cnn(1)
    flops = {x.name: x.flops for x in model.explain(*settings(batch), backend=backend).layers}
    assert flops["conv0"] == 2 * (2 * 5 * 8 * 26 * 25 * 3 * 9)
    assert flops["conv1"] == 3 * (2 * 5 * 8 * 12 * 12 * 8 * 9)
    tiny.write_gpt2(tmp_path)
    model, batch = transformer(6, tmp_path)
    layers = {x.name: x for x in model.explain(*settings(batch), 3, backend=backend).layers}
    assert layers["h.0.attn"].flops == 7 * 2 * 61 * tiny.TOKENS**2 * tiny.WIDTH // 3
    variants = [layers[f"h.0.mlp.{name}"].gemm_variant for name in ("c_fc", "c_proj")]
    assert variants == ["column-parallel", "row-parallel"]


def test_a_model_that_is_set_up_is_explained_as_it_runs_and_stays_as_it_was():
    def work(comm):
        model, batch = mlp.classifier("model_parallel"), mlp.samples(9)
        model.setup(9, mlp.DIMS, ADAM, Grid(comm, 1), dtype="float64", backend="numpy")
        before = model.gradients(batch)[0]
        with trace() as while_explaining:
            plan, larger = model.explain(), model.explain(grid=(8, 8))
        with trace() as seen:
            assert model.train_step(batch) == before
        assert (plan.events, plan.grid, plan.rank) == (seen.events, (1, 3), comm.rank)
        assert (while_explaining.events, larger.grid, larger.dtype) == ([], (8, 8), "float64")

    simulate(3, work)


def test_the_estimate_is_the_alpha_beta_model():
    x = lbann.Input(data_field="samples")
    model = lbann.Model(objective_function=lbann.L2Norm2(lbann.FullyConnected(x, num_neurons=64)))
    plan = model.explain(4096, {"samples": 128}, lbann.SGD())
    estimates = plan.scaling(Machine(latency=1e-6, bandwidth=1e9, flop_rate=1e10))
    assert [e.ranks for e in estimates] == [2**k for k in range(13)]
    for estimate in estimates:
        p = estimate.ranks
        own = 128 // p  # columns. The reduce-scatter sends the others, and the all-gather gets them
        sent = 2 * 4 * 64 * (128 - own) + 2 * (p - 1) * 16 // p  # and the loss with the alarm
        assert estimate.compute == pytest.approx(2 * 2 * 64 * 128 * 4096 / p / 1e10)
        rounds = 1 if p == 2 else 2 * math.log2(p)
        rounds += 2 * math.log2(p)  # a reduce-scatter and an all-gather
        assert estimate.communication == pytest.approx(rounds * 1e-6 + sent / 1e9)


def test_a_steps_calls_do_not_grow_with_the_ranks():
    x = lbann.Input(data_field="x", dims=64)
    y = lbann.FullyConnected(x, num_neurons=4096, data_layout="model_parallel")
    model = lbann.Model(objective_function=lbann.L2Norm2(y))
    assert model.explain(256, grid=(256, 1)).kernels < 50


def test_scaling_leaves_out_rank_counts_that_a_strategy_does_not_divide():
    model, batch = split_cnn(3)
    estimates = model.explain(*settings(batch), 3).scaling(Machine(0, 1, 1), range(1, 7))
    assert [e.ranks for e in estimates] == [1, 3, 6]


def test_numpys_integers_serve_as_a_grid_and_a_rank():
    plan = mlp.classifier().explain(4, mlp.DIMS, grid=np.int64(2), rank=np.int64(1))
    assert json.loads(plan.to_json())["rank"] == 1


def test_names_stay_text():
    name = "<script>alert('&amp;')</script>\x1b[2J"
    y = lbann.FullyConnected(lbann.Input(data_field="samples"), num_neurons=2, name=name)
    plan = lbann.Model(objective_function=lbann.L2Norm2(lbann.Relu(y))).explain(
        2, {"samples": 2}, grid=2
    )
    tags, texts, parser = set(), [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(plan._repr_html_())
    assert tags == {"p", "b", "br", "table", "tr", "th", "td"}
    assert name.replace("\x1b", r"\x1b") in texts
    assert "\x1b" not in str(plan)
    assert json.loads(plan.to_json())["layers"][1]["name"] == name


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": None}, "explain needs a batch_size"),
        ({"grid": (2, 0)}, "each side of the grid"),
        ({"grid": (2, 2, 2)}, r"grid must be \(rows, columns\)"),
        ({"grid": "2x2"}, "grid, as a number of ranks"),
        ({"grid": (2**20, 2)}, "too large"),
        ({"grid": 4, "rank": 4}, "rank must be below"),
        ({"optimizer": "adam"}, "such as Adam"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mlp.classifier().explain(**{"batch_size": 4, "input_dims": mlp.DIMS} | options)


def test_the_command_takes_trains_options_and_gives_tables_or_json(capsys, tmp_path):
    options = [
        "explain",
        "--grid",
        "2x3",
        "--layout",
        "data",
        "--hidden",
        "5",
        "--batch-size",
        "12",
        "--dtype",
        "float64",
    ]
    assert main([*options, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["memory"]["weights"] == 8 * (64 * 5 + 5 + 5 * 10 + 10)
    assert (report["grid"], report["totals"]["collectives"]) == ([2, 3], 3)
    rates = ["--latency", "1e-6", "--bandwidth", "1e9", "--flop-rate", "1e9"]
    assert main([*options, *rates, "--json", str(tmp_path / "plan.json")]) == 0
    shown, stored = capsys.readouterr().out, json.loads((tmp_path / "plan.json").read_text())
    assert [step["ranks"] for step in stored.pop("estimate")["steps"]][2:5] == [4, 6, 8]
    assert stored == report
    for part in (
        "fc1_linearity_weights",
        "reduce-scatter",
        "An estimate, not a measurement",
        "64x64",
    ):
        assert part in shown


@pytest.mark.drill
def test_the_command_measures_the_rates_that_are_not_given():
    done = jobs.deuteron("explain", "--layout", "data", "--latency", "0.5", "--json")
    machine = json.loads(done.stdout)["estimate"]["machine"]
    assert machine.pop("latency") == 0.5
    assert all(0 < machine[rate] < math.inf for rate in ("bandwidth", "flop_rate"))
    assert 1e8 < machine["flop_rate"] < 1e13
    assert machine["ranks_per_node"] == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-n 4 --grid 3x1", "--grid 3x1 needs 3 ranks, not 4"),
        ("--bandwidth 0", "bandwidth must be a rate above 0"),
        ("--latency nan", "latency must be a time"),
        ("-n 2 --rank -1", "rank must be"),
        ("--json no/such/folder.json", "--json cannot write"),
    ],
)
def test_bad_options_get_one_line(arguments, message, capsys):
    assert main(["explain", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
