"""Factorizations and spectra in float64, beside threaded LAPACK and ScaLAPACK on the same cores.

`SCALAPACK` names the library of that peer, built for MPICH. `make bench` takes conda-forge's.
"""

import ctypes
import os

import numpy as np

from benchmarks.harness import CORES, Contender, Work, compare, fastest, report_ratio

SIZES = {"cholesky": 4096, "lu": 4096, "qr": 4096, "eigh": 2048, "svd": 2048}
MOST_TIME = {"eigh": 3, "svd": 5}  # as a multiple of LAPACK's


def problem(name):
    a = np.random.default_rng(0).standard_normal((n := SIZES[name], n))
    if name in ("cholesky", "eigh"):
        a += a.T + 4 * np.sqrt(n) * np.eye(n)
    return np.asfortranarray(a)


def factoring(given, own, factor, diagonal):
    """Work that copies the matrix and factors that. All must find the same pivots, or spectrum."""

    def call():
        own[...] = given
        return factor()

    return Work(call, lambda: abs(diagonal(call())))


def deuteron(name, height):
    from distmat import DistMatrix, Grid, linalg

    given = DistMatrix.from_numpy(problem(name), Grid(height=height))
    a = given.copy()
    factor = {
        "cholesky": lambda: linalg.cholesky("lower", a),
        "lu": lambda: linalg.lu(a),
        "qr": lambda: linalg.qr(a),
        "eigh": lambda: linalg.eigh(a).eigenvalues,
        "svd": lambda: linalg.svd(a).S,
    }[name]
    return factoring(
        given.local, a.local, factor, lambda x: x if name in MOST_TIME else np.diag(a).to_numpy()
    )


def lapack(name):
    from scipy.linalg import eigh, lapack, svd

    a = (given := problem(name)).copy("F")
    options = {"overwrite_a": True, "check_finite": False}
    factor = {
        "cholesky": lambda: lapack.dpotrf(a, lower=True, clean=False, overwrite_a=True),
        "lu": lambda: lapack.dgetrf(a, overwrite_a=True),
        "qr": lambda: lapack.dgeqrf(a, lwork=256 * len(a), overwrite_a=True),
        "eigh": lambda: eigh(a, driver="evd", **options)[0],
        "svd": lambda: svd(a, **options)[1],
    }[name]
    return factoring(given, a, factor, lambda x: x if name in MOST_TIME else a.diagonal())


def scalapack(name, block):
    """The ranks form one row, which is its faster grid, and hold blocks of columns in turn."""
    from mpi4py import MPI

    comm, library, n = MPI.COMM_WORLD, ctypes.CDLL(os.environ["SCALAPACK"]), SIZES[name]
    library.Cblacs_get(-1, 0, ctypes.byref(context := ctypes.c_int()))
    library.Cblacs_gridinit(ctypes.byref(context), b"R", 1, comm.size)
    columns = np.flatnonzero(np.arange(n) // block % comm.size == comm.rank)
    a = (given := np.asfortranarray(problem(name)[:, columns])).copy("F")
    matrix = a, 1, 1, np.array([1, context.value, n, n, block, block, 0, 0, n], np.intc)
    work = np.empty(block * (2 * n + block))
    routine, *arguments = {
        "cholesky": ("pdpotrf_", b"L", n, *matrix),
        "lu": ("pdgetrf_", n, n, *matrix, np.empty(n + block, np.intc)),
        "qr": ("pdgeqrf_", n, n, *matrix, np.empty(n), work, len(work)),
    }[name]
    arrays = [
        np.array(x, np.intc) if isinstance(x, int) else np.asarray(x) for x in (*arguments, 0)
    ]

    def diagonal(_):
        entries = np.zeros(n)
        entries[columns] = a[columns, range(len(columns))]
        return comm.allreduce(entries)

    def factor():
        library[routine](*(ctypes.c_void_p(x.ctypes.data) for x in arrays))
        comm.Barrier()

    return factoring(given, a, factor, diagonal)


def main():
    """`BENCHMARK_MODELS=lu,qr` runs only those."""
    for name in os.environ.get("BENCHMARK_MODELS", ",".join(SIZES)).split(","):
        own, ours = {"name": name}, f"Deuteron, 1×{CORES} grid"
        contenders = [
            Contender(ours, deuteron, own | {"height": 1}, CORES),
            Contender(f"Deuteron, {CORES}×1 grid", deuteron, own | {"height": CORES}, CORES),
            Contender(f"LAPACK, {CORES} threads", lapack, own),
        ]
        for block in (
            (64, 128, 256) if os.environ.get("SCALAPACK") and name not in MOST_TIME else ()
        ):
            title = f"ScaLAPACK, blocks of {block}"
            contenders.append(Contender(title, scalapack, own | {"block": block}, CORES))
        results = compare(f"{name}, n = {SIZES[name]}", contenders, 1e-7, seconds_per_round=0.01)
        seconds, theirs = results[ours].seconds, fastest(results, "LAPACK")
        if name in MOST_TIME:
            report_ratio("Deuteron / LAPACK", seconds / theirs, at_most=MOST_TIME[name])
            continue
        report_ratio("LAPACK / Deuteron", theirs / seconds, at_least=0.75)
        if os.environ.get("SCALAPACK"):
            report_ratio(
                "ScaLAPACK / Deuteron", fastest(results, "ScaLAPACK") / seconds, at_least=1
            )
