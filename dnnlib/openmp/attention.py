"""Attention for one tile of queries after another, in cache. See `kernels.attention`.

The tiles of all heads of all samples are divided into a part for each thread. A thread copies a
key head into its scratch memory once for all tiles that use it, and sums dk and dv there. If a part
begins among the tiles of a key head, its sums for that head are added in a second stage.

A matrix is (address, bytes per row). Those in scratch memory have rows of whole panels, which
`tiles` multiplies, and of an odd number of cache lines, so that they do not evict each other.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
from numba import int32, uint64

from dnnlib.axes import broadcast_strides
from dnnlib.core.backend import Task
from dnnlib.core.placeholder import Array, address
from dnnlib.kernels.attention import RANDOM_BITS, TILE, Options, group_size
from dnnlib.openmp import scalar, softmax, team, tiles
from dnnlib.openmp.compiler import compile_body, function_address
from dnnlib.openmp.scalar import (
    as_float,
    inline,
    like,
    outlined,
    pasted,
    pointer_like,
    select,
    size_of,
)
from dnnlib.openmp.tiles import LINE
from dnnlib.openmp.vectors import REGISTER

_PANEL = max(LINE, 2 * REGISTER)  # bytes
_BLOCK_ROWS, _BLOCK_DEPTH = 72, 256  # of a product, so that its operands stay in the first cache
_SHORT = 512  # queries, up to which half tiles gain more at a causal diagonal than they lose

# Where things lie in the block of words. Numba would compile a function anew for each Python int.
_SCRATCH, _STAGE, _MULTIPLY, _TRANSPOSE, _PROBABILITIES, _PARTS, _OWN_BYTES = range(2, 9)
_TILES, _TILE, _HEADS, _GROUP, _FIRST_HEAD, _QUERIES, _KEYS, _WIDTH, _V_WIDTH = range(9, 18)
_CAUSAL, _SCALE, _KEEP = range(18, 21)
# A matrix in scratch memory takes two: its offset, and its step.
_OWN_Q, _OWN_KT, _OWN_V, _OWN_P, _OWN_RESULT = np.arange(21, 31, 2)
_OWN_DY, _OWN_K, _OWN_VT, _OWN_G, _OWN_DK, _OWN_DV, _SPILT_DK, _SPILT_DV = np.arange(31, 47, 2)
# An array takes four: its address, and its steps between samples, tokens and heads.
_STATES, _MASK, _BIAS, _DSCORES, _Q, _K, _V, _Y, _DQ, _DK, _DV = np.arange(47, 91, 4)

_PROBABILITIES_SOURCE = """\
def body(words, part, tile):
    attention.probabilities(pointer(words, int64), {real}(0), part, tile)
