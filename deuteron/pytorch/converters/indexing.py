"""Operations that pick entries at fixed places.

PyTorch itself tells what one does, by running it on the numbers of the entries.
So padding, flipping, rolling, unfolding and assigning to a slice are all one converter.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from deuteron import api as lbann
from deuteron.pytorch.converters.entrywise import where
from deuteron.pytorch.converters.registry import converts
from deuteron.pytorch.converters.views import joined, sliced
from deuteron.pytorch.operations import Operation, mapped
from deuteron.pytorch.sizes import BATCHES, MANY, Known, MixesSamples, Unsupported, batch_axes
from deuteron.pytorch.tensors import Tensor, entrywise

_MOST_SLICES = 8  # beyond which one Gather is simpler


def taken(x: Tensor, axis: int, indices: Any, fill: float = 0.0) -> Tensor:
    """Take these indices along an axis. One of -1 gives `fill`."""
    n, count, (before, after) = x.shape[axis], len(indices), (x.shape[:axis], x.shape[axis + 1 :])
    shape, own = (*before, count, *after), np.arange(n)
    times = count // n
    if times > 1 and np.array_equal(indices, own.repeat(times)):
        return (
            x.reshaped((*before, n, 1, *after))
            .expanded((*before, n, times, *after))
            .reshaped(shape)
        )
    if times > 1 and np.array_equal(indices, np.tile(own, times)):
        return (
            x.reshaped((*before, 1, n, *after))
            .expanded((*before, times, n, *after))
            .reshaped(shape)
        )
    runs = list(itertools.islice(_runs(indices), _MOST_SLICES + 1))
    if len(runs) <= _MOST_SLICES:
        filler = Tensor.constant(fill)
        parts = [
            filler.expanded((*before, run, *after))
            if isinstance(run, int)
            else sliced(x, axis, run)
            for run in runs
        ]
        return joined(parts, axis)
    table = x.layer(math.prod(before), n, math.prod(after))
    y = Tensor.of(lbann.Gather(table, Tensor.constant(indices).layer(), axis=1), shape)
    is_filled = Tensor.constant(indices < 0).reshaped((count, *[1] * len(after)))
    return entrywise(where, is_filled, fill, y) if fill else y


def _runs(indices: Any) -> Any:
    """Yield slices that make up the indices, and for each run of -1 its length."""
    start = 0
    while start < len(indices):
        rest = indices[start:]
        step = 0 if rest[0] < 0 else int(rest[1] - rest[0] or 1) if len(rest) > 1 else 1
        fits = (rest == rest[0] + step * np.arange(len(rest))) & ((rest < 0) == (rest[0] < 0))
        count = len(rest) if fits.all() else int(fits.argmin())
        stop = int(rest[0]) + step * count
        yield slice(int(rest[0]), stop if stop >= 0 else None, step) if step else count
        start += count


def picked(x: Tensor, places: Any, fill: float = 0.0) -> Tensor:
    """Return x.flat[places], with `fill` for -1, by the simplest layers that do it."""
    is_empty = places < 0
    if places.size == x.size and (is_empty | (places == numbered(places.shape))).all():
        y = x.reshaped(places.shape)
        return entrywise(where, Tensor.constant(is_empty), fill, y) if is_empty.any() else y
    if places.ndim == x.ndim and (lines := _lines(places, x.shape)):
        for axis, line in enumerate(lines):
            x = taken(x, axis, line, fill)
        return x
    # Whatever axes at the front are carried along need no indices of their own.
    for outer in [math.prod(x.shape[:k]) for k in range(x.ndim, -1, -1)]:
        if places.size % outer == 0:
            rows, step = places.reshape(outer, -1), x.size // outer
            shifted = np.where(rows[0] < 0, -1, rows[0] + step * np.arange(outer)[:, None])
            if rows[0].max() < step and np.array_equal(shifted, rows):
                break
    return taken(x.reshaped((outer, step)), 1, rows[0], fill).reshaped(places.shape)


def numbered(shape: Sequence[int]) -> Any:
    return np.arange(math.prod(shape)).reshape(shape)


def _lines(places: Any, shape: Sequence[int]) -> list[Any] | None:
    """Find a list of indices for each axis that together pick these places, if there is one."""
    indices, lines = np.unravel_index(np.maximum(places, 0), shape), []
    for axis, index in enumerate(indices):
        others = tuple(k for k in range(places.ndim) if k != axis)
        lines.append(np.where(places < 0, -1, index).max(others))
    grid = np.broadcast_arrays(*np.ix_(*lines))
    again = np.where(np.min(grid, 0) < 0, -1, np.ravel_multi_index(grid, shape, mode="clip"))
    return lines if np.array_equal(again, places) else None


def probed(call: Operation, sources: Sequence[Tensor], args: Any) -> tuple[Any, Any]:
    """Find which entry of the sources, end to end, each result is, and where the batch then lies.

    An entry is numbered alike in all samples, and a fraction tells its sample.
    """
    starts = list(itertools.accumulate((x.size for x in sources), initial=1))

    def stand_in(x: Any, n: int) -> Any:
        if isinstance(x, Known):
            return x.at(n)
        if x not in sources:
            if x.known is None:
                raise Unsupported("it is supported for constant indices only")
            return x.known.at(n)
        numbers = torch.from_numpy(numbered(x.shape)).double() + starts[sources.index(x)]
        if n == 1 or not x.batch:
            return numbers
        axis, outer = x.batch
        apart = numbers.unflatten(axis, (outer, -1))
        return torch.stack([apart + (k + 1) / 8 for k in range(n)], axis + 1).flatten(
            axis, axis + 2
        )

    one, many = (
        call.run(*mapped(Tensor | Known, partial(stand_in, n=n), args), **call.kwargs)
        for n in BATCHES
    )
    samples = torch.arange(1, MANY + 1).reshape(-1, *[1] * one.ndim) / 8
    for place in batch_axes(call.fake) or (None,):
        found = place.by_sample(many) if place else many
        fraction = found - one
        if ((fraction == 0) | (fraction == (samples if place else 0))).all():
            return one.long().numpy() - 1, place
    raise MixesSamples


@converts(
    "flip roll rot90 repeat tile repeat_interleave unfold im2col diagonal diag diag_embed "
    "tril triu reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d "
    "replication_pad2d replication_pad3d take viewed",
    sized=True,
)
def moved(call: Operation, x: Tensor, *rest: Any, fill: float = 0.0, **options: Any) -> Tensor:
    places, batch = probed(call, [x], call.args)
    return replace(picked(x, places, fill), batch=batch)


@converts("pad constant_pad_nd")
def _pad(call: Operation, x: Tensor, *rest: Any) -> Tensor:
    zero = 0 if call.name != "pad" else None
    return moved(replace(call, args=(*call.args[:-1], zero)), x, fill=rest[-1] or 0.0)


@converts("written slice_scatter select_scatter diagonal_scatter", sized=True)
def _written(call: Operation, x: Tensor, part: Tensor, *rest: Any) -> Tensor:
    part = replace(part)  # it may be x itself
    args = list(call.args)
    args[2 if call.name == "index_put" else 1] = part
    places, batch = probed(call, [x, part], args)
    is_new = places >= x.size
    if part.number is None:
        part = picked(part, np.where(is_new, places - x.size, -1))
    else:
        part = Tensor.constant(part.number)
    y = entrywise(where, Tensor.constant(is_new), part, x)
    return replace(y, batch=batch)


@converts("index_put")
def _index_put(call: Operation, x: Tensor, indices: Any, values: Tensor, accumulate: bool) -> Any:
    *skipped, mask = indices
    if not any(skipped) and mask.dtype == torch.bool and values.size == 1:
        mask = mask.reshaped((*mask.shape, *[1] * (x.ndim - len(skipped) - mask.ndim)))
        new = values.reshaped(())
        return entrywise(lambda m, v, x: where(m, x + v if accumulate else v, x), mask, new, x)
    if accumulate:
        raise Unsupported("accumulate=True is not supported; use scatter_add or index_add")
    return _written(call, x, values)
