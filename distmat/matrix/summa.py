"""Distributed matrix products (`El::Gemm`), by the four SUMMA variants.

Each variant leaves one matrix where it is, moves panels of the others to meet it, and multiplies
locally (Schatz, van de Geijn and Poulson, "Parallel matrix multiplication: a systematic journey",
2016). A transpose is only a view here, [MC,MR]ᵀ being [MR,MC], so one derivation serves all four
orientations. Names carry their distribution: `a1_mc_star` is a panel of A as [MC,STAR].
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias

import dnnlib
from distmat.arguments import require_agreed
from distmat.elemental import ElementalMatrix, require_summed, require_writable, takes_vectors
from distmat.layout.distribution import MC, MR, STAR, VC, VR, Pair, layout_of
from distmat.layout.layout import Layout
from distmat.layout.mesh import Mesh
from distmat.layout.planner import Route
from distmat.matrix.level1 import exact_scalar, scale
from distmat.matrix.maps import entrywise_map
from distmat.transfer.redistribution import Matrix, copy, read_proxy, require_one_grid
from dnnlib.core.memory import overlap

Algorithm: TypeAlias = Literal["A", "B", "C", "dot"]

BLOCK_SIZE = 512
"""The default panel width. Narrower panels use less memory, and run the local Gemm below peak."""

_TWO_DIMENSIONAL = ((MC, MR), (MR, MC))


@takes_vectors
def gemm(
    alpha: complex,
    a: ElementalMatrix,
    b: ElementalMatrix,
    beta: complex,
    c: ElementalMatrix,
    trans_a: bool = False,
    trans_b: bool = False,
    algorithm: Algorithm | None = None,
    block_size: int = BLOCK_SIZE,
) -> None:
    """C = alpha·op(A)·op(B) + beta·C, for any distributions. All ranks must call it.

    `algorithm` names the matrix that stays put, or "dot" for a small C. By default it is the one
    that moves the fewest words. With beta = 0, C is never read.

    >>> from distmat import DistMatrix, Grid
    >>> a = DistMatrix.from_numpy([[1.0, 2.0]], Grid())
    >>> gemm(2.0, a, a.T, 0.0, c := a.like(shape=(1, 1)))
    >>> c.to_numpy().tolist()
    [[10.0]]
    """
    require_one_grid("gemm", a, b, c)
    require_agreed(c.grid, {"the alpha of gemm": alpha, "the beta of gemm": beta})
    if not {trans_a, trans_b} <= {False, True}:
        raise TypeError(f"trans_a and trans_b must be True or False, not {trans_a!r}, {trans_b!r}")
    a, b = a.T if trans_a else a, b.T if trans_b else b
    _check(a, b, c, algorithm, block_size)
    alpha, beta = exact_scalar(alpha, c), exact_scalar(beta, c)
    if alpha == 0:  # as in the BLAS, A and B are then not read
        scale(beta, c)
        return
    a, b = _apart_from(c, a), _apart_from(c, b)
    if algorithm is None and _is_local(a, b, c):
        dnnlib.gemm(alpha, a.local, b.local, beta, c.local, c.backend)
    else:
        variant = _VARIANTS[algorithm or _cheapest_algorithm(a, b, c)]
        variant(alpha, a, b, beta, c, block_size)


@takes_vectors
def local_product(a: Matrix, b: ElementalMatrix) -> Matrix:
    """Multiply [U,V] · [V,W] into [U,W] partial over V, with no communication (`El::LocalGemm`).

    Each rank multiplies what it has. Where V splits the inner index, that is one term of the sum.
    """
    require_one_grid("local_product", a, b)
    if not _conform(a, b):
        raise ValueError(
            f"local_product needs A's columns spread exactly as B's rows, not {a} and {b}; "
            "redistribute one of them, or use gemm"
        )
    product = type(a)(
        a.grid,
        (a.dist[0], b.dist[1]),
        a.dtype,
        shape=(a.height, b.width),
        align=(a.col_align, b.row_align),
        backend=a.backend,
    )
    product.partial = a.dist[1]
    dnnlib.gemm(1, a.local, b.local, 0, product.local, a.backend)
    return product


def _stationary_c(
    alpha: complex, a: Matrix, b: Matrix, beta: complex, c: Matrix, block_size: int
) -> None:
    """C[MC,MR] = Σₖ A₁[MC,STAR] · B₁[STAR,MR], over panels of the inner index."""
    if c.dist not in _TWO_DIMENSIONAL:
        c_mc_mr = c.like((MC, MR))
        _stationary_c(alpha, a, b, 0, c_mc_mr, block_size)
        _update(1, c_mc_mr, beta, c)
        return
    mc, mr = c.dist
    for k in _panels(a.width, block_size):
        a1_mc_star = read_proxy(a.view(cols=k), (mc, STAR), aligned_with=c)
        b1_star_mr = read_proxy(b.view(rows=k), (STAR, mr), aligned_with=c)
        dnnlib.gemm(alpha, a1_mc_star.local, b1_star_mr.local, beta, c.local, c.backend)
        beta = 1


def _stationary_a(
    alpha: complex, a: Matrix, b: Matrix, beta: complex, c: Matrix, block_size: int
) -> None:
    """C₁ = Σ_MR A[MC,MR] · B₁[MR,STAR], for each panel of columns."""
    a = read_proxy(a, _stationary_dist(a, 0))
    for j in _panels(c.width, block_size):
        b1_mr_star = read_proxy(b.view(cols=j), (a.dist[1], STAR), aligned_with=a)
        d1_mc_star = local_product(a, b1_mr_star)
        _update(alpha, d1_mc_star, beta, c.view(cols=j))


def _stationary_b(
    alpha: complex, a: Matrix, b: Matrix, beta: complex, c: Matrix, block_size: int
) -> None:
    """C₁ = Σ_MC A₁[STAR,MC] · B[MC,MR], for each panel of rows."""
    b = read_proxy(b, _stationary_dist(b, 1))
    for i in _panels(c.height, block_size):
        a1_star_mc = read_proxy(a.view(rows=i), (STAR, b.dist[0]), aligned_with=b)
        d1_star_mr = local_product(a1_star_mc, b)
        _update(alpha, d1_star_mr, beta, c.view(rows=i))


def _dot(alpha: complex, a: Matrix, b: Matrix, beta: complex, c: Matrix, block_size: int) -> None:
    """C₁₁ = Σ_VC A₁[STAR,VC] · B₁[VC,STAR], for each tile: every rank does a share of each dot."""
    a_star_vc = read_proxy(a, (STAR, VC))
    b_vc_star = read_proxy(b, (VC, STAR), aligned_with=a_star_vc)
    for i in _panels(c.height, block_size):
        for j in _panels(c.width, block_size):
            d11_star_star = local_product(a_star_vc.view(rows=i), b_vc_star.view(cols=j))
            _update(alpha, d11_star_star, beta, c.view(i, j))


_VARIANTS: dict[Algorithm, Callable[..., None]] = {
    "C": _stationary_c,
    "A": _stationary_a,
    "B": _stationary_b,
    "dot": _dot,
}


def _cheapest_algorithm(a: ElementalMatrix, b: ElementalMatrix, c: ElementalMatrix) -> Algorithm:
    """The variant whose redistributions bring the fewest words to the busiest rank."""
    outer = (a, 0), (b, 1), (c, None)
    matrices = (_Operand(_unaligned(m), m.shape, _stationary_dist(m, k)) for m, k in outer)
    return _cheapest(c.grid.mesh, *matrices)


class _Operand(NamedTuple):
    layout: Layout
    shape: tuple[int, int]
    stationary: Pair


@lru_cache(maxsize=1024)
def _cheapest(mesh: Mesh, a: _Operand, b: _Operand, c: _Operand) -> Algorithm:
    def words(a_as: Pair, b_as: Pair) -> int:
        product = layout_of(mesh, (a_as[0], b_as[1]), partial=a_as[1])
        routes = (
            Route(a.layout, layout_of(mesh, a_as), a.shape),
            Route(b.layout, layout_of(mesh, b_as), b.shape),
            Route(product, c.layout, c.shape),
        )
        return max(sum(route.words_to(rank) for route in routes) for rank in mesh.ranks)

    costs: dict[Algorithm, int] = {
        "C": words((c.stationary[0], STAR), (STAR, c.stationary[1])),
        "A": words(a.stationary, (a.stationary[1], STAR)),
        "B": words((STAR, b.stationary[0]), b.stationary),
        "dot": words((STAR, VC), (VC, STAR)),
    }
    return min(costs, key=costs.__getitem__)


def _unaligned(matrix: ElementalMatrix) -> Layout:
    return layout_of(matrix.layout.mesh, matrix.dist, root=matrix.root, partial=matrix.partial)


def is_long(matrix: ElementalMatrix, axis: int) -> bool:
    """Whether all ranks divide this axis, and each still has more of it than of the other."""
    is_divided = matrix.dist[axis] in (VC, VR) and matrix.partial is STAR
    return is_divided and matrix.shape[axis] >= matrix.grid.size * matrix.shape[1 - axis]


def _stationary_dist(matrix: ElementalMatrix, outer: int | None) -> Pair:
    """Where a matrix stays put. `outer` is the axis that an operand shares with C."""
    stays = matrix.dist in _TWO_DIMENSIONAL or (outer is not None and is_long(matrix, outer))
    return matrix.dist if stays else (MC, MR)


def _panels(extent: int, block_size: int) -> list[slice]:
    """Cut the inner index into panels. There is at least one, so that an empty one scales C."""
    return [slice(start, start + block_size) for start in range(0, max(extent, 1), block_size)]


def _update(alpha: complex, d: ElementalMatrix, beta: complex, c: ElementalMatrix) -> None:
    """C = alpha·D + beta·C. Bringing a partial D to C's distribution takes its sum."""
    if beta != 0:
        entrywise_map(lambda d, c: alpha * d + beta * c, d, c, out=c)
    elif alpha != 1:
        entrywise_map(lambda d: alpha * d, d, out=c)
    else:
        copy(d, c)


