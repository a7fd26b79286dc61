"""Products with one short side, such as those of a dense layer on a mini-batch.

A BLAS packs both operands before it multiplies. With few samples, packing the weights takes as
long as using them. Here only the small operand is packed, and the large one streams past it once:

- `stream_a` takes a few rows of a large A at a time, along the whole of a small B;
- `stream_b` takes a few rows of a large B at a time, from left to right, for all of a small A;
- `stream_to_map` makes a few rows of a large C at a time, and hands them to an entry-wise map.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numba import int64

from dnnlib.core.backend import Task
from dnnlib.core.blas import RowMajorProduct, row_major_product
from dnnlib.core.dtypes import BLAS_TYPES, working_precision
from dnnlib.core.placeholder import Array, address
from dnnlib.expression import Formula
from dnnlib.openmp import loops, scalar, team
from dnnlib.openmp.compiler import compile_body
from dnnlib.openmp.scalar import inline, like, outlined, pointer, pointer_like, size_of
from dnnlib.openmp.team import HEADER_WORDS
from dnnlib.openmp.tiles import LINE, ROWS, addresses, multiply, transpose
from dnnlib.openmp.vectors import REGISTER

# Where things lie in the block of words. A matrix takes three: its address, and two strides.
_SCRATCH, _OWN, _STAGE, _M, _N, _K, _DEPTH, _ALPHA, _BETA, _MULTIPLY, _TRANSPOSE = range(2, 13)
_A, _B, _C = range(13, 22, 3)
_MAP, _STREAMS, _MAP_WORDS, _FIRST_MAP_WORD = range(22, 26)
_CHUNK = 16 * ROWS  # rows of a large A whose results are gathered before they are stored
_FEW_TERMS = 256  # in each sum of a product that goes to a map
_SHALLOWEST, _CACHED = 256, 2**18  # terms of a sum at a time, and bytes of B that stay in cache


def suits(product: RowMajorProduct) -> bool:
    """Whether this beats the BLAS and oneDNN, which has been measured with AVX2 only."""
    short, long = sorted((product.m, product.n))
    return REGISTER == 32 and 8 <= short <= 128 <= min(long, product.k) and long >= 2 * short


def prepare_with_map(
    a: Array,
    b: Array,
    c: Array,
    formula: Formula,
    operands: Sequence[Any],
    outputs: Sequence[Array],
) -> Task | None:
    """Prepare a product of few terms, whose rows go to a map as they are made, and not to `c`."""
    if c.dtype not in BLAS_TYPES or row_major_product(a, b, c) is None or REGISTER != 32:
        return None
    if c.itemsize not in a.strides or c.itemsize not in b.strides:  # a vector with a stride
        return None
    precision = working_precision([*operands, *outputs])
    if (found := loops.planned(formula, operands, outputs, None, c.shape, precision)) is None:
        return None
    (plan, words), size = found, c.itemsize
    a, b, c = (a, b, c) if c.strides[1] == size else (b.T, a.T, c.T)
    (m, k), n = a.shape, b.shape[1]
    if len(plan.extents) > 1 or min(m, n) < 64 or k > _FEW_TERMS:
        return None
    width = -(-n * size // LINE) * LINE
    own = ROWS * width + _CHUNK * (k * size + LINE) + 8 * (team.HEADER_WORDS + len(words)) + LINE
    more = [team.address_of(plan.body), len(plan.strides), len(words), *words]
    return _task("stream_to_map", (1.0, a, b, 0.0, c), k, k * width, own, more, (operands, outputs))


def prepare(alpha: float, a: Array, b: Array, beta: float, c: Array) -> Task:
    """Prepare a product. Each matrix needs a contiguous axis."""
    if a.size > b.size:
        a, b, c = b.T, a.T, c.T
    size = c.itemsize
    if not (streams_b := b.strides[1] == c.strides[1] == size):
        a, b, c = b.T, a.T, c.T
    (m, k), n = a.shape, b.shape[1]
    width = -(-n * size // LINE) * LINE
    if streams_b:
        depth = min(k, _SHALLOWEST)
        shared, own = 0, m * (depth * size + 2 * LINE) + depth * LINE
    else:
        depth = min(k, max(_CACHED // width, _SHALLOWEST))
        shared, own = k * width, _CHUNK * (width + depth * size + 2 * LINE)
    return _task(
        "stream_b" if streams_b else "stream_a", (alpha, a, b, beta, c), depth, shared, own
    )


def _task(
    name: str,
    product: tuple[Any, ...],
    depth: int,
    shared: int,
    own: int,
    more: Sequence[int] = (),
    arrays: object = None,
) -> Task:
    """Bind a kernel whose threads have `shared` bytes for a packed B, and some of their `own`."""
    alpha, a, b, beta, c = product
    (m, k), n = a.shape, b.shape[1]
    own, threads = -(-own // LINE) * LINE, team.threads_for(m * n * k // 32)
    words = [0, own, 0, m, n, k, depth, *map(team.float_word, (alpha, beta))]
    words += addresses(c.dtype.name, LINE)
    for x in (a, b, c):
        words += [address(x), *x.strides]
    body = compile_body(f"def body(words):\n    thin.{name}(words, {c.dtype.name}(0))\n")
    block = team.new_block([*words, *more], threads, (product, arrays))
    launch, nbytes = team.launcher(body, block, threads), shared + threads * own

    def run() -> None:
        block[_SCRATCH] = team.scratch(nbytes)
        for block[_STAGE] in (0, 1) if shared else (1,):
            launch()

    return run


@inline
def stream_a(words: Any, zero: Any) -> None:
    size, n, k = size_of(zero), words[_N], words[_K]
    lanes = LINE // size
    panels = (n + lanes - 1) // lanes
    if words[_STAGE] == 0:
        _pack_b(words, zero)
        return
    own = words[_SCRATCH] + panels * k * LINE + scalar.thread_number(words) * words[_OWN]
    is_direct = words[_C + 2] == size and n % lanes == 0
    start, stop = scalar.share(words, words[_M], lanes)
    for top in range(start, stop, _CHUNK):
        rows = min(_CHUNK, stop - top)
        c = (_at(words, _C, top, 0)[0], words[_C + 1]) if is_direct else (own, (panels + 1) * LINE)
        for first in range(0, k, words[_DEPTH]):
            depth = min(words[_DEPTH], k - first)
            a = _at(words, _A, top, first)
            if a[2] != size:
                a = _packed_rows(words, zero, a, rows, depth, own + _CHUNK * (panels + 1) * LINE)
            factors = _factors(words, first, is_direct)
            for i in range(0, rows, ROWS):
                count = min(ROWS, rows - i)
                strip = a[0] + i * a[1], a[1], a[2]
                for p in range(panels):
                    b = words[_SCRATCH] + (p * k + first) * LINE, LINE
                    ahead = strip[0] + (ROWS + p % ROWS) * a[1], size
                    y = c[0] + i * c[1] + p * LINE, c[1]
                    multiply(words[_MULTIPLY], (count, 1, depth), strip, b, y, factors, ahead)
        if not is_direct:
            _store(words, zero, (c[0], c[1], size), _at(words, _C, top, 0), rows, n)


@inline
def stream_to_map(words: Any, zero: Any) -> None:
    """While some rows of C are computed, the map's other arrays are fetched for just those."""
    size, n, k = size_of(zero), words[_N], words[_K]
    panels = (n * size + LINE - 1) // LINE
    if words[_STAGE] == 0:
        _pack_b(words, zero)
        return
    sums = words[_SCRATCH] + panels * k * LINE + scalar.thread_number(words) * words[_OWN]
    block = sums + (ROWS * panels + 1) * LINE
    given, count = pointer(block + 8 * HEADER_WORDS, int64), words[_MAP_WORDS]
    for i in range(-HEADER_WORDS, count):
        given[i] = words[_FIRST_MAP_WORD + i] if i >= 0 else 0  # so the map divides nothing
    start, stop = scalar.share(words, words[_M], LINE // size)
    for top in range(start, stop, _CHUNK):
        rows = min(_CHUNK, stop - top)
        a = _packed_rows(
            words, zero, _at(words, _A, top, 0), rows, k, block + 8 * (HEADER_WORDS + count)
        )
        for i in range(0, rows, ROWS):
            few, fetched = min(ROWS, rows - i), 0
            given[0] = few * n
            for s in range(1, 2 * words[_STREAMS], 2):
                first = words[_FIRST_MAP_WORD + s]
                given[s] = sums if first == words[_C] else first + (top + i) * n * given[s + 1]
                fetched += given[s + 1] != 0 and given[s] != sums
            strip, factors = (a[0] + i * a[1], a[1], a[2]), (1.0, 0.0)
            left = panels - 1  # goes first, since it may spill into the next row
            b, c = (words[_SCRATCH] + left * k * LINE, LINE), (sums + left * LINE, n * size)
            multiply(words[_MULTIPLY], (few, 1, k), strip, b, c, factors, b)
            for s in range(1, 2 * words[_STREAMS], 2):  # each array has its part of the panels
                if given[s + 1] and given[s] != sums:
                    part, fetched = left // fetched, fetched - 1
                    left -= part
                    b, c = (words[_SCRATCH] + left * k * LINE, LINE), (sums + left * LINE, n * size)
                    ahead = given[s], min(few * n * size // max(part * k, 1) + 1, LINE)
                    multiply(words[_MULTIPLY], (few, part, k), strip, b, c, factors, ahead)
            scalar.call(words[_MAP], (block,))


@inline
def _pack_b(words: Any, zero: Any) -> None:
    lanes, n, k = LINE // size_of(zero), words[_N], words[_K]
    for p in range(*scalar.share(words, (n + lanes - 1) // lanes, 1)):
        source, packed = _at(words, _B, 0, p * lanes), words[_SCRATCH] + p * k * LINE
        _pack_panel(words, zero, source, k, min(lanes, n - p * lanes), packed)


@inline
def stream_b(words: Any, zero: Any) -> None:
    size, m, k = size_of(zero), words[_M], words[_K]
    lanes = LINE // size
    start, stop = scalar.share(words, words[_N], lanes)
    panel = words[_SCRATCH] + scalar.thread_number(words) * words[_OWN]
    edge = panel + words[_DEPTH] * LINE  # the results of a last panel that is not whole
    for first in range(0, k if start < stop else 0, words[_DEPTH]):
        depth = min(words[_DEPTH], k - first)
        a = _packed_rows(words, zero, _at(words, _A, 0, first), m, depth, edge + m * LINE)
        for left in range(start, stop, lanes):
            source, is_whole = _at(words, _B, first, left), left + lanes <= stop
            _pack_panel(words, zero, source, depth, min(lanes, stop - left), panel)
            place = (first, left + lanes) if left + lanes < stop else (first + depth, start)
            ahead = _at(words, _B, place[0], place[1])[0], source[1]
            c = (_at(words, _C, 0, left)[0], words[_C + 1]) if is_whole else (edge, LINE)
            factors = _factors(words, first, is_whole)
            multiply(words[_MULTIPLY], (m, 1, depth), a, (panel, LINE), c, factors, ahead)
    rest = stop % lanes if start < stop else 0
    if rest:
        _store(words, zero, (edge, LINE, size), _at(words, _C, 0, stop - rest), m, rest)


@inline
def _at(words: Any, matrix: int, i: int, j: int) -> tuple[int, int, int]:
    """The matrix from this entry on, as an address and two strides."""
    down, across = words[matrix + 1], words[matrix + 2]
    return words[matrix] + i * down + j * across, down, across


@inline
def _factors(words: Any, first: int, is_direct: bool) -> tuple[Any, Any]:
    """Alpha and beta for the terms from `first` on. A sum outside C gets those in `_store`."""
    alpha = scalar.as_float(words[_ALPHA]) if is_direct else 1.0
    beta = 1.0 if first else scalar.as_float(words[_BETA]) if is_direct else 0.0
    return alpha, beta


@outlined
def _pack_panel(words: Any, zero: Any, source: Any, depth: int, columns: int, target: int) -> None:
    """Copy some columns into runs of one line each, which zeros fill up."""
    size = size_of(zero)
    lanes = LINE // size
    if columns == lanes and source[2] == size:
        for k in range(depth):
            scalar.copy_line(source[0] + k * source[1], target + k * LINE)
        return
    y = pointer_like(target, zero)
    for entry in range(depth * lanes if columns < lanes else 0):
        y[entry] = zero
    _copy(words, zero, source, (target, LINE, size), depth, columns)


@inline
def _packed_rows(words: Any, zero: Any, source: Any, rows: int, depth: int, target: int) -> Any:
    """Copy rows to contiguous places that do not compete for the same sets of the cache."""
    packed = target, depth * size_of(zero) + LINE, size_of(zero)
    _copy(words, zero, source, packed, rows, depth)
    return packed


@outlined
def _copy(words: Any, zero: Any, source: Any, target: Any, rows: int, columns: int) -> None:
    size = size_of(zero)
    if source[2] == size:
        for i in range(rows):
            x = pointer_like(source[0] + i * source[1], zero)
            y = pointer_like(target[0] + i * target[1], zero)
            for j in range(columns):
                y[j] = x[j]
        return
    transpose(words[_TRANSPOSE], (source[0], source[2]), (target[0], target[1]), columns, rows)


@outlined
def _store(words: Any, zero: Any, sums: Any, c: Any, rows: int, columns: int) -> None:
    alpha = like(zero, scalar.as_float(words[_ALPHA]))
    beta = like(zero, scalar.as_float(words[_BETA]))
    if alpha == 1 and beta == 0 and c[1] == size_of(zero):
        transpose(words[_TRANSPOSE], (sums[0], sums[1]), (c[0], c[2]), rows, columns)
        return
    for j in range(columns):
        for i in range(rows):
            y = pointer_like(c[0] + i * c[1] + j * c[2], zero)
            new = alpha * pointer_like(sums[0] + i * sums[1], zero)[j]
            y[0] = new if beta == 0 else new + beta * y[0]
