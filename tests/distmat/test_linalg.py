"""Each call of the linear algebra against NumPy's, in any distribution, size and orientation."""

import itertools

import numpy as np
import pytest
import scipy.linalg
from numpy.linalg import LinAlgError
from numpy.testing import assert_allclose, assert_equal

from distmat import CIRC, MC, MR, PAIRS, STAR, VC, VR, DistMatrix, DistVector, Grid, linalg
from dnnlib import lapack
from tests.support.grids import message_on_all_ranks, on_grid
from tests.support.linalg import adjoint, random, residual, skewness, spread, whole, with_spectrum

pytestmark = pytest.mark.usefixtures("reference_backend")

ORIENTED = {"normal": lambda x: x, "transpose": np.transpose, "adjoint": adjoint}
TRIANGLES = {"lower": np.tril, "upper": np.triu}


def close(found, expected):
    found = whole(found)
    assert np.shape(found) == np.shape(expected)
    assert_allclose(found, expected, 1e-9, 1e-11)


def positive(n, dtype=complex):
    return (x := random((n, n), dtype)) @ adjoint(x) + n * np.eye(n)


def only(uplo, a, offset=0):
    """NaN wherever the matrix must not be read."""
    return np.where(TRIANGLES[uplo](np.ones(a.shape), offset), a, np.nan)


@pytest.mark.parametrize("diag", ["non_unit", "unit"])
@pytest.mark.parametrize("orientation", ORIENTED)
@pytest.mark.parametrize("uplo", TRIANGLES)
@pytest.mark.parametrize("side", ["left", "right"])
def test_trsm_and_trmm(side, uplo, orientation, diag):
    a = random((19, 19), complex) / 8 + 2 * np.eye(19)
    b = random((19, 5) if side == "left" else (5, 19), complex)
    stored = only(uplo, a, 0 if diag == "non_unit" else -1 if uplo == "lower" else 1)
    meant = ORIENTED[orientation](np.nan_to_num(stored) + (diag == "unit") * np.eye(19))

    def work(grid):
        for call, factor in ((linalg.trmm, meant), (linalg.trsm, np.linalg.inv(meant))):
            x = spread(grid, b, align=(1, 2))
            call(side, uplo, orientation, diag, 2j, spread(grid, stored), x)
            close(x, 2j * (factor @ b if side == "left" else b @ factor))

    on_grid((2, 3), work)


@pytest.mark.parametrize("inner", [0, 11, 90])
@pytest.mark.parametrize("uplo", TRIANGLES)
def test_updates_of_a_triangle(uplo, inner, monkeypatch):
    monkeypatch.setattr("distmat.linalg.updates._STAIR", 2)
    (a, b), c = random((2, 14, inner), complex), positive(14)
    inside = TRIANGLES[uplo](np.ones(c.shape, bool))

    def work(grid):
        def check(call, arguments, beta, expected):
            result = spread(grid, c if beta else np.where(inside, np.nan, c), align=(1, 1))
            given = (spread(grid, x) if np.ndim(x) else x for x in arguments)
            call(uplo, *given, beta, result)
            close(result, np.where(inside, expected + beta * c, c))

        check(linalg.herk, ("normal", 2, a), 3, 2 * a @ adjoint(a))
        check(linalg.herk, ("adjoint", 2, a.T), 0, 2 * a.conj() @ a.T)
        check(linalg.syrk, ("normal", 2j, a), 1, 2j * a @ a.T)
        check(linalg.syrk, ("transpose", 1, a.T), 1j, a @ a.T)
        check(linalg.trrk, ("transpose", "adjoint", 3, a.T, b), 0, 3 * a @ adjoint(b))

    on_grid((2, 3), work)


@pytest.mark.parametrize("dist", PAIRS, ids=str)
@pytest.mark.sweep(every=5)
def test_work_in_place_takes_any_distribution_and_views(dist):
    a, b = positive(13), random((13, 2), complex)

    def work(grid):
        def within(x):
            outer = spread(grid, np.pad(x, 1, constant_values=7), dist)
            return outer, outer[1:-1, 1:-1]

        def check(outer, expected):
            assert outer.dist == dist
            close(outer, np.pad(expected, 1, constant_values=7))

        for uplo in TRIANGLES:
            outer, x = within(only(uplo, a))
            linalg.cholesky(uplo, x, block_size=3)
            check(outer, only(uplo, np.linalg.cholesky(a, upper=uplo == "upper")))
            for orientation, op in ORIENTED.items():
                outer, x = within(b)
                linalg.hpd_solve(uplo, orientation, spread(grid, only(uplo, a), dist), x)
                check(outer, np.linalg.solve(op(a), b))
        outer, x = within(general := random((13, 13), complex))
        order = linalg.lu(x)
        check(outer, scipy.linalg.lu_factor(general)[0])
        outer, x = within(b)
        linalg.permute_rows(x, order)
        check(outer, b[order])
        outer, x = within(general.T)
        linalg.qr(x.T)
        check(outer, np.linalg.qr(general, "raw")[0])

    on_grid((2, 3), work)


