"""Operations that read or write entries at places that are data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from deuteron import api as lbann
from deuteron.pytorch.converters.entrywise import where
from deuteron.pytorch.converters.indexing import moved, numbered, probed
from deuteron.pytorch.converters.registry import converts
from deuteron.pytorch.converters.views import sliced
from deuteron.pytorch.operations import Operation, mapped
from deuteron.pytorch.sizes import BATCHES, Known, Unsupported
from deuteron.pytorch.tensors import Tensor, entrywise
from layers import Layer


def checked(index: Any, count: int, wraps: bool) -> Any:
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
    first, batch = probed(call, [x], mapped(Tensor, lambda t: zeros.get(t, t), call.args))
    places = Tensor.constant(first)
    for index, axis in offsets:
        x.within_sample(axis)
        count, step = x.shape[axis], math.prod(x.shape[axis + 1 :])
        shift = entrywise(lambda i, n=count, s=step: checked(i, n, wraps) * s, index)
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
    takes_rows = len(rest[0]) == 1 if is_numpys else call.name != "gather" and not offsets[0][1]
    if takes_rows and not x.batch:
        return looked_up(x, offsets[0][0], is_numpys)
    places, batch = _flat_places(call, x, offsets, is_numpys)
    return replace(Tensor.of(lbann.Gather(x.layer(x.size), places), call.shape), batch=batch)


def looked_up(table: Tensor, index: Tensor, wraps: bool = False) -> Tensor:
    """Return table[index], for a table without a batch axis."""
    count = table.shape[0]
    rows = checked(index.layer(index.size), count, wraps)
    y = lbann.Gather(table.layer(count, table.size // count), rows, axis=0)
    return Tensor.of(y, (*index.shape, *table.shape[1:]))


@converts("scatter scatter_add index_add")
def _scatter(
    call: Operation, x: Tensor, axis: int, index: Tensor, source: Any, **options: Any
) -> Any:
    (axis,) = x.within_sample(axis)
    if options.keys() - {"alpha"}:
        raise Unsupported("reduce= is not supported; use scatter_add")
    if call.name == "index_add":
        index = index.reshaped((index.size, *[1] * (x.ndim - 1 - axis))).expanded(source.shape)
    if not isinstance(source, Tensor):
        source = Tensor.constant(source).expanded(index.shape)
    factor = None if call.name == "scatter" else options.get("alpha", 1)
    return scattered(x, axis, index, source, factor)


def scattered(x: Tensor, axis: int, index: Tensor, source: Tensor, factor: Any = None) -> Any:
    """Add `factor` times the source along an axis, or without a factor write it.

    Of several values for one place, writing takes the mean, and each gets the whole gradient.
    """
    first = numbered(x.shape)[tuple(slice(n) for n in index.shape)].take([0], axis)
    for k, n in enumerate(index.shape):
        source = sliced(source, k, slice(n))
    step = math.prod(x.shape[axis + 1 :])
    places = entrywise(
        lambda i, first: checked(i, x.shape[axis], False) * step + first,
        index,
        Tensor.constant(first),
    ).layer(index.size)

    def spread(values: Layer) -> Layer:
        return lbann.Scatter(values, places, dims=x.size)

    total, old = spread(source.layer(index.size)), x.layer(x.size)
    if factor is not None:
        return old + factor * total
    count = spread(lbann.Constant(value=1, num_neurons=index.size))
    excess = where(count > 1, total - lbann.SafeDivide(total, count), 0)
    return where(count > 0, total - lbann.StopGradient(excess), old)


@converts("one_hot")
def _one_hot(call: Operation, x: Tensor, count: int) -> Layer:
    places = checked(x.layer(x.size), count, False) + count * np.arange(x.size)
    return lbann.Scatter(lbann.Constant(value=1, num_neurons=x.size), places, dims=x.size * count)
