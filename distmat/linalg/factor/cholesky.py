"""The Cholesky factorization A = L·Lᴴ of a Hermitian positive definite matrix (`El::Cholesky`).

Multiplying out the first block column shows what to do, and leaves the same problem for A₂₂::

    ⎡ A₁₁  ·  ⎤   ⎡ L₁₁  0  ⎤ ⎡ L₁₁ᴴ L₂₁ᴴ ⎤        L₁₁ = cholesky(A₁₁)
    ⎣ A₂₁ A₂₂ ⎦ = ⎣ L₂₁ L₂₂ ⎦ ⎣  0   L₂₂ᴴ ⎦        L₂₁ = A₂₁·L₁₁⁻ᴴ
                                                   L₂₂·L₂₂ᴴ = A₂₂ − L₂₁·L₂₁ᴴ

All ranks share the rows of each panel, so none waits for another to factor it.
"""

from __future__ import annotations

from numpy.linalg import LinAlgError

from distmat.layout.distribution import STAR
from distmat.linalg import arguments
from distmat.linalg.panels import blocks, conjugate, finer, moved, panel_width
from distmat.linalg.updates import update_lower
from distmat.matrix.matrix import DistMatrix
from distmat.transfer.redistribution import copy
from dnnlib import lapack


def cholesky(uplo: str, a: DistMatrix, block_size: int | None = None) -> None:
    """Overwrite the "lower" triangle of A with L, or the "upper" one with Lᴴ.

    The other triangle is neither read nor written. If A is not positive definite, all ranks raise
    `LinAlgError`, and the triangle is left partly factored.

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
        rest = slice(k.stop, None)
        a11, a21, a22 = a.view(k, k), a.view(rest, k), a.view(rest, rest)

        l11_star_star = moved(a11, (STAR, STAR))
        if arguments.anywhere(a, bool(order := lapack.potrf(l11_star_star.local))):
            raise LinAlgError(
                f"the matrix is not positive definite, or not finite, from row {k.start + order - 1} "
                "on. If it is only nearly singular, add a little with shift_diagonal"
            )
        copy(l11_star_star, a11)

        l21_vc_star = moved(a21, (finer(mc), STAR))
        lapack.trsm(l11_star_star.local.conj().T, l21_vc_star.local, lower=False, side="right")

        l21_mc_star = moved(l21_vc_star, (mc, STAR), a22)
        l21_mr_star = moved(l21_vc_star, (mr, STAR), a22)
        update_lower(-1, l21_mc_star, conjugate(l21_mr_star).T, a22)
        copy(l21_mc_star, a21)
