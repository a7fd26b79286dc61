"""The LU factorization with partial pivoting (`El::LU`), and solving with its factors.

Once the rows of the first panel are in the order of its pivots::

    ⎡ A₁₁ A₁₂ ⎤   ⎡ L₁₁  0  ⎤ ⎡ U₁₁ U₁₂ ⎤        L₁₁, L₂₁, U₁₁ = lu(the panel)
    ⎣ A₂₁ A₂₂ ⎦ = ⎣ L₂₁ L₂₂ ⎦ ⎣  0  U₂₂ ⎦        U₁₂ = L₁₁⁻¹·A₁₂
                                                 L₂₂·U₂₂ = A₂₂ − L₂₁·U₁₂

Elemental finds each pivot with a collective. Here one rank factors the whole panel, which finds
LAPACK's pivots with one collective for all of them.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from distmat.elemental import takes_vectors
from distmat.layout.distribution import MC, MR, STAR, VR
from distmat.linalg import arguments
from distmat.linalg.panels import blocks, gathered_width, moved, on_one_rank, update
from distmat.linalg.structure import diagonal, in_triangle
from distmat.linalg.triangular import solve_left
from distmat.matrix.matrix import DistMatrix
from distmat.transfer.redistribution import copy
from dnnlib import lapack
from dnnlib.core.placeholder import Array

_NOISE = 8  # roundings of the terms that a pivot is the sum of


def lu(a: DistMatrix, block_size: int | None = None) -> Array:
    """Overwrite A with L and U, and return the `order` of rows for which A[order] = L·U.

    L lies below the diagonal, and has ones on it. A may have any shape, and may be singular.
    """
    arguments.check_matrices("lu", a)
    arguments.check_options("lu", a, block_size=block_size)
    with arguments.overwriting(a) as a:
        arguments.require_finite("lu", a)
        return factor(a, block_size)


@arguments.quietly
def factor(a: DistMatrix, block_size: int | None = None) -> Array:
    order, history = np.arange(a.height), []
    for turn, k in enumerate(blocks(min(a.shape), block_size or gathered_width(a))):
        below, rest = slice(k.start, None), slice(k.stop, None)
        panel, a12, a22 = a.view(below, k), a.view(k, rest), a.view(rest, rest)

        lu1_circ, swaps = on_one_rank(panel, turn), np.empty(panel.width, int)
        if lu1_circ.participating:
            swaps[:] = lapack.getrf(lu1_circ.local)
        lu1_circ.cross_comm.broadcast(swaps, lu1_circ.root)
        history.append((k, swaps))
        _permute(a.view(below, rest), lapack.order_of(swaps, panel.height))
        lu1_mc_star = moved(lu1_circ, (MC, STAR), panel)
        copy(lu1_mc_star, panel)

        l11_star_star = moved(lu1_mc_star.view(rows=slice(panel.width)), (STAR, STAR))
        u12_star_vr = moved(a12, (STAR, VR))
        lapack.trsm(l11_star_star.local, u12_star_vr.local, lower=True, unit=True)
        u12_star_mr = moved(u12_star_vr, (STAR, MR), a22)
        copy(u12_star_mr, a12)

        update(-1, lu1_mc_star.view(rows=slice(panel.width, None)), u12_star_mr, a22)

    for k, swaps in reversed(history):  # each panel of L takes all later pivots at once
        _permute(a.view(slice(k.stop, None), k), order[k.stop :] - k.stop)
        own = lapack.order_of(swaps, a.height - k.start)
        order[k.start :] = k.start + own[order[k.start :] - k.start]
    return order


@takes_vectors
def permute_rows(a: DistMatrix, order: Any) -> None:
    """Set A = A[order] in place, for an `order` such as `lu`'s (`DistPermutation::PermuteRows`)."""
    arguments.check_matrices("permute_rows", a)
    arguments.check_options("permute_rows", a, order=order)
    if np.ndim(order) != 1 or not np.array_equal(np.sort(order), np.arange(a.height)):
        raise ValueError(f"the order must name each of the {a.height} rows once")
    with arguments.overwriting(a) as a:
        _permute(a, np.asarray(order, int))


def _permute(a: DistMatrix, order: Array) -> None:
    """Send rows that change their grid row into the gaps that others leave, then swap locally."""
    comm, stride = a.col_comm, a.col_stride
    new = np.arange(a.height)
    senders, receivers = (order + a.col_align) % stride, (new + a.col_align) % stride
    local_order = order[receivers == comm.rank] // stride
    if (travels := senders != receivers).any():
        leaving, coming = (new[travels & (side == comm.rank)] for side in (senders, receivers))
        leaving = leaving[np.argsort(receivers[leaving], kind="stable")]
        coming = coming[np.argsort(senders[coming], kind="stable")]
        peers = receivers[leaving], senders[coming]
        counts = [(np.bincount(x, minlength=stride) * a.local_width).tolist() for x in peers]
        local_order[coming // stride] = gaps = order[leaving] // stride
        outgoing = np.ascontiguousarray(a.local.T.take(gaps, axis=1).T)
        comm.alltoall(outgoing, incoming := np.empty_like(outgoing), *counts)
        a.local[gaps] = incoming
    lapack.laswp(a.local, local_order)


def solve_after(factors: DistMatrix, order: Array, b: DistMatrix) -> None:
    """B = A⁻¹·B, from the results of `factor` (`El::lu::SolveAfter`)."""
    _require_regular(factors)
    _permute(b, order)
    solve_left(factors, b, lower=True, unit=True)
    solve_left(factors, b, lower=False)


def _require_regular(a: DistMatrix) -> None:
    """Refuse a pivot that is nothing but the rounding error of Σⱼ lₖⱼ·uⱼₖ.

    LAPACK refuses only an exact zero, and whether one comes out depends on the order of the sums.
    Unlike a condition number, this test does not mind how rows and columns are scaled.
    """
    terms = abs(a.local * moved(a.T, a.dist, a).local)
    sums = np.zeros(a.height)
    sums[a.global_rows[:, 0]] = terms.sum(axis=1, where=in_triangle(a, "lower", -1))
    a.grid.comm.allreduce(sums)
    if len(lost := np.flatnonzero(abs(diagonal(a)) <= _NOISE * np.finfo(a.dtype).eps * sums)):
        raise LinAlgError(
            f"the matrix is singular in {a.dtype}: column {lost[0]} adds nothing to those before "
            "it. lstsq gives the solution of least norm"
        )
