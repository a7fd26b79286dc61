"""Operations along axes: sums, extremes, norms, softmax and sorting."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from deuteron import api as lbann
from deuteron.pytorch.converters.entrywise import FUNCTIONS, where
from deuteron.pytorch.converters.products import times_matrix
from deuteron.pytorch.converters.registry import converts
from deuteron.pytorch.operations import Operation
from deuteron.pytorch.tensors import Tensor, entrywise
from layers import Layer
from layers.naming import as_list

_MODES = {"sum": "sum", "mean": "mean", "prod": "product", "amax": "max", "amin": "min"}


def _slices(x: Tensor, axes: Any) -> Layer:
    """View a sample as [before, along, after], where `along` holds all of these axes."""
    axes = sorted(x.within_sample(*as_list(axes) or range(x.ndim))) if x.ndim else []
    first, count = min(axes, default=0), math.prod(x.shape[k] for k in axes)
    rest = [k for k in range(first, x.ndim) if k not in axes]
    before = math.prod(x.shape[:first])
    x = x if rest[:1] > axes[-1:] or not rest else x.permuted([*range(first), *axes, *rest])
    return x.layer(before, count, x.size // before // count)


def reduced(x: Layer, mode: Any) -> Any:
    return lbann.MultiDimReduction(x, axes=1, mode=mode, keepdims=True)


@converts(" ".join(_MODES))
def _reduce(call: Operation, x: Tensor, axes: Any = None, keepdim: bool = False) -> Any:
    return reduced(_slices(x, axes), _MODES[call.name])


@converts("any all")
def _any(call: Operation, x: Tensor, axes: Any = None, keepdim: bool = False) -> Any:
    return reduced(_slices(x, axes) != 0, "max" if call.name == "any" else "min")


def first_extreme(slices: Any, mode: str) -> tuple[Layer, Layer]:
    """Return the extreme of each slice and its first place, which alone gets the gradient."""
    count = slices.shape[1]
    places = np.arange(count)[:, None]
    is_extreme = (slices == reduced(slices, mode)) | (slices != slices)
    first = reduced(where(is_extreme, Tensor.constant(places).layer(), count), "min")
    return reduced(where(first == places, slices, 0), "sum"), first


@converts("max min")
def _extreme(call: Operation, x: Tensor, axis: Any = None, keepdim: bool = False) -> Any:
    if isinstance(axis, Tensor):
        return entrywise(FUNCTIONS[f"{call.name}imum"], x, axis)
    slices = _slices(x, axis)
    return reduced(slices, call.name) if axis is None else first_extreme(slices, call.name)


@converts("argmax argmin")
def _place_of_extreme(call: Operation, x: Tensor, axis: Any, keepdim: bool) -> Layer:
    return first_extreme(_slices(x, axis), call.name[3:])[1]


@converts("var std var_mean std_mean")
def _variance(
    call: Operation, x: Tensor, *rest: Any, correction: Any = None, **options: Any
) -> Any:
    axes, unbiased = (
        (None, *rest) if rest and isinstance(rest[0], bool) else (*rest, None, True)[:2]
    )
    if call.target._overloadname == "correction":
        unbiased = 1 if correction is None else correction
    slices: Any = _slices(x, axes)
    mean = reduced(slices, "mean")
    y = reduced((slices - mean) ** 2, "sum") / max(slices.shape[1] - unbiased, 0)
    y = _root(y, lbann.Sqrt) if call.name.startswith("std") else y
    return (y, mean) if call.name.endswith("mean") else y


def _root(x: Any, function: Callable[[Any], Any]) -> Any:
    """Take a root whose gradient at 0 is 0, as PyTorch's norms have it."""
    is_zero = x == 0
    return where(is_zero, 0, function(where(is_zero, 1, x)))


@converts("linalg_vector_norm norm")
def _norm(call: Operation, x: Tensor, p: Any = 2, axes: Any = None, keepdim: bool = False) -> Any:
    slices, p = _slices(x, axes), 2 if p is None else p
    if math.isinf(p):
        return reduced(abs(slices), "max" if p > 0 else "min")
    if p in (0, 1):
        return reduced(abs(slices) if p else slices != 0, "sum")
    return _root(reduced((slices if p == 2 else abs(slices)) ** p, "sum"), lambda x: x ** (1 / p))


@converts("cdist")
def _distances(call: Operation, a: Tensor, b: Tensor, p: float, mode: Any) -> Any:
    a.within_sample(-1)
    rows, columns = (x.reshaped((*x.shape[:k], 1, *x.shape[k:])) for x, k in ((a, -1), (b, -2)))
    return _norm(call, entrywise(lambda a, b: a - b, rows, columns), p, -1)


@converts("logsumexp")
def _logsumexp(call: Operation, x: Tensor, axes: Any, keepdim: bool) -> Any:
    return log_of_sum(_slices(x, axes))


def log_of_sum(slices: Any) -> Any:
    top = lbann.StopGradient(reduced(slices, "max"))
    top = where(abs(top) < math.inf, top, 0)
    return lbann.Log(reduced(lbann.Exp(slices - top), "sum")) + top


@converts("softmax safe_softmax log_softmax")
def _softmax(call: Operation, x: Tensor, axis: int, *rest: Any) -> Any:
    is_log, (axis,) = call.name == "log_softmax", x.within_sample(axis)
    if not x.ndim or x.shape[axis] == x.size:
        return (lbann.LogSoftmax if is_log else lbann.Softmax)(x.layer())
    slices: Any = _slices(x, axis)
    if is_log:
        return slices - log_of_sum(slices)
    return lbann.ChannelwiseSoftmax(slices, dim=1, single_dim_mode=True)


@converts("cumsum")
def _cumsum(call: Operation, x: Tensor, axis: int) -> Tensor:
    (axis,) = x.within_sample(axis)
    return times_matrix(np.tri(x.shape[axis]), x, axis)


@converts("sort argsort topk")
def _sort(call: Operation, x: Tensor, *rest: Any, **options: Any) -> Any:
    if call.name == "topk":
        count, axis, descending, _ = rest
    else:
        axis, descending = rest or (options.get("dim", -1), options.get("descending", False))
        count = x.shape[axis]
    values, places = _ranked(_slices(x, axis), np.arange(count), descending)
    return places if call.name == "argsort" else (values, places)


@converts("median")
def _median(call: Operation, x: Tensor, axis: Any = None, keepdim: bool = False) -> Any:
    slices = _slices(x, axis)
    values, places = _ranked(slices, np.array([(slices.shape[1] - 1) // 2]))
    return values if axis is None else (values, places)


@converts("kthvalue")
def _kth_value(call: Operation, x: Tensor, k: int, axis: int, keepdim: bool) -> Any:
    return _ranked(_slices(x, axis), np.array([k - 1]))


def _ranked(slices: Layer, wanted: Any, descending: bool = False) -> tuple[Layer, Layer]:
    """Return the entries of these ranks and their places, by counting those that come before each.

    That suits short axes, such as one of experts.
    """
    before, n, after = slices.shape
    others, own = slices.reshape(before, n, 1, after), slices.reshape(before, 1, n, after)
    is_earlier = np.tri(n, k=-1).T[:, :, None]
    comes_first = (others > own if descending else others < own) | ((others == own) & is_earlier)
    ranks = reduced(comes_first, "sum").reshape(before, n, 1, after)
    is_there = ranks == wanted[:, None]
    places = reduced(is_there * np.arange(n)[:, None, None], "sum")
    return reduced(where(is_there, others, 0), "sum"), places
