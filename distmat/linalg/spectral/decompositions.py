"""The Hermitian eigendecomposition and the singular value decomposition.

Both reflect the matrix to two diagonals, solve that real problem, and reflect its vectors back.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from distmat.linalg import arguments
from distmat.linalg.factor import qr
from distmat.linalg.factor.tsqr import is_tall, thin_qr
from distmat.linalg.panels import product
from distmat.linalg.spectral import tridiagonal
from distmat.linalg.spectral.condense import bidiagonalize, tridiagonalize
from distmat.linalg.structure import diagonal, eye, make_hermitian, triu
from distmat.matrix.matrix import DistMatrix
from distmat.transfer.redistribution import copy
from dnnlib.core.placeholder import Array


class EighResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: DistMatrix


class SVDResult(NamedTuple):
    U: DistMatrix
    S: Array
    Vh: DistMatrix


@arguments.quietly
def hermitian_eig(uplo: str, a: DistMatrix, vectors: bool = True) -> Any:
    """Return the rising eigenvalues w and the Q of A = Q·diag(w)·Qᴴ (`El::HermitianEig`).

    Only the `uplo` triangle is read, and A is left as it is. w is a NumPy vector on every rank,
    and without `vectors` the only result.
    """
    (own,) = arguments.operands("eigh", a)
    arguments.check_options("eigh", own, uplo=uplo, vectors=vectors)
    arguments.require_square("eigh", own)
    make_hermitian(uplo, own := arguments.working_copy(own))
    arguments.require_finite("eigh", own)
    exponent, w, q = arguments.normalize(own), np.empty(0), own
    if own.height:
        d, e, reflectors = tridiagonalize(own)
        if vectors:
            w, q = tridiagonal.eigenvectors(d, e, own)
            reflectors.apply(q := q.astype(own.dtype, copy=False))
        else:
            w = tridiagonal.eigenvalues(d, e, own)
    w = _rescaled(w, exponent, own)
    return EighResult(w, arguments.returned(q, a)) if vectors else w


def eigh(a: DistMatrix, UPLO: str = "L") -> EighResult:
    """Do `hermitian_eig` with the arguments of `numpy.linalg.eigh`.

    >>> from distmat import Grid
    >>> eigh(DistMatrix.from_numpy([[2, 1], [1, 2]], Grid())).eigenvalues.round(12).tolist()
    [1.0, 3.0]
    """
    result: EighResult = hermitian_eig(triangle_named(UPLO, a), a)
    return result


def triangle_named(letter: str, a: DistMatrix) -> str:
    arguments.check_options("eigh", *arguments.operands("eigh", a), UPLO=str(letter).upper())
    return "lower" if letter.upper() == "L" else "upper"


def svd(
    a: DistMatrix, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    """Return U, the falling singular values s, and Vᴴ, with A = U·diag(s)·Vᴴ (`El::SVD`).

    The arguments are NumPy's, so pass `full_matrices=False` unless you need a square U. s is a
    NumPy vector on every rank. An oblong matrix is first made square, by a QR factorization.
    """
    (own,) = arguments.operands("svd", a)
    options = {"full_matrices": full_matrices, "compute_uv": compute_uv, "hermitian": hermitian}
    arguments.check_options("svd", own, **options)
    own = finite_matrix("svd", own, hermitian)
    if not compute_uv:
        return singular_values(own)
    u, s, vh = decomposed(own, full_matrices)
    return SVDResult(arguments.returned(u, a), s, arguments.returned(vh, a))


def finite_matrix(operation: str, a: DistMatrix, hermitian: bool) -> DistMatrix:
    """Return A, readable and checked, or the Hermitian matrix that has its lower triangle."""
    if hermitian:
        arguments.require_square(operation, a)
        make_hermitian("lower", a := arguments.working_copy(a))
    arguments.require_finite(operation, a := arguments.readable(a))
    return a


@arguments.quietly
def singular_values(a: DistMatrix) -> Array:
    a, outer = arguments.within_range(a.T if a.height < a.width else a)
    if is_tall(a):
        _, square = thin_qr(a)
    elif (square := arguments.working_copy(a)).height > a.width:
        qr.factor(square)
        square = triu(square.view(rows=slice(a.width)))
    exponent, s = outer + arguments.normalize(square), np.empty(0)
    if a.width:
        w = tridiagonal.eigenvalues(*_golub_kahan(*bidiagonalize(square)[:2]), square)
        s = np.sort(abs(w[a.width :]))[::-1]
    return _rescaled(s, exponent, a)


@arguments.quietly
def decomposed(a: DistMatrix, full: bool = False) -> SVDResult:
    """Do `svd` of a matrix that is finite and readable. The factors may be views."""
    if a.height < a.width:
        u, s, vh = decomposed(a.T, full)
        return SVDResult(vh.T, s, u.T)
    if a.height == a.width:
        return _of_square(arguments.working_copy(a))
    a, exponent = arguments.within_range(a)
    if is_tall(a) and not full:
        q, r = thin_qr(a)
        u, s, vh = _of_square(r, exponent)
        return SVDResult(product(q, u), s, vh)
    scalars, top = qr.factor(a := arguments.working_copy(a)), slice(a.width)
    corner, s, vh = _of_square(triu(a.view(rows=top)), exponent)
    u = eye(a.height, a.grid, dtype=a.dtype, width=None if full else a.width, backend=a.backend)
    copy(corner, u.view(top, top))
    qr.multiply(a, scalars, u)
    return SVDResult(u, s, vh)


def _of_square(a: DistMatrix, exponent: int = 0) -> SVDResult:
    """Decompose A·2^exponent through A = Q·B·Pᵀ and the Golub–Kahan matrix, and destroy A."""
    n, exponent = a.height, exponent + arguments.normalize(a)
    if not n:
        return SVDResult(a, _rescaled(np.empty(0), 0, a), a.copy())
    d, e, q, p = bidiagonalize(a)
    w, x = tridiagonal.eigenvectors(*_golub_kahan(d, e), a)
    order = n + np.argsort(-abs(w[n:]), kind="stable")
    v, u = (_orthonormal(x[first::2, order], a) for first in (0, 1))
    q.apply(u)
    p.apply(v)
    return SVDResult(u, _rescaled(abs(w[order]), exponent, a), arguments.working_copy(v.T))


def _golub_kahan(d: Array, e: Array) -> tuple[Array, Array]:
    """Return the diagonals of [0 Bᵀ; B 0], with its two halves interleaved.

    Its eigenvalues are ±σ, and an eigenvector takes turns between v and ±u. Unlike Bᵀ·B, it keeps
    the small singular values.
    """
    beside = np.empty(2 * len(d) - 1)
    beside[::2], beside[1::2] = d, e
    return np.zeros(2 * len(d)), beside


def _orthonormal(x: DistMatrix, like: DistMatrix) -> DistMatrix:
    """Mend the halves of eigenvectors, of which i and j are orthogonal only to ε/(σᵢ + σⱼ).

    With σ falling, a QR factorization changes column j by about ε/σⱼ, and so A by only ε.
    """
    q, r = thin_qr(x)
    q.local[...] *= np.where(diagonal(r) < 0, -1, 1)[q.global_cols]
    return q.astype(like.dtype, copy=False)


def _rescaled(values: Array, exponent: int, like: DistMatrix) -> Array:
    return np.ldexp(values, exponent).astype(np.finfo(like.dtype).dtype)
