"""The loops of Winograd's convolution, blocked so that what they transform stays in cache.

With the channels last, each point ξ of a transformed tile makes one matrix product::

    M[ξ] (tiles × filters)  =  V[ξ] (tiles × channels) · U[ξ] (channels × filters)

Filters go by panels and channels by chunks. Of V and U, only the smaller is ever stored whole, by
a first stage. The other is made a block at a time, just before its use, and so is M.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from numba import float32, int64

from dnnlib.openmp import scalar
from dnnlib.openmp.scalar import call, inline, outlined, pointer
from dnnlib.openmp.team import HEADER_WORDS
from dnnlib.openmp.tiles import LINE, multiply, transpose

CHUNK = 64
"""The channels in a chunk. Short sums also round less."""


class Words(NamedTuple):
    """The numbers of one call. Steps are in bytes, and a tensor has three spatial axes."""

    stage: int
    channels: int
    filters: int
    taps: int
    points: int  # of a transformed tile
    results: int  # of a tile
    tiles: int  # in all samples
    block: int  # tiles at a time
    run: int  # the width of a panel
    has_few_tiles: int  # then V is the one that is stored whole
    parts: int  # of the filters' gradient
    filter_step: int
    channel_step: int
    is_flipped: int
    # Where things lie in a thread's scratch memory, behind its zeros, and where that ends.
    at_trash: int
    at_places: int
    at_staged: int
    at_products: int
    at_u: int
    at_v: int
    scratch_step: int
    # Addresses
    w: int = 0
    bias: int = 0
    whole: int = 0  # V or U
    scratch: int = 0
    multiply: int = 0
    transpose: int = 0
    x_transform: int = 0
    w_transform: int = 0
    y_transform: int = 0


# Behind those come the tiles along each axis, and then x and y. A tensor has its address, its four
# strides, and for each axis its extent, its padding, the tiles' size and how far one reaches.
_COUNTS = HEADER_WORDS + len(Words._fields)
_X, _Y = _COUNTS + 3, _COUNTS + 20
_READ = f"Words({', '.join(f'words[{k}]' for k in range(HEADER_WORDS, _COUNTS))})"
SOURCE = f"def body(words):\n    winograd.{{}}(words, winograd.{_READ})\n"


@inline
def convolve(words: Any, n: Words) -> None:
    own, panels = _own_scratch(words, n), 4 * n.filters // n.run
    if n.stage == 0 and not n.has_few_tiles:
        for k in range(*scalar.share(words, panels * _chunks(n), 1)):
            panel, chunk = divmod(k, _chunks(n))
            _transform_filters(n, own, panel, chunk, n.whole + k * n.points * _u_step(n))
        return
    start, stop = _own_range(words, n.tiles, not (n.stage and n.has_few_tiles))
    for first in range(start, stop, n.block):
        count, v = min(n.block, stop - first), n.whole if n.has_few_tiles else own + n.at_v
        _prepare_block(words, n, own, first, count, v, own + n.at_trash)
        for panel in range(*_own_range(words, panels * n.stage, n.has_few_tiles > 0)):
            _convolve_panel(n, own, count, v, panel)


@inline
def correlate(words: Any, n: Words) -> None:
    """Compute the filters' gradient. Each of its `parts` is the sum over a range of the tiles."""
    own, panels = _own_scratch(words, n), 4 * n.filters // n.run
    for part in range(*_own_range(words, n.parts, not n.has_few_tiles)):
        start, stop = n.tiles * part // n.parts, n.tiles * (part + 1) // n.parts
        if n.stage == 0:
            start, stop = scalar.share(words, n.tiles, 1)
        for first in range(start, stop, n.block):
            count, v = min(n.block, stop - first), n.whole if n.has_few_tiles else own + n.at_v
            _prepare_block(words, n, own, first, count, v, own)
            dw = n.w + part * n.filters * n.filter_step if first + count == stop else 0
            for panel in range(*_own_range(words, panels * n.stage, n.has_few_tiles > 0)):
                _correlate_panel(n, own, count, v, panel, first > start, dw)


@inline
def _prepare_block(
    words: Any, n: Words, own: int, first: int, count: int, v: int, outside: int
) -> None:
    """Write V[chunk][ξ][tile][channel] unless the first stage has, and list the places in y."""
    table, step = own + n.at_staged, _v_step(n)
    for t in range(count if n.stage == 0 or not n.has_few_tiles else 0):
        _list_places(words, _X, first + t, own, table)
        row = v + (t if n.stage else first + t) * _v_row(n)
        for chunk in range(_chunks(n)):
            place, nbytes = row + chunk * n.points * step, 4 * _depth(n, chunk)
            call(n.x_transform, (table, 4 * CHUNK * chunk, place, step, own, nbytes))
    for t in range(count * n.stage):
        _list_places(words, _Y, first + t, outside, own + n.at_places + 8 * n.results * t)


@inline
def _transform_filters(n: Words, own: int, panel: int, chunk: int, u: int) -> None:
    """Write U[ξ][channel][filter] for one panel and one chunk."""
    staged, depth, lanes, run = own + n.at_staged, _depth(n, chunk), n.run // 4, n.run
    w = n.w + panel * lanes * n.filter_step + chunk * CHUNK * n.channel_step
    together = 1 if n.is_flipped else depth  # channels that follow each other in w
    for c in range(0, depth, together):
        source, target = (w + c * n.channel_step, n.filter_step), (staged + c * n.taps * run, run)
        transpose(n.transpose, source, target, lanes, together * n.taps)
    first, step = ((n.taps - 1) * run, -run) if n.is_flipped else (0, run)
    for c in range(depth):
        source = staged + c * n.taps * run + first, step
        call(n.w_transform, (*source, u + c * run, _u_step(n), own, run))


