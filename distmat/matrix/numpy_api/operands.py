"""Operands of up to two axes as matrices, and results with the axes that NumPy would give them.

All the work is done on matrices. Beside each result go the `Axes` of it that NumPy's would have:
both, one for a vector, or none for a number.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from distmat.arguments import agreed
from distmat.elemental import ElementalMatrix, ElementalVector, matrix_of
from distmat.io.dask_arrays import from_dask, require_known_size
from distmat.io.task_graph import is_dask_array
from distmat.layout.distribution import STAR
from distmat.transfer.redistribution import Matrix, copy, read_proxy
from dnnlib.core.memory import as_array, to_host

Axes: TypeAlias = tuple[int, ...]

_NUMBER = int, float, complex, np.number, np.bool_


def is_distributed(value: Any) -> bool:
    return isinstance(value, ElementalMatrix | ElementalVector)


def shape_of(operand: Any) -> tuple[int, ...]:
    return tuple(getattr(operand, "shape", ()))


def axes_of(a: Any) -> Axes:
    """The axes of its matrix that a matrix or a vector has."""
    return (a.axis,) if isinstance(a, ElementalVector) else (0, 1)


def with_axes(matrix: Any, axes: Axes) -> Any:
    """The matrix itself, a vector or a number. It has the extent 1 along the other axes."""
    if not axes:
        matrix.grid.comm.require_member()
        return to_host(read_proxy(matrix, (STAR, STAR)).local)[0, 0]
    return matrix if len(axes) == 2 else matrix._as_vector(*axes)


def compared(operation: str, values: Sequence[Any]) -> tuple[list[Any], Any]:
    """The values as numbers and arrays that all ranks hold alike, and the first matrix of them."""
    model = matrix_of(next(filter(is_distributed, values)))
    if all(map(is_distributed, values)):
        return list(values), model
    named = {f"operand {k} of {operation}": value for k, value in enumerate(values, 1)}
    with agreed(model.grid, named):
        return [checked(value) for value in values], model


def checked(value: Any) -> Any:
    """A number or an array of numbers, with at most two axes. A Dask array stays lazy."""
    if is_distributed(value) or isinstance(value, _NUMBER):
        return value
    if isinstance(value, np.matrix):
        raise TypeError("a numpy.matrix has other rules for * and **; convert it with np.asarray")
    array = value if is_dask_array(value) and value.ndim else to_host(as_array(value))
    require_known_size(array)
    if array.ndim > 2 or array.dtype.kind not in "biufc":
        raise TypeError(
            "a DistMatrix combines with numbers, matrices and numeric arrays of at most 2 axes, "
            f"not with a {type(value).__name__} of {array.dtype} and shape {array.shape}"
        )
    array = array.astype(np.float32) if array.dtype == np.float16 else array
    return array if array.ndim else array[()]


def broadcast(operands: Sequence[Any], model: ElementalMatrix) -> tuple[list[Any], Axes]:
    """Turn `checked` operands into numbers and matrices that broadcast, with the result's axes."""
    shapes = [shape_of(x) for x in operands]
    if any(len(shape) == 2 for shape in shapes):
        axes: Axes = (0, 1)
        refuse_columns(operands)
    else:
        axes = (min(x.axis for x in operands if isinstance(x, ElementalVector)),)
    try:
        np.broadcast_shapes(*shapes)
    except ValueError:
        raise ValueError(
            f"cannot combine the shapes {' and '.join(map(str, filter(None, shapes)))}; counted "
            "from the last axis, each size must be equal, or 1 to broadcast"
        ) from None
    return [as_matrix(x, axes[-1], model) for x in operands], axes


def refuse_columns(operands: Sequence[Any]) -> None:
    """Beside a square matrix, NumPy would take `a / a.sum(axis=1)` without a word."""
    if any(isinstance(x, ElementalVector) and x.axis == 0 for x in operands):
        raise ValueError(
            "this vector is a column, with an entry for each row, but NumPy would broadcast it as "
            "one for each column; write v[:, None] or use keepdims=True for the first, and "
            "v[None, :] for the second"
        )


def as_matrix(operand: Any, axis: int, model: ElementalMatrix) -> Any:
    """A `checked` operand as a number or a matrix. A vector runs along `axis`: 0 for a column."""
    if isinstance(operand, ElementalVector):
        return operand.matrix if operand.axis == axis else operand.matrix.T
    if isinstance(operand, ElementalMatrix) or not shape_of(operand):
        return operand
    if operand.ndim == 1:
        operand = operand[None, :] if axis else operand[:, None]
    if is_dask_array(operand):
        return from_dask(model, operand, "the Dask array among the operands")
    matrix = model.like(shape=operand.shape, dtype=operand.dtype)
    matrix.assign(operand)
    return matrix


def converted(a: Matrix, dtype: np.dtype[Any]) -> Matrix:
    """Return `a` in that dtype, which is `a` itself if it has it."""
    if a.dtype == dtype:
        return a
    copy(a, result := a.like(dtype=dtype))
    return result


def stand_in(operand: Any) -> Any:
    """An array of no entries, on which NumPy tells a result's dtype and raises on all ranks."""
    return np.empty(0, operand.dtype) if shape_of(operand) else operand
