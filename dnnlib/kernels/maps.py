"""Entry-wise maps and reductions of traced functions, with their definitions in NumPy."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np

from dnnlib.core.backend import Backend
from dnnlib.core.dtypes import FLOAT, Kind, kind_of, working_precision
from dnnlib.core.memory import check_writable, empty, overlap, same_view
from dnnlib.core.placeholder import Array, is_array
from dnnlib.core.primitive import kernel
from dnnlib.core.sync import device_of
from dnnlib.expression import IDENTITY, Formula, Function, trace
from dnnlib.operations import OPERATIONS

Reduction: TypeAlias = Literal["sum", "max", "min"]
REDUCTIONS: dict[str, np.ufunc] = {"sum": np.add, "max": np.maximum, "min": np.minimum}

MOST_LANES = 4
"""How many arrays that take turns in memory one loop can still walk with vector instructions."""

_LONG_SUM = 4096  # terms
_WORTH_INTERLEAVING = 2048  # entries
_NUMBER = int, float, complex, np.number, np.bool_


def entrywise(
    function: Function,
    *operands: Array | float,
    out: Array | Sequence[Array],
    backend: str | Backend | None = None,
) -> None:
    """Compute out = function(*operands), entry by entry, in one pass over memory.

    `function` is written with `fn`, and returns a tuple if `out` is one. Operands broadcast as in
    NumPy. An output may be one of the operands, but may not overlap an array in any other way.
    Floats are computed in the widest precision among the arrays, and integers as int64.

    >>> import dnnlib, numpy as np
    >>> x = np.array([-2.0, 3.0])
    >>> dnnlib.entrywise(lambda x: dnnlib.fn.where(x > 0, x, 0.5 * x), x, out=x)
    >>> x
    array([-1.,  3.])
    """
    outputs = tuple(out) if isinstance(out, (tuple, list)) else (out,)
    _check(operands, outputs)
    formula, used = trace(function, operands)
    if len(formula.results) != len(outputs):
        raise ValueError(
            f"the entry-wise function returns {len(formula.results)} value(s) for "
            f"{len(outputs)} output(s); return one value for each"
        )
    map_kernel(formula, used, outputs, backend=backend)


def reduce(
    function: Function,
    *operands: Array | float,
    out: Array,
    op: Reduction = "sum",
    backend: str | Backend | None = None,
) -> None:
    """Take the sum, max or min of function(*operands) over the axes where `out` has extent 1.

    The function's values are never stored. Reducing nothing gives 0, -inf or inf. Long sums of
    float32 are taken in float64.

    >>> import dnnlib, numpy as np
    >>> dnnlib.reduce(lambda x: x * x, np.array([[3.0, 4.0]]), out=(squares := np.empty((1, 1))))
    >>> squares
    array([[25.]])
    """
    if op not in REDUCTIONS:
        raise ValueError(f"unknown reduction {op!r}; choose from {', '.join(REDUCTIONS)}")
    arrays = [x for x in operands if is_array(x)]
    shape = np.broadcast_shapes(*(x.shape for x in arrays))  # type: ignore[union-attr]
    if out.ndim != len(shape) or not _broadcasts(out.shape, shape):
        raise ValueError(f"cannot reduce shape {shape} to {out.shape}; keep reduced axes as 1")
    if any(overlap(x, out) for x in arrays):
        raise ValueError("the output of a reduction overlaps an operand; give it its own array")
    formula, used = trace(function, operands)
    drifts = op == "sum" and out.dtype == np.float32 and math.prod(shape) > _LONG_SUM * out.size
    order: Any = "F" if out.flags.f_contiguous else "C"
    total = empty(out.shape, np.float64, order, device_of(out)) if drifts else out
    fill(total, neutral_element(op, out.dtype), backend=backend)
    precision = working_precision([*used, out])
    reduce_kernel(formula, used, total, op, shape, precision, backend=backend)
    if drifts:
        copy(total, out, backend)


def add_sum(function: Function, *operands: Array | float, out: Array) -> None:
    """Add the sum of function(*operands) over all entries to the one entry of `out`."""
    shape = np.broadcast_shapes(*(getattr(x, "shape", ()) for x in operands))
    formula, used = trace(function, operands)
    total = out.reshape((1,) * len(shape))
    reduce_kernel(formula, used, total, "sum", shape, working_precision([*used, out]))


def copy(source: Array, target: Array, backend: str | Backend | None = None) -> None:
    """Copy `source` into `target`, whatever their strides and dtypes."""
    _check((source,), (target,))
    map_kernel(IDENTITY, (source,), (target,), backend=backend)


@kernel(writes="target")
def move(source: Array, target: Array) -> None:
    """Copy an array that will not change again into one that has been idle since that was made.

    A recording then has the source computed there in the first place, if the two lie alike.
    """
    target[...] = source


def copied(source: Array, order: Literal["C", "F"] = "F") -> Array:
    """Return a contiguous copy, on the same device."""
    copy(source, target := empty(source.shape, source.dtype, order, device_of(source)))
    return target


def copy_pieces(pairs: Iterable[tuple[Array, Array]]) -> None:
    """`copy` each source to its target. No target may overlap another array.

    The pieces of a cyclic split take turns down each column. Copied one by one, each would pass
    over the whole matrix and use a fraction of every cache line, so those go in one loop.
    """
    groups: dict[Any, list[tuple[Array, Array]]] = {}
    for index, (source, target) in enumerate(pair for pair in pairs if pair[1].size):
        step = max(x.strides[0] // x.dtype.itemsize for x in (source, target))
        interleaves = 1 < step <= MOST_LANES and target.size >= _WORTH_INTERLEAVING
        groups.setdefault(target.shape[1:] if interleaves else index, []).append((source, target))
    for group in groups.values():
        for start in range(0, len(group), MOST_LANES):
            lanes = group[start : start + MOST_LANES]
            rows = min(target.shape[0] for _, target in lanes)
            sources, targets = (tuple(x[:rows] for x in side) for side in zip(*lanes, strict=True))
            map_kernel(Formula(len(lanes), (), tuple(range(len(lanes)))), sources, targets)
            for source, target in lanes:
                if target.shape[0] > rows:
                    copy(source[rows:], target[rows:])


def fill(target: Array, value: complex, backend: str | Backend | None = None) -> None:
    """Set every entry of `target`, without reading it."""
    copy(value, target, backend)


def reduction_dtype(function: Function, operands: Sequence[Any], op: Reduction) -> np.dtype[Any]:
    """A dtype that holds the result: that of the floats involved, or else a wide integer."""
    formula, used = trace(function, operands)
    kind = formula.kinds([kind_of(x) for x in used])[0][formula.results[0]]
    if kind == FLOAT:
        is_complex = any(np.result_type(getattr(x, "dtype", x)).kind == "c" for x in used)
        return np.result_type(working_precision(operands), 1j if is_complex else 1.0)
    own = np.result_type(getattr(used[0], "dtype", used[0])) if formula.is_copy else np.dtype(int)
    return own if op != "sum" or own == np.uint64 else np.dtype(np.int64)


def neutral_element(op: Reduction, dtype: np.dtype[Any]) -> float:
    if op == "sum":
        return 0
    if dtype.kind == "b":
        return op == "min"
    if dtype.kind in "iu":
        return np.iinfo(dtype).max if op == "min" else np.iinfo(dtype).min
    return math.inf if op == "min" else -math.inf


@kernel(writes="outputs")
def map_kernel(formula: Formula, operands: Sequence[Any], outputs: Sequence[Array]) -> None:
    with np.errstate(all="ignore"):
        results = _evaluate(formula, operands, working_precision([*operands, *outputs]), outputs[0])
        if len(outputs) > 1:  # a result may be an operand that an earlier output overwrites
            results = [result.copy() for result in results]
        for output, result in zip(outputs, results, strict=True):
            output[...] = result


@kernel(writes="out")
def reduce_kernel(
    formula: Formula,
    operands: Sequence[Any],
    out: Array,
    op: Reduction,
    shape: tuple[int, ...],
    precision: np.dtype[Any],
) -> None:
    if 0 in shape:
        return
    combine = REDUCTIONS[op]
    axes = tuple(axis for axis, extent in enumerate(out.shape) if extent == 1)
    with np.errstate(all="ignore"):
        (values,) = _evaluate(formula, operands, precision, out)
        values = np.broadcast_to(values, shape).astype(out.dtype, copy=False)
        typed: Any = {"dtype": out.dtype} if op == "sum" else {}
        combine(out, getattr(values, op)(axes, keepdims=True, **typed), out=out)


def _evaluate(
    formula: Formula, operands: Sequence[Any], precision: np.dtype[Any], like: Array
) -> list[Array]:
    def convert(value: Any, kind: Kind) -> Array:
        if kind == FLOAT and value.dtype.kind == "c":
            return value.astype(np.result_type(precision, np.complex64), copy=False)
        return value.astype((np.bool_, np.int64, precision)[kind], copy=False)

    values = [np.asarray(operand, like=like) for operand in operands]
    _, conversions = formula.kinds([kind_of(operand) for operand in operands])
    for (op, args), kinds in zip(formula.steps, conversions, strict=True):
        arguments = [convert(values[arg], kind) for arg, kind in zip(args, kinds, strict=True)]
        extra = [precision] if op == "unit_interval" else []
        values.append(np.asarray(OPERATIONS[op].definition(*arguments, *extra), like=like))
    return [values[result] for result in formula.results]


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return shape == to or (len(shape) <= len(to) and all(n in (1, m) for n, m in pairs))


def _check(operands: Sequence[Any], outputs: Sequence[Array]) -> None:
    """Refuse any argument that could send a compiled loop outside its arrays."""
    if not outputs or not all(map(is_array, outputs)):
        raise TypeError("the output of an entry-wise kernel must be an array, or a tuple of arrays")
    shape = outputs[0].shape
    arrays = [x for x in operands if is_array(x)]
    for x in operands:
        if not (is_array(x) or isinstance(x, _NUMBER)):
            raise TypeError(f"an operand must be a local array or a number, not {type(x).__name__}")
    for x in arrays:
        if not _broadcasts(x.shape, shape):
            raise ValueError(
                f"an operand of shape {x.shape} does not fit the output's shape {shape}; "
                "give them the same shape"
            )
    for index, output in enumerate(outputs):
        if output.shape != shape:
            raise ValueError(f"outputs have shapes {shape} and {output.shape}; give them the same")
        check_writable(output, "the output")
        if any(overlap(output, other) for other in outputs[:index]):
            raise ValueError("two outputs overlap; give each its own array")
        if any(overlap(output, x) and not same_view(output, x) for x in arrays):
            raise ValueError(
                "the output overlaps an operand without being that operand; "
                "pass the very same view, or a copy"
            )
