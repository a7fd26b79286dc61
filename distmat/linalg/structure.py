"""Diagonals and triangles, and matrices whose entries follow from their indices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from distmat.comm.grid import Grid
from distmat.comm.verdict import failing_together
from distmat.elemental import matrix_of, require_summed, require_writable, takes_vectors
from distmat.layout.distribution import MC, MR, Pair
from distmat.linalg.arguments import check_options, readable, require_matrix
from distmat.matrix.level1 import exact_scalar
from distmat.matrix.matrix import DistMatrix
from distmat.matrix.numpy_api.operands import as_matrix, is_distributed
from distmat.transfer.redistribution import require_one_grid
from dnnlib.core.backend import Backend
from dnnlib.core.memory import assign, to_host
from dnnlib.core.placeholder import Array


@takes_vectors
def index_dependent_fill(a: DistMatrix, function: Callable[[Array, Array], Any]) -> None:
    """Set a[i, j] = function(i, j) (`El::IndexDependentFill`).

    Each rank calls it once, with its global rows as a column of integers and its global columns as
    a row. It may be any NumPy code that broadcasts, such as `lambda i, j: x[i] * y[j]`.
    """
    require_one_grid("index_dependent_fill", a)
    require_writable(a, "fill")
    require_summed(a, "fill")
    with failing_together(a.grid.comm):
        values = np.empty(a.local_shape, a.dtype, "F")
        if values.size:
            np.copyto(values, function(a.global_rows, a.global_cols))
    assign(a.local, values)


def eye(
    n: int,
    grid: Grid,
    dist: Pair = (MC, MR),
    dtype: DTypeLike = np.float64,
    *,
    width: int | None = None,
    backend: str | Backend | None = None,
) -> DistMatrix:
    """Return the identity of order n, or its n rows of another `width` (`El::Identity`)."""
    a = DistMatrix(grid, dist, dtype, shape=(n, n if width is None else width), backend=backend)
    check_options("eye", a, shape=a.shape)
    assign(a.local, np.equal(a.global_rows, a.global_cols, order="F"))
    return a


def on_diagonal(a: DistMatrix, offset: int = 0) -> tuple[Array, Array]:
    """Return the local rows and columns of this rank's entries (i, i + offset)."""
    rows, cols = a.global_rows.ravel() + offset, a.global_cols.ravel()
    return np.intersect1d(rows, cols, assume_unique=True, return_indices=True)[1:]


def diagonal(a: DistMatrix, offset: int = 0) -> Array:
    """Return a diagonal as a NumPy vector on every rank (`El::GetDiagonal`)."""
    a, first = readable(a), max(-offset, 0)
    values = np.zeros(max(min(a.height, a.width - offset) - first, 0), a.dtype)
    if a.redundant_comm.rank == 0:
        rows, cols = on_diagonal(a, offset)
        values[a.global_rows[rows, 0] - first] = a.local[rows, cols]
    a.grid.comm.allreduce(values)
    return values


def diag(v: Any, k: int = 0, *, grid: Grid | None = None) -> Any:
    """Return a matrix's k-th diagonal as a vector, or the matrix that has a vector there.

    A NumPy vector, such as of eigenvalues, needs the `grid` to put the matrix on.
    """
    if grid is not None and not is_distributed(v) and np.ndim(v) == 1:
        v = DistMatrix.from_numpy(np.asanyarray(v)[:, None], grid)[:, 0]
    if not is_distributed(v):
        raise TypeError("diag needs a distributed matrix or vector, or a NumPy vector and a grid=")
    check_options("diag", model := matrix_of(v), k=k)
    if v.ndim == 2:
        return as_matrix(diagonal(v, k), 0, model)._as_vector(0)
    values, a = v.to_numpy(), model.like((MC, MR), (len(v) + abs(k),) * 2)
    local, (rows, cols) = np.zeros(a.local_shape, a.dtype, "F"), on_diagonal(a, k)
    local[rows, cols] = values[a.global_rows[rows, 0] - max(-k, 0)]
    assign(a.local, local)
    return a


def trace(a: DistMatrix, offset: int = 0) -> Any:
    """Return the sum of a diagonal, on every rank (`El::Trace`)."""
    require_matrix("trace", a)
    check_options("trace", a, offset=offset)
    return diagonal(a, offset).sum()


def shift_diagonal(a: DistMatrix, alpha: complex, offset: int = 0) -> None:
    """Add alpha to each entry (i, i + offset), in place (`El::ShiftDiagonal`)."""
    require_matrix("shift_diagonal", a)
    check_options("shift_diagonal", a, alpha=alpha, offset=offset)
    require_writable(a, "shift")
    require_summed(a, "shift")
    local = to_host(a.local)
    local[on_diagonal(a, offset)] += a.dtype.type(exact_scalar(alpha, a))
    if a.backend.device != "cpu":
        assign(a.local, local)


def in_triangle(a: DistMatrix, uplo: str, offset: int = 0) -> Array:
    """Mark the local entries that lie on a diagonal, or on one side of it."""
    compare = np.less_equal if uplo == "lower" else np.greater_equal
    return compare(a.global_cols, a.global_rows + offset, order="F")


def tril(m: DistMatrix, k: int = 0) -> DistMatrix:
    """Return a copy with zeros above the k-th diagonal (`El::MakeTrapezoidal`)."""
    return _trapezoid("tril", m, "lower", k)


def triu(m: DistMatrix, k: int = 0) -> DistMatrix:
    """Return a copy with zeros below the k-th diagonal."""
    return _trapezoid("triu", m, "upper", k)


def _trapezoid(operation: str, a: DistMatrix, uplo: str, offset: int) -> DistMatrix:
    require_matrix(operation, a)
    check_options(operation, a, k=offset)
    result = a.copy()
    kept = in_triangle(result, uplo, offset)
    assign(result.local, np.where(kept, to_host(result.local), a.dtype.type(0)))
    return result


def make_hermitian(uplo: str, a: DistMatrix) -> None:
    """Overwrite one triangle with the adjoint of the other, `uplo` (`El::MakeHermitian`)."""
    mirror = a.T.redistribute(a.dist, (a.col_align, a.row_align))
    np.copyto(a.local, mirror.local.conj(), where=~in_triangle(a, uplo))
    a.local[on_diagonal(a)] = a.local[on_diagonal(a)].real