@inline
def _convolve_panel(n: Words, own: int, count: int, v: int, panel: int) -> None:
    m, m_step, u_step, run = own + n.at_products, n.block * n.run + LINE, _u_step(n), n.run
    for chunk in range(_chunks(n)):
        u = n.whole + (panel * _chunks(n) + chunk) * n.points * u_step
        if n.has_few_tiles:
            u = own + n.at_u
            _transform_filters(n, own, panel, chunk, u)
        factors = 1.0, 1.0 if chunk else 0.0
        for k in range(n.points):
            a = v + (chunk * n.points + k) * _v_step(n), _v_row(n), int64(4)
            b, c, ahead = (u + k * u_step, run), (m + k * m_step, run), (u + (k + 1) * u_step, run)
            multiply(n.multiply, (count, 1, _depth(n, chunk)), a, b, c, factors, ahead)
    bias = n.bias + panel * run if n.bias else own
    for t in range(count):
        table = own + n.at_places + 8 * n.results * t
        call(n.y_transform, (m + t * run, m_step, table, panel * run, bias, run))


@inline
def _correlate_panel(
    n: Words, own: int, count: int, v: int, panel: int, adds: bool, dw: int
) -> None:
    """Add dU[ξ] = V[ξ]ᵀ·(A·dy)[ξ] over these tiles. With a `dw`, they are the last."""
    d, d_step, u_step, run = own + n.at_products, n.block * n.run + LINE, _u_step(n), n.run
    for t in range(count):
        table = own + n.at_places + 8 * n.results * t
        call(n.y_transform, (table, panel * run, d + t * run, d_step, own, run))
    for chunk in range(_chunks(n)):
        number = 0 if n.has_few_tiles else panel * _chunks(n) + chunk
        u, staged, rows = (
            own + n.at_u + number * n.points * u_step,
            own + n.at_staged,
            _depth(n, chunk),
        )
        factors = 1.0, 1.0 if adds else 0.0
        for k in range(n.points):
            a = v + (chunk * n.points + k) * _v_step(n), int64(4), _v_row(n)
            b, c, ahead = (d + k * d_step, run), (u + k * u_step, run), (a[0] + _v_step(n), a[2])
            multiply(n.multiply, (rows, 1, count), a, b, c, factors, ahead)
        if dw:
            for i in range(rows):
                call(n.w_transform, (u + i * run, u_step, staged + i * n.taps * run, run, own, run))
            target = dw + panel * run // 4 * n.filter_step + chunk * CHUNK * n.channel_step
            transpose(n.transpose, (staged, run), (target, n.filter_step), rows * n.taps, run // 4)


@inline
def _own_range(words: Any, extent: int, is_divided: bool) -> tuple[int, int]:
    start, stop = scalar.share(words, extent, 1)
    return (start, stop) if is_divided else (0, extent)


@inline
def _chunks(n: Words) -> int:
    return (n.channels + CHUNK - 1) // CHUNK


@inline
def _depth(n: Words, chunk: int) -> int:
    return min(CHUNK, n.channels - CHUNK * chunk)


@inline
def _v_row(n: Words) -> int:
    return 4 * min(n.channels, CHUNK)


@inline
def _v_step(n: Words) -> int:
    """A further line keeps the points of a tile out of each other's sets of the cache."""
    return int(n.block * _v_row(n) + LINE)


@inline
def _u_step(n: Words) -> int:
    return min(n.channels, CHUNK) * n.run + LINE


@inline
def _own_scratch(words: Any, n: Words) -> int:
    """This thread's scratch memory. It starts with zeros, which stand in for padding."""
    own = n.scratch + scalar.thread_number(words) * n.scratch_step
    for k in range(n.at_trash // 4):
        pointer(own, float32)[k] = 0
    return int(own)


@outlined
def _list_places(words: Any, tensor: int, number: int, outside: int, table: int) -> None:
    """Write the addresses of a tile's positions in a tensor, or `outside` for those beyond it."""
    rest, k = divmod(number, words[_COUNTS + 2])
    rest, j = divmod(rest, words[_COUNTS + 1])
    sample, i = divmod(rest, words[_COUNTS])
    start, count = words[tensor] + sample * words[tensor + 1], 0
    depth, height, width = (
        _axis(words, tensor, 0, i),
        _axis(words, tensor, 1, j),
        _axis(words, tensor, 2, k),
    )
    for z in range(depth[0], depth[1]):
        for y in range(height[0], height[1]):
            row = start + z * depth[3] + y * height[3]
            is_inside = (0 <= z < depth[2]) & (0 <= y < height[2])
            for x in range(width[0], width[1]):
                is_there = is_inside & (x >= 0) & (x < width[2])
                pointer(table, int64)[count] = row + x * width[3] if is_there else outside
                count += 1


@inline
def _axis(words: Any, tensor: int, axis: int, tile: int) -> tuple[int, int, int, int]:
    """Where a tile starts and stops along an axis, and the axis's extent and stride."""
    at = tensor + 2 + axis
    first = tile * words[at + 9] - words[at + 6]
    return first, first + words[at + 12], words[at + 3], words[at]
