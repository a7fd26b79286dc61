"""Allocation of local arrays, and the checks that keep kernels inside them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import DTypeLike

from dnnlib import pool
from dnnlib.placeholder import Array, Buffer, Placeholder, address
from dnnlib.recording.tape import active_recording

ALIGNMENT = 64
"""Bytes in a cache line. A vector load that straddles two costs double."""


def empty(shape: Sequence[int], dtype: DTypeLike, order: Literal["C", "F"] = "F") -> Array:
    """An uninitialized array, column-major by default. While recording, a temporary."""
    shape, dtype = tuple(shape), np.dtype(dtype)
    nbytes = math.prod(shape) * dtype.itemsize
    if active_recording() is None:
        return aligned_bytes(nbytes).view(dtype).reshape(shape, order=order)
    faster = [shape[:axis] if order == "F" else shape[axis + 1 :] for axis in range(len(shape))]
    strides = tuple(dtype.itemsize * max(math.prod(extents), 1) for extents in faster)
    return Placeholder(Buffer(nbytes), dtype, shape, strides)


def aligned_bytes(nbytes: int) -> Array:
    raw = pool.allocate(nbytes + ALIGNMENT)
    start = -address(raw) % ALIGNMENT
    return raw[start : start + nbytes]


def symbolic(array: Array) -> Array:
    """`array` itself, or its placeholder while recording, so that its values are out of reach."""
    recording = active_recording()
    return array if recording is None else recording.adopt(array)


def read_only(array: Array) -> Array:
    """A view that kernels refuse to write."""
    if isinstance(array, Placeholder):
        return dataclasses.replace(array, writeable=False)
    view = array.view()
    view.flags.writeable = False
    return view


def same_view(a: Array, b: Array) -> bool:
    """Whether two arrays name the same entries in the same order."""
    if a is b:
        return True
    a, b = symbolic(a), symbolic(b)
    if isinstance(a, Placeholder):
        return bool(a.identity == b.identity)
    if a.shape != b.shape or a.dtype != b.dtype or address(a) != address(b):
        return False
    return all(s == t for s, t, n in zip(a.strides, b.strides, a.shape, strict=True) if n > 1)


def overlap(a: Array, b: Array) -> bool:
    """Whether two arrays have memory in common."""
    a, b = symbolic(a), symbolic(b)
    if isinstance(a, Placeholder):
        return a.overlaps(b)
    return bool(np.may_share_memory(a, b) and np.shares_memory(a, b))


def check_writable(output: Array, what: str) -> None:
    if not output.flags.writeable:
        raise ValueError(f"{what} is read-only; pass a writable array, such as a copy")
    if not output.flags.forc and overlaps_itself(output.shape, output.strides):
        raise ValueError(f"the entries of {what} overlap, as in a broadcast view; pass a copy")


def overlaps_itself(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether some axis steps no further than the faster ones reach."""
    reach = 0
    for stride, extent in sorted(zip(map(abs, strides), shape, strict=True)):
        if extent > 1 and stride <= reach:
            return 0 not in shape
        reach += (extent - 1) * stride
    return False