"""


def prepare_forward(
    options: Options,
    q: Array,
    k: Array,
    v: Array,
    mask: Array,
    states: Array,
    y: Array,
    bias: Array = None,
) -> Task | None:
    return _task("forward", options, states, [mask, bias, None], [q, k, v, y])


def prepare_backward(options: Options, states: Array, **given: Array) -> Task | None:
    optional = [given.get(name) for name in ("mask", "bias", "dscores")]
    arrays = [given[name] for name in ("q", "k", "v", "dy", "dq", "dk", "dv")]
    work = _task("backward", options, states, optional, arrays)
    if work is None or not any(options.other_heads):
        return work

    def run() -> None:
        given["dk"][...], given["dv"][...] = 0, 0  # some key heads may have no queries here
        work()

    return run


def _task(
    name: str, options: Options, states: Array, optional: list[Array], arrays: list[Array]
) -> Task | None:
    q, k, v, *_ = floats = [x for x in (*arrays, *optional) if x is not None]
    if q.dtype.char not in "fd" or not all(_has_rows(x) and x.dtype == q.dtype for x in floats):
        return None
    (samples, queries, heads, width), keys, v_width = q.shape, k.shape[1], v.shape[3]
    tile = TILE // 2 if options.causal and queries <= _SHORT else TILE
    count = samples * heads * -(-queries // tile)
    parts = min(team.threads_for(samples * heads * queries * keys * 4), count)

    shapes = [(tile, width), (width, keys), (keys, v_width), (tile, keys)]
    shapes += [(tile, max(width, v_width))]
    more = [(tile, v_width), (keys, width), (v_width, keys), (tile, keys)]
    more += [(keys, width), (keys, v_width)] * 2
    shapes += more if name == "backward" else [(0, 0)] * len(more)
    steps = [-(-columns * q.itemsize // _PANEL) * _PANEL | LINE for _, columns in shapes]
    sizes = (rows * step for (rows, _), step in zip(shapes, steps, strict=True))
    *offsets, own_bytes = itertools.accumulate(sizes, initial=0)

    words = [0, 0, *tiles.addresses(q.dtype.name, _PANEL)]
    words += [function_address(_PROBABILITIES_SOURCE.format(real=q.dtype.name), True)]
    words += [parts, own_bytes, count, tile, heads]
    words += [group_size(options, q, k), options.other_heads[0], queries, keys, width, v_width]
    words += [options.causal, *map(team.float_word, (options.scale, options.keep_prob))]
    words += itertools.chain(*zip(offsets, steps, strict=True))
    mask, *by_head = optional
    everything = [None if states is None else states[:, None, :, None]]
    everything += [None if mask is None else mask[:, :, None]]
    everything += [None if x is None else x.swapaxes(1, 2) for x in by_head] + arrays
    for x in everything + [None] * (7 - len(arrays)):
        words += [0] * 4 if x is None else [address(x), *broadcast_strides(x, x.shape)[:3]]
    source = f"def body(words):\n    attention.{name}(words, {q.dtype.name}(0))\n"
    body, block = compile_body(source, True), team.new_block(words, parts, everything)
    launch = team.launcher(body, block, parts)

    def run() -> None:
        block[_SCRATCH] = team.scratch(parts * own_bytes)
        for block[_STAGE] in (0, 1) if name == "backward" and parts > 1 else (0,):
            launch()

    return run


def _has_rows(x: Array) -> bool:
    return bool(x.size and x.flags.aligned and (x.shape[-1] == 1 or x.strides[-1] == x.itemsize))


# Places


@inline
def _tiles_of(words: Any, part: int) -> tuple[int, int]:
    return words[_TILES] * part // words[_PARTS], words[_TILES] * (part + 1) // words[_PARTS]


@inline
def _place(words: Any, tile: int) -> tuple[int, int, int]:
    """The sample, the first query and the head of a tile."""
    pair, number = divmod(tile, -(-words[_QUERIES] // words[_TILE]))
    return pair // words[_HEADS], number * words[_TILE], pair % words[_HEADS]


@inline
def _key_place(words: Any, tile: int) -> tuple[int, int, int]:
    sample, _, head = _place(words, tile)
    return sample, 0, (words[_FIRST_HEAD] + head) // words[_GROUP]


@inline
def _is_new_key_head(words: Any, tile: int) -> bool:
    return tile == 0 or _key_place(words, tile) != _key_place(words, tile - 1)


@inline
def _extents(words: Any, first: int) -> tuple[int, int]:
    """The number of queries in a tile, and of the keys that they might see."""
    rows = min(words[_TILE], words[_QUERIES] - first)
    return rows, min(first + rows, words[_KEYS]) if words[_CAUSAL] else words[_KEYS]


@inline
def _matrix(words: Any, array: int, place: Any) -> tuple[int, int]:
    offset = place[0] * words[array + 1] + place[1] * words[array + 2] + place[2] * words[array + 3]
    return words[array] + offset, words[array + 2]


@inline
def _own(words: Any, part: int, which: int) -> tuple[int, int]:
    return words[_SCRATCH] + part * words[_OWN_BYTES] + words[which], words[which + 1]


@inline
def _row(matrix: Any, i: int, zero: Any) -> Any:
    return pointer_like(matrix[0] + i * matrix[1], zero)


@inline
def _padded(columns: int, zero: Any) -> int:
    lanes: int = _PANEL // size_of(zero)
    return -(-columns // lanes) * lanes


# Matrices


@outlined
def _copy(zero: Any, source: Any, target: Any, rows: int, columns: int, pads: bool) -> None:
    nbytes = columns * size_of(zero)
    for i in range(rows):
        for offset in range(0, nbytes - LINE + 1, LINE):
            scalar.copy_line(source[0] + i * source[1] + offset, target[0] + i * target[1] + offset)
        x, y = _row(source, i, zero), _row(target, i, zero)
        for j in range(nbytes // LINE * LINE // size_of(zero), columns):
            y[j] = x[j]
        for j in range(columns, _padded(columns, zero) if pads else 0):
            y[j] = zero


@outlined
def _transpose(words: Any, zero: Any, source: Any, target: Any, columns: int) -> None:
    tiles.transpose(words[_TRANSPOSE], source, target, words[_KEYS], columns)
    for i in range(columns):
        for j in range(words[_KEYS], _padded(words[_KEYS], zero)):
            _row(target, i, zero)[j] = zero


@outlined
def _product(
    words: Any, size: int, extents: Any, a: Any, b: Any, c: Any, alpha: float, beta: float
) -> None:
    """c = alpha·a·b + beta·c, for (rows, columns, depth). `a` has a step for its columns too."""
    rows, columns, depth = extents
    for start in range(0, depth, _BLOCK_DEPTH):
        factors, terms = (alpha, 1.0 if start else beta), min(_BLOCK_DEPTH, depth - start)
        for top in range(0, rows, _BLOCK_ROWS):
            sizes = min(_BLOCK_ROWS, rows - top), 1, terms
            block = a[0] + top * a[1] + start * a[2], a[1], a[2]
            for left in range(0, columns * size, _PANEL):
                panel, corner = (b[0] + start * b[1] + left, b[1]), (c[0] + top * c[1] + left, c[1])
                tiles.multiply(words[_MULTIPLY], sizes, block, panel, corner, factors, (b[0], 0))


@inline
def _prefetch(words: Any, size: int, place: Any, following: Any, i: int) -> None:
    """Fetch row i of what comes next, as a head's rows lie too far apart to be guessed."""
    of_keys = place[0], place[1] + i, (words[_FIRST_HEAD] + place[2]) // words[_GROUP] + 1
    rows = (
        _matrix(words, _Q, (following[0], following[1] + i, following[2]))[0],
        _matrix(words, _Y, (following[0], following[1] + i, following[2]))[0],
        _matrix(words, _K, of_keys)[0],
        _matrix(words, _V, of_keys)[0],
    )
    for offset in range(0, words[_WIDTH] * size, LINE):
        for row in rows:
            tiles.prefetch(row + offset)


