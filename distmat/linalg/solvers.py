"""Linear systems, inverses and least squares."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from distmat.elemental import takes_vectors
from distmat.linalg import arguments
from distmat.linalg.arguments import operands, returned, working_copy
from distmat.linalg.factor import lu
from distmat.linalg.factor.cholesky import cholesky
from distmat.linalg.panels import oriented, product
from distmat.linalg.spectral.decompositions import decomposed
from distmat.linalg.structure import eye
from distmat.linalg.triangular import solve_left
from distmat.matrix.matrix import DistMatrix
from distmat.matrix.reductions import norm
from dnnlib.core.placeholder import Array


def solve(a: Any, b: Any) -> Any:
    """Return the X of A·X = B, as `numpy.linalg.solve` does. B may be a vector.

    >>> from distmat import Grid
    >>> solve(DistMatrix.from_numpy([[0, 2], [4, 0]], Grid()), [2, 8]).to_numpy().tolist()
    [2.0, 1.0]
    """
    matrix, right = operands("solve", a, b)
    linear_solve(matrix, x := working_copy(right))
    return returned(x, right, np.ndim(b))


@takes_vectors
def linear_solve(a: DistMatrix, b: DistMatrix) -> None:
    """Overwrite B with A⁻¹·B, by `lu` of a copy of A (`El::LinearSolve`)."""
    _check("solve", a, b)
    with arguments.overwriting(b) as b:
        arguments.require_finite("solve", a := working_copy(a), b)
        lu.solve_after(a, lu.factor(a), b)


@takes_vectors
def hpd_solve(uplo: str, orientation: str, a: DistMatrix, b: DistMatrix) -> None:
    """Overwrite B with op(A)⁻¹·B, for a Hermitian positive definite A (`El::HPDSolve`).

    It takes `cholesky` of a copy of A's `uplo` triangle, which is half the work of `lu`.
    """
    _check("hpd_solve", a, b)
    arguments.check_options("hpd_solve", a, uplo=uplo, orientation=orientation)
    with arguments.overwriting(b) as b:
        arguments.require_finite("hpd_solve", b)
        if orientation == "transpose":
            a, uplo = a.T, "upper" if uplo == "lower" else "lower"
        cholesky(uplo, a := working_copy(a))
        factors = a, oriented(a, "adjoint")
        lower, upper = factors if uplo == "lower" else factors[::-1]
        solve_left(lower, b, lower=True)
        solve_left(upper, b, lower=False)


def inv(a: DistMatrix) -> DistMatrix:
    """Return A⁻¹ (`El::Inverse`). To apply it to something, `solve` is faster and more accurate."""
    (a,) = operands("inv", a)
    arguments.require_square("inv", a)
    linear_solve(a, x := eye(a.height, a.grid, dtype=a.dtype, backend=a.backend))
    return x


@arguments.quietly
def lstsq(a: Any, b: Any, rcond: float | None = None) -> tuple[Any, Array, int, Array]:
    """Return the shortest X that minimizes ‖A·X − B‖, as `numpy.linalg.lstsq` does.

    With it come the squared residuals, the rank and the singular values. It is V·Σ⁺·Uᴴ·B, where a
    singular value up to `rcond` times the largest counts as 0 (`El::LeastSquares`, for any rank).
    """
    matrix, right = operands("lstsq", a, b)
    arguments.check_options("lstsq", matrix, rcond=rcond)
    if matrix.height != right.height:
        raise LinAlgError(f"lstsq got {matrix.height} rows in A, but {right.height} in B")
    a, rows = arguments.readable(matrix), arguments.readable(right)
    arguments.require_finite("lstsq", a, rows)
    (a, of_a), (rows, of_b) = arguments.within_range(a), arguments.within_range(rows)
    u, s, vh = decomposed(a)
    eps = np.finfo(a.dtype).eps
    rcond = eps * max(a.shape) if rcond is None else eps if rcond < 0 else rcond
    rank = int((s > rcond * s.max(initial=0)).sum())
    c: Any = product(oriented(u[:, :rank], "adjoint"), rows)
    residuals = s[:0].copy()
    if rank == a.width < a.height:
        residuals = np.ldexp(norm(product(u, c) - rows, axis=0)[0].to_numpy(), of_b) ** 2
    x = product(oriented(vh[:rank], "adjoint"), c / s[:rank, None])
    arguments.scale(x, of_b - of_a)
    return returned(x, right, np.ndim(b)), residuals, rank, np.ldexp(s, of_a)


def _check(operation: str, a: DistMatrix, b: DistMatrix) -> None:
    arguments.check_matrices(operation, a, b)
    arguments.require_square(operation, a)
    arguments.require_conforming(operation, a, b)
