"""The kernels that a backend may tune: the keys of its `preparers`.

A preparer takes the same arguments as the kernel's definition, and returns a function of none
that does the work. It returns None to leave these arguments to the next backend.
"""

from dnnlib.layer_norm import layer_norm_backward_kernel as layer_norm_backward
from dnnlib.layer_norm import layer_norm_forward_kernel as layer_norm_forward
from dnnlib.maps import map_kernel as entrywise
from dnnlib.maps import reduce_kernel as reduce
from dnnlib.product import gemm_kernel as gemm
from dnnlib.softmax import softmax_backward_kernel as softmax_backward
from dnnlib.softmax import softmax_forward_kernel as softmax_forward

__all__ = [
    "entrywise",
    "gemm",
    "layer_norm_backward",
    "layer_norm_forward",
    "reduce",
    "softmax_backward",
    "softmax_forward",
]
