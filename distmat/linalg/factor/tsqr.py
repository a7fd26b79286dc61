"""The QR factorization of a tall matrix, whose rows stay where they are (`El::qr::ExplicitTS`).

Each rank factors its own rows. Then pairs of ranks stack their triangles and factor those, up a
binary tree. Q is the product of all these small factors, and is built on the way down. Only n×n
matrices travel, and it is as stable as Householder's method (Demmel, Grigori, Hoemmen and Langou,
"Communication-optimal parallel and sequential QR and LU factorizations", 2012).
"""

from __future__ import annotations

import numpy as np

import dnnlib
from distmat.comm.communicator import Communicator
from distmat.layout.distribution import MC, MR, STAR, VC, VR
from distmat.linalg import arguments
from distmat.linalg.factor import qr
from distmat.linalg.panels import moved, on_one_rank
from distmat.linalg.structure import triu
from distmat.matrix.matrix import DistMatrix
from distmat.transfer.redistribution import copy
from dnnlib import lapack
from dnnlib.core.placeholder import Array


def tsqr(a: DistMatrix) -> tuple[DistMatrix, DistMatrix]:
    """Return Q as [VC,STAR] and the square R, for a matrix that is no wider than tall.

    A rank needs room for a few matrices of R's size. A is left as it is.
    """
    (own,) = arguments.operands("tsqr", a)
    if a.height < a.width:
        raise ValueError(f"tsqr needs a tall matrix, not {a.height}×{a.width}; use np.linalg.qr")
    arguments.require_finite("tsqr", own := arguments.readable(own))
    q, r = _by_tree(own)
    return arguments.returned(q, a), arguments.returned(r, a)


def is_tall(a: DistMatrix) -> bool:
    """Whether each rank's share of the rows is larger than R."""
    return a.height >= 2 * a.grid.size * a.width


def thin_qr(a: DistMatrix) -> tuple[DistMatrix, DistMatrix]:
    """Return the Q and R of NumPy's mode "reduced", by the method that suits the shape."""
    if is_tall(a):
        return _by_tree(a)
    scalars = qr.factor(a := arguments.working_copy(a))
    return qr.explicit_q(a, scalars, len(scalars)), triu(a.view(rows=slice(len(scalars))))


class _Node:
    """The factorization of some blocks of rows, stacked."""

    def __init__(self, *parts: Array) -> None:
        self._first, self._v = len(parts[0]), np.asfortranarray(np.concatenate(parts))
        self._t = lapack.geqrt(self._v)
        self.r = np.triu(self._v[: len(self._t)])

    def times(self, c: Array) -> tuple[Array, Array]:
        """Return Q·C, as the rows of the first block and those of the other."""
        rows = np.zeros((len(self._v), c.shape[1]), c.dtype, "F")
        rows[: len(c)] = c
        lapack.gemqrt(self._v, self._t, rows)
        return rows[: self._first], rows[self._first :]


def _by_tree(a: DistMatrix) -> tuple[DistMatrix, DistMatrix]:
    """The first n rows join last, at the root. R then has the signs that LAPACK gives it."""
    q = arguments.working_copy(a, (VR if a.dist[0] is VR else VC, STAR))
    n, comm, rows = q.width, q.col_comm, q.local.copy("F")
    top, rest = q.view(rows=slice(n)), q.view(rows=slice(n, None))
    counts = [
        len(range((k - rest.col_align) % comm.size, rest.height, comm.size))
        for k in range(comm.size)
    ]
    spans = [2**level for level in range((comm.size - 1).bit_length())]

    nodes = [_Node(rest.local)]
    for span in spans:
        if (comm.rank + span) % (2 * span) == 0:
            _exchange(comm, comm.rank - span, nodes[-1].r, nodes[-1].r[:0])
        elif comm.rank % (2 * span) == 0 and (peer := comm.rank + span) < comm.size:
            theirs = np.empty((min(n, sum(counts[peer : peer + span])), n), a.dtype)
            _exchange(comm, peer, theirs[:0], theirs)
            nodes.append(_Node(nodes[-1].r, theirs))
        else:
            _exchange(comm, comm.rank, *[rest.local[:0]] * 2)

    r_circ, c = on_one_rank(top, 0), np.empty((len(nodes[-1].r), n), a.dtype)
    top_circ = r_circ.copy()
    if r_circ.participating:
        root = _Node(r_circ.local, nodes[-1].r)
        r_circ.local[...] = root.r
        top_circ.local[...], c = root.times(np.eye(n, dtype=a.dtype))

    for span in reversed(spans):
        if (comm.rank + span) % (2 * span) == 0:
            _exchange(comm, comm.rank - span, c[:0], c)
        elif comm.rank % (2 * span) == 0 and (peer := comm.rank + span) < comm.size:
            c, theirs = nodes.pop().times(c)
            _exchange(comm, peer, theirs, theirs[:0])
        else:
            _exchange(comm, comm.rank, c[:0], c[:0])
    rest.local[...] = nodes.pop().times(c)[0]
    copy(top_circ, top)
    _correct(r := moved(r_circ, (STAR, STAR)), q, rows)
    return q, moved(r, (MC, MR))


def _correct(r: DistMatrix, q: DistMatrix, rows: Array) -> None:
    """R += triu(Qᴴ·(A − Q·R)). Each level has rounded R, and this halves the worst residuals."""
    dnnlib.gemm(-1, q.local, r.local, 1, rows, q.backend)
    dnnlib.gemm(1, q.local.conj().T, rows, 0, change := np.empty_like(r.local), q.backend)
    q.col_comm.allreduce(change)
    r.local[...] += np.triu(change, 1) + np.diag(change.diagonal().real)


def _exchange(comm: Communicator, peer: int, send: Array, recv: Array) -> None:
    """Trade arrays with one rank, while the others trade with theirs."""
    sent, received = ([x.size * (k == peer) for k in range(comm.size)] for x in (send, recv))
    comm.alltoall(send, recv, sent, received)
