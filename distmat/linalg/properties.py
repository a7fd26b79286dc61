"""Numbers that describe a whole matrix, and that take a factorization. All ranks get the same."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.linalg import LinAlgError

from distmat.linalg import arguments
from distmat.linalg.factor import lu
from distmat.linalg.solvers import inv
from distmat.linalg.spectral.decompositions import singular_values, svd
from distmat.linalg.structure import diagonal
from distmat.matrix import reductions
from distmat.matrix.matrix import DistMatrix
from distmat.matrix.numpy_api.operands import is_distributed
from dnnlib import lapack


class SlogdetResult(NamedTuple):
    sign: Any
    logabsdet: Any


def slogdet(a: DistMatrix) -> SlogdetResult:
    """Return the determinant's sign and the logarithm of its size (`El::SafeDeterminant`)."""
    sign, logarithm = _determinant("slogdet", a)
    return SlogdetResult(sign, sign.real.dtype.type(logarithm))


def det(a: DistMatrix) -> Any:
    """Return the determinant (`El::Determinant`). That of a large matrix soon overflows."""
    sign, logarithm = _determinant("det", a)
    return sign * sign.real.dtype.type(np.exp(logarithm))


def _determinant(operation: str, a: DistMatrix) -> tuple[Any, float]:
    (a,) = arguments.operands(operation, a)
    arguments.require_square(operation, a)
    arguments.require_finite(operation, a := arguments.working_copy(a))
    swaps = lapack.swaps_of(lu.factor(a))
    if not (pivots := diagonal(a).astype(np.result_type(a.dtype, float))).all():
        return a.dtype.type(0), -math.inf
    sign = (-1) ** np.count_nonzero(swaps != np.arange(a.height)) * np.sign(pivots).prod()
    return a.dtype.type(sign), np.log(abs(pivots)).sum()


def norm(a: DistMatrix, ord: float | str | None = None) -> Any:
    """Return any norm of a matrix that `numpy.linalg.norm` has, or with "max" its largest entry.

    The orders 2, −2 and "nuc" are the largest singular value, the smallest, and their sum.
    """
    if not is_distributed(a) or a.ndim != 2 or ord in (None, "fro", "max", 1, math.inf):
        return reductions.norm(a, ord)
    arguments.check_options("norm", a, ord=ord)
    if ord in (-1, -math.inf):
        return reductions.norm(a, 1, axis=int(ord != -1)).min()
    if ord not in (2, -2, "nuc"):
        raise ValueError(
            f"a matrix has no norm of order {ord!r}; use 'fro', 'nuc', 'max', ±1, ±2 or ±inf"
        )
    s = svd(a, compute_uv=False)
    return s.sum() if ord == "nuc" else s.max(initial=0) if ord == 2 else s.min()


@arguments.quietly
def cond(x: DistMatrix, p: float | str | None = None) -> Any:
    """Return the condition number ‖A‖·‖A⁻¹‖, by default in the 2-norm (`El::Condition`)."""
    (a,) = arguments.operands("cond", x)
    arguments.check_options("cond", a, p=p)
    if a.is_empty:
        raise LinAlgError("an empty matrix has no condition number")
    arguments.require_finite("cond", a := arguments.readable(a))
    a, _ = arguments.within_range(a)
    if p in (None, 2, -2):
        s = singular_values(a)
        above, below = (s[-1], s[0]) if p == -2 else (s[0], s[-1])
        return above / below if below else s.dtype.type(math.inf)
    arguments.require_square("cond", a)
    size = norm(a, p)
    try:
        return size * norm(inv(a), p)
    except LinAlgError:
        return size.dtype.type(math.inf)
