"""Attention to a cache, with the heads of all samples divided among the threads.

One new token reads the cache with `gemv`'s loops. A prompt's many go to the BLAS, a tile at a time.
"""

from __future__ import annotations

from typing import Any

from numba import int32, int64

from dnnlib.core.backend import Task
from dnnlib.core.blas import PLAIN, ROW_MAJOR, TRANSPOSED, cblas_gemm, with_blas_threads
from dnnlib.core.placeholder import Array, address
from dnnlib.kernels.attention import TILE
from dnnlib.openmp import gemv, scalar, softmax, team
from dnnlib.openmp.compiler import compile_body
from dnnlib.openmp.scalar import as_float, inline, like, outlined, pointer, pointer_like, size_of

# Where things lie in the block of words. An array takes four: its address, and three strides.
_GEMM, _SCORES, _PAIRS, _HEADS, _GROUP, _TOKENS, _CAPACITY, _WIDTH, _V_WIDTH, _SCALE = range(2, 12)
_POSITIONS, _Q, _Y, _KEYS, _VALUES = range(12, 32, 4)
_K, _V = _Q, _Y  # the new tokens' arrays of `extend`


def prepare_attend(
    scale: float, q: Array, positions: Array, keys: Array, values: Array, y: Array
) -> Task | None:
    blas, arrays = cblas_gemm(q.dtype), (q, y, keys, values)
    if blas is None or not all(x.flags.c_contiguous for x in arrays):
        return None
    (samples, tokens, heads, width), capacity = q.shape, keys.shape[2]
    words = [blas[0], 0, samples * heads, heads, heads // keys.shape[1], tokens, capacity]
    words += [width, y.shape[3], team.float_word(scale), *_places(positions, *arrays)]
    real, index = q.dtype.name, f"int{blas[1]}"
    body = compile_body(
        f"def body(words):\n    cached_attention.attend(words, {real}(0), {index}(0))\n"
    )
    threads = team.threads_for(q.size * capacity)
    block = team.new_block(words, threads, (positions, arrays))
    launch = team.launcher(body, block, threads)
    nbytes = threads * min(tokens, TILE) * capacity * q.itemsize

    def run() -> None:
        block[_SCORES] = team.scratch(nbytes)
        launch()

    return run if tokens == 1 else with_blas_threads(run, 1)


def prepare_extend(k: Array, v: Array, positions: Array, keys: Array, values: Array) -> Task | None:
    if not all(x.flags.c_contiguous for x in (k, v, keys, values)):
        return None
    samples, tokens, heads, width = k.shape
    words = [0, 0, samples * heads, heads, 1, tokens, keys.shape[2], width, v.shape[3], 0]
    words += _places(positions, k, v, keys, values)
    source = f"def body(words):\n    cached_attention.extend(words, {k.dtype.name}(0))\n"
    return team.task(compile_body(source), words, k.size, (k, v, positions, keys, values))


def _places(positions: Array, first: Array, second: Array, keys: Array, values: Array) -> list[int]:
    """The words of all arrays. The two of new tokens are seen by head, as the caches are."""
    arrays = positions[..., None], first.swapaxes(1, 2), second.swapaxes(1, 2), keys, values
    return [word for x in arrays for word in (address(x), *x.strides[:3])]


@inline
def _start(words: Any, sample: int) -> Any:
    return pointer(words[_POSITIONS] + sample * words[_POSITIONS + 1], int64)[0]


@inline
def extend(words: Any, zero: Any) -> None:
    for pair in range(*scalar.share(words, words[_PAIRS], 1)):
        sample, head = divmod(pair, words[_HEADS])
        for new, kept, width in (_K, _KEYS, words[_WIDTH]), (_V, _VALUES, words[_V_WIDTH]):
            for i in range(words[_TOKENS]):
                x = pointer_like(_rows(words, new, sample, head, i)[0], zero)
                y = pointer_like(
                    _rows(words, kept, sample, head, _start(words, sample) + i)[0], zero
                )
                for j in range(width):
                    y[j] = x[j]


@inline
def _rows(words: Any, array: int, sample: int, head: int, token: int) -> tuple[int, int]:
    """The address of one head's rows from this token on, and the step between them."""
    offset = sample * words[array + 1] + head * words[array + 2] + token * words[array + 3]
    return words[array] + offset, words[array + 3]


@inline
def attend(words: Any, zero: Any, index: Any) -> None:
    size, tokens, scale = size_of(zero), words[_TOKENS], like(zero, as_float(words[_SCALE]))
    own = words[_SCORES] + scalar.thread_number(words) * min(tokens, TILE) * words[_CAPACITY] * size
    for pair in range(*scalar.share(words, words[_PAIRS], 1)):
        sample, head = divmod(pair, words[_HEADS])
        start = _start(words, sample)
        k = _rows(words, _KEYS, sample, head // words[_GROUP], 0)
        v = _rows(words, _VALUES, sample, head // words[_GROUP], 0)
        for first in range(0, tokens, TILE):
            rows = min(TILE, tokens - first)
            keys = start + first + rows
            q, y = _rows(words, _Q, sample, head, first), _rows(words, _Y, sample, head, first)
            p = own, keys * size
            if rows == 1:
                gemv.dots(scale, (1, keys, words[_WIDTH]), q, k, p)
            else:
                _product(words, index, TRANSPOSED, (rows, keys, words[_WIDTH]), scale, q, k, p)
            for i in range(rows):
                row, visible = pointer_like(own + i * p[1], zero), start + first + i + 1
                softmax.forward(visible, row, row, 1.0, 0.0, False, False, False)
                for j in range(visible, keys):
                    row[j] = zero
            if rows == 1:
                gemv.combinations(zero, (1, keys, words[_V_WIDTH]), p, v, y)
            else:
                _product(words, index, PLAIN, (rows, words[_V_WIDTH], keys), like(zero, 1), p, v, y)


@outlined
def _product(
    words: Any, index: Any, form: int, sizes: Any, alpha: Any, a: Any, b: Any, c: Any
) -> None:
    """Set c = alpha·a·b, with b in this `form`. `index` is any integer of the BLAS's own width."""
    size, layout = size_of(alpha), (int32(ROW_MAJOR), int32(PLAIN), int32(form))
    m, n, k = like(index, sizes[0]), like(index, sizes[1]), like(index, sizes[2])
    lda, ldb, ldc = like(index, a[1] // size), like(index, b[1] // size), like(index, c[1] // size)
    beta = like(alpha, 0)
    scalar.call(words[_GEMM], (*layout, m, n, k, alpha, a[0], lda, b[0], ldb, beta, c[0], ldc))
