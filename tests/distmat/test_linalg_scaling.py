"""What a rank receives and holds as the grid grows, and the linear algebra under real MPI."""

import numpy as np
import pytest

from distmat import STAR, VC, Grid, linalg, trace
from distmat.testing import assert_close
from tests.support.demands import CALLS, demands
from tests.support.grids import on_grid
from tests.support.linalg import adjoint, random, spread


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.drill
def test_words_fall_with_the_root_of_the_ranks_and_memory_with_the_ranks(name, reference_backend):
    """`make bench NAMES=linalg_scaling` goes on to 64 ranks, which takes minutes."""
    (words, memory), (more_words, more_memory) = (demands(name, p, n=128) for p in (4, 16))
    # The words are proportional to (r − 1)/r, which is 3/4 against 1/2. If they did not fall, the
    # first figure would double, and the second would quadruple.
    assert more_words < 1.6 * words
    assert more_memory < 1.6 * memory


def test_products_of_a_tall_matrix_leave_it_where_it_is(reference_backend):
    tall, x, y = random((600, 5)), random((5, 3)), random((600,))

    def work(grid):
        a = spread(grid, tall, (VC, STAR))
        b, gram = spread(grid, y[:, None], (VC, STAR))[:, 0], spread(grid, np.zeros((5, 5)))
        with trace() as t:
            found = a.T @ a, a @ x, a @ x[:, 0], x.T @ a.T, b @ a, *np.linalg.qr(a)
            fit = np.linalg.lstsq(a, b)[0]
            linalg.herk("lower", "adjoint", 1, a, 0, gram)
        expected = tall.T @ tall, tall @ x, tall @ x[:, 0], x.T @ tall.T, y @ tall
        for pair in zip(found, (*expected, *np.linalg.qr(tall)), strict=True):
            assert_close(*pair)
        assert_close(fit, np.linalg.lstsq(tall, y)[0])
        assert_close(gram, np.tril(expected[0]))
        assert max(event.bytes_received for event in t.events) <= 2 * 5 * 5 * 8

    on_grid((2, 3), work)


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_under_mpi_on_the_default_backend(comm, dtype):
    grid, x = Grid(comm), random((150, 150), dtype)
    a, h = spread(grid, x), spread(grid, x @ adjoint(x) + np.eye(150))
    assert_close(np.linalg.cholesky(h), np.linalg.cholesky(h.to_numpy()))
    assert_close(np.linalg.solve(a, h), np.linalg.solve(x, h.to_numpy()))
    assert_close(np.linalg.qr(a).R, np.linalg.qr(x).R)
    assert_close(np.linalg.qr(a[:, :9]).Q, np.linalg.qr(x[:, :9]).Q)
    w, q = np.linalg.eigh(h)
    assert_close(q * w @ q.conj().T, h)
    u, s, vh = np.linalg.svd(a)
    assert_close(u * s @ vh, x)
