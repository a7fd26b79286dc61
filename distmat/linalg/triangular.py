"""Solving with a triangular matrix, and multiplying by one (`El::Trsm` and `El::Trmm`).

A transpose is only a view, and X·A = B is Aᵀ·Xᵀ = Bᵀ. So one derivation, with A on the left, serves
all cases. For a lower triangle, and a block of rows B₁::

    ⎡ A₁₁  ·  ⎤ ⎡ X₁ ⎤   ⎡ B₁ ⎤        X₁ = A₁₁⁻¹·B₁
    ⎣ A₂₁ A₂₂ ⎦ ⎣ X₂ ⎦ = ⎣ B₂ ⎦        A₂₂·X₂ = B₂ − A₂₁·X₁

For an upper triangle, the blocks are taken from the bottom up, and the rest lies above them.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.linalg import LinAlgError

from distmat.elemental import takes_vectors
from distmat.layout.distribution import STAR
from distmat.linalg import arguments
from distmat.linalg.panels import blocks, finer, moved, oriented, panel_width, update
from distmat.linalg.structure import diagonal
from distmat.matrix.level1 import exact_scalar
from distmat.matrix.matrix import DistMatrix
from distmat.transfer.redistribution import copy
from dnnlib import lapack


@takes_vectors
def trsm(
    side: str, uplo: str, orientation: str, diag: str, alpha: complex, a: DistMatrix, b: DistMatrix
) -> None:
    """Overwrite B with alpha·op(A)⁻¹·B, or on the "right" `side` with alpha·B·op(A)⁻¹.

    Only the `uplo` triangle of A is read, and its diagonal only if `diag` is "non_unit".

    >>> from distmat import Grid
    >>> a = DistMatrix.from_numpy([[2.0, 0], [1, 1]], Grid())
    >>> b = DistMatrix.from_numpy([[4.0], [5]], a.grid)
    >>> trsm("left", "lower", "normal", "non_unit", 1, a, b)
    >>> b.to_numpy().tolist()
    [[2.0], [3.0]]
    """
    _check("trsm", side, uplo, orientation, diag, alpha, a, b)
    if diag == "non_unit" and len(zeros := np.flatnonzero(diagonal(a) == 0)):
        raise LinAlgError(f"the triangular matrix is singular: its diagonal entry {zeros[0]} is 0")
    _from_the_left(solve_left, side, uplo, orientation, diag, alpha, a, b)


@takes_vectors
def trmm(
    side: str, uplo: str, orientation: str, diag: str, alpha: complex, a: DistMatrix, b: DistMatrix
) -> None:
    """Overwrite B with alpha·op(A)·B, or with alpha·B·op(A). The arguments are `trsm`'s."""
    _check("trmm", side, uplo, orientation, diag, alpha, a, b)
    _from_the_left(_multiply_left, side, uplo, orientation, diag, alpha, a, b)


def solve_left(a: DistMatrix, b: DistMatrix, lower: bool, unit: bool = False) -> None:
    """B = A⁻¹·B, for B in [MC,MR] or [MR,MC]."""
    mc, mr = b.dist
    for k, rest in _sweep(a, lower):
        b1, b2 = b.view(rows=k), b.view(rows=rest)
        a11_star_star = moved(a.view(k, k), (STAR, STAR), b)
        x1_star_vr = moved(b1, (STAR, finer(mr)))
        lapack.trsm(a11_star_star.local, x1_star_vr.local, lower, unit)
        x1_star_mr = moved(x1_star_vr, (STAR, mr), b)
        copy(x1_star_mr, b1)
        update(-1, moved(a.view(rest, k), (mc, STAR), b2), x1_star_mr, b2)


def _multiply_left(a: DistMatrix, b: DistMatrix, lower: bool, unit: bool) -> None:
    """B = A·B, by undoing the steps of `solve_left` from the last to the first."""
    mc, mr = b.dist
    for k, rest in reversed(_sweep(a, lower)):
        b1, b2 = b.view(rows=k), b.view(rows=rest)
        x1_star_mr = moved(b1, (STAR, mr))
        update(1, moved(a.view(rest, k), (mc, STAR), b2), x1_star_mr, b2)
        a11_star_star = moved(a.view(k, k), (STAR, STAR), b)
        x1_star_vr = moved(x1_star_mr, (STAR, finer(mr)))
        lapack.trmm(a11_star_star.local, x1_star_vr.local, lower, unit)
        copy(x1_star_vr, b1)


def _sweep(a: DistMatrix, lower: bool) -> list[tuple[slice, slice]]:
    """List the blocks in the order of substitution, each with the rows that come after it."""
    found = blocks(a.height, panel_width(a))
    if lower:
        return [(k, slice(k.stop, None)) for k in found]
    return [(k, slice(k.start)) for k in reversed(found)]


def _from_the_left(
    algorithm: Callable[[DistMatrix, DistMatrix, bool, bool], None],
    side: str,
    uplo: str,
    orientation: str,
    diag: str,
    alpha: complex,
    a: DistMatrix,
    b: DistMatrix,
) -> None:
    with arguments.overwriting(b) as b:
        if (alpha := exact_scalar(alpha, b)) != 1:
            b.local[...] = alpha * b.local if alpha else 0
        a = oriented(arguments.readable(a, apart_from=b), orientation)
        lower = (uplo == "lower") == (orientation == "normal")
        if side == "right":
            a, b, lower = a.T, b.T, not lower
        if alpha:
            algorithm(a, b, lower, diag == "unit")


def _check(
    name: str,
    side: str,
    uplo: str,
    orientation: str,
    diag: str,
    alpha: complex,
    a: DistMatrix,
    b: DistMatrix,
) -> None:
    arguments.check_matrices(name, a, b)
    options = {"side": side, "uplo": uplo, "orientation": orientation, "diag": diag}
    arguments.check_options(name, a, **options, alpha=alpha)
    arguments.require_square(name, a)
    arguments.require_conforming(name, a, b, side)
