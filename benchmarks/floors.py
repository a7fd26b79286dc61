"""The least time that a training step could take, at rates measured in the same run.

Its products cannot go faster than a large square one. Nor can its update go faster than a copy of
the weights and the optimizer's state. The two might overlap, so the floor is the longer.
"""

import numpy as np

from benchmarks.harness import CORES, Contender, Work, stepping

SIDE, COPIED_BYTES = 1536, 2**26  # for each core


def training(model, batch):
    """`stepping`, for a model of ours, which also knows its flops and bytes."""

    def demand():
        plan = model.explain(grid=1)
        return plan.flops, 2 * (plan.memory.weights + plan.memory.optimizer_state)

    work = stepping(lambda: model.train_step(batch))
    work.demand = demand
    return work


def square_product():
    import dnnlib

    a, b, c = np.random.default_rng(0).standard_normal((3, SIDE, SIDE), np.float32)
    return _together(lambda: dnnlib.gemm(1, a, b, 0, c))


def plain_copy():
    source, target = np.ones((2, COPIED_BYTES), np.uint8)
    return _together(lambda: np.copyto(target, source))


def _together(call):
    from distmat import world

    comm = world()
    return Work(lambda: (call(), comm.barrier()))


GEMM = Contender(f"Gemm of {SIDE}³ on each core", square_product, ranks=CORES)
COPY = Contender(f"Copy of {COPIED_BYTES >> 20} MiB on each core", plain_copy, ranks=CORES)
RATES = [GEMM, COPY]


def report_floor(results, ours, whole):
    """`whole` names a contender of ours with one rank. Returns our share of the Gemm peak."""
    flops, nbytes = results[whole].demand
    peak = CORES * 2 * SIDE**3 / results[GEMM.name].seconds
    bandwidth = CORES * 2 * COPIED_BYTES / results[COPY.name].seconds
    print(
        f"  floor: {flops / peak * 1e3:.3f} ms for {flops / 1e9:.3f} GFLOP at {peak / 1e9:.0f} a "
        f"second; {nbytes / bandwidth * 1e3:.3f} ms for {nbytes / 1e6:.1f} MB at "
        f"{bandwidth / 1e9:.1f} GB a second"
    )
    return flops / peak / results[ours].seconds
