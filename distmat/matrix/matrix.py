"""The distributed matrix (`El::DistMatrix`), and the vector that NumPy would give of it."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

import dnnlib
from distmat.arguments import agreed, require_agreed
from distmat.array import as_whole_array
from distmat.comm.communicator import Communicator
from distmat.comm.grid import Grid
from distmat.elemental import ElementalMatrix, ElementalVector, require_writable
from distmat.io import dask_arrays, npy, stacking
from distmat.io.task_graph import is_dask_array
from distmat.layout.distribution import MC, MR, STAR, Pair, pair_name
from distmat.layout.planner import Route
from distmat.matrix.level1 import exact_scalar
from distmat.matrix.numpy_api.methods import NumpyMethods
from distmat.pictures import Drawable
from distmat.pictures.figure import Figure, figure_of, matrix_figure
from distmat.transfer.redistribution import copy
from dnnlib.core.backend import Backend
from dnnlib.core.memory import to_host
from dnnlib.kernels.maps import Reduction


class DistMatrix(ElementalMatrix, NumpyMethods):
    """A matrix whose entries are dealt out over a grid, as its pair of distributions says.

    `DistMatrix(grid, (MC, MR), dtype, shape=(m, n))` is uninitialized. `align` and `root` place
    entry (0, 0). `backend=None` is the best CPU backend, and results inherit their operands'.
    Every rank of the grid must make the same calls; printing a matrix never communicates.

    >>> a = DistMatrix.from_numpy([[1.0, 2.0], [3.0, 4.0]], Grid())
    >>> (a @ a.T).to_numpy().tolist()
    [[5.0, 11.0], [11.0, 25.0]]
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
        """Distribute a 2-D array that every rank has.

        Each copies its part, and only a digest is sent.
        """
        if is_dask_array(array):
            model = cls(grid, dist, align=align, root=root, backend=backend)
            return dask_arrays.from_dask(model, array, "the array of from_numpy")
        with agreed(grid, {"the array of from_numpy": array}):
            array = as_whole_array(array)
            if len(array.shape) != 2:
                raise ValueError(f"a matrix has 2 axes, not shape {array.shape}; reshape the array")
            matrix = cls(
                grid, dist, array.dtype, shape=array.shape, align=align, root=root, backend=backend
            )
            matrix.assign(array)
        return matrix

    @classmethod
    def from_local(
        cls,
        local: Any,
        grid: Grid,
        dist: Pair = (MC, MR),
        shape: Sequence[int] | None = None,
        align: Sequence[int] | None = None,
        root: int | None = None,
        backend: str | Backend | None = None,
        axis: int | None = None,
    ) -> Self:
        """A matrix that no rank holds whole, copied from each rank's own array.

        By default that is the rank's local matrix under `dist`, and no entries are sent. With
        `axis`, the arrays are blocks of any length, which are stacked in rank order and dealt out.
        """
        model = cls(grid, dist, align=align, root=root, backend=backend)
        return stacking.from_local(model, local, shape, axis)

    @classmethod
    def from_dask(cls, array: Any, grid: Grid, dist: Pair = (MC, MR), **options: Any) -> Self:
        """A matrix from a Dask array, which may be persisted. The options are `from_numpy`'s.

        Each chunk is computed once, and chunks that share a task are computed by the same rank.
        """
        if not is_dask_array(array):
            raise TypeError(
                f"from_dask needs a Dask array, not {type(array).__name__}; use from_numpy, or a "
                "data frame's to_dask_array(lengths=True)"
            )
        return dask_arrays.from_dask(cls(grid, dist, **options), array, "the array of from_dask")

    @classmethod
    def load(cls, path: npy.PathLike, grid: Grid, dist: Pair = (MC, MR), **options: Any) -> Any:
        """Read a `.npy` file, each rank a share of it. The options are `from_numpy`'s.

        A file with one axis gives a DistVector, which lies as a column.
        """
        matrix, ndim = npy.load(cls(grid, dist, **options), path)
        return matrix if ndim == 2 else DistVector(matrix, 0)

    def to_numpy(self) -> NDArray[Any]:
        """The whole matrix, as a new array on every rank."""
        self.grid.comm.require_member()
        whole: NDArray[Any] = to_host(self.redistribute((STAR, STAR)).local)
        return whole

    def redistribute(
        self, dist: Pair, align: Sequence[int] | None = None, root: int | None = None
    ) -> Self:
        """A copy in another distribution. An `align` or `root` left out follows this matrix.

        >>> from distmat import VC, simulate
        >>> def rows(comm):
        ...     a = DistMatrix.from_numpy([[0], [1], [2]], Grid(comm))
        ...     return a.redistribute((VC, STAR)).local.ravel().tolist()
        >>> simulate(2, rows)
        [[0, 2], [1]]
        """
        target = self._target(dist, align, root)
        copy(self, target)
        return target

    def route(
        self, dist: Pair, align: Sequence[int] | None = None, root: int | None = None
    ) -> Route:
        """The moves that `redistribute` would make, with their cost. Nothing is sent."""
        target = self._target(dist, align, root)
        target.follow(self)
        return Route(self.layout, target.layout, self.shape)

    def get(self, i: int, j: int) -> Any:
        """Return entry (i, j) on every rank (`Get`). All ranks must call it."""
        return self[operator.index(i), operator.index(j)]

    def set(self, i: int, j: int, value: complex) -> None:
        """Set entry (i, j) on the ranks that hold it (`Set`). All ranks must call it."""
        self[operator.index(i), operator.index(j)] = value

    def update(self, i: int, j: int, value: complex) -> None:
        """Add to entry (i, j) on the ranks that hold it (`Update`). All ranks must call it."""
        require_agreed(self.grid, {"the index of update": (i, j), "the value of update": value})
        entry = self[operator.index(i)][None, :][:, operator.index(j)]
        entry += exact_scalar(value, self)

    def allreduce(self, comm: Communicator, op: Reduction = "sum") -> None:
        """Combine the local matrices of `comm`, usually `redundant_comm` (`El::AllReduce`)."""
        require_writable(self, "all-reduce")
        if not {*comm.members} <= {*self.redundant_comm.members}:
            raise ValueError(
                f"the ranks of {comm.name} hold different entries of a {pair_name(self.dist)} "
                "matrix; all-reduce over its redundant_comm"
            )
        if self.viewing:  # its entries must be in one order on all ranks, whatever their strides
            packed = self.like().local
            dnnlib.copy(self.local, packed, self.backend)
            comm.allreduce(packed.T, op=op)
            dnnlib.copy(packed, self.local, self.backend)
        else:
            comm.allreduce(self.local.T, op=op)
        if {*comm.members} >= {*self.grid.comm_over(self.partial.dims).members}:
            self.partial = STAR

    def _as_vector(self, axis: int) -> DistVector:
        return DistVector(self, axis)

    def _target(self, dist: Pair, align: Sequence[int] | None, root: int | None) -> Self:
        return type(self)(self.grid, dist, self.dtype, align=align, root=root, backend=self.backend)

    def _figure(self) -> Figure:
        return matrix_figure(self.layout, self.shape, self.grid.mesh)

    def __repr__(self) -> str:
        details = [f"{self.height}×{self.width} {self.dtype} {pair_name(self.dist)} on {self.grid}"]
        details += [f"align={self._align}"] if any(self._align) else []
        details += [f"root={self.root}"] if self.root else []
        details += [f"partial={self.partial}"] if self.partial is not STAR else []
        return f"DistMatrix({', '.join(details)})"


