"""The functions of NumPy that take distributed arrays, each with NumPy's own parameters.

`order` is accepted and has no effect, since nothing here flattens an array.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from distmat.elemental import matrix_of
from distmat.matrix import level1, reductions
from distmat.matrix.numpy_api import ufuncs
from distmat.matrix.numpy_api.operands import (
    Axes,
    as_matrix,
    axes_of,
    compared,
    converted,
    shape_of,
    stand_in,
    with_axes,
)
from distmat.transfer import redistribution


def call_function(
    function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any]
) -> Any:
    if function not in _FUNCTIONS:
        raise TypeError(
            f"numpy.{function.__name__} does not take a distributed array; gather it with "
            "to_numpy()"
        )
    try:
        if _signature(_FUNCTIONS[function]).bind(*args, **options).arguments.get("out") is not None:
            raise TypeError("got 'out'")
    except TypeError as error:
        raise TypeError(
            f"numpy.{function.__name__} does not take these arguments with a distributed array "
            f"({error}); gather it with to_numpy()"
        ) from None
    return _FUNCTIONS[function](*args, **options)


def register(functions: Mapping[Callable[..., Any], Callable[..., Any]]) -> None:
    """Add functions that are built on DistMatrix, and so cannot be imported here."""
    _FUNCTIONS.update(functions)


def chosen_axes(a: Any, axis: Any) -> Axes:
    """The axes of a's matrix that NumPy's `axis` names."""
    own = axes_of(a)
    return own if axis is None else tuple(own[k] for k in normalize_axis_tuple(axis, len(own)))


def _reduce(
    reduce: Callable[..., Any], a: Any, axis: Any = None, out: None = None, keepdims: bool = False
) -> Any:
    if not (axes := chosen_axes(a, axis)):
        raise ValueError("axis=() reduces nothing; name an axis, or None for all")
    matrix, remaining = matrix_of(a), tuple(k for k in axes_of(a) if k not in axes)
    if len(axes) == 1:
        result = reduce(matrix, axis=axes[0])
    elif keepdims:
        result = as_matrix(np.reshape(reduce(matrix, axis=None), (1, 1)), 0, matrix)
    else:
        return reduce(matrix, axis=None)
    return with_axes(result, axes_of(a) if keepdims else remaining)


def _sum(
    a: Any, axis: Any = None, dtype: Any = None, out: None = None, keepdims: bool = False
) -> Any:
    if dtype is None:
        return _reduce(reductions.total, a, axis, out, keepdims)
    return _sum(a.astype(dtype, copy=False), axis, None, out, keepdims).astype(dtype)


def _mean(
    a: Any, axis: Any = None, dtype: Any = None, out: None = None, keepdims: bool = False
) -> Any:
    if dtype is not None and np.dtype(dtype).kind not in "fc":
        raise TypeError(f"a mean needs a floating-point dtype, not {np.dtype(dtype)}; use astype")
    a = a if dtype is None else a.astype(dtype, copy=False)
    return _reduce(reductions.mean, a, axis, out, keepdims)


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    def along(matrix: Any, axis: int | None) -> Any:
        return reductions.norm(matrix.T if is_swapped else matrix, ord, axis)

    is_swapped = chosen_axes(x, axis) == (1, 0)
    return _reduce(along, x, axis, None, keepdims)


def _dot(a: Any, b: Any, out: None = None) -> Any:
    if np.ndim(a) and np.ndim(b):
        return ufuncs.matmul(a, b)
    return np.multiply(*map(_typed, (a, b)))


def _vdot(a: Any, b: Any) -> Any:
    (a, b), model = compared("vdot", (a, b))
    shapes = [tuple(n for n in shape_of(x) if n != 1) for x in (a, b)]
    if shapes[0] != shapes[1] or not (shape_of(a) and shape_of(b)):
        raise ValueError(
            f"vdot needs arrays of one shape, not {shape_of(a)} and {shape_of(b)}; transpose "
            "one, or gather both with to_numpy()"
        )
    a = as_matrix(a, 1, model)
    b = as_matrix(b, int(a.height == 1), model)
    dtype = np.result_type(a.dtype, b.dtype)
    b = b if b.shape == a.shape else b.T
    return reductions.dot(converted(a, dtype), converted(b, dtype)).astype(dtype)


def _clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: None = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Any:
    bounds = {np.maximum: a_min if min is None else min, np.minimum: a_max if max is None else max}
    bounds = {ufunc: bound for ufunc, bound in bounds.items() if bound is not None}
    (a, *limits), _ = compared("clip", [_typed(a), *bounds.values()])
    # NumPy promotes all three at once, which may give a narrower dtype than two steps do.
    a = a.astype(np.result_type(*map(stand_in, [a, *limits])))
    for ufunc, limit in zip(bounds, limits, strict=True):
        if type(limit) is int and a.dtype.kind in "iu":  # one beyond the dtype clips nothing
            lowest, highest = np.iinfo(a.dtype).min, np.iinfo(a.dtype).max
            if limit < lowest if ufunc is np.maximum else limit > highest:
                limit = lowest if ufunc is np.maximum else highest
        a = ufunc(a, limit)
    return a


def _typed(value: Any) -> Any:
    """A Python number as int64 or float64, for functions that do not fit it to the other dtype."""
    return np.asarray(value) if isinstance(value, int | float | complex) else value


def _squeeze(a: Any, axis: Any = None) -> Any:
    matrix = matrix_of(a)
    ones = tuple(k for k in axes_of(a) if matrix.shape[k] == 1)
    if not set(dropped := ones if axis is None else chosen_axes(a, axis)) <= set(ones):
        raise ValueError(f"cannot squeeze axis {axis} of shape {a.shape}; its size must be 1")
    axes = tuple(k for k in axes_of(a) if k not in dropped)
    return with_axes(matrix.view(), axes)


def _empty_like(prototype: Any, dtype: Any = None, order: Any = "K") -> Any:
    return with_axes(matrix_of(prototype).like(dtype=dtype), axes_of(prototype))


def _full_like(a: Any, fill_value: complex, dtype: Any = None, order: Any = "K") -> Any:
    level1.fill(result := _empty_like(a, dtype), fill_value)
    return result


def _astype(x: Any, dtype: Any, *, copy: bool = True) -> Any:
    if not copy and x.dtype == dtype:
        return x
    redistribution.copy(matrix_of(x), matrix_of(result := _empty_like(x, dtype)))
    return result


def _size(a: Any, axis: Any = None) -> int:
    return math.prod(matrix_of(a).shape[k] for k in chosen_axes(a, axis))


def _transpose(a: Any, axes: Any = None) -> Any:
    if axes is None:
        return a.T
    if len(chosen := chosen_axes(a, axes)) != a.ndim:
        raise ValueError(f"axes must name each of the {a.ndim} axes, not {axes}")
    return a.T if chosen == (1, 0) else a[...]


_FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    np.sum: _sum,
    np.mean: _mean,
    **dict.fromkeys([np.max, np.amax], partial(_reduce, partial(reductions.extremum, op="max"))),
    **dict.fromkeys([np.min, np.amin], partial(_reduce, partial(reductions.extremum, op="min"))),
    np.any: partial(_reduce, partial(reductions.truth, op="max")),
    np.all: partial(_reduce, partial(reductions.truth, op="min")),
    np.dot: _dot,
    np.vdot: _vdot,
    np.where: ufuncs.where,
    np.clip: _clip,
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: _size,
    np.real: lambda val: val.real,
    np.imag: lambda val: val.imag,
    np.transpose: _transpose,
    np.squeeze: _squeeze,
    np.astype: _astype,
    np.copy: lambda a, order="K": _astype(a, a.dtype),
    np.empty_like: _empty_like,
    np.zeros_like: lambda a, dtype=None, order="K": _full_like(a, 0, dtype),
    np.ones_like: lambda a, dtype=None, order="K": _full_like(a, 1, dtype),
    np.full_like: _full_like,
}
_signature = cache(inspect.signature)
