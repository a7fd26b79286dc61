"""Sub-grids and pipelines give one rank's results, in the memory that the schedule promises."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import deuteron as lbann
import dnnlib
from deuteron.engine.schedule import ticks
from deuteron.modules import subgraph
from distmat import Grid, simulate, trace, world
from tests.support import gpt2, llama
from tests.support.grids import message_on_all_ranks

EXACT = {"dtype": "float64", "backend": "numpy"}
DATA = {"samples": np.random.default_rng(0).normal(size=(8, 6)), "labels": np.arange(8) % 3}


def chain(tags, width=5, **options):
    h = lbann.Input(data_field="samples", dims=6)
    for k, tag in enumerate(tags):
        h = lbann.FullyConnected(h, num_neurons=width, has_bias=True, grid_tag=tag, name=f"fc{k}")
        h = lbann.Dropout(lbann.Tanh(h), keep_prob=0.9)
    p = lbann.Softmax(lbann.FullyConnected(h, num_neurons=3), name="p")
    labels = lbann.Input(data_field="labels", dims=1)
    metric = lbann.Metric(lbann.CategoricalAccuracy(p, labels, grid_tag=tags[-1]), "accuracy")
    loss = lbann.CrossEntropy(p, labels, grid_tag=tags[-1])
    return lbann.Model(2, objective_function=loss, metrics=[metric], **options)


def flat(model, *more):
    return np.concatenate([np.ravel(x) for x in (*more, *model.get_weights().values())])


def assert_as_on_one_rank(work, ranks):
    (expected,) = simulate(1, work)
    for found in simulate(ranks, work):
        assert_allclose(found, expected, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("stages", [1, 2, 5])
@pytest.mark.parametrize("count", [1, 3, 8])
def test_the_schedule_keeps_each_order_and_bounds_what_a_stage_holds(stages, count):
    when = {turn: t for t, tick in enumerate(ticks(count, stages, True)) for turn in tick}
    for k in range(count):
        path = [(k, s, True) for s in range(stages)] + [(k, s, False) for s in range(stages)][::-1]
        assert list(np.diff([when[turn] for turn in path])) == [1] * (2 * stages - 1)
    for s in range(stages):
        held = np.cumsum([1 if turn.is_forward else -1 for turn in when if turn.stage == s])
        assert held.max() == min(stages - s, count)


@pytest.mark.parametrize(
    ("write", "build"),
    [(gpt2.write_gpt2, lbann.models.gpt2), (llama.write_llama, lbann.models.llama)],
)
@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (2, {}),
        (3, {"micro_batch_size": 2, "recompute": True}),
        (8, {"tensor_parallel": 2, "micro_batch_size": 2}),
    ],
)
@pytest.mark.sweep
def test_language_models_train_and_generate_alike_in_stages(tmp_path, write, build, ranks, options):
    write(tmp_path)

    def work(comm):
        arrangement = options | {"pipeline_parallel": 2} if comm.size > 1 else {}
        model = build(tmp_path, gpt2.TOKENS, **arrangement)
        model.callbacks.append(lbann.CallbackClipGradientNorm(global_norm=True, value=0.5))
        model.setup(5, optimizer=lbann.SGD(0.1, 0.9), **EXACT)
        texts = [lbann.models.generate(model, [[1, 2], [3, 4]], 3, stop_tokens=())]
        losses = [model.train_step(gpt2.text(size, size)) for size in (5, 5, 3)]
        texts.append(lbann.models.generate(model, [[1, 2], [3, 4]], 3, stop_tokens=()))
        return flat(model, losses, texts, model.predict(gpt2.text(3), "logits"))

    assert_as_on_one_rank(work, ranks)


@pytest.mark.parametrize(("tags", "ranks"), [([1, 2, 3], 3), ([1, 2, 1, 0], 4), ([1, 2, 3], 2)])
def test_a_run_with_metrics_checks_and_a_short_last_batch(tags, ranks):
    def work(comm):
        callbacks = [lbann.CallbackCheckNaN(), lbann.CallbackEarlyStopping(restore_best=True)]
        model = chain(tags, callbacks=callbacks)
        data = {"train": DATA, "validate": DATA}
        lbann.run(lbann.Trainer(5), model, data, lbann.Adam(0.01), **EXACT)
        batch = {name: field[:5] for name, field in DATA.items()}
        model.optimizer = lbann.SGD(0.1)
        model.micro_batch_size = 3
        loss, gradients = model.gradients(batch)
        history = model.history["validate"].values()
        return flat(model, *history, loss, *gradients.values(), model.train_step(batch))

    assert_as_on_one_rank(work, ranks)


@pytest.mark.parametrize(
    ("first", "then"), [(([1, 2], 4), ([1, 1], 3)), (([0, 0], 2), ([2, 1], 5))]
)
def test_a_checkpoint_moves_between_arrangements(tmp_path, first, then):
    def trained(tags, steps, path=None):
        model = chain(tags, callbacks=[lbann.CallbackCheckpoint(path)] if path else [])
        model.epochs = steps
        lbann.run(lbann.Trainer(4), model, {"train": DATA}, lbann.Adam(0.01), **EXACT)
        return flat(model)

    simulate(first[1], lambda _: trained(first[0], 1, str(tmp_path)))
    for found in simulate(then[1], lambda _: trained(then[0], 3, str(tmp_path))):
        assert_allclose(found, trained([0, 0], 3), rtol=1e-10)
    for loaded in simulate(3, lambda _: flat(lbann.load(tmp_path))):
        assert_array_equal(loaded, found)


def test_a_stage_has_only_its_weights_and_its_memory_does_not_grow_with_the_micro_batches():
    def memory(count, rank):
        model = chain([1, 1, 2, 2], width=64, micro_batch_size=256)
        return model.explain(256 * count, optimizer=lbann.SGD(), grid=2, rank=rank).memory

    assert memory(4, 0).weights == 4 * (7 * 64 + 65 * 64)
    assert memory(4, 1).weights == 4 * (2 * 65 * 64 + 3 * 64)
    for rank, inputs in enumerate([6, 1]):
        growth = memory(16, rank).temporaries - memory(4, rank).temporaries - 12 * 256 * 4 * inputs
        assert growth < 256 * 64 * 4  # one activation of one micro-batch


def test_branches_send_nothing_between_their_fork_and_their_join():
    def work(comm):
        x = lbann.Tanh(lbann.Input(data_field="samples", dims=6), name="fork")
        ends = [
            lbann.Relu(lbann.FullyConnected(x, num_neurons=4, grid_tag=tag), name=f"end{tag}")
            for tag in (1, 2)
        ]
        model = lbann.Model(layers=lbann.Sum(ends, name="join"))
        model.setup(8, **EXACT)
        with dnnlib.profile() as profile:
            model.predict(DATA, "join")
        return [span.path[-1] for span in profile.spans if span.path[-1] in ("alltoall", "gemm")]

    for order in simulate(2, work):
        assert order == ["alltoall"] * 2 + ["gemm"] + ["alltoall"] * 2


@pytest.mark.parametrize(
    ("field", "value", "error", "words"),
    [("labels", 7, ValueError, "label"), ("samples", np.nan, FloatingPointError, "'samples'")],
)
def test_a_fault_on_one_stage_raises_on_all(field, value, error, words):
    def work(comm):
        (model := chain([1, 2, 3])).setup(8, optimizer=lbann.SGD(), **EXACT)
        model.train_step(DATA | {field: np.full_like(DATA[field], value)})

    assert words in message_on_all_ranks(error, work)


def test_all_ranks_have_the_gradients_in_one_order(tmp_path):
    def work(comm):
        dump = lbann.CallbackDumpGradients(basename=f"{tmp_path}/{comm.size}-")
        model = chain([1, 2, 2], callbacks=[dump])
        lbann.run(lbann.Trainer(8), model, {"train": DATA}, lbann.SGD(0.1), **EXACT)

    for ranks in (1, 4):
        simulate(ranks, work)
    alone = sorted(tmp_path.glob("1-*fc*"))
    assert len(alone) == 12
    for file in alone:
        assert_allclose(np.loadtxt(tmp_path / f"4{file.name[1:]}"), np.loadtxt(file), rtol=1e-9)


def test_lbanns_ways_to_make_sub_grids(monkeypatch):
    def ranks_of_stages(**options):
        model = chain([1, 2])
        lbann.run(lbann.Trainer(4), model, {"train": DATA}, lbann.SGD(), **EXACT, **options)
        model.layers[1].freeze = True  # which sets it up anew
        return [model.current_session().network.find(name).grid.ranks for name in ("fc0", "fc1")]

    assert simulate(4, lambda _: ranks_of_stages())[0] == [(0, 1), (2, 3)]
    assert simulate(4, lambda _: ranks_of_stages(lbann_args="--num-subgrids 4"))[0] == [(0,), (1,)]
    monkeypatch.setenv("LBANN_NUM_SUBGRIDS", "4")
    assert simulate(4, lambda _: ranks_of_stages())[0] == [(0,), (1,)]
    for arguments in ("--num-subgrids=1", ["--num-subgrids-block-order", "1"]):
        with pytest.raises(ValueError, match="makes only 1 sub-grid"):
            ranks_of_stages(lbann_args=arguments)


def test_running_averages_cannot_be_shared_between_sub_grids():
    def work(comm):
        x, shared = lbann.Input(data_field="x", dims=2), [lbann.Weights() for _ in range(4)]
        ys = [lbann.BatchNormalization(x, weights=shared, grid_tag=k, name=f"n{k}") for k in (1, 2)]
        for k, weights in enumerate(shared):
            weights.name = f"w{k}"
        lbann.Model(layers=ys).setup(4)

    assert "give each its own" in message_on_all_ranks(ValueError, work)


def attention(kind, x, mask):
    if kind == "branches":
        module = lbann.modules.MultiheadAttention(8, 4, subgraph_branches=2, name="a")
        return module(x, x, x, [mask, mask])
    if kind == "plain":
        return subgraph.MultiheadAttention(8, 4, 2, name="a")(x, x, x, {1: mask, 2: mask})
    if kind == "all":
        module = subgraph.MultiheadAttentionAllSubGraph(8, 4, 2, name="a")
    else:
        module = subgraph.MultiheadAttentionAllSubGraphInputSubGrids(8, 4, 2, name="a")
        x = [lbann.Identity(x[:, 4 * k : 4 * k + 4], grid_tag=k + 1) for k in range(2)]
    return lbann.Concatenation(module(x, x, x, mask), axis=1)


@pytest.mark.parametrize("kind", ["branches", "plain", "all", "inputs"])
def test_attention_on_sub_grids_is_attention(kind):
    rng = np.random.default_rng(0)
    batch = {"x": rng.normal(size=(3, 5, 8)), "mask": rng.normal(size=(3, 5, 5))}

    def work(comm):
        x, mask = (lbann.Input(data_field=name, dims=a.shape[1:]) for name, a in batch.items())
        model = lbann.Model(objective_function=lbann.L2Norm2(y := attention(kind, x, mask)))
        model.setup(3, optimizer=lbann.SGD(0.01), **EXACT)
        model.train_step(batch)
        return model.get_weights(), model.predict(batch, y)

    def affine(x, role):
        matrices, biases = (
            [w[name] for name in sorted(w) if name.endswith(f"{role}_{part}")]
            for part in ("matrix", "bias")
        )
        return x @ np.hstack(matrices).T + sum(biases)

    (w, found), (_, alone) = simulate(4, work)[0], simulate(1, work)[0]
    q, k, v = (affine(batch["x"], r).reshape(3, 5, 4, 2) for r in ("query", "key", "value"))
    p = np.exp(np.einsum("bihd,bjhd->bhij", q, k) / np.sqrt(2) + batch["mask"][:, None])
    heads = np.einsum("bhij,bjhd->bihd", p / p.sum(axis=-1, keepdims=True), v)
    assert_allclose(found, affine(heads.reshape(3, 5, 8), "output"), rtol=1e-10)
    assert_allclose(found, alone, rtol=1e-10)


@pytest.mark.parametrize("kind", ["branches", "plain", "all", "inputs"])
def test_attention_on_sub_grids_refuses_a_mask_of_ones_and_zeros(kind):
    batch = {"x": np.ones((3, 5, 8)), "mask": np.tril(np.ones((3, 5, 5)))}

    def work(comm):
        x, mask = (lbann.Input(data_field=name, dims=a.shape[1:]) for name, a in batch.items())
        (model := lbann.Model(layers=(y := attention(kind, x, mask)))).setup(3, **EXACT)
        model.predict(batch, y)

    assert "only ones and zeros" in message_on_all_ranks(ValueError, work)


@pytest.mark.ranks(4)
def test_a_pipeline_on_real_ranks_shows_its_bubbles(tmp_path):
    folder = world().allgather_object(tmp_path)[0]
    found = []
    for grid in (Grid(), Grid(world().subset([world().rank]))):
        timeline = [lbann.CallbackTimeline(directory=str(folder))] * (grid.size > 1)
        model = chain([1, 2], width=300, callbacks=timeline)
        with trace() as traced:
            lbann.run(lbann.Trainer(8), model, {"train": DATA}, lbann.Adam(), grid=grid, **EXACT)
        assert any(event.comm == "sub-grids" for event in traced.events) == (grid.size > 1)
        found.append(flat(model))
    assert_allclose(*found, rtol=1e-10, atol=1e-12)
    events = json.loads((folder / "timeline.json").read_text())["traceEvents"]
    assert any(event.get("cat") == "bubble" for event in events)
