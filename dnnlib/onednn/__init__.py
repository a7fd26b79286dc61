"""The `onednn` backend: oneDNN's float32 kernels, through ctypes."""

from __future__ import annotations

from dnnlib.backend import Backend
from dnnlib.onednn import gemm, library
from dnnlib.product import gemm_kernel


def load() -> Backend:
    description = f"oneDNN {library.version()} from {library.handle()._name}"
    return Backend("onednn", "cpu", description, {gemm_kernel: gemm.prepare})