# The two passes


@pasted
def probabilities(words: Any, zero: Any, part: int, tile: int) -> None:
    """Copy a tile of q, and compute its P. Both passes call one compiled copy of this."""
    place, following = _place(words, tile), _place(words, tile + 1)
    (rows, keys), size, lowest = _extents(words, place[1]), size_of(zero), like(zero, -math.inf)
    q, kt, p = _own(words, part, _OWN_Q), _own(words, part, _OWN_KT), _own(words, part, _OWN_P)
    _copy(zero, _matrix(words, _Q, place), q, rows, words[_WIDTH], True)
    extents = rows, keys, words[_WIDTH]
    _product(words, size, extents, (*q, size), kt, p, as_float(words[_SCALE]), 0.0)
    for i in range(rows):
        row, visible = _row(p, i, zero), min(place[1] + i + 1, keys) if words[_CAUSAL] else keys
        if words[_BIAS]:
            bias = _row(_matrix(words, _BIAS, place), i, zero)
            for j in range(visible):
                row[j] += bias[j]
        if words[_MASK]:
            mask = _row(_matrix(words, _MASK, place), i, zero)
            for j in range(visible):
                row[j] = select(mask[j] > 0, row[j], lowest)
        _prefetch(words, size, place, following, i)
        whole = _padded(visible, zero)  # so that the softmax has no scalar remainder
        for j in range(visible, whole):
            row[j] = lowest
        softmax.forward(whole, row, row, 1.0, 0.0, False, False, False)
        for j in range(whole, _padded(keys, zero)):
            row[j] = zero


@inline
def _dropout(words: Any, zero: Any, place: Any, i: int) -> tuple[int, int, Any]:
    """A row's random state, the bound below which an entry is kept, and what it is scaled by."""
    keep, state = as_float(words[_KEEP]), pointer_like(_matrix(words, _STATES, place)[0], i)[0]
    return scalar.mix(state, place[1] + i), math.ceil(keep * 2**RANDOM_BITS), like(zero, 1 / keep)


@inline
def _factor(dropout: Any, key: int, zero: Any) -> Any:
    bits = int32(uint64(scalar.mix(dropout[0], key)) >> uint64(64 - RANDOM_BITS))
    return select(bits < dropout[1], dropout[2], zero)


@pasted
def forward(words: Any, zero: Any) -> None:
    size, width = size_of(zero), words[_V_WIDTH]
    for part in range(*scalar.share(words, words[_PARTS], 1)):
        v, p, y = (
            _own(words, part, _OWN_V),
            _own(words, part, _OWN_P),
            _own(words, part, _OWN_RESULT),
        )
        start, stop = _tiles_of(words, part)
        for tile in range(start, stop):
            if tile == start or _is_new_key_head(words, tile):
                place, kt = _key_place(words, tile), _own(words, part, _OWN_KT)
                _transpose(words, zero, _matrix(words, _K, place), kt, words[_WIDTH])
                _copy(zero, _matrix(words, _V, place), v, words[_KEYS], width, True)
            place = _place(words, tile)
            rows, keys = _extents(words, place[1])
            scalar.call(words[_PROBABILITIES], (words, part, tile))
            for i in range(rows if words[_STATES] else 0):
                row, dropout = _row(p, i, zero), _dropout(words, zero, place, i)
                for j in range(_padded(keys, zero)):
                    row[j] *= _factor(dropout, j, zero)
            _product(words, size, (rows, width, keys), (*p, size), v, y, 1.0, 0.0)
            _copy(zero, y, _matrix(words, _Y, place), rows, width, False)


