"""Elemental's names for the ways to spread a matrix axis, and the layouts they stand for."""

from __future__ import annotations

import enum
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

from distmat.layout.layout import Cyclic, Layout
from distmat.layout.mesh import Dims, Mesh


class Dist(enum.Enum):
    """How the indices of one axis are dealt out, like cards (`El::Dist`)."""

    MC = "MC"  # over a grid column: "matrix column"
    MR = "MR"  # over a grid row: "matrix row"
    VC = "VC"  # over all ranks, by columns: "vector, column-major"
    VR = "VR"  # over all ranks, by rows
    MD = "MD"  # over one wrapped diagonal of the grid
    STAR = "STAR"  # not at all: each rank has every index
    CIRC = "CIRC"  # not at all: one rank has the whole matrix

    __hash__ = object.__hash__  # an enum's own is slow, and every cached layout is found by it

    @cached_property
    def dims(self) -> Dims:
        """The dimensions of the mesh that it deals over. MC, MR and MD each name their own."""
        return {VC: ("MC", "MR"), VR: ("MR", "MC"), STAR: (), CIRC: ()}.get(self, (self.name,))

    @cached_property
    def coarse(self) -> Dist:
        """The distribution that this one splits further (`El::Partial`)."""
        return {VC: MC, VR: MR}.get(self, self)

    def __repr__(self) -> str:
        return self.name

    __str__ = __repr__


MC, MR, VC, VR, MD, STAR, CIRC = Dist

Pair: TypeAlias = tuple[Dist, Dist]
"""How a column is spread (so: the row index), then how a row is (the column index)."""

PAIRS: tuple[Pair, ...] = (
    (MC, MR),
    (MR, MC),
    *(pair for dist in (MC, MR, VC, VR, MD) for pair in ((dist, STAR), (STAR, dist))),
    (STAR, STAR),
    (CIRC, CIRC),
)


def pair_name(pair: Pair) -> str:
    return f"[{pair[0]},{pair[1]}]"


def as_pair(pair: Any) -> Pair:
    if isinstance(pair, tuple | list) and tuple(pair) in PAIRS:
        return pair[0], pair[1]
    raise ValueError(
        f"{pair!r} is not a distribution; pass one of Elemental's pairs, such as (MC, MR): "
        + " ".join(map(pair_name, PAIRS))
    )


def cross_dims(pair: Pair) -> Dims:
    """The dimensions along which the root picks the ranks that hold the matrix."""
    return ("MDPerp",) if MD in pair else VC.dims if CIRC in pair else ()


@lru_cache(maxsize=4096)
def layout_of(
    mesh: Mesh, pair: Pair, align: tuple[int, int] = (0, 0), root: int = 0, partial: Dist = STAR
) -> Layout:
    """Return a pair's layout.

    An MD pair needs the grid's diagonal mesh, and others the plain one.
    """
    axes = tuple(Cyclic(dist.dims, offset) for dist, offset in zip(pair, align, strict=True))
    coordinates = []
    for dim in cross_dims(pair):
        root, at = divmod(root, mesh.size([dim]))
        coordinates.append((dim, at))
    return Layout(mesh, axes, partial.dims, tuple(coordinates))
