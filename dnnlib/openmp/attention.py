"""Attention for one head after another, in a tile that stays in cache. See `kernels.attention`.

Threads divide the heads of all samples. The products go to NumPy's BLAS, held to one thread.
"""

from __future__ import annotations

import math
from typing import Any

from numba import int32, uint64

from dnnlib.axes import broadcast_strides
from dnnlib.core.backend import Task
from dnnlib.core.blas import PLAIN, ROW_MAJOR, TRANSPOSED, cblas_gemm, with_blas_threads
from dnnlib.core.memory import empty
from dnnlib.core.placeholder import Array, address
from dnnlib.core.threads import num_threads
from dnnlib.kernels.attention import RANDOM_BITS, TILE, Options
from dnnlib.openmp import scalar, softmax, team
from dnnlib.openmp.compiler import compile_body
from dnnlib.openmp.scalar import as_float, inline, like, outlined, pointer_like, select, size_of

# Where things lie in the block of words. An array takes four: its address, and three strides.
_GEMM, _PAIRS, _HEADS, _QUERIES, _KEYS, _WIDTH, _V_WIDTH, _CAUSAL, _SCALE, _KEEP = range(2, 12)
_TILES, _STATES, _MASK, _Q, _K, _V, _Y, _DQ, _DK, _DV = range(12, 52, 4)


def prepare_forward(
    options: Options,
    q: Array,
    k: Array,
    v: Array,
    mask: Array,
    states: Array,
    y: Array,
    bias: Array = None,
) -> Task | None:
    if bias is not None:
        return None
    return _task("forward", options, mask, states, [q, k, v, y])


def prepare_backward(
    options: Options, q: Array, k: Array, v: Array, mask: Array, states: Array, **signals: Array
) -> Task | None:
    if signals.get("bias") is not None:
        return None
    arrays = [q, k, v, *(signals[name] for name in ("dy", "dq", "dk", "dv"))]
    return _task("backward", options, mask, states, arrays)


def _task(
    name: str, options: Options, mask: Array, states: Array, arrays: list[Array]
) -> Task | None:
    (q, k, v, *_), blas = arrays, cblas_gemm(arrays[0].dtype)
    floats = arrays if mask is None else [*arrays, mask]
    if blas is None or not all(x.flags.c_contiguous and x.dtype == q.dtype for x in floats):
        return None
    if (
        q.shape[2] != k.shape[2]
        or any(options.other_heads)
        or (options.causal and q.shape[1] != k.shape[1])
    ):
        return None
    (samples, queries, heads, width), keys = q.shape, k.shape[1]
    tiles = empty((num_threads(), 2, TILE * keys), q.dtype, "C")
    words = [blas[0], samples * heads, heads, queries, keys, width, v.shape[3], options.causal]
    words += map(team.float_word, (options.scale, options.keep_prob))
    for x in (tiles, states, mask):
        place = [] if x is None else [address(x), *broadcast_strides(x, x.shape)]
        words += [*place, 0, 0, 0, 0][:4]
    for x in arrays:
        words += [address(x), *(x.itemsize * math.prod(x.shape[axis:]) for axis in (1, 2, 3))]
    source = f"def body(words):\n    attention.{name}(words, {q.dtype.name}(0), int{blas[1]}(0))\n"
    work = samples * heads * queries * keys
    task = team.task(compile_body(source), words, work, (tiles, states, floats))
    return with_blas_threads(task, 1)


@inline
def _matrix(words: Any, array: int, pair: int, token: int, size: int) -> tuple[int, int]:
    """The address of one head's rows from this token on, and their leading dimension."""
    sample, head = divmod(pair, words[_HEADS])
    offset = sample * words[array + 1] + token * words[array + 2] + head * words[array + 3]
    return words[array] + offset, words[array + 2] // size


@outlined
def _gemm(
    words: Any, index: Any, forms: Any, sizes: Any, alpha: Any, a: Any, b: Any, beta: Any, c: Any
) -> None:
    """Call the BLAS's gemm. `index` is any integer of the BLAS's own width."""
    layout = int32(ROW_MAJOR), int32(forms[0]), int32(forms[1])
    m, n, k = like(index, sizes[0]), like(index, sizes[1]), like(index, sizes[2])
    lda, ldb, ldc = like(index, a[1]), like(index, b[1]), like(index, c[1])
    scalar.call(
        words[_GEMM], (*layout, m, n, k, alpha, a[0], lda, b[0], ldb, like(alpha, beta), c[0], ldc)
    )


@inline
def _row(matrix: Any, i: int, zero: Any) -> Any:
    return pointer_like(matrix[0] + i * matrix[1] * size_of(zero), zero)


