"""When a convolution goes to `winograd`, and the memory that it gets there.

The choice is a rule on the shapes, so that every run rounds alike. `VARIABLE` turns it off.
"""

from __future__ import annotations

import itertools
import math
import os
from typing import Any, NamedTuple

import numpy as np

from dnnlib.core.backend import Task
from dnnlib.core.memory import empty
from dnnlib.core.placeholder import Array, address
from dnnlib.core.primitive import Kernel
from dnnlib.kernels.maps import copy, reduce
from dnnlib.kernels.window import Window, channels_last, to_channels_last
from dnnlib.openmp import team, transforms
from dnnlib.openmp.compiler import compile_body
from dnnlib.openmp.tiles import LINE, ROWS, addresses
from dnnlib.openmp.vectors import REGISTER
from dnnlib.openmp.winograd import CHUNK, SOURCE, Words

VARIABLE = "DEUTERON_WINOGRAD"

_LANES = LINE // 4
_LONGEST_SUM = 128  # blocks of tiles in one part of the filters' gradient


class _Plan(NamedTuple):
    tile: tuple[int, ...]  # along three axes
    before: tuple[int, ...]
    threads: int
    words: Words  # without the addresses
    whole_bytes: int


def _flops(plan: _Plan, **_: Any) -> int:
    return 2 * plan.words.points * plan.words.tiles * plan.words.channels * plan.words.filters


CONVOLVE = Kernel.declared(
    "winograd", ["plan", "x", "w", "bias", "y", "memory"], ["y", "memory"], _flops
)
CORRELATE = Kernel.declared(
    "winograd_filter", ["plan", "x", "w", "y", "memory"], ["w", "memory"], _flops
)


