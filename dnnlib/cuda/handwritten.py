"""Launching the hand-written kernels. Each preparer lays out the words as its `.cu` file says."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dnnlib.core.backend import Task
from dnnlib.core.dtypes import CUDA_TYPES
from dnnlib.core.memory import empty
from dnnlib.core.placeholder import Array
from dnnlib.cuda import launch, loops
from dnnlib.cuda.launch import blocks_for, in_turn, pointer
from dnnlib.expression import IDENTITY
from dnnlib.kernels.attention import Options, group_size

_MOST_THREADS, _MOST_TURNS = 512, 4
_SUMMING_BLOCKS = 512  # each has a row of terms for the layer norm's dscale and dbias
_WIDEST_HEAD = 256


def softmax_forward(alpha: float, x: Array, beta: float, y: Array, alg: str) -> Task | None:
    """Prepare a softmax. The maximum costs nothing in registers, so "fast" is "accurate"."""
    return _on_slices("softmax_forward", [x, y], [alpha, beta], alg == "log")


def softmax_backward(
    alpha: float, y: Array, dy: Array, beta: float, dx: Array, alg: str
) -> Task | None:
    return _on_slices("softmax_backward", [y, dy, dx], [alpha, beta], alg == "log")


def layer_norm_forward(
    epsilon: float, x: Array, scale: Array, bias: Array, y: Array, mean: Array, variance: Array
) -> Task | None:
    return _on_slices("layer_norm_forward", [x, scale, bias, y, mean, variance], [epsilon])


def layer_norm_backward(
    epsilon: float,
    x: Array,
    dy: Array,
    scale: Array,
    mean: Array,
    variance: Array,
    dx: Array,
    dscale: Array,
    dbias: Array,
) -> Task | None:
    blocks, sums = x.shape[0] * x.shape[1], list[Any]()
    blocks = blocks if dscale is None and dbias is None else min(blocks, _SUMMING_BLOCKS)
    shape = blocks, 1, x.shape[2]
    terms = [
        None if total is None else empty(shape, x.dtype, "C", "gpu") for total in (dscale, dbias)
    ]
    for total, own in zip((dscale, dbias), terms, strict=True):
        if total is not None:
            sums.append(loops.prepare_map(IDENTITY, [0.0], [total]))
            sums.append(loops.prepare_reduce(IDENTITY, [own], total, "sum", shape, x.dtype))
    arrays = [x, dy, scale, mean, variance, dx, *terms]
    work = _on_slices("layer_norm_backward", arrays, [epsilon], blocks=blocks)
    return work and in_turn(work, *sums)


def _on_slices(
    name: str,
    arrays: Sequence[Array | None],
    constants: Sequence[float],
    *flags: bool,
    blocks: int = 0,
) -> Task | None:
    """Bind a kernel to arrays of shape (outer, inner, length), where an extent of 1 broadcasts."""
    first: Array = arrays[0]
    (outer, inner, length), size = first.shape, first.dtype.itemsize
    words, wide = [outer * inner, inner, length], 1 if length % (16 // size) else 16 // size
    for x in arrays:
        steps = [0, 0] if x is None else [x.strides[k] * (x.shape[k] > 1) for k in (0, 1)]
        words += [pointer(x), *steps]
        if x is not None and x.shape[2] == length:
            if x.dtype != first.dtype or (length > 1 and x.strides[2] != size):
                return None
            wide = 1 if any(n % 16 for n in words[-3:]) else wide
    if first.dtype not in CUDA_TYPES or first.dtype.kind != "f":
        return None
    packs = length // wide
    threads = min(max(1 << (blocks_for(packs, _MOST_TURNS) - 1).bit_length(), 32), _MOST_THREADS)
    turns = blocks_for(packs, threads) if packs <= threads * _MOST_TURNS else 0
    slicing = f"Slicing<{CUDA_TYPES[first.dtype]}, {threads}, {wide}, {turns}>"
    body = f"{name}<{', '.join([slicing, *(str(flag).lower() for flag in flags)])}>(w);"
    files = "slices.cuh", f"{name.rpartition('_')[0]}.cu"
    words += map(float, constants)
    return launch.task(name, body, words, blocks or outer * inner, arrays, threads, files)


def attention_forward(
    options: Options,
    q: Array,
    k: Array,
    v: Array,
    mask: Array,
    states: Array,
    y: Array,
    bias: Array = None,
) -> Task | None:
    return _attention(
        "attention_forward", q, options, [states, mask, bias, None, None], [q, k, v, y]
    )


def attention_backward(
    options: Options, q: Array, k: Array, v: Array, mask: Array, states: Array, **signals: Array
) -> Task | None:
    arrays = [q, k, v, *(signals[name] for name in ("dy", "dq", "dk", "dv"))]
    statistics = empty((*q.shape[:3], 3), q.dtype, "C", "gpu")
    shared = (
        options,
        [states, mask, signals.get("bias"), signals.get("dscores"), statistics],
        arrays,
    )
    first = _attention("attention_backward_queries", q, *shared)
    second = _attention("attention_backward_keys", k, *shared)
    return first and second and in_turn(first, second)


def _attention(
    name: str, by_warp: Array, options: Options, optional: list[Array], arrays: list[Array]
) -> Task | None:
    _, mask, bias, dscores, _ = optional
    q, k, v, *_ = floats = [x for x in (*arrays, mask, bias, dscores) if x is not None]
    (samples, queries, heads, width), widest = q.shape, max(q.shape[3], v.shape[3])
    blocks = blocks_for(32 * math.prod(by_warp.shape[:3]))
    is_plain = all(x.flags.c_contiguous and x.dtype == q.dtype for x in floats)
    if not is_plain or widest > _WIDEST_HEAD or not 0 < blocks <= launch.MOST_BLOCKS:
        return None
    words = [samples, heads, queries, k.shape[1], width, v.shape[3], options.causal]
    words += [k.shape[2], group_size(options, q, k), options.other_heads[0]]
    words += [1 if mask is None else mask.shape[1], *((1, 1) if bias is None else bias.shape[1:3])]
    words += [float(options.scale), float(options.keep_prob)]
    words += map(pointer, everything := [*optional, *arrays])
    body = f"{name}<{CUDA_TYPES[q.dtype]}, {blocks_for(widest, 32)}>(w);"
    return launch.task(name, body, words, blocks, everything, files=("attention.cu",))


def gather(table: Array, indices: Array, picked: Array) -> Task | None:
    return _lookup("gather", table, indices, picked, None)


def scatter_add(picked: Array, indices: Array, table: Array) -> Task | None:
    order = empty(indices.shape, np.int64, "C", "gpu")

    def sort() -> None:
        order[...] = np.argsort(indices, axis=1)  # CuPy's is always stable

    add = _lookup("scatter_add", table, indices, picked, order)
    return add and (in_turn(sort, add) if picked.size else add)


def _lookup(name: str, table: Array, indices: Array, picked: Array, order: Array) -> Task | None:
    if table.dtype != picked.dtype or table.dtype not in CUDA_TYPES:
        return None
    if not picked.size:
        return lambda: None
    words = [*picked.shape, table.shape[1]]
    for x in table, picked, indices:
        words += [pointer(x), *x.strides]
    body = f"{name}<{CUDA_TYPES[table.dtype]}, {CUDA_TYPES[indices.dtype]}>(w);"
    blocks, arrays = blocks_for(picked.size), (table, indices, picked, order)
    return launch.task(name, body, [*words, pointer(order)], blocks, arrays, files=("moves.cu",))
