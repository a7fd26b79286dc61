"""Large products, blocked as Goto and van de Geijn do, but without waiting for memory.

C is column-major, and a run is 256 bytes of one column. For each block of B, and each panel of A
that is one run high, `multiply` makes one tile of C after another::

    tile (run × 6)  =  panel (run × depth)  ·  six columns of the block (depth × 6)

A BLAS stops to pack each panel. Here a few pieces of the next panel are packed after each tile,
from cache: they were that tile's wishes, which `multiply` prefetches while it computes.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from numba import int64

from dnnlib.core.backend import Task
from dnnlib.core.placeholder import Array, address
from dnnlib.core.threads import num_threads
from dnnlib.openmp import scalar, team
from dnnlib.openmp.compiler import compile_body
from dnnlib.openmp.microkernel import COLUMNS, RUN, VECTOR, copy_square, multiply
from dnnlib.openmp.scalar import inline, like, outlined, pointer, pointer_like, size_of

_DEEPEST, _WIDEST = 768, 1026  # of a block. Two panels that deep stay in the second-level cache
_MOST_WISHES = 2048

# Where things lie in the block of words. A matrix takes three: its address, and two strides.
_SCRATCH, _M, _N, _K, _DEPTH, _WIDTH, _ALPHA, _BETA = range(2, 10)
_A, _B, _C = range(10, 19, 3)

# Where things lie in a thread's scratch memory.
_TILE, _WISHES = 0, COLUMNS * RUN
_PANELS = _WISHES + 8 * _MOST_WISHES
_BLOCK = _PANELS + 2 * _DEEPEST * RUN
_SCRATCH_BYTES = _BLOCK + _DEEPEST * _WIDEST * 8


def prepare(alpha: float, a: Array, b: Array, beta: float, c: Array) -> Task:
    """Prepare a product. Each matrix needs a contiguous axis, and C at least 6 × 6 entries."""
    if c.strides[0] != c.itemsize:
        a, b, c = b.T, a.T, c.T
    (m, k), n, threads = a.shape, b.shape[1], num_threads()
    words = [0, m, n, k, _even(k, _DEEPEST, RUN // c.itemsize), _even(n, _WIDEST, COLUMNS)]
    words += map(team.float_word, (alpha, beta))
    for x in (a, b, c):
        words += [address(x), *x.strides]
    body = compile_body(f"def body(words):\n    panels.product(words, {c.dtype.name}(0))\n")
    block = team.new_block(words, threads, (a, b, c))
    launch = team.launcher(body, block, threads)

    def run() -> None:
        block[_SCRATCH] = team.scratch(threads * _SCRATCH_BYTES)
        launch()

    return run


def _even(extent: int, most: int, grain: int) -> int:
    """The size of the fewest equal parts, in whole grains."""
    parts = -(-extent // most)
    return -(-extent // (parts * grain)) * grain


class _Panel(NamedTuple):
    """A[top : top + rows, first : first + depth], and the address that it is packed at."""

    top: int
    rows: int
    first: int
    depth: int
    packed: int


@inline
def product(words: Any, zero: Any) -> None:
    """Compute this thread's part of C's longer side. No entry's sum depends on the thread."""
    top, bottom, start, stop = 0, words[_M], 0, words[_N]
    if bottom >= stop:
        top, bottom = scalar.share(words, bottom, RUN // size_of(zero))
    else:
        start, stop = scalar.share(words, stop, COLUMNS)
    scratch = words[_SCRATCH] + scalar.thread_number(words) * _SCRATCH_BYTES
    for left in range(start, stop if top < bottom else 0, words[_WIDTH]):
        for first in range(0, words[_K], words[_DEPTH]):
            _block(words, zero, scratch, top, bottom, first, left, min(words[_WIDTH], stop - left))


@inline
def _block(
    words: Any, zero: Any, scratch: int, top: int, bottom: int, first: int, left: int, width: int
) -> None:
    size, depth = size_of(zero), min(words[_DEPTH], words[_K] - first)
    run, tiles = RUN // size, (width + COLUMNS - 1) // COLUMNS
    packs_b = words[_B + 1] != size  # contiguous columns are read where they lie
    if packs_b:
        _pack_block(words, zero, first, depth, left, width // COLUMNS, scratch + _BLOCK)
    pieces, spare = (depth + run - 1) // run * (RUN // VECTOR), scratch + _PANELS + depth * RUN
    panel = _Panel(top, min(run, bottom - top), first, depth, scratch + _PANELS)
    _pack_pieces(words, zero, panel, 0, pieces)
    for below in range(top + run, bottom + run, run):
        coming = _Panel(below, min(run, bottom - below), first, depth, spare)
        due = pieces if below < bottom else 0
        for t in range(tiles):
            column = left + t * COLUMNS
            start = min(column, words[_N] - COLUMNS)  # the last tile moves left to be whole
            b, steps = _at(words, _B, first, start), (words[_B + 1], words[_B + 2])
            if packs_b and start == column:
                b, steps = scratch + _BLOCK + t * depth * COLUMNS * size, (COLUMNS * size, size)
            own = due * t // tiles, due * (t + 1) // tiles
            count = _wishes(words, zero, scratch + _WISHES, panel, start, coming, *own)
            multiply(
                zero, depth, panel.packed, (b, *steps), scratch + _TILE, scratch + _WISHES, count
            )
            _store_tile(words, zero, scratch, panel, start, column)
            _pack_pieces(words, zero, coming, *own)
        panel, spare = coming, panel.packed


@inline
def _at(words: Any, matrix: int, i: int, j: int) -> int:
    return int(words[matrix] + i * words[matrix + 1] + j * words[matrix + 2])


@inline
def _piece(words: Any, zero: Any, number: int) -> tuple[int, int, int, int]:
    """Return the corner and shape of a panel's piece: as many runs of A as a vector has lanes."""
    run, lanes = RUN // size_of(zero), VECTOR // size_of(zero)
    if words[_A + 1] == size_of(zero):
        return 0, number * lanes, run, lanes
    across, down = divmod(number, RUN // VECTOR)
    return down * lanes, across * run, lanes, run


@outlined
def _pack_pieces(words: Any, zero: Any, panel: _Panel, start: int, stop: int) -> None:
    size = size_of(zero)
    lanes, flip, step = VECTOR // size, words[_A + 1] != size, max(words[_A + 1], words[_A + 2])
    for number in range(start, stop):
        row, column, height, width = _piece(words, zero, number)
        for i in range(row, row + height, lanes):
            for k in range(column, min(column + width, panel.depth), lanes):
                source = _at(words, _A, panel.top + i, panel.first + k)
                target = panel.packed + k * RUN + i * size
                if i + lanes <= panel.rows and k + lanes <= panel.depth:
                    copy_square(zero, source, step, target, flip)
                    continue
                for entry in range(lanes * min(lanes, panel.depth - k)):  # at an edge of A
                    right, down = divmod(entry, lanes)
                    x = pointer_like(source + down * words[_A + 1] + right * words[_A + 2], zero)
                    is_inside = i + down < panel.rows
                    pointer_like(target + right * RUN, zero)[down] = x[0] if is_inside else zero


@inline
def _pack_block(
    words: Any, zero: Any, first: int, depth: int, left: int, tiles: int, packed: int
) -> None:
    """Deal B's contiguous rows out to the tiles, a few at a time and six entries to each."""
    size = size_of(zero)
    for few in range(0, depth, 8):
        for t in range(tiles):
            for k in range(few, min(few + 8, depth)):
                x = pointer_like(_at(words, _B, first + k, left + t * COLUMNS), zero)
                y = pointer_like(packed + (t * depth + k) * COLUMNS * size, zero)
                y[0], y[1], y[2], y[3], y[4], y[5] = x[0], x[1], x[2], x[3], x[4], x[5]


@inline
def _wishes(
    words: Any, zero: Any, table: int, panel: _Panel, j: int, coming: _Panel, start: int, stop: int
) -> int:
    """List the cache lines that are needed right after this tile, and count them."""
    count = _wish(table, 0, _at(words, _C, panel.top, j), words[_C + 2], COLUMNS)
    for number in range(start, stop):
        i, k, _, _ = _piece(words, zero, number)
        first = _at(words, _A, coming.top + i, coming.first + k)
        step = max(words[_A + 1], words[_A + 2])
        count = _wish(table, count, first, step, VECTOR // size_of(zero))
    return int(count)


@outlined
def _wish(table: int, count: int, first: int, step: int, runs: int) -> int:
    for number in range(min(runs, (_MOST_WISHES - count) // (RUN // VECTOR))):
        for offset in range(0, RUN, VECTOR):
            pointer(table, int64)[count] = first + number * step + offset
            count += 1
    return count


@inline
def _store_tile(words: Any, zero: Any, scratch: int, panel: _Panel, start: int, new: int) -> None:
    """Store the tile's columns from `new` on."""
    alpha = like(zero, scalar.as_float(words[_ALPHA]))
    beta = like(zero, 1.0 if panel.first else scalar.as_float(words[_BETA]))
    for j in range(new, start + COLUMNS):
        x = pointer_like(scratch + _TILE + (j - start) * RUN, zero)
        y = pointer_like(_at(words, _C, panel.top, j), zero)
        if beta == 0:
            for i in range(panel.rows):
                y[i] = alpha * x[i]
        else:
            for i in range(panel.rows):
                y[i] = alpha * x[i] + beta * y[i]
