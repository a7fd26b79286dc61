"""The process grid (`El::Grid`)."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cache
from typing import Any, Literal

import numpy as np

from distmat.comm.communicator import OUTSIDE, Communicator
from distmat.comm.world import as_communicator, rank_state
from distmat.layout.mesh import Dims, Mesh, dims_name, divisors
from distmat.pictures import Drawable
from distmat.pictures.figure import Figure, grid_figure


class Grid(Drawable):
    """The ranks of `comm` (by default the world) as a height × width rectangle.

    Without a `height` it is Elemental's: the first divisor of the rank count p from ⌊√p⌋ up.
    Ranks fill it by columns, or by rows with `order="row"`. Making a grid sends nothing.
    As in Elemental, grids compare by identity: matrices that meet must share one object.
    A `subgrid` has some `ranks` of its `whole` grid.

    | communicator | members         | this rank is       |
    |--------------|-----------------|--------------------|
    | `mc_comm`    | its grid column | row                |
    | `mr_comm`    | its grid row    | col                |
    | `vc_comm`    | all             | row + height · col |
    | `vr_comm`    | all             | col + width · row  |
    | `md_comm`    | its diagonal    | its step along it  |

    >>> from distmat import simulate
    >>> simulate(6, lambda comm: Grid(comm, height=2).col)
    [0, 0, 1, 1, 2, 2]
    """

    def __init__(
        self,
        comm: Any = None,
        height: int | None = None,
        order: Literal["column", "row"] = "column",
    ) -> None:
        self.comm = as_communicator(comm)
        self.rank, self.size = self.comm.rank, self.comm.size
        if order not in ("column", "row"):
            raise ValueError(f"the grid's order must be 'column' or 'row', not {order!r}")
        if height is not None and not isinstance(height, int | np.integer):
            raise TypeError(f"the grid's height must be an integer, not {height!r}")
        heights = divisors(self.size)
        if height is None or height <= 0:
            elementals = min(h for h in heights if h >= math.isqrt(self.size))
            height = _chosen_height(self.size) or elementals
        if height not in heights:
            raise ValueError(
                f"a grid height of {height} does not divide {self.size} rank(s); "
                f"choose from {', '.join(map(str, heights))}"
            )
        self.height, self.width, self.order = int(height), self.size // int(height), order
        self.mesh, self.diagonal_mesh = _meshes(self.height, self.width, order)
        self.in_grid = self.rank != OUTSIDE
        self.row, self.col = (
            self.mesh.index(self.rank, (dim,)) if self.in_grid else OUTSIDE
            for dim in self.mesh.dims
        )
        self.whole, self.ranks = self, tuple(range(self.size))
        self._subgrids: dict[tuple[tuple[int, ...], int], Grid] = {}

    @classmethod
    def tall(cls, comm: Any = None) -> Grid:
        """The most nearly square grid that is at least as tall as wide."""
        comm = as_communicator(comm)
        squarest = min(h for h in divisors(comm.size) if h * h >= comm.size)
        return cls(comm, _chosen_height(comm.size) or squarest)

    @property
    def is_of_chosen_shape(self) -> bool:
        return self.height == _chosen_height(self.size)

    def subgrid(self, ranks: Iterable[int], height: int | None = None) -> Grid:
        """The grid of some of these ranks, by default as one column. Equal calls give one object.

        Every rank may call this. On the others it is not `in_grid`, and its arrays have no local
        entries. `copy` moves arrays between all grids that have the same `whole`.

        >>> from distmat import simulate
        >>> simulate(3, lambda comm: Grid(comm).subgrid([1, 2]).in_grid)
        [False, True, True]
        """
        ranks = list(ranks)
        if not ranks or len({*ranks}) < len(ranks) or not {*ranks} <= {*range(self.size)}:
            raise ValueError(
                f"a sub-grid needs distinct ranks from 0 to {self.size - 1}, not {ranks}"
            )
        whole, members = self.whole, tuple(self.ranks[rank] for rank in ranks)
        if (key := (members, height or len(ranks))) not in whole._subgrids:
            grid = Grid(whole.comm.seen(members, "sub-grid"), key[1])
            grid.whole, grid.ranks, whole._subgrids[key] = whole, members, grid
        return whole._subgrids[key]

    def comm_over(self, dims: Dims) -> Communicator:
        """The ranks that differ from this one only along these mesh dimensions."""
        mesh = self.mesh if set(dims) <= set(self.mesh.dims) else self.diagonal_mesh
        return self.comm.seen(mesh.group(max(self.rank, 0), dims), dims_name(dims))

    @property
    def mc_comm(self) -> Communicator:
        return self.comm_over(("MC",))

    @property
    def mr_comm(self) -> Communicator:
        return self.comm_over(("MR",))

    @property
    def vc_comm(self) -> Communicator:
        return self.comm_over(("MC", "MR"))

    @property
    def vr_comm(self) -> Communicator:
        return self.comm_over(("MR", "MC"))

    @property
    def md_comm(self) -> Communicator:
        return self.comm_over(("MD",))

    @property
    def md_perp_comm(self) -> Communicator:
        return self.comm_over(("MDPerp",))

    @property
    def vc_rank(self) -> int:
        return self.row + self.height * self.col

    @property
    def vr_rank(self) -> int:
        return self.col + self.width * self.row

    def __str__(self) -> str:
        return f"{self.height}x{self.width}"

    def _figure(self) -> Figure:
        return grid_figure(self.mesh, self.order)

    def __repr__(self) -> str:
        return f"Grid({self}, {self.order}-major, rank {self.rank})"


def choose_default_shape(height: int, width: int) -> None:
    """Make this the shape of all later grids of that many ranks which are given no height."""
    rank_state()["grid heights"] = {height * width: height}


def _chosen_height(size: int) -> int | None:
    heights: dict[int, int] = rank_state().get("grid heights", {})
    return heights.get(size)


@cache
def _meshes(height: int, width: int, order: str) -> tuple[Mesh, Mesh]:
    """The grid by rows and columns, and by its gcd(height, width) wrapped diagonals."""

    def rank(row: int, col: int) -> int:
        return row + height * col if order == "column" else col + width * row

    count, length = math.gcd(height, width), math.lcm(height, width)
    by_column = [rank(row, col) for col in range(width) for row in range(height)]
    by_diagonal = [rank(k % height, (d + k) % width) for d in range(count) for k in range(length)]
    return (
        Mesh(("MC", "MR"), (height, width), tuple(by_column)),
        Mesh(("MD", "MDPerp"), (length, count), tuple(by_diagonal)),
    )
