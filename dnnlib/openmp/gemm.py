"""Gemm on our own threads: each calls NumPy's BLAS, held to one thread, on a slice of C.

Letting the BLAS use its own pool would leave two pools spinning on the same cores, which makes a
small training step many times slower. With AMD's AVX-512, large products go to `panels` instead.
"""

from __future__ import annotations

from dnnlib.core import blas
from dnnlib.core.backend import Task
from dnnlib.core.blas import row_major_product, with_blas_threads
from dnnlib.core.dtypes import BLAS_TYPES
from dnnlib.core.placeholder import Array
from dnnlib.openmp import gemv, panels, team, thin
from dnnlib.openmp.compiler import compile_body
from dnnlib.openmp.microkernel import SUITS_THIS_PROCESSOR

_FLOPS_PER_OPERATION = 64  # Gemm does this many in the time a simple loop handles one entry

_SOURCE = f"""\
def body(words):
    gemm, by_rows, m, n, k, alpha, beta = words[2], words[3], words[4], words[5], words[6], \\
        {{real}}(as_float(words[7])), {{real}}(as_float(words[8]))
    a, transpose_a, lda, a_step = words[9], words[10], words[11], words[12]
    b, transpose_b, ldb, b_step = words[13], words[14], words[15], words[16]
    c, ldc, c_step = words[17], words[18], words[19]
    count, a_next, b_next, c_next = words[20], words[21], words[22], words[23]
    first, last, start, stop = 0, 1, 0, m if by_rows else n
    if count > 1:
        first, last = share(words, count, 1)
    else:
        start, stop = share(words, stop, 16)
    m, n = (stop - start, n) if by_rows else (m, stop - start)
    for i in range(first, last if start < stop else 0):
        scalar.call(gemm, (
            int32({blas.ROW_MAJOR}), int32(transpose_a), int32(transpose_b),
            {{int}}(m), {{int}}(n), {{int}}(k),
            alpha, a + i * a_next + start * a_step, {{int}}(lda),
            b + i * b_next + start * b_step, {{int}}(ldb),
            beta, c + i * c_next + start * c_step, {{int}}(ldc)))
"""


def prepare(alpha: float, a: Array, b: Array, beta: float, c: Array) -> Task | None:
    if c.dtype not in BLAS_TYPES or (product := row_major_product(a, b, c)) is None:
        return None
    if SUITS_THIS_PROCESSOR and c.ndim == 2 and product.is_large:
        return panels.prepare(alpha, a, b, beta, c)
    if c.ndim == 2 and beta == 0 and gemv.suits(product):
        return gemv.prepare(alpha, a, b, c)
    if c.ndim == 2 and thin.suits(product):
        return thin.prepare(alpha, a, b, beta, c)
    if (found := blas.cblas_gemm(c.dtype)) is None:
        return None
    (function, bits), (m, n, k, x, y, z) = found, product
    if max(m, n, k, x.leading_dimension, y.leading_dimension, z.leading_dimension) >> (bits - 1):
        return None
    # Threads divide the longer side of C, and with it the rows of A or the columns of B.
    by_rows = m >= n
    a_step = (1 if x.transposed else x.leading_dimension) if by_rows else 0
    b_step = 0 if by_rows else (y.leading_dimension if y.transposed else 1)
    c_step = z.leading_dimension if by_rows else 1
    words = [function, by_rows, m, n, k, team.float_word(alpha), team.float_word(beta)]
    for operand, step in ((x, a_step), (y, b_step)):
        orientation = blas.TRANSPOSED if operand.transposed else blas.PLAIN
        words += [operand.address, orientation, operand.leading_dimension, step * c.itemsize]
    words += [z.address, z.leading_dimension, c_step * c.itemsize]
    count = len(c) if c.ndim == 3 else 1  # threads take whole matrices of a stack
    words += [count, x.stack_step, y.stack_step, z.stack_step]
    body = compile_body(_SOURCE.format(real=c.dtype.name, int=f"int{bits}"))
    work = 2 * count * m * n * k // _FLOPS_PER_OPERATION
    return with_blas_threads(team.task(body, words, work, (a, b, c)), 1)
