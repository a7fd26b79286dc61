"""Running compiled code on the rank's one OpenMP pool, which oneDNN shares.

A compiled body takes a single pointer, to a block of 64-bit words. That is the form a C compiler
gives an `omp parallel` region, so `GOMP_parallel` can start it on every thread directly, and
the same machine code serves with and without threads.
"""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from dnnlib.core.backend import Task
from dnnlib.core.placeholder import address
from dnnlib.core.threads import is_forked_child, num_threads

HEADER_WORDS = 2
"""A block starts with the addresses of `omp_get_thread_num` and `omp_get_num_threads`, or 0s."""

_WORK_PER_THREAD = 16384  # simple operations that outweigh waking a thread
_HUGE_PAGE = 2**21
_scratch = threading.local()  # all kernels share it, but not those of two Python threads


@cache
def runtime() -> ctypes.CDLL | None:
    for name in ("libgomp.so.1", "libgomp.1.dylib"):
        try:
            return ctypes.CDLL(name)
        except OSError:
            continue
    return None


@cache
def _header() -> tuple[int, ...]:
    omp: Any = runtime()
    return address_of(omp.omp_get_thread_num), address_of(omp.omp_get_num_threads)


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def float_word(value: float) -> int:
    """The word with a float64's bits."""
    word: int = struct.unpack("q", struct.pack("d", value))[0]
    return word


def task(body: Any, words: Sequence[int], work: int, arrays: object) -> Task:
    """Bind a compiled body to its words. Small `work` skips the threads."""
    threads = threads_for(work)
    return launcher(body, new_block(words, threads, arrays), threads)


def threads_for(work: int) -> int:
    return max(min(num_threads(), work // _WORK_PER_THREAD), 1)


def scratch(nbytes: int) -> int:
    """The address of memory that a kernel may use until it returns."""
    if getattr(_scratch, "nbytes", -1) < nbytes:
        _scratch.memory, _scratch.nbytes = np.empty(nbytes + _HUGE_PAGE, np.uint8), nbytes
        _scratch.address = -(-address(_scratch.memory) // _HUGE_PAGE) * _HUGE_PAGE
    return int(_scratch.address)


def new_block(words: Sequence[int], threads: int, arrays: object) -> Any:
    """Pack the words into a block, which also keeps alive the `arrays` that they point into."""
    header = _header() if threads > 1 and runtime() else (0, 0)
    block = (ctypes.c_int64 * (HEADER_WORDS + len(words)))(*header, *words)
    block.arrays = arrays  # type: ignore[attr-defined]
    return block


def launcher(body: Any, block: Any, threads: int) -> Task:
    if (omp := runtime()) is None or threads <= 1:
        return partial(body, block)
    parallel = omp.GOMP_parallel

    def run() -> None:
        parallel(body, block, 1 if is_forked_child() else threads, 0)

    return run
