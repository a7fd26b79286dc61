"""The parts of `panels` that must keep many vectors in registers, which no plain loop would."""

from __future__ import annotations

from typing import Any

from numba import int64, types
from numba.core import cgutils
from numba.extending import intrinsic

from dnnlib.openmp.vectors import FEATURES, I64, Vectors

SUITS_THIS_PROCESSOR = {"+avx512f", "+sse4a"} <= FEATURES
"""Whether this is an AMD processor (only they have SSE4a) with AVX-512. On Skylake oneDNN wins."""

VECTOR, RUN, COLUMNS = 64, 256, 6
"""Bytes in a vector (and in a cache line), bytes in a column of a tile, and columns in a tile.

A tile's sums take 24 of AVX-512's 32 registers.
"""

_STEPS_AHEAD = 24


@intrinsic
def multiply(
    typing: Any, zero: Any, depth: Any, a: Any, b: Any, tile: Any, wishes: Any, count: Any
) -> Any:
    """Set tile = a·b, for `depth` runs in a row at `a`, and b as (address, row step, column step).

    Meanwhile it asks for the `count` cache lines whose addresses lie at `wishes`. They are spread
    over the first two thirds of the loop, so that the last has arrived by its end.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _, depth, a, b, tile, wishes, count = args
        v = Vectors(builder, context.get_value_type(zero), VECTOR)
        b, row_step, column_step = cgutils.unpack_tuple(builder, b)
        pace = builder.udiv(builder.mul(count, I64(3 * 2**31)), depth)  # in units of 2⁻³²
        offsets = range(0, RUN, VECTOR)
        sums = {
            (i, j): cgutils.alloca_once_value(builder, v.type(None))
            for j in range(COLUMNS)
            for i in offsets
        }
        with cgutils.for_range(builder, depth) as loop:
            k = loop.index
            due = builder.lshr(builder.mul(k, pace), I64(32))
            due = builder.select(builder.icmp_signed("<", due, count), due, I64(0))
            v.prefetch(v.load(v.at(wishes, due, 8), I64), cache=2)
            row = v.at(b, k, row_step)
            in_turn = v.at(row, builder.and_(k, I64(7)), column_step)
            v.prefetch(v.at(in_turn, COLUMNS, column_step), cache=2)  # for the next tile
            v.prefetch(v.at(in_turn, _STEPS_AHEAD, row_step), cache=1)
            xs = {i: v.load(v.at(v.at(a, k, RUN), i)) for i in offsets}
            for j in range(COLUMNS):
                y = v.broadcast(v.at(row, j, column_step))
                for i, x in xs.items():
                    builder.store(v.fma(x, y, builder.load(sums[i, j])), sums[i, j])
        for (i, j), total in sums.items():
            v.store(builder.load(total), v.at(tile, j * RUN + i))
        return context.get_dummy_value()

    return types.void(zero, int64, int64, types.UniTuple(int64, 3), int64, int64, int64), emit


@intrinsic
def copy_square(
    typing: Any, zero: Any, source: Any, source_step: Any, target: Any, flip: Any
) -> Any:
    """Copy a square of vectors to places a run apart, transposed if `flip`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _, source, source_step, target, flip = args
        v = Vectors(builder, context.get_value_type(zero), VECTOR)
        rows = [v.load(v.at(source, i, source_step)) for i in range(v.lanes)]
        half = v.lanes // 2
        zips = [[h + i // 2 + i % 2 * v.lanes for i in range(v.lanes)] for h in (0, half)]
        with builder.if_else(flip) as branches:
            for branch, rounds in zip(branches, (half.bit_length(), 0), strict=True):
                with branch:
                    out = rows
                    for _ in range(rounds):  # log₂ n perfect shuffles are a transpose
                        out = [
                            v.shuffle(out[i], out[i + half], z) for i in range(half) for z in zips
                        ]
                    for i, row in enumerate(out):
                        v.store(row, v.at(target, i * RUN))
        return context.get_dummy_value()

    return types.void(zero, int64, int64, int64, types.boolean), emit
