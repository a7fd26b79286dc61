"""A mesh: ranks arranged along named dimensions. Pure arithmetic, with no communication."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

Dims: TypeAlias = tuple[str, ...]
"""Some dimensions of a mesh. Together they count like digits, the first one fastest."""

_COMBINED = {(): "STAR", ("MC", "MR"): "VC", ("MR", "MC"): "VR"}


def dims_name(dims: Dims) -> str:
    """Return Elemental's name for a list of dimensions."""
    return _COMBINED.get(dims, "×".join(dims))


def divisors(count: int) -> list[int]:
    return [k for k in range(1, count + 1) if count % k == 0]


@dataclass(frozen=True)
class Mesh:
    """Ranks that are arranged along named dimensions.

    `ranks` lists the rank at every point, with the first dimension running fastest.
    """

    dims: Dims
    shape: tuple[int, ...]
    ranks: tuple[int, ...]

    def size(self, dims: Iterable[str]) -> int:
        return math.prod(map(self._extents.__getitem__, dims))

    def index(self, rank: int, dims: Dims) -> int:
        """Return the place of `rank` among the ranks that differ from it only along `dims`."""
        point, index = self._points[rank], 0
        for dim in reversed(dims):
            extent = self._extents[dim]
            index = index * extent + point // self._steps[dim] % extent
        return index

    def __contains__(self, rank: int) -> bool:
        return rank in self._points

    def indices(self, dims: Dims) -> dict[int, int]:
        """Return the `index` of every rank."""
        if dims not in self._indices:
            self._indices[dims] = {rank: self.index(rank, dims) for rank in self.ranks}
        return self._indices[dims]

    def group(self, rank: int, dims: Dims) -> tuple[int, ...]:
        """The ranks that differ from `rank` only along `dims`, in the order of `index`."""
        corner = self._points[rank] - sum(self.index(rank, (d,)) * self._steps[d] for d in dims)
        points = [corner]
        for dim in dims:
            step = self._steps[dim]
            points = [point + k * step for k in range(self._extents[dim]) for point in points]
        return tuple(self.ranks[point] for point in points)

    def merged(self, dims: Dims, name: str) -> Mesh:
        """Return the mesh with these dimensions, which must be the first, as one of that name."""
        if dims != self.dims[: len(dims)]:
            raise ValueError(f"{dims} are not the first dimensions of {self.dims}")
        rest = slice(len(dims), None)
        merged = Mesh((name, *self.dims[rest]), (self.size(dims), *self.shape[rest]), self.ranks)
        return merged if dims else self

    def is_renaming_of(self, other: Mesh) -> bool:
        """Whether only the names differ, as they do if the same ranks split other axes."""
        same_places = (self.shape, self.ranks) == (other.shape, other.ranks)
        return same_places and self.dims[-1:] == other.dims[-1:] and self.dims != other.dims

    @cached_property
    def _extents(self) -> dict[str, int]:
        return dict(zip(self.dims, self.shape, strict=True))

    @cached_property
    def _steps(self) -> dict[str, int]:
        return {dim: math.prod(self.shape[:k]) for k, dim in enumerate(self.dims)}

    @cached_property
    def _points(self) -> dict[int, int]:
        return {rank: point for point, rank in enumerate(self.ranks)}

    @cached_property
    def _indices(self) -> dict[Dims, dict[int, int]]:
        return {}

    def __hash__(self) -> int:
        return hash((self.dims, self.shape))  # hashing thousands of ranks would slow every plan
