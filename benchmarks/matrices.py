"""Distributed Gemm and redistribution, beside their floors, PyTorch's DTensor and JAX."""

import numpy as np

from benchmarks import peers
from benchmarks.harness import CORES, Contender, Work, checked, compare, report_ratio

GEMM_SIZE, MOVE_SIZE = 2048, 4096


def matrices(count, n):
    return np.random.default_rng(0).standard_normal((count, n, n), np.float32)


def deuteron_gemm():
    from distmat import DistMatrix, Grid, gemm

    grid = Grid()
    a, b, c = (DistMatrix.from_numpy(x, grid) for x in matrices(3, GEMM_SIZE))
    return checked(lambda: gemm(1, a, b, 0, c), lambda _: c.to_numpy())


def local_products():
    """Each rank's share of C in one call, from operands that are in place already."""
    import dnnlib
    from distmat import MC, MR, STAR, DistMatrix, Grid

    grid, dists = Grid(), [(MC, STAR), (STAR, MR), (MC, MR)]
    a, b, c = map(DistMatrix.from_numpy, matrices(3, GEMM_SIZE), [grid] * 3, dists)

    def call():
        dnnlib.gemm(1, a.local, b.local, 0, c.local)
        grid.comm.barrier()  # the slower rank sets the time, as in every other contender

    return checked(call, lambda _: c.to_numpy())


def dtensor_gemm():
    import torch
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = peers.torch_mesh()
    a, b = (
        distribute_tensor(torch.from_numpy(x), mesh, [Shard(0)]) for x in matrices(2, GEMM_SIZE)
    )
    return checked(lambda: _finished((a @ b).redistribute(mesh, [Shard(0)])), _gathered)


def jax_gemm():
    import jax

    place = peers.jax_placer(CORES)
    a, b = (place(x, axis=0) for x in matrices(2, GEMM_SIZE))
    product = jax.jit(lambda a, b: a @ b, out_shardings=a.sharding)
    return checked(lambda: product(a, b).block_until_ready(), np.asarray)


def deuteron_move(fresh):
    from distmat import STAR, VC, DistMatrix, Grid, copy

    a = DistMatrix.from_numpy(*matrices(1, MOVE_SIZE), Grid(), (VC, STAR))
    b = a.redistribute((STAR, VC))
    if fresh:
        return checked(lambda: a.redistribute((STAR, VC)), DistMatrix.to_numpy)
    return checked(lambda: copy(a, b), lambda _: b.to_numpy())


def bare_alltoall():
    from mpi4py import MPI

    send, recv = np.ones((2, MOVE_SIZE**2 // MPI.COMM_WORLD.size), np.float32)
    return Work(lambda: MPI.COMM_WORLD.Alltoall(send, recv))


def dtensor_move():
    import torch
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = peers.torch_mesh()
    a = distribute_tensor(torch.from_numpy(*matrices(1, MOVE_SIZE)), mesh, [Shard(0)])
    return checked(lambda: _finished(a.redistribute(mesh, [Shard(1)])), _gathered)


def jax_move():
    import jax

    place = peers.jax_placer(CORES)
    (x,) = matrices(1, MOVE_SIZE)
    a, move = place(x, axis=0), jax.jit(lambda a: a, out_shardings=place(x, axis=1).sharding)
    return checked(lambda: move(a).block_until_ready(), np.asarray)


def _finished(tensor):
    """DTensor's collectives may still be in flight until an entry is read."""
    tensor.to_local()[0, 0].item()
    return tensor


def _gathered(tensor):
    return tensor.full_tensor().numpy()


def main():
    results = compare(
        f"Gemm, {GEMM_SIZE}³ on {CORES} ranks",
        [
            Contender("Deuteron", deuteron_gemm, ranks=CORES),
            Contender("Local products alone", local_products, ranks=CORES),
            Contender("PyTorch DTensor", dtensor_gemm, ranks=CORES),
            Contender("JAX", jax_gemm),
        ],
    )
    rate = results["Local products alone"].seconds / results["Deuteron"].seconds
    report_ratio("our rate / the local rate", rate, at_least=0.85)

    results = compare(
        f"[VC,STAR] to [STAR,VC], {MOVE_SIZE}² on {CORES} ranks",
        [
            Contender("Deuteron, copy(a, b)", deuteron_move, {"fresh": False}, CORES),
            Contender("Deuteron, a.redistribute", deuteron_move, {"fresh": True}, CORES),
            Contender("Bare Alltoall", bare_alltoall, ranks=CORES),
            Contender("PyTorch DTensor", dtensor_move, ranks=CORES),
            Contender("JAX", jax_move),
        ],
    )
    for name in (name for name in results if name.startswith("Deuteron")):
        ratio = results[name].seconds / results["Bare Alltoall"].seconds
        report_ratio(f"{name} / Alltoall", ratio, at_most=3)
