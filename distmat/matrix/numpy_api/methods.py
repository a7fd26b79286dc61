"""The operators, methods and protocols that matrices and vectors share with NumPy's arrays."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any, NoReturn, Self

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from distmat.elemental import matrix_of
from distmat.io import dask_arrays, npy
from distmat.matrix import level1
from distmat.matrix.numpy_api import indexing
from distmat.matrix.numpy_api.functions import call_function
from distmat.matrix.numpy_api.operands import axes_of, shape_of, with_axes
from distmat.matrix.numpy_api.ufuncs import call_ufunc


def _method(function: Callable[..., Any]) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **options: Any) -> Any:
        return call_function(function, (self, *args), options)

    method.__name__ = function.__name__
    method.__doc__ = f"The result of `numpy.{function.__name__}`. All ranks must call it."
    return method


class NumpyMethods(NDArrayOperatorsMixin):
    """What makes a distributed array answer as NumPy's does. All ranks must make each call."""

    def __len__(self) -> int:
        return shape_of(self)[0]

    def __getitem__(self, key: Any) -> Any:
        return indexing.get_item(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        indexing.set_item(self, key, value)

    def astype(
        self, dtype: Any, order: Any = "K", casting: Any = "unsafe", *, copy: bool = True
    ) -> Self:
        """A copy in another dtype, distributed alike."""
        # NumPy checks the arguments. It would only warn of complex to real, which `copy` refuses.
        own = matrix_of(self).dtype
        np.empty(0, dtype if casting == "unsafe" else own).astype(dtype, order, casting)
        result: Self = call_function(np.astype, (self, np.dtype(dtype)), {"copy": copy})
        return result

    def copy(self, order: Any = "K") -> Self:
        """A copy that is distributed alike. Local entries are column-major in any `order`."""
        return self.astype(matrix_of(self).dtype)

    __copy__ = copy

    def __deepcopy__(self, memo: Any) -> Self:
        return self.copy()  # on the same grid

    def save(self, path: npy.PathLike) -> None:
        """Write one `.npy` file that `numpy.load` reads, each rank a share of it."""
        npy.save(self, path)

    def to_dask(self, chunks: Any = "auto", path: npy.PathLike | None = None) -> Any:
        """A Dask array of all entries, which each rank may then compute on by itself.

        It is gathered into every rank's memory, unless there is a `path`: then it is saved there,
        and read chunk by chunk. The graph holds only the path, so it is cheap to send to a cluster.
        """
        return dask_arrays.to_dask(self, chunks, path)

    def fill(self, value: complex) -> None:
        level1.fill(matrix_of(self), value)

    def conj(self) -> Any:
        return np.conjugate(self) if matrix_of(self).dtype.kind == "c" else self.copy()

    @property
    def real(self) -> Any:
        """A view of the real parts, as in NumPy."""
        a = matrix_of(self)
        view = a.with_local(a.local.real) if a.dtype.kind == "c" else a.view()
        return with_axes(view, axes_of(self))

    @property
    def imag(self) -> Any:
        """A view of the imaginary parts, or zeros."""
        if (a := matrix_of(self)).dtype.kind != "c":
            return np.zeros_like(self)
        return with_axes(a.with_local(a.local.imag), axes_of(self))

    sum, mean, squeeze = _method(np.sum), _method(np.mean), _method(np.squeeze)
    max, min, any, all = _method(np.max), _method(np.min), _method(np.any), _method(np.all)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        out = options.pop("out", ())
        if method != "__call__" or options:
            what = f"with {', '.join(options)}=" if method == "__call__" else f"as .{method}"
            raise TypeError(
                f"numpy.{ufunc.__name__} does not take a {type(self).__name__} {what}; use a "
                "plain call, astype, np.where, or a method such as sum"
            )
        return call_ufunc(ufunc, inputs, out)

    def __array_function__(
        self, function: Callable[..., Any], types: Collection[type], args: Any, options: Any
    ) -> Any:
        return call_function(function, args, options)

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        # A gather that one rank began unawares would hang the job.
        raise TypeError(
            f"a {type(self).__name__} does not turn into an array by itself. Call to_numpy() on "
            "all ranks for all of it, or use .local for this rank's entries"
        )

    __iter__ = __array__

    def __bool__(self) -> NoReturn:
        raise ValueError(
            f"a {type(self).__name__} is neither true nor false; use .any() or .all() on all ranks"
        )
