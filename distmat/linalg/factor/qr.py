"""The QR factorization by Householder's reflectors (`El::QR`).

A reflector H = I − τ·v·vᴴ turns a column into a multiple of the first unit vector. Those of one
panel multiply to I − V·T·Vᴴ, with a small triangular T, so they act on the rest by three products.
R overwrites the upper triangle, and each v the column below it, as in LAPACK.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

import dnnlib
from distmat.elemental import takes_vectors
from distmat.layout.distribution import MC, STAR
from distmat.linalg import arguments
from distmat.linalg.panels import (
    blocks,
    conjugate,
    gathered_width,
    moved,
    on_one_rank,
    panel_width,
)
from distmat.linalg.structure import eye, in_triangle, on_diagonal
from distmat.matrix.matrix import DistMatrix
from distmat.transfer.redistribution import copy
from dnnlib import lapack
from dnnlib.core.placeholder import Array

_WIDEST = 128  # of a panel that one rank factors. Beyond that, the others wait too long


def qr(a: DistMatrix, block_size: int | None = None) -> Array:
    """Overwrite A with R and the reflectors, and return their scalars τ, for `apply_q`."""
    arguments.check_matrices("qr", a)
    arguments.check_options("qr", a, block_size=block_size)
    with arguments.overwriting(a) as a:
        arguments.require_finite("qr", a)
        return factor(a, block_size)


@arguments.quietly
def factor(a: DistMatrix, block_size: int | None = None) -> Array:
    scalars = np.zeros(min(a.shape), a.dtype)
    for turn, k in enumerate(blocks(len(scalars), block_size or min(gathered_width(a), _WIDEST))):
        below = slice(k.start, None)
        panel, rest = a.view(below, k), a.view(below, slice(k.stop, None))

        qr1_circ, t = on_one_rank(panel, turn), np.empty((panel.width,) * 2, a.dtype)
        if qr1_circ.participating:
            t[...] = lapack.geqrt(qr1_circ.local)
        qr1_circ.cross_comm.broadcast(t, qr1_circ.root)
        scalars[k] = t.diagonal()
        qr1_mc_star = moved(qr1_circ, (MC, STAR), panel)
        copy(qr1_mc_star, panel)

        _reflect(_unpacked(qr1_mc_star), t, rest, adjoint=True)
    return scalars


@takes_vectors
def apply_q(side: str, orientation: str, a: DistMatrix, scalars: Any, b: DistMatrix) -> None:
    """Overwrite B with op(Q)·B or B·op(Q), for the square Q that `qr` left (`El::qr::ApplyQ`)."""
    arguments.check_matrices("apply_q", a, b)
    arguments.check_options("apply_q", a, side=side, orientation=orientation, scalars=scalars)
    arguments.require_conforming("apply_q", a, b, side)
    if np.shape(scalars) != (min(a.shape),):
        raise ValueError(f"apply_q needs the {min(a.shape)} scalars that qr returned for A")
    if np.iscomplexobj(scalars) and a.dtype.kind != "c":
        raise TypeError("apply_q got complex scalars for a real A; pass those that qr returned")
    with arguments.overwriting(b) as b:
        a, scalars = arguments.readable(a, apart_from=b), np.asarray(scalars, a.dtype)
        # B·op(Q) = (op(Q)ᵀ·Bᵀ)ᵀ, and a transpose is the adjoint of the conjugate.
        if (orientation == "transpose") != (side == "right"):
            a, scalars = conjugate(a), scalars.conj()
        adjoint = (orientation != "normal") != (side == "right")
        multiply(a, scalars, b.T if side == "right" else b, adjoint)


def multiply(a: DistMatrix, scalars: Array, b: DistMatrix, adjoint: bool = False) -> None:
    """B = Q·B or Qᴴ·B, for B in [MC,MR] or [MR,MC]."""
    for first, v, t in _panels(a, scalars, b, backwards=not adjoint):
        _reflect(v, t, b.view(rows=slice(first, None)), adjoint)


@arguments.quietly
def explicit_q(a: DistMatrix, scalars: Array, width: int) -> DistMatrix:
    """Return Q's first columns. A panel leaves those of the identity before it as they are."""
    q = eye(a.height, a.grid, dtype=a.dtype, width=width, backend=a.backend)
    for first, v, t in _panels(a, scalars, q, backwards=True):
        _reflect(v, t, q.view(slice(first, None), slice(first, None)), adjoint=False)
    return q


def _panels(
    a: DistMatrix, scalars: Array, b: DistMatrix, backwards: bool
) -> Iterator[tuple[int, DistMatrix, Array]]:
    """Yield each panel's first row, its V beside the rows of B, and its T.

    T = (I + τ·G)⁻¹·τ, for the diagonal matrix τ and the strict upper triangle G of Vᴴ·V.
    """
    for k in blocks(len(scalars), panel_width(a))[:: -1 if backwards else 1]:
        below = slice(k.start, None)
        v = _unpacked(moved(a.view(below, k), (b.dist[0], STAR), b.view(rows=below)))
        t = np.diag(scalars[k])
        lapack.trsm(scalars[k, None] * _inner(v, v), t, lower=False, unit=True)
        yield k.start, v, t


def _unpacked(panel: DistMatrix) -> DistMatrix:
    """Write the ones and zeros of V over R."""
    top = panel.view(rows=slice(panel.width))
    top.local[in_triangle(top, "upper")] = 0
    top.local[on_diagonal(top)] = 1
    return panel


def _inner(v: DistMatrix, b: DistMatrix) -> Array:
    """Return this rank's columns of Vᴴ·B, which is a sum over the ranks that divide the rows."""
    z = np.empty((v.width, b.local_width), b.dtype, "F")
    dnnlib.gemm(1, v.local.conj().T, b.local, 0, z, b.backend)
    b.col_comm.allreduce(z.T)
    return z


def _reflect(v: DistMatrix, t: Array, b: DistMatrix, adjoint: bool) -> None:
    """B −= V·T·Vᴴ·B, or the same with Tᴴ, for V[MC,STAR]."""
    z = _inner(v, b)
    lapack.trmm(t.conj().T if adjoint else t, z, lower=adjoint)
    dnnlib.gemm(-1, v.local, z, 1, b.local, b.backend)