class DistVector(ElementalVector, NumpyMethods, Drawable):
    """A row or a column of a DistMatrix with one axis, as `a[i]`, `a @ x` or `a.sum(axis=0)` give.

    It broadcasts, multiplies and takes norms as a 1-D array does. Elemental has no such type, so
    its functions and members, such as `axpy` and `local`, see the 1×n or m×1 `matrix` behind it.

    >>> a = DistMatrix.from_numpy(np.eye(2), Grid())
    >>> float(np.linalg.norm(a @ np.array([4, 5]) - np.ones(2)))
    5.0
    """

    @property
    def T(self) -> Self:
        """The same vector, as in NumPy. The `matrix` behind it is transposed."""
        return type(self)(self.matrix.T, 1 - self.axis)

    def redistribute(self, *arguments: Any, **options: Any) -> Self:
        """A copy whose `matrix` lies in another distribution."""
        return type(self)(self.matrix.redistribute(*arguments, **options), self.axis)

    def to_numpy(self) -> NDArray[Any]:
        """The whole vector, as a new array on every rank."""
        whole: NDArray[Any] = self.matrix.to_numpy()
        return whole.reshape(-1)

    def __getattr__(self, name: str) -> Any:
        # A name that NumPy has too, such as `resize`, would mean something else on the matrix.
        if name.startswith("_") or hasattr(np.ndarray, name) or not hasattr(self.matrix, name):
            raise AttributeError(f"a DistVector has no {name!r}; use its to_numpy() or its .matrix")
        return getattr(self.matrix, name)

    def _figure(self) -> Figure:
        return figure_of(self.matrix)

    def __repr__(self) -> str:
        return f"DistVector({len(self)}, the {('column', 'row')[self.axis]} of {self.matrix})"
