"""Elemental's dense linear algebra: factorizations, solvers and spectra of distributed matrices.

Functions with Elemental's names work in place, and take its arguments in its order. Those with
NumPy's names return new arrays. Reading order:

1. `arguments`, `panels`, `structure`: checks, the moves of a blocked algorithm, and diagonals.
2. `triangular`, `updates`: the BLAS's level 3.
3. `factor`: Cholesky, LU and QR.
4. `spectral`: eigenvalues and singular values.
5. `solvers`, `properties`, `numpy_api`: what is built on those, and how `numpy.linalg` reaches it.
"""

from numpy.linalg import LinAlgError

from distmat.linalg import numpy_api as _numpy_api
from distmat.linalg.factor.cholesky import cholesky
from distmat.linalg.factor.lu import lu, permute_rows
from distmat.linalg.factor.qr import apply_q, qr
from distmat.linalg.factor.tsqr import tsqr
from distmat.linalg.properties import cond, det, norm, slogdet
from distmat.linalg.solvers import hpd_solve, inv, linear_solve, lstsq, solve
from distmat.linalg.spectral.decompositions import eigh, hermitian_eig, svd
from distmat.linalg.spectral.truncated import truncated_svd
from distmat.linalg.structure import (
    diag,
    eye,
    index_dependent_fill,
    shift_diagonal,
    trace,
    tril,
    triu,
)
from distmat.linalg.triangular import trmm, trsm
from distmat.linalg.updates import herk, syrk, trrk

__all__ = [
    "LinAlgError",
    "apply_q",
    "cholesky",
    "cond",
    "det",
    "diag",
    "eigh",
    "eye",
    "herk",
    "hermitian_eig",
    "hpd_solve",
    "index_dependent_fill",
    "inv",
    "linear_solve",
    "lstsq",
    "lu",
    "norm",
    "permute_rows",
    "qr",
    "shift_diagonal",
    "slogdet",
    "solve",
    "svd",
    "syrk",
    "trace",
    "tril",
    "triu",
    "trmm",
    "trrk",
    "trsm",
    "truncated_svd",
    "tsqr",
]

_numpy_api.register_all()