def test_apply_q():
    a, b = random((19, 11), complex), random((19, 19), complex)
    q = np.linalg.qr(a, "complete").Q

    def work(grid):
        scalars = linalg.qr(packed := spread(grid, a))
        for side, (orientation, op) in itertools.product(["left", "right"], ORIENTED.items()):
            linalg.apply_q(side, orientation, packed, scalars, x := spread(grid, b, align=(1, 0)))
            close(x, op(q) @ b if side == "left" else b @ op(q))

    on_grid((2, 2), work)


OF_SQUARES = """
np.linalg.solve(a, b) ; np.linalg.solve(a, b[:, 0]) ; np.linalg.solve(a, np.ones(len(a)))
np.linalg.solve(np.eye(len(a))[::-1], b) ; np.linalg.inv(a) ; np.linalg.det(a)
np.linalg.slogdet(a) ; np.linalg.cholesky(h) ; np.linalg.cholesky(h, upper=True)
np.linalg.eigvalsh(a) ; np.linalg.eigh(a, "U")[0] ; abs(np.linalg.eigh(a).eigenvectors)
np.linalg.svd(a, hermitian=True).S
"""
OF_ANY = """
np.linalg.qr(a) ; np.linalg.qr(a, "complete") ; np.linalg.qr(a, mode="r") ; np.linalg.qr(a, "raw")
np.linalg.svdvals(a) ; tuple(map(abs, np.linalg.svd(a, full_matrices=False)))
tuple(map(np.shape, np.linalg.svd(a))) ; np.linalg.pinv(a)
np.linalg.pinv(a, None) ; np.linalg.pinv(a, rtol=0.3) ; np.linalg.pinv(1.0 * a, rtol=None)
np.linalg.trace(a) ; np.linalg.diagonal(a, offset=1)
np.linalg.lstsq(a, b) ; np.linalg.lstsq(a, b[:, 1], rcond=0.3)
np.trace(a) ; np.trace(a, -1) ; np.diag(a) ; np.diagonal(a, 2) ; np.diag(a, -1)
np.diag(b[:, 0], 1) ; np.diag(b[:, 0], -2) ; np.tril(a) ; np.triu(a, 1) ; np.tril(a, k=-2)
"""
OF_FILLED = """
tuple(np.linalg.norm(a, p) for p in (None, 1, -1, 2, -2, np.inf, -np.inf, "fro", "nuc"))
np.linalg.norm(a, -1, (1, 0), True) ; np.linalg.matrix_norm(a, ord=2) ; np.linalg.matrix_rank(a)
np.linalg.cond(a) ; np.linalg.cond(a, -2) ; np.linalg.cond(h, 1) ; np.linalg.cond(h, "fro")
"""


def assert_same(found, expected, text):
    if isinstance(expected, tuple):
        assert getattr(found, "_fields", None) == getattr(expected, "_fields", None), text
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, text)
        return
    assert isinstance(found, DistMatrix) == (np.ndim(expected) == 2), text
    found, expected = np.asarray(whole(found)), np.asarray(expected)
    assert found.shape == expected.shape, text
    assert found.dtype == expected.dtype or expected.dtype.kind == "i", text
    tolerance = 1e-3 if expected.dtype.char in "fF" else 1e-9
    assert_allclose(found, expected, tolerance, tolerance, err_msg=text)


SIZES = [(11, 11), (1, 1), (40, 3), (2, 2), (9, 5), (3, 10), (0, 0), (4, 0), (0, 3), (7, 1), (1, 4)]


