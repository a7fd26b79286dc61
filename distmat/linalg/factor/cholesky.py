"""The Cholesky factorization A = L·Lᴴ of a Hermitian positive definite matrix (`El::Cholesky`).

With the columns L₀ to the left of a panel known, multiplying out that panel shows what to do::

    ⎡ A₁₁ ⎤   ⎡ L₁₀ ⎤         ⎡ L₁₁ ⎤              S = A₁ − L₀·L₁₀ᴴ
    ⎣ A₂₁ ⎦ = ⎣ L₂₀ ⎦·L₁₀ᴴ  + ⎣ L₂₁ ⎦·L₁₁ᴴ         L₁₁ = cholesky(S₁₁),  L₂₁ = S₂₁·L₁₁⁻ᴴ

This is the left-looking variant. Elemental's looks right, and updates a triangle, which on a rank
is a staircase of many small products. Here the products are large, and L₀ stays put in them. All
ranks share the rows of the panel, so none waits for another to factor it.
"""

from __future__ import annotations

import numpy as np
from numpy.linalg import LinAlgError

from distmat.layout.distribution import STAR
from distmat.layout.layout import as_slices
from distmat.linalg import arguments
from distmat.linalg.panels import blocks, conjugate, finer, moved, panel_width, update
from distmat.linalg.structure import in_triangle
from distmat.matrix.matrix import DistMatrix
from distmat.transfer.redistribution import copy, read_proxy
from dnnlib import lapack


def cholesky(uplo: str, a: DistMatrix, block_size: int | None = None) -> None:
    """Overwrite the "lower" triangle of A with L, or the "upper" one with Lᴴ.

    The other triangle is neither read nor written. If A is not positive definite, all ranks raise
    `LinAlgError`, and the triangle may be left partly factored.

    >>> from distmat import Grid
    >>> cholesky("lower", a := DistMatrix.from_numpy([[4.0, 0], [2, 10]], Grid()))
    >>> a.to_numpy().tolist()
    [[2.0, 0.0], [1.0, 3.0]]
    """
    arguments.check_matrices("cholesky", a)
    arguments.check_options("cholesky", a, uplo=uplo, block_size=block_size)
    arguments.require_square("cholesky", a)
    with arguments.overwriting(a) as a:
        _factor_lower(a if uplo == "lower" else a.T, block_size or panel_width(a))


def _factor_lower(a: DistMatrix, block_size: int) -> None:
    mc, mr = a.dist
    for k in blocks(a.height, block_size):
        done, below = slice(k.start), slice(k.start, None)
        l0, panel = a.view(below, done), a.view(below, k)
        top, rest = slice(panel.width), slice(panel.width, None)

        l10_star_mr = read_proxy(l0.view(rows=top), (STAR, mr), aligned_with=l0)
        s_mc_star = _as_terms(panel)
        first, others = slice(panel.width // 2), slice(panel.width // 2, None)
        for i, j in ((first, first), (others, top)):  # all but a corner above the diagonal
            update(-1, l0.view(rows=i), conjugate(l10_star_mr.view(rows=j)).T, s_mc_star.view(i, j))
        s_vc_star = moved(s_mc_star, (finer(mc), STAR))

        l11_star_star = moved(s_vc_star.view(rows=top), (STAR, STAR))
        if arguments.anywhere(a, bool(order := lapack.potrf(l11_star_star.local))):
            raise LinAlgError(
                "the matrix is not positive definite, or not finite, from row "
                f"{k.start + order - 1} on. If it is only nearly singular, use shift_diagonal"
            )
        a11 = panel.view(rows=top)
        np.copyto(
            a11.local, l11_star_star.local[as_slices(a11.indices)], where=in_triangle(a11, "lower")
        )

        l21_vc_star = s_vc_star.view(rows=rest)
        lapack.trsm(l11_star_star.local.conj().T, l21_vc_star.local, lower=False, side="right")
        copy(l21_vc_star, panel.view(rows=rest))


def _as_terms(panel: DistMatrix) -> DistMatrix:
    """Return the panel as a sum of [MC,STAR] over MR, in which each rank has its own columns."""
    terms, own = panel.like((panel.dist[0], STAR)), panel.indices[1]
    terms.local[...], terms.partial = 0, panel.dist[1]
    terms.local[:, own.start :: own.step] = panel.local
    return terms
