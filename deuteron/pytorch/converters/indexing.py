"""Operations that pick entries: at fixed places, or at places that are data.

PyTorch itself tells what one with fixed places does, by running it on the numbers of the entries.
So padding, flipping, rolling, unfolding and assigning to a slice are all one converter.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

import layers
from deuteron.pytorch.converters.entrywise import where
from deuteron.pytorch.converters.registry import converts
from deuteron.pytorch.converters.views import joined, sliced
from deuteron.pytorch.operations import Operation, mapped
from deuteron.pytorch.sizes import BATCHES, MANY, Known, MixesSamples, Unsupported, batch_axes
from deuteron.pytorch.tensors import Tensor, entrywise
from layers import Layer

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
    y = Tensor.of(layers.Gather(table, Tensor.constant(indices).layer(), axis=1), shape)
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
    if places.size == x.size and (is_empty | (places == _numbers(places.shape))).all():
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


def _numbers(shape: Sequence[int]) -> Any:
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


def _probed(call: Operation, sources: Sequence[Tensor], args: Any) -> tuple[Any, Any]:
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
        numbers = torch.from_numpy(_numbers(x.shape)).double() + starts[sources.index(x)]
        if n == 1 or not x.batch:
            return numbers
        axis, outer = x.batch
        apart = numbers.unflatten(axis, (outer, -1))
        return torch.stack([apart + (k + 1) / 8 for k in range(n)], axis + 1).flatten(
            axis, axis + 2
        )

    one, many = (
        call.run(*mapped(Tensor | Known, lambda x, n=n: stand_in(x, n), args), **call.kwargs)
        for n in BATCHES
    )
    samples = torch.arange(1, MANY + 1).reshape(-1, *[1] * one.ndim) / 8
    for place in batch_axes(call.fake) or [None]:
        found = place.by_sample(many) if place else many
        fraction = found - one
        if ((fraction == 0) | (fraction == (samples if place else 0))).all():
            return one.long().numpy() - 1, place
    raise MixesSamples


@converts(
    "flip roll rot90 repeat tile repeat_interleave unfold im2col diagonal diag diag_embed tril triu "
    "reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d "
    "replication_pad3d take viewed",
    sized=True,
)
def moved(call: Operation, x: Tensor, *rest: Any, fill: float = 0.0, **options: Any) -> Tensor:
    places, batch = _probed(call, [x], call.args)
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
    places, batch = _probed(call, [x, part], args)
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


def _checked(index: Any, count: int, wraps: bool) -> Any:
    """Turn an index that is out of range into one that the layers refuse, and not into padding."""
    index = where(index < 0, index + count, index) if wraps else index
    return where((index < 0) | (index >= count), math.inf, index)


def _flat_places(
    call: Operation, x: Tensor, offsets: Sequence[tuple[Tensor, int]], wraps: bool
) -> Any:
    """Return the places in x for indices that are data, each along an axis, as one layer."""
    zeros = {
        index: Known(*(torch.zeros(_shape_for(index, n), dtype=torch.long) for n in BATCHES))
        for index, _ in offsets
    }
    first, batch = _probed(call, [x], mapped(Tensor, lambda t: zeros.get(t, t), call.args))
    places = Tensor.constant(first)
    for index, axis in offsets:
        x.within_sample(axis)
        count, step = x.shape[axis], math.prod(x.shape[axis + 1 :])
        shift = entrywise(lambda i, n=count, s=step: _checked(i, n, wraps) * s, index)
        places = entrywise(lambda a, b: a + b, _aligned(call, shift), places)
    return places.expanded(first.shape).layer(first.size), batch


def _shape_for(x: Tensor, batch_size: int) -> list[int]:
    axis = x.batch.axis if x.batch else None
    return [n * batch_size if k == axis else n for k, n in enumerate(x.shape)]


def _aligned(call: Operation, index: Tensor) -> Tensor:
    """Give an index as many further axes as follow its own in the result."""
    x, after = call.args[0], 0
    if call.name == "index_select":
        after = x.ndim - 1 - call.args[1] % x.ndim
    elif call.name != "gather":
        axes = [k for k, index in enumerate(call.args[1]) if index is not None]
        are_adjacent = axes[-1] - axes[0] < len(axes)
        after = x.ndim - (axes[-1] + 1 if are_adjacent else len(axes))
    return index.reshaped((*index.shape, *[1] * after))


@converts("index unsafe_index index_select gather")
def _gather(call: Operation, x: Tensor, *rest: Any, **options: Any) -> Tensor:
    is_numpys = call.name.endswith("index")
    given = enumerate(rest[0]) if is_numpys else [(rest[0] % x.ndim, rest[1])]
    offsets = [(index, axis) for axis, index in given if index and not index.known]
    if not offsets:
        return moved(call, x)
    if any(index and index.dtype == torch.bool for index in (rest[0] if is_numpys else ())):
        raise Unsupported("a mask cannot be one of several indices")
    if call.name != "gather" and not x.batch and len(offsets) == 1 and offsets[0][1] == 0:
        if not is_numpys or len(rest[0]) == 1:
            return looked_up(x, offsets[0][0], is_numpys)
    places, batch = _flat_places(call, x, offsets, is_numpys)
    return replace(Tensor.of(layers.Gather(x.layer(x.size), places), call.shape), batch=batch)


def looked_up(table: Tensor, index: Tensor, wraps: bool = False) -> Tensor:
    """Return table[index], for a table without a batch axis."""
    count = table.shape[0]
    rows = _checked(index.layer(index.size), count, wraps)
    y = layers.Gather(table.layer(count, table.size // count), rows, axis=0)
    return Tensor.of(y, (*index.shape, *table.shape[1:]))


@converts("scatter scatter_add index_add")
def _scatter(
    call: Operation, x: Tensor, axis: int, index: Tensor, source: Any, **options: Any
) -> Any:
    """Add or write along an axis. Of several values for one place, writing takes the mean."""
    (axis,) = x.within_sample(axis)
    if options.keys() - {"alpha"}:
        raise Unsupported("reduce= is not supported; use scatter_add")
    if call.name == "index_add":
        index = index.reshaped((index.size, *[1] * (x.ndim - 1 - axis))).expanded(source.shape)
    if not isinstance(source, Tensor):
        source = Tensor.constant(source).expanded(index.shape)
    first = _numbers(x.shape)[tuple(slice(n) for n in index.shape)].take([0], axis)
    for k, n in enumerate(index.shape):
        source = sliced(source, k, slice(n))
    step = math.prod(x.shape[axis + 1 :])
    places = entrywise(
        lambda i, first: _checked(i, x.shape[axis], False) * step + first,
        index,
        Tensor.constant(first),
    ).layer(index.size)

    def spread(values: Layer) -> Layer:
        return layers.Scatter(values, places, dims=x.size)

    total, old = spread(source.layer(index.size)), x.layer(x.size)
    if call.name != "scatter":
        return old + options.get("alpha", 1) * total
    count = spread(layers.Constant(value=1, num_neurons=index.size))
    return where(count > 0, layers.SafeDivide(total, count), old)


@converts("one_hot")
def _one_hot(call: Operation, x: Tensor, count: int) -> Layer:
    places = _checked(x.layer(x.size), count, False) + count * np.arange(x.size)
    return layers.Scatter(layers.Constant(value=1, num_neurons=x.size), places, dims=x.size * count)