def _conform(a: ElementalMatrix, b: ElementalMatrix) -> bool:
    same_split = (a.width, a.dist[1], a.row_align) == (b.height, b.dist[0], b.col_align)
    on_grid = not a.layout.root and not b.layout.root
    return same_split and on_grid and a.partial is b.partial is STAR


def _is_local(a: ElementalMatrix, b: ElementalMatrix, c: ElementalMatrix) -> bool:
    """Whether each rank has the whole rows of A and columns of B that its part of C needs."""
    x, y, z = (matrix.layout.simplified() for matrix in (a, b, c))
    plain = not any(layout.root or layout.partial for layout in (x, y, z))
    return plain and z.axes == (x.axes[0], y.axes[1]) and not x.axes[1].dims + y.axes[0].dims


def _apart_from(c: ElementalMatrix, operand: Matrix) -> Matrix:
    """A copy of an operand that shares memory with C, which is written while it is still read."""
    if not overlap(operand.local, c.local):
        return operand
    duplicate = operand.T.like().T if operand._transposed else operand.like()
    duplicate.partial = operand.partial
    dnnlib.copy(operand.local, duplicate.local, c.backend)
    return duplicate


def _check(
    a: ElementalMatrix, b: ElementalMatrix, c: ElementalMatrix, algorithm: object, block_size: int
) -> None:
    if a.width != b.height or c.shape != (a.height, b.width):
        raise ValueError(
            f"gemm cannot multiply {a.height}×{a.width} by {b.height}×{b.width} into "
            f"{c.height}×{c.width} (sizes after transposing); check trans_a, trans_b and C's size"
        )
    if not a.dtype == b.dtype == c.dtype or c.dtype.kind == "b":
        raise TypeError(
            f"gemm needs one numeric dtype, not {a.dtype}, {b.dtype} and {c.dtype}; use astype"
        )
    if algorithm is not None and algorithm not in _VARIANTS:
        raise ValueError(f"unknown algorithm {algorithm!r}; choose from {', '.join(_VARIANTS)}")
    if block_size < 1:
        raise ValueError(f"block_size must be at least 1, not {block_size}")
    require_summed(c, "write a product to")
    require_writable(c, "write a product to")
