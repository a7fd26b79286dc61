"""The moves that blocked algorithms are made of: cut a panel, redistribute it, update the rest."""

from __future__ import annotations

import math

import dnnlib
from distmat.layout.distribution import CIRC, MC, MR, STAR, VC, VR, Dist, Pair
from distmat.matrix.matrix import DistMatrix
from distmat.matrix.summa import gemm
from distmat.transfer.redistribution import copy

_WIDEST = 256  # of a panel. A product that deep runs at the processor's peak


def panel_width(a: DistMatrix) -> int:
    """Choose the block size (`El::Blocksize`), so that a panel is small beside a rank's share."""
    return max(8, min(_WIDEST, int(min(a.shape) / (4 * math.sqrt(a.grid.size)))))


def gathered_width(a: DistMatrix) -> int:
    """Choose the block size of panels that go to one rank. One is no larger than its share."""
    return max(1, min(panel_width(a), a.width // a.grid.size))


def blocks(extent: int, width: int) -> list[slice]:
    return [slice(start, min(start + width, extent)) for start in range(0, extent, width)]


def finer(dist: Dist) -> Dist:
    """The distribution over all ranks that divides each rank's indices under MC or MR further."""
    return VC if dist is MC else VR


def moved(a: DistMatrix, dist: Pair, beside: DistMatrix | None = None) -> DistMatrix:
    """Return a copy in another distribution, aligned with `beside` or else with `a`."""
    copy(a, target := (a if beside is None else beside).like(dist, a.shape))
    return target


def on_one_rank(a: DistMatrix, turn: int) -> DistMatrix:
    """Return a copy as [CIRC,CIRC]. The ranks take turns, which evens out work and words."""
    return a.redistribute((CIRC, CIRC), root=turn % a.grid.size)


def update(alpha: complex, a: DistMatrix, b: DistMatrix, c: DistMatrix) -> None:
    """C += alpha·A·B for local matrices that line up, with no message (`El::LocalGemm`)."""
    dnnlib.gemm(alpha, a.local, b.local, 1, c.local, c.backend)


def conjugate(a: DistMatrix) -> DistMatrix:
    """Return the complex conjugate, which of a real matrix is the matrix itself."""
    return a.with_local(a.local.conj()) if a.dtype.kind == "c" else a


def oriented(a: DistMatrix, orientation: str) -> DistMatrix:
    return a if orientation == "normal" else a.T if orientation == "transpose" else conjugate(a.T)


def product(a: DistMatrix, b: DistMatrix) -> DistMatrix:
    """Return A·B, as `@` does, but through panels that shrink with a rank's share."""
    if STAR in a.dist:
        result: DistMatrix = a @ b
    else:
        result = a.like((MC, MR), (a.height, b.width))
        gemm(1, a, b, 0, result, block_size=2 * panel_width(a))
    return result
