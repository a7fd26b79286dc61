"""Operations that reshape, permute, cut and join tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from deuteron import api as lbann
from deuteron.pytorch.converters.registry import converts
from deuteron.pytorch.operations import Operation
from deuteron.pytorch.sizes import MANY, BatchAxis, Known, MixesSamples, batch_axes, shape_at
from deuteron.pytorch.tensors import Tensor


@converts("alias clone contiguous lift_fresh_copy positive resolve_conj resolve_neg requires_grad")
def _same(call: Operation, x: Tensor, *rest: Any) -> Tensor:
    return x


@converts(
    "view reshape unsafe_view view_as reshape_as flatten unflatten ravel squeeze unsqueeze",
    sized=True,
)
def _reshape(call: Operation, x: Tensor, *rest: Any) -> Any:
    """Reshape each sample, if as many entries lie ahead of the batch's index as before."""
    if call.fake.dtype != x.dtype:
        return NotImplemented
    y = x.reshaped(call.shape)
    if x.batch:
        ahead = math.prod(x.shape[: x.batch.axis]) * x.batch.outer
        fits = (p for p in batch_axes(call.fake) if math.prod(y.shape[: p.axis]) * p.outer == ahead)
        if (place := next(fits, None)) is None:
            raise MixesSamples
        y = replace(y, batch=place)
    return replace(y, origin=x.origin) if y.shape == x.shape else y


@converts("expand expand_as broadcast_to", sized=True)
def _expand(call: Operation, x: Tensor, *rest: Any, **options: Any) -> Tensor:
    return x if x.shape == call.shape else x.expanded(call.shape)


@converts("broadcast_in_dim", sized=True)
def _expand_along(call: Operation, x: Tensor, shape: Any, axes: Sequence[int]) -> Tensor:
    own = dict(zip(axes, x.shape, strict=True))
    return x.reshaped(own.get(k, 1) for k in range(len(shape))).expanded(shape)


@converts("permute numpy_T")
def _permute(call: Operation, x: Tensor, axes: Sequence[int] = ()) -> Tensor:
    return x.permuted(axes or range(x.ndim)[::-1])


@converts("transpose swapaxes swapdims t mT mH")
def _transpose(call: Operation, x: Tensor, first: Any = -2, second: int = -1) -> Tensor:
    if not isinstance(first, int):  # the primitive takes all axes
        return x.permuted(first)
    return x.swapped(first, second) if x.ndim > 1 else x


def sliced(x: Tensor, axis: int, part: slice) -> Tensor:
    """Take x[part] along an axis. What is only expanded along it needs no layer."""
    indices, shape = range(x.shape[axis])[part], list(x.shape)
    shape[axis] = len(indices)
    if indices == range(x.shape[axis]):
        return x
    if not indices:
        return Tensor.of(None, shape)
    if not x.strides[axis]:
        return Tensor(x.source, tuple(shape), x.strides)
    order, axis = x.stored_order, axis % x.ndim
    stored = x.compact().permuted([*order, *(k for k in range(x.ndim) if k not in order)])
    layer = stored.layer(*(x.shape[k] for k in order))[(slice(None),) * order.index(axis) + (part,)]
    strides = dict(zip(order, Tensor.of(layer, (shape[k] for k in order)).strides, strict=True))
    return Tensor(layer, tuple(shape), tuple(strides.get(k, 0) for k in range(x.ndim)))


def joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    if len(parts) == 1:
        return parts[0]
    kept = [k for k, n in enumerate(shape) if n > 1]
    parents = [part.layer(*(part.shape[k] for k in kept)) for part in parts]
    return Tensor.of(lbann.Concatenation(parents, axis=kept.index(axis % len(shape))), shape)


def _piece(x: Tensor, axis: int, one: range, many: range) -> Tensor:
    """Cut out these indices, given for both batch sizes. The batch's axis keeps whole batches."""
    piece = sliced(x, axis, slice(one.start, one.stop, one.step))
    if not x.batch or x.batch.axis != axis % x.ndim:
        if one != many:
            raise MixesSamples
        return piece
    inner = x.shape[axis] // x.batch.outer
    is_scaled = many == range(MANY * one.start, MANY * one.stop)
    if not is_scaled or one.start % inner or len(one) % inner:
        raise MixesSamples
    return replace(piece, batch=BatchAxis(x.batch.axis, len(one) // inner))


@converts("slice", sized=True)
def _slice(call: Operation, x: Tensor, axis: int, *rest: Any) -> Tensor:
    def indices(n: int) -> range:
        extent = x.shape[axis] * (n if x.batch and x.batch.axis == axis % x.ndim else 1)
        return range(extent)[
            slice(*(k.at(n) if isinstance(k, Known) else k for k in call.args[2:]))
        ]

    return _piece(x, axis, indices(1), indices(MANY))


@converts("select")
def _select(call: Operation, x: Tensor, axis: int, index: int) -> Tensor:
    (axis,) = x.within_sample(axis)
    return sliced(x, axis, slice(index, index + 1 or None))


@converts("unbind")
def _unbind(call: Operation, x: Tensor, axis: int) -> list[Tensor]:
    return [_select(call, x, axis, k) for k in range(x.shape[axis])]


@converts("split split_with_sizes chunk unsafe_split unsafe_chunk tensor_split", sized=True)
def _split(call: Operation, x: Tensor, sizes: Any, axis: int) -> list[Tensor]:
    def pieces(n: int) -> Any:
        ends = itertools.accumulate(shape_at(fake, n)[axis] for fake in call.fake)
        return itertools.starmap(range, itertools.pairwise([0, *ends]))

    return [_piece(x, axis, *both) for both in zip(pieces(1), pieces(MANY), strict=True)]


@converts("cat concat concatenate")
def _cat(call: Operation, parts: Sequence[Tensor], axis: int) -> Tensor:
    """Join tensors. Batches that are put end to end become parts of each sample."""
    y = joined(parts := [part for part in parts if part.size], axis)
    places = [part.batch for part in parts if part.batch and part.batch.axis == axis % y.ndim]
    if not places:
        return y
    inners = {part.shape[axis] // place.outer for part, place in zip(parts, places, strict=False)}
    if len(places) < len(parts) or len(inners) > 1:
        raise MixesSamples
    return replace(y, batch=BatchAxis(places[0].axis, sum(place.outer for place in places)))


@converts("stack")
def _stack(call: Operation, parts: Sequence[Tensor], axis: int) -> Tensor:
    shape = list(call.shape)
    shape[axis] = 1
    return joined([part.reshaped(shape) for part in parts], axis)
