"""The eigenvectors of a real symmetric tridiagonal matrix, by Cuppen's divide and conquer.

Cutting one entry out of the off-diagonal leaves two such matrices, and a term of rank one. In the
basis of the halves' eigenvectors::

    T = diag(Q₁, Q₂) · (D + ρ·z·zᵀ) · diag(Q₁, Q₂)ᵀ

The eigenvalues of the middle are the roots of a scalar equation, which the ranks divide among them.
Its eigenvectors follow from a formula, and two distributed products take them back. All is in
float64, and the largest entry must be near 1.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import numpy as np

from distmat.comm.verdict import failing_together
from distmat.layout.distribution import CIRC, MC, MR, STAR, VC, VR
from distmat.linalg.panels import moved, panel_width
from distmat.matrix.matrix import DistMatrix
from distmat.matrix.summa import gemm
from distmat.transfer.redistribution import copy
from dnnlib import lapack
from dnnlib.core.placeholder import Array


def eigenvalues(d: Array, e: Array, like: DistMatrix) -> Array:
    """Return the eigenvalues alone. They cost so little that one rank computes them for all."""
    w, comm = np.empty(len(d)), like.grid.comm
    with failing_together(comm):
        if comm.rank == 0:
            w[:] = lapack.stevd(d, e)
    comm.broadcast(w)
    return w


def eigenvectors(d: Array, e: Array, like: DistMatrix) -> tuple[Array, DistMatrix]:
    """Return the rising eigenvalues and the eigenvectors, on the grid of another matrix."""
    q = like.like((MC, MR), (len(d),) * 2, float)
    return _solve(d, e, q, 2 * panel_width(q), itertools.count()), q


def _solve(d: Array, e: Array, q: DistMatrix, leaf: int, turns: Iterator[int]) -> Array:
    if len(d) <= leaf:
        return _solve_on_one_rank(d, e, q, next(turns))
    half, d = len(d) // 2, d.copy()
    upper, lower, cut = slice(half), slice(half, None), e[half - 1]
    d[half - 1 : half + 1] -= abs(cut)
    q1, q2 = q.view(upper, upper).like(), q.view(lower, lower).like()
    w1 = _solve(d[upper], e[: half - 1], q1, leaf, turns)
    w2 = _solve(d[lower], e[lower], q2, leaf, turns)

    z = np.concatenate([q1[-1].to_numpy(), math.copysign(1, cut) * q2[0].to_numpy()])
    w, u = _rank_one_update(np.concatenate([w1, w2]), z / math.sqrt(2), 2 * abs(cut), q)
    gemm(1, q1, u.view(rows=upper), 0, q.view(rows=upper), block_size=leaf)
    gemm(1, q2, u.view(rows=lower), 0, q.view(rows=lower), block_size=leaf)
    return w


def _solve_on_one_rank(d: Array, e: Array, q: DistMatrix, turn: int) -> Array:
    """Ranks that each solved it might not agree on the vectors' signs."""
    root, w = turn % q.grid.size, np.empty(len(d))
    q_circ = DistMatrix(q.grid, (CIRC, CIRC), shape=q.shape, root=root, backend=q.backend)
    with failing_together(q.grid.comm):
        if q_circ.participating:
            w[:] = lapack.stevd(d, e, q_circ.local)
    q_circ.cross_comm.broadcast(w, root)
    copy(q_circ, q.view())
    return w


def _rank_one_update(d: Array, z: Array, rho: float, like: DistMatrix) -> tuple[Array, DistMatrix]:
    """Return the rising eigenvalues and the eigenvectors of diag(d) + rho·z·zᵀ."""
    kept, rotations = _deflate(d, z, rho)
    deflated = np.setdiff1d(np.arange(len(d)), kept)
    u_star_vr = DistMatrix(like.grid, (STAR, VR), shape=like.shape, backend=like.backend)
    own, u = u_star_vr.global_cols.ravel(), u_star_vr.local
    roots, vectors = _secular(d[kept], z[kept], rho, u_star_vr)

    count, u[...] = vectors.shape[1], 0
    u.T[:count, kept] = vectors.T
    u[deflated[own[count:] - len(kept)], np.arange(count, len(own))] = 1
    for i, j, c, s in reversed(rotations):
        u[i], u[j] = c * u[i] - s * u[j], s * u[i] + c * u[j]

    w = np.concatenate([roots, d[deflated]])
    order = np.argsort(w, kind="stable")
    u_vc_star = moved(u_star_vr, (VC, STAR), like)
    u_vc_star.local[...] = u_vc_star.local[:, order]
    return w[order], moved(u_vc_star, (MC, MR), like)


def _deflate(d: Array, z: Array, rho: float) -> tuple[Array, list[tuple[int, int, float, float]]]:
    """Find the entries of d that are eigenvalues already, and return the others in rising order.

    That is so where z is negligible. Of two close entries, a rotation makes it so for the first.
    """
    tolerance = 8 * np.finfo(float).eps * max(abs(d).max(), rho)
    kept, rotations = list[int](), []
    for j in np.argsort(d, kind="stable").tolist():
        if rho * abs(z[j]) <= tolerance:
            continue
        if kept:
            length = math.hypot(z[i := kept[-1]], z[j])
            c, s = z[j] / length, -z[i] / length
            if abs((d[j] - d[i]) * c * s) <= tolerance:
                d[i], d[j] = d[i] * c * c + d[j] * s * s, d[i] * s * s + d[j] * c * c
                z[i], z[j] = 0, length
                rotations.append((kept.pop(), j, c, s))
        kept.append(j)
    return np.array(kept, int), rotations


def _secular(d: Array, z: Array, rho: float, like: DistMatrix) -> tuple[Array, Array]:
    """Return all roots λⱼ of 1 + rho·Σ zᵢ²/(dᵢ − λ), and the eigenvectors of this rank's.

    Those are zᵢ/(dᵢ − λⱼ). They are orthogonal only with the z for which the computed roots are
    exact: zᵢ² ∝ Πⱼ (λⱼ − dᵢ) / Πⱼ≠ᵢ (dⱼ − dᵢ), as Gu and Eisenstat showed in 1994.
    """
    own, comm = [j for j in like.indices[1] if j < len(d)], like.row_comm
    roots, gaps = np.zeros(len(d)), np.empty((len(d), len(own)), order="F")
    unit = max(abs(d).max(initial=0), rho) or 1.0  # LAPACK's solver expects numbers near 1
    unit = 2.0 ** math.frexp(unit)[1]
    d, rho = d / unit, rho / unit
    with failing_together(comm):
        roots[own] = [lapack.laed4(j, d, z, rho, gaps[:, k]) for k, j in enumerate(own)]
    comm.allreduce(roots)
    if len(d) <= 2:
        return roots * unit, gaps

    distances = np.subtract(d[:, None], d[own], order="F")
    distances[own, range(len(own))] = -1
    factors = like.like(shape=(len(d), comm.size))
    factors.local[:, 0] = np.divide(gaps, distances, out=distances).prod(axis=1)
    factors = moved(factors, (VC, STAR))
    factors.local[:, 0] = factors.local.prod(axis=1)
    exact = np.copysign(np.sqrt(factors[:, 0].to_numpy()), z)
    vectors = np.divide(exact[:, None], gaps, out=gaps)
    vectors /= np.linalg.norm(vectors, axis=0)
    return roots * unit, vectors
