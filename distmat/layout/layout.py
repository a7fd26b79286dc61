"""The one layout model: which entries of an N-D array each rank of a mesh holds.

Along any axis a rank holds a Python `range` of global indices, and two ranges meet in a range.
So whatever two ranks must exchange is a plain slice of their local arrays.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TypeAlias

from distmat.layout.mesh import Dims, Mesh, dims_name

Box: TypeAlias = tuple[range, ...]
"""Global indices along each axis."""

NO_ENTRIES = slice(0, 0)


@dataclass(frozen=True)
class Cyclic:
    """A split that deals the indices of an axis out one by one.

    Index i belongs to position (i + align) mod the size of `dims`. No dims: the whole axis.
    """

    dims: Dims = ()
    align: int = 0

    def owned(self, extent: int, position: int, count: int) -> range:
        return range((position - self.align) % count, extent, count)

    stored = owned

    @property
    def bare(self) -> Cyclic:
        return self

    def __str__(self) -> str:
        return dims_name(self.dims) + (f"@{self.align}" if self.align else "")


@dataclass(frozen=True)
class Blocks:
    """A split of an axis into consecutive blocks.

    Position k owns bounds[k]:bounds[k + 1], and also stores copies `halo` wide on each side.

    With `spans`, it stores spans[k] instead, wherever those lie: just what a stencil's edge reads.
    """

    dims: Dims
    bounds: tuple[int, ...]
    halo: tuple[int, int] = (0, 0)
    spans: tuple[range, ...] = ()

    @classmethod
    def even(cls, dims: Dims, extent: int, count: int, halo: tuple[int, int] = (0, 0)) -> Blocks:
        """Split as distconv does: the first extent mod count blocks are one longer."""
        size, longer = divmod(extent, count)
        return cls(dims, tuple(k * size + min(k, longer) for k in range(count + 1)), halo)

    def owned(self, extent: int, position: int, count: int) -> range:
        return range(self.bounds[position], self.bounds[position + 1])

    def stored(self, extent: int, position: int, count: int) -> range:
        """The halo stops at the array's edges, and an empty block has none."""
        if self.spans:
            return self.spans[position]
        own = self.owned(extent, position, count)
        return own and range(max(own.start - self.halo[0], 0), min(own.stop + self.halo[1], extent))

    @property
    def bare(self) -> Blocks:
        """The same blocks, each storing only itself."""
        return Blocks(self.dims, self.bounds)

    def __str__(self) -> str:
        halo = ", edges" if self.spans else f", halo {self.halo}" if any(self.halo) else ""
        return f"blocks({dims_name(self.dims)}{halo})"


Split: TypeAlias = Cyclic | Blocks
WHOLE = Cyclic()


