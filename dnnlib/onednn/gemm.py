"""float32 Gemm through `dnnl_sgemm`."""

from __future__ import annotations

from ctypes import c_char, c_float, c_int64, c_void_p

import numpy as np

from dnnlib.backend import Task
from dnnlib.onednn import library
from dnnlib.placeholder import Array
from dnnlib.product import row_major_product


def prepare(alpha: float, a: Array, b: Array, beta: float, c: Array) -> Task | None:
    if c.dtype != np.float32 or (product := row_major_product(a, b, c)) is None:
        return None
    m, n, k, x, y, z = product
    sgemm = library.handle().dnnl_sgemm
    arguments = (
        *(c_char(b"T" if operand.transposed else b"N") for operand in (x, y)),
        *(c_int64(m), c_int64(n), c_int64(k), c_float(alpha)),
        *(c_void_p(x.address), c_int64(x.leading_dimension)),
        *(c_void_p(y.address), c_int64(y.leading_dimension)),
        *(c_float(beta), c_void_p(z.address), c_int64(z.leading_dimension)),
    )

    def run(keep_alive: object = (a, b, c)) -> None:
        library.check(sgemm(*arguments), "sgemm")

    return library.on_our_threads(run)
