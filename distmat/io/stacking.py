"""Matrices from what each rank holds: its local matrix, or one of some consecutive blocks."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from distmat.array import checked_dtype
from distmat.comm.grid import Grid
from distmat.comm.replicas import UNSEEDED, digest
from distmat.comm.verdict import failing_together
from distmat.elemental import ElementalMatrix
from distmat.layout.distribution import VC, VR
from distmat.layout.layout import WHOLE, Blocks, Box, Layout, box_shape
from distmat.transfer.copy import from_block
from distmat.transfer.redistribution import Matrix
from dnnlib.core.memory import as_array


def stacked_layout(grid: Grid, axis: int, bounds: Sequence[int]) -> Layout:
    """Return the layout in which rank k has bounds[k]:bounds[k + 1] along `axis`."""
    split = Blocks((VC if grid.order == "column" else VR).dims, tuple(bounds))
    return Layout(grid.mesh, (WHOLE, split) if axis else (split, WHOLE))


def from_local(model: Matrix, local: Any, shape: Sequence[int] | None, axis: int | None) -> Matrix:
    """A matrix distributed like `model`. The ranks first compare shapes, dtypes and replicas."""
    grid = model.grid
    if axis not in (0, 1, None):
        raise ValueError(f"axis must be 0 or 1 to stack blocks, or None, not {axis!r}")
    with failing_together(grid.comm):
        local = as_array(local)
        local = local.astype(checked_dtype(local.dtype), copy=False)
        if local.ndim != 2:
            raise ValueError(f"a local matrix has 2 axes, not shape {local.shape}; reshape it")
    is_replica = axis is None and local.size > 0 and model.redundant_comm.size > 1
    about = local.shape, local.dtype, digest(local) if is_replica else None
    shapes, dtypes, digests = zip(*grid.comm.allgather_object(about), strict=True)
    # An empty array is often made without a thought for its dtype.
    dtype, *others = {t for t, s in zip(dtypes, shapes, strict=True) if 0 not in s} or dtypes[:1]
    if others:
        listed = ", ".join(map(str, dtypes))
        raise TypeError(
            f"the ranks' arrays must have one dtype, but in rank order they are {listed}"
        )

    if axis is None:
        layout, found = model.layout, _shape_of_shards(model.layout, shapes)
    else:
        bounds = [0, *itertools.accumulate(own[axis] for own in shapes)]
        layout, across = stacked_layout(grid, axis, bounds), max(own[1 - axis] for own in shapes)
        found = (across, bounds[-1]) if axis else (bounds[-1], across)
    matrix = model.like(shape=found if shape is None else shape, dtype=dtype)
    if axis is not None and matrix.shape != found:
        raise ValueError(f"the blocks make a matrix of shape {found}, not {matrix.shape}")
    for rank, own in enumerate(shapes):
        expected = box_shape(layout.stored(matrix.shape, rank))
        if own != expected and not (0 in own and 0 in expected):
            hint = (
                "to stack blocks of any length, pass axis=0 or 1" if axis is None else "reshape it"
            )
            raise ValueError(
                f"rank {rank} has an array of shape {own}, but its part of {matrix} has shape "
                f"{expected}; {hint}"
            )
    _require_equal_replicas(matrix, digests)
    own_shape = box_shape(layout.stored(matrix.shape, grid.rank))
    from_block(local if local.size else np.empty(own_shape, dtype), layout, matrix)
    return matrix


def _require_equal_replicas(matrix: ElementalMatrix, digests: Sequence[int | None]) -> None:
    holders: dict[Box, int] = {}
    for rank in (rank for rank, own in enumerate(digests) if own is not None):
        first = holders.setdefault(matrix.layout.stored(matrix.shape, rank), rank)
        if digests[first] != digests[rank]:
            raise ValueError(
                f"ranks {first} and {rank} differ in the array of from_local, but hold the same "
                f"entries of {matrix}. {UNSEEDED}. To stack the ranks' arrays, pass axis=0 or 1; "
                "for terms that contract will sum, write to .local"
            )


def _shape_of_shards(layout: Layout, shapes: Sequence[tuple[int, ...]]) -> tuple[int, int]:
    """Add up the local extents along one grid line for each axis."""
    holder = next(rank for rank in layout.mesh.ranks if layout.participates(rank))
    height, width = (
        sum(shapes[rank][axis] for rank in layout.mesh.group(holder, split.dims))
        for axis, split in enumerate(layout.axes)
    )
    return height, width
