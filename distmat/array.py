"""The one distributed array, of which DistMatrix and DistTensor are two faces."""

from __future__ import annotations

import math
import operator
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from distmat.comm.communicator import Communicator
from distmat.comm.grid import Grid
from distmat.layout.layout import Box, Layout, as_slices, box_shape
from distmat.layout.mesh import Dims, dims_name
from distmat.pictures import Drawable
from dnnlib.core.backend import Backend
from dnnlib.core.dtypes import DTYPES
from dnnlib.core.memory import as_array, assign, require_unmasked, symbolic
from dnnlib.core.placeholder import Array

_stored = lru_cache(maxsize=4096)(Layout.stored)


class DistArray(Drawable):
    """An array that lies on the ranks of a grid: a shape, a `Layout`, and this rank's block.

    All ranks agree on the shape and the layout, so no query communicates. A DistMatrix names its
    layout by one of Elemental's pairs, and a DistTensor by distconv's blocks. Code that only reads,
    fills or copies entries, such as an optimizer or a checkpoint, takes either.
    """

    backend: Backend
    order: Literal["C", "F"] = "F"
    """How `local` lies in memory: by rows, or by columns."""

    _grid: Grid
    _shape: tuple[int, ...]
    _local: Array

    @property
    def grid(self) -> Grid:
        return self._grid

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def size(self) -> int:
        return math.prod(self._shape)

    @property
    def height(self) -> int:
        return self._matrix_shape()[0]

    @property
    def width(self) -> int:
        return self._matrix_shape()[1]

    @property
    def dtype(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = self._local.dtype
        return dtype

    @property
    @abstractmethod
    def layout(self) -> Layout:
        """Which entries each rank holds."""

    @property
    def local(self) -> Array:
        """This rank's entries, with any halo (Elemental's `Matrix()`)."""
        return symbolic(self._local)

    @property
    def interior(self) -> Array:
        """A view of this rank's entries without their halo."""
        return self.local

    @property
    def indices(self) -> Box:
        """The global indices of `local`, as a range for each axis."""
        return _stored(self.layout, self._shape, self._grid.rank)

    @property
    def owned(self) -> Box:
        """The global indices of `interior`."""
        return self.layout.owned(self._shape, self._grid.rank)

    @property
    def local_shape(self) -> tuple[int, ...]:
        return box_shape(self.indices)

    def index(self, axis: int) -> Array:
        """The global indices of `local` along an axis, as an operand of an entry-wise function."""
        own = self.indices[axis := self._checked_axis(axis)]
        shape = [-1 if k == axis else 1 for k in range(self.ndim)]
        return np.arange(own.start, own.stop, own.step).reshape(shape)

    @property
    def global_rows(self) -> Array:
        """The global row of each local one, as a column of integers."""
        return self.index(0)

    @property
    def global_cols(self) -> Array:
        """The global column of each local one, as a row of integers."""
        return self.index(1)

    def dims_over(self, axes: Iterable[int]) -> Dims:
        """The dimensions of the mesh that split these axes."""
        splitting = {dim for axis in axes for dim in self.layout.axes[axis].dims}
        return tuple(dim for dim in self.layout.mesh.dims if dim in splitting)

    def comm_over(self, axes: Iterable[int]) -> Communicator:
        """The ranks whose entries differ from this one's only along these axes."""
        return self._comm_along(self.dims_over(axes))

    @property
    def redundant_comm(self) -> Communicator:
        """The ranks that hold the same entries as this one, or terms of them."""
        return self._comm_along(replace(self.layout, partial=()).redundant_dims)

    def assign(self, array: Any) -> None:
        """Overwrite the entries from a whole array. Each rank reads only its own."""
        array = as_whole_array(array)
        if not np.can_cast(array.dtype, self.dtype, "same_kind"):
            raise TypeError(f"cannot assign an array of {array.dtype} to {self}; convert it first")
        if tuple(array.shape) != self._shape:
            raise ValueError(f"cannot assign an array of shape {array.shape} to {self}")
        if self.local.size:
            assign(self.local, as_array(array[as_slices(self.indices)]))

    @abstractmethod
    def like(self, *, shape: Sequence[int] | None = None, dtype: DTypeLike | None = None) -> Self:
        """Return an uninitialized array that lies like this one, and is not partial."""

    @abstractmethod
    def with_local(self, local: Array) -> Self:
        """Return a view that lies like this array, over other local entries."""

    @abstractmethod
    def mark_partial(self, dims: Dims) -> None:
        """Take the array for a sum over these dimensions of its mesh. A copy of it adds them up."""

    @abstractmethod
    def to_numpy(self) -> NDArray[Any]:
        """Gather the whole array, as a new one on every rank."""

    def gather(self) -> NDArray[Any]:
        """Like `to_numpy`, but for all ranks of the `whole` grid, even those outside a sub-grid."""
        grid = self._grid
        if grid.size == grid.whole.size:
            return self.to_numpy()
        array = self.to_numpy() if grid.in_grid else np.empty(self._shape, self.dtype, "F")
        grid.whole.comm.broadcast(array.T, grid.ranks[0])
        return array

    def _fit(self, source: DistArray) -> None:
        """Get ready to be overwritten by `source`, or raise if that is impossible."""
        if source.grid.whole is not self._grid.whole or source.shape != self._shape:
            raise ValueError(f"cannot copy {source} into {self}; they need one shape and one Grid")

    def _matrix_shape(self) -> tuple[int, ...]:
        if len(self._shape) != 2:
            raise AttributeError(f"{self} is no matrix, so it has no height or width; use shape")
        return self._shape

    def _twin(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def _checked_axis(self, axis: int) -> int:
        """Count an axis from 0, even if it is given from the end."""
        if not -self.ndim <= operator.index(axis) < self.ndim:
            raise ValueError(f"{self} has no axis {axis}")
        return int(axis % self.ndim)

    def _comm_along(self, dims: Dims) -> Communicator:
        group = self.layout.mesh.group(max(self._grid.rank, 0), dims)
        return self._grid.comm.seen(group, dims_name(dims))


def as_whole_array(array: Any) -> Any:
    """Convert to an array, unless each rank can slice it by itself, as it can a memory map."""
    if isinstance(array, Drawable):
        kind = type(array).__name__
        raise TypeError(f"this is a {kind} already; use its redistribute, or distmat.copy")
    require_unmasked(array)  # all of it, so that every rank refuses it
    return array if isinstance(getattr(array, "dtype", None), np.dtype) else as_array(array)


def checked_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    native = np.dtype(dtype).newbyteorder("=")
    if native.name in DTYPES or native.char in "FD":
        return native
    raise TypeError(
        f"a DistArray cannot hold {native}; use float32, float64, complex, an integer or bool"
    )
