"""Checking the arguments of linear algebra, and bringing matrices to where it works on them.

That is [MC,MR] in the host's memory. Every check gives the same verdict on all ranks.
"""

from __future__ import annotations

import contextlib
import math
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from distmat.arguments import require_agreed
from distmat.elemental import require_summed, require_writable
from distmat.layout.distribution import MC, MR, STAR, Pair
from distmat.matrix.matrix import DistMatrix
from distmat.matrix.numpy_api.operands import as_matrix, compared, is_distributed, shape_of
from distmat.transfer.redistribution import copy, require_one_grid
from dnnlib.core.backend import default_backend
from dnnlib.core.memory import overlap

_CHOICES = {
    "side": ("left", "right"),
    "uplo": ("lower", "upper"),
    "orientation": ("normal", "transpose", "adjoint"),
    "diag": ("non_unit", "unit"),
    "mode": ("reduced", "complete", "r", "raw"),
    "UPLO": ("L", "U"),
}

quietly = np.errstate(all="ignore")  # as a decorator. A warning would come on some ranks only


def check_options(operation: str, a: DistMatrix, **options: Any) -> None:
    """Require that the ranks pass the same options, and that each word is one of its choices."""
    require_agreed(a.grid, {f"the {name} of {operation}": x for name, x in options.items()})
    for name, value in options.items():
        choices = _CHOICES.get(name.removesuffix("_a").removesuffix("_b"))
        if choices and not (isinstance(value, str) and value in choices):
            listed = " or ".join(map(repr, choices))
            raise ValueError(f"the {name} of {operation} must be {listed}, not {value!r}")
        if name == "block_size" and value is not None and not is_count(value):
            raise ValueError(f"block_size must be a whole number of at least 1, not {value!r}")
        if name in ("k", "offset") and not isinstance(value, int | np.integer):
            raise TypeError(f"the {name} of {operation} must be a whole number, not {value!r}")
        is_cutoff = name in ("rcond", "tol", "rtol", "tolerance") and value is not None
        if is_cutoff and (not isinstance(value, numbers.Real) or math.isnan(value)):
            raise ValueError(f"the {name} of {operation} must be a real number, not {value!r}")


def is_count(value: Any) -> bool:
    return isinstance(value, int | np.integer) and int(value) >= 1


def check_matrices(operation: str, *matrices: DistMatrix) -> None:
    """Require one grid and one floating-point dtype, as work in place does."""
    require_one_grid(operation, *matrices)
    if len(dtypes := {x.dtype.name for x in matrices}) > 1 or matrices[0].dtype.kind not in "fc":
        raise TypeError(
            f"{operation} works in place, so it needs one real or complex floating-point dtype, "
            f"not {' and '.join(sorted(dtypes))}; use astype"
        )


def require_matrix(operation: str, a: Any) -> None:
    if is_distributed(a) and a.ndim == 1:
        raise ValueError(f"{operation} needs a matrix, not a vector; add an axis, as in x[:, None]")
    require_one_grid(operation, a)


def require_square(operation: str, a: DistMatrix) -> None:
    if a.height != a.width:
        remedy = "; lstsq takes any" if operation == "solve" else ""
        raise LinAlgError(f"{operation} needs a square matrix, not {a.height}×{a.width}{remedy}")


def require_conforming(operation: str, a: DistMatrix, b: DistMatrix, side: str = "left") -> None:
    if a.height != b.shape[side == "right"]:
        raise ValueError(
            f"{operation} got a {a.height}×{a.width} matrix, so the other needs {a.height} "
            f"{'rows' if side == 'left' else 'columns'}, but it is {b.height}×{b.width}"
        )


def require_finite(operation: str, *matrices: DistMatrix) -> None:
    if anywhere(matrices[0], not all(np.isfinite(x.local).all() for x in matrices)):
        raise LinAlgError(f"{operation} got a NaN or an infinity; replace it, as with np.where")


def anywhere(a: DistMatrix, is_so: bool) -> bool:
    """Whether something is so on any rank of the matrix's grid."""
    return not a.grid.comm.agree(int(is_so)) or is_so