@pytest.mark.parametrize(("number", "size"), list(enumerate(SIZES * 3)), ids=str)
@pytest.mark.sweep(every=8)
def test_numpys_functions_give_numpys_results(number, size):
    dtype = [complex, float, np.float32, int, np.complex64][number % 5]
    a, b = (random(shape, dtype) for shape in (size, (size[0], 2)))
    a = (9 * random(size)).astype(int) if dtype is int else a
    arrays = {"a": a, "b": b, "h": positive(size[0], float if dtype is int else dtype)}
    lines = OF_ANY + OF_SQUARES * (size[0] == size[1]) + OF_FILLED * all(size)
    texts = [text.strip() for line in lines.splitlines() for text in line.split(";") if text]

    def work(grid):
        matrices = {k: spread(grid, x, PAIRS[number % len(PAIRS)]) for k, x in arrays.items()}
        for text in texts:
            assert_same(*(eval(text, {"np": np, **x}) for x in (matrices, arrays)), text)
        assert_equal({name: x.to_numpy() for name, x in matrices.items()}, arrays)

    on_grid([(2, 2), (1, 3), (2, 3), (3, 1)][number % 4], work, order=["column", "row"][number % 2])


@pytest.mark.parametrize("scale", [1e-300, 1e300, 0])
def test_spectra_at_the_ends_of_the_range(scale):
    a = positive(9, float) / 100

    def work(grid):
        w, q = whole(np.linalg.eigh(spread(grid, a * scale)))
        u, s, vh = whole(np.linalg.svd(spread(grid, a * scale)))
        assert_allclose([w, s[::-1]], [np.linalg.eigvalsh(a) * scale] * 2, 1e-13)
        assert max(map(skewness, (q, u, vh))) < 1e-14

    on_grid((1, 2), work)


@pytest.mark.parametrize("shape", [(6, 6), (7, 5), (30, 3)])
@pytest.mark.parametrize("exponent", [1020, -1060])
def test_the_scale_of_a_matrix_changes_no_rank_and_no_solution(shape, exponent):
    a = np.round(4 * random(shape)).clip(-7, 7) + 8

    def work(grid):
        scaled = spread(grid, np.ldexp(a, exponent))
        close(np.linalg.lstsq(scaled, scaled[:, 1])[0], np.eye(shape[1])[1])
        close(np.linalg.cond(scaled), np.linalg.cond(a))
        assert np.linalg.matrix_rank(scaled) == shape[1]
        close(abs(np.linalg.svd(scaled, False).Vh), abs(np.linalg.svd(a).Vh))
        if exponent > 0:
            close(np.ldexp(whole(np.linalg.pinv(scaled)), exponent), np.linalg.pinv(a))

    on_grid((1, 2), work)


def test_the_unread_triangle_does_not_set_the_scale():
    a = positive(5, float) * 1e-100

    def work(grid):
        stored = spread(grid, np.nan_to_num(only("lower", a), nan=1e300))
        assert np.linalg.matrix_rank(stored, hermitian=True) == 5
        close(np.linalg.pinv(stored, hermitian=True) @ a, np.eye(5))

    on_grid((1, 2), work)


def test_an_underflow_on_some_ranks_raises_on_none():
    a = random((9, 9)) * np.geomspace(1, 1e-300, 9)

    def work(grid):
        x = spread(grid, a)
        with np.errstate(all="raise"):
            found = np.linalg.svd(x).S, np.linalg.lstsq(x, x[0])[3]
        close(found, [np.linalg.svdvals(a)] * 2)

    on_grid((2, 2), work)


@pytest.mark.parametrize(
    "a",
    [
        np.eye(40),
        np.ones((40, 40)),
        np.diag(np.arange(40.0) % 7 - 3),
        np.eye(40, k=1) + np.eye(40, k=-1),
        np.outer(x := np.geomspace(1, 1e-150, 40), x) * positive(40, float),
    ],
)
def test_spectra_of_matrices_that_deflate(a):
    def work(grid):
        w, q = whole(np.linalg.eigh(spread(grid, a)))
        u, s, vh = whole(np.linalg.svd(spread(grid, upper := np.triu(a))))
        assert max(residual(a, q * w, q.T), residual(upper, u * s, vh)) < 1e-14
        assert max(map(skewness, (q, u, vh))) < 1e-14

    on_grid((2, 1), work)


@pytest.mark.parametrize(("height", "ranks"), [(3, 5), (7, 6), (50, 3), (50, 7)])
def test_tsqr_with_ranks_that_have_few_rows_or_none(height, ranks):
    a = random((height, 3), complex)

    def work(grid):
        q, r = linalg.tsqr(spread(grid, a, (VR, STAR), align=(1, 0)))
        assert q.dist == (VR, STAR)
        close(q @ r, a)
        assert skewness(q.to_numpy()) < 1e-15
        close(abs(r), abs(np.linalg.qr(a).R))

    on_grid((1, ranks), work)