def tile_for(x: Array, w: Array, y: Array, window: Window) -> tuple[int, ...] | None:
    """The tile with the least work, or None unless that is well below the direct way's."""
    (samples, channels, *_), (_, filters, *extents) = x.shape, y.shape
    is_plain = {*window.size} == {3} and {*window.stride, *window.dilation} == {1}
    is_packed = w.flags.c_contiguous and x.dtype == w.dtype == np.float32
    has_one_group = math.prod(w.shape[:2]) == channels * filters
    if not (is_plain and is_packed and has_one_group and len(extents) > 1 and x.size and y.size):
        return None
    if channels % _LANES or filters % _LANES or os.environ.get(VARIABLE) == "0":
        return None

    def work(tile: tuple[int, ...]) -> int:
        """In multiplications. Transforming one number takes about as long as 8 of those."""
        points = math.prod(m + 2 for m in tile)
        tiles = samples * math.prod(-(-n // m) for n, m in zip(extents, tile, strict=True))
        transformed = tiles * (channels + filters) + channels * filters
        return int(points * (tiles * channels * filters + 8 * transformed))

    best = min(itertools.product((2, 4), repeat=len(extents)), key=work)
    direct = y.size * channels * 3 ** len(extents)
    return best if work(best) < 0.8 * direct else None


def forward(x: Array, w: Array, bias: Array | None, y: Array, window: Window) -> Any:
    tile = tile_for(x, w, y, window)
    if tile is None or not (bias is None or (bias.flags.c_contiguous and bias.dtype == w.dtype)):
        return NotImplemented
    return _convolve(_plan(tile, x, w, y, window.before), x, w, bias, y)


def backward_data(dy: Array, w: Array, dx: Array, window: Window) -> Any:
    """It is a convolution too, by the filters flipped, and with channels and filters swapped."""
    if (tile := tile_for(dy, w, dx, window)) is None:
        return NotImplemented
    plan = _plan(tile, dy, w, dx, tuple(2 - n for n in window.before), is_flipped=True)
    return _convolve(plan, dy, w, None, dx)


def backward_filter(x: Array, dy: Array, dw: Array, window: Window) -> Any:
    if (tile := tile_for(x, dw, dy, window)) is None:
        return NotImplemented
    plan = _plan(tile, x, dw, dy, window.before, correlates=True)
    parts = empty((plan.words.parts, *dw.shape), dw.dtype, "C") if plan.words.parts > 1 else dw
    CORRELATE(
        plan, to_channels_last(x, x.dtype), parts, to_channels_last(dy, x.dtype), _memory(plan)
    )
    return None if parts is dw else reduce(lambda part: part, parts, out=dw[None])


def _convolve(plan: _Plan, x: Array, w: Array, bias: Array | None, y: Array) -> None:
    result = channels_last(y.shape, x.dtype)
    CONVOLVE(plan, to_channels_last(x, x.dtype), w, bias, result, _memory(plan))
    copy(result, y)


def _memory(plan: _Plan) -> Array:
    return empty((plan.whole_bytes + plan.threads * plan.words.scratch_step,), np.uint8)


def _plan(
    tile: tuple[int, ...],
    x: Array,
    w: Array,
    y: Array,
    before: tuple[int, ...],
    is_flipped: bool = False,
    correlates: bool = False,
) -> _Plan:
    channels, filters, taps = x.shape[1], y.shape[1], math.prod(w.shape[2:])
    counts = tuple(-(-n // m) for n, m in zip(y.shape[2:], tile, strict=True))
    tiles, points = x.shape[0] * math.prod(counts), math.prod(m + 2 for m in tile)
    threads = team.threads_for(points * tiles * channels * filters // 32)
    run = 2 * LINE if REGISTER == LINE and filters % (2 * _LANES) == 0 else LINE
    has_few_tiles = tiles <= filters
    block = tiles if has_few_tiles else (12 if correlates else 4) * ROWS
    parts = (
        1 if has_few_tiles else min(threads * -(-tiles // (threads * block * _LONGEST_SUM)), tiles)
    )
    chunks, u_chunk = -(-channels // CHUNK), points * (min(channels, CHUNK) * run + LINE)
    u_bytes = 4 * filters // run * chunks * u_chunk
    v_bytes = chunks * points * (block * 4 * min(channels, CHUNK) + LINE)
    sizes = [
        *[4 * max(channels, filters)] * 2,  # zeros and trash
        8 * math.prod(tile) * block,  # the places of the outputs
        CHUNK * taps * run,  # filters on their way, or the places of the inputs
        points * (block * run + LINE),
        u_chunk if has_few_tiles else u_bytes if correlates else 0,
        0 if has_few_tiles else v_bytes,
    ]
    places = itertools.accumulate(-(-size // LINE) * LINE for size in sizes)
    steps = (4 * taps, 4 * taps * filters) if is_flipped else (4 * taps * channels, 4 * taps)
    numbers = channels, filters, taps, points, math.prod(tile), tiles, block, run
    words = Words(*[0, *numbers, has_few_tiles, parts, *steps, is_flipped, *places])
    whole = v_bytes if has_few_tiles else 0 if correlates else u_bytes
    return _Plan(_in_3d(tile, 1), _in_3d(before, 0), threads, words, whole)


def prepare(plan: _Plan, x: Array, w: Array, y: Array, memory: Array, **bias: Array) -> Task:
    """Bind either kernel. Only the convolution has a `bias`, which may be None."""
    name, *moves = ("convolve", "x", "w", "y") if bias else ("correlate", "x", "dw", "dy")
    offsets, start, tile = bias.get("bias"), address(memory), plan.tile
    places = address(w), 0 if offsets is None else address(offsets), start, start + plan.whole_bytes
    code = *addresses("float32", plan.words.run), *(transforms.compiled(k, tile) for k in moves)
    words = [*plan.words[1 : -len(places + code)], *places, *code]
    words += (-(-n // m) for n, m in zip(_in_3d(y.shape[2:], 1), tile, strict=True))
    reach = [m + 2 if m > 1 else 1 for m in tile]
    for tensor, before, spans in (x, plan.before, reach), (y, (0, 0, 0), tile):
        words += [address(tensor), tensor.strides[0], *_in_3d(tensor.strides[2:], 0)]
        words += [*_in_3d(tensor.shape[2:], 1), *before, *tile, *spans]
    body, arrays = compile_body(SOURCE.format(name)), (x, w, y, memory, offsets)
    blocks = (team.new_block([stage, *words], plan.threads, arrays) for stage in (0, 1))
    first, second = (team.launcher(body, block, plan.threads) for block in blocks)
    return (lambda: (first(), second())) if plan.whole_bytes else second


def _in_3d(values: tuple[int, ...], missing: int) -> tuple[int, ...]:
    return (missing,) * (3 - len(values)) + tuple(values)
