"""Sums, extrema, inner products and norms. Each is collective, and takes an all-reduce.

A result for the whole matrix is the same NumPy scalar on every rank. One along an axis is a
single row or column, spread like the axis that remains. Sums are taken in double precision, so
that in float32 they hardly depend on the grid.
"""

from __future__ import annotations

import math
from typing import Any, cast

import numpy as np

from distmat.elemental import ElementalMatrix, ElementalVector, matrix_of, takes_vectors
from distmat.matrix.level1 import require_alike
from distmat.matrix.maps import entrywise_map, reduce
from distmat.transfer.redistribution import require_one_grid
from dnnlib import fn
from dnnlib.core.memory import to_host
from dnnlib.kernels.maps import Reduction

_SAFE_NORMS = 1e-140, 1e140  # between these, no square that matters overflows or underflows


def total(a: ElementalMatrix, axis: int | None = None) -> Any:
    sums = reduce(lambda x: x, a, axis=_axis(axis), dtype=_wide(a))
    return _finish(lambda s: s, sums, axis, _dtype_of_sum(a))


def mean(a: ElementalMatrix, axis: int | None = None) -> Any:
    sums = reduce(lambda x: x, a, axis=_axis(axis), dtype=np.result_type(a.dtype, np.float64))
    count = math.prod(a.shape) if axis is None else a.shape[axis]
    return _finish(lambda s: s / count, sums, axis, np.result_type(a.dtype, 1.0))


def extremum(a: ElementalMatrix, op: Reduction, axis: int | None = None) -> Any:
    """The max or min. NaN wins, as in NumPy."""
    if a.dtype.kind == "c":
        raise TypeError(f"complex numbers have no {op}; take abs() first")
    if a.is_empty if (axis := _axis(axis)) is None else a.shape[axis] == 0:
        raise ValueError(f"cannot take the {op} of no entries: the matrix is {a.height}×{a.width}")
    return _finish(lambda m: m, reduce(lambda x: x, a, axis=axis, op=op), axis, a.dtype)


def truth(a: ElementalMatrix, op: Reduction, axis: int | None = None) -> Any:
    """Whether any entry (max) or all of them (min) are nonzero."""
    found = reduce(lambda x: x != 0, a, axis=_axis(axis), op=op, dtype=bool)
    return _finish(lambda m: m, found, axis, found.dtype)


@takes_vectors
def dot(a: ElementalMatrix, b: ElementalMatrix, conjugate: bool = True) -> Any:
    """Return Σ conj(aᵢⱼ)·bᵢⱼ (`El::Dot`, or `El::Dotu` without `conjugate`). B moves to suit A."""
    require_alike("dot", a, b)
    first = fn.conj if conjugate else lambda x: x
    products = reduce(lambda x, y: first(x) * y, a, b, axis=None, dtype=_wide(a))
    return _finish(lambda s: s, products, None, _dtype_of_sum(a))


def nrm2(a: ElementalMatrix) -> Any:
    """Return √(Σ |aᵢⱼ|²) (`El::Nrm2`, and `El::FrobeniusNorm`)."""
    return norm(a)


def norm(a: ElementalMatrix, ord: float | str | None = None, axis: int | None = None) -> Any:
    """Compute any norm of `numpy.linalg.norm` that needs no factorization (`El::Norm`).

    | ord           | whole matrix           | a vector, or each column or row      |
    |---------------|------------------------|--------------------------------------|
    | None or "fro" | √(Σ abs(a)²)           | √(Σ abs(a)²), also for ord 2         |
    | 1             | the largest column sum | Σ abs(a)                             |
    | inf           | the largest row sum    | max abs(a)                           |
    | "max"         | max abs(a)             | max abs(a)                           |
    """
    if isinstance(vector := cast(Any, a), ElementalVector) and axis is None:
        return norm(vector.matrix, ord, vector.axis)[0, 0]
    require_one_grid("norm", a := matrix_of(a))
    axis, dtype = _axis(axis), np.finfo(np.result_type(a.dtype, 1.0)).dtype
    if ord in (None, "fro") or (ord == 2 and (axis is not None or 1 in a.shape)):
        norms = _two_norms(a, axis)
    elif ord == "max" or (ord == math.inf and axis is not None):
        norms = _largest(a, axis)
    elif ord == 1 and axis is not None:
        norms = reduce(_magnitude, a, axis=axis, dtype=np.float64)
    elif ord in (1, math.inf):
        norms = _largest(reduce(_magnitude, a, axis=int(ord != 1), dtype=np.float64), None)
    else:
        remedy = "use linalg.norm" if axis is None else "gather it with to_numpy()"
        raise ValueError(
            f"norm has no ord={ord!r} here; choose from 'fro', 1, inf and 'max', or {remedy}"
        )
    return _finish(lambda n: n, norms, axis, dtype)


def _two_norms(a: ElementalMatrix, axis: int | None) -> ElementalMatrix:
    """Compute 2-norms.

    Where squares may leave float64's range, the largest entry is factored out.
    """
    if axis is None or a.dtype not in (np.float64, np.complex128):
        norms = reduce(lambda x: _magnitude(x) ** 2, a, axis=axis, dtype=np.float64)
        entrywise_map(fn.sqrt, norms, out=norms)
        if axis is not None or _SAFE_NORMS[0] < to_host(norms.local)[0, 0] < _SAFE_NORMS[1]:
            return norms
    unit = _largest(a, axis)
    entrywise_map(lambda m: fn.where((m > 0) & (m < fn.inf), m, 1.0), unit, out=unit)
    norms = reduce(lambda x, m: (_magnitude(x) / m) ** 2, a, unit, axis=axis, dtype=np.float64)
    entrywise_map(lambda s, m: m * fn.sqrt(s), norms, unit, out=norms)
    return norms


def _largest(a: ElementalMatrix, axis: int | None) -> ElementalMatrix:
    largest = reduce(_magnitude, a, axis=axis, op="max", dtype=np.float64)
    entrywise_map(lambda m: fn.maximum(m, 0.0), largest, out=largest)  # of no entries
    return largest


def _magnitude(x: Any) -> Any:
    """Return |x| as a float, since the square of an integer may overflow."""
    return abs(fn.to_float(x))


def _dtype_of_sum(a: ElementalMatrix) -> Any:
    return np.zeros(0, a.dtype).sum().dtype


def _wide(a: ElementalMatrix) -> Any:
    return {"f": np.float64, "c": np.complex128, "u": np.uint64}.get(a.dtype.kind, np.int64)


def _axis(axis: Any) -> int | None:
    if axis is None:
        return None
    if not isinstance(axis, int | np.integer) or not -2 <= axis < 2:
        raise ValueError(
            f"axis must be 0 (down the columns), 1 (along the rows) or None, not {axis!r}"
        )
    return int(axis) % 2


def _finish(function: Any, reduced: ElementalMatrix, axis: int | None, dtype: Any) -> Any:
    result = reduced.like(dtype=dtype)
    entrywise_map(function, reduced, out=result)
    return to_host(result.local)[0, 0] if axis is None else result
