"""The `openmp` backend: Numba compiles vectorized loops, and an OpenMP team runs them.

Reading order: `loops` plans a loop nest, `codegen` writes its source, `scalar` holds what that
source calls, `compiler` caches the machine code, and `team` runs it on the rank's threads.
`vecmath` has the float32 polynomials. `slices` runs the hand-written `softmax` and `layer_norm`,
and `attention` has a loop of its own. So has `cached_attention`. `gemm` calls the BLAS, or `panels`
with its `microkernel`, or `thin` with its `tiles`, or `gemv`. `convolution` plans for the loops of
`winograd`, which apply `transforms`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dnnlib import kernels
from dnnlib.core.backend import Backend, BackendUnavailable, Preparer
from dnnlib.core.primitive import Composite, Kernel
from dnnlib.kernels.cached_attention import attend_to_cache, extend_cache
from dnnlib.kernels.product import gemm_and_map


def load() -> Backend:
    try:
        import numba
    except ImportError as error:
        raise BackendUnavailable(f"Numba does not import ({error}); pip install numba") from error
    if numba.config.DISABLE_JIT:
        raise BackendUnavailable("Numba's compiler is switched off; unset NUMBA_DISABLE_JIT")
    from dnnlib.openmp import (
        attention,
        cached_attention,
        convolution,
        gemm,
        layer_norm,
        loops,
        softmax,
        team,
        thin,
    )

    threads = "on OpenMP threads"
    if team.runtime() is None:
        threads = "serial, because libgomp was not found (install it, e.g. as libgomp1)"
    preparers: dict[Kernel, Preparer] = {
        kernels.entrywise: loops.prepare_map,
        kernels.reduce: loops.prepare_reduce,
        kernels.gemm: gemm.prepare,
        gemm_and_map: thin.prepare_with_map,
        kernels.softmax_forward: softmax.prepare_forward,
        kernels.softmax_backward: softmax.prepare_backward,
        kernels.layer_norm_forward: layer_norm.prepare_forward,
        kernels.layer_norm_backward: layer_norm.prepare_backward,
        kernels.attention_forward: attention.prepare_forward,
        kernels.attention_backward: attention.prepare_backward,
        extend_cache: cached_attention.prepare_extend,
        attend_to_cache: cached_attention.prepare_attend,
        convolution.CONVOLVE: convolution.prepare,
        convolution.CORRELATE: convolution.prepare,
    }
    lowerings: dict[Composite, Callable[..., Any]] = {
        kernels.convolution_forward: convolution.forward,
        kernels.convolution_backward_data: convolution.backward_data,
        kernels.convolution_backward_filter: convolution.backward_filter,
    }
    return Backend("openmp", "cpu", f"Numba {numba.__version__}, {threads}", preparers, lowerings)
