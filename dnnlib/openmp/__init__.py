"""The `openmp` backend: Numba compiles vectorized loops, and an OpenMP team runs them.

Reading order: `loops` plans a loop nest, `codegen` writes its source, `scalar` holds what that
source calls, `compiler` caches the machine code, and `team` runs it on the rank's threads.
"""

from __future__ import annotations

from dnnlib.backend import Backend, BackendUnavailable
from dnnlib.maps import map_kernel, reduce_kernel
from dnnlib.product import gemm_kernel


def load() -> Backend:
    try:
        import numba
    except ImportError as error:
        raise BackendUnavailable(f"Numba does not import ({error}); pip install numba") from error
    if numba.config.DISABLE_JIT:
        raise BackendUnavailable("Numba's compiler is switched off; unset NUMBA_DISABLE_JIT")
    from dnnlib.openmp import gemm, loops, team

    threads = "on OpenMP threads"
    if team.runtime() is None:
        threads = "serial, because libgomp was not found (install it, e.g. as libgomp1)"
    preparers = {
        map_kernel: loops.prepare_map,
        reduce_kernel: loops.prepare_reduce,
        gemm_kernel: gemm.prepare,
    }
    return Backend("openmp", "cpu", f"Numba {numba.__version__}, {threads}", preparers)  # type: ignore[arg-type]
