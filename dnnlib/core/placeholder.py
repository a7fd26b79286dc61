"""Storage-less arrays: what a layer's code handles while it is being recorded."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A local array: NumPy's, CuPy's on a GPU, or a `Placeholder` inside a recording."""

_NOWHERE = 1 << 20


@dataclass(eq=False, slots=True)
class Buffer:
    """A run of bytes that placeholders are views of.

    With `storage` it is memory that outlives the step, such as weights. Without, it is a
    temporary, and gets a place in the arena for just as long as calls use it.
    """

    nbytes: int
    storage: Array | None = None
    device: str = "cpu"


class Flags(NamedTuple):
    c_contiguous: bool
    f_contiguous: bool
    aligned: bool
    writeable: bool


@dataclass(eq=False, repr=False, slots=True)
class Placeholder:
    """An array's geometry without its values. It can be sliced, transposed and reshaped.

    It never changes. It is not `frozen` only because a recording makes millions, at half the speed.
    """

    buffer: Buffer
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    writeable: bool = True

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def flags(self) -> Flags:
        flags = _standing_in(self.dtype, self.shape, self.strides).flags
        return Flags(flags.c_contiguous, flags.f_contiguous, flags.aligned, self.writeable)

    @property
    def T(self) -> Placeholder:
        return self._with(self.shape[::-1], self.strides[::-1], self.offset)

    def transpose(self, *axes: Any) -> Placeholder:
        return self._view(lambda array: array.transpose(*axes))

    def reshape(self, *shape: Any, order: str = "C") -> Placeholder:
        return self._view(lambda array: array.reshape(*shape, order=order, copy=False))

    def view(self, dtype: Any) -> Placeholder:
        shape, strides, _ = _measure_view(self, lambda array: array.view(dtype))
        return Placeholder(
            self.buffer, np.dtype(dtype), shape, strides, self.offset, self.writeable
        )

    def __getitem__(self, key: Any) -> Placeholder:
        parts = key if isinstance(key, tuple) else (key,)
        if not all(part is None or part is ... or type(part) in (int, slice) for part in parts):
            self._refuse()
        # A trailing ellipsis makes NumPy return a view even of a single entry.
        return self._view(lambda array: array[parts if ... in parts else (*parts, ...)])

    @property
    def geometry(self) -> tuple[Any, ...]:
        """A key that is equal for placeholders that order their entries alike in memory."""
        steps = [stride for stride, n in zip(self.strides, self.shape, strict=True) if n > 1]
        return (self.dtype, self.shape, *steps)

    @property
    def identity(self) -> tuple[Any, ...]:
        """A key that is equal for placeholders that are the same view of the same buffer."""
        return (self.buffer, self.offset, self.geometry)

    @property
    def is_whole_temporary(self) -> bool:
        return self.buffer.storage is None and self.nbytes == self.buffer.nbytes

    def overlaps(self, other: Placeholder) -> bool:
        return self.buffer is other.buffer and np.shares_memory(self._phantom(), other._phantom())

    def moved(self, buffer: Buffer, offset: int) -> Placeholder:
        return Placeholder(buffer, self.dtype, self.shape, self.strides, offset, self.writeable)

    def _with(self, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Placeholder:
        return Placeholder(self.buffer, self.dtype, shape, strides, offset, self.writeable)

    def _phantom(self) -> Array:
        return phantom(self, _NOWHERE + self.offset, self.writeable)

    def _view(self, take: Callable[[Array], Array]) -> Placeholder:
        """Let NumPy do the view arithmetic, without a phantom ever standing in a traceback."""
        try:
            shape, strides, moved = _measure_view(self, take)
        except (ValueError, IndexError, TypeError) as error:
            message = f"cannot take this view of an array of shape {self.shape}: {error}"
            failure = type(error)(message) if type(error) is IndexError else ValueError(message)
        else:
            return self._with(shape, strides, self.offset + moved)
        raise failure

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "this array has no values yet, because the step is being recorded. Compute with "
            "distmat and dnnlib primitives, or move the array code into a function decorated "
            "with @dnnlib.kernel. To look at values in a debugger, set DEUTERON_EAGER=1."
        )

    __array__ = __array_ufunc__ = __array_function__ = __setitem__ = _refuse
    __bool__ = __float__ = __int__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __pow__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = _refuse
    sum = mean = max = min = copy = astype = fill = item = _refuse

    def __repr__(self) -> str:
        return f"Placeholder({self.dtype}, shape={self.shape})"


@lru_cache(maxsize=4096)
def _standing_in(dtype: np.dtype[Any], shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    return phantom(SimpleNamespace(dtype=dtype, shape=shape, strides=strides), _NOWHERE)


def _measure_view(
    array: Placeholder, take: Callable[[Array], Array]
) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    view = take(_standing_in(array.dtype, array.shape, array.strides))
    return view.shape, view.strides, address(view) - _NOWHERE if view.size else 0


def phantom(array: Array, start: int, writeable: bool = False) -> Array:
    """A NumPy array of this geometry at that address. Its entries must never be read."""
    geometry = {"typestr": array.dtype.str, "shape": array.shape, "strides": array.strides}
    interface = {"version": 3, "data": (start, not writeable), **geometry}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def address(array: Array) -> int:
    """Where a real array's first entry lies in memory."""
    return int(array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr)


def is_array(value: object) -> bool:
    return isinstance(value, (Placeholder, np.ndarray)) or is_gpu_array(value)


def is_gpu_array(value: object) -> bool:
    """Whether the value is a CuPy array. This never imports CuPy."""
    return "cupy" in sys.modules and isinstance(value, getattr(sys.modules["cupy"], "ndarray", ()))
