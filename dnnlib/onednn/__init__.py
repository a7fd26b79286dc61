"""The `onednn` backend: oneDNN's float32 kernels, through ctypes."""

from __future__ import annotations

from dnnlib import kernels
from dnnlib.backend import Backend, Preparer
from dnnlib.onednn import gemm, library, softmax
from dnnlib.primitive import Kernel


def load() -> Backend:
    description = f"oneDNN {library.version()} from {library.handle()._name}"
    preparers: dict[Kernel, Preparer] = {
        kernels.gemm: gemm.prepare,
        kernels.softmax_forward: softmax.prepare_forward,
        kernels.softmax_backward: softmax.prepare_backward,
    }
    return Backend("onednn", "cpu", description, preparers)