def test_lstsq_of_deficient_rank_is_the_shortest_solution():
    a, b = with_spectrum([3, 2, 1], (15, 6), complex), random((15,), complex)
    for found in on_grid((2, 2), lambda grid: whole(np.linalg.lstsq(spread(grid, a), b))):
        for pair in zip(found, np.linalg.lstsq(a, b), strict=True):
            close(*pair)


@pytest.mark.parametrize(
    ("values", "iterates"),
    [(0.8 ** np.arange(130), True), (np.arange(130) < 2, True), (np.linspace(2, 1, 20), False)],
)
def test_truncated_svd(values, iterates, monkeypatch):
    a = with_spectrum(values * 1.0, (150, len(values)), complex)
    widths, decomposed = [], linalg.spectral.truncated.decomposed
    monkeypatch.setattr(
        linalg.spectral.truncated, "decomposed", lambda x: widths.append(x.width) or decomposed(x)
    )
    u, s, vh = on_grid((1, 2), lambda grid: whole(linalg.truncated_svd(spread(grid, a), 3)))[0]
    close(s, values[:3])
    close(a @ adjoint(vh), u * s)
    assert abs(adjoint(a) @ u - adjoint(vh) * s).max() < 4e-11 * s[0]
    assert max(skewness(u), skewness(adjoint(vh))) < 1e-14
    assert (len(values) not in widths) == iterates


@pytest.mark.parametrize("dist", [(MC, MR), (STAR, VC), (CIRC, CIRC)], ids=str)
def test_helpers(dist):
    x = np.arange(5.0)

    def work(grid):
        close(a := linalg.eye(4, grid, dist, width=5), np.eye(4, 5))
        linalg.index_dependent_fill(a, lambda i, j: np.hypot(x[i], j))
        linalg.shift_diagonal(a, 2.5, offset=1)
        close(a, np.hypot(x[:4, None], x) + 2.5 * np.eye(4, 5, 1))
        assert isinstance(linalg.diag(a), DistVector)
        close(linalg.diag(x, -1, grid=grid), np.diag(x, -1))

    on_grid((2, 2), work)


def test_a_partial_matrix_is_summed_and_an_operand_may_be_the_result():
    a = positive(10, float)

    def work(grid):
        terms = spread(grid, a / 2, (MC, STAR))
        terms.partial = MR
        close(np.linalg.cholesky(terms), np.linalg.cholesky(a))
        close(np.trace(terms), np.trace(a))
        close(np.linalg.svdvals(terms), np.linalg.svdvals(a))
        linalg.trsm("left", "lower", "normal", "non_unit", 1, x := spread(grid, a), x)
        close(x, np.linalg.solve(np.tril(a), a))

    on_grid((2, 2), work)


def test_scaled_rows_and_columns_are_not_taken_for_singular():
    a, scales = random((12, 12)), np.geomspace(1e-100, 1e100, 12)
    for scaled, b in ((a * scales, a.sum(1)), (a * scales[:, None], a.sum(1) * scales)):
        found = on_grid((2, 2), lambda g, a=scaled, b=b: whole(np.linalg.solve(spread(g, a), b)))
        assert_allclose(found[0], np.linalg.solve(scaled, b), 1e-9)


def test_a_singular_matrix_has_no_determinant_and_no_bound_on_its_condition():
    def work(grid):
        a = spread(grid, np.ones((5, 5)))
        assert np.linalg.slogdet(a) == (0, -np.inf)
        assert np.linalg.det(a) == 0
        assert np.linalg.cond(a, 1) == np.inf
        assert np.linalg.cond(a) > 1e15

    on_grid((1, 2), work)


NEED_FINITE = "cholesky inv det slogdet qr eigh eigvalsh svd svdvals pinv cond matrix_rank"


@pytest.mark.parametrize("name", NEED_FINITE.split())
@pytest.mark.parametrize(("place", "value"), [((9, 2), np.nan), ((10, 10), np.inf)])
def test_one_entry_that_is_not_finite_raises_on_all_ranks(name, place, value):
    (a := positive(11, float))[place] = value
    call = getattr(np.linalg, name)
    message = message_on_all_ranks(LinAlgError, lambda comm: call(spread(Grid(comm), a)))
    assert "finite" in message or "NaN" in message