@pasted
def backward(words: Any, zero: Any) -> None:
    if words[_STAGE]:
        _add_spilt(words, zero)
        return
    keys, width, v_width = words[_KEYS], words[_WIDTH], words[_V_WIDTH]
    for part in range(*scalar.share(words, words[_PARTS], 1)):
        start, stop = _tiles_of(words, part)
        while start < stop:
            place, spills = _key_place(words, start), not _is_new_key_head(words, start)
            k = _own(words, part, _OWN_K)
            _copy(zero, _matrix(words, _K, place), k, keys, width, True)
            _transpose(words, zero, k, _own(words, part, _OWN_KT), width)
            _transpose(words, zero, _matrix(words, _V, place), _own(words, part, _OWN_VT), v_width)
            dk = _own(words, part, _SPILT_DK if spills else _OWN_DK)
            dv = _own(words, part, _SPILT_DV if spills else _OWN_DV)
            for j in range(keys * (dk[1] + dv[1]) // size_of(zero)):  # dv follows dk
                _row(dk, 0, zero)[j] = zero
            while start < stop and _key_place(words, start) == place:
                scalar.call(words[_PROBABILITIES], (words, part, start))
                _backward_tile(words, zero, part, _place(words, start), dk, dv)
                start += 1
            if not spills:
                _copy(zero, dk, _matrix(words, _DK, place), keys, width, False)
                _copy(zero, dv, _matrix(words, _DV, place), keys, v_width, False)


@inline
def _backward_tile(words: Any, zero: Any, part: int, place: Any, dk: Any, dv: Any) -> None:
    (rows, keys), size, scale = _extents(words, place[1]), size_of(zero), as_float(words[_SCALE])
    width, v_width = words[_WIDTH], words[_V_WIDTH]
    q, k, vt = _own(words, part, _OWN_Q), _own(words, part, _OWN_K), _own(words, part, _OWN_VT)
    p, g = _own(words, part, _OWN_P), _own(words, part, _OWN_G)
    dy, dq = _own(words, part, _OWN_DY), _own(words, part, _OWN_RESULT)
    _copy(zero, _matrix(words, _Y, place), dy, rows, v_width, True)
    _product(words, size, (rows, keys, v_width), (*dy, size), vt, g, 1.0, 0.0)
    for i in range(rows):
        _through_softmax(words, zero, place, i, keys, _row(p, i, zero), _row(g, i, zero))
    _product(words, size, (rows, width, keys), (*g, size), k, dq, scale, 0.0)
    _copy(zero, dq, _matrix(words, _DQ, place), rows, width, False)
    _product(words, size, (keys, width, rows), (g[0], size, g[1]), q, dk, scale, 1.0)
    _product(words, size, (keys, v_width, rows), (p[0], size, p[1]), dy, dv, 1.0, 1.0)
    for i in range(rows if words[_DSCORES] else 0):
        dscores, ds = _row(_matrix(words, _DSCORES, place), i, zero), _row(g, i, zero)
        for j in range(words[_KEYS]):
            dscores[j] = ds[j] if j < keys else zero


@inline
def _through_softmax(words: Any, zero: Any, place: Any, i: int, keys: int, p: Any, g: Any) -> None:
    """Turn one row of p into P ∘ M, and that of g from dy·vᵀ into dS."""
    whole = _padded(keys, zero)
    for j in range(keys, whole):
        g[j] = zero
    if not words[_STATES]:
        softmax.backward(whole, p, g, g, 1.0, 0.0, False, False)
        return
    dropout = _dropout(words, zero, place, i)
    for j in range(whole):
        g[j] *= _factor(dropout, j, zero)
    total = softmax.weighted_sum(whole, p, g, False)
    for j in range(whole):
        g[j] = p[j] * (g[j] - total)
        p[j] *= _factor(dropout, j, zero)


@inline
def _add_spilt(words: Any, zero: Any) -> None:
    """Add each part's sums for a key head that an earlier part began. Threads divide the keys."""
    first, last = scalar.share(words, words[_KEYS], 1)
    for part in range(words[_PARTS]):
        tile = _tiles_of(words, part)[0]
        if _is_new_key_head(words, tile):
            continue
        for own, array, width in (_SPILT_DK, _DK, _WIDTH), (_SPILT_DV, _DV, _V_WIDTH):
            terms, sums = _own(words, part, own), _matrix(words, array, _key_place(words, tile))
            for i in range(first, last):
                term, total = _row(terms, i, zero), _row(sums, i, zero)
                for j in range(words[width]):
                    total[j] += term[j]
