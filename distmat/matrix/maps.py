"""Entry-wise functions of distributed matrices, and their reductions along an axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import DTypeLike

import dnnlib
from distmat.elemental import ElementalMatrix, require_summed, require_writable, takes_vectors
from distmat.layout.distribution import CIRC, MD, STAR, VC, Pair
from distmat.transfer.redistribution import Matrix, read_proxy, require_one_grid
from dnnlib.core.memory import overlap, same_view
from dnnlib.core.placeholder import Array
from dnnlib.expression import Function, trace
from dnnlib.kernels.maps import Reduction, copied, neutral_element, reduction_dtype


def entrywise_map(
    function: Function, *operands: Any, out: ElementalMatrix | Sequence[ElementalMatrix]
) -> None:
    """Do `distmat.entrywise_map` on matrices, which may broadcast a single row or column."""
    outputs = list(out) if isinstance(out, Sequence) else [out]
    arrays, targets = local_arguments(operands, outputs)
    dnnlib.entrywise(function, *arrays, out=targets, backend=outputs[0].backend)


@takes_vectors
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
        require_writable(output, "write to")
        require_summed(output, "write to")
        if output.shape != model.shape or output.layout != model.layout:
            raise ValueError(f"outputs must have one shape and distribution: {model} and {output}")
    targets = [output.local for output in outputs]
    return [_apart_from(targets, x) for x in _local_operands(model, operands)], targets


def reduce(
    function: Function,
    a: Matrix,
    *others: Any,
    axis: int | None,
    op: Reduction = "sum",
    dtype: DTypeLike | None = None,
) -> Matrix:
    """Do `distmat.reduce` on a matrix."""
    result = local_reduce(function, a, others, axis, op, dtype)
    comm, result.partial = a.grid.comm_over(result.partial.dims), STAR
    comm.allreduce(result.local.T, op=op)
    return result


def local_reduce(
    function: Function,
    a: Matrix,
    others: Sequence[Any],
    axis: int | None,
    op: Reduction,
    dtype: DTypeLike | None,
) -> Matrix:
    """Reduce each rank's own entries. The result is partial over whatever splits the axis."""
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
    return copied(operand)