def operands(operation: str, a: Any, *others: Any) -> list[DistMatrix]:
    """Take the arguments of a function of NumPy's as matrices, in the dtype that it computes in.

    One distributed array among them is enough. All but the first may be vectors.
    """
    if not any(map(is_distributed, (a, *others))):
        require_one_grid(operation, a)
    (a, *rest), model = compared(operation, (a, *others))
    if len(shape_of(a)) != 2 or not all(map(shape_of, rest)):
        shapes = " and ".join(str(shape_of(x)) for x in (a, *rest))
        needs = "a matrix, and then a matrix or a vector" if rest else "a matrix"
        raise LinAlgError(f"{operation} needs {needs}, but got the shape {shapes}")
    matrices = [as_matrix(x, 0, model) for x in (a, *rest)]
    require_one_grid(operation, *matrices)
    dtype = np.result_type(*(x.dtype if x.dtype.kind in "fc" else float for x in matrices))
    return [x.astype(dtype, copy=False) for x in matrices]


def working_copy(a: DistMatrix, dist: Pair = (MC, MR)) -> DistMatrix:
    """Return a copy on the host that an algorithm may overwrite."""
    backend = a.backend if a.backend.device == "cpu" else default_backend("cpu")
    copy(a, own := DistMatrix(a.grid, dist, a.dtype, backend=backend))
    return own


def readable(a: DistMatrix, apart_from: DistMatrix | None = None) -> DistMatrix:
    """Return `a` with its sum taken and on the host, and safe from writes to another matrix."""
    if a.partial is not STAR or a.backend.device != "cpu":
        return working_copy(a, a.dist)
    if apart_from is not None and overlap(a.local, apart_from.local):
        return a.with_local(a.local.copy("K"))
    return a


def normalize(a: DistMatrix) -> int:
    """Scale by a power of two, so that the largest entry is near 1, and return its exponent."""
    scale(a, -(exponent := _exponent(a)))
    return exponent


def within_range(a: DistMatrix) -> tuple[DistMatrix, int]:
    """Return A/2ᵉ and e, so that sums of entries keep their digits. For most A, e is 0."""
    if abs(exponent := _exponent(a)) < np.finfo(a.dtype).maxexp // 2:
        return a, 0
    scale(a := working_copy(a, a.dist), -exponent)
    return a, exponent


@quietly
def scale(a: DistMatrix, exponent: int) -> None:
    """Multiply by a power of two, which may itself be out of range."""
    for x in _parts(a):
        np.ldexp(x, exponent, out=x)


def _exponent(a: DistMatrix) -> int:
    largest = np.array([max(x.max(initial=0), -x.min(initial=0)) for x in _parts(a)])
    a.grid.comm.allreduce(largest, op="max")
    return math.frexp(largest.max())[1]


def _parts(a: DistMatrix) -> list[Any]:
    return [a.local.real, a.local.imag] if a.dtype.kind == "c" else [a.local]


@contextlib.contextmanager
def overwriting(a: DistMatrix) -> Iterator[DistMatrix]:
    """Yield `a` as [MC,MR], and then copy it back if need be (`El::DistMatrixReadWriteProxy`)."""
    require_writable(a, "overwrite")
    require_summed(a, "overwrite")
    is_in_place = a.dist == (MC, MR) and a.backend.device == "cpu" and not a._transposed
    own = a if is_in_place else working_copy(a)
    with np.errstate(all="ignore"):  # a warning would come on some ranks only
        yield own
    if own is not a:
        copy(own, a.view())


def returned(result: DistMatrix, like: DistMatrix, ndim: int = 2) -> Any:
    """Return a matrix that owns its entries, on the backend of an argument, or else a vector."""
    if result.viewing or result.backend is not like.backend:
        own = DistMatrix(result.grid, result.dist, result.dtype, backend=like.backend)
        copy(result, result := own)
    return result if ndim == 2 else result._as_vector(0)