SLIPS = [
    ("np.linalg.cholesky(a - 2 * linalg.eye(12, a.grid) * a)", LinAlgError, "definite.*row 0"),
    ("np.linalg.solve(a[[*range(11), 3]], a[0])", LinAlgError, "singular.*column 11"),
    ("np.linalg.inv(a * 0)", LinAlgError, "singular.*column 0"),
    ("np.linalg.solve(a, a[0] * np.nan)", LinAlgError, "NaN"),
    ("np.linalg.lstsq(a, a[0] * np.nan)", LinAlgError, "NaN"),
    ("np.linalg.solve(a[1:], a[1:])", LinAlgError, "square.*lstsq"),
    ("np.linalg.solve(a, a[1:])", ValueError, "needs 12 rows"),
    ("np.linalg.lstsq(a, a[1:])", LinAlgError, "12 rows in A, but 11"),
    ("np.linalg.eigh(a[0])", LinAlgError, "needs a matrix"),
    ("np.linalg.eigh(a, 'lower')", ValueError, "'L' or 'U'"),
    ("np.linalg.qr(a, 'economic')", ValueError, "'reduced' or"),
    ("np.linalg.norm(a, 3)", ValueError, "no norm of order 3"),
    ("np.linalg.norm(a[0], 3)", ValueError, "to_numpy"),
    ("np.linalg.norm(a, [2, -1][a.grid.rank % 2])", ValueError, "ord of norm"),
    ("np.linalg.cond(a, [2, 1][a.grid.rank % 2])", ValueError, "p of cond"),
    ("np.linalg.matrix_rank(a, a.grid.rank)", ValueError, "tol of matrix_rank"),
    ("np.linalg.pinv(a, 0.1, rtol=0.1)", ValueError, "not both"),
    ("np.linalg.lstsq(a, a, np.nan)", ValueError, "real number"),
    ("np.diag(a, 1.5)", TypeError, "whole number"),
    ("np.tril(a[0])", ValueError, "not a vector"),
    ("linalg.permute_rows(a, 3)", ValueError, "each of the 12 rows once"),
    ("linalg.apply_q('left', 'normal', a, [1j] * 12, a)", TypeError, "complex scalars"),
    ("np.linalg.eig(a)", TypeError, "to_numpy"),
    ("linalg.cholesky(a, 'lower')", TypeError, "DistMatrix.*not str"),
    ("linalg.cholesky('L', a)", ValueError, "'lower' or 'upper'"),
    ("linalg.cholesky(['lower', 'upper'][a.grid.rank % 2], a)", ValueError, "uplo of cholesky"),
    ("linalg.cholesky('lower', a.astype(int))", TypeError, "astype"),
    ("linalg.cholesky('lower', a.locked_view())", ValueError, "locked"),
    ("linalg.lu(a, block_size=0)", ValueError, "at least 1"),
    ("linalg.trsm('left', 'lower', 'normal', 'non_unit', 1, 0 * a, a)", LinAlgError, "entry 0"),
    ("linalg.trsm('right', 'lower', 'normal', 'unit', 1, a, a[:, 1:])", ValueError, "12 columns"),
    ("linalg.herk('lower', 'normal', 1, a[1:], 0, a)", ValueError, "orientation"),
    ("linalg.herk('lower', 'transpose', 1, a + 0j, 0, a + 0j)", ValueError, "use syrk"),
    ("linalg.permute_rows(a, [0] * 12)", ValueError, "each of the 12 rows once"),
    ("linalg.tsqr(a[1:])", ValueError, "tall"),
    ("linalg.truncated_svd(a, 13)", ValueError, "from 1 to 12"),
    ("linalg.svd(np.eye(2))", TypeError, "from_numpy"),
    ("linalg.index_dependent_fill(a, lambda i, j: np.ones(11)[i])", IndexError, "11"),
]


@pytest.mark.parametrize(("text", "kind", "words"), SLIPS)
def test_a_slip_gets_a_clear_error_on_all_ranks(text, kind, words):
    def work(grid):
        a = spread(grid, positive(12, float))
        with pytest.raises(kind, match=words):
            eval(text, {"np": np, "linalg": linalg, "a": a})
        close(a, positive(12, float))

    on_grid((2, 2), work)


def test_swaps_give_any_permutation(rng):
    for n in range(9):
        order, a = rng.permutation(n), random((n, 3))
        lapack.laswp(moved := a.copy(), order)
        assert_equal(moved, a[order])
