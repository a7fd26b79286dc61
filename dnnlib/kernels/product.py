"""The local matrix product (Gemm)."""

from __future__ import annotations

from typing import Any

import numpy as np

from dnnlib.core.backend import Backend, Task, current_backend
from dnnlib.core.memory import check_writable, overlap
from dnnlib.core.placeholder import Array
from dnnlib.core.primitive import Kernel, kernel
from dnnlib.kernels.maps import entrywise, fill, map_kernel


def gemm(
    alpha: complex,
    a: Array,
    b: Array,
    beta: complex,
    c: Array,
    backend: str | Backend | None = None,
) -> None:
    """Compute c = alpha·a·b + beta·c. Pass `a.T` for a transpose. With beta = 0, c is never read.

    Arrays of three axes are stacks of as many matrices.

    >>> import dnnlib, numpy as np
    >>> dnnlib.gemm(2, np.ones((1, 3)), np.ones((3, 2)), 0, c := np.empty((1, 2)))
    >>> c
    array([[6., 6.]])
    """
    alike = a.ndim == b.ndim in (2, 3) and a.shape[:-2] == b.shape[:-2]
    if not alike or a.shape[-1] != b.shape[-2] or c.shape != (*a.shape[:-1], b.shape[-1]):
        raise ValueError(f"gemm cannot multiply shapes {a.shape} and {b.shape} into {c.shape}")
    if c.shape[:-2] == (1,):
        a, b, c = a[0], b[0], c[0]
    if not a.dtype == b.dtype == c.dtype:
        raise TypeError(f"gemm needs one dtype, not {a.dtype}, {b.dtype} and {c.dtype}")
    check_writable(c, "gemm's output")
    if overlap(c, a) or overlap(c, b):
        raise ValueError("gemm's output overlaps an operand; give it its own array")
    if a.size and b.size and alpha != 0:
        gemm_kernel(alpha, a, b, beta, c, backend=backend)
    elif beta == 0:
        fill(c, 0, backend)
    elif beta != 1:
        entrywise(lambda c: beta * c, c, out=c, backend=backend)


@kernel(writes="c", flops=lambda a, b, **_: 2 * a.size * b.shape[-1])
def gemm_kernel(alpha: complex, a: Array, b: Array, beta: complex, c: Array) -> None:
    with np.errstate(all="ignore"):
        c[...] = alpha * (a @ b) if beta == 0 else alpha * (a @ b) + beta * c


class _GemmAndMap(Kernel):
    """A product, and then a map that is its only reader. `c` need never be written.

    The map's arrays all lie like `c`. It is two kernels, unless a backend has it as one.
    """

    def prepare(self, arguments: dict[str, Any], backend: str | Backend | None) -> Task:
        fusing: Backend | None = current_backend(backend)
        while fusing is not None:
            if self in fusing.preparers and (task := fusing.preparers[self](**arguments)):
                return task
            fusing = fusing.fallback
        given = arguments | {"alpha": 1, "beta": 0}
        first, second = (
            part.prepare({name: given[name] for name in part.parameters}, backend)
            for part in (gemm_kernel, map_kernel)
        )
        return lambda: (first(), second())


gemm_and_map = _GemmAndMap.declared(
    "gemm_and_map", ["a", "b", "c", *map_kernel.parameters], ["c", "outputs"], gemm_kernel.flops
)
