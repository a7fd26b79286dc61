"""Each rank updates a share of replicated weights, which the ranks of a node hold just once."""

import copy
import resource

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import deuteron as lbann
from distmat import Grid, entrywise_map, simulate, trace, world
from distmat.comm import window
from tests.support import jobs

pytestmark = pytest.mark.usefixtures("reference_backend")

NODES = {
    "one node": lambda comm: "a",
    "nodes in turn": lambda comm: f"node {comm.rank % 2}",
    "nodes in a row": lambda comm: f"node {comm.rank // 2}",
    "a node each": lambda comm: f"node {comm.rank}",
}


class Halve(lbann.CallbackCheckNaN):
    """A user's hook, which counts on whole gradients, although the one it replaces does not."""

    def on_backward_prop_end(self, sweep):
        for weights, gradient in sweep.gradients.items():
            assert gradient.dist == weights.values.dist
            entrywise_map(lambda g: g / 2, gradient, out=gradient)


VARIANTS = {
    "plain": dict,
    "clipped": lambda: {"callbacks": [lbann.CallbackClipGradientNorm(value=0.1, global_norm=True)]},
    "hooked": lambda: {"callbacks": [Halve()]},
    "micro-batches": lambda: {"micro_batch_size": 2},
}


def network(**options):
    """A large matrix whose gradient stays in its factors, one used twice, and some small ones."""
    x, tied = lbann.Input(data_field="x", dims=257), lbann.Weights(name="tied")
    h = lbann.Tanh(lbann.FullyConnected(x, num_neurons=256, has_bias=True, name="first"))
    for _ in range(2):
        h = lbann.Tanh(lbann.FullyConnected(h, num_neurons=256, weights=tied))
    h = lbann.FullyConnected(h, num_neurons=3, has_bias=True, name="last")
    terms = [lbann.L2Norm2(h), lbann.L2WeightRegularization(scale=0.01)]
    return lbann.Model(objective_function=terms, **options)


def batch(count, seed=0):
    return {"x": np.random.default_rng(seed).normal(size=(count, 257))}


def train(comm, variant="plain", height=None):
    model = network(**VARIANTS[variant]())
    model.setup(5, optimizer=lbann.Adam(0.01), grid=Grid(comm, height), dtype="float64")
    losses = [model.train_step(batch(count, count)) for count in (5, 1, 5)]
    return losses, list(model.get_weights().values()), model


def assert_alike(found, expected):
    assert_allclose(found[0], expected[0], rtol=1e-10)
    for ours, theirs in zip(found[1], expected[1], strict=True):
        assert_allclose(ours, theirs, atol=1e-9)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("ranks", "nodes", "sharers"),
    [
        (3, "one node", 3),
        (6, "nodes in turn", 3),
        (6, "nodes in a row", 2),
        (3, "nodes in turn", 0),
        (2, "a node each", 0),
    ],
)
@pytest.mark.sweep(every=3)
def test_any_nodes_give_one_ranks_training(ranks, nodes, sharers, variant, monkeypatch):
    monkeypatch.setattr(window, "node_name", NODES[nodes])
    (expected,) = simulate(1, lambda comm: train(comm, variant))
    results = simulate(ranks, lambda comm: train(comm, variant))
    for found in results:
        assert_alike(found, expected)
        shared = found[2].session.machinery.buckets.windows.get(found[2].grid)
        assert (shared.node.size if shared else 0) == sharers
    moments = [m for *_, model in results for m in model.state.matrices.values()]
    assert sum(m.local.size for m in moments) == 3 * sum(w.size for w in expected[1])


@pytest.mark.parametrize("nodes", ["one node", "nodes in turn", "a node each"])
@pytest.mark.ranks(4)
def test_the_same_on_real_ranks(nodes, monkeypatch):
    monkeypatch.setattr(window, "node_name", NODES[nodes])
    assert_alike(train(world()), train(world().subset([world().rank])))


@pytest.mark.parametrize("shares", ["0", "1"])
def test_the_messages_are_the_same_with_and_without_shared_memory(shares, monkeypatch):
    monkeypatch.setenv(window.VARIABLE, shares)

    def work(comm):
        *_, model = train(comm)
        with trace() as traced:
            model.train_step(batch(5))
        assert traced.events == model.explain().events
        return [(e.op, e.bytes_received // 8) for e in traced.events if "first_lin" in e.label]

    # Rank 0 lacks two of the five samples: their dy and x, and then 129 columns of the weights.
    assert simulate(2, work)[0] == [("allgather", n) for n in (2 * 256, 2 * 257, 129 * 256)]


def test_a_node_has_one_copy_which_only_its_shares_can_change():
    def work(comm):
        *_, model = train(comm)
        weights = model.session.network.weights_by_name["tied"]
        with pytest.raises(ValueError, match="read-only"):
            entrywise_map(lambda w: w / 2, weights.values, out=weights.values)
        comm.barrier()
        weights.share.local[...] = comm.rank
        comm.barrier()
        return weights.values.local[0, [0, -1]].tolist()

    assert simulate(2, work) == [[0, 1]] * 2


@pytest.mark.parametrize("shares", ["0", "1"])
def test_whatever_sets_weights_reaches_all_ranks(shares, monkeypatch, tmp_path):
    monkeypatch.setenv(window.VARIABLE, shares)

    def work(comm):
        *_, model = train(comm)
        model.save(tmp_path / str(comm.size))
        twin, loaded = copy.deepcopy(model), lbann.load(tmp_path / str(comm.size))
        model.set_weights({"tied": np.eye(256), "last_bias_weights": [1, 2, 3]})
        assert_array_equal(model.get_weights()["tied"], np.eye(256))
        losses = [m.train_step(batch(4)) for m in (model, twin, loaded)]
        assert losses[1] == losses[2]
        last = next(x for x in model.layers if x.name == "last")
        for name, value in ("freeze", True), ("freeze", False), ("data_layout", "model_parallel"):
            before = model.session.machinery.buckets
            setattr(last, name, value)
            losses.append(model.train_step(batch(4)))
            stays = model.session.machinery.buckets.shares_memory_with(before)
            assert stays == (name == "freeze" or comm.size == 1)
        return losses, list(model.get_weights().values())

    (expected,) = simulate(1, work)
    for found in simulate(3, work):
        assert_alike(found, expected)


def test_without_room_for_a_window_the_ranks_send_messages():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        results = simulate(2, train)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not results[0][2].session.machinery.buckets.windows
    assert_alike(results[1], *simulate(1, train))


def test_a_killed_rank_leaves_no_shared_memory(tmp_path):
    script = """
        import os, re, signal
        from distmat import world
        from tests.deuteron.test_buckets import batch, train

        *_, model = train(world())
        if world().rank == 1:
            mapped = open("/proc/self/maps").read()
            print(re.search("memfd:deuteron-[0-9a-f]+", mapped)[0], flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        model.train_step(batch(5))
    """
    before = jobs.abandoned_shared_memory()
    done = jobs.mpiexec(2, jobs.write_script(tmp_path, script), env={"PYTHONPATH": str(jobs.ROOT)})
    name = done.stdout.split()[0]
    assert done.returncode
    assert name.startswith("memfd:deuteron-")
    assert not jobs.call(["sh", "-c", f"grep -ls {name} /proc/[0-9]*/maps"]).stdout
    assert jobs.abandoned_shared_memory() <= before
