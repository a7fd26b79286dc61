"""The functions of `numpy.linalg` on distributed matrices. They leave their arguments unchanged."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from distmat.linalg import arguments, properties, solvers, structure
from distmat.linalg.arguments import operands, returned, working_copy
from distmat.linalg.factor import qr
from distmat.linalg.factor.cholesky import cholesky
from distmat.linalg.factor.tsqr import is_tall, thin_qr
from distmat.linalg.panels import oriented, product
from distmat.linalg.spectral.decompositions import (
    eigh,
    finite_matrix,
    hermitian_eig,
    svd,
    triangle_named,
)
from distmat.matrix.matrix import DistMatrix
from distmat.matrix.numpy_api import functions
from distmat.matrix.numpy_api.operands import as_matrix

_PINV_CUTOFF = 1e-15  # NumPy's, in any precision


class QRResult(NamedTuple):
    Q: DistMatrix
    R: DistMatrix


def _cholesky(a: Any, /, *, upper: bool = False) -> Any:
    own = working_copy(operands("cholesky", a)[0])
    cholesky(uplo := "upper" if upper else "lower", own)
    np.copyto(own.local, 0, where=~structure.in_triangle(own, uplo))
    return returned(own, a)


def _qr(a: Any, mode: str = "reduced") -> Any:
    (own,) = operands("qr", a)
    arguments.check_options("qr", own, mode=mode)
    arguments.require_finite("qr", own := arguments.readable(own))
    if mode == "reduced" or (mode == "r" and is_tall(own)):
        q, r = thin_qr(own)
    else:
        scalars = qr.factor(own := working_copy(own))
        if mode == "raw":
            return returned(own.T, a), scalars
        if mode == "r":
            return returned(structure.triu(own.view(rows=slice(len(scalars)))), a)
        q, r = qr.explicit_q(own, scalars, own.height), structure.triu(own)
    return returned(r, a) if mode == "r" else QRResult(returned(q, a), returned(r, a))


def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = functions.chosen_axes(x, axis)
    if len(axes) < 2 or ord in (None, "fro", "max", 1, np.inf):
        return functions.norm(x, ord, axis, keepdims)
    value = properties.norm(x.T if axes == (1, 0) else x, ord)
    return as_matrix(np.reshape(value, (1, 1)), 0, x) if keepdims else value


@arguments.quietly
def _matrix_rank(A: Any, tol: Any = None, hermitian: bool = False, *, rtol: Any = None) -> Any:
    a, exponent = _prepared("matrix_rank", A, hermitian, tol=tol, rtol=rtol)
    s = svd(a, compute_uv=False)
    if tol is not None:
        return np.count_nonzero(np.ldexp(s, exponent) > tol)
    rtol = max(a.shape) * np.finfo(s.dtype).eps if rtol is None else rtol
    return np.count_nonzero(s > rtol * s.max(initial=0))


@arguments.quietly
def _pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = _PINV_CUTOFF) -> Any:
    given = None if rtol is _PINV_CUTOFF else rtol
    own, exponent = _prepared("pinv", a, hermitian, rcond=rcond, rtol=given)
    u, s, vh = svd(own, full_matrices=False)
    rtol = max(own.shape) * np.finfo(s.dtype).eps if rtol is None else rtol
    rank = np.count_nonzero(s > (rtol if rcond is None else rcond) * s.max(initial=0))
    arguments.scale(x := product(u[:, :rank] / s[:rank], vh[:rank]), -exponent)
    return returned(oriented(x, "adjoint"), a)


def _prepared(operation: str, a: Any, hermitian: bool, **cutoffs: Any) -> tuple[DistMatrix, int]:
    """Check that at most one cutoff for singular values is given, and bring A within range."""
    (own,) = operands(operation, a)
    arguments.check_options(operation, own, hermitian=hermitian, **cutoffs)
    if all(x is not None for x in cutoffs.values()):
        raise ValueError(f"pass {' or '.join(cutoffs)} to {operation}, and not both")
    return arguments.within_range(finite_matrix(operation, own, hermitian))


def _diagonal(a: Any, offset: int = 0) -> Any:
    arguments.require_matrix("diagonal", a)
    return structure.diag(a, offset)


def register_all() -> None:
    functions.register(
        {
            np.linalg.cholesky: _cholesky,
            np.linalg.qr: _qr,
            np.linalg.solve: solvers.solve,
            np.linalg.lstsq: solvers.lstsq,
            np.linalg.inv: solvers.inv,
            np.linalg.pinv: _pinv,
            np.linalg.det: properties.det,
            np.linalg.slogdet: properties.slogdet,
            np.linalg.eigh: eigh,
            np.linalg.eigvalsh: lambda a, UPLO="L": hermitian_eig(
                triangle_named(UPLO, a), a, False
            ),
            np.linalg.svd: svd,
            np.linalg.svdvals: lambda x, /: svd(x, compute_uv=False),
            np.linalg.matrix_rank: _matrix_rank,
            np.linalg.norm: _norm,
            np.linalg.matrix_norm: lambda x, /, *, keepdims=False, ord="fro": _norm(
                x, ord, (0, 1), keepdims
            ),
            np.linalg.cond: properties.cond,
            np.diag: lambda v, k=0: structure.diag(v, k),
            np.diagonal: _diagonal,
            np.linalg.diagonal: _diagonal,
            np.linalg.trace: structure.trace,
            np.trace: structure.trace,
            np.tril: structure.tril,
            np.triu: structure.triu,
        }
    )
