"""NumPy's manners for a distributed matrix: operators, indexing, ufuncs and reductions."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, NoReturn, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from distmat import indexing, level1, reductions, ufuncs
from distmat.elemental import ElementalMatrix
from distmat.redistribution import copy


class NumpyManners(ElementalMatrix, NDArrayOperatorsMixin):
    """All ranks must do each of these together. None of them gathers the matrix.

    A matrix always has two axes, so a row, a column or a reduction along an axis is 1×n or m×1.
    """

    ndim = 2

    @property
    def size(self) -> int:
        return self.height * self.width

    def __len__(self) -> int:
        return self.height

    def __getitem__(self, key: Any) -> Any:
        return indexing.get_item(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        indexing.set_item(self, key, value)

    def astype(self, dtype: Any) -> Self:
        converted = self.like(dtype=dtype)
        copy(self, converted)
        return converted

    def copy(self) -> Self:
        return self.astype(self.dtype)

    def fill(self, value: complex) -> None:
        level1.fill(self, value)

    def conj(self) -> Any:
        return np.conjugate(self)

    @property
    def real(self) -> Self:
        """A view, as in NumPy."""
        return self.with_local(self.local.real) if self.dtype.kind == "c" else self.view()

    @property
    def imag(self) -> Self:
        return self.with_local(self.local.imag) if self.dtype.kind == "c" else _full_like(self, 0)

    def sum(self, axis: int | None = None) -> Any:
        return reductions.total(self, axis)

    def mean(self, axis: int | None = None) -> Any:
        return reductions.mean(self, axis)

    def max(self, axis: int | None = None) -> Any:
        return reductions.extremum(self, "max", axis)

    def min(self, axis: int | None = None) -> Any:
        return reductions.extremum(self, "min", axis)

    def any(self, axis: int | None = None) -> Any:
        return reductions.truth(self, "max", axis)

    def all(self, axis: int | None = None) -> Any:
        return reductions.truth(self, "min", axis)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        out = options.pop("out", ())
        if ufunc is np.matmul:
            options.pop("axes", None)  # which `@=` passes
        if method != "__call__" or options:
            what = f"with {', '.join(options)}=" if method == "__call__" else f"as .{method}"
            raise TypeError(
                f"numpy.{ufunc.__name__} does not take a DistMatrix {what}; use a plain call, "
                "astype, np.where, or a method such as sum"
            )
        return ufuncs.call_ufunc(ufunc, inputs, out)

    def __array_function__(
        self, function: Callable[..., Any], types: Collection[type], args: Any, options: Any
    ) -> Any:
        if function not in _FUNCTIONS:
            raise TypeError(
                f"numpy.{function.__name__} does not take a DistMatrix; gather it with to_numpy()"
            )
        if options.get("keepdims") and options.get("axis") is not None:  # axes are always kept
            options = {name: value for name, value in options.items() if name != "keepdims"}
        return _FUNCTIONS[function](*args, **options)

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        # A gather that one rank began unawares would hang the job.
        raise TypeError(
            "a DistMatrix does not turn into an array by itself. Call to_numpy() on all ranks for "
            "the whole matrix, or use .local for this rank's entries"
        )

    __iter__ = __array__

    def __bool__(self) -> NoReturn:
        raise ValueError(
            "a DistMatrix is neither true nor false; use .any() or .all() on all ranks"
        )


def _full_like(a: Any, fill_value: complex, dtype: Any = None) -> Any:
    level1.fill(result := a.like(dtype=dtype), fill_value)
    return result


def _clip(a: Any, a_min: Any, a_max: Any) -> Any:
    a = a.copy() if a_min is None else np.maximum(a, a_min)
    return a if a_max is None else np.minimum(a, a_max)


_FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    **{
        getattr(np, name): getattr(NumpyManners, name)
        for name in ("sum", "mean", "max", "min", "any", "all", "copy")
    },
    np.amax: NumpyManners.max,
    np.amin: NumpyManners.min,
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a: a.size,
    np.real: lambda a: a.real,
    np.imag: lambda a: a.imag,
    np.transpose: lambda a: a.T,
    np.empty_like: lambda a, dtype=None: a.like(dtype=dtype),
    np.zeros_like: lambda a, dtype=None: _full_like(a, 0, dtype),
    np.ones_like: lambda a, dtype=None: _full_like(a, 1, dtype),
    np.full_like: _full_like,
    np.where: ufuncs.where,
    np.clip: _clip,
    np.dot: ufuncs.matmul,
    np.vdot: reductions.dot,
    np.linalg.norm: reductions.norm,
}
