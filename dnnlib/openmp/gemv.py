"""Products of a few vectors with a large matrix, as in generating text a token at a time.

Their time is that of reading the matrix. So each thread reads one unbroken part of it, once, and
fetches the next rows while it uses these. A row is whichever axis of the matrix is contiguous:

- `dots` gives each row's dot product with each vector, so threads divide the results;
- `combinations` adds the rows up, weighted by each vector, so the threads' sums are added last.

A matrix here is (address, row step), and the vectors are the rows of one.
"""

from __future__ import annotations

import functools
from typing import Any

from numba import int64, types
from numba.core import cgutils
from numba.extending import intrinsic

from dnnlib.core.backend import Task
from dnnlib.core.blas import RowMajorProduct
from dnnlib.core.placeholder import Array, address
from dnnlib.openmp import scalar, team
from dnnlib.openmp.compiler import compile_body
from dnnlib.openmp.scalar import as_float, inline, like, outlined, pointer_like, size_of
from dnnlib.openmp.tiles import LINE
from dnnlib.openmp.vectors import I32, REGISTER, Vectors

# Where things lie in the block of words. A matrix takes two.
_SUMS, _STEP, _PARTS, _VECTORS, _ROWS, _WIDTH, _ALPHA = range(2, 9)
_X, _W, _Y = range(9, 15, 2)
_STRIP = 4  # rows that are used at once
_FEW, _SHORTEST, _LARGE = 8, 64, 2**15  # vectors; a side and the entries of the matrix


def suits(product: RowMajorProduct) -> bool:
    """Whether a few contiguous vectors meet a large matrix, which a BLAS would pack first."""
    m, n, k, a, b, c = product
    is_column = n == 1 == c.leading_dimension and (b.transposed or b.leading_dimension == 1)
    has_vectors = m < _FEW and not a.transposed if m <= n else is_column
    return has_vectors and min(max(m, n), k) >= _SHORTEST and max(m, n) * k >= _LARGE


