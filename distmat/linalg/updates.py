"""Products that update one triangle of their result (`El::Trrk`, `El::Herk` and `El::Syrk`).

This is SUMMA with C in place, and half of its local work left out.
"""

from __future__ import annotations

import numpy as np

import dnnlib
from distmat.elemental import takes_vectors
from distmat.layout.distribution import STAR
from distmat.linalg import arguments
from distmat.linalg.panels import blocks, moved, oriented, panel_width
from distmat.linalg.structure import in_triangle, on_diagonal
from distmat.matrix.level1 import exact_scalar
from distmat.matrix.matrix import DistMatrix
from distmat.matrix.summa import gemm

_STAIR = 192  # local rows or columns, up to which a block on the diagonal is computed whole


@takes_vectors
def trrk(
    uplo: str,
    orientation_a: str,
    orientation_b: str,
    alpha: complex,
    a: DistMatrix,
    b: DistMatrix,
    beta: complex,
    c: DistMatrix,
) -> None:
    """Set the `uplo` triangle of C to that of alpha·op(A)·op(B) + beta·C, and leave the other."""
    arguments.check_matrices("trrk", a, b, c)
    orientations = {"orientation_a": orientation_a, "orientation_b": orientation_b}
    arguments.check_options("trrk", c, uplo=uplo, **orientations, alpha=alpha, beta=beta)
    alpha, beta = exact_scalar(alpha, c), exact_scalar(beta, c)
    with arguments.overwriting(c) as c:
        a = oriented(arguments.readable(a, apart_from=c), orientation_a)
        b = oriented(arguments.readable(b, apart_from=c), orientation_b)
        if a.shape != b.shape[::-1] or c.shape != (a.height,) * 2:
            raise ValueError(
                f"cannot multiply {a.height}×{a.width} by {b.height}×{b.width} into a triangle of "
                f"{c.height}×{c.width} (sizes after transposing); check the orientation"
            )
        if beta != 1:
            np.copyto(c.local, beta * c.local if beta else 0, where=in_triangle(c, uplo))
        if alpha and a.width >= c.grid.size * c.height:  # C is small, so it is C that travels
            gemm(alpha, a, b, 0, whole := c.like())
            np.add(c.local, whole.local, out=c.local, where=in_triangle(c, uplo))
        elif alpha:
            a, b, c = (a, b, c) if uplo == "lower" else (b.T, a.T, c.T)
            mc, mr = c.dist
            for k in blocks(a.width, panel_width(c)):
                a1_mc_star = moved(a.view(cols=k), (mc, STAR), c)
                _update_lower(alpha, a1_mc_star, moved(b.view(rows=k), (STAR, mr), c), c)


@takes_vectors
def herk(
    uplo: str, orientation: str, alpha: float, a: DistMatrix, beta: float, c: DistMatrix
) -> None:
    """Set a triangle of C to alpha·A·Aᴴ + beta·C, or with "adjoint" to alpha·Aᴴ·A + beta·C."""
    arguments.check_matrices("herk", a, c)
    arguments.check_options("herk", c, uplo=uplo, orientation=orientation, alpha=alpha, beta=beta)
    if c.dtype.kind == "c" and (orientation == "transpose" or np.iscomplex([alpha, beta]).any()):
        raise ValueError('herk takes real factors, and "normal" or "adjoint"; otherwise use syrk')
    both = ("normal", "adjoint") if orientation == "normal" else ("adjoint", "normal")
    with arguments.overwriting(c) as c:
        trrk(uplo, *both, alpha, a, a, beta, c)
        c.local[on_diagonal(c)] = c.local[on_diagonal(c)].real


@takes_vectors
def syrk(
    uplo: str, orientation: str, alpha: complex, a: DistMatrix, beta: complex, c: DistMatrix
) -> None:
    """Set a triangle of C to alpha·A·Aᵀ + beta·C, or with "transpose" to alpha·Aᵀ·A + beta·C."""
    arguments.check_matrices("syrk", a, c)
    arguments.check_options("syrk", c, uplo=uplo, orientation=orientation, alpha=alpha, beta=beta)
    if c.dtype.kind == "c" and orientation == "adjoint":
        raise ValueError('syrk takes "normal" or "transpose"; for the adjoint, use herk')
    both = ("normal", "transpose") if orientation == "normal" else ("transpose", "normal")
    trrk(uplo, *both, alpha, a, a, beta, c)


def _update_lower(alpha: complex, a: DistMatrix, b: DistMatrix, c: DistMatrix) -> None:
    """Add alpha·A[MC,STAR]·B[STAR,MR] to C's lower triangle, with no message (`El::LocalTrrk`).

    Locally the diagonal is a staircase. Halving it leaves a full block below, and two staircases.
    """
    rows, cols = c.global_rows.ravel(), c.global_cols.ravel()
    x, y, z = a.local, b.local, c.local

    def add(top: int, bottom: int, left: int, right: int) -> None:
        i, j = slice(top, bottom), slice(left, right)
        dnnlib.gemm(alpha, x[i], y[:, j], 1, z[i, j], c.backend)

    def staircase(top: int, bottom: int, left: int, right: int) -> None:
        if min(bottom - top, right - left) > 1 and max(bottom - top, right - left) > _STAIR:
            middle = (left + right) // 2
            step = int(np.searchsorted(rows, cols[middle]))
            add(step, bottom, left, middle)
            staircase(top, step, left, middle)
            staircase(step, bottom, middle, right)
        else:
            before = (block := z[top:bottom, left:right]).copy("K")
            add(top, bottom, left, right)
            np.copyto(
                block, before, where=np.less(rows[top:bottom, None], cols[left:right], order="F")
            )

    staircase(0, len(rows), 0, len(cols))
