"""The product of a few rows of A with a narrow panel of B, summed in registers.

A is read an entry at a time, so it may lie in any way. B and C need a contiguous run in each row.
Nothing has to be packed, which is what thin products and Winograd's many small ones need.
"""

from __future__ import annotations

from typing import Any

from numba import int64, types
from numba.core import cgutils
from numba.extending import intrinsic

from dnnlib.openmp.compiler import function_address
from dnnlib.openmp.scalar import call, float64_bits, inline, pointer_like, size_of
from dnnlib.openmp.vectors import REGISTER, Vectors

LINE = 64
"""The bytes in a cache line, and in the narrowest run."""

ROWS = 8 if REGISTER == 64 else 6
"""The rows of a tile. With AVX2, its sums then take 12 of the 16 registers."""

_SQUARE = 32  # bytes in a side of the squares that are transposed in registers


_PRODUCT = """\
whole, four, one = (tiles.tile({real}, rows, {run}) for rows in ({rows}, 4, 1))

def body(rows, panels, depth, a, a_row, a_step, b, b_step, c, c_row, alpha, beta, ahead, pace):
    factors = {real}(as_float(alpha)), {real}(as_float(beta))
    while rows:
        sizes, wishes = (panels, depth), (ahead, pace)
        arguments = sizes, (a, a_row, a_step), (b, b_step), (c, c_row), factors, wishes
        if rows >= {rows} and (rows != 8 or {rows} == 8):  # 6 and 2 would be slower than 4 and 4
            whole(*arguments)
            done = {rows}
        elif rows >= 4:
            four(*arguments)
            done = 4
        else:
            one(*arguments)
            done = 1
        rows, a, c = rows - done, a + done * a_row, c + done * c_row
"""
_TRANSPOSITION = """\
def body(source, source_step, target, target_step, rows, columns):
    tiles.transposition({real}(0), (source, source_step), (target, target_step), rows, columns)
"""


def addresses(real: str, run: int) -> list[int]:
    """Compile the functions of `multiply` and `transpose`, for panels `run` bytes wide."""
    sources = _PRODUCT, _TRANSPOSITION
    return [function_address(source.format(real=real, run=run, rows=ROWS)) for source in sources]


@inline
def multiply(function: int, sizes: Any, a: Any, b: Any, c: Any, factors: Any, ahead: Any) -> None:
    """Set c = alpha·a·b + beta·c, for `sizes` (rows, panels, depth) and `factors` (alpha, beta).

    `a` is (address, row step, column step), and the others are (address, row step). Each panel of
    `b` goes on where the one before it ends. Meanwhile the cache lines that `ahead` walks through
    are fetched, one for each row of `b`.
    """
    alpha, beta = float64_bits(factors[0]), float64_bits(factors[1])
    call(function, (*sizes, *a, *b, *c, alpha, beta, *ahead))


@inline
def transpose(function: int, source: Any, target: Any, rows: int, columns: int) -> None:
    """Set target[j, i] = source[i, j]. Each matrix is (address, row step), with contiguous rows."""
    call(function, (*source, *target, rows, columns))


def tile(real: Any, rows: int, run: int) -> Any:
    """Make the instructions that `multiply` runs on so many rows."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        v = Vectors(builder, context.get_value_type(real), REGISTER)
        sizes, a, b, c, factors, ahead = (cgutils.unpack_tuple(builder, x) for x in args)
        places = [(i, j) for i in range(rows) for j in range(0, run, REGISTER)]
        with cgutils.for_range(builder, sizes[0]) as panel:
            sums = {place: cgutils.alloca_once_value(builder, v.type(None)) for place in places}
            first = builder.mul(panel.index, sizes[1])
            with cgutils.for_range(builder, sizes[1]) as term:
                row = builder.add(first, term.index)
                v.prefetch(v.at(ahead[0], row, ahead[1]), cache=2)
                ys = {j: v.load(v.at(v.at(b[0], row, b[1]), j)) for j in range(0, run, REGISTER)}
                for i, j in places:
                    x = v.broadcast(v.at(v.at(a[0], i, a[1]), term.index, a[2]))
                    builder.store(v.fma(x, ys[j], builder.load(sums[i, j])), sums[i, j])
            corner = v.at(c[0], panel.index, run)
            _store(v, {v.at(v.at(corner, i, c[1]), j): sums[i, j] for i, j in places}, *factors)
        return context.get_dummy_value()

    pair, triple = types.UniTuple(int64, 2), types.UniTuple(int64, 3)
    signature = types.void(pair, triple, pair, pair, types.UniTuple(real, 2), pair)
    return intrinsic(lambda typing, sizes, a, b, c, factors, ahead: (signature, emit))


def _store(v: Vectors, sums: dict[Any, Any], alpha: Any, beta: Any) -> None:
    """Write alpha·sum + beta·c at each address. With beta = 0, what was there is never read."""
    builder = v.builder
    with builder.if_else(builder.fcmp_ordered("==", beta, beta.type(0))) as branches:
        for branch, adds in zip(branches, (False, True), strict=True):
            with branch:
                for place, total in sums.items():
                    new = builder.fmul(v.splat(alpha), builder.load(total))
                    v.store(v.fma(v.splat(beta), v.load(place), new) if adds else new, place)


@inline
def transposition(zero: Any, source: Any, target: Any, rows: int, columns: int) -> None:
    size = size_of(zero)
    side = _SQUARE // size
    if min(rows, columns) < side:
        for i in range(rows):
            for j in range(columns):
                x = pointer_like(source[0] + i * source[1], zero)[j]
                pointer_like(target[0] + j * target[1], zero)[i] = x
        return
    for top in range(0, rows, 2 * side):  # two squares fill a line of the target
        for left in range(0, columns, side):
            j = min(left, columns - side)  # the last square moves back to be whole
            for down in range(top, min(top + 2 * side, rows), side):
                i = min(down, rows - side)
                x, y = source[0] + i * source[1] + j * size, target[0] + j * target[1] + i * size
                _transpose_square(zero, x, source[1], y, target[1])


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Start to bring a line into the second cache. Any address is harmless."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        Vectors(builder, context.get_value_type(types.float32), REGISTER).prefetch(args[0], cache=2)
        return context.get_dummy_value()

    return types.void(int64), emit


@intrinsic
def _transpose_square(typing: Any, zero: Any, x: Any, x_step: Any, y: Any, y_step: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        v = Vectors(builder, context.get_value_type(zero), _SQUARE)
        n = v.lanes
        rows = [v.load(v.at(args[1], i, args[2])) for i in range(n)]
        for half in (2**power for power in range(n.bit_length() - 1)):
            # Swap the two off-diagonal quarters of each block of twice that size.
            upper = [n + j - half if j & half else j for j in range(n)]
            lower = [n + j if j & half else j + half for j in range(n)]
            rows = [
                v.shuffle(rows[i & ~half], rows[i | half], lower if i & half else upper)
                for i in range(n)
            ]
        for i, row in enumerate(rows):
            v.store(row, v.at(args[3], i, args[4]))
        return context.get_dummy_value()

    return types.void(zero, int64, int64, int64, int64), emit
