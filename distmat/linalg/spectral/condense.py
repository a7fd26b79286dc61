"""Reflecting a square matrix to two diagonals (`El::HermitianTridiag` and `El::Bidiag`).

Each reflector depends on all before it, from both sides, so this goes column by column. Within a
panel the matrix is not updated. It is kept as A − L·Rᵀ, and L and R grow by two columns in each
step (Dongarra, Hammarling and Sorensen, "Block reduction of matrices to condensed forms", 1989).

A vector lies beside the rows of A, as [MC,STAR], or beside its columns, as [MR,STAR]. Here it is a
plain local array, since a message for each column leaves no time for more. The largest entry of A
must be near 1.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

import dnnlib
from distmat.linalg.factor import qr
from distmat.linalg.panels import blocks, panel_width
from distmat.linalg.structure import diagonal, on_diagonal
from distmat.matrix.matrix import DistMatrix
from dnnlib.core.placeholder import Array
from dnnlib.lapack import gemv

_WIDEST = 32  # of a panel. Each step reads all of L and R


class Reflectors(NamedTuple):
    """A unitary matrix that leaves the first `offset` rows alone, stored as `qr` stores its Q."""

    vectors: DistMatrix
    scalars: Array
    offset: int

    @classmethod
    def beside(cls, a: DistMatrix, offset: int) -> Reflectors:
        """Make room for the reflectors of a matrix's columns."""
        return cls(a.like(), np.zeros(a.height - offset, a.dtype), offset)

    def apply(self, b: DistMatrix) -> None:
        rows = slice(self.offset, None)
        qr.multiply(self.vectors.view(rows=rows), self.scalars, b.view(rows=rows))


def tridiagonalize(a: DistMatrix) -> tuple[Array, Array, Reflectors]:
    """Return the diagonals d and e of a real T, and Q, with A = Q·T·Qᴴ. Both triangles are read.

    With p = τ·A·v and w = p − ½·τ·(pᴴ·v)·v, a reflector from both sides gives A − v·wᴴ − w·vᴴ.
    """
    e, q = np.zeros(a.height - 1), Reflectors.beside(a, 1)
    for k in blocks(len(e), min(panel_width(a), _WIDEST)):
        now, transposed = _Deferred.pair(a, k, q.vectors)
        for j in range(k.stop - k.start):
            v, tau, e[k.start + j] = now.reflector(j, first=j + 1)
            q.scalars[k.start + j] = tau
            p_mr = tau * now.transposed_times(v.conj()).conj()
            v_mr, p = now.across(v), transposed.across(p_mr)
            (overlap,) = now.summed(np.array([(p.conj() * v).sum()]))
            w, w_mr = p - tau * overlap / 2 * v, p_mr - tau * overlap / 2 * v_mr
            now.subtract(v, w_mr.conj())
            now.subtract(w, v_mr.conj())
        now.catch_up()
    return diagonal(a).real.astype(float), e, q


def bidiagonalize(a: DistMatrix) -> tuple[Array, Array, Reflectors, Reflectors]:
    """Return the diagonal d and the one above it, e, of a real B, and Q and P, with A = Q·B·Pᵀ.

    Clearing a row of A is clearing a column of Aᵀ, so the two halves of a step are the same code.
    """
    diagonals = np.zeros(a.height), np.zeros(a.height - 1)
    q, p = Reflectors.beside(a, 0), Reflectors.beside(a.T, 1)
    for k in blocks(a.height, min(panel_width(a), _WIDEST)):
        sides = _Deferred.pair(a, k, q.vectors, p.vectors)
        for j in range(k.stop - k.start):
            for now, own, entries in zip(sides, (q, p), diagonals, strict=True):
                if k.start + j < len(entries):
                    v, tau, entries[k.start + j] = now.reflector(j, first=j + own.offset)
                    own.scalars[k.start + j] = tau
                    now.subtract(v, tau.conjugate() * now.transposed_times(v.conj()))
        sides[0].catch_up()
    return *diagonals, q, p


class _Deferred:
    """The matrix A − L·Rᵀ. Its transpose shares the terms, with L and R exchanged."""

    def __init__(self, a: DistMatrix, terms: list[Array], used: list[int], store: Any) -> None:
        self._a, self._local, self._store = a, a.local, store
        (self._left, self._right), self._used = terms, used
        self._rows, self._cols = a.indices
        self._col_comm, self._row_comm = a.col_comm, a.row_comm
        self._shared = on_diagonal(a)

    @classmethod
    def pair(cls, a: DistMatrix, k: slice, *stores: DistMatrix) -> tuple[_Deferred, _Deferred]:
        """Begin a panel of `a` and of its transpose. Their reflectors go to the `stores`."""
        a, first, *second = (
            x.view(slice(k.start, None), slice(k.start, None)) for x in (a, *stores)
        )
        terms = [np.empty((n, 2 * (k.stop - k.start)), a.dtype, "F") for n in a.local_shape]
        used = [0]
        return cls(a, terms, used, first), cls(a.T, terms[::-1], used, next(iter(second), None))

    def reflector(self, j: int, first: int) -> tuple[Array, Any, float]:
        """Return the v and τ that reflect column j, from row `first` on, to β·e₁, and that β."""
        x, (count,) = np.empty(len(self._rows), self._a.dtype), self._used
        if j in self._cols:
            own = self._cols.index(j)
            x = self._local[:, own] - gemv(self._left[:, :count], self._right[own, :count])
        self._row_comm.broadcast(x, self._a.col_owner(j))

        head = slice(
            *(len(range(self._rows.start, i, self._rows.step)) for i in (first, first + 1))
        )
        tail = x[head.stop :]
        alpha, squares = self.summed(np.array([x[head].sum(), (tail.conj() * tail).sum()]))
        beta = -math.copysign(math.hypot(abs(alpha), math.sqrt(squares.real)), alpha.real)
        limits = np.finfo(x.dtype)
        if abs(beta) < math.sqrt(limits.tiny / limits.eps):  # as good as 0, and squares underflow
            x[:], tau, beta = 0, x.dtype.type(0), 0.0
        else:
            x /= alpha - beta
            tau = (beta - alpha) / beta
        x[: head.stop], x[head] = 0, 1
        if j in self._cols:
            self._store.local[:, self._cols.index(j)] = x
        return x, tau, beta

    def transposed_times(self, v: Array) -> Array:
        """Return (A − L·Rᵀ)ᵀ·v, beside the columns."""
        left, right = (x[:, : self._used[0]] for x in (self._left, self._right))
        return self.summed(gemv(self._local.T, v) - gemv(right, gemv(left.T, v)))

    def across(self, v: Array) -> Array:
        """Move a vector from beside the rows to beside the columns."""
        moved, (rows, cols) = np.zeros(len(self._cols), v.dtype), self._shared
        moved[cols] = v[rows]
        return self.summed(moved)

    def summed(self, terms: Array) -> Array:
        """Add up over the ranks that divide the rows."""
        if self._col_comm.size > 1:
            self._col_comm.allreduce(terms)
        return terms

    def subtract(self, left: Array, right: Array) -> None:
        self._left[:, self._used[0]], self._right[:, self._used[0]] = left, right
        self._used[0] += 1

    def catch_up(self) -> None:
        left, right = (x[:, : self._used[0]] for x in (self._left, self._right))
        dnnlib.gemm(-1, left, right.T, 1, self._local, self._a.backend)
