"""Assertions for tests of distributed code."""

from __future__ import annotations

from typing import Any

import numpy as np

from distmat.comm.verdict import failing_together
from distmat.layout.layout import as_slices
from distmat.matrix.matrix import DistMatrix, DistVector
from distmat.transfer.redistribution import read_proxy, require_one_grid
from dnnlib.core.memory import as_array

__all__ = ["assert_close"]


def assert_close(
    actual: Any,
    expected: Any,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = True,
) -> None:
    """Assert |actual − expected| ≤ atol + rtol·|expected|, with the same verdict on every rank.

    Either side is distributed, a whole array or a number. Each rank checks its own entries, so
    nothing is gathered and one wrong replica is found. Both tolerances default to 1e-5 if a side
    is in single precision, to 1e-10 in double, and to 0 for integers. With no DistMatrix among
    them, the check is local to the rank.
    """
    __tracebackhide__ = True
    if vectors := [x for x in (actual, expected) if isinstance(x, DistVector)]:
        actual, expected = (_beside(vectors[0], x) for x in (actual, expected))
    matrices = [x for x in (actual, expected) if isinstance(x, DistMatrix)]
    if not matrices:
        actual, expected = as_array(actual), as_array(expected)
        _check_shapes(actual, expected)
        rtol, atol = _tolerances(rtol, atol, actual, expected)
        if _differing(actual, expected, rtol, atol, equal_nan).any():
            np.testing.assert_allclose(actual, expected, rtol, atol, equal_nan)  # for its report
            raise AssertionError(f"{actual} is not {expected}")
        return
    require_one_grid("assert_close", *matrices)
    model = read_proxy(matrices[0], matrices[0].dist)  # which sums a partial matrix
    with failing_together(model.grid.comm):
        sides = [x if isinstance(x, DistMatrix) else as_array(x) for x in (actual, expected)]
        _check_shapes(*sides)
    rtol, atol = _tolerances(rtol, atol, *sides)
    found, wanted = (_shard(side, model) for side in sides)
    wrong = _differing(found, wanted, rtol, atol, equal_nan)
    complaint = None
    if wrong.any():
        i, j = np.argwhere(wrong)[0]
        complaint = (
            f"rank {model.grid.rank}: {wrong.sum()} of {wrong.size} entries differ, first "
            f"({model.global_row(i)}, {model.global_col(j)}): {found[i, j]}, not {wanted[i, j]}"
        )
    if complaints := list(filter(None, model.grid.comm.allgather_object(complaint))):
        heading = f"{model} is not close to what was expected (rtol={rtol:g}, atol={atol:g})"
        more = [f"and {len(complaints) - 8} more ranks"] if len(complaints) > 8 else []
        raise AssertionError("\n  ".join([heading, *complaints[:8], *more]))


def _beside(vector: DistVector, side: Any) -> Any:
    """A side with one axis as a column or a row, whichever `vector` lies as."""
    if np.ndim(side) != 1:
        return side
    side = side if isinstance(side, DistVector) else as_array(side)
    return side[None, :] if vector.axis else side[:, None]


def _differing(found: Any, wanted: Any, rtol: float, atol: float, equal_nan: bool) -> Any:
    if rtol == atol == 0 and not {"f", "c"} & {found.dtype.kind, wanted.dtype.kind}:
        return found != wanted  # isclose would round large integers
    return ~np.isclose(found, wanted, rtol, atol, equal_nan)


def _check_shapes(actual: Any, expected: Any) -> None:
    __tracebackhide__ = True
    if actual.shape != expected.shape and expected.shape != ():
        raise AssertionError(f"the shape is {actual.shape}, not {expected.shape}")


def _tolerances(rtol: float | None, atol: float | None, *sides: Any) -> tuple[float, float]:
    bits = [np.finfo(side.dtype).bits for side in sides if side.dtype.kind in "fc"]
    default = 0 if not bits else 1e-10 if min(bits) > 32 else 1e-5
    return default if rtol is None else rtol, default if atol is None else atol


def _shard(side: Any, model: DistMatrix) -> Any:
    if not isinstance(side, DistMatrix):
        return np.broadcast_to(side, model.shape)[as_slices(model.indices)]
    return read_proxy(side, model.dist, aligned_with=model).local
