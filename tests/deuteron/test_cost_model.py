"""The cost model's formulas, on cases that can be worked out by hand."""

from dataclasses import replace

import numpy as np
import pytest

import deuteron as lbann
import dnnlib
from deuteron.explanation import Machine
from deuteron.planning.work import work_of
from distmat.comm.world import planned_world
from dnnlib.recording.program import Plan
from dnnlib.recording.tape import Recording

pytestmark = pytest.mark.usefixtures("reference_backend")

NODES = Machine(100, 1, 1, ranks_per_node=4, node_latency=1, node_bandwidth=10)


def recorded(work, *arrays):
    with Recording() as recording:
        work(*arrays)
    return work_of(Plan(recording))


@pytest.mark.parametrize(("m", "n", "k"), [(64, 64, 64), (512, 1, 512)])
def test_a_product_pays_for_its_flops_and_for_packing(m, n, k):
    a, b, c = np.ones((m, k)), np.ones((k, n)), np.ones((m, n))
    (work,) = recorded(lambda: dnnlib.gemm(1, a, b, 0, c))
    machine = Machine(0, 1, 100, call_overhead=3, packing_bandwidth=2, cache_bandwidth=8)
    flops, nbytes = 2 * m * n * k, 8 * (m * k + k * n + m * n)
    assert machine.kernel_seconds(work) == pytest.approx(3 + flops / 100 + nbytes / 2)
    cached = replace(machine, cache_size=2 * nbytes)
    assert cached.kernel_seconds(work) == pytest.approx(3 + flops / 100 + nbytes / 8)


def message(ranks, call):
    return recorded(call, planned_world(16).subset(ranks))[0].message


def test_links_within_a_node_are_told_from_those_between_nodes():
    def gather(comm):
        comm.allgather(np.ones(5), np.ones(5 * comm.size), [5] * comm.size)

    assert NODES.message_seconds(message([0, 1, 2, 3], gather)) == 2 * 1 + 120 / 10
    assert NODES.message_seconds(message([0, 4, 8, 12], gather)) == 2 * 100 + 120 / 1
    assert NODES.message_seconds(message(range(8), gather)) == 2 + 100 + 240 / 10 + 40 / 1

    def halos(comm):
        comm.alltoall(np.ones(3), np.ones(3), *[[0, 2, 0, 1]] * 2)

    assert NODES.message_seconds(message([0, 1, 2, 4], halos)) == 1 + 100 + 16 / 10 + 8 / 1
    broadcast = message(range(8), lambda comm: comm.broadcast(np.ones(5)))
    assert Machine(1, 10, 1).message_seconds(broadcast) == 3 + 4


def test_a_sum_pays_for_its_additions():
    total = message([0, 1], lambda comm: comm.allreduce(np.ones(5)))
    assert Machine(1, 10, 1, memory_bandwidth=4).message_seconds(total) == 1 + 40 / 10 + 3 * 40 / 4


@pytest.mark.parametrize("turns", [1, 2, 8])
def test_the_estimate_has_a_pipelines_bubbles_and_the_wait_for_slower_ranks(turns):
    h = lbann.WeightsLayer(dims=100, grid_tag=1)
    for tag in (1, 2):
        h = lbann.FullyConnected(h, num_neurons=100, grid_tag=tag)
    model = lbann.Model(objective_function=lbann.L2Norm2(h), micro_batch_size=64 // turns)
    machine, product = Machine(0, np.inf, 1), 2 * 100 * 100 * 64 // turns
    estimate = model.explain(64, None, lbann.SGD(), 2).estimate(machine)
    # A turn is three products. The last stage's last one comes after its message.
    assert estimate.compute == 3 * turns * product
    assert estimate.seconds == (3 * (turns + 1) - (turns > 1)) * product
    skewed = model.explain(64, None, lbann.SGD(), 2).estimate(replace(machine, skew=0.1))
    assert 1.05 < skewed.seconds / estimate.seconds <= 1.1 + 1e-9
