"""NumPy's ufuncs, `@` and `where`, with NumPy's dtypes and broadcasting.

A result is distributed like the first operand that has its shape. A NumPy array among the
operands stands for a whole one, so the ranks compare it, as they do a number.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from distmat.elemental import ElementalMatrix, matrix_of
from distmat.layout.distribution import MC, MR
from distmat.matrix.maps import entrywise_map, local_arguments
from distmat.matrix.numpy_api.operands import (
    as_matrix,
    axes_of,
    broadcast,
    compared,
    converted,
    is_distributed,
    shape_of,
    stand_in,
    with_axes,
)
from distmat.matrix.summa import gemm, is_long
from distmat.transfer.redistribution import copy, require_one_grid
from dnnlib import fn
from dnnlib.kernels.ufuncs import apply_ufunc


def call_ufunc(ufunc: np.ufunc, inputs: Sequence[Any], out: Sequence[Any] = ()) -> Any:
    for target in out:
        if target is None:
            raise TypeError(f"numpy.{ufunc.__name__} needs all of its outputs in out=, or none")
        if not is_distributed(target):
            raise TypeError(
                f"numpy.{ufunc.__name__} cannot write a distributed result into a "
                f"{type(target).__name__}; write x = x + a for x += a, or gather with to_numpy()"
            )
    if out and out[0] is inputs[0] and matrix_of(out[0])._is_stepped_slice:
        (view := matrix_of(out[0]).view())._is_stepped_slice = False  # a[::2] += 1 then assigns it
        call_ufunc(ufunc, inputs, [with_axes(view, axes_of(out[0])), *out[1:]])
        return out[0] if ufunc.nout == 1 else tuple(out)
    if ufunc is np.matmul:
        return matmul(*inputs, *out)
    if ufunc.signature is not None:
        raise TypeError(f"numpy.{ufunc.__name__} does not take a DistMatrix; use to_numpy()")
    both, axes = broadcast(*compared(ufunc.__name__, [*inputs, *out]))
    outputs = _apply(ufunc, both[: len(inputs)], both[len(inputs) :])
    results = out or [with_axes(output, axes) for output in outputs]
    return results[0] if ufunc.nout == 1 else tuple(results)


def _apply(ufunc: np.ufunc, operands: Sequence[Any], out: Sequence[Any]) -> Sequence[Any]:
    require_one_grid(ufunc.__name__, *_matrices(operands), *out)
    with np.errstate(all="ignore"):
        nothing = tuple(map(stand_in, out)) or (None,) * ufunc.nout
        trial = ufunc(*map(stand_in, operands), out=nothing)
    if ufunc is np.power and np.result_type(*map(stand_in, operands)).kind == "i":
        _refuse_negative_powers(operands[1])
    dtypes = [t.dtype for t in (trial if ufunc.nout > 1 else [trial])]
    # Half precision is NumPy's choice for functions of small integers.
    if np.float16 in dtypes:
        first, *others = operands
        first = converted(first, np.dtype("f4")) if _matrices([first]) else np.float32(first)
        return _apply(ufunc, [first, *others], out)
    outputs = list(out) or [_result(operands, dtype) for dtype in dtypes]
    apply_ufunc(ufunc, *local_arguments(operands, outputs), outputs[0].backend)
    return outputs


def matmul(a: Any, b: Any, out: Any = None) -> Any:
    """Compute a @ b by `gemm`. A vector is a row on the left, and a column on the right.

    The result is [MC,MR], unless it can lie beside a long operand, such as a tall [VC,STAR].
    """
    (a, b, *_), model = compared("@", [a, b] if out is None else [a, b, out])
    left, right = shape_of(a), shape_of(b)
    if not left or not right or left[-1] != right[0]:
        raise ValueError(
            f"cannot multiply the shapes {left} and {right}; the inner sizes must be equal, and a "
            "number takes *"
        )
    axes = tuple(axis for axis, shape in enumerate((left, right)) if len(shape) == 2)
    a, b = as_matrix(a, 1, model), as_matrix(b, 0, model)
    target = None if out is None else as_matrix(out, max(axes, default=0), model)
    require_one_grid("@", *_matrices([a, b, target]))
    dtype, shape = np.result_type(a.dtype, b.dtype), (a.height, b.width)
    if target is not None and target.shape != shape:
        raise ValueError(
            f"the product has shape {left[:-1] + right[1:]}, not {out.shape}; write c = a @ b"
        )
    if target is not None and not np.can_cast(dtype, target.dtype, "same_kind"):
        raise TypeError(f"a product of {dtype} does not fit into {target.dtype}; use astype")
    wide = np.dtype(np.int64) if dtype.kind == "b" else dtype
    if target is not None and target.dtype == dtype == wide:
        gemm(1, converted(a, wide), converted(b, wide), 0, target)
        return out
    product = type(a)(a.grid, (MC, MR), wide, shape=shape, backend=model.backend)
    if long := [x for k, x in enumerate((a, b)) if is_long(x, k) and shape[k] == max(shape)]:
        product = long[0].like(shape=shape, dtype=wide)
    gemm(1, converted(a, wide), converted(b, wide), 0, product)
    if target is None:
        return with_axes(converted(product, dtype), axes)
    copy(converted(product, dtype), target.view())  # a view is never realigned
    return out


def where(condition: Any, x: Any, y: Any) -> Any:
    operands, axes = broadcast(*compared("where", (condition, x, y)))
    with np.errstate(all="ignore"):
        dtype = np.where(*map(stand_in, operands)).dtype
    result = _result(operands, np.float32 if dtype == np.float16 else dtype)
    entrywise_map(fn.where, *operands, out=result)
    return with_axes(result, axes)


def _result(operands: Sequence[Any], dtype: Any) -> ElementalMatrix:
    matrices = _matrices(operands)
    shape = np.broadcast_shapes(*(matrix.shape for matrix in matrices))
    model = next((matrix for matrix in matrices if matrix.shape == shape), None)
    if model is None:  # a column with a row, whose own pairs would replicate the result
        return matrices[0].like((MC, MR), shape, dtype)
    return model.like(dtype=dtype)


def _refuse_negative_powers(exponent: Any) -> None:
    """Raise on all ranks, where NumPy would raise only on those that hold such an entry."""
    if np.any(exponent < 0):
        raise ValueError("integers have no negative powers; convert them with astype(float)")


def _matrices(operands: Sequence[Any]) -> list[ElementalMatrix]:
    return [x for x in operands if isinstance(x, ElementalMatrix)]