@outlined
def _probabilities(
    words: Any, zero: Any, index: Any, pair: int, first: int, rows: int, p: Any
) -> None:
    keys, size, scale = p[1], size_of(zero), like(zero, as_float(words[_SCALE]))
    q, k = _matrix(words, _Q, pair, first, size), _matrix(words, _K, pair, 0, size)
    _gemm(words, index, (PLAIN, TRANSPOSED), (rows, keys, words[_WIDTH]), scale, q, k, 0.0, p)
    for i in range(rows):
        row, visible = _row(p, i, zero), first + i + 1 if words[_CAUSAL] else keys
        if words[_MASK]:
            offset = pair // words[_HEADS] * words[_MASK + 1] + (first + i) * words[_MASK + 2]
            mask = pointer_like(words[_MASK] + offset, zero)
            for j in range(visible):
                row[j] = select(mask[j] > 0, row[j], like(zero, -math.inf))
        softmax.forward(visible, row, row, 1.0, 0.0, False, False, False)
        for j in range(visible, keys):
            row[j] = zero


@inline
def _dropout(words: Any, zero: Any, pair: int, query: int) -> tuple[int, int, Any]:
    """A row's random state, the bound below which an entry is kept, and what it is scaled by."""
    keep = as_float(words[_KEEP])
    state = scalar.mix(pointer_like(words[_STATES], pair)[pair], query)
    return state, math.ceil(keep * 2**RANDOM_BITS), like(zero, 1 / keep)


@inline
def _factor(dropout: Any, key: int, zero: Any) -> Any:
    bits = int32(uint64(scalar.mix(dropout[0], key)) >> uint64(64 - RANDOM_BITS))
    return select(bits < dropout[1], dropout[2], zero)


@inline
def _tile(words: Any, which: int, first: int) -> tuple[int, tuple[int, int]]:
    """Return a tile's number of queries, and its matrix, as wide as the keys they might see."""
    rows = min(TILE, words[_QUERIES] - first)
    start = (
        words[_TILES] + scalar.thread_number(words) * words[_TILES + 1] + which * words[_TILES + 2]
    )
    return rows, (start, first + rows if words[_CAUSAL] else words[_KEYS])


@inline
def forward(words: Any, zero: Any, index: Any) -> None:
    size, one = size_of(zero), like(zero, 1)
    for pair in range(*scalar.share(words, words[_PAIRS], 1)):
        for first in range(0, words[_QUERIES], TILE):
            rows, p = _tile(words, 0, first)
            _probabilities(words, zero, index, pair, first, rows, p)
            for i in range(rows if words[_STATES] else 0):
                row, dropout = _row(p, i, zero), _dropout(words, zero, pair, first + i)
                for j in range(p[1]):
                    row[j] *= _factor(dropout, j, zero)
            v, y = _matrix(words, _V, pair, 0, size), _matrix(words, _Y, pair, first, size)
            _gemm(words, index, (PLAIN, PLAIN), (rows, words[_V_WIDTH], p[1]), one, p, v, 0.0, y)


@inline
def backward(words: Any, zero: Any, index: Any) -> None:
    size, one, scale = size_of(zero), like(zero, 1), like(zero, as_float(words[_SCALE]))
    width, v_width = words[_WIDTH], words[_V_WIDTH]
    for pair in range(*scalar.share(words, words[_PAIRS], 1)):
        k, v = _matrix(words, _K, pair, 0, size), _matrix(words, _V, pair, 0, size)
        dk, dv = _matrix(words, _DK, pair, 0, size), _matrix(words, _DV, pair, 0, size)
        # The last tile sees all keys, so it can overwrite dk and dv. The others add to them.
        last = (words[_QUERIES] - 1) // TILE * TILE
        for first in range(last, -1, -TILE):
            (rows, p), (_, g) = _tile(words, 0, first), _tile(words, 1, first)
            keys, beta = p[1], 0.0 if first == last else 1.0
            q, dy = _matrix(words, _Q, pair, first, size), _matrix(words, _Y, pair, first, size)
            _probabilities(words, zero, index, pair, first, rows, p)
            _gemm(words, index, (PLAIN, TRANSPOSED), (rows, keys, v_width), one, dy, v, 0.0, g)
            for i in range(rows):
                _through_softmax(
                    words, zero, pair, first + i, keys, _row(p, i, zero), _row(g, i, zero)
                )
            dq = _matrix(words, _DQ, pair, first, size)
            _gemm(words, index, (PLAIN, PLAIN), (rows, width, keys), scale, g, k, 0.0, dq)
            _gemm(words, index, (TRANSPOSED, PLAIN), (keys, width, rows), scale, g, q, beta, dk)
            _gemm(words, index, (TRANSPOSED, PLAIN), (keys, v_width, rows), one, p, dy, beta, dv)


@inline
def _through_softmax(
    words: Any, zero: Any, pair: int, query: int, keys: int, p: Any, g: Any
) -> None:
    """Turn one row of p into P ∘ M, and that of g from dy·vᵀ into dS."""
    if not words[_STATES]:
        softmax.backward(keys, p, g, g, 1.0, 0.0, False, False)
        return
    dropout = _dropout(words, zero, pair, query)
    for j in range(keys):
        g[j] *= _factor(dropout, j, zero)
    total = softmax.weighted_sum(keys, p, g, False)
    for j in range(keys):
        g[j] = p[j] * (g[j] - total)
        p[j] *= _factor(dropout, j, zero)
