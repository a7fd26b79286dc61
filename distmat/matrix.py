"""The distributed matrix (`El::DistMatrix`)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

import dnnlib
from distmat.comm.communicator import Communicator
from distmat.distribution import MC, MR, STAR, Pair, pair_name
from distmat.elemental import ElementalMatrix
from distmat.grid import Grid
from distmat.planner import Route
from distmat.redistribution import copy, follow_source
from dnnlib.backend import Backend
from dnnlib.maps import Reduction


class DistMatrix(ElementalMatrix):
    """A matrix whose entries are dealt out over a grid, as its pair of distributions says.

    `DistMatrix(grid, (MC, MR), dtype, shape=(m, n))` is uninitialized. `align` and `root` place
    entry (0, 0). `backend=None` is the best CPU backend, and results inherit their operands'.
    Every rank of the grid must make the same calls; printing a matrix never communicates.
    """

    @classmethod
    def from_numpy(
        cls,
        array: Any,
        grid: Grid,
        dist: Pair = (MC, MR),
        align: Sequence[int] | None = None,
        root: int | None = None,
        backend: str | Backend | None = None,
    ) -> Self:
        """Each rank copies its own entries out of the same 2-D array. Nothing is sent."""
        array = array if hasattr(array, "dtype") else np.asarray(array)
        if len(array.shape) != 2:
            raise ValueError(f"a matrix has 2 axes, not shape {array.shape}; reshape the array")
        options: dict[str, Any] = {"align": align, "root": root, "backend": backend}
        matrix = cls(grid, dist, array.dtype, shape=array.shape, **options)
        matrix.assign(array)
        return matrix

    def assign(self, array: Any) -> None:
        """Overwrite the entries from a whole array. Each rank reads only its own."""
        self.require_writable("assign to")
        if tuple(array.shape) != self.shape:
            raise ValueError(f"cannot assign an array of shape {array.shape} to {self}")
        if self.local.size:
            self.local[...] = array[tuple(slice(r.start, r.stop, r.step) for r in self.indices)]

    def to_numpy(self) -> NDArray[Any]:
        """The whole matrix, as a new array on every rank."""
        whole: NDArray[Any] = self.redistribute((STAR, STAR)).local
        return whole

    def redistribute(
        self, dist: Pair, align: Sequence[int] | None = None, root: int | None = None
    ) -> Self:
        """A copy in another distribution. An `align` or `root` left out follows this matrix."""
        target = self._target(dist, align, root)
        copy(self, target)
        return target

    def route(
        self, dist: Pair, align: Sequence[int] | None = None, root: int | None = None
    ) -> Route:
        """The moves that `redistribute` would make, with their cost. Nothing is sent."""
        target = self._target(dist, align, root)
        follow_source(self, target)
        return Route(self.layout, target.layout, self.shape)

    def astype(self, dtype: DTypeLike) -> Self:
        converted = self.like(dtype=dtype)
        copy(self, converted)
        return converted

    def copy(self) -> Self:
        return self.astype(self.dtype)

    def allreduce(self, comm: Communicator, op: Reduction = "sum") -> None:
        """Combine the local matrices of `comm`, usually `redundant_comm` (`El::AllReduce`)."""
        self.require_writable("all-reduce")
        if not set(comm.members) <= set(self.redundant_comm.members):
            raise ValueError(
                f"the ranks of {comm.name} hold different entries of a {pair_name(self.dist)} "
                "matrix; all-reduce over its redundant_comm"
            )
        # A view's entries must be in the same order on all ranks, whatever their strides.
        packed = dnnlib.empty(self.local_shape, self.dtype) if self.viewing else self.local
        if self.viewing:
            dnnlib.copy(self.local, packed, self.backend)
        comm.allreduce(packed, op=op)
        if self.viewing:
            dnnlib.copy(packed, self.local, self.backend)
        if set(comm.members) >= set(self.grid.comm_over(self.partial.dims).members):
            self.partial = STAR

    def _target(self, dist: Pair, align: Sequence[int] | None, root: int | None) -> Self:
        return type(self)(self.grid, dist, self.dtype, align=align, root=root, backend=self.backend)

    def __repr__(self) -> str:
        details = [f"{self.height}×{self.width} {self.dtype} {pair_name(self.dist)} on {self.grid}"]
        details += [f"align={self._align}"] if any(self._align) else []
        details += [f"root={self.root}"] if self.root else []
        details += [f"partial={self.partial}"] if self.partial is not STAR else []
        return f"DistMatrix({', '.join(details)})"