@dataclass(frozen=True)
class Layout:
    """How an array lies on a mesh. Each mesh dimension plays one of four parts:

    - it splits an axis;
    - it is `partial`: the array is the sum, still to be taken, of what its ranks hold;
    - it is in `root`: only the ranks at one coordinate hold anything (Elemental's CrossComm);
    - or it is redundant: its ranks hold copies.
    """

    mesh: Mesh
    axes: tuple[Split, ...]
    partial: Dims = ()
    root: tuple[tuple[str, int], ...] = ()

    def __post_init__(self) -> None:
        used = self._used
        if len(set(used)) < len(used) or not set(used) <= set(self.mesh.dims):
            raise ValueError(f"{self} must use each dimension of {self.mesh.dims} at most once")
        for split in self.axes:
            if isinstance(split, Blocks) and len(split.bounds) != self.mesh.size(split.dims) + 1:
                raise ValueError(f"{split} needs one more bound than it has ranks")

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.mesh, self.axes, self.partial, self.root))

    @property
    def split_dims(self) -> Dims:
        return tuple(dim for split in self.axes for dim in split.dims)

    @property
    def redundant_dims(self) -> Dims:
        return tuple(dim for dim in self.mesh.dims if dim not in self._used)

    @property
    def _used(self) -> Dims:
        return self.split_dims + self.partial + tuple(dim for dim, _ in self.root)

    def participates(self, rank: int) -> bool:
        return rank in self.mesh and all(self.mesh.index(rank, (d,)) == at for d, at in self.root)

    def owned(self, shape: Sequence[int], rank: int) -> Box:
        """The entries that `rank` is responsible for."""
        return tuple(split.owned(*place) for split, place in self._places(shape, rank))

    def stored(self, shape: Sequence[int], rank: int) -> Box:
        """The entries of `rank`'s local array: its own, and their halo."""
        return tuple(split.stored(*place) for split, place in self._places(shape, rank))

    def along_axes(
        self, shape: Sequence[int], ranks: Sequence[int], with_halo: bool
    ) -> list[list[range]]:
        """Return `owned` or `stored` for many ranks at once: for each axis, each rank's range."""
        absent = {rank for rank in ranks if not self.participates(rank)} if self.root else ()
        columns = []
        for split, extent in zip(self.axes, shape, strict=True):
            part, count = split.stored if with_halo else split.owned, self.mesh.size(split.dims)
            places = self.mesh.indices(split.dims)
            parts = {k: part(extent, k, count) for k in {places[rank] for rank in ranks}}
            columns.append([range(0) if r in absent else parts[places[r]] for r in ranks])
        return columns

    def _places(self, shape: Sequence[int], rank: int) -> list[tuple[Split, tuple[int, int, int]]]:
        if not self.participates(rank):
            return [(WHOLE, (0, 0, 1))] * len(shape)
        return [
            (split, (extent, self.mesh.index(rank, split.dims), self.mesh.size(split.dims)))
            for split, extent in zip(self.axes, shape, strict=True)
        ]

    @cached_property
    def bare(self) -> Layout:
        """The same layout without halos."""
        return replace(self, axes=tuple(split.bare for split in self.axes))

    @cached_property
    def T(self) -> Layout:
        """The layout of the array with its axes reversed."""
        return replace(self, axes=self.axes[::-1])

    def with_axes(self, splits: Mapping[int, Split]) -> Layout:
        return replace(self, axes=tuple(splits.get(k, split) for k, split in enumerate(self.axes)))

    def on(self, mesh: Mesh) -> Layout:
        """Return this layout on a mesh that differs only in the names of its dimensions."""
        names = dict(zip(self.mesh.dims, mesh.dims, strict=True))

        def renamed(dims: Dims) -> Dims:
            return tuple(names[dim] for dim in dims)

        axes = tuple(replace(split, dims=renamed(split.dims)) for split in self.axes)
        return Layout(mesh, axes, renamed(self.partial), tuple((names[d], k) for d, k in self.root))

    def simplified(self) -> Layout:
        """Drop the dimensions of size 1. On a p×1 grid, [MC,MR] and [VC,STAR] are then one."""

        def real(dims: Dims) -> Dims:
            return tuple(dim for dim in dims if self.mesh.size([dim]) > 1)

        axes = tuple(replace(s, dims=real(s.dims)) if real(s.dims) else WHOLE for s in self.axes)
        partial = tuple(dim for dim in real(self.mesh.dims) if dim in self.partial)
        root = tuple((dim, at) for dim, at in self.root if real((dim,)))
        return Layout(self.mesh, axes, partial, root)

    def __str__(self) -> str:
        partial = f" partial over {dims_name(self.partial)}" if self.partial else ""
        root = " at " + ", ".join(f"{dim}={at}" for dim, at in self.root) if self.root else ""
        return f"[{','.join(map(str, self.axes))}]{partial}{root}"


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def box_size(box: Box) -> int:
    return math.prod(map(len, box))


def as_slices(box: Box) -> tuple[slice, ...]:
    """Return the slices that take the entries `box` from the whole array."""
    return tuple(slice(part.start, part.stop, part.step) for part in box)


def intersect(a: Box, b: Box) -> Box:
    return tuple(map(common, a, b))


def common(a: range, b: range) -> range:
    """The indices in both, by the Chinese remainder theorem."""
    if not (a and b) or (b.start - a.start) % (divisor := math.gcd(a.step, b.step)):
        return range(0)
    if a.step == 1 and a.start <= b.start:  # a whole axis, as a rule
        return range(b.start, min(a.stop, b.stop), b.step)
    step = math.lcm(a.step, b.step)
    turns = (b.start - a.start) // divisor * pow(a.step // divisor, -1, b.step // divisor)
    lowest = max(a.start, b.start)
    return range(lowest + (a.start + turns * a.step - lowest) % step, min(a.stop, b.stop), step)


def locate(part: Box, within: Box) -> tuple[slice, ...]:
    """Return the slices that take the entries `part` from a local array that stores `within`."""
    return tuple(map(locate_range, part, within))


def locate_range(some: range, whole: range) -> slice:
    if not some:
        return NO_ENTRIES
    return slice(whole.index(some[0]), whole.index(some[-1]) + 1, some.step // whole.step)
