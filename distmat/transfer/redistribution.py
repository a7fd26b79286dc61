"""Copying between distributions (`El::Copy`), and summing replicas on the way (`El::Contract`)."""

from __future__ import annotations

from typing import TypeVar

from distmat.elemental import ElementalMatrix, takes_vectors
from distmat.layout.distribution import STAR, Pair, cross_dims
from distmat.layout.planner import plan
from distmat.transfer.copy import start_copy

Matrix = TypeVar("Matrix", bound=ElementalMatrix)


def copy(source: ElementalMatrix, target: ElementalMatrix) -> None:
    """Copy one matrix into another, which takes its size."""
    if not _are_on_subgrids(source, target):
        require_one_grid("copy", source, target)
    start_copy(source, target, wait=True)()


@takes_vectors
def read_proxy(source: Matrix, dist: Pair, aligned_with: ElementalMatrix | None = None) -> Matrix:
    """Return `source` in another distribution, for reading only (`El::DistMatrixReadProxy`).

    If every entry is in place already, this is a view and costs nothing. A transposed view stays
    row-major, so that moving it does not also transpose it in memory.
    """
    if (
        source.dist == dist
        and source.partial is STAR
        and (aligned_with is None or aligned_with.lies_like(source))
    ):
        return source.with_local(source.local, locked=True)
    flipped = source._transposed
    source, dist = (source.T, (dist[1], dist[0])) if flipped else (source, dist)
    proxy = type(source)(source.grid, dist, source.dtype, backend=source.backend)
    if aligned_with is not None:
        proxy.align_with(aligned_with, allow_mismatch=True)
    proxy.follow(source)
    if plan(source.layout, proxy.layout):
        copy(source, proxy)
    else:
        align = proxy.col_align, proxy.row_align
        proxy.locked_attach(source.local, source.shape, align, proxy.root)
    return proxy.T if flipped else proxy


@takes_vectors
def contract(source: ElementalMatrix, target: ElementalMatrix) -> None:
    """target = the sum of `source` over the ranks that replicate it but do not replicate `target`.

    From [MC,STAR] to [MC,MR], that is one reduce-scatter within each grid row: the adjoint of the
    all-gather that `copy` does the other way.
    """
    copy(as_summands(source, target), target)


def as_summands(source: Matrix, target: ElementalMatrix) -> Matrix:
    """A view of `source` that counts as partial over the replicas `contract` would sum."""
    view = source.locked_view()
    if source.partial is STAR and not cross_dims(source.dist):
        summed = [d for d in source.layout.redundant_dims if d not in target.layout.redundant_dims]
        view.mark_partial(tuple(summed))
    return view


def _are_on_subgrids(source: object, target: object) -> bool:
    if not (isinstance(source, ElementalMatrix) and isinstance(target, ElementalMatrix)):
        return False
    return source.grid.whole is target.grid.whole


def require_one_grid(operation: str, *matrices: ElementalMatrix) -> None:
    for matrix in matrices:
        if not isinstance(matrix, ElementalMatrix):
            raise TypeError(
                f"{operation} needs DistMatrix arguments, not {type(matrix).__name__}; "
                "convert arrays with DistMatrix.from_numpy or DistTensor.from_numpy"
            )
        if matrix.grid is not matrices[0].grid:
            raise ValueError(
                f"{operation} got matrices on different Grid objects ({matrices[0].grid} and "
                f"{matrix.grid}); make one Grid and use it for all of them"
            )
