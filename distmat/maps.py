"""Entry-wise functions of distributed matrices, and their reductions along an axis."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

from numpy.typing import DTypeLike

import dnnlib
from distmat.distribution import CIRC, MD, STAR, VC, Pair
from distmat.elemental import ElementalMatrix
from distmat.redistribution import Matrix, read_proxy, require_one_grid
from dnnlib.expression import Function, trace
from dnnlib.maps import Reduction, neutral_element, reduction_dtype
from dnnlib.memory import overlap, same_view
from dnnlib.placeholder import Array

_TERMS_PER_PASS = 6  # more streams than this defeat the prefetcher, and each count is a new kernel


def entrywise_map(
    function: Function, *operands: Any, out: ElementalMatrix | Sequence[ElementalMatrix]
) -> None:
    """out = function(*operands), entry by entry (`El::EntrywiseMap`), traced as in `dnnlib.fn`.

    An operand is a matrix of the output's shape, a single row or column to broadcast, a number,
    or a local array such as `out.global_rows`. Matrices are first brought to the output's
    distribution, which costs nothing if they are in it.
    """
    outputs = list(out) if isinstance(out, Sequence) else [out]
    arrays, targets = local_arguments(operands, outputs)
    dnnlib.entrywise(function, *arrays, out=targets, backend=outputs[0].backend)


def index_dependent_map(function: Function, *operands: Any, out: ElementalMatrix) -> None:
    """out[i, j] = function(i, j, *entries), with global indices (`El::IndexDependentMap`).

    Without operands this is `El::IndexDependentFill`: `lambda i, j: i == j` gives the identity.
    """
    require_one_grid("index_dependent_map", out)
    entrywise_map(function, out.global_rows, out.global_cols, *operands, out=out)


def local_arguments(
    operands: Sequence[Any], outputs: Sequence[ElementalMatrix]
) -> tuple[list[Any], list[Array]]:
    """The local arrays that an entry-wise kernel reads and writes, in the outputs' distribution."""
    require_one_grid("an entry-wise operation", *outputs)
    model = outputs[0]
    for output in outputs:
        output.require_writable("write to")
        output.require_summed("write to")
        if output.shape != model.shape or output.layout != model.layout:
            raise ValueError(f"outputs must have one shape and distribution: {model} and {output}")
    targets = [output.local for output in outputs]
    return [_apart_from(targets, x) for x in _local_operands(model, operands)], targets


def add_up(terms: Sequence[ElementalMatrix], out: ElementalMatrix) -> None:
    """out = the sum of `terms`, in order; zero if there are none."""
    combine(operator.add, terms or [0], out)


def combine(pairwise: Function, terms: Sequence[Any], out: ElementalMatrix) -> None:
    """out = pairwise(… pairwise(t₁, t₂) …, tₙ), entry by entry."""

    def total(*entries: Any) -> Any:
        return functools.reduce(pairwise, entries)

    entrywise_map(total, *terms[:_TERMS_PER_PASS], out=out)
    for start in range(_TERMS_PER_PASS, len(terms), _TERMS_PER_PASS):
        entrywise_map(total, out, *terms[start : start + _TERMS_PER_PASS], out=out)


def partial_sums(
    function: Function, a: Matrix, *others: Any, axis: int, dtype: DTypeLike | None = None
) -> Matrix:
    """Each rank's own sums of function(a, *others) down the columns (axis 0) or along the rows.

    The result is partial over whatever splits that axis. Nothing is sent until it is copied, so
    the sum can be taken by the collective that suits its destination, or later.
    """
    return _local_reduce(function, a, others, axis, "sum", dtype)


def reduce(
    function: Function,
    a: Matrix,
    *others: Any,
    axis: int | None,
    op: Reduction = "sum",
    dtype: DTypeLike | None = None,
) -> Matrix:
    """The sum, max or min of function(a, *others) down each column (axis 0) or along each row.

    One all-reduce. From [MC,MR], axis 0 gives one row in [STAR,MR]: every rank has the results
    for its own columns. With `axis=None`, every rank gets the one result for the whole matrix.
    """
    result = _local_reduce(function, a, others, axis, op, dtype)
    comm, result.partial = a.grid.comm_over(result.partial.dims), STAR
    comm.allreduce(result.local, op=op)
    return result


def _local_reduce(
    function: Function,
    a: Matrix,
    others: Sequence[Any],
    axis: int | None,
    op: Reduction,
    dtype: DTypeLike | None,
) -> Matrix:
    require_one_grid("a reduction", a)
    if axis not in (0, 1, None):
        raise ValueError(f"axis must be 0 (down the columns) or 1 (along the rows), not {axis!r}")
    if a.partial is not STAR:
        a = read_proxy(a, a.dist)
    arrays = _local_operands(a, (a, *others))
    dtype = reduction_dtype(function, arrays, op) if dtype is None else dtype
    shape = (a.height if axis == 1 else 1, a.width if axis == 0 else 1)
    if axis is None or CIRC in a.dist or a.dist[axis] is MD:
        # All ranks take part. Those with nothing, or with a further replica, add nothing.
        result = a.like((STAR, STAR), shape, dtype)
        result.partial, counts = VC, a.participating and a.redundant_comm.rank == 0
    else:
        result = a.like(_whole_along(a.dist, [axis]), shape, dtype)
        result.partial, counts = a.dist[axis], a.participating
    # Every rank traces the function, so that all of them find a fault in it.
    if a.participating:
        dnnlib.reduce(function, *arrays, out=result.local, op=op, backend=a.backend)
    else:
        trace(function, arrays)
    if not counts:
        dnnlib.fill(result.local, neutral_element(op, result.dtype), a.backend)
    return result


def _whole_along(dist: Pair, axes: Sequence[int]) -> Pair:
    if CIRC in dist:
        return dist
    return (STAR if 0 in axes else dist[0], STAR if 1 in axes else dist[1])


def _local_operands(model: ElementalMatrix, operands: Sequence[Any]) -> list[Any]:
    matrices = [x for x in operands if isinstance(x, ElementalMatrix)]
    require_one_grid("an entry-wise operation", model, *matrices)
    for matrix in matrices:
        if any(n not in (1, m) for n, m in zip(matrix.shape, model.shape, strict=True)):
            raise ValueError(
                f"a {matrix.height}×{matrix.width} matrix does not fit one of "
                f"{model.height}×{model.width}; each size must be equal, or 1 to broadcast"
            )
    return [_local(model, x) if isinstance(x, ElementalMatrix) else x for x in operands]


def _local(model: ElementalMatrix, matrix: ElementalMatrix) -> Array:
    broadcast = [axis for axis in (0, 1) if matrix.shape[axis] != model.shape[axis]]
    dist = _whole_along(model.dist, broadcast)
    if matrix.partial is model.partial is STAR and dist == model.dist and matrix.lies_like(model):
        return matrix.local
    local = read_proxy(matrix, dist, aligned_with=model).local
    return local if model.participating else local[:0, :0]


def _apart_from(targets: Sequence[Array], operand: Any) -> Any:
    """A copy of an operand that the outputs would overwrite before it is read."""
    if not hasattr(operand, "strides") or not operand.ndim:
        return operand
    if not any(overlap(operand, t) and not same_view(operand, t) for t in targets):
        return operand
    duplicate = dnnlib.empty(operand.shape, operand.dtype)
    dnnlib.copy(operand, duplicate)
    return duplicate
