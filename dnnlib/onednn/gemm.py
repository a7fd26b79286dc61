"""float32 Gemm through `dnnl_sgemm`. Large products are left to `openmp` where it is faster."""

from __future__ import annotations

from ctypes import c_char, c_float, c_int64, c_void_p

import numpy as np

from dnnlib.core.backend import Task
from dnnlib.core.blas import RowMajorProduct, row_major_product
from dnnlib.core.placeholder import Array
from dnnlib.onednn import library

_AVX2, _AVX512 = 0x4, 0x20  # bits of dnnl_cpu_isa_t
_SMALL = 2**24  # multiplications
_CACHE_WAY = 2048  # bytes; addresses this far apart compete for the same few cache lines


def prepare(alpha: float, a: Array, b: Array, beta: float, c: Array) -> Task | None:
    if c.dtype != np.float32 or c.ndim > 2 or (product := row_major_product(a, b, c)) is None:
        return None
    if _is_faster_below(product) or not _is_tuned_for(a, b):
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


def _is_faster_below(product: RowMajorProduct) -> bool:
    if not library.has_openmp_below():
        return False
    from dnnlib.openmp import gemv, microkernel, thin  # they need Numba, unlike this backend

    is_thin = gemv.suits(product) or thin.suits(product)
    return is_thin or (product.is_large and microkernel.SUITS_THIS_PROCESSOR)


def _is_tuned_for(a: Array, b: Array) -> bool:
    """Whether oneDNN beats OpenBLAS here: on x86 only, and with AVX2 only on small products.

    It wins those by reading an operand where it lies instead of packing it, which runs at half
    speed if the steps along the inner index all fall into the same cache sets. The choice goes by
    rule and not by timing, so that every rank and every run round alike.
    """
    isa = library.handle().dnnl_get_effective_cpu_isa()
    collides = a.strides[1] % _CACHE_WAY == 0 or b.strides[0] % _CACHE_WAY == 0
    return bool(isa & _AVX512 or (isa & _AVX2 and a.size * b.shape[1] <= _SMALL and not collides))
