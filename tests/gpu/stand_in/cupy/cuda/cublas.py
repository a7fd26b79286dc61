"""Column-major Gemm, with the parameters of CuPy's own bindings."""

import functools

import numpy as np

from cupy.arrays import at

modes = []


def create():
    modes.append(0)
    return len(modes) - 1


def setMathMode(handle, mode):
    modes[handle] = mode


def _batched(
    dtype, handle, transa, transb, m, n, k, alpha, a, lda, sa, b, ldb, sb, beta, c, ldc, sc, count
):
    def stack(address, rows, cols, leading, step, transposed=False):
        rows, cols = (cols, rows) if transposed else (rows, cols)
        assert leading >= rows
        strides = tuple(np.dtype(dtype).itemsize * n for n in (step, 1, leading))
        stored = at(address, (count, rows, cols), dtype, strides)
        return stored.mT if transposed else stored

    alpha, beta, out = at(alpha, (), dtype), at(beta, (), dtype), stack(c, m, n, ldc, sc)
    with np.errstate(all="ignore"):
        product = alpha * (stack(a, m, k, lda, sa, transa) @ stack(b, k, n, ldb, sb, transb))
        out[...] = product + beta * out if beta else product


def _single(dtype, handle, transa, transb, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
    _batched(
        dtype, handle, transa, transb, m, n, k, alpha, a, lda, 0, b, ldb, 0, beta, c, ldc, 0, 1
    )


sgemm, dgemm = (functools.partial(_single, dtype) for dtype in "fd")
sgemmStridedBatched, dgemmStridedBatched = (functools.partial(_batched, dtype) for dtype in "fd")
