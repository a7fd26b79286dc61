"""Residuals and orthogonality beside those of LAPACK in the same precision."""

import numpy as np
import pytest
import scipy.linalg

from distmat import STAR, VC, linalg
from tests.support.grids import on_grid, shape_id
from tests.support.linalg import (
    DTYPES,
    GRIDS,
    adjoint,
    assert_as_good,
    random,
    residual,
    skewness,
    spectra,
    spread,
    whole,
    wide,
    with_spectrum,
)

N = 37

pytestmark = [
    pytest.mark.usefixtures("reference_backend"),
    pytest.mark.parametrize("dtype", DTYPES),
    pytest.mark.parametrize("shape", GRIDS, ids=shape_id),
    pytest.mark.sweep(every=16),
]


def results(shape, function, *arrays, dist=()):
    """The gathered result, which all ranks must agree on. The arguments must stay as they were."""

    def work(grid):
        matrices = [spread(grid, x, *dist) for x in arrays]
        found = whole(function(*matrices))
        np.testing.assert_equal(whole(tuple(matrices)), arrays)
        return found

    first, *others = on_grid(shape, work)
    np.testing.assert_equal(others, [first] * len(others))
    return first


def general(dtype, m=N, n=N):
    named = spectra(min(m, n), dtype)
    return [with_spectrum(values, (m, n), dtype) for values in named.values()]


def needing_pivots(dtype):
    """Each leading block is singular, or nearly so."""
    a = random((N, N), dtype)
    a[: N // 2, : N // 2] *= np.finfo(dtype).eps
    a[0, 0] = 0
    return a


def test_cholesky(shape, dtype):
    for name in ("graded", "clustered"):
        a = with_spectrum(spectra(N, dtype)[name], (N, N), dtype, hermitian=True)
        ours, theirs = results(shape, np.linalg.cholesky, a), scipy.linalg.cholesky(a, lower=True)
        assert ours.dtype == dtype
        assert not np.triu(ours, 1).any()
        assert_as_good(*(residual(a, x, adjoint(x)) for x in (ours, theirs)), dtype)


def test_lu(shape, dtype):
    def factored(a):
        order = linalg.lu(a := a.copy())
        return order, a

    oblong = random((N, 20), dtype), random((20, N), dtype)
    for a in (needing_pivots(dtype), *oblong, *general(dtype)[:2]):
        (order, packed), k = results(shape, factored, a), min(a.shape)
        lower, upper = np.tril(packed, -1)[:, :k] + np.eye(len(a), k), np.triu(packed)[:k]
        # LAPACK compares complex numbers by |real| + |imaginary|.
        assert abs(lower).max() <= (np.sqrt(2) if np.iscomplexobj(a) else 1)
        assert_as_good(residual(a[order], lower, upper), residual(a, *scipy.linalg.lu(a)), dtype)


def test_solve_and_inv(shape, dtype):
    b = random((N, 3), dtype)
    for a in (needing_pivots(dtype), general(dtype)[0]):
        factors = scipy.linalg.lu_factor(a)
        found = results(shape, lambda a, b: (np.linalg.solve(a, b), np.linalg.inv(a)), a, b)
        for x, right in zip(found, (b, np.eye(N, dtype=dtype)), strict=True):
            ours, theirs = (
                np.linalg.norm(wide(a) @ x - right) / np.linalg.norm(a) / np.linalg.norm(x)
                for x in (x, scipy.linalg.lu_solve(factors, right))
            )
            assert_as_good(ours, theirs, dtype)


def test_qr(shape, dtype):
    for a in (*general(dtype)[:2], *general(dtype, 100, 7)[:2], random((20, N), dtype)):
        (q, r), theirs = results(shape, np.linalg.qr, a), scipy.linalg.qr(a, mode="economic")
        assert q.dtype == r.dtype == dtype
        assert not np.tril(r, -1).any()
        assert_as_good(residual(a, q, r), residual(a, *theirs), dtype)
        assert_as_good(skewness(q), skewness(theirs[0]), dtype)


def glued_wilkinson(dtype):
    """Pairs of eigenvalues agree to many digits, and then each pair comes three times."""
    d, e = np.tile(abs(np.arange(15.0) - 7), 3), np.where(np.arange(44) % 15 == 14, 1e-9, 1)
    return (np.diag(d) + np.diag(e, 1) + np.diag(e, -1)).astype(dtype)


def test_eigh(shape, dtype):
    cases = [with_spectrum(x, (N, N), dtype, hermitian=True) for x in spectra(N, dtype).values()]
    for a in (*cases, glued_wilkinson(dtype), (x := random((N, N), dtype)) + adjoint(x)):
        (w, q), (v, p) = results(shape, np.linalg.eigh, a), scipy.linalg.eigh(a, driver="evd")
        assert (w.dtype, q.dtype) == (v.dtype, p.dtype)
        assert (np.diff(w) >= 0).all()
        assert_as_good(residual(a, q * w, adjoint(q)), residual(a, p * v, adjoint(p)), dtype)
        assert_as_good(skewness(q), skewness(p), dtype)


def test_svd(shape, dtype):
    oblong = general(dtype, 100, 7)[0], general(dtype, 12, 20)[1]
    for a in (*general(dtype), *oblong):
        u, s, vh = results(shape, lambda a: np.linalg.svd(a, full_matrices=False), a)
        p, t, qh = scipy.linalg.svd(a, full_matrices=False)
        assert (u.dtype, s.dtype) == (p.dtype, t.dtype)
        assert (np.diff(s) <= 0).all()
        assert s[-1] >= 0
        assert_as_good(residual(a, u * s, vh), residual(a, p * t, qh), dtype)
        assert_as_good(skewness(u), skewness(p), dtype)
        assert_as_good(skewness(adjoint(vh)), skewness(adjoint(qh)), dtype)


def test_lstsq_loses_no_more_digits_than_the_condition_number_has(shape, dtype):
    values, x = spectra(7, dtype)["graded"], random((7, 2), dtype)
    a = with_spectrum(values, (100, 7), dtype)
    found, _, rank, _ = results(shape, np.linalg.lstsq, a, a @ x, dist=[(VC, STAR)])
    assert rank == 7
    assert residual(x, found) <= 4 * np.finfo(dtype).eps / values[-1]