def prepare(alpha: float, a: Array, b: Array, c: Array) -> Task:
    """Prepare c = alpha·a·b."""
    x, w, y = (a, b, c) if c.shape[0] <= c.shape[1] else (b.T, a.T, c.T)
    name, w = ("by_dots", w.T) if w.strides[0] == c.itemsize else ("by_combinations", w)
    threads, step = team.threads_for(w.size), -(-y.shape[1] * c.itemsize // LINE) * LINE
    words = [0, step, threads, len(x), *w.shape, team.float_word(alpha)]
    for matrix in x, w, y:
        words += [address(matrix), matrix.strides[0]]
    block = team.new_block(words, threads, (a, b, c))

    def body(name: str) -> Any:
        return compile_body(f"def body(words):\n    gemv.{name}(words, {c.dtype.name}(0))\n")

    launch = team.launcher(body(name), block, threads)
    if name == "by_dots":
        return launch
    add_up, nbytes = body("add_up"), threads * len(x) * step

    def run() -> None:
        block[_SUMS] = team.scratch(nbytes)
        launch()
        add_up(block)

    return run


@inline
def by_dots(words: Any, zero: Any) -> None:
    first, last = scalar.share(words, words[_ROWS], LINE // size_of(zero))
    w = words[_W] + first * words[_W + 1], words[_W + 1]
    x, y = (words[_X], words[_X + 1]), (words[_Y] + first * size_of(zero), words[_Y + 1])
    alpha = like(zero, as_float(words[_ALPHA]))
    dots(alpha, (words[_VECTORS], last - first, words[_WIDTH]), x, w, y)


@inline
def by_combinations(words: Any, zero: Any) -> None:
    """There is a sum for each thread that was asked for, though OpenMP may start fewer."""
    vectors, rows, parts = words[_VECTORS], words[_ROWS], words[_PARTS]
    for part in range(*scalar.share(words, parts, 1)):
        first, last = rows * part // parts, rows * (part + 1) // parts
        w = words[_W] + first * words[_W + 1], words[_W + 1]
        x = words[_X] + first * size_of(zero), words[_X + 1]
        y = words[_SUMS] + part * vectors * words[_STEP], words[_STEP]
        combinations(zero, (vectors, last - first, words[_WIDTH]), x, w, y)


@inline
def add_up(words: Any, zero: Any) -> None:
    alpha, width = like(zero, as_float(words[_ALPHA])), words[_WIDTH]
    for i in range(words[_VECTORS]):
        y = pointer_like(words[_Y] + i * words[_Y + 1], zero)
        for part in range(words[_PARTS]):
            own = pointer_like(words[_SUMS] + (part * words[_VECTORS] + i) * words[_STEP], zero)
            for j in range(width):
                y[j] = y[j] + alpha * own[j] if part else alpha * own[j]


@outlined
def dots(alpha: Any, sizes: Any, x: Any, w: Any, y: Any) -> None:
    """Set y = alpha·x·wᵀ, for `sizes` (vectors, rows of w, their width)."""
    (vectors, rows, width), zero, size = sizes, like(alpha, 0), size_of(alpha)
    lines, whole = width * size // LINE, rows - rows % _STRIP
    for top in range(0, rows, _STRIP):
        done = lines * LINE // size if top < whole else 0
        for i in range(vectors):
            own, results = x[0] + i * x[1], pointer_like(y[0] + i * y[1], zero)
            sums = _strip_dots(zero, lines if done else 0, own, w[0] + top * w[1], w[1])
            for r in range(min(_STRIP, rows - top)):
                total, row = sums[r], pointer_like(w[0] + (top + r) * w[1], zero)
                for j in range(done, width):
                    total = scalar.accumulate(total, row[j] * pointer_like(own, zero)[j])
                results[top + r] = alpha * total


@outlined
def combinations(zero: Any, sizes: Any, x: Any, w: Any, y: Any) -> None:
    """Set y = x·w, for `sizes` (vectors, rows of w, their width)."""
    (vectors, rows, width), size = sizes, size_of(zero)
    lines, whole = width * size // LINE, rows - rows % _STRIP
    for i in range(vectors):
        for j in range(width):
            pointer_like(y[0] + i * y[1], zero)[j] = zero
    for top in range(0, rows, _STRIP):
        done = lines * LINE // size if top < whole else 0
        for i in range(vectors):
            own, results = x[0] + i * x[1] + top * size, y[0] + i * y[1]
            if done:
                _strip_combination(zero, lines, own, w[0] + top * w[1], w[1], results)
            for r in range(min(_STRIP, rows - top) if done < width else 0):
                factor, row = (
                    pointer_like(own, zero)[r],
                    pointer_like(w[0] + (top + r) * w[1], zero),
                )
                for j in range(done, width):
                    pointer_like(results, zero)[j] += factor * row[j]


def _load_lines(v: Vectors, w: Any, step: Any, offset: Any) -> dict[tuple[int, int], Any]:
    """Load a cache line of each row of a strip, and ask for the same lines of the next strip."""
    starts = [v.at(v.at(w, offset), r, step) for r in range(_STRIP)]
    for start in starts:
        v.prefetch(v.at(start, _STRIP, step), cache=1)
    places = [(r, j) for r in range(_STRIP) for j in range(0, LINE, REGISTER)]
    return {(r, j): v.load(v.at(starts[r], j)) for r, j in places}


@intrinsic
def _strip_dots(typing: Any, zero: Any, lines: Any, x: Any, w: Any, step: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _, lines, x, w, step = args
        v, runs = Vectors(builder, context.get_value_type(zero), REGISTER), range(0, LINE, REGISTER)
        places = [(r, j) for r in range(_STRIP) for j in runs]
        sums = {place: cgutils.alloca_once_value(builder, v.type(None)) for place in places}
        with cgutils.for_range(builder, lines) as line:
            offset = builder.mul(line.index, line.index.type(LINE))
            for (r, j), row in _load_lines(v, w, step, offset).items():
                own = v.load(v.at(v.at(x, offset), j))
                builder.store(v.fma(own, row, builder.load(sums[r, j])), sums[r, j])
        totals = []
        for r in range(_STRIP):
            total = functools.reduce(builder.fadd, [builder.load(sums[r, j]) for j in runs])
            for power in reversed(range(v.lanes.bit_length() - 1)):
                swapped = v.shuffle(total, total, [j ^ 2**power for j in range(v.lanes)])
                total = builder.fadd(total, swapped)
            totals.append(builder.extract_element(total, I32(0)))
        return context.make_tuple(builder, signature.return_type, totals)

    return types.UniTuple(zero, _STRIP)(zero, int64, int64, int64, int64), emit


@intrinsic
def _strip_combination(
    typing: Any, zero: Any, lines: Any, x: Any, w: Any, step: Any, y: Any
) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _, lines, x, w, step, y = args
        v = Vectors(builder, context.get_value_type(zero), REGISTER)
        factors = [v.broadcast(v.at(x, r * zero.bitwidth // 8)) for r in range(_STRIP)]
        with cgutils.for_range(builder, lines) as line:
            offset = builder.mul(line.index, line.index.type(LINE))
            rows = _load_lines(v, w, step, offset)
            for j in range(0, LINE, REGISTER):
                total = v.load(place := v.at(v.at(y, offset), j))
                for r, factor in enumerate(factors):
                    total = v.fma(factor, rows[r, j], total)
                v.store(total, place)
        return context.get_dummy_value()

    return types.void(zero, int64, int64, int64, int64, int64), emit
