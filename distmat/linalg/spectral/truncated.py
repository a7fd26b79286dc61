"""The largest singular values and their vectors, from products with the matrix alone.

This is Golub and Kahan's bidiagonalization, by blocks and with restarts. Multiplying by A and Aᴴ in
turn builds a basis V that leans towards the leading right singular vectors. The decomposition of
the narrow A·V gives the best of them, and the next round starts from those.
"""

from __future__ import annotations

import numpy as np

from distmat.layout.distribution import STAR, VC
from distmat.linalg import arguments
from distmat.linalg.factor.tsqr import thin_qr
from distmat.linalg.panels import conjugate, oriented
from distmat.linalg.spectral.decompositions import SVDResult, decomposed
from distmat.matrix.matrix import DistMatrix
from distmat.matrix.reductions import norm
from distmat.matrix.sampling import gaussian
from distmat.matrix.summa import gemm

_SPARE, _DEPTH = 10, 5  # columns beyond those that are wanted, and blocks in a basis


@arguments.quietly
def truncated_svd(a: DistMatrix, k: int, tolerance: float | None = None) -> SVDResult:
    """Return the first k columns of U, singular values, and rows of Vᴴ. A stays where it is.

    It stops once ‖Aᴴ·uᵢ − σᵢ·vᵢ‖ ≤ tolerance·σ₁ for all of them. By default that is 4e-11 in double
    precision, and 2e-5 in single. Where the whole `svd` would be faster, it takes that.
    """
    (own,) = arguments.operands("truncated_svd", a)
    arguments.check_options("truncated_svd", own, k=k, tolerance=tolerance)
    if not arguments.is_count(k) or k > min(own.shape):
        raise ValueError(f"k must be a whole number from 1 to {min(own.shape)}, not {k!r}")
    if tolerance is not None and not 0 < tolerance < 1:
        raise ValueError(f"the tolerance must lie between 0 and 1, not {tolerance!r}")
    arguments.require_finite("truncated_svd", own := arguments.readable(own))
    tolerance = tolerance or float(np.finfo(own.dtype).eps) ** (2 / 3)
    own, exponent = arguments.within_range(own)
    u, s, vh = _iterated(own, k, tolerance) or decomposed(own)
    s = np.ldexp(s[:k], exponent)
    return SVDResult(arguments.returned(u[:, :k], a), s, arguments.returned(vh[:k], a))


def _iterated(a: DistMatrix, k: int, tolerance: float) -> SVDResult | None:
    width = k + _SPARE
    if 2 * width * _DEPTH > min(a.shape):
        return None
    gaussian(v := _columns(a, a.width, width), seed=0)
    for _ in range(4 * min(a.shape) // (width * _DEPTH)):
        left, right, images = list[DistMatrix](), list[DistMatrix](), []
        for step in range(_DEPTH):
            images.append(_times(a, _extend(right, v)))
            if step < _DEPTH - 1:
                v = _adjoint_times(a, _extend(left, images[-1]))
        u, s, wh = decomposed(_side_by_side(images))
        u, s = u[:, :width], s[:width]
        v = _times(_side_by_side(right), oriented(wh[:width], "adjoint"))
        errors = norm(_adjoint_times(a, u[:, :k]) - v[:, :k] * s[:k], axis=0)
        if errors.max() <= tolerance * s[0]:
            return SVDResult(u, s, oriented(v, "adjoint"))
    return None


def _columns(like: DistMatrix, height: int, width: int) -> DistMatrix:
    return like.like((VC, STAR), (height, width))


def _times(a: DistMatrix, x: DistMatrix) -> DistMatrix:
    gemm(1, a, x, 0, y := _columns(a, a.height, x.width))
    return y


def _adjoint_times(a: DistMatrix, x: DistMatrix) -> DistMatrix:
    return conjugate(_times(a.T, conjugate(x)))


def _side_by_side(parts: list[DistMatrix]) -> DistMatrix:
    whole = parts[0].like(shape=(parts[0].height, len(parts) * (width := parts[0].width)))
    for k, part in enumerate(parts):
        whole[:, k * width : (k + 1) * width] = part
    return whole


def _extend(basis: list[DistMatrix], block: DistMatrix) -> DistMatrix:
    """Append and return new orthonormal columns, with which the basis spans the block."""
    q, _ = thin_qr(_side_by_side([*basis, block]))
    basis.append(q[:, -block.width :].redistribute((VC, STAR)))
    return basis[-1]
