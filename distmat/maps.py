"""Copies, entry-wise maps and reductions that take matrices and tensors alike.

On matrices alone they are those of `redistribution` and `matrix.maps`. Beside a tensor, a matrix
counts as its columns: a row of it broadcasts as one number for each sample.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

from numpy.typing import DTypeLike

import dnnlib
from distmat.array import DistArray
from distmat.comm.grid import Grid
from distmat.elemental import takes_vectors
from distmat.layout.distribution import STAR, VC, Pair
from distmat.layout.layout import WHOLE, Layout, intersect, locate
from distmat.matrix import maps as matrix_maps
from distmat.matrix.matrix import DistMatrix
from distmat.tensor.tensor import DistTensor, shuffle
from distmat.transfer import redistribution
from dnnlib.core.placeholder import Array, is_array
from dnnlib.expression import Function
from dnnlib.kernels.maps import Reduction, reduction_dtype

Distributed: TypeAlias = DistMatrix | DistTensor
Axes: TypeAlias = int | Sequence[int]
Either = TypeVar("Either", bound=DistArray)

_TERMS_PER_PASS = 6  # more streams than this defeat the prefetcher, and each count is a new kernel


@takes_vectors
def copy(source: Distributed, target: Distributed) -> None:
    """target = source, in any distributions and dtypes (`El::Copy`). All ranks must call it.

    A matrix is resized, and its free alignments follow the source where that saves a message. A
    partial source is summed.
    """
    if _has_tensor([source, target]) and all(isinstance(x, Distributed) for x in (source, target)):
        shuffle(source, target)
    else:
        redistribution.copy(source, target)  # type: ignore[arg-type]


@takes_vectors
def entrywise_map(function: Function, *operands: Any, out: DistArray | Sequence[DistArray]) -> None:
    """out = function(*operands), entry by entry (`El::EntrywiseMap`), traced as in `dnnlib.fn`.

    An operand has the output's shape or an extent of 1 to broadcast, or is a number, or a local
    array such as `out.global_rows`. It is first brought to the output's distribution, which costs
    nothing if it is there.

    >>> a = DistMatrix.from_numpy([[1.0, 2.0]], Grid())
    >>> entrywise_map(lambda x, c: c * x + 1, a, 10, out=a)
    >>> a.to_numpy().tolist()
    [[11.0, 21.0]]
    """
    outputs: list[Any] = list(out) if isinstance(out, Sequence) else [out]
    if not _has_tensor([*operands, *outputs]):
        matrix_maps.entrywise_map(function, *operands, out=outputs)
        return
    like = next(x for x in (*outputs, *operands) if isinstance(x, DistTensor))
    model, *others = targets = [_as_tensor(y, like) for y in outputs]
    if model.layout.partial or any(
        (y.shape, y.layout) != (model.shape, model.layout) for y in others
    ):
        raise ValueError(f"outputs must have one shape and layout, and be no sums: {targets}")
    arrays = [_local(model, x) for x in operands]
    dnnlib.entrywise(function, *arrays, out=[y.local for y in targets], backend=model.backend)


def new_matrix(
    grid: Grid, spread: Pair | Layout, dtype: DTypeLike, shape: Sequence[int]
) -> DistArray:
    """Return an uninitialized, column-major matrix in a pair of distributions, or in any layout."""
    if isinstance(spread, Layout):
        return DistTensor(grid, shape, spread, dtype, order="F")
    return DistMatrix(grid, spread, dtype, shape=shape, align=(0, 0))


def add_up(terms: Sequence[DistArray], out: DistArray) -> None:
    """out = the sum of `terms`, in order; zero if there are none."""
    combine(operator.add, terms or [0], out)


def combine(pairwise: Function, terms: Sequence[Any], out: DistArray) -> None:
    """out = pairwise(… pairwise(t₁, t₂) …, tₙ), entry by entry."""

    def total(*entries: Any) -> Any:
        return functools.reduce(pairwise, entries)

    entrywise_map(total, *terms[:_TERMS_PER_PASS], out=out)
    for start in range(_TERMS_PER_PASS, len(terms), _TERMS_PER_PASS):
        entrywise_map(total, out, *terms[start : start + _TERMS_PER_PASS], out=out)


@takes_vectors
def partial_sums(
    function: Function, a: Either, *others: Any, axis: Axes, dtype: DTypeLike | None = None
) -> Either:
    """Sum function(a, *others) on each rank by itself, along an axis or some axes of a tensor.

    The result has the extent 1 there, and is partial over whatever splits those. Nothing is sent
    until it is copied, so the sum can be taken by the collective that suits its destination.
    """
    if isinstance(a, DistTensor):
        return _local_reduce(function, a, others, axis, "sum", dtype)  # type: ignore[return-value]
    return matrix_maps.local_reduce(function, a, others, axis, "sum", dtype)  # type: ignore[arg-type,type-var]


@takes_vectors
def reduce(
    function: Function,
    a: Either,
    *others: Any,
    axis: Axes | None,
    op: Reduction = "sum",
    dtype: DTypeLike | None = None,
) -> Either:
    """The sum, max or min of function(a, *others) along an axis, or with None along all.

    One all-reduce. From [MC,MR], axis 0 gives one row in [STAR,MR]: every rank has the results
    for its own columns.

    >>> a = DistMatrix.from_numpy([[1.0, 2.0], [3.0, 4.0]], Grid())
    >>> reduce(lambda x: x * x, a, axis=0).to_numpy().tolist()
    [[10.0, 20.0]]
    """
    if not isinstance(a, DistTensor):
        return matrix_maps.reduce(function, a, *others, axis=axis, op=op, dtype=dtype)  # type: ignore[arg-type,type-var]
    result = _local_reduce(function, a, others, axis, op, dtype)
    a.comm_over(_axes(axis, a)).allreduce(result.local, op=op)
    return result.with_local(result.local, replace(result.layout, partial=()))  # type: ignore[return-value]


def _local_reduce(
    function: Function,
    a: DistTensor,
    others: Sequence[Any],
    axis: Axes | None,
    op: Reduction,
    dtype: Any,
) -> DistTensor:
    own = locate(intersect(a.owned, a.indices), a.indices)
    others = [_within(own, x) if is_array(x) and x.ndim == a.ndim else x for x in others]
    a, axes = a.read_proxy(replace(a.layout.bare, partial=())), _axes(axis, a)
    arrays = [_local(a, x) for x in (a, *others)]
    shape = [1 if k in axes else extent for k, extent in enumerate(a.shape)]
    dtype = reduction_dtype(function, arrays, op) if dtype is None else dtype
    result = a.like(a.whole_along(*axes, partial=True), shape, dtype)
    dnnlib.reduce(function, *arrays, out=result.local, op=op, backend=a.backend)
    return result


def _within(block: tuple[slice, ...], local: Array) -> Array:
    """A local operand without the halo, along the axes where it does not broadcast."""
    return local[
        tuple(slice(None) if n == 1 else s for n, s in zip(local.shape, block, strict=True))
    ]


def _axes(axis: Axes | None, tensor: DistTensor) -> list[int]:
    axes = range(tensor.ndim) if axis is None else axis if isinstance(axis, Iterable) else [axis]
    return sorted(set(map(tensor._checked_axis, axes)))


def _has_tensor(values: Sequence[Any]) -> bool:
    return any(isinstance(value, DistTensor) for value in values)


def _as_tensor(x: Distributed, like: DistTensor) -> DistTensor:
    if isinstance(x, DistTensor):
        return x
    return DistTensor.viewing(x, (1,) * (like.ndim - 1) if x.height == 1 else like.shape[1:])


def _local(model: DistTensor, operand: Any) -> Any:
    if not isinstance(operand, Distributed):
        return operand
    if isinstance(operand, DistMatrix):
        operand = redistribution.read_proxy(operand, (STAR, VC))
    tensor = _as_tensor(operand, model)
    extents = list(zip(tensor.shape, model.shape, strict=False))
    if tensor.ndim != model.ndim or any(n not in (1, m) for n, m in extents):
        raise ValueError(
            f"{operand} does not fit {model}; each extent must be equal, or 1 to broadcast"
        )
    broadcast = {axis: WHOLE for axis, (n, m) in enumerate(extents) if n != m}
    return tensor.read_proxy(model.layout.with_axes(broadcast)).local
